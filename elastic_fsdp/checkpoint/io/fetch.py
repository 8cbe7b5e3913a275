"""Fetches byte ranges of a checkpoint's objects, and hands on only bytes that match their checksums."""

import bisect
import itertools
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from queue import Empty, LifoQueue
from typing import NamedTuple

from xxhash import xxh3_64

from elastic_fsdp.checkpoint.format import checksums, dcp_frames
from elastic_fsdp.checkpoint.format.manifest import StoredObject
from elastic_fsdp.checkpoint.io.transfer import Task, Transfer
from elastic_fsdp.errors import CheckpointDamaged, ObjectMissing
from elastic_fsdp.storage import Readable, Storage, redact

LARGEST_NEED = 8 << 20
_LARGEST_REQUEST = LARGEST_NEED + 2 * checksums.LARGEST_BLOCK
# An object this small is fetched with its index in one request, and checked to the last byte.
_SMALL_OBJECT = 128 << 10
# Skipping a gap costs a request. Gaps up to the first size are always read through. Those up to the second
# are, smallest first, while that adds little or the requests would be too many for the bytes.
_FREE_GAP, _LARGEST_GAP = 1 << 10, 256 << 10
_SPARE_SHARE = 0.01
_FREE_REQUESTS, _BYTES_PER_REQUEST = 512, 128 << 10


class Need(NamedTuple):
    """Bytes `low` to `high` of an object, inside the item of `nbytes` at `start`, and who wants them."""

    low: int
    high: int
    start: int
    nbytes: int
    deliver: Callable[[memoryview], None]


class _Blocks(NamedTuple):
    """A need, widened to whole blocks."""

    low: int
    high: int
    item: checksums.Item
    need: Need


