"""The driver's writes to the run. They happen on one thread, so that slow storage never delays a recovery."""

import pickle
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, TypeVar

from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.io.writer import publish
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.checkpoint.run.retention import expired
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ElasticError, StorageError, TakenOver
from elastic_fsdp.observe.event_writer import json_safe

_POLL = 1.0
T = TypeVar("T")


class Committer:
    """Takes over a claimed log, which no other thread may use afterwards."""

    def __init__(self, log: RunLog, config: Config, info: Mapping[str, Any], warn: Callable[[str], None]) -> None:
        assert log.driver
        self.driver = log.driver
        self.commits: Sequence[Commit] = log.commits
        self.ever_committed = log.state.ever_committed
        self.stop_requested = False
        self.fatal: Exception | None = None
        """Why this driver may write no more."""
        self.protected: Sequence[Commit] = ()
        """Checkpoints that are being restored, or that a rollback may need."""
        self._log, self._config, self._info, self._warn = log, config, info, warn
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        # A daemon rather than an executor, which would hold up the exit for as long as an outage lasts.
        self._thread = threading.Thread(target=self._work, name="committer", daemon=True)
        self._thread.start()

    def commit(self, directory: str, step: int, receipts: Sequence[bytes], metrics: dict[str, float]) -> Future[Commit]:
        def commit() -> Commit:
            info = {**self._info, "step": step, "world_size": len(receipts), "metrics": json_safe(metrics)}
            manifest = assemble([pickle.loads(receipt) for receipt in receipts], info)
            checksum = publish(manifest, self._log.storage.child(directory))
            return self._log.commit(
                step=step,
                directory=directory,
                checksum=checksum,
                world_size=len(receipts),
                nbytes=manifest.nbytes,
                metrics=metrics,
            )

        return self._submit(commit)

    def retire_expired(self) -> None:
        config = self._config
        rules: dict[str, Any] = {"keep": config.keep, "keep_every": config.keep_every, "keep_best": config.keep_best}
        self._tidy(lambda: self._log.retire(expired(self._log.commits, protect=self.protected, **rules)))

    def discard(self, directory: str) -> None:
        self._tidy(lambda: self._log.discard(directory))

    def mark_damaged(self, commit: Commit, reason: str) -> None:
        self._tidy(lambda: self._log.mark_damaged(commit, reason))

    def rewind(self, commit: Commit) -> None:
        """Make `commit` the latest. Those after it hold nothing but skipped steps, and go."""
        self._tidy(lambda: self._log.retire(self._log.rewind(commit)))

    def check(self, timeout: float) -> None:
        """Raise TakenOver if a newer driver has claimed the run by now."""
        wait([self._submit(self._check)], timeout)
        if self.fatal:
            raise self.fatal

    def close(self, outcome: str, timeout: float) -> None:
        """End the claim, after the work that is queued."""
        self._tidy(lambda: self._log.release(outcome))
        self._jobs.put(None)
        self._thread.join(timeout)

    def _tidy(self, job: Callable[[], None]) -> None:
        def tidy() -> None:
            try:
                job()
            except StorageError as error:
                self._warn(f"could not tidy up the run, which `elastic-fsdp gc` can do later: {error}")

        self._submit(tidy)

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        while True:
            try:
                item = self._jobs.get(timeout=_POLL)
            except queue.Empty:
                item = (self._check, Future())
            if item is None:
                return
            job, future = item
            try:
                result = job()
            except Exception as error:
                if isinstance(error, TakenOver) or not isinstance(error, ElasticError) or job == self._check:
                    self.fatal = self.fatal or error
                future.set_exception(error)
            else:
                self.commits, self.stop_requested = self._log.commits, self._log.stop_requested
                self.ever_committed = self._log.state.ever_committed
                future.set_result(result)

    def _check(self) -> None:
        # An outage is reported by the saves that it spoils.
        with suppress(StorageError):
            self._log.check()
