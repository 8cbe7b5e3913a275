"""Reads one row group of a Parquet file in small batches, with few requests, and within stated limits."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from elastic_fsdp.data.files.arrays import compact, decoded_bytes, has_extension
from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.files.discover import describe
from elastic_fsdp.data.files.parquet_fetch import TAIL, Columns, cached_footer, read_footer
from elastic_fsdp.errors import DataError
from elastic_fsdp.storage.seekable import SeekableFile
from elastic_fsdp.text import size

MAX_GROUP = 8 << 30  # Bytes of the chosen columns of a row group, with every value written out.
# A row group is refused once it takes more memory than this, and than so many times what its footer tells.
MAX_EXPANDED = 1 << 30
MAX_EXPANSION = 64

_BATCH = 2 << 20
_WORST_BATCH = 256 << 20  # If every row held the largest value that it could.
_PAGE_HEADERS = 256 << 10
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}  # The others' are 8.


@contextmanager
def opened(file: DataFile) -> Iterator[pq.ParquetFile]:
    """Open a file for its `metadata` and `schema_arrow`. Within the block, Arrow's errors become `DataError`s.

    Only the footer is fetched. `read_batches` is the way to read rows in bounded memory.
    """
    with _translated(file):
        yield _reader(file.open(), read_footer(file))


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
    file: DataFile, number: int, columns: Sequence[str], footer_size: int = TAIL
) -> Iterator[pa.RecordBatch]:
    """Yield the rows of one row group, in batches of a few MiB. Several threads may do so at once.

    No byte is fetched twice. A column that the file lacks is all nulls, and text that repeats may come as a
    dictionary. A damaged or changed file, and one past a limit, raise `DataError`.
    """
    with _translated(file):
        footer = cached_footer(file, footer_size)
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
    source = Columns(file, [(_start(chunk), chunk.total_compressed_size) for chunk in chunks.values()])
    schema = _reader(source, footer).schema_arrow
    names = set(schema.names)
    present = [column for column in columns if column in names]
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
            only_indices = chunk.total_uncompressed_size - nbytes <= 4 * chunk.num_values + _PAGE_HEADERS
            plain = leaves[leaf] in names and not has_extension(schema.field(leaves[leaf]).type)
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
    names = set(batches[0].schema.names)

    def joined(column: str) -> pa.Array:
        if column not in names:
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


def _dictionary_bytes(source: Columns, chunk: pq.ColumnChunkMetaData) -> int:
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