class Fetcher:
    """One transfer from the objects of one checkpoint. It holds one request's buffer for each thread."""

    def __init__(self, store: Readable) -> None:
        self._transfer = Transfer(store)
        self._where = redact(f"{store.uri}/") if isinstance(store, Storage) else ""
        self._buffers: LifoQueue[mmap.mmap] = LifoQueue()

    def fetch(self, needs: Mapping[StoredObject, list[Need]]) -> None:
        for wanted in needs.values():
            wanted.sort(key=lambda need: need.low)
        gap = _gap_to_read_through(list(needs.values()))
        self._transfer.run([partial(self._open, stored, wanted, gap) for stored, wanted in needs.items()])

    def verify(self, objects: Sequence[StoredObject], progress: Callable[[int], None]) -> None:
        self._transfer.run([partial(self._verify, stored, progress) for stored in objects])

    def _open(self, stored: StoredObject, needs: list[Need], gap: int) -> list[Task]:
        if stored.size <= _SMALL_OBJECT:
            whole = memoryview(bytearray(stored.size))
            self._read(stored, 0, whole, lambda: self._whole_matches(stored, whole))
            for blocks in self._widen(stored, self._parse(stored, whole[stored.index_start :]), needs):
                blocks.need.deliver(whole[blocks.need.low : blocks.need.high])
            return []
        widened = self._widen(stored, self._index(stored), needs)
        return [partial(self._request, stored, group) for group in _requests(widened, gap)]

    def _request(self, stored: StoredObject, group: list[_Blocks]) -> None:
        first, last = group[0].low, max(blocks.high for blocks in group)
        with self._buffer(first, last) as data:
            self._read(
                stored,
                first,
                data,
                lambda: all(item.matches(low, data[low - first : high - first]) for low, high, item, _ in group),
            )
            for *_, need in group:
                need.deliver(data[need.low - first : need.high - first])

    def _verify(self, stored: StoredObject, progress: Callable[[int], None]) -> None:
        table = self._index(stored)
        progress(stored.size - stored.index_start)
        frames = xxh3_64()
        for group in _windows(table, stored.index_start):
            first, last = group[0][0], group[-1][1]
            with self._buffer(first, last) as data:
                self._read(stored, first, data, partial(_items_match, group, data))
                for low, high, item in group:
                    if item is None:
                        frames.update(data[low - first : high - first])
            progress(last - first)
        if frames.digest() != table.frames:
            raise self._damage(stored, "has frames that do not match their checksum")

    def _whole_matches(self, stored: StoredObject, whole: memoryview) -> bool:
        if checksums.checksum(whole[stored.index_start :]) != stored.checksum:
            return False
        table = self._parse(stored, whole[stored.index_start :])
        segments = list(_segments(table, stored.index_start))
        frames = b"".join(whole[low:high] for low, high, item in segments if item is None)
        return xxh3_64(frames).digest() == table.frames and _items_match(segments, whole)

    def _index(self, stored: StoredObject) -> checksums.Index:
        data = memoryview(bytearray(stored.size - stored.index_start))
        self._read(stored, stored.index_start, data, lambda: checksums.checksum(data) == stored.checksum)
        return self._parse(stored, data)

    def _parse(self, stored: StoredObject, data: memoryview) -> checksums.Index:
        try:
            return checksums.parse(bytes(data), stored.index_start)
        except ValueError as error:
            raise self._damage(stored, f"has a malformed index: {error}") from None

    def _widen(self, stored: StoredObject, table: checksums.Index, needs: list[Need]) -> list[_Blocks]:
        widened = []
        for need in needs:
            item = table.items.get(need.start)
            if item is None or item.nbytes != need.nbytes:
                raise self._damage(stored, f"lacks the chunk that the manifest places at byte {need.start}")
            widened.append(_Blocks(*item.widen(need.low, need.high), item, need))
        return widened

    def _read(self, stored: StoredObject, start: int, out: memoryview, matches: Callable[[], bool]) -> None:
        # Bytes that were garbled on the way are no reason to give up a checkpoint, so they get a second read.
        for _ in range(2):
            try:
                self._transfer.store.read_into(stored.name, start, out)
            except ObjectMissing:
                raise self._damage(stored, f"is missing, or shorter than its {stored.size} bytes") from None
            if matches():
                return
        raise self._damage(stored, f"does not match its checksum in bytes {start} to {start + len(out)}")

    def _damage(self, stored: StoredObject, problem: str) -> CheckpointDamaged:
        return CheckpointDamaged(f"{self._where}{stored.name} {problem}")

    @contextmanager
    def _buffer(self, first: int, last: int) -> Iterator[memoryview]:
        """Memory for a range of an object, in which its items are aligned as they are in the object."""
        try:
            memory = self._buffers.get_nowait()
        except Empty:
            # Mapped, because malloc would keep the pages in each thread's arena after the transfer.
            memory = mmap.mmap(-1, _LARGEST_REQUEST + dcp_frames.ALIGNMENT, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        shift = first % dcp_frames.ALIGNMENT
        yield memoryview(memory)[shift : shift + last - first]
        self._buffers.put(memory)


_Segment = tuple[int, int, checksums.Item | None]


def _segments(table: checksums.Index, end: int) -> Iterator[_Segment]:
    """An object up to its index, in ranges that fit a buffer: whole blocks of an item, or frames."""
    cursor = 0
    for item in (*table.items.values(), None):
        start = end if item is None else item.start
        for low in range(cursor, start, LARGEST_NEED):
            yield low, min(low + LARGEST_NEED, start), None
        if item is not None:
            cursor, step = start + item.nbytes, max(LARGEST_NEED // item.block, 1) * item.block
            for low in range(start, cursor, step):
                yield low, min(low + step, cursor), item


def _windows(table: checksums.Index, end: int) -> Iterator[list[_Segment]]:
    group: list[_Segment] = []
    for segment in _segments(table, end):
        if group and segment[1] - group[0][0] > _LARGEST_REQUEST:
            yield group
            group = []
        group.append(segment)
    yield group


def _items_match(segments: list[_Segment], data: memoryview) -> bool:
    first = segments[0][0]
    return all(item is None or item.matches(low, data[low - first : high - first]) for low, high, item in segments)


def _requests(widened: list[_Blocks], gap: int) -> Iterator[list[_Blocks]]:
    group: list[_Blocks] = []
    end = 0
    for blocks in widened:
        if group and (blocks.need.low - end > gap or blocks.high - group[0].low > _LARGEST_REQUEST):
            yield group
            group, end = [], 0
        group.append(blocks)
        end = max(end, blocks.need.high)
    if group:
        yield group


def _gap_to_read_through(objects: list[list[Need]]) -> int:
    wanted = sum(need.high - need.low for needs in objects for need in needs)
    between = (after.low - before.high for needs in objects for before, after in itertools.pairwise(needs))
    gaps = sorted(gap for gap in between if gap > _FREE_GAP)
    cheap = bisect.bisect_right(list(itertools.accumulate(gaps)), _SPARE_SHARE * wanted)
    # Equal gaps are all closed or all left, so the cheap ones end before the first that is not.
    limit = gaps[cheap] - 1 if cheap < len(gaps) else _LARGEST_GAP
    if (surplus := len(gaps) - _FREE_REQUESTS - wanted // _BYTES_PER_REQUEST) > 0:
        limit = max(limit, gaps[surplus - 1])
    return min(max(limit, _FREE_GAP), _LARGEST_GAP)
