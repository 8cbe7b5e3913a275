"""The driver's record of the worker processes, which boot in groups of one node and have no rank of their own."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.policy.view import SlotView, Supply

SLOW_FACTORY = 5.0  # Seconds. Spares that have built such a model ahead go before survivors, which would have to.


class State(Enum):
    BOOTING = auto()
    IDLE = auto()
    BUSY = auto()  # It has a rank, or has yet to leave its generation.


@dataclass(eq=False)
class Group:
    """One Ray Train group. It lives and dies as a whole, and with the slot that booted it."""

    id: int
    node: str
    owner: int
    batch: int  # Groups that were booted by one decision have the same.
    boot_began: float
    spare: bool
    workers: dict[int, "Worker"] = field(default_factory=dict)  # By slot.


@dataclass(eq=False)
class Worker:
    group: Group = field(repr=False)
    slot: int
    state: State = State.BOOTING
    pid: int | None = None
    heartbeat: messages.Heartbeat | None = None
    idle_since: float = 0.0
    has_model: bool = False
    generation: int = 0  # The last one that it has joined.


class WorkerPool:
    def __init__(self, slots: SlotPool) -> None:
        self.groups: dict[int, Group] = {}
        self.booting: set[Group] = set()
        self.proven: set[str] = set()  # Nodes that have trained, or passed a proof.
        self.reusable = True  # Whether a worker of this recipe can serve a second generation.
        self.factory_seconds = 0.0
        self._slots = slots
        self._at: dict[int, dict[int, Worker]] = defaultdict(dict)  # By slot and group.
        self._ids = itertools.count(1)
        self._batches = itertools.count()
        slots.on_release.append(self._forget)

    def get(self, slot: int, group: int | None) -> Worker | None:
        return self._at[slot].get(group) if group is not None and slot in self._at else None

    def idle_at(self, slot: int) -> list[Worker]:
        return [worker for worker in self._at.get(slot, {}).values() if worker.state is State.IDLE]

    def send(self, worker: Worker, order: messages.WorkerOrder) -> None:
        self._slots.send(worker.slot, messages.ToWorker(worker.group.id, order))

    def views(self) -> Iterator[SlotView]:
        pool = self._slots
        yield from map(SlotView, pool.pending)
        for slot, location in pool.locations.items():
            workers = self._at[slot].values()
            supply, since = Supply.NONE, 0.0
            for worker in workers:
                if worker.state is State.IDLE or (worker.state is State.BUSY and self.reusable):
                    supply = Supply.READY if location.node in self.proven else Supply.UNPROVEN
                    since = worker.idle_since
                    break
                if worker.state is State.BOOTING:
                    supply = Supply.BOOTING
            yield SlotView(slot, location.node, pool.arrived[slot], pool.deadline(slot), supply, len(workers), since)

    def boot(self, slots: Iterable[int], now: float, *, spare: bool, build_ahead: bool) -> list[Group]:
        on_node = defaultdict(list)
        for slot in sorted(slots):
            on_node[self._slots.locations[slot].node].append(slot)
        batch = next(self._batches)
        groups = [Group(next(self._ids), node, members[0], batch, now, spare) for node, members in on_node.items()]
        for group, members in zip(groups, on_node.values(), strict=True):
            self.groups[group.id] = group
            self.booting.add(group)
            for slot in members:
                group.workers[slot] = self._at[slot][group.id] = Worker(group, slot)
            self._slots.send(group.owner, messages.BootGroup(group.id, tuple(members), build_ahead and self.reusable))
        return groups

    def note_idle(self, worker: Worker, now: float, *, has_model: bool) -> bool:
        """True if this ends its group's boot."""
        worker.state = State.IDLE
        worker.idle_since = now
        worker.has_model = has_model
        group = worker.group
        if group not in self.booting or any(each.state is State.BOOTING for each in group.workers.values()):
            return False
        self.booting.remove(group)
        return True

    def enlist(self, slots: Collection[int], generation: int, *, exclusive: bool) -> dict[int, Worker]:
        """One idle worker of each slot. With `exclusive`, others that have used its device are ended."""
        idle = {slot: self.idle_at(slot) for slot in slots}
        slow = self.factory_seconds >= SLOW_FACTORY
        built_ahead = slow and all(any(worker.has_model for worker in workers) for workers in idle.values())

        def merit(worker: Worker) -> tuple[bool, int, int]:
            return built_ahead and worker.has_model, worker.generation, -worker.group.id

        chosen = {slot: max(workers, key=merit) for slot, workers in idle.items()}
        for worker in chosen.values():
            worker.state = State.BUSY
            worker.generation = generation
            worker.heartbeat = None
            worker.has_model = False
        serving = {worker.group for worker in chosen.values()}
        for worker in (worker for workers in idle.values() for worker in workers):
            if worker.generation and worker.group not in serving and worker.group.id in self.groups:
                if exclusive:
                    self.end(worker.group)
                elif slow and not worker.has_model:
                    worker.state = State.BOOTING
                    self.send(worker, messages.Prepare())
        return chosen

    def end(self, group: Group) -> None:
        if self.groups.pop(group.id, None):
            self.booting.discard(group)
            for slot in group.workers:
                del self._at[slot][group.id]
                self._slots.send(slot, messages.Dismiss(group.id))

    def groups_at(self, slots: Iterable[int]) -> set[Group]:
        return {worker.group for slot in slots for worker in self._at.get(slot, {}).values()}

    def _forget(self, slots: Collection[int]) -> None:
        """Slots have gone. An idle worker of theirs lingers unused, since its end would take its group's others."""
        for group in self.groups_at(slots):
            if group.owner in slots or group in self.booting:
                self.end(group)
        for slot in slots:
            for worker in self._at.pop(slot, {}).values():
                del worker.group.workers[slot]
        if len(self.proven) > 2 * len(self._slots.locations):
            self.proven &= {location.node for location in self._slots.locations.values()}
