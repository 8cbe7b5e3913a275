"""The driver's side of snapshots: which are whole, which get replicas, and which are to be freed.

A slot has room for four shards: the last snapshot with replicas takes two, and the next two more. While the first of
those is being saved it must stay, so the other two take turns to hold new snapshots, which then get no replicas.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.messages import Copied, Copy, Retain, SnapshotId
from elastic_fsdp.cluster.policy.placement import partners
from elastic_fsdp.config import Config
from elastic_fsdp.training.reports import Snapshotted

MAX_SHARDS = 4


class Progress(NamedTuple):
    """How far a state has got. The end of a run follows its last step, since the user's code runs between."""

    step: int
    final: bool

    @classmethod
    def of(cls, commit: Commit | None, config: Config) -> "Progress":
        return cls(commit.step, commit.finishes(config.steps, config.stop_rule)) if commit else cls(0, final=False)


@dataclass(eq=False)
class Snapshot:
    """The state at a step. It is whole: every rank's part is in some slot."""

    id: SnapshotId
    replicas: list[list[int]]  # For each rank, the slots that hold its part.
    metrics: dict[str, float]
    blocked: float
    shards: int = 1  # What it takes of a slot's room.
    copying: dict[tuple[int, int], int] = field(default_factory=dict)  # The source, by rank and target.
    replicated: bool = False  # It would outlast any one node.
    rescued_for: Mapping[int, str] | None = None  # The staying slots, when its parts were last moved to such.

    @property
    def progress(self) -> Progress:
        return Progress(self.id.step, self.id.final)


