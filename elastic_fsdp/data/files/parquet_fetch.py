"""Fetches a Parquet file's footer and the columns of a row group: each byte once, and in few requests."""

import os
import threading
from bisect import bisect_right
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.storage.seekable import SeekableFile
from elastic_fsdp.text import size

MAX_FOOTER = 256 << 20
TAIL = 16 << 10  # Bytes in which a footer is first looked for.
_FOOTERS = 32 << 20  # Bytes of footers that a process keeps.
_FOOTER_OVERHEAD = 2 << 10
_BUFFER = 8 << 20  # Bytes of a row group that are fetched ahead, shared among its columns.
_MIN_REQUEST = 256 << 10
_MAX_GAP = 8 << 10  # Unwanted bytes between two columns that are fetched to save a request.


def read_footer(file: DataFile) -> pq.FileMetaData:
    return _parse(_fetch_footer(file, TAIL))


def cached_footer(file: DataFile, guess: int) -> pq.FileMetaData:
    """With its `serialized_size` as the `guess`, one request fetches just the footer."""
    return _parse(_footers.get(file, guess))


def _fetch_footer(file: DataFile, guess: int) -> bytes:
    """Return the footer with the eight bytes that end the file, in one request if `guess` bytes hold it."""
    tail = bytes(file.read(max(0, file.size - guess - 8)))
    if not tail.endswith(b"PAR1"):
        raise OSError("it is encrypted" if tail.endswith(b"PARE") else "it is cut short, or is of another format")
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if length > file.size:
        raise OSError("its footer is damaged")
    if length > MAX_FOOTER:
        raise OSError(f"its footer is larger than the limit of {size(MAX_FOOTER)}")
    return tail[-length:] if length <= len(tail) else bytes(file.read(file.size - length, length - len(tail))) + tail


class _Footers:
    """The footers that a process has fetched last. Threads that want the same one wait for a single request."""

    def __init__(self) -> None:
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # The threads that were fetching stay behind.

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._footers: dict[DataFile, Future[bytes]] = {}
        self._fetched: deque[DataFile] = deque()
        self._nbytes = 0

    def get(self, file: DataFile, guess: int) -> bytes:
        mine: Future[bytes] = Future()
        with self._lock:
            found = self._footers.setdefault(file, mine)
        if found is mine:
            try:
                mine.set_result(_fetch_footer(file, guess))
            except BaseException as error:
                mine.set_exception(error)
                del self._footers[file]
                raise
            with self._lock:
                self._fetched.append(file)
                self._nbytes += len(mine.result()) + _FOOTER_OVERHEAD
                while self._nbytes > _FOOTERS and len(self._fetched) > 1:
                    self._nbytes -= len(self._footers.pop(self._fetched.popleft()).result()) + _FOOTER_OVERHEAD
        return found.result()


_footers = _Footers()


@lru_cache(maxsize=2)  # Parsed, a footer takes ten times the memory.
def _parse(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(footer))


@dataclass
class _Span:
    """One large column, which is fetched a part at a time, or small ones side by side, which are fetched at once."""

    start: int
    stop: int
    request: int
    first: int = 0  # Where `data` begins in the file.
    data: memoryview = field(default_factory=lambda: memoryview(b""))


class Columns(SeekableFile):
    """A file for reading the columns of one row group side by side, each from its start to its end."""

    def __init__(self, file: DataFile, ranges: list[tuple[int, int]]) -> None:
        super().__init__(file.size)
        self._file = file
        self._spans: list[_Span] = []
        total = max(1, sum(length for _, length in ranges))
        small = False
        for start, length in sorted(ranges):
            if not 0 <= start <= start + length <= file.size:
                raise OSError("its footer places a column outside the file")
            request = max(_MIN_REQUEST, _BUFFER * length // total)
            after_small, small = small, length <= request
            if small and after_small and start - self._spans[-1].stop <= _MAX_GAP:
                last = self._spans.pop()
                start, length = last.start, max(last.stop, start + length) - last.start
            self._spans.append(_Span(start, start + length, length if small else request, first=start))

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        position, self._position = self._position, self._position + len(out)
        rest = out
        while rest:
            place = bisect_right(self._spans, position, key=lambda span: span.start) - 1
            span = self._spans[place] if place >= 0 and position < self._spans[place].stop else None
            if span is None:  # Arrow reads a little past the columns of some early writers.
                self._file.read_into(position, rest)
                break
            if not span.first <= position < span.first + len(span.data):
                span.first = position - (position - span.start) % span.request
                length = min(span.request, span.stop - span.first)
                span.data = span.data[:length] if length <= len(span.data) else memoryview(bytearray(length))
                self._file.read_into(span.first, span.data)
            part = span.data[position - span.first :][: len(rest)]
            rest[: len(part)] = part
            rest, position = rest[len(part) :], position + len(part)
        return len(out)
