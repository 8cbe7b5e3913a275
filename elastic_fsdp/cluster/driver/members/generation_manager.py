"""Forming a generation from idle workers, giving it orders, and getting the workers back. There is one at a time."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.slot_pool import MAX_SILENCE, SlotPool
from elastic_fsdp.cluster.driver.members.worker_pool import WorkerPool
from elastic_fsdp.cluster.driver.state.snapshot_tracker import Snapshot
from elastic_fsdp.cluster.policy.placement import order_ranks
from elastic_fsdp.cluster.policy.view import Phase
from elastic_fsdp.training.control import Permit

# Seconds after which a worker that has not left is killed: where a spare is waiting, and where a boot would follow.
_LEAVE_WITH_SPARE = 3.0
_LEAVE = 20.0
# Seconds for which the job then waits for it to free its GPU, and after which that is used all the same.
_EXIT_FROM_GPU = 30.0
_GPU_HELD = 120.0


class GenerationManager:
    """With `exclusive`, as on GPUs, a slot's device must be free before another process may use it."""

    def __init__(self, slots: SlotPool, workers: WorkerPool, *, exclusive: bool, shard_size: int | None) -> None:
        self.current: Generation | None = None
        self.numbers = itertools.count(1)
        self.exclusive = exclusive
        self.terms: bytes | None = None  # Those of a training function's data, once a generation has settled them.
        self.only_evaluates = False
        self.on_end: list[Callable[[Generation], None]] = []
        self._lingering: dict[int, tuple[int, float]] = {}  # By slot, the group of such a worker, and its time limit.
        self._shard_size = shard_size
        self._slots = slots
        self._workers = workers
        slots.on_release.append(self._forget)

    @property
    def running(self) -> Generation | None:
        return self.current if self.current and self.current.phase is not Phase.ENDED else None

    @property
    def used(self) -> frozenset[int]:
        return self.current.used if self.current else frozenset()

    def start(
        self,
        slots: Collection[int],
        source: Snapshot | Commit | None,
        skip: Sequence[tuple[int, int]],
        now: float,
        *,
        restores_all: bool,
    ) -> Generation:
        assert self.current is None
        id_ = next(self.numbers)
        locations = self._slots.locations
        before = [holders[0] for holders in source.replicas] if isinstance(source, Snapshot) else []
        by_node = order_ranks({slot: locations[slot].node for slot in slots}, before, self._shard_size)
        chosen = self._workers.enlist(slots, id_, exclusive=self.exclusive)
        workers = [chosen[slot] for on_node in by_node for slot in on_node]
        generation = self.current = Generation(id_, workers, source, now, ExitStack())
        left_out = tuple(skip)
        rendezvous = generation.rendezvous.enter_context(self._slots.provider.rendezvous())
        places = ((local, len(on_node), node) for node, on_node in enumerate(by_node) for local in range(len(on_node)))
        join = functools.partial(messages.Join, id_, rendezvous, only_evaluates=self.only_evaluates)
        joins = (
            join(rank, len(workers), *place, own, restores_all, left_out, None if rank else self.terms)
            for rank, (place, own) in enumerate(zip(places, self._shares(source, len(workers)), strict=True))
        )
        self._workers.send_each(workers, joins)
        return generation

    def halt(self, generation: Generation, *, urgent: bool) -> None:
        generation.phase = Phase.HALTING
        generation.halting_urgently = urgent
        self._order(generation, messages.HaltOrder(urgent))

    def allow(self, generation: Generation, permit: Permit) -> None:
        if permit != generation.permit:
            generation.permit = permit
            self._order(generation, permit)

    def end(self, generation: Generation, now: float, *, reuse: bool | None = None) -> None:
        """Have the workers leave, or kill them. Nothing aborts NCCL dependably, so on GPUs that is the default."""
        if generation.phase is Phase.ENDED:
            return
        generation.phase = Phase.ENDED
        generation.ended_at = now
        generation.inside = {
            worker.slot: worker for worker in generation.workers if worker.slot in self._slots.locations
        }
        halted = len(generation.halted) == generation.size
        has_spares = self._workers.all_have_idle(generation.inside.keys())
        generation.time_to_leave = _LEAVE_WITH_SPARE if has_spares and not halted else _LEAVE
        if self._workers.reusable and (halted or not self.exclusive if reuse is None else reuse):
            self._order(generation, messages.Leave())
        else:
            for group in generation.groups:
                self._workers.end(group)
        generation.rendezvous.close()
        for listener in self.on_end:
            listener(generation)

    def note_out(self, slot: int, group: int) -> None:
        """A worker is in no generation any more, or has gone."""
        if self.current and self.current.member(slot, group):
            self.current.inside.pop(slot, None)
        elif slot in self._lingering and self._lingering[slot][0] == group:
            self._free([slot])

    def poll(self, now: float) -> Generation | None:
        """Returns the generation, once it has ended and is rid of its workers."""
        self._free([slot for slot, (_, limit) in self._lingering.items() if now > limit])
        generation = self.current
        if generation is None or generation.phase is not Phase.ENDED:
            return None
        late = now - generation.ended_at - generation.time_to_leave
        if late > 0:
            for worker in generation.inside.values():
                self._workers.end(worker.group)
        if generation.inside and late < (_EXIT_FROM_GPU if self.exclusive else MAX_SILENCE):
            return None
        if self.exclusive and generation.inside:
            self._lingering |= {slot: (worker.group.id, now + _GPU_HELD) for slot, worker in generation.inside.items()}
            self._workers.hold_back(self._lingering.keys())
        self.current = None
        return generation

    def close(self) -> None:
        if self.current:
            self.current.rendezvous.close()

    def _free(self, slots: Collection[int]) -> None:
        for slot in slots:
            del self._lingering[slot]
        if slots:
            self._workers.hold_back(self._lingering.keys())

    def _forget(self, gone: frozenset[int]) -> None:
        if self.current:
            for slot in gone:
                self.current.inside.pop(slot, None)

    def _order(self, generation: Generation, order: messages.WorkerOrder) -> None:
        self._workers.send_each(generation.workers, itertools.repeat(order))

    def _shares(self, source: Snapshot | Commit | None, world: int) -> Iterable[messages.FromSnapshot | Commit | None]:
        """What each rank is told of the source."""
        if not isinstance(source, Snapshot):
            return itertools.repeat(source, world)
        # They are made as they are sent, and by then slots may have gone.
        at, replicas = self._slots.locations.copy(), source.replicas

        def holders(part: int) -> tuple[messages.Holder, ...]:
            return tuple(messages.Holder(slot, at[slot].node) for slot in replicas[part] if slot in at)

        return (
            messages.FromSnapshot(source.id, {part: holders(part) for part in range(rank, len(replicas), world)})
            for rank in range(world)
        )
