"""The groups of rows that a process holds of one dataset, within its `memory`, and the reading ahead of them."""

import logging
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from elastic_fsdp.text import size

_SINGLE_ROWS = 64  # Unplanned groups of one row that are kept. Each miss takes a pass over all that are.
_log = logging.getLogger("elastic_fsdp")


class Chunk(Protocol):
    """Consecutive rows of a group, a few MiB at most. Arrow's arrays and record batches are chunks."""

    @property
    def nbytes(self) -> int:
        """The memory that it really holds."""

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray, /) -> Self:
        """A copy of these rows, which keeps none of the others alive."""


class Reader(Protocol):
    def group_of(self, index: int) -> range:
        """The rows that are read in order to get this one."""

    def read_group(self, rows: range) -> Iterable[Chunk]:
        """Read all of `rows`, in order. Several threads call it at once. A plan may ask for a group's first part."""


class Need(NamedTuple):
    """A group that a process is drawing from, or will be next."""

    group: range
    upcoming: Callable[[int], np.ndarray]  # At most so many of the indices that it draws there next.
    ahead: bool


class _Held:
    def __init__(self, chunks: list[Chunk], first: int, indices: np.ndarray | None) -> None:
        self.nbytes = sum(chunk.nbytes for chunk in chunks) + (0 if indices is None else indices.nbytes)
        self._chunks = chunks
        self._starts = [0, *accumulate(map(len, chunks))]
        self._first = first
        self._indices = indices  # Sorted, where only some of the group's rows are held.

    def find(self, index: int) -> tuple[Any, int] | None:
        row = index - self._first
        if self._indices is not None:
            row = int(self._indices.searchsorted(index))
            if row == len(self._indices) or self._indices[row] != index:
                return None
        chunk = bisect_right(self._starts, row) - 1
        return self._chunks[chunk], row - self._starts[chunk]


@dataclass
class _Entry:
    reserved: int  # Bytes, for as long as it is being read.
    held: Future[_Held] = field(default_factory=Future)
    dropped: threading.Event = field(default_factory=threading.Event)
    nbytes: int = 0  # What the cache counts for it.


