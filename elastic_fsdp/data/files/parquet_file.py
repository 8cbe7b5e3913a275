"""Reads one row group of a Parquet file in small batches, with few requests, and within stated limits."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from elastic_fsdp.data.files.arrays import compact, decoded_bytes, has_extension
from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.files.discover import describe
from elastic_fsdp.errors import DataError
from elastic_fsdp.storage.seekable import SeekableFile
from elastic_fsdp.text import size

MAX_FOOTER = 256 << 20
MAX_GROUP = 8 << 30  # Bytes of the chosen columns of a row group, with every value written out.
# A row group is refused once it takes more memory than this, and than so many times what its footer tells.
MAX_EXPANDED = 1 << 30
MAX_EXPANSION = 64

_TAIL = 16 << 10  # Bytes in which a footer is first looked for.
_FOOTERS = 32 << 20  # Bytes of footers that a process keeps.
_BUFFER = 8 << 20  # Bytes of a row group that are fetched ahead, shared among its columns.
_MIN_REQUEST = 256 << 10
_MAX_GAP = 8 << 10  # Unwanted bytes between two columns that are fetched to save a request.
_BATCH = 2 << 20
_WORST_BATCH = 256 << 20  # If every row held the largest value that it could.
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # The others' are 8.

_footers: dict[DataFile, Future[bytes]] = {}  # The one that was fetched last is last.
os.register_at_fork(after_in_child=_footers.clear)  # The threads that were fetching stay behind.


@contextmanager
def opened(file: DataFile) -> Iterator[pq.ParquetFile]:
    """Open a file for its `metadata` and `schema_arrow`. Within the block, Arrow's errors become `DataError`s.

    Only the footer is fetched. `read_batches` is the way to read rows in bounded memory.
    """
    with _translated(file):
        yield _reader(file.open(), _parse(_fetch_footer(file, _TAIL)))


def parquet_columns(files: Sequence[DataFile]) -> list[str]:
    """Return the columns of the first file that has rows."""
    for file in files:
        with opened(file) as reader:
            if reader.metadata.num_rows:
                return data_columns(reader.schema_arrow)
    raise DataError(f"{describe(files)} holds no rows")


def data_columns(schema: pa.Schema) -> list[str]:
    """Without the index that pandas adds."""
    return [name for name in schema.names if not re.fullmatch(r"__index_level_\d+__", name)]


def leaves_of(footer: pq.FileMetaData, columns: Sequence[str]) -> dict[int, str]:
    """The numbers of Parquet's own columns that hold `columns`, each with the one that it is part of."""
    wanted, leaves = set(columns), {}
    for leaf in range(footer.num_columns):
        parts = footer.schema.column(leaf).path.split(".")
        for count in range(1, len(parts) + 1):
            if (name := ".".join(parts[:count])) in wanted:
                leaves[leaf] = name
    return leaves


def group_bytes(file: DataFile, footer: pq.FileMetaData, number: int, chunks: dict[int, Any]) -> int:
    """Estimate a row group's memory from the footer's `chunks`, by leaf, and refuse one that is past the limit."""
    nbytes = sum(_chunk_bytes(footer, leaf, chunk) for leaf, chunk in chunks.items())
    if max(nbytes, footer.row_group(number).num_rows) > MAX_GROUP:
        raise _too_large(file, number, f"is larger than the limit of {size(MAX_GROUP)}")
    return nbytes


