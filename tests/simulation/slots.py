"""Nodes, and the `SlotProvider` that places one driver's slots on them as Ray would."""

import pickle
from dataclasses import dataclass, field

from elastic_fsdp.checkpoint.format.manifest import Receipt, StoredObject, catalogue
from elastic_fsdp.cluster.interfaces import SlotLocation, SlotLost
from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.errors import ObjectMissing, StorageUnavailable
from elastic_fsdp.training.reports import Saved
from tests.simulation.storage import RUN
from tests.simulation.timeline import Process


def shard(step):
    """A rank's part of the state. It holds nothing but its step."""
    return b"%08d" % step


def eval_loss(step):
    return float(step * 37 % 101)


def shard_name(rank):
    return f"{rank:05d}-0000.distcp"


def receipt(rank):
    stored = StoredObject(shard_name(rank), len(shard(0)), 0, "0" * 32)
    return pickle.dumps(Receipt(rank, catalogue([]), (stored,), {}))


@dataclass(eq=False)
class Node:
    name: str
    free: int
    deadline: float | None = None
    silent: bool = False
    """It answers nothing, and Ray has yet to declare it dead."""
    gone: bool = False


@dataclass(eq=False)
class Slot:
    avoid: frozenset
    node: Node | None = None
    started: float = 0.0
    next_answer: float = 0.0
    dead_from: float | None = None
    """When the driver can know that it has died."""
    last_used: float = 0.0
    snapshots: dict = field(default_factory=dict)
    """By id and rank, the shard."""
    decided: SnapshotId = field(default_factory=lambda: SnapshotId(-1, -1))

    @property
    def reachable(self):
        return self.dead_from is None and not self.node.silent

    def die(self, known_from):
        if self.dead_from is None:
            self.dead_from = known_from
            if self.node:
                self.node.free += 1


class SimulatedSlots:
    driver_node = "head"

    def __init__(self, world):
        self.slots = {}
        self.blocked = 0.0
        """Seconds for which calls have held up the driver."""
        self._world = world
        self._finished_uploads = []

    def request(self, slot, avoid):
        assert slot not in self.slots
        if self._world.random.random() < 0.01:
            self.blocked += 5.0
            raise SlotLost("Ray takes no request now")
        self.slots[slot] = Slot(avoid)

    def release(self, slot):
        self.slots.pop(slot).die(self._world.now)

    def poll(self):
        now = self._world.now
        answers = {}
        for id_, slot in self.slots.items():
            if slot.dead_from is not None:
                if now >= slot.dead_from:
                    answers[id_] = SlotLost("the actor died")
            elif slot.node is None:
                self._place(slot)
            elif now >= slot.next_answer and slot.reachable:
                slot.next_answer = now + 2.0
                answers[id_] = SlotLocation(slot.node.name, slot.node.name, None, sees_run=True)
        return answers

    def _place(self, slot):
        for node in self._world.nodes:
            if node.free and node.deadline is None and node.name not in slot.avoid:
                node.free -= 1
                slot.node = node
                slot.started = self._world.now + self._world.random.uniform(0.2, 2.5)
                slot.next_answer = slot.last_used = slot.started
                return

    def drains(self):
        return {node.name: node.deadline - self._world.now for node in self._world.nodes if node.deadline is not None}

    def handle(self, slot):
        return self.slots[slot]

    def retain(self, keep, decided):
        for slot in self.slots.values():
            slot.decided = max(slot.decided, decided)
            slot.snapshots = {id_: parts for id_, parts in slot.snapshots.items() if id_ in keep or id_ > decided}

    def receipts(self, snapshot, slot_of_rank):
        for rank, id_ in enumerate(slot_of_rank):
            slot = self.slots[id_]
            if not slot.reachable:
                self.blocked += 10.0 if slot.dead_from is None else 0.5
                raise SlotLost("no answer")
            if rank not in slot.snapshots.get(snapshot, {}):
                raise ObjectMissing("no such part")
        return [receipt(rank) for rank in range(len(slot_of_rank))]

    def upload(self, slot, snapshot, rank, directory):
        Process(self._world.timeline, self._upload(self.slots[slot], snapshot, rank, directory))

    def _upload(self, slot, snapshot, rank, directory):
        world = self._world
        data = slot.snapshots.get(snapshot, {}).get(rank)
        world.reach("save")
        yield world.upload_seconds()
        yield from world.store.outlast_outage()
        while slot.dead_from is None and slot.node.silent:
            yield 2.0
        if data is None or not slot.reachable:
            result = Saved(directory, None, SlotLost("a slot that held the snapshot was lost"))
        elif world.store.down:
            result = Saved(directory, None, StorageUnavailable("the storage did not answer"))
        else:
            world.store.write(f"{RUN}/{directory}/{shard_name(rank)}", data)
            result = Saved(directory, receipt(rank))
        self._finished_uploads.append((rank, result))

    def finished_uploads(self):
        finished, self._finished_uploads = self._finished_uploads, []
        return finished

    def stack_of(self, slot, pid):
        self.blocked += 0.0 if self.slots[slot].reachable else 2.0
        return ""
