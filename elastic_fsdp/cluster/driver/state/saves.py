"""Which snapshots are to become checkpoints, when the next is due, and what follows when a save fails."""

import math
import time
from collections.abc import Callable

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.state.save_tracker import Attempt, SaveTracker
from elastic_fsdp.cluster.driver.state.snapshot_tracker import Progress, Snapshot, SnapshotTracker
from elastic_fsdp.cluster.policy.rollback import BadSteps
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ElasticError, StorageError
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.storage import redact
from elastic_fsdp.text import count, duration, listing, size
from elastic_fsdp.training.save_policy import is_kept

# A save that the job cannot end without is tried again for this long in an outage, or this often if it is refused.
LAST_SAVE_TIMEOUT = 900.0
_LAST_SAVE_TRIES = 3
_SLOW_SAVE = 600.0


class Saves:
    """`latest` gives the newest usable checkpoint."""

    def __init__(
        self,
        config: Config,
        pool: SlotPool,
        committer: Committer,
        snapshots: SnapshotTracker,
        bad_steps: BadSteps,
        latest: Callable[[], Commit | None],
        bus: EventBus,
        now: float,
    ) -> None:
        self.tracker = SaveTracker(committer, pool)
        self.soon: str | None = None  # A reason to save before the next checkpoint is due.
        self.failures = 0  # In a row.
        self.wanted: list[Snapshot] = []  # Oldest first. The attempt, if there is one, is for the first.
        self._config = config
        self._pool = pool
        self._snapshots = snapshots
        self._bad_steps = bad_steps
        self._latest = latest
        self._bus = bus
        self._afterwards: Snapshot | None = None  # One that is saved because nothing trains.
        self._last_began = now
        self._seconds = 0.0
        self._retry_at = 0.0
        self._warned_at = now
        self._failures_while_ending: list[float] = []
        pool.on_release.append(self.tracker.forget)

    @property
    def busy(self) -> bool:
        return bool(self.wanted or self.tracker.attempt)

    def can_begin(self, now: float) -> bool:
        return now >= self._retry_at

    def reason(self, now: float) -> str | None:
        """Why the driver should order a save. The workers begin those that go by steps themselves."""
        if self.busy:
            return None
        if now - self._last_began >= (self._config.checkpoint_seconds or math.inf):
            return f"checkpoint_every is {self._config.checkpoint_every}"
        return self.soon

    def seconds(self, now: float) -> float:
        """How long a save takes, as far as is known."""
        attempt = self.tracker.attempt
        return max(self._seconds, now - attempt.began if attempt and not attempt.retried else 0.0)

    def want(self, snapshot: Snapshot, *, afterwards: bool = False) -> None:
        if snapshot not in self.wanted:
            self.wanted = [each for each in self.wanted if self._is_kept(each) or self._is_in_flight(each)] + [snapshot]
            self._afterwards = snapshot if afterwards else None
            self.soon = None

    def abandon(self, from_step: int = 0) -> None:
        """Save none of the present snapshots from that step on, but for one that is already on its way."""
        self.wanted = [each for each in self.wanted if each.id.step < from_step]
        attempt = self.tracker.attempt
        if attempt and attempt.awaits_retry and attempt.step >= from_step:
            self.tracker.finish(committed=False)

    def poll(self, now: float, *, ending: bool) -> Snapshot | None:
        """Move the saves on. Returns a snapshot of a step to keep, if that has been lost before it was saved."""
        attempt = self.tracker.attempt
        if attempt and attempt.uploading:
            self._watch_uploads(attempt, now)
        if attempt and (result := self.tracker.poll(Progress.of(self._latest(), self._config))):
            error = result.error
            must_get_through = attempt.snapshot in self.wanted and self._is_kept(attempt.snapshot)
            attempt.awaits_retry = bool(error and error.retryable and must_get_through)
            if not attempt.awaits_retry:
                self.tracker.finish(committed=result.commit is not None)
                self.wanted = [each for each in self.wanted if each is not attempt.snapshot]
            if error:
                self._failed(attempt, error, now, ending=ending)
            elif result.commit:
                self._committed(attempt, result.commit, now)
        attempt = self.tracker.attempt
        for snapshot in list(self.wanted):
            if snapshot not in self._snapshots.held and (not self._is_in_flight(snapshot) or _needs_slots(attempt)):
                if self._is_kept(snapshot):
                    self.abandon(snapshot.id.step)
                    return snapshot
                self.wanted.remove(snapshot)
                self.soon = "the last save was lost with its slots"
        if self.wanted and self.tracker.attempt is None:
            self.tracker.begin(self.wanted[0], self._bad_steps.history(self.wanted[0].id.step), now)
        return None

    def _watch_uploads(self, attempt: Attempt, now: float) -> None:
        # A step to keep needs the other ranks' parts for its next try.
        if attempt.errors and not self._is_kept(attempt.snapshot):
            self.tracker.cancel()
        # Nothing ends a write to a mount that hangs.
        if now - max(attempt.began, self._warned_at) > max(_SLOW_SAVE, 3 * self._seconds):
            self._warned_at = now
            hosts = listing(sorted({self._pool.locations[slot].host for slot in attempt.uploading.values()}))
            self._bus.warn(
                f"the save of step {attempt.step} began {duration(now - attempt.began)} ago, and still waits for "
                f"{hosts}; {self._age_of_checkpoint()}. Check the storage there, or drain that node"
            )

    def _is_kept(self, snapshot: Snapshot) -> bool:
        return is_kept(self._config, snapshot.id.step)

    def _is_in_flight(self, snapshot: Snapshot) -> bool:
        return self.tracker.attempt is not None and self.tracker.attempt.snapshot is snapshot

    def _committed(self, attempt: Attempt, commit: Commit, now: float) -> None:
        self._last_began = attempt.began
        seconds = now - attempt.began + attempt.snapshot.blocked
        if not attempt.retried:
            self._seconds = seconds
        self._bad_steps.forget_before(commit.step)
        self.failures = 0
        self._failures_while_ending = []
        origin = "the snapshot" if attempt.snapshot is self._afterwards else count(attempt.world, "worker")
        frozen = commit.frozen.nbytes if attempt.frozen and commit.frozen else 0
        once = f", and {size(frozen)} of frozen weights that later checkpoints share," if frozen else ""
        self._bus.emit(
            "checkpoint",
            f"saved step {commit.step} from {origin}: {size(commit.nbytes)}{once} in {duration(seconds)}",
            step=commit.step,
            directory=commit.directory,
            workers=attempt.world,
            bytes=commit.nbytes + frozen,
            seconds=seconds,
            blocked=attempt.snapshot.blocked,
        )

    def _failed(self, attempt: Attempt, error: ElasticError, now: float, *, ending: bool) -> None:
        problem = f"could not save step {attempt.step}: {error}; {self._age_of_checkpoint()}"
        self.soon = None if attempt.awaits_retry else "the last save failed"
        self.failures += 1
        self._retry_at = now + min(2.0 ** min(self.failures - 2, 6), 60.0)
        if ending:
            tries = self._failures_while_ending
            tries.append(now)
            self._retry_at = now + min(len(tries) - 1, 10.0)
            if now - tries[0] > LAST_SAVE_TIMEOUT or (len(tries) >= _LAST_SAVE_TRIES and not error.retryable):
                raise StorageError(redact(problem))
        if attempt.awaits_retry:
            problem += ". That step is one to keep, so it is tried again, and training waits at the next such step"
        elif self._is_kept(attempt.snapshot) and not error.retryable:
            problem += ". That step was one to keep, and training goes on without its checkpoint"
        self._bus.warn(problem)

    def _age_of_checkpoint(self) -> str:
        latest = self._latest()
        if latest is None:
            return "there is no checkpoint yet"
        return f"the last checkpoint, step {latest.step}, is {duration(time.time() - latest.time)} old"


def _needs_slots(attempt: Attempt | None) -> bool:
    return attempt is not None and bool(attempt.errors)
