"""Writing events from a thread, so that slow or absent storage never holds up the driver."""

import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from elastic_fsdp.errors import StorageError
from elastic_fsdp.observe.events import Event

BATCH = 500  # Events in one call of `_write`.
MAX_WAITING = 200_000  # Beyond this many, the events of steps and snapshots are dropped.


class BatchingWriter(ABC):
    """Calls `_write` with the waiting events, if any, every `seconds`. Those that it fails to store are retried."""

    def __init__(self, name: str, seconds: float) -> None:
        self._seconds = seconds
        self._waiting: list[Event] = []
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def add(self, event: Event) -> None:
        if len(self._waiting) < MAX_WAITING or event.kind not in ("step", "snapshot"):
            self._waiting.append(event)
        # No later driver repeats the steps before a checkpoint, so they would be a hole if this one died now.
        if event.kind in ("start", "checkpoint"):
            self._wake.set()

    def close(self, timeout: float) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(timeout)

    @abstractmethod
    def _write(self, events: list[Event]) -> None: ...

    def _work(self) -> None:
        closing = False
        while not closing:
            self._wake.wait(self._seconds)
            self._wake.clear()
            closing = self._closing
            with suppress(StorageError):
                self._drain()

    def _drain(self) -> None:
        while True:
            batch = self._waiting[:BATCH]
            self._write(batch)
            del self._waiting[: len(batch)]
            if len(batch) < BATCH:
                return
