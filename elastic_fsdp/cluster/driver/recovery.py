"""Where the training's state is safe, in snapshots and checkpoints, and what a new generation starts from."""

import math
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.save_tracker import Attempt, SaveTracker
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.snapshot_tracker import Snapshot, SnapshotTracker
from elastic_fsdp.cluster.interfaces import SlotLost
from elastic_fsdp.cluster.messages import FromSnapshot, Replicas, Restored, SnapshotId, Snapshotted
from elastic_fsdp.cluster.policy.rollback import BadSteps, Rollback
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointDamaged, ElasticError, ObjectMissing, StorageError
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.storage import redact
from elastic_fsdp.text import count, duration, size
from elastic_fsdp.training.reports import Saving
from elastic_fsdp.training.save_policy import is_kept

# A save that the job cannot end without is tried again for this long in an outage, or this often if it is refused.
LAST_SAVE_TIMEOUT = 900.0
_LAST_SAVE_TRIES = 3


class Recovery:
    def __init__(self, config: Config, pool: SlotPool, committer: Committer, bus: EventBus, now: float) -> None:
        self.snapshots = SnapshotTracker(pool)
        self.saves = SaveTracker(config, committer, pool.provider)
        self.save_soon: str | None = None  # A reason to save before the next checkpoint is due.
        self.bad_steps = BadSteps(config.max_loss_spike, committer.left_out)
        self._config = config
        self._pool = pool
        self._committer = committer
        self._bus = bus
        self._rollback: Rollback | None = None
        self._passed_over: set[str] = set()
        self._begins_again = False  # A rollback has gone back to before the first checkpoint.
        self._last_save_began = now
        self._save_seconds = 0.0
        self._failures = 0
        self._retry_at = 0.0
        self._failures_while_ending: list[float] = []

    @property
    def commits(self) -> list[Commit]:
        """The usable checkpoints, oldest first. The log may not yet show that others are damaged or rolled back."""
        return [commit for commit in self._committer.commits if commit.directory not in self._passed_over]

    @property
    def latest(self) -> Commit | None:
        return next((c for c in reversed(self._committer.commits) if c.directory not in self._passed_over), None)

    @property
    def committed_step(self) -> int:
        latest = self.latest
        return latest.step if latest else 0

    @property
    def unsaved(self) -> Snapshot | None:
        """The snapshot, if it is ahead of every checkpoint."""
        snapshot = self.snapshots.confirmed
        return snapshot if snapshot and snapshot.id.step > self.committed_step else None

    @property
    def skip(self) -> list[tuple[int, int]]:
        """The part of the sample stream that each rollback has left out."""
        return sorted((each.start, each.stop) for each in self.bad_steps.rollbacks)

    @property
    def can_restore(self) -> bool:
        """False while a commit is landing that is newer than anything else, or that a rollback must see."""
        if self._rollback:
            return False
        snapshot = self.snapshots.confirmed
        best = max(snapshot.id.step if snapshot else 0, self.committed_step)
        return all(attempt.uploading or attempt.step <= best for attempt in self.saves.attempts.values())

    @property
    def finished(self) -> bool:
        """The last step is committed, and `poll` has said so."""
        landing = any(attempt.committing and not attempt.awaits_retry for attempt in self.saves.attempts.values())
        return self.committed_step >= self._config.steps and not landing

    def can_hand_over(self, generation: Generation) -> bool:
        """False while saves fail, unless a snapshot can take the state to the next generation."""
        attempt = self.saves.of(generation.id)
        holds_kept_step = attempt is not None and is_kept(self._config, attempt.step)
        can_snapshot = self._config.snapshot_every != 0 and generation.snapshots_fit and not holds_kept_step
        return can_snapshot or not self._failures

    def can_save(self, now: float) -> bool:
        return now >= self._retry_at

    def reason_to_save(self, now: float) -> str | None:
        """Why the driver should order a save. The workers begin those that go by steps themselves."""
        if self.saves.attempts:
            return None
        if now - self._last_save_began >= (self._config.checkpoint_seconds or math.inf):
            return f"checkpoint_every is {self._config.checkpoint_every}"
        return self.save_soon

    def save_seconds(self, now: float) -> float:
        """How long a save takes, as far as is known."""
        ages = [now - attempt.began for attempt in self.saves.attempts.values() if not attempt.retried]
        return max([self._save_seconds, *ages])

    def secured(self, step: int) -> bool:
        """Whether the state at `step` would outlast its workers and every departing node."""
        if self.committed_step >= step:
            return True
        snapshot = self.snapshots.confirmed
        return bool(snapshot and snapshot.id.step >= step and snapshot.within(self._pool.staying))

    def needed_replicas(self, *, restoring: bool) -> Replicas:
        snapshot = self.snapshots.confirmed if restoring else self.unsaved
        return snapshot.replicas if snapshot else ()

    def source(self) -> FromSnapshot | Commit | None:
        """The newest whole snapshot, else the newest checkpoint not known to be damaged, else nothing.

        Raises SlotLost if a replica has just gone, which the pool is about to notice.
        """
        snapshot = self.snapshots.confirmed
        if snapshot and snapshot.id.step >= self.committed_step:
            must_save = self.unsaved is not None and is_kept(self._config, snapshot.id.step)
            try:
                return self.snapshots.describe(snapshot, must_save=must_save)
            except ObjectMissing:
                self.snapshots.drop()
        latest = self.latest
        if latest is None and self._committer.ever_committed and not self._begins_again:
            raise CheckpointDamaged(
                f"{self._config.run} has no good checkpoint left, and will not start again from step 0 by itself; "
                f"`elastic-fsdp verify {shlex.quote(self._config.run)}` lists the damage"
            )
        self._protect(latest)
        return latest

    def restored(self, generation: Generation, report: Restored) -> None:
        if isinstance(generation.source, FromSnapshot):
            self.bad_steps.go_back_to(report.step)
        else:
            self.bad_steps.load(report.history)

    def stepped(self) -> None:
        """Protect only a checkpoint that a rollback may need, now that the restore is over."""
        self._protect(None)

    def _protect(self, restoring: Commit | None) -> None:
        first_suspect = self.bad_steps.first_suspect
        target = self._newest_before(first_suspect) if first_suspect else None
        self._committer.protected = [commit for commit in (restoring, target) if commit]

    def roll_back(self, rollback: Rollback) -> None:
        """Go back to before the bad steps, once no save is in flight. End the running generation first."""
        self.snapshots.drop()
        self._rollback = rollback

    def unreadable(self, source: FromSnapshot | Commit, reason: str) -> None:
        if isinstance(source, FromSnapshot):
            self._bus.warn(f"the snapshot of step {source.id.step} cannot be read, so storage is used: {reason}")
            self.snapshots.drop()
            return
        self._bus.warn(f"the checkpoint of step {source.step} is damaged, and is kept for inspection: {reason}")
        self._passed_over.add(source.directory)
        self._committer.mark_damaged(source, reason)

    def snapshotted(self, generation: Generation, rank: int, part: Snapshotted) -> None:
        if part.no_room and generation.snapshots_fit:
            generation.snapshots_fit = False
            self._bus.warn(
                f"snapshots do not fit in memory ({part.no_room}), so recovery and resizing go through storage; "
                "a shorter checkpoint_every limits what a crash can cost"
            )
        if not generation.snapshots_fit:
            part = replace(part, replicas=())  # Some ranks have stopped, so it could never be whole.
        assert generation.start_index is not None
        id_ = SnapshotId(generation.start_index, part.step)
        if confirmed := self.snapshots.record(id_, generation.size, rank, part):
            self._bus.emit("snapshot", step=part.step, blocked=confirmed.blocked)

    def saving(self, generation: Generation, report: Saving, now: float) -> None:
        self.saves.begin(generation.id, generation.size, report, self.bad_steps.history(report.step), now)

    def save_snapshot(self, now: float) -> None:
        snapshot = self.snapshots.confirmed
        assert snapshot
        # A slot on a departing node is released as soon as others hold what it does, so it does not upload.
        history = self.bad_steps.history(snapshot.id.step)
        self.saves.begin_from_snapshot(snapshot.within(self._pool.staying) or snapshot, history, now)

    def generation_ended(self, generation: Generation) -> None:
        if self.saves.abandon(generation.id):
            self.save_soon = "the last save ended with its workers"
        if generation.start_index is not None:
            self.snapshots.free_up_to(SnapshotId(generation.start_index, self._config.steps))

    def poll(self, now: float, *, ending: bool) -> Iterator[Attempt]:
        """Report on the saves that have got through or failed, and yield those that are settled."""
        for result in self.saves.poll(lambda: self.committed_step):
            if result.error:
                self._failed(result.attempt, result.error, now, ending=ending)
            elif result.commit:
                self._committed(result.attempt, result.commit, now)
            if not result.attempt.awaits_retry:
                yield result.attempt
        if self._rollback and not self.saves.attempts:
            self._rewind(self._rollback)

    def _newest_before(self, step: int) -> Commit | None:
        """The newest checkpoint before `step`, or None for the run's start where it never had one.

        Where neither can be had it is the oldest, which no bad update has reached either.
        """
        earlier = [commit for commit in self.commits if commit.step < step]
        if earlier:
            return earlier[-1]
        return None if self._committer.could_begin_again_before(step) else next(iter(self.commits), None)

    def _rewind(self, rollback: Rollback) -> None:
        left_out = rollback.left_out
        target = self._newest_before(left_out.step)
        later = [commit for commit in self.commits if target is None or commit.step > target.step]
        self._passed_over.update(commit.directory for commit in later)
        self._begins_again = self._begins_again or (bool(later) and target is None)
        self._committer.roll_back(left_out, later)
        self._rollback = None
        self.save_soon = "a checkpoint must record what the rollback left out"
        step = self.committed_step
        start, stop = left_out.start, left_out.stop
        message = f"rolling back to step {step} and leaving out {count(stop - start, 'sample')}: {rollback.reason}"
        self._bus.emit("rollback", message, step=step, bad_step=left_out.step, offsets=(start, stop))

    def _committed(self, attempt: Attempt, commit: Commit, now: float) -> None:
        self._last_save_began = attempt.began
        seconds = now - attempt.began
        if not attempt.retried:
            self._save_seconds = seconds
        self.bad_steps.forget_before(commit.step)
        self._begins_again = False
        self.save_soon = None
        self._failures = 0
        self._failures_while_ending = []
        origin = "the snapshot" if attempt.from_snapshot else count(attempt.world, "worker")
        self._bus.emit(
            "checkpoint",
            f"saved step {commit.step} from {origin}: {size(commit.nbytes)} in {duration(seconds)}",
            step=commit.step,
            directory=commit.directory,
            workers=attempt.world,
            bytes=commit.nbytes,
            seconds=seconds,
            blocked=attempt.blocked,
        )
        if self.snapshots.confirmed and self.snapshots.confirmed.id.step < commit.step:
            self.snapshots.drop()

    def _failed(self, attempt: Attempt, error: ElasticError, now: float, *, ending: bool) -> None:
        problem = f"could not save step {attempt.step}: {error}; {self._age_of_checkpoint()}"
        self.save_soon = "the last save failed"
        self._failures += 1
        self._retry_at = now + min(2.0 ** min(self._failures - 2, 6), 60.0)
        if ending:
            tries = self._failures_while_ending
            tries.append(now)
            self._retry_at = now + min(len(tries) - 1, 10.0)
            if now - tries[0] > LAST_SAVE_TIMEOUT or (len(tries) >= _LAST_SAVE_TRIES and not error.retryable):
                raise StorageError(redact(problem))
        if attempt.awaits_retry:
            problem += ". That step is one to keep, so it is tried again, and training waits at the next such step"
        elif attempt.generation is not None and is_kept(self._config, attempt.step):
            problem += ". That step was one to keep, and training goes on without its checkpoint"
        # A lost node first shows as a failed collective, so a save may begin with it. The other replicas go next.
        if not (isinstance(error, SlotLost) and self.unsaved and self._failures == 1):
            self._bus.warn(problem)

    def _age_of_checkpoint(self) -> str:
        latest = self.latest
        if latest is None:
            return "there is no checkpoint yet"
        return f"the last checkpoint, step {latest.step}, is {duration(time.time() - latest.time)} old"
