"""The driver's writes to the run. They happen in the background, so that slow storage never delays a recovery."""

import pickle
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Any, TypeVar

from elastic_fsdp.checkpoint.format.manifest import Manifest, assemble
from elastic_fsdp.checkpoint.io.writer import publish
from elastic_fsdp.checkpoint.run.frozen import FrozenStore
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit, FrozenWeights, LeftOut
from elastic_fsdp.checkpoint.run.requests import Request
from elastic_fsdp.checkpoint.run.retention import expired
from elastic_fsdp.cluster.policy.rollback import History
from elastic_fsdp.config import Config
from elastic_fsdp.errors import CheckpointDamaged, ElasticError, StorageError, TakenOver
from elastic_fsdp.observe.event_writer import json_safe

_CHECK_SECONDS = 1.0
T = TypeVar("T")


class Committer:
    """Takes over a claimed log, which nothing else may use afterwards.

    `thread` is a pool of one. A ThreadPoolExecutor would hold up the exit for as long as an outage lasts.
    `same_start` says whether this job would give a new run the weights that this one began with.
    """

    def __init__(
        self,
        log: RunLog,
        config: Config,
        info: Mapping[str, Any],
        warn: Callable[[str], None],
        thread: ThreadPool,
        *,
        same_start: bool = True,
    ) -> None:
        self.commits: Sequence[Commit] = log.commits
        self.ever_committed = log.state.ever_committed
        self.left_out = log.state.left_out  # By an earlier driver, since the last commit.
        self.stop_requested = False
        self.successor: str | None = None  # The host of a newer driver, where that has asked for the stop.
        self.fatal: Exception | None = None  # Why this driver may write no more.
        self.protected: Sequence[Commit] = ()  # Checkpoints that are being restored, or that a rollback may need.
        self._first_step = log.state.first_step
        self._same_start = same_start
        self._log = log
        self._config = config
        self._info = info
        self._warn = warn
        self._thread = thread
        self._last_job: AsyncResult[Any] | None = None
        self._next_check = 0.0
        self._owed: deque[Callable[[], None]] = deque()  # Writes that are tried again ahead of each later one.
        self._frozen = FrozenStore(log.storage)
        self._frozen_of: dict[str, FrozenWeights] = {}  # For the last attempt that has frozen weights.

    def describe_data(self, fingerprint: Mapping[str, Any]) -> None:
        """For a training function, whose data only the workers know."""
        self._info = {**self._info, "data": fingerprint}

    @property
    def what_is_saved(self) -> str:
        return f"with step {self.commits[-1].step} saved" if self.commits else "before the first checkpoint"

    @property
    def what_is_left(self) -> str:
        """For the message of a job that is cut short."""
        return f"{self.what_is_saved}; the same command resumes the run"

    def could_begin_again_before(self, step: int) -> bool:
        """Whether the run saved nothing before `step`, and this job can make its initial weights."""
        return self._same_start and self._first_step >= step

    def commit(
        self,
        directory: str,
        step: int,
        receipts: Sequence[bytes],
        metrics: dict[str, float],
        history: History,
        *,
        final: bool = False,
        uploaded: tuple[str, Sequence[bytes]] | None = None,
    ) -> AsyncResult[Commit | None]:
        """Write the manifest and append the commit. After a failure, the same call may be made again.

        The result is None if the state has frozen weights that the run lacks. Then have those `uploaded` to a
        directory, and call again with that and the receipts.
        """
        known = self.commits
        end_of, stop_rule = (self._config.steps, self._config.stop_rule) if final else (0, "")

        def commit() -> Commit | None:
            self._settle()
            info = {**self._info, "step": step, "world_size": len(receipts), "metrics": json_safe(metrics)}
            info |= {"history": history, "end_of": end_of, "stop_rule": stop_rule}
            manifest = assemble([pickle.loads(receipt) for receipt in receipts], info)
            frozen = None
            if manifest.fingerprints:
                # A commit whose reply was lost may stand, so another try must write the same manifest.
                frozen = self._frozen_of.get(directory) or self._find_frozen(manifest, uploaded)
                if frozen is None:
                    return None
                self._frozen_of = {directory: frozen}
                manifest = self._frozen.attach(frozen, manifest)
            checksum = publish(manifest, self._log.storage.child(directory))
            return self._log.commit(
                step=step,
                directory=directory,
                checksum=checksum,
                world_size=len(receipts),
                nbytes=manifest.nbytes,
                metrics=metrics,
                end_of=end_of,
                stop_rule=stop_rule,
                frozen=frozen,
                known=known,
            )

        return self._submit(commit)

    def retire_expired(self) -> None:
        config = self._config
        rules: dict[str, Any] = {"keep": config.keep, "keep_every": config.keep_every, "keep_best": config.keep_best}
        self._tidy(lambda: self._log.retire(expired(self._log.commits, protect=self.protected, **rules)))

    def discard(self, *directories: str) -> None:
        self._tidy(lambda: self._log.discard(*directories))

    def mark_damaged(self, commit: Commit, reason: str) -> None:
        self._tidy(lambda: self._log.mark_damaged(commit, reason))

    def roll_back(self, left_out: LeftOut, step: int) -> None:
        """Log a rollback to `step`, ahead of all other writes. Later checkpoints hold only skipped steps, and go."""
        later: list[Commit] = []

        def log() -> None:
            self._log.check()  # A commit may have landed whose reply was lost.
            later.extend(commit for commit in self._log.commits if commit.step > step and commit not in later)
            self._log.roll_back(left_out, later)

        self._owed.append(log)
        self._tidy(lambda: self._log.retire(later))

    def poll(self, now: float) -> None:
        """Look now and then for a newer driver or a request to stop. Raises once this driver may write no more."""
        if self.fatal:
            raise self.fatal
        if now >= self._next_check and (self._last_job is None or self._last_job.ready()):
            self._next_check = now + _CHECK_SECONDS
            self._submit(self._check)

    def take_requests(self) -> list[Request]:
        """What the tools have asked since the last call, oldest first. It touches no storage: `poll` finds them."""
        waiting = self._log.requests
        return [waiting.popleft() for _ in range(len(waiting))]

    def close(self, outcome: str, timeout: float) -> None:
        """End the claim, after the work that is queued."""
        release = self._tidy(lambda: self._log.release(outcome))
        release.wait(timeout)
        self._thread.close()
        if release.ready():
            self._thread.join()

    def _find_frozen(self, manifest: Manifest, uploaded: tuple[str, Sequence[bytes]] | None) -> FrozenWeights | None:
        """Only the latest checkpoint's are used again: nothing retires those, and a resume has read them."""
        if uploaded:
            directory, receipts = uploaded
            return self._frozen.publish(directory, map(pickle.loads, receipts), manifest)
        stored = self._log.latest.frozen if self._log.latest else None
        try:
            return stored if stored and self._frozen.serve(stored, manifest) else None
        except CheckpointDamaged as error:
            self._warn(
                f"the frozen weights in storage are damaged ({error}), so they are stored afresh; the checkpoints "
                "up to now share the damaged ones"
            )
            return None

    def _settle(self) -> None:
        while self._owed:
            self._owed[0]()
            self._owed.popleft()

    def _check(self) -> None:
        try:
            self._settle()
            self._log.check()
        except StorageError:
            pass  # An outage is reported by the saves that it spoils.
        except ElasticError as error:
            self.fatal = self.fatal or error

    def _tidy(self, job: Callable[[], None]) -> AsyncResult[None]:
        def tidy() -> None:
            try:
                self._settle()
                job()
            except StorageError as error:
                self._warn(f"could not tidy up the run, which `elastic-fsdp gc` can do later: {error}")

        return self._submit(tidy)

    def _submit(self, job: Callable[[], T]) -> AsyncResult[T]:
        self._last_job = self._thread.apply_async(self._run, [job])
        return self._last_job

    def _run(self, job: Callable[[], T]) -> T:
        try:
            result = job()
        except Exception as error:
            if isinstance(error, TakenOver) or not isinstance(error, ElasticError):
                self.fatal = self.fatal or error
            raise
        if not self._owed:
            self.commits = self._log.commits
        if self._log.stop_requested and self._log.state.driver:
            self.successor = self._log.state.driver.successor
            self.stop_requested = True
        self.ever_committed = self._log.state.ever_committed
        self._first_step = self._log.state.first_step
        return result