def shares_prefixes(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether values are stored as the rest after the last one's start, so the footer does not tell their size."""
    return chunk.physical_type == "BYTE_ARRAY" and "DELTA_BYTE_ARRAY" in chunk.encodings


def read_batches(
    file: DataFile, number: int, columns: Sequence[str], footer_size: int = _TAIL
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of one row group, in batches of a few MiB. Several threads may do so at once.

    No byte is fetched twice. A column that the file lacks is all nulls, and text that repeats may come as a
    dictionary. A damaged or changed file, and one past a limit, raise `DataError`.
    """
    with _translated(file):
        footer = _parse(_cached_footer(file, footer_size))
        rows = footer.row_group(number).num_rows
        pending: list[pa.RecordBatch] = []
        done = nbytes = 0
        for batch in _decode(file, footer, number, columns):
            pending.append(batch)
            done += len(batch)
            nbytes += batch.get_total_buffer_size()
            if nbytes >= _BATCH or done >= rows:
                yield _join(pending, columns)
                pending, nbytes = [], 0
        if done != rows:
            raise OSError(f"row group {number + 1} has {done:,} rows, and the footer says {rows:,}")


def _decode(file: DataFile, footer: pq.FileMetaData, number: int, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    group = footer.row_group(number)
    leaves = leaves_of(footer, columns)
    chunks = {leaf: group.column(leaf) for leaf in leaves}
    expected = group_bytes(file, footer, number, chunks)
    source = _Columns(file, [(_start(chunk), chunk.total_compressed_size) for chunk in chunks.values()])
    schema = _reader(source, footer).schema_arrow
    present = [column for column in columns if column in schema.names]
    if not present:
        yield pa.record_batch([pa.nulls(group.num_rows)], columns[:1])
        return

    kept: dict[int, int] = {}  # The bytes of the dictionaries that stay such, by leaf.
    most_rows = group.num_rows
    for leaf, chunk in chunks.items():
        if shares_prefixes(chunk):
            most_rows = min(most_rows, max(64, _WORST_BATCH // max(1, chunk.total_uncompressed_size)))
        if chunk.physical_type == "BYTE_ARRAY" and (nbytes := _dictionary_bytes(source, chunk)):
            # Writers give up on a dictionary that grows. Arrow would put all later values in it, and copy it for
            # each batch.
            only_indices = chunk.total_uncompressed_size - nbytes <= 4 * chunk.num_values + _MIN_REQUEST
            plain = leaves[leaf] in present and not has_extension(schema.field(leaves[leaf]).type)
            if only_indices and plain and not any(encoding.startswith("DELTA") for encoding in chunk.encodings):
                kept[leaf] = nbytes
            else:
                most_rows = min(most_rows, max(1, _WORST_BATCH // nbytes))

    shared = sum(kept.values())
    target = max(_BATCH, 2 * shared)  # Each batch has its own dictionary, which should not be most of it.
    usual_rows = max(1, target * group.num_rows // max(1, expected - shared))
    count = 1 if most_rows < group.num_rows or any(map(shares_prefixes, chunks.values())) else usual_rows
    reader = _reader(source, footer, read_dictionary=list(kept), buffer_size=64 << 10)
    held = decoded = 0
    for batch in reader.iter_batches(count, [number], present, use_threads=False):
        nbytes = max(1, batch.get_total_buffer_size() - shared)
        count = max(1, min(8 * count, most_rows, usual_rows, target * len(batch) // nbytes))
        reader.reader.set_batch_size(count)  # `iter_batches` has no such option, but Arrow asks anew for each batch.
        batch = pa.record_batch([compact(batch[column]) for column in present], present)
        held += batch.get_total_buffer_size()
        decoded += sum(map(decoded_bytes, batch.columns))
        if decoded > MAX_GROUP:
            raise _too_large(file, number, f"decodes to more than the limit of {size(MAX_GROUP)}")
        if held > max(MAX_EXPANDED, MAX_EXPANSION * expected):
            limit = f"{size(MAX_EXPANDED)} and {MAX_EXPANSION} times its size"
            raise _too_large(file, number, f"decodes to more than {limit}, which is the limit")
        yield batch


def _join(batches: list[pa.RecordBatch], columns: Sequence[str]) -> pa.RecordBatch:
    def joined(column: str) -> pa.Array:
        if column not in batches[0].schema.names:
            return pa.nulls(sum(map(len, batches)))
        return pa.concat_arrays([batch[column] for batch in batches]) if batches[1:] else batches[0][column]

    return pa.record_batch(list(map(joined, columns)), list(columns))


def _chunk_bytes(footer: pq.FileMetaData, leaf: int, chunk: pq.ColumnChunkMetaData) -> int:
    kind = chunk.physical_type
    width = footer.schema.column(leaf).length if kind == "FIXED_LEN_BYTE_ARRAY" else _WIDTHS.get(kind, 8)
    if kind != "BYTE_ARRAY":
        return max(width * chunk.num_values, chunk.total_uncompressed_size)
    return width * chunk.num_values + chunk.total_uncompressed_size


def _start(chunk: pq.ColumnChunkMetaData) -> int:
    return min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)


def _dictionary_bytes(source: "_Columns", chunk: pq.ColumnChunkMetaData) -> int:
    """The size of a column's dictionary, or 0. Only its page's header has it, which pyarrow does not show."""
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return 0
    source.seek(_start(chunk))
    # In Thrift's compact form: the page's type, and then twice its uncompressed size, seven bits to a byte.
    found = re.match(rb"\x15\x04\x15([\x80-\xff]{0,4}[\0-\x7f])", source.read(8))
    return sum((byte & 127) << 7 * place for place, byte in enumerate(found[1])) // 2 if found else 0


def _reader(source: SeekableFile, footer: pq.FileMetaData, **options: Any) -> pq.ParquetFile:
    # Without pre_buffer no Arrow thread calls back into Python, which could hang at exit or after a fork.
    return pq.ParquetFile(source, metadata=footer, pre_buffer=False, page_checksum_verification=True, **options)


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


def _cached_footer(file: DataFile, guess: int) -> bytes:
    mine: Future[bytes] = Future()
    if (found := _footers.setdefault(file, mine)) is mine:
        try:
            mine.set_result(_fetch_footer(file, guess))
        except BaseException as error:
            mine.set_exception(error)
            _footers.pop(file, None)
        total = 0
        for older, footer in reversed(list(_footers.items())):
            total += len(footer.result()) + (32 << 10) if footer.done() and not footer.exception() else 0
            if total > _FOOTERS and older != file:
                _footers.pop(older, None)
    return found.result()


@lru_cache(maxsize=2)  # Parsed, a footer takes ten times the memory.
def _parse(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(footer))


@contextmanager
def _translated(file: DataFile) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())
        raise DataError(f"{file} cannot be read as Parquet ({reason}); replace it or leave it out") from None


def _too_large(file: DataFile, number: int, problem: str) -> DataError:
    return DataError(f"{file}, row group {number + 1} {problem}; write smaller row groups, or read fewer columns")


@dataclass
class _Span:
    """One large column, which is fetched a part at a time, or small ones side by side, which are fetched at once."""

    start: int
    stop: int
    request: int
    first: int = 0  # Where `data` begins in the file.
    data: memoryview = field(default_factory=lambda: memoryview(b""))


class _Columns(SeekableFile):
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
