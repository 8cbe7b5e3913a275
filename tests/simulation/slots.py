"""Nodes, slots that follow `actors/slot_actor.py`, and the `SlotProvider` that places them as Ray would."""

import itertools
import pickle
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass

from elastic_fsdp.checkpoint.format.manifest import Entry, Receipt, StoredObject, catalogue
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.interfaces import Answer, SlotLocation, SlotLost
from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.errors import ObjectMissing, StorageError, StorageUnavailable
from tests.simulation.generation import Generation
from tests.simulation.state import FETCH_TIMEOUT, frozen_shard, shard, shard_name
from tests.simulation.storage import RUN
from tests.simulation.timeline import Process
from tests.simulation.workers import Group

_ANSWER_SECONDS = 2.0
_NO_ROOM = "the node is full"


def receipt(rank, frozen=None, of_frozen=False):
    """That of a part which leaves out the weights `frozen`, or of those. An empty tensor stands for them."""
    stored = StoredObject(shard_name(rank), len(shard(0)), 1, "0" * 32)
    entries = [(("model",), Entry((0,), "float32"), None)] if frozen else []
    listed = catalogue(entries, {("model",): frozen.decode()} if frozen and not of_frozen else {})
    return pickle.dumps(Receipt(rank, listed, (stored,), {}))


@dataclass(eq=False)
class Node:
    name: str
    size: int
    deadline: float | None = None
    silent_since: float | None = None  # It answers nothing, and Ray has yet to declare it dead.
    slowdown: float = 1.0
    slow_uploads: float = 1.0
    exit_seconds: float = 15.0  # What a process may take to free its GPU.
    cut_off: bool = False  # Ray reaches it, and the collectives of other nodes do not.

    def __post_init__(self):
        self.free = self.size

    @property
    def silent(self):
        return self.silent_since is not None


class Slot:
    def __init__(self, provider, id_, avoid):
        self.provider = provider
        self.world = provider.world
        self.id = id_
        self.avoid = avoid
        self.node = self.location = None
        self.latency = self.world.random.choice((0.01, 0.01, 0.1))
        self.started = self.next_answer = self.last_used = 0.0
        self.known = False  # The driver has heard where it is.
        self.dead_from = None  # When the driver can know that it has died.
        self.workers = {}  # By group, those that have checked in.
        self.outbox = []
        self.parts = {}  # By snapshot and rank.
        self.loans = {}  # By group, the part that the worker is writing or will write.
        self.in_transit = []  # The parts that are being copied here or uploaded.
        self._cancelled = set()
        self._inbox = deque()
        self._retain = messages.Retain(frozenset(), SnapshotId(-1, -1), buffers=1)

    @property
    def reachable(self):
        return self.dead_from is None and self.node.silent_since is None

    def die(self, known_from):
        if self.dead_from is None:
            self.dead_from = known_from
            if self.node:
                self.node.free += 1
            for group in list(self.provider.groups_at.get(self.id, ())):
                group.slot_died(self)

    def tell(self, group, message):
        if isinstance(message, messages.Idle | messages.Gone):
            self.loans.pop(group, None)
        self.outbox.append(messages.Envelope(group, message))

    def deliver(self, orders=()):
        self._inbox.extend(orders)
        while self._inbox and self.reachable:
            self._obey(self._inbox.popleft())

    def lend(self, group, part):
        self.loans[group] = part
        self.world.invariants.slot_grew(self)

    def keep(self, group, snapshot, rank):
        """Returns why another part would not fit, if so."""
        if group in self.loans:
            self._add(snapshot, rank, self.loans.pop(group))
        return None if self.world.script.snapshots_fit or len(self.parts) >= self._retain.buffers else _NO_ROOM

    def _obey(self, order):
        match order:
            case messages.ToWorker() if worker := self.workers.get(order.group):
                self.world.timeline.after(worker.latency, worker.deliver, order.order)
            case messages.BootGroup() if group := self.provider.groups.get(order.group):
                group.boot()
            case messages.Dismiss() if worker := self.workers.get(order.group):
                worker.dismiss()
            case messages.Dismiss():
                self.tell(order.group, messages.Gone(by_itself=False))
            case messages.Retain():
                self._retain = order
                self._free()
            case messages.Copy():
                Process(self.world.timeline, self._copy(order))
            case messages.Upload():
                Process(self.world.timeline, self._upload(order, self.parts.get((order.snapshot, order.rank))))
            case messages.CancelUploads():
                self._cancelled.add(order.directory)

    def _add(self, snapshot, rank, part):
        self.parts[snapshot, rank] = part
        self._free()

    def _free(self):
        order = self._retain
        self.parts = {key: part for key, part in self.parts.items() if key[0] > order.decided or key[0] in order.keep}

    def _copy(self, order):
        source = self.provider.slots.get(order.source)
        part = source.parts.get((order.snapshot, order.rank)) if source else None
        fits = self.world.script.snapshots_fit
        if part and fits:
            self.in_transit.append(part)
            self.world.invariants.slot_grew(self)
            yield self.world.random.choice((0.05, 0.3, 1.0))
            deadline = self.world.now + FETCH_TIMEOUT
            while source.node.silent and self.world.now < deadline:
                part.extra = True
                yield 1.0
            self.in_transit.remove(part)
        done = bool(part) and fits and source.reachable
        if done:
            self._add(order.snapshot, order.rank, part)
        self.tell(None, messages.Copied(order.snapshot, order.rank, done, None if fits else _NO_ROOM))

    def _upload(self, order, part):
        world, directory, rank = self.world, order.directory, order.rank
        if part is None:
            self.tell(None, messages.Saved(directory, rank, None, ObjectMissing("a slot lacks its part")))
            return
        self.in_transit.append(part)
        world.reach("save")
        ends = world.now + world.upload_seconds() * self.node.slow_uploads
        while world.now < ends and directory not in self._cancelled:
            yield min(ends - world.now + 1e-6, 4.0)
        if directory not in self._cancelled:
            yield from world.store.outlast_outage()
        while self.dead_from is None and self.node.silent:
            yield 2.0
        self.in_transit.remove(part)
        if directory in self._cancelled:
            self.tell(None, messages.Saved(directory, rank, None, StorageError("the transfer was cancelled")))
        elif world.store.down:
            self.tell(None, messages.Saved(directory, rank, None, StorageUnavailable("the storage did not answer")))
        elif self.reachable:
            frozen = frozen_shard(part.step, world.script)
            data = frozen if order.frozen else shard(part.step, part.end_of)
            world.store.write(f"{RUN}/{directory}/{shard_name(rank)}", data)
            self.tell(None, messages.Saved(directory, rank, receipt(rank, frozen, order.frozen)))
            if len(world.store.folders[f"{RUN}/{directory}"]) == part.world:
                world.reach("commit")