class GroupCache:
    """It is used from one thread, and pickles and forks without what it holds.

    Without a plan it keeps the whole groups that were used last. With one, it reads the planned groups on `threads`
    threads, and where they do not fit, keeps of each only the rows that come next.

    Args:
        name: The dataset's, for notices.
        memory: The bytes that it may hold.
        row_bytes: An estimate of a row's, until some have been read.
    """

    def __init__(self, name: str, reader: Reader, *, memory: int, row_bytes: float, threads: int) -> None:
        self.memory = memory
        self.window = 1  # Groups that are kept whatever they take.
        self._name = name
        self._reader = reader
        self._row_bytes = row_bytes
        self._threads = threads
        self._told: set[str] = set()
        self._start()

    def _start(self) -> None:
        self._pid: int | None = os.getpid()
        self._pool: ThreadPoolExecutor | None = None
        self._entries: dict[range, _Entry] = {}  # The one that was used last is last.
        self._needs: dict[range, list[Need]] = {}
        self._drawn: list[range] = []  # The planned groups that are not only ahead, sorted.
        self._drawn_rows = 0
        self._misses = 0  # Evictions without a plan, less the hits since.
        self._nbytes = 0  # Of all entries.
        self._reading: dict[range, _Entry] = {}  # Those that are still counted by what is reserved.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_pid": None, "_pool": None, "_entries": {}, "_reading": {}, "_needs": {}}

    def get(self, index: int) -> tuple[Any, int]:
        """Return the chunk that holds a row, and the row's number in it."""
        self._own()
        group = self._planned_group(index) or self._reader.group_of(index)
        if entry := self._entries.get(group):
            error = entry.held.exception()
            if not error and (found := entry.held.result().find(index)):
                self._entries[group] = self._entries.pop(group)
                self._misses = max(0, self._misses - 1)
                return found
            self._drop(group)  # A read that has failed is forgotten, and so tried again.
            if error:
                raise error
            del entry
        found = (self._read_planned(group, index) if group in self._needs else self._read_whole(group)).find(index)
        assert found
        return found

    def group_of(self, index: int) -> range:
        return self._reader.group_of(index)

    def plan(self, needs: Sequence[Need], *, keep_others: bool) -> None:
        """Start on the groups of `needs`, the most urgent first. They replace those of the last call."""
        self._own()
        self._needs = {}
        for need in needs:
            self._needs.setdefault(need.group, []).append(need)
        self._drawn = sorted({need.group for need in needs if not need.ahead}, key=lambda group: group.start)
        self._drawn_rows = sum(map(len, self._drawn))
        if not keep_others:
            for group in self._entries.keys() - self._needs.keys():
                self._drop(group)
        free = self.memory - self._used()
        for group, (first, *_) in self._needs.items():
            if group in self._entries:
                continue
            expected = int(self._row_bytes * len(group))
            limit = min(2 * expected + 1024, self._share(group))
            needed = expected if first.ahead else min(expected, limit)
            if free < needed:
                free = self._make_room(needed, spare_ahead=first.ahead)
            if first.ahead and free < needed:
                break
            entry = _Entry(max(needed, min(limit, free)))
            self._add(group, entry)
            free -= entry.reserved
            self._pool = self._pool or ThreadPoolExecutor(self._threads, "read ahead")
            self._pool.submit(self._fill, entry, group, self._upcoming(group))

    def close(self) -> None:
        """Drop the plan and all that is held. The cache can be used again."""
        self._own()
        for group in list(self._entries):
            self._drop(group)
        if self._pool:
            self._pool.shutdown(wait=False)
        self._start()

    def _own(self) -> None:
        if self._pid != os.getpid():  # The threads that were reading are in another process.
            self._start()

    def _planned_group(self, index: int) -> range | None:
        place = bisect_right(self._drawn, index, key=lambda group: group.start) - 1
        return self._drawn[place] if place >= 0 and index in self._drawn[place] else None

    def _share(self, group: range) -> int:
        return self.memory * len(group) // max(self._drawn_rows, len(group))

    def _used(self) -> int:
        for group, entry in list(self._reading.items()):
            if entry.held.done() and not entry.held.exception():
                del self._reading[group]
                self._nbytes += entry.held.result().nbytes - entry.nbytes
                entry.nbytes = entry.held.result().nbytes
        return self._nbytes

    def _add(self, group: range, entry: _Entry) -> None:
        self._entries[group] = self._reading[group] = entry
        entry.nbytes = entry.reserved
        self._nbytes += entry.nbytes

    def _drop(self, group: range) -> None:
        entry = self._entries.pop(group)
        self._reading.pop(group, None)
        self._nbytes -= entry.nbytes
        entry.dropped.set()

    def _make_room(self, nbytes: int, *, spare_ahead: bool = False) -> int:
        """Drop groups until `nbytes` are free, and return how many are. One within its share of a plan stays."""
        free = self.memory - self._used()
        if free >= nbytes:
            return free
        unplanned = [group for group in self._entries if group not in self._needs]
        victims = unplanned[: max(0, len(unplanned) + 1 - self.window)]
        if not spare_ahead:
            planned = [(group, need.ahead) for group, (need, *_) in self._needs.items() if group in self._entries]
            victims += [group for group, ahead in reversed(planned) if ahead]
            victims += [g for g, ahead in planned if not ahead and self._entries[g].nbytes > self._share(g)]
        for group in victims:
            if free >= nbytes:
                break
            free += self._entries[group].nbytes
            self._drop(group)
        return free

    def _upcoming(self, group: range, *also: int) -> Callable[[int], np.ndarray]:
        needs = self._needs[group]

        def upcoming(count: int) -> np.ndarray:
            parts = [need.upcoming(max(1, count // len(needs))) for need in needs]
            return np.unique(np.concatenate([np.array(also, np.int64), *parts]))

        return upcoming

    def _read_planned(self, group: range, index: int) -> _Held:
        share = self._share(group)
        free = self._make_room(share)
        all_fit = self._row_bytes * self._drawn_rows <= self.memory
        entry = _Entry(max(share, free) if all_fit else share)
        self._fill(entry, group, self._upcoming(group, index))
        held = entry.held.result()
        self._add(group, entry)
        if (needed := int(self._row_bytes * self._drawn_rows)) > 1.2 * self.memory:
            self._tell(
                "lanes",
                f"{self._name} is read about {needed / self.memory:.1f} times over, since a process draws from "
                f"{size(needed)} of its groups at once, and its memory is {size(self.memory)}. Use more workers or "
                "loaders; for Parquet, raise memory= or write smaller row groups",
            )
        return held

    def _read_whole(self, group: range) -> _Held:
        others = self._entries if len(group) == 1 else ()
        singles = [other for other in others if len(other) == 1 and other not in self._needs]
        for other in singles[: -max(_SINGLE_ROWS, self.window)]:
            self._drop(other)
        count = len(self._entries)
        self._make_room(int(self._row_bytes * len(group)))
        entry = _Entry(0)
        self._fill(entry, group, None)
        held = entry.held.result()
        self._make_room(held.nbytes)
        self._misses += count > len(self._entries) and len(group) > 1
        self._add(group, entry)
        if self._misses > 2 * len(self._entries) + 50:
            self._tell(
                "misses",
                f"{self._name} is read a whole group of rows for almost every sample. Train on the dataset "
                "itself, with transform= in place of a wrapper or a Subset, or raise its memory=",
            )
        if self.window > 1 and (used := self._used()) > self.memory:
            self._tell(
                "window",
                f"{self._name} takes {size(used)} or more in each process, above its memory of {size(self.memory)}: "
                f"the run keeps the order that it began with, which mixes {self.window} groups at once",
            )
        return held

    def _fill(self, entry: _Entry, group: range, upcoming: Callable[[int], np.ndarray] | None) -> None:
        try:
            entry.held.set_result(self._read(entry, group, upcoming))
        except Exception as error:
            entry.held.set_exception(error)

    def _read(self, entry: _Entry, group: range, upcoming: Callable[[int], np.ndarray] | None) -> _Held:
        """Read a group. Whenever it outgrows what is reserved, fewer of its upcoming rows are kept."""
        chunks: list[Chunk] = []
        kept: np.ndarray | None = None
        count = len(group)
        done, nbytes, whole_bytes = group.start, 0, 0
        for chunk in () if entry.dropped.is_set() else self._reader.read_group(group):
            if entry.dropped.is_set():
                break
            first, done = done, done + len(chunk)
            whole_bytes += chunk.nbytes
            if kept is not None:
                chunk = chunk.take(kept[slice(*kept.searchsorted([first, done]))] - first)
            chunks.append(chunk)
            nbytes += chunk.nbytes
            while upcoming and count > 1 and nbytes + (0 if kept is None else kept.nbytes) > entry.reserved:
                row_bytes = whole_bytes / (done - group.start) + 8
                count = max(1, min(count * 3 // 4, int(0.9 * entry.reserved / row_bytes)))
                before = np.arange(group.start, done) if kept is None else kept
                kept = upcoming(count) if kept is None else np.intersect1d(kept, upcoming(count))
                _narrow(chunks, np.isin(before, kept))
                nbytes = sum(each.nbytes for each in chunks)
        if done > group.start:
            self._row_bytes = whole_bytes / (done - group.start)
        return _Held(chunks, group.start, kept)

    def _tell(self, kind: str, text: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            _log.warning("%s", text)


def _narrow(chunks: list[Chunk], keep: np.ndarray) -> None:
    """In place, so that one chunk at a time exists twice. `keep` has a flag for each row."""
    start = 0
    for number, chunk in enumerate(chunks):
        chunks[number] = chunk.take(np.flatnonzero(keep[start : start + len(chunk)]))
        start += len(chunk)
