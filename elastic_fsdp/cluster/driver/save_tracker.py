"""Following each save from its first report to its commit or its failure."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult

from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.snapshot_tracker import Snapshot
from elastic_fsdp.cluster.interfaces import SlotProvider
from elastic_fsdp.cluster.policy.rollback import History
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.training.reports import Saved, Saving
from elastic_fsdp.training.save_policy import is_kept


@dataclass
class Attempt:
    directory: str
    step: int
    world: int
    metrics: dict[str, float]
    began: float
    generation: int | None  # None where the slots are writing their snapshot, or the workers have gone.
    from_snapshot: bool = False
    blocked: float = 0.0
    history: History = field(default_factory=dict)
    reports: dict[int, Saved] = field(default_factory=dict)
    committing: AsyncResult[Commit] | None = None
    awaits_retry: bool = False
    retried: bool = False

    @property
    def uploading(self) -> bool:
        return len(self.reports) < self.world


@dataclass(frozen=True)
class SaveResult:
    """With neither a commit nor an error, the same step or a later one was committed first."""

    attempt: Attempt
    commit: Commit | None = None
    error: ElasticError | None = None


class SaveTracker:
    def __init__(self, config: Config, committer: Committer, slots: SlotProvider) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._config = config
        self._committer = committer
        self._slots = slots

    def of(self, generation: int) -> Attempt | None:
        """The generation's save. It begins no other until this one is settled."""
        return next((attempt for attempt in self.attempts.values() if attempt.generation == generation), None)

    def begin(self, generation: int, world: int, report: Saving, history: History, now: float) -> None:
        new = Attempt(report.directory, report.step, world, report.metrics, now - report.blocked, generation)
        attempt = self.attempts.setdefault(report.directory, new)
        attempt.blocked = max(attempt.blocked, report.blocked)
        attempt.history = history  # It is whole once rank 0, which reports the steps, has begun too.

    def begin_from_snapshot(self, snapshot: Snapshot, history: History, now: float) -> None:
        step = snapshot.id.step
        attempt = Attempt(new_directory(step), step, len(snapshot.replicas), snapshot.metrics, now, None, True)
        attempt.history = history
        self.attempts[attempt.directory] = attempt
        for rank, slots in enumerate(snapshot.replicas):
            self._slots.upload(slots[0], snapshot.id, rank, attempt.directory)

    def record(self, rank: int, report: Saved) -> None:
        if report.directory in self.attempts:
            self.attempts[report.directory].reports[rank] = report

    def retry(self, generation: int) -> frozenset[int]:
        """Take up a generation's failed save again. Returns the ranks that must repeat their upload."""
        attempt = self.of(generation)
        assert attempt and attempt.awaits_retry
        attempt.awaits_retry = False
        attempt.retried = True
        attempt.committing = None
        attempt.reports = {rank: report for rank, report in attempt.reports.items() if not report.error}
        return frozenset(range(attempt.world)).difference(attempt.reports)

    def abandon(self, generation: int) -> bool:
        """Give up the save of a generation that has ended, unless it needs the workers no more. True if it did."""
        attempt = self.of(generation)
        if attempt is None:
            return False
        attempt.generation = None
        if not (attempt.uploading or attempt.awaits_retry):
            return False
        del self.attempts[attempt.directory]
        self._committer.discard(attempt.directory)
        return True

    def poll(self, committed_step: Callable[[], int]) -> Iterator[SaveResult]:
        """Commit the saves whose uploads have ended, and yield each one that has got through or failed."""
        for rank, report in self._slots.finished_uploads():
            self.record(rank, report)
        for attempt in list(self.attempts.values()):
            result = self._advance(attempt, committed_step())
            if result is None:
                continue
            if result.commit:
                del self.attempts[attempt.directory]
                self._committer.retire_expired()
            elif result.error and result.error.retryable and self._must_not_be_lost(attempt):
                attempt.awaits_retry = True
            else:
                del self.attempts[attempt.directory]
                self._committer.discard(attempt.directory)
            yield result

    def _must_not_be_lost(self, attempt: Attempt) -> bool:
        """Whether workers hold a step to keep in their buffer. They would overwrite it once the save is settled."""
        return attempt.generation is not None and is_kept(self._config, attempt.step)

    def _advance(self, attempt: Attempt, committed_step: int) -> SaveResult | None:
        if attempt.uploading or attempt.awaits_retry:
            return None
        if attempt.committing is None:
            reports = [attempt.reports[rank] for rank in range(attempt.world)]
            if errors := [report.error for report in reports if report.error]:
                return SaveResult(attempt, error=min(errors, key=lambda error: error.retryable))
            if attempt.step <= committed_step:
                # It may be this very save, if only the reply to its commit was lost.
                own = (commit for commit in self._committer.commits if commit.directory == attempt.directory)
                return SaveResult(attempt, next(own, None))
            # Commits go in one at a time, so that their steps always rise.
            if any(other.committing and not other.awaits_retry for other in self.attempts.values()):
                return None
            receipts = [report.receipt for report in reports if report.receipt]
            attempt.committing = self._committer.commit(
                attempt.directory, attempt.step, receipts, attempt.metrics, attempt.history
            )
        if not attempt.committing.ready():
            return None
        try:
            commit = attempt.committing.get()
        except ElasticError as error:
            return SaveResult(attempt, error=error)
        return SaveResult(attempt, commit if commit.directory == attempt.directory else None)
