"""The driver's loop: observe, let the policy decide, and carry it out."""

import math
import threading
import time
from contextlib import suppress

from ray.exceptions import RayError

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.actors.mailbox import Letter
from elastic_fsdp.cluster.driver.capacity import Capacity
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.connection import Hardware
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.generation_manager import GenerationManager
from elastic_fsdp.cluster.driver.health import Health
from elastic_fsdp.cluster.driver.recovery import NotNow, Recovery
from elastic_fsdp.cluster.driver.reporting import Reporter
from elastic_fsdp.cluster.driver.slot_pool import SlotPool, draining_nodes
from elastic_fsdp.cluster.policy import scaling
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.cluster.policy.rollback import MAX_ROLLBACKS, BadSteps
from elastic_fsdp.cluster.policy.scaling import SPARE, Phase
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointDamaged, ElasticError, Stopped, StorageUnavailable, TrainingFailed
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.training import reports

_TICK = 0.1
_DRAIN_POLL = 0.5
_LEAVING_MARGIN = 3.0
_CHECK_TIMEOUT = 30.0


class Supervisor:
    def __init__(
        self,
        config: Config,
        setup: messages.Setup,
        hardware: Hardware,
        committer: Committer,
        bus: EventBus,
        marker: str | None,
        stop: threading.Event,
    ) -> None:
        self.config, self.setup, self.committer, self.bus, self.stop = config, setup, committer, bus, stop
        self.now = time.monotonic()
        sizes = scaling.useful_sizes(config.world_sizes, math.ceil(config.global_batch / config.micro_batch))
        self.rules = scaling.Rules(sizes, config.standby, exclusive=hardware.device_type == "cuda")
        self.pool = SlotPool(committer.driver, hardware.resources, config.node_labels, marker)
        self.capacity = Capacity(config, hardware, self.pool, bus)
        self.recovery = Recovery(config, self.pool, committer, bus, self.now)
        self.health = Health(config, self.pool, bus, self.recovery.committed_step)
        self.bad_steps = BadSteps(config.max_loss_spike)
        self.reporter = Reporter(config, bus, sizes)
        self.manager = GenerationManager(
            setup, hardware, self.pool, snapshots=config.snapshot_every != 0, watch_preemption=draining_nodes() is None
        )
        self.outcome: ElasticError | None = None
        """Why the job will end before its last step, once what can be saved has been."""
        self._next_drain_poll = self._boot_spares_after = 0.0
        self._spare_failures = 0

    def run(self) -> Commit:
        """Return the last step's commit, or raise the reason why there will be none."""
        try:
            acted = True
            while not (self.recovery.finished and (latest := self.recovery.latest)):
                try:
                    acted = self._tick(wait=not acted)
                except RayError as error:
                    self._replace_own_actors(error)
            return latest
        finally:
            self.manager.close()
            self.pool.release(list(self.pool.slots))

    def _tick(self, *, wait: bool) -> bool:
        self._observe(self.manager.collect(_TICK if wait else 0))
        if self.recovery.committed_step >= self.config.steps:
            return False
        if self.outcome and not (self.manager.generations or self.recovery.saves.attempts or self.recovery.unsaved):
            raise self.outcome
        actions = scaling.decide(self._view(), self.rules)
        for action in actions:
            self._carry_out(action)
        return bool(actions)

    def _replace_own_actors(self, error: RayError) -> None:
        """The mailbox or the launcher has died, at the hands of a newer driver or of Ray's memory monitor."""
        self.committer.check(_CHECK_TIMEOUT)
        self.now = time.monotonic()
        if verdict := self.health.verdict(self.now):
            raise verdict
        self._fail_outside_workers(Fault("crash", "an actor on the driver's node died", str(error)))
        for generation in list(self.manager.generations.values()):
            self._end(generation)
        self.manager.close()
        self.manager.open()

    @property
    def _ending(self) -> bool:
        at_the_end = any(generation.step >= self.config.steps for generation in self.manager.generations.values())
        return self.outcome is not None or at_the_end

    def _observe(self, letters: list[Letter]) -> None:
        now = self.now = time.monotonic()
        if self.committer.fatal:
            raise self.committer.fatal
        if self.outcome is None and (self.stop.is_set() or self.committer.stop_requested):
            self.bus.emit("stopping", "stopping after a save")
            self.outcome = Stopped()

        for lost in self.capacity.poll(now, trained=self.reporter.trained):
            self.health.slot_lost(lost.slot, now)
            self.reporter.cause = "node lost"
            if lost.out_of_memory:
                self._fail_outside_workers(Fault("crash", "a slot's node ran out of memory", str(lost.error)))
        self.recovery.snapshots.keep_only(self.pool.handles())
        if now >= self._next_drain_poll:
            self._next_drain_poll = now + _DRAIN_POLL
            self._note_drains(draining_nodes() or {})

        for id_, rank, message in letters:
            if generation := self.manager.generations.get(id_):
                self._receive(generation, rank, message)
        for generation in list(self.manager.generations.values()):
            if fault := self.health.hang_of(generation, now):
                self._fail(generation, fault)
        self.outcome = self.outcome or self.health.verdict(now)
        self.health.avoid_bad_nodes(self.capacity.unusable, now)
        self.capacity.say_if_waiting(
            now, idle=not (self.manager.running or self._ending), trained=self.reporter.trained
        )

        for attempt in self.recovery.poll(now, ending=self._ending):
            if generation := self.manager.generations.get(attempt.generation or 0):
                self.manager.order(generation, messages.Settled(attempt.directory))
        running = self.manager.running
        if running and running.phase is Phase.TRAINING and not running.save_ordered and self.recovery.save_due(now):
            self.manager.save(running)

    def _note_drains(self, deadlines_ms: dict[str, int]) -> None:
        if self.capacity.note_drains(deadlines_ms, self.now):
            # Insurance, and a fresh measure of how early the workers must halt.
            self.recovery.save_soon, self._boot_spares_after = True, 0.0

    def _receive(self, generation: Generation, rank: int, message: object) -> None:
        match message:
            case messages.Placed():
                generation.placement_group = message.placement_group
            case messages.CheckIn():
                generation.workers[rank] = message
                self.health.limit.observe_launch(self.now - generation.booted)
            case messages.Ready() if generation.all_reported(message, rank):
                generation.phase, self._spare_failures = Phase.READY, 0
                self.health.booted(generation)
                self.reporter.ready(generation, self.now)
            case messages.Restored() if rank == 0:
                generation.step = message.step
                self.reporter.resumed(generation, self.health.progress)
            case reports.Stepped():
                self._stepped(generation, message)
            case reports.Halted() if generation.all_reported(message, rank):
                generation.phase, generation.step = Phase.HALTED, message.step
            case messages.Snapshotted():
                if message.no_room and generation.snapshots_fit:
                    self.manager.order(generation, messages.StopSnapshots())
                self.recovery.snapshotted(generation, rank, message)
            case reports.Saving():
                generation.save_ordered = False
                self.recovery.saves.begin(generation.id, generation.size, message, self.now)
            case reports.Saved():
                self.recovery.saves.record(rank, message)
            case messages.Preempted():
                self._note_drains(message.deadlines)
            case messages.Failed():
                self._worker_failed(generation, rank, message)
            case messages.GenerationEnded():
                self._fail(generation, self.health.explain_end(generation, message))
            case _:
                self.reporter.relay(generation, rank, message)

    def _stepped(self, generation: Generation, report: reports.Stepped) -> None:
        first = generation.phase is Phase.RESTORING
        if first:
            generation.phase = Phase.TRAINING
        generation.step = report.step
        self.health.progress = max(self.health.progress, report.step)
        self.health.limit.observe(report.seconds, first=first)
        self.reporter.stepped(generation, report, first=first)
        if (rollback := self.bad_steps.observe(report)) is None:
            self.recovery.stepped(self.bad_steps.first_suspect)
            return
        self._end(generation)
        self.reporter.cause = "rollback"
        if len(self.recovery.skip) < MAX_ROLLBACKS:
            self.recovery.roll_back(rollback)
        else:
            self.recovery.snapshots.drop(self.pool.handles())
            self.outcome = self.outcome or TrainingFailed(
                f"giving up after {MAX_ROLLBACKS} rollbacks: {rollback.reason}. Check the data, or go back with "
                "`elastic-fsdp rewind` and lower the learning rate"
            )

    def _worker_failed(self, generation: Generation, rank: int, report: messages.Failed) -> None:
        error, restoring = report.error, generation.phase is Phase.RESTORING
        if isinstance(error, CheckpointDamaged) and restoring and generation.source:
            self.recovery.unreadable(generation.source, str(error))
            self._end(generation)
        elif error and not error.retryable and not self._is_spare(generation):
            self.outcome = self.outcome or error
            self._end(generation)
        else:
            fault = self.health.explain(generation, rank, report)
            self._fail(generation, fault, counts=not isinstance(error, StorageUnavailable))

    def _is_spare(self, generation: Generation) -> bool:
        """Whether training goes on without this generation."""
        return generation.phase in SPARE and self.manager.running is not None

    def _fail(self, generation: Generation, fault: Fault, *, counts: bool = True) -> None:
        # Where a slot has gone, the user has been told of the node, and no worker is to blame.
        if generation.nodes.keys() <= self.pool.slots.keys():
            spare, running = self._is_spare(generation), self.manager.running
            self.reporter.fault(generation, fault, spare=spare)
            standby = spare and running and running.nodes == generation.nodes
            if counts and not standby and not self.health.excuses(fault, self.now):
                self.health.record(fault, generation.nodes, self.now, halts_training=not spare)
                self.health.suspect_newcomers(fault, generation, self.now)
            if spare:
                self._boot_spares_after = self.now + min(5.0 * 2**self._spare_failures, 600.0)
                self._spare_failures = min(self._spare_failures + 1, 10)
        self._end(generation)

    def _fail_outside_workers(self, fault: Fault) -> None:
        self.reporter.fault(None, fault, spare=False)
        self.health.record(fault, (), self.now, halts_training=True)

    def _end(self, generation: Generation) -> None:
        self.manager.end(generation)
        self.recovery.generation_ended(generation)
        self.reporter.ended(generation)

    def _view(self) -> scaling.View:
        now, recovery, generations = self.now, self.recovery, self.manager.generations.values()
        running = self.manager.running
        return scaling.View(
            now=now,
            slots=self.pool.views(),
            generations=tuple(
                scaling.GenerationView(
                    generation.id,
                    frozenset(generation.nodes),
                    generation.phase,
                    hurried=generation.hurried,
                    saving=generation.save_ordered or bool(recovery.saves.of(generation.id)),
                    secured=recovery.secured(generation.step),
                )
                for generation in generations
            ),
            ending=self._ending,
            ends_before_a_boot=running is not None and self.reporter.ends_before_a_boot(running),
            flaps=self.pool.flaps(now),
            time_to_leave=_LEAVING_MARGIN + 2 * (self.reporter.step_seconds + recovery.save_seconds(now)),
            holders=recovery.needed_holders(restoring=running is not None and running.phase is Phase.RESTORING),
            can_restore=recovery.can_restore,
            can_hand_over=running is None or recovery.can_hand_over(running),
            can_save=recovery.can_save(now),
            unsaved_snapshot=recovery.unsaved is not None and not recovery.saves.attempts,
            boot_spares_after=self._boot_spares_after,
            ask_after=self.capacity.ask_after,
            hold=self.capacity.hold,
        )

    def _carry_out(self, action: scaling.Action) -> None:
        generations = self.manager.generations
        match action:
            case scaling.Ask(count):
                self.pool.ask(count, self.now)
            case scaling.Release(slots):
                self.pool.release(slots)
            case scaling.GiveBack(slots):
                self.capacity.give_back(slots, self.now)
            case scaling.Boot(slots):
                self.reporter.booting(self.manager.boot(slots, self.now), self.manager.running)
            case scaling.Start(id_):
                with suppress(NotNow):
                    self.manager.start(generations[id_], self.recovery.source(), self.recovery.skip)
            case scaling.Halt(id_, urgent):
                leaving = not generations[id_].nodes.keys() <= self.pool.staying.keys()
                self.reporter.cause = "node leaving" if leaving else "growth"
                self.manager.halt(generations[id_], urgent=urgent, snapshot=not self._ending)
            case scaling.Save(id_):
                self.manager.save(generations[id_])
            case scaling.End(id_):
                self._end(generations[id_])
            case scaling.Rescue():
                self.recovery.rescue(self.setup.environment, self.now)