class SnapshotTracker:
    def __init__(self, pool: SlotPool, *, enabled: bool) -> None:
        self.held: list[Snapshot] = []  # Oldest first.
        self.enabled = enabled  # Otherwise there is room for one shard, and only a state that is needed is held.
        self.decided = SnapshotId(-1, -1)
        self._pool = pool
        self._parts: dict[SnapshotId, dict[int, Snapshotted]] = {}
        self._remnants: list[Snapshot] = []  # No longer whole or of use, but their parts are being uploaded.
        self._retained: Retain | None = None
        pool.on_release.append(self._forget)

    @property
    def newest(self) -> Snapshot | None:
        return self.held[-1] if self.held else None

    @property
    def copying(self) -> bool:
        return any(each.copying for each in self.held)

    def record(self, id_: SnapshotId, slot_of_rank: Collection[int], rank: int, part: Snapshotted) -> Snapshot | None:
        """Take in a rank's report. Returns the snapshot if this report makes it whole."""
        parts = self._parts.setdefault(id_, {})
        parts[rank] = part
        if len(parts) < len(slot_of_rank):
            return None
        blocked = max(each.blocked for each in parts.values())
        self.held.append(Snapshot(id_, [[slot] for slot in slot_of_rank], parts[0].metrics, blocked))
        self.give_up_to(id_)
        return self.newest

    def give_up_to(self, id_: SnapshotId) -> None:
        """No snapshot up to `id_` that is not whole by now will be."""
        self.decided = max(self.decided, id_)
        self._parts = {later: parts for later, parts in self._parts.items() if later > self.decided}

    def drop(self, snapshots: Collection[Snapshot]) -> None:
        self.held = [snapshot for snapshot in self.held if snapshot not in snapshots]

    def tidy(self, pinned: Collection[Snapshot], committed: Progress, *, training: bool) -> None:
        """Free all but the `pinned` snapshots, the newest, and the newest with replicas while there is room for it."""
        useful = [each for each in self.held if each.progress >= committed and (self.enabled or not training)]
        needed = {*pinned, *useful[-1:]}
        fallback = [each for each in useful if each.replicated and self.enabled][-1:]
        shards = sum(each.shards for each in needed.union(fallback))
        if shards < MAX_SHARDS or not training or any(each.copying for each in useful[-1:]):
            needed.update(fallback)
        self.held = [each for each in self.held if each in needed]
        self._remnants = [each for each in pinned if each not in self.held]
        retain = Retain(frozenset(each.id for each in needed), self.decided, self._room)
        if retain != self._retained:
            self._retained = retain
            self._pool.send_each(zip(list(self._pool.locations), itertools.repeat(retain)))

    def has_room(self, *, urgent: bool) -> bool:
        """Whether the slots can take one more. An `urgent` one waits neither for copies nor for saves."""
        if urgent and self.enabled:
            return True
        return self._shards < self._room and not self.copying

    def make_way(self, pinned: Collection[Snapshot]) -> None:
        """Give up a snapshot whose copies take the room that an urgent one needs."""
        if self._shards >= MAX_SHARDS:
            self.drop([each for each in self.held[-1:] if each.copying and each not in pinned])

    def replicate(self, snapshot: Snapshot, pinned: Collection[Snapshot]) -> None:
        """Copy each part to another node, if that leaves room for the snapshots to come."""
        lasting = sum(each.shards for each in pinned if each is not snapshot)
        if self.enabled and lasting + 2 < MAX_SHARDS and self._shards < MAX_SHARDS:
            # Slots that are leaving take a copy too, or those that stay would get two.
            owners = [own for [own] in snapshot.replicas]
            partner = partners(self._pool.staying | {own: self._pool.locations[own].node for own in owners})
            self._copy(snapshot, {rank: partner[own] for rank, own in enumerate(owners) if partner})

    def recount(self, slots: Set[int]) -> None:
        """Find what each snapshot takes of the room that a new generation on `slots` has."""
        takers = self._pool.staying.keys() | slots
        for snapshot in self.held:
            load = Counter(itertools.chain(*snapshot.replicas, (target for _, target in snapshot.copying)))
            parts = max((number for slot, number in load.items() if slot in takers), default=0)
            # After a shrink, one shard is worth several of its parts.
            shards = math.ceil(parts * min(1.0, len(slots) / len(snapshot.replicas)))
            snapshot.shards = min(shards, MAX_SHARDS - 1)  # Or it would leave no room for the one that replaces it.

    def stranded(self, snapshot: Snapshot) -> list[int]:
        """The ranks whose parts only slots that are leaving have."""
        staying = self._pool.staying
        if len(staying) == len(self._pool.locations):
            return []
        return [rank for rank, holders in enumerate(snapshot.replicas) if staying.keys().isdisjoint(holders)]

    def rescue(self, snapshot: Snapshot) -> bool:
        """Copy stranded parts to slots that stay. False where that has been tried, or cannot be done."""
        staying = self._pool.staying
        if snapshot.copying or not (ranks := self.stranded(snapshot)):
            return True
        if snapshot.rescued_for == staying or not (staying and self.enabled):
            return False
        snapshot.rescued_for = staying
        load = dict.fromkeys(staying, 0)
        for slot in itertools.chain.from_iterable(snapshot.replicas):
            if slot in load:
                load[slot] += 1
        self._copy(snapshot, dict(zip(ranks, itertools.cycle(sorted(load, key=load.__getitem__)))))
        return True

    def copied(self, slot: int, report: Copied) -> Snapshot | None:
        """Take in a slot's report. Returns the snapshot if this was the last of its copies."""
        snapshot = next((each for each in self.held if each.id == report.snapshot), None)
        if snapshot is None or snapshot.copying.pop((report.rank, slot), None) is None:
            return None
        if report.done:
            snapshot.replicas[report.rank].append(slot)
        if snapshot.copying:
            return None
        snapshot.replicated = snapshot.replicated or all(len(holders) > 1 for holders in snapshot.replicas)
        return snapshot

    def busy_slots(self) -> Sequence[Collection[int]]:
        """The two ends of each copy."""
        return [
            [slot] for each in self.held for (_, target), source in each.copying.items() for slot in (source, target)
        ]

    @property
    def _shards(self) -> int:
        return sum(each.shards for each in (*self.held, *self._remnants))

    @property
    def _room(self) -> int:
        return MAX_SHARDS if self.enabled else 1

    def _copy(self, snapshot: Snapshot, targets: Mapping[int, int]) -> None:
        if sources := {(rank, target): snapshot.replicas[rank][0] for rank, target in targets.items()}:
            snapshot.copying |= sources
            snapshot.shards = max(snapshot.shards, 2)
            node = {to: self._pool.locations[to].node for to in targets.values()}
            bound_for = Counter(node[to] for to in targets.values())
            self._pool.send_each(
                (to, Copy(snapshot.id, rank, source, bound_for[node[to]])) for (rank, to), source in sources.items()
            )

    def _forget(self, gone: frozenset[int]) -> None:
        for snapshot in self.held:
            snapshot.replicas = [[slot for slot in holders if slot not in gone] for holders in snapshot.replicas]
            copying = snapshot.copying.items()
            snapshot.copying = {key: source for key, source in copying if source not in gone and key[1] not in gone}
        self.held = [snapshot for snapshot in self.held if all(snapshot.replicas)]
