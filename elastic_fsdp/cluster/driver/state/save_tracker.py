"""Turning a snapshot into a checkpoint, one at a time: the slots upload it, and the driver commits.

If the commit finds that the run lacks the snapshot's frozen weights, the slots upload those in a second round.
"""

from dataclasses import dataclass, field
from multiprocessing.pool import AsyncResult

from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.cluster.driver.state.snapshot_tracker import Progress, Snapshot
from elastic_fsdp.cluster.interfaces import SlotLost
from elastic_fsdp.cluster.messages import CancelUploads, Saved, Upload
from elastic_fsdp.cluster.policy.rollback import History
from elastic_fsdp.errors import ElasticError


@dataclass
class Attempt:
    directory: str
    snapshot: Snapshot
    history: History
    began: float
    uploading: dict[int, int] = field(default_factory=dict)  # The slot, by rank.
    receipts: dict[int, bytes] = field(default_factory=dict)
    errors: dict[int, ElasticError] = field(default_factory=dict)
    committing: AsyncResult[Commit | None] | None = None
    awaits_retry: bool = False
    retried: bool = False
    cancelled: bool = False
    frozen: str | None = None  # The directory for the second round, once that has begun.
    frozen_receipts: dict[int, bytes] = field(default_factory=dict)

    @property
    def target(self) -> str:
        """Where the present round uploads to."""
        return self.frozen or self.directory

    @property
    def step(self) -> int:
        return self.snapshot.id.step

    @property
    def world(self) -> int:
        return len(self.snapshot.replicas)


@dataclass(frozen=True)
class SaveResult:
    """With neither a commit nor an error, it was cancelled, or a state that has got as far was committed first."""

    commit: Commit | None = None
    error: ElasticError | None = None


class SaveTracker:
    def __init__(self, committer: Committer, pool: SlotPool) -> None:
        self.attempt: Attempt | None = None
        self._committer = committer
        self._pool = pool

    def begin(self, snapshot: Snapshot, history: History, now: float) -> None:
        assert self.attempt is None
        self.attempt = Attempt(new_directory(snapshot.id.step), snapshot, history, now)
        for rank in range(self.attempt.world):
            self._upload(self.attempt, rank)

    def record(self, slot: int, report: Saved) -> None:
        attempt = self.attempt
        if attempt and attempt.target == report.directory and attempt.uploading.get(report.rank) == slot:
            del attempt.uploading[report.rank]
            if report.receipt:
                (attempt.frozen_receipts if attempt.frozen else attempt.receipts)[report.rank] = report.receipt
            elif report.error and not attempt.cancelled:
                attempt.errors[report.rank] = report.error

    def forget(self, gone: frozenset[int]) -> None:
        """Have replicas take over the uploads of slots that have gone."""
        if attempt := self.attempt:
            for rank in [rank for rank, slot in attempt.uploading.items() if slot in gone]:
                self._upload(attempt, rank)

    def cancel(self, from_step: int = 0) -> None:
        """Stop the uploads that are still running, if they are for that step or a later one."""
        attempt = self.attempt
        if attempt and attempt.uploading and attempt.step >= from_step and not attempt.cancelled:
            attempt.cancelled = True
            self._pool.send_each((slot, CancelUploads(attempt.target)) for slot in set(attempt.uploading.values()))

    def retry(self) -> None:
        attempt = self.attempt
        assert attempt and attempt.awaits_retry
        attempt.awaits_retry = False
        attempt.retried = True
        attempt.committing = None
        for rank in sorted(attempt.errors):
            self._upload(attempt, rank)

    def finish(self, *, committed: bool) -> None:
        assert self.attempt
        if committed:
            self._committer.retire_expired()
        else:
            self._committer.discard(*dict.fromkeys([self.attempt.directory, self.attempt.target]))
        self.attempt = None

    def poll(self, committed: Progress) -> SaveResult | None:
        """Commit once the uploads have ended. After a result, call `finish`, or set `awaits_retry`."""
        attempt = self.attempt
        if attempt is None or attempt.uploading or attempt.awaits_retry:
            return None
        if attempt.committing is None:
            if attempt.errors:
                return SaveResult(error=min(attempt.errors.values(), key=lambda error: error.retryable))
            if attempt.cancelled:
                return SaveResult()
            if attempt.snapshot.progress <= committed:
                # It may be this very save, if only the reply to its commit was lost.
                own = (commit for commit in self._committer.commits if commit.directory == attempt.directory)
                return SaveResult(next(own, None))
            receipts = [attempt.receipts[rank] for rank in range(attempt.world)]
            attempt.committing = self._committer.commit(
                attempt.directory,
                attempt.step,
                receipts,
                attempt.snapshot.metrics,
                attempt.history,
                final=attempt.snapshot.id.final,
                uploaded=(attempt.frozen, list(attempt.frozen_receipts.values())) if attempt.frozen else None,
            )
        if not attempt.committing.ready():
            return None
        try:
            commit = attempt.committing.get()
        except ElasticError as error:
            return SaveResult(error=error)
        if commit is None:
            attempt.committing, attempt.frozen = None, new_directory(attempt.step, frozen=True)
            for rank in range(attempt.world):
                self._upload(attempt, rank)
            return None
        return SaveResult(commit if commit.directory == attempt.directory else None)

    def _upload(self, attempt: Attempt, rank: int) -> None:
        holders = [slot for slot in attempt.snapshot.replicas[rank] if slot in self._pool.locations]
        attempt.uploading.pop(rank, None)
        if attempt.cancelled:
            return
        attempt.errors.pop(rank, None)
        if not holders:
            attempt.errors[rank] = SlotLost("a slot that held its state was lost")
            return
        slot = attempt.uploading[rank] = max(holders, key=lambda slot: slot in self._pool.staying)
        self._pool.send(slot, Upload(attempt.snapshot.id, rank, attempt.target, frozen=attempt.frozen is not None))
