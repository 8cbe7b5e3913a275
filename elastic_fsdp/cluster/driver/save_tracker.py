"""Following each save from its first report to its commit or its failure."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.committer import Committer
from elastic_fsdp.cluster.driver.snapshot_tracker import Snapshot
from elastic_fsdp.errors import ElasticError, StorageError
from elastic_fsdp.storage import redact
from elastic_fsdp.training.reports import Saved, Saving

HOLDER_LOST = "a slot that held the snapshot was lost"


@dataclass
class Attempt:
    directory: str
    step: int
    world: int
    metrics: dict[str, float]
    began: float
    generation: int | None
    """None where the slots are writing their snapshot."""
    blocked: float = 0.0
    reports: dict[int, Saved] = field(default_factory=dict)
    uploads: dict[Any, int] = field(default_factory=dict)
    committing: Future[Commit] | None = None


@dataclass(frozen=True)
class Outcome:
    attempt: Attempt
    commit: Commit | None = None
    error: str | None = None
    """With neither a commit nor an error, a later checkpoint was committed first."""
    retryable: bool = True


class Saves:
    def __init__(self, committer: Committer) -> None:
        self.attempts: dict[str, Attempt] = {}
        self._committer = committer

    def of(self, generation: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts.values() if attempt.generation == generation]

    def begin(self, generation: int, world: int, report: Saving, now: float) -> None:
        new = Attempt(report.directory, report.step, world, report.metrics, now - report.blocked, generation)
        attempt = self.attempts.setdefault(report.directory, new)
        attempt.blocked = max(attempt.blocked, report.blocked)

    def record(self, rank: int, report: Saved) -> None:
        if report.directory in self.attempts:
            self.attempts[report.directory].reports[rank] = report

    def rescue(
        self, snapshot: Snapshot, slots: Mapping[int, Any], run: str, environment: dict[str, str], now: float
    ) -> None:
        step, directory = snapshot.id.step, new_directory(snapshot.id.step)
        attempt = self.attempts[directory] = Attempt(
            directory, step, len(snapshot.holders), snapshot.metrics, now, None
        )
        for rank, holders in enumerate(snapshot.holders):
            call = slots[holders[0]].upload.remote(snapshot.id, rank, f"{run}/{directory}", environment)
            attempt.uploads[call] = rank

    def abandon(self, generation: int) -> bool:
        """Give up the unfinished uploads of a generation that has ended. True if there were any."""
        unfinished = [attempt for attempt in self.of(generation) if len(attempt.reports) < attempt.world]
        for attempt in unfinished:
            del self.attempts[attempt.directory]
            self._committer.discard(attempt.directory)
        return bool(unfinished)

    def poll(self, committed_step: int) -> Iterator[Outcome]:
        for attempt in list(self.attempts.values()):
            _collect_uploads(attempt)
            if outcome := self._advance(attempt, committed_step):
                del self.attempts[attempt.directory]
                if outcome.commit:
                    self._committer.retire_expired()
                else:
                    self._committer.discard(attempt.directory)
                yield outcome

    def _advance(self, attempt: Attempt, committed_step: int) -> Outcome | None:
        if len(attempt.reports) < attempt.world:
            return None
        if attempt.committing is None:
            reports = [attempt.reports[rank] for rank in range(attempt.world)]
            if failed := [report for report in reports if report.receipt is None]:
                return Outcome(attempt, error=failed[0].error, retryable=all(report.retryable for report in failed))
            queued = [other.step for other in self.attempts.values() if other.committing]
            if attempt.step <= max([committed_step, *queued]):
                return Outcome(attempt)
            receipts = [report.receipt for report in reports if report.receipt]
            attempt.committing = self._committer.commit(attempt.directory, attempt.step, receipts, attempt.metrics)
        if not attempt.committing.done():
            return None
        if error := attempt.committing.exception():
            return Outcome(attempt, error=str(error), retryable=isinstance(error, ElasticError) and error.retryable)
        return Outcome(attempt, attempt.committing.result())


def _collect_uploads(attempt: Attempt) -> None:
    calls = list(attempt.uploads)
    for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0] if calls else ():
        try:
            report = Saved(attempt.directory, ray.get(call))
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else None
            if isinstance(cause, StorageError):
                report = Saved(attempt.directory, None, redact(str(cause)), cause.retryable)
            else:
                report = Saved(attempt.directory, None, HOLDER_LOST)
        attempt.reports[attempt.uploads.pop(call)] = report
