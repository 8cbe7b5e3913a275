"""The driver's loop: observe the cluster, let the policy decide, and carry that out."""

import math
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.capacity import Capacity
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.generation_manager import GenerationManager
from elastic_fsdp.cluster.driver.health import Health
from elastic_fsdp.cluster.driver.recovery import Recovery
from elastic_fsdp.cluster.driver.reporting import Reporter
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.interfaces import Cluster, LauncherLost, SlotLost, SlotOutOfMemory
from elastic_fsdp.cluster.policy import actions, scaling
from elastic_fsdp.cluster.policy.faults import Fault, joined
from elastic_fsdp.cluster.policy.rollback import MAX_ROLLBACKS, ROLLBACK_STEPS, Rollback
from elastic_fsdp.cluster.policy.timing import Timing
from elastic_fsdp.cluster.policy.view import SPARE, GenerationView, Phase, Rules, View
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointDamaged, ElasticError, Stopped, StorageUnavailable, TrainingFailed
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.training import reports

_TICK_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.5
_CHECK_TIMEOUT = 30.0


class Supervisor:
    def __init__(
        self, config: Config, cluster: Cluster, committer: Committer, bus: EventBus, stop: threading.Event
    ) -> None:
        self.config = config
        self.cluster = cluster
        self.committer = committer
        self.bus = bus
        self.stop = stop
        self.now = cluster.clock()
        sizes = scaling.useful_sizes(config.world_sizes, math.ceil(config.global_batch / config.micro_batch))
        self.rules = Rules(sizes, config.standby, exclusive=cluster.hardware.device_type == "cuda")
        self.pool = SlotPool(cluster.slots)
        self.capacity = Capacity(config, cluster, self.pool, bus)
        self.manager = GenerationManager(cluster.launcher, self.pool, snapshots=config.snapshot_every != 0)
        self.recovery = Recovery(config, self.pool, committer, bus, self.now)
        self.health = Health(config, self.pool, cluster.launcher, bus, self.recovery.committed_step)
        self.timing = Timing()
        self.reporter = Reporter(config, bus, sizes)
        # Why the job will end before its last step, once what can be saved has been.
        self.early_end: ElasticError | None = None
        self._just_acted = True
        self._next_drain_poll = 0.0
        self._boot_spares_after = 0.0
        self._spare_failures = 0
        cluster.launcher.open()

    def run(self) -> Commit:
        """Return the last step's commit, or raise the reason why there will be none."""
        with closing(self):
            while True:
                if commit := self.tick():
                    return commit

    def tick(self) -> Commit | None:
        """Observe, decide and act once. Returns the last step's commit once there is one."""
        try:
            self._observe(self.manager.collect(0 if self._just_acted else _TICK_SECONDS))
            self._just_acted = False
            if self.recovery.committed_step < self.config.steps:
                self._act()
        except LauncherLost as error:
            self._replace_launcher(error)
        return self.recovery.latest if self.recovery.finished else None

    def close(self) -> None:
        self.cluster.launcher.close()
        self.pool.release(self.pool.slots)

    @property
    def _ending(self) -> bool:
        at_the_end = any(generation.step >= self.config.steps for generation in self.manager.generations.values())
        return self.early_end is not None or at_the_end

    # Observing

    def _observe(self, envelopes: list[messages.Envelope]) -> None:
        self.now = self.cluster.clock()
        self.committer.poll(self.now)
        if self.early_end is None and (self.stop.is_set() or self.committer.stop_requested):
            self.bus.emit("stopping", "stopping after a save")
            self.early_end = Stopped()
        self._observe_slots()
        for id_, rank, message in envelopes:
            if generation := self.manager.generations.get(id_):
                self._receive(generation, rank, message)
        for generation in list(self.manager.generations.values()):
            if fault := self.health.fault_of(generation, self.now):
                self._fail(generation, fault)
        self.early_end = self.early_end or self.health.reason_to_give_up()
        self.health.avoid_bad_nodes(self.capacity.unusable, self.now)
        idle = not (self.manager.running or self._ending)
        self.capacity.say_if_waiting(self.now, idle=idle, trained=self.reporter.trained)
        for attempt in self.recovery.poll(self.now, ending=self._ending):
            if attempt.generation is not None:
                self.manager.order(self.manager.generations[attempt.generation], messages.Settled(attempt.directory))

    def _observe_slots(self) -> None:
        for lost in self.capacity.poll(self.now, trained=self.reporter.trained):
            self.health.slot_lost(lost.slot, self.now)
            self.reporter.cause = "node lost"
            if isinstance(lost.error, SlotOutOfMemory):
                self._fail_outside_workers(Fault("crash", "a slot's node ran out of memory", str(lost.error)))
        self.recovery.snapshots.forget_lost_replicas()
        if self.now >= self._next_drain_poll:
            self._next_drain_poll = self.now + _DRAIN_POLL_SECONDS
            self._note_drains(self.cluster.slots.drains())

    def _note_drains(self, seconds_left: Mapping[str, float]) -> None:
        if self.capacity.note_drains(seconds_left, self.now):
            # Insurance, and a fresh measure of how early the workers must halt.
            self.recovery.save_soon = "a node is being drained"
            self._boot_spares_after = 0.0

    def _receive(self, generation: Generation, rank: int, message: object) -> None:
        match message:
            case messages.CheckIn():
                generation.workers[rank] = message
                self.health.limit.observe_launch(self.now - generation.boot_began)
            case messages.Ready() if generation.all_reported(message, rank):
                generation.phase = Phase.READY
                self._spare_failures = 0
                self.timing.boot_seconds = self.now - generation.boot_began
                self.health.booted(generation)
                self.reporter.ready(generation, self.timing.boot_seconds)
            case messages.Restored() if rank == 0:
                generation.step = message.step
                self.recovery.restored(generation, message)
                self.reporter.resumed(generation, self.health.progress)
            case reports.Stepped():
                self._stepped(generation, message)
            case reports.Halted() if generation.all_reported(message, rank):
                generation.phase = Phase.HALTED
                generation.step = message.step
            case messages.Snapshotted():
                if message.no_room and generation.snapshots_fit:
                    self.manager.order(generation, messages.StopSnapshots())
                self.recovery.snapshotted(generation, rank, message)
            case reports.Saving():
                generation.save_ordered = False
                self.recovery.saving(generation, message, self.now)
            case reports.Saved():
                self.recovery.saves.record(rank, message)
            case messages.Preempted():
                self._note_drains(message.seconds_left)
            case messages.Failed():
                self._worker_failed(generation, rank, message)
            case messages.GenerationEnded():
                excused = message.placement_timed_out and self.health.excuses_placement_timeout(self.now)
                self._fail(generation, self.health.explain_end(generation, message), counts=not excused)
            case _:
                self.reporter.relay(generation, rank, message)

    def _stepped(self, generation: Generation, report: reports.Stepped) -> None:
        first = generation.phase is Phase.RESTORING
        if first:
            generation.phase = Phase.TRAINING
        else:
            self.timing.observe_step(report.seconds)
        generation.step = report.step
        self.health.progress = max(self.health.progress, report.step)
        self.health.limit.observe(report.seconds, first=first)
        self.reporter.stepped(generation, report, first=first)
        if rollback := self.recovery.bad_steps.observe(report):
            self._roll_back(generation, rollback)
        else:
            self.recovery.stepped()

    def _roll_back(self, generation: Generation, rollback: Rollback) -> None:
        self._end(generation)
        self.reporter.cause = "rollback"
        if not rollback.one_too_many:
            self.recovery.roll_back(rollback)
            return
        self.recovery.snapshots.drop()
        self.early_end = self.early_end or TrainingFailed(
            f"giving up after {MAX_ROLLBACKS} rollbacks within {ROLLBACK_STEPS} steps: {rollback.reason}. Check the "
            "data, or go back with `elastic-fsdp rewind` and lower the learning rate"
        )

    # Faults

    def _worker_failed(self, generation: Generation, rank: int, report: messages.Failed) -> None:
        error = report.error
        if isinstance(error, CheckpointDamaged) and generation.phase is Phase.RESTORING and generation.source:
            self.recovery.unreadable(generation.source, str(error))
            self._end(generation)
        elif error and not error.retryable and not self._is_spare(generation):
            self.early_end = self.early_end or error
            self._end(generation)
        else:
            fault = self.health.explain(generation, rank, report)
            if not self.reporter.trained and (fault.signature or generation.raised):
                generation.raised.append(replace(fault, time=self.now))
            else:
                self._fail(generation, fault, counts=not isinstance(error, StorageUnavailable))

    def _is_spare(self, generation: Generation) -> bool:
        """Whether training goes on without this generation."""
        return generation.phase in SPARE and self.manager.running is not None

    def _fail(self, generation: Generation, fault: Fault, *, counts: bool = True) -> None:
        """Report a fault and end its generation. One that `counts` may lead to giving up, or to leaving a node."""
        fault = joined(generation.raised, generation.size) if generation.raised else fault
        # Where a slot has gone, the user has been told of the node, and no worker is to blame.
        if generation.nodes.keys() <= self.pool.slots.keys():
            spare = self._is_spare(generation)
            running = self.manager.running
            standby = spare and running is not None and running.nodes == generation.nodes
            self.reporter.fault(generation, fault, spare=spare)
            if counts and not standby:
                # What ends the running generation may end its spares too, and that is one try.
                is_try = generation.phase not in SPARE or not generation.booted_as_spare
                self.health.record(fault, generation.nodes, self.now, halts_training=is_try)
                self.health.suspect_new_nodes(fault, generation, self.now)
            if spare:
                self._boot_spares_after = self.now + min(5.0 * 2**self._spare_failures, 600.0)
                self._spare_failures = min(self._spare_failures + 1, 10)
        self._end(generation)

    def _fail_outside_workers(self, fault: Fault) -> None:
        self.reporter.fault(None, fault, spare=False)
        self.health.record(fault, (), self.now, halts_training=True)

    def _replace_launcher(self, error: LauncherLost) -> None:
        self.committer.check(_CHECK_TIMEOUT)
        self.now = self.cluster.clock()
        if reason := self.health.reason_to_give_up():
            raise reason
        self._fail_outside_workers(Fault("crash", "an actor on the driver's node died", str(error)))
        for generation in list(self.manager.generations.values()):
            self._end(generation)
        self.cluster.launcher.close()
        self.cluster.launcher.open()

    def _end(self, generation: Generation) -> None:
        self.manager.end(generation)
        self.recovery.generation_ended(generation)
        self.reporter.ended(generation)

    # Deciding and acting

    def _act(self) -> None:
        if self.early_end and not (self.manager.generations or self.recovery.saves.attempts or self.recovery.unsaved):
            raise self.early_end
        used = {slot for generation in self.manager.generations.values() for slot in generation.nodes}
        self.capacity.note_use(used, self.now)
        for action in scaling.decide(self._view(), self.rules):
            self.reporter.decided(action)
            if not isinstance(action, actions.Stay):
                self._just_acted = True
                with suppress(SlotLost):  # The policy decides again, once the pool has noticed.
                    self._carry_out(action)

    def _view(self) -> View:
        recovery = self.recovery
        running = self.manager.running
        return View(
            now=self.now,
            slots=tuple(self.pool.views()),
            generations=tuple(map(self._view_of, self.manager.generations.values())),
            ending=self._ending,
            ends_before_a_boot=self.timing.ends_before_a_boot(self.config.steps - running.step) if running else False,
            flaps=self.pool.flaps(self.now),
            nodes_left_out=len(self.pool.avoided),
            time_to_leave=self.timing.time_to_leave(recovery.save_seconds(self.now)),
            replicas=recovery.needed_replicas(restoring=running is not None and running.phase is Phase.RESTORING),
            awaited_slots=self.health.awaited_slots(),
            can_restore=recovery.can_restore,
            can_hand_over=running is None or recovery.can_hand_over(running),
            can_save=recovery.can_save(self.now),
            reason_to_save=recovery.reason_to_save(self.now),
            unsaved_snapshot=recovery.unsaved is not None and not recovery.saves.attempts,
            boot_spares_after=self._boot_spares_after,
            ask_after=self.capacity.ask_after,
            give_back_after=self.capacity.give_back_after,
        )

    def _view_of(self, generation: Generation) -> GenerationView:
        attempt = self.recovery.saves.of(generation.id)
        return GenerationView(
            generation.id,
            frozenset(generation.nodes),
            generation.phase,
            halting_urgently=generation.halting_urgently,
            saving=not attempt.awaits_retry if attempt else generation.save_ordered,
            kept_save_failed=attempt is not None and attempt.awaits_retry,
            secured=generation.phase is Phase.HALTED and self.recovery.secured(generation.step),
        )

    def _carry_out(self, action: actions.Action) -> None:
        generations = self.manager.generations
        match action:
            case actions.Ask(count):
                self.pool.ask(count)
            case actions.Release(slots):
                self.pool.release(slots)
            case actions.GiveBack(slots):
                self.capacity.give_back(slots, self.now)
            case actions.Boot(slots):
                self.reporter.booting(self.manager.boot(slots, self.now), self.manager.running)
            case actions.Start(id_):
                self.manager.start(generations[id_], self.recovery.source(), self.recovery.skip)
            case actions.Halt(id_, urgent):
                leaving = not generations[id_].nodes.keys() <= self.pool.staying.keys()
                self.reporter.cause = "node leaving" if leaving else "growth"
                self.manager.halt(generations[id_], urgent=urgent, snapshot=not self._ending)
            case actions.Save(id_):
                self.manager.save(generations[id_])
            case actions.RetrySave(id_):
                self.manager.order(generations[id_], messages.UploadAgain(self.recovery.saves.retry(id_)))
            case actions.SaveSnapshot():
                self.recovery.save_snapshot(self.now)
            case actions.End(id_):
                self._end(generations[id_])
