"""The generations that exist, and the orders that move each one from booting to its end."""

import itertools
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.actors.actor_options import NODE_LABEL, actor_options
from elastic_fsdp.cluster.actors.launcher import Launcher, launcher_environment
from elastic_fsdp.cluster.actors.mailbox import Letter, Mailbox
from elastic_fsdp.cluster.driver.connection import Hardware
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.snapshot_tracker import choose_keepers
from elastic_fsdp.cluster.policy.scaling import RUNNING, Phase


class GenerationManager:
    def __init__(
        self, setup: messages.Setup, hardware: Hardware, pool: SlotPool, *, snapshots: bool, watch_preemption: bool
    ) -> None:
        self.generations: dict[int, Generation] = {}
        self._hardware, self._pool, self._snapshots = hardware, pool, snapshots
        self._ids, self._turns = itertools.count(1), itertools.count()
        self._gpu_users: deque[list[messages.CheckIn]] = deque(maxlen=2)
        self._setup, self._watch_preemption, self._openings = setup, watch_preemption, itertools.count()
        self.open()

    def open(self) -> None:
        """Start the mailbox and the launcher: beside the driver, so that no other node's loss takes them."""
        options = {"num_cpus": 0, "label_selector": {NODE_LABEL: ray.get_runtime_context().get_node_id()}}
        driver, number = self._pool.driver, next(self._openings)
        # Every worker keeps one call open.
        mailbox = ray.remote(Mailbox).options(
            **options, **actor_options(driver, f"mailbox-{number}"), max_concurrency=100_000
        )
        self._mailbox: Any = mailbox.remote(self._setup)
        environment = launcher_environment(watch_preemption=self._watch_preemption)
        launcher: Any = ray.remote(Launcher).options(
            **options, **actor_options(driver, f"launcher-{number}", **environment)
        )
        self._launcher = launcher.remote(self._mailbox, watch_preemption=self._watch_preemption)
        self._launcher_alive = self._launcher.ping.remote()

    @property
    def running(self) -> Generation | None:
        return next((generation for generation in self.generations.values() if generation.phase in RUNNING), None)

    def collect(self, timeout: float) -> list[Letter]:
        """Wait for news from the workers, and update their heartbeats. Raises RayError if an actor has died."""
        if ray.wait([self._launcher_alive], timeout=0)[0]:
            ray.get(self._launcher_alive)
            self._launcher_alive = self._launcher.ping.remote()
        letters, beats = ray.get(self._mailbox.collect.remote(timeout))
        for id_, generation in self.generations.items():
            generation.beats = beats.get(id_, {})
        return letters

    def boot(self, slots: frozenset[int], now: float) -> Generation:
        places = self._pool.places
        generation = Generation(next(self._ids), {slot: places[slot].node for slot in slots}, now)
        self.generations[generation.id] = generation
        nodes, hardware = sorted(generation.nodes.values()), self._hardware
        self._launcher.boot.remote(generation.id, nodes, hardware.device_type, hardware.threads)
        return generation

    def start(
        self, generation: Generation, source: messages.FromSnapshot | Commit | None, skip: Sequence[tuple[int, int]]
    ) -> None:
        generation.phase, generation.source, generation.turn = Phase.RESTORING, source, next(self._turns)
        seats, places = generation.seats(), self._pool.places
        predecessors = defaultdict(list)
        for worker in itertools.chain(*self._gpu_users):
            predecessors[worker.node].append(worker.pid)
        self._gpu_users.append(list(generation.workers.values()))
        go = messages.Go(
            turn=generation.turn,
            source=source,
            slots=self._pool.handles(),
            seats=seats,
            gpus=tuple(places[seat].gpu for seat in seats),
            keepers=self._keepers(generation, generation.nodes),
            predecessors={node: tuple(pids) for node, pids in predecessors.items()},
            skip=tuple(skip),
        )
        self.order(generation, go)

    def halt(self, generation: Generation, *, urgent: bool, snapshot: bool) -> None:
        generation.phase, generation.hurried = Phase.HALTING, urgent
        keepers = self._keepers(generation, self._pool.staying) if snapshot else None
        self.order(generation, messages.HaltOrder(urgent, self._pool.handles(), keepers))

    def save(self, generation: Generation) -> None:
        generation.save_ordered = True
        self.order(generation, messages.SaveOrder())

    def order(self, generation: Generation, order: messages.Order) -> None:
        # Waiting keeps the orders in sequence, which calls to an async actor otherwise are not.
        ray.get(self._mailbox.order.remote(generation.id, order))

    def end(self, generation: Generation) -> None:
        """Never waits for a worker. Those that have yet to start exit when they do."""
        del self.generations[generation.id]
        self._mailbox.close.remote(generation.id)
        generation.kill()

    def close(self) -> None:
        for generation in self.generations.values():
            generation.kill()
        ray.kill(self._launcher)
        ray.kill(self._mailbox)

    def _keepers(self, generation: Generation, slots: Mapping[int, str]) -> messages.Holders | None:
        return choose_keepers(generation.seats(), slots) if self._snapshots and generation.snapshots_fit else None
