"""Runs the requests of one transfer on threads, and loses none of their errors."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar, cast

from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Storage

THREADS = 16

Task = Callable[[], "Iterable[Task] | None"]  # It may return further tasks, which run before those that wait.
S = TypeVar("S")


class Cancelled(CheckpointError):
    """The caller gave up on a transfer."""


class Transfer(Generic[S]):
    """A pool of daemon threads. The standard executors refuse work, and hold up the exit, at shutdown."""

    def __init__(self, store: S, cancel: threading.Event | None = None) -> None:
        self._stop = threading.Event()
        self._cancel = cancel or threading.Event()
        # The store stops retrying once the transfer has failed.
        self.store = cast(S, store.until(self._stop)) if isinstance(store, Storage) else store
        self._lock = threading.Condition()
        self._waiting: deque[Task] = deque()
        self._threads = 0
        self._error: BaseException | None = None

    def run(self, tasks: Sequence[Task]) -> None:
        """Return when all are done. Raise the first error, but only once no thread touches the buffers."""
        with self._lock:
            self._add(tasks)
            try:
                while self._threads:
                    self._lock.wait(0.05)
                    if self._cancel.is_set():
                        self._fail(Cancelled("the transfer was cancelled"))
            finally:
                self._stop.set()
        if self._error is not None:
            raise self._error

    def _add(self, tasks: Sequence[Task]) -> None:
        self._waiting.extendleft(reversed(tasks))
        for _ in range(min(len(tasks), THREADS - self._threads)):
            threading.Thread(target=self._work, name="checkpoint-transfer", daemon=True).start()
            self._threads += 1

    def _fail(self, error: BaseException) -> None:
        if self._error is None:
            self._error = error
        self._stop.set()

    def _work(self) -> None:
        while task := self._next():
            try:
                more = list(task() or ())
                with self._lock:
                    self._add(more)
            except BaseException as error:
                with self._lock:
                    self._fail(error)

    def _next(self) -> Task | None:
        with self._lock:
            if self._waiting and self._cancel.is_set():
                self._fail(Cancelled("the transfer was cancelled"))
            if self._waiting and not self._stop.is_set():
                return self._waiting.popleft()
            self._threads -= 1
            self._lock.notify()
            return None
