"""The driver's side of snapshots: where they go, which one is whole, and which are to be freed."""

import pickle
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray

from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.cluster.messages import FromSnapshot, Holders, SnapshotId, Snapshotted

_TIMEOUT = 10.0


def choose_keepers(seats: Sequence[int], staying: Mapping[int, str]) -> Holders | None:
    """For each rank, its own slot unless that is leaving, and the least loaded one on another node."""
    if not staying:
        return None
    load = Counter(seat for seat in seats if seat in staying)
    keepers = []
    for seat in seats:
        chosen = [seat] if seat in staying else []
        while len(chosen) < 2:
            taken = {staying[slot] for slot in chosen}
            others = [slot for slot, node in staying.items() if node not in taken]
            if not others:
                break
            # Among equals the next slot in the ring, which leaves one over for the last rank too.
            chosen.append(min(others, key=lambda slot: (load[slot], slot < seat, slot)))
            load[chosen[-1]] += 1
        keepers.append(tuple(chosen))
    return tuple(keepers)


@dataclass(frozen=True)
class Snapshot:
    id: SnapshotId
    holders: Holders
    metrics: dict[str, float]
    blocked: float

    def within(self, slots: Collection[int]) -> "Snapshot | None":
        """This snapshot with only `slots` left, or None if that leaves a rank's part without a holder."""
        holders = tuple(tuple(slot for slot in part if slot in slots) for part in self.holders)
        return replace(self, holders=holders) if all(holders) else None


class Snapshots:
    def __init__(self) -> None:
        self.confirmed: Snapshot | None = None
        """The newest snapshot that every rank has finished, and that is still whole."""
        self._parts: dict[SnapshotId, dict[int, Snapshotted]] = {}
        self._decided = SnapshotId(-1, -1)

    def record(self, turn: int, world: int, rank: int, part: Snapshotted, slots: Mapping[int, Any]) -> bool:
        """Take in a rank's report. True if it confirms a new snapshot."""
        id_ = SnapshotId(turn, part.step)
        if id_ <= self._decided:
            return False
        parts = self._parts.setdefault(id_, {})
        parts[rank] = part
        # One rank's failure decides the matter: it may not even try again, and the others must not wait for it.
        if part.holders and len(parts) < world:
            return False
        whole = None
        if part.holders:
            holders = tuple(parts[rank].holders for rank in range(world))
            whole = Snapshot(id_, holders, parts[0].metrics, max(p.blocked for p in parts.values())).within(slots)
        self.confirmed = whole or self.confirmed
        self.decide(id_, slots)
        return whole is not None

    def decide(self, decided: SnapshotId, slots: Mapping[int, Any]) -> None:
        """Free every snapshot up to `decided` but the confirmed one."""
        self._decided = max(self._decided, decided)
        self._parts = {id_: parts for id_, parts in self._parts.items() if id_ > self._decided}
        for slot in slots.values():
            slot.retain.remote([self.confirmed.id] if self.confirmed else [], self._decided)

    def drop(self, slots: Mapping[int, Any]) -> None:
        self.confirmed = None
        self.decide(self._decided, slots)

    def keep_only(self, slots: Mapping[int, Any]) -> None:
        """Other slots have gone."""
        if self.confirmed:
            self.confirmed = self.confirmed.within(slots)
            if self.confirmed is None:
                self.drop(slots)


def describe(snapshot: Snapshot, slots: Mapping[int, Any]) -> FromSnapshot:
    """Build the manifest by which workers read a snapshot. Raises RayError if a holder has just been lost."""
    calls = [slots[holders[0]].receipt.remote(snapshot.id, rank) for rank, holders in enumerate(snapshot.holders)]
    receipts = [pickle.loads(receipt) for receipt in ray.get(calls, timeout=_TIMEOUT)]
    manifest = assemble(receipts, {"step": snapshot.id.step, "world_size": len(receipts)})
    parts = zip(receipts, snapshot.holders, strict=True)
    objects = {name: holders for receipt, holders in parts for name in receipt.objects}
    return FromSnapshot(snapshot.id, pickle.dumps(manifest), objects)
