"""Writing events from a thread, so that slow or absent storage never holds up the driver."""

import bisect
import itertools
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

from elastic_fsdp.errors import StorageError
from elastic_fsdp.observe.events import MEDIA, Event, media_bytes

BATCH = 500  # Events in one call of `_write`.
MAX_WAITING = 200_000  # Beyond this many, the events of steps, snapshots, text and images are dropped.
BATCH_BYTES = 8 * 2**20  # Of the text and images in one call of `_write`, unless it has only one.
MAX_WAITING_BYTES = 256 * 2**20  # Beyond this, text and images are dropped.


class BatchingWriter(ABC):
    """Calls `_write` with the waiting events, if any, every `seconds`. Those that it fails to store are retried."""

    def __init__(self, name: str, seconds: float) -> None:
        self._seconds = seconds
        self._waiting: list[Event] = []
        self._bytes_added = 0  # Each of the two is changed by one thread.
        self._bytes_written = 0
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def add(self, event: Event) -> bool:
        """False if the event had to be dropped."""
        nbytes = media_bytes(event)
        too_many = len(self._waiting) >= MAX_WAITING and event.kind in ("step", "snapshot", *MEDIA)
        if too_many or self._bytes_added - self._bytes_written + nbytes > MAX_WAITING_BYTES:
            return False
        self._bytes_added += nbytes
        self._waiting.append(event)
        # No later driver repeats the steps before a checkpoint, so they would be a hole if this one died now.
        if event.kind in ("start", "checkpoint"):
            self._wake.set()
        return True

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
            oldest = self._waiting[:BATCH]
            fitting = bisect.bisect(list(itertools.accumulate(map(media_bytes, oldest))), BATCH_BYTES)
            batch = oldest[: max(1, fitting)]
            self._write(batch)
            del self._waiting[: len(batch)]
            self._bytes_written += sum(map(media_bytes, batch))
            if len(batch) == len(oldest) < BATCH:
                return