class SimulatedSlots:
    driver_node = "head"

    def __init__(self, world, config):
        self.world = world
        self.config = config
        self.slots = {}
        self.groups = {}  # Those that have a process, or will have.
        self.groups_at = defaultdict(list)  # The same, by slot.
        self.generation = None  # The last that the driver has formed.
        self.stores = {}  # By each open rendezvous, the workers that have come there for a proof.
        self.blocked = 0.0  # Seconds for which calls have held up the driver in this tick.
        self.waited = False  # The last poll was prepared to wait.
        self.orders = []  # Not yet sent off, each with its slot.
        self._ports = itertools.count()

    def request(self, slot, avoid):
        assert slot not in self.slots
        if self.world.random.random() < self.world.script.refusals:
            self.blocked += 5.0
            raise SlotLost("Ray takes no request now")
        self.slots[slot] = Slot(self, slot, avoid)

    def release(self, slot):
        if self.generation and not self.generation.ended and self.slots[slot] in self.generation.slots:
            self.generation.end()
        self.slots.pop(slot).die(self.world.now)

    def send(self, slot, order):
        self.orders.append((slot, order))

    def flush(self):
        """Send the orders off. A real driver polls again at once, however late the answers are taken in."""
        batches = defaultdict(list)
        for id_, order in self.orders:
            if slot := self.slots.get(id_):
                self._note(slot, order)
                batches[slot].append(order)
        self.orders = []
        for slot, batch in batches.items():
            self.world.timeline.after(slot.latency, slot.deliver, batch)

    def poll(self, timeout):
        self.waited = timeout > 0
        now = self.world.now
        answers = {}
        vacant = None
        for id_, slot in self.slots.items():
            if slot.dead_from is not None:
                if now >= slot.dead_from:
                    answers[id_] = SlotLost("the actor died")
            elif slot.node is None:
                vacant = [n for n in self.world.nodes if n.free and n.deadline is None] if vacant is None else vacant
                self._place(slot, vacant)
            elif (slot.outbox or now >= slot.next_answer) and slot.reachable:
                slot.next_answer = now + _ANSWER_SECONDS
                slot.known = True
                heartbeats = {group: worker.heartbeat() for group, worker in slot.workers.items()}
                answers[id_] = Answer(slot.location, slot.outbox, heartbeats)
                slot.outbox = []
        return answers

    def drains(self):
        return {node.name: node.deadline - self.world.now for node in self.world.nodes if node.deadline is not None}

    @contextmanager
    def rendezvous(self):
        address = messages.Rendezvous("head", next(self._ports))
        self.stores[address] = []
        yield address
        del self.stores[address]

    def stack_of(self, slot, group):
        self.blocked += 0.0 if self.slots[slot].reachable else 2.0
        return ""

    def _place(self, slot, vacant):
        if node := next((node for node in vacant if node.name not in slot.avoid), None):
            node.free -= 1
            if not node.free:
                vacant.remove(node)
            slot.node, slot.location = node, SlotLocation(node.name, node.name, None)
            slot.started = slot.next_answer = slot.last_used = self.world.now + self.world.random.uniform(0.2, 2.5)

    def _note(self, slot, order):
        """Keep the books on an order at the moment at which the driver gives it."""
        invariants = self.world.invariants
        match order:
            case messages.BootGroup():
                invariants.booting(self, order)
                Group(slot, order)
            case messages.Dismiss() if (group := self.groups.get(order.group)) and not group.dismissed:
                if self.generation and group in self.generation.groups:
                    self.generation.end()
                invariants.dismissing(group)
                group.dismissed = True
            case messages.ToWorker(order=messages.Join() as join):
                if self.generation is None or self.generation.id != join.generation:
                    self.generation, earlier = Generation(self, join), self.generation
                    invariants.starting(self.generation, earlier)
                self.generation.expect(slot, slot.workers.get(order.group), join)
            case messages.Copy() if source := self.slots.get(order.source):
                invariants.copying(self, source.parts.get((order.snapshot, order.rank)))
            case messages.ToWorker(order=messages.HaltOrder(urgent)):
                self.generation.urged |= urgent
                self.world.reach("hand-over")
            case messages.ToWorker(order=messages.Leave()):
                self.generation.end()
