"""Taking in what the slots and their workers say, and passing each message to the part of the driver that it is for."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.health import Health
from elastic_fsdp.cluster.driver.incidents import Incidents
from elastic_fsdp.cluster.driver.members.capacity import Capacity
from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.generation_manager import GenerationManager
from elastic_fsdp.cluster.driver.members.proofs import Proofs
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.members.worker_pool import State, Worker, WorkerPool
from elastic_fsdp.cluster.driver.reporting import Reporter
from elastic_fsdp.cluster.driver.state.recovery import Recovery
from elastic_fsdp.cluster.interfaces import Answer, SlotLost
from elastic_fsdp.cluster.policy.rollback import MAX_ROLLBACKS, ROLLBACK_STEPS
from elastic_fsdp.cluster.policy.timing import Timing
from elastic_fsdp.cluster.policy.view import Phase
from elastic_fsdp.errors import CheckpointDamaged, TrainingFailed
from elastic_fsdp.training import reports

_DRAIN_POLL_SECONDS = 0.5
_MESSAGES_PER_TICK = 512  # The others wait their turn, so that a burst delays no decision.


@dataclass
class Inbox:
    pool: SlotPool
    workers: WorkerPool
    manager: GenerationManager
    capacity: Capacity
    recovery: Recovery
    health: Health
    reporter: Reporter
    incidents: Incidents
    proofs: Proofs
    timing: Timing
    ending: Callable[[], bool]
    now: float = 0.0
    unread: deque[tuple[int, messages.Envelope]] = field(default_factory=deque)  # With the slot that each came from.
    _next_drain_poll: float = 0.0

    def take(self, answers: Mapping[int, Answer | SlotLost], now: float) -> None:
        self.now = now
        if lost := list(self.capacity.take(answers, self.now, trained=self.reporter.trained)):
            self.incidents.slots_lost(lost, self.now)
        self.pool.release(self.pool.lost)
        for slot, answer in answers.items():
            if isinstance(answer, Answer) and slot in self.pool.locations:
                for group, heartbeat in answer.heartbeats.items():
                    if worker := self.workers.get(slot, group):
                        worker.heartbeat = heartbeat
                for envelope in answer.envelopes:
                    self.unread.append((slot, envelope))
        for _ in range(min(len(self.unread), _MESSAGES_PER_TICK)):
            slot, envelope = self.unread.popleft()
            if slot in self.pool.locations:
                self._receive(slot, *envelope)
        if self.now >= self._next_drain_poll:
            self._next_drain_poll = self.now + _DRAIN_POLL_SECONDS
            self._note_drains(self.pool.provider.drains())

    def _note_drains(self, seconds_left: Mapping[str, float]) -> None:
        if self.capacity.note_drains(seconds_left, self.now):
            # Insurance, and a fresh measure of how early the workers must halt.
            self.recovery.saves.soon = "a node is being drained"
            self.incidents.boots.not_before.clear()

    def _receive(self, slot: int, group: int | None, message: object) -> None:
        match message:
            case messages.Copied():
                self.recovery.copied(slot, message)
            case messages.Saved():
                self.recovery.saves.tracker.record(slot, message)
            case messages.Preempted():
                self._note_drains(message.seconds_left)
            case messages.Gone() if group is not None:
                if message.by_itself:
                    self.incidents.died(slot, group, message.last_words, self.now)
                self.manager.note_out(slot, group)
            case messages.GroupEnded() if group is not None:
                self.incidents.group_ended(group, message, self.now)
            case _ if worker := self.workers.get(slot, group):
                self._from_worker(worker, message)
            case messages.CheckIn() if group is not None:  # Its group was ended while it started.
                self.pool.send(slot, messages.Dismiss(group))

    def _from_worker(self, worker: Worker, message: object) -> None:
        current = self.manager.current
        generation = self.manager.running if worker.state is State.BUSY else None
        match message:
            case messages.CheckIn():
                worker.pid = message.pid
                self.incidents.boots.launched(worker.group.node, self.now - worker.group.boot_began)
            case messages.Idle():
                self.manager.note_out(worker.slot, worker.group.id)
                if self.workers.note_idle(worker, self.now, has_model=message.has_model):
                    self.timing.boot_seconds = self.now - worker.group.boot_began
                    self.incidents.booted(worker.group)
            case messages.Proved():
                self.proofs.record(message)
            case messages.Frozen():
                self.incidents.frozen(worker, message.stack, self.now)
            case messages.Spent():
                self.incidents.spent(worker, message.reason, self.now)
            case messages.Failed(error=CheckpointDamaged() as damage) if (
                worker.state is State.BUSY and current and current.source and not current.restored
            ):
                if generation:  # Otherwise another rank has said the same, or a lost slot explains it.
                    self.recovery.unreadable(current.source, damage)
                    self.manager.end(generation, self.now)
            case messages.Failed():
                self.incidents.raised(worker, message, self.now)
            case messages.Output() | reports.Notice() | reports.Profiled():
                self.reporter.relay(worker, current.rank_of(worker.slot, worker.group.id) if current else None, message)
            case _ if generation:
                self._from_rank(generation, generation.rank_at[worker.slot], message)

    def _from_rank(self, generation: Generation, rank: int, message: object) -> None:
        match message:
            case messages.Built():
                self.workers.factory_seconds = message.factory_seconds
                self.reporter.ready(generation, self.now - generation.began)
            case messages.Settled():
                self.manager.terms = message.terms
                self.recovery.describe_data(message.described)
            case messages.Restored():
                generation.restored = True
                generation.step = message.step
                self.recovery.restored(generation, message)
                self.reporter.resumed(generation, self.health.progress)
            case reports.Stepped():
                self._stepped(generation, message)
            case reports.Evaluated():
                self.reporter.evaluated(message)
            case reports.LoggedText() | reports.LoggedImage():
                self.reporter.logged(message)
            case reports.Consumed():
                self.reporter.consumed(message)
            case reports.Snapshotted():
                self.recovery.snapshotted(generation, rank, message, ending=self.ending())
            case reports.Halted():
                generation.halted.add(rank)
                if len(generation.halted) == generation.size:
                    self.manager.end(generation, self.now)

    def _stepped(self, generation: Generation, report: reports.Stepped) -> None:
        first = generation.phase is Phase.RESTORING
        if first:
            generation.phase = Phase.TRAINING
            self.workers.prove(group.node for group in generation.groups)
        self.timing.observe_step(report.seconds, first=first)
        generation.step = report.step
        self.health.progress = max(self.health.progress, report.step)
        self.incidents.limit.observe(report.seconds, first=first, beside_a_boot=bool(self.workers.booting))
        self.reporter.stepped(generation, report, first=first)
        rollback = self.recovery.bad_steps.observe(report)
        if rollback is None:
            self.recovery.stepped()
            return
        self.manager.end(generation, self.now)
        self.reporter.cause = "rollback"
        self.recovery.roll_back(rollback)
        if rollback.one_too_many:
            self.incidents.fatal = self.incidents.fatal or TrainingFailed(
                f"giving up after {MAX_ROLLBACKS} rollbacks within {ROLLBACK_STEPS} steps: {rollback.reason}. Check "
                "the data, or go back with `elastic-fsdp rewind` and lower the learning rate"
            )
