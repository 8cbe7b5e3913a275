"""The driver's side of snapshots: where they go, which one is whole, and which are to be freed."""

import pickle
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.messages import FromSnapshot, Replicas, SnapshotId, Snapshotted


def choose_replicas(slot_of_rank: Sequence[int], staying: Mapping[int, str]) -> Replicas | None:
    """For each rank, its own slot unless that is leaving, and the least loaded one on another node."""
    if not staying:
        return None
    load = Counter(own for own in slot_of_rank if own in staying)
    replicas = []
    for own in slot_of_rank:
        chosen = [own] if own in staying else []
        while len(chosen) < 2:
            taken = {staying[slot] for slot in chosen}
            others = [slot for slot, node in staying.items() if node not in taken]
            if not others:
                break
            # Among equals the next slot in the ring, which leaves one over for the last rank too.
            chosen.append(min(others, key=lambda slot: (load[slot], slot < own, slot)))
            load[chosen[-1]] += 1
        replicas.append(tuple(chosen))
    return tuple(replicas)


@dataclass(frozen=True)
class Snapshot:
    id: SnapshotId
    replicas: Replicas
    metrics: dict[str, float]
    blocked: float

    def within(self, slots: Collection[int]) -> "Snapshot | None":
        """This snapshot with only `slots` left, or None if that leaves a rank's part with no replica."""
        replicas = tuple(tuple(slot for slot in part if slot in slots) for part in self.replicas)
        return replace(self, replicas=replicas) if all(replicas) else None


class SnapshotTracker:
    def __init__(self, pool: SlotPool) -> None:
        # The newest snapshot that every rank has finished, and that is still whole.
        self.confirmed: Snapshot | None = None
        self._pool = pool
        self._parts: dict[SnapshotId, dict[int, Snapshotted]] = {}
        self._decided = SnapshotId(-1, -1)

    def record(self, id_: SnapshotId, world: int, rank: int, part: Snapshotted) -> Snapshot | None:
        """Take in a rank's report. Returns the snapshot if this report confirms it."""
        if id_ <= self._decided:
            return None
        parts = self._parts.setdefault(id_, {})
        parts[rank] = part
        whole = None
        # One rank's failure decides the matter: it may not even try again, and the others must not wait for it.
        if part.replicas:
            if len(parts) < world:
                return None
            replicas = tuple(parts[rank].replicas for rank in range(world))
            blocked = max(each.blocked for each in parts.values())
            whole = Snapshot(id_, replicas, parts[0].metrics, blocked).within(self._pool.slots)
        self.confirmed = whole or self.confirmed
        self.free_up_to(id_)
        return whole

    def free_up_to(self, id_: SnapshotId) -> None:
        """Free every snapshot up to `id_` but the confirmed one."""
        self._decided = max(self._decided, id_)
        self._parts = {later: parts for later, parts in self._parts.items() if later > self._decided}
        self._pool.provider.retain([self.confirmed.id] if self.confirmed else [], self._decided)

    def drop(self) -> None:
        self.confirmed = None
        self.free_up_to(self._decided)

    def forget_lost_replicas(self) -> None:
        if self.confirmed:
            self.confirmed = self.confirmed.within(self._pool.slots)
            if self.confirmed is None:
                self.drop()

    def describe(self, snapshot: Snapshot, *, must_save: bool) -> FromSnapshot:
        """Build the manifest by which workers read a snapshot. Raises as `SlotProvider.receipts` does."""
        pickled = self._pool.provider.receipts(snapshot.id, [slots[0] for slots in snapshot.replicas])
        receipts = [pickle.loads(receipt) for receipt in pickled]
        manifest = assemble(receipts, {"step": snapshot.id.step, "world_size": len(receipts)})
        parts = zip(receipts, snapshot.replicas, strict=True)
        objects = {stored.name: slots for receipt, slots in parts for stored in receipt.stored}
        return FromSnapshot(snapshot.id, pickle.dumps(manifest), objects, snapshot.metrics, must_save)
