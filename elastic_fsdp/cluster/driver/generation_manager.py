"""The generations that exist, and the orders that move each one from booting to its end."""

import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.snapshot_tracker import choose_replicas
from elastic_fsdp.cluster.interfaces import WorkerLauncher
from elastic_fsdp.cluster.policy.view import RUNNING, Phase


class GenerationManager:
    def __init__(self, launcher: WorkerLauncher, pool: SlotPool, *, snapshots: bool) -> None:
        self.generations: dict[int, Generation] = {}
        self._launcher = launcher
        self._pool = pool
        self._snapshots = snapshots
        self._ids = itertools.count(1)
        self._start_indexes = itertools.count()
        self._last_started: deque[Generation] = deque(maxlen=2)

    @property
    def running(self) -> Generation | None:
        return next((generation for generation in self.generations.values() if generation.phase in RUNNING), None)

    def collect(self, timeout: float) -> list[messages.Envelope]:
        """Wait for messages from the workers, and update their heartbeats."""
        envelopes, heartbeats = self._launcher.collect(timeout)
        for id_, generation in self.generations.items():
            generation.heartbeats = heartbeats.get(id_, {})
        return envelopes

    def boot(self, slots: frozenset[int], now: float) -> Generation:
        locations = self._pool.locations
        nodes = {slot: locations[slot].node for slot in slots}
        generation = Generation(next(self._ids), nodes, now, booted_as_spare=self.running is not None)
        self.generations[generation.id] = generation
        self._launcher.boot(generation.id, generation.nodes)
        return generation

    def start(
        self, generation: Generation, source: messages.FromSnapshot | Commit | None, skip: Sequence[tuple[int, int]]
    ) -> None:
        generation.phase = Phase.RESTORING
        generation.source = source
        generation.start_index = next(self._start_indexes)
        predecessors = defaultdict(list)
        for earlier in self._last_started:
            for worker in earlier.workers.values():
                predecessors[worker.node].append(worker.pid)
        self._last_started.append(generation)
        slot_of_rank = generation.slot_of_rank()
        locations = self._pool.locations
        go = messages.Go(
            start_index=generation.start_index,
            source=source,
            slots=self._pool.handles(),
            slot_of_rank=slot_of_rank,
            gpus=tuple(locations[slot].gpu for slot in slot_of_rank),
            replicas=self._replicas(generation, generation.nodes),
            predecessors={node: tuple(pids) for node, pids in predecessors.items()},
            skip=tuple(skip),
        )
        self.order(generation, go)

    def halt(self, generation: Generation, *, urgent: bool, snapshot: bool) -> None:
        generation.phase = Phase.HALTING
        generation.halting_urgently = urgent
        replicas = self._replicas(generation, self._pool.staying) if snapshot else None
        self.order(generation, messages.HaltOrder(urgent, self._pool.handles(), replicas))

    def save(self, generation: Generation) -> None:
        generation.save_ordered = True
        self.order(generation, messages.SaveOrder())

    def order(self, generation: Generation, order: messages.Order) -> None:
        self._launcher.order(generation.id, order)

    def end(self, generation: Generation) -> None:
        del self.generations[generation.id]
        self._launcher.end(generation.id)

    def _replicas(self, generation: Generation, slots: Mapping[int, str]) -> messages.Replicas | None:
        if not (self._snapshots and generation.snapshots_fit):
            return None
        return choose_replicas(generation.slot_of_rank(), slots)
