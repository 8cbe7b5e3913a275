"""Parquet files, read by row group."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import xxhash

from elastic_fsdp.data.files.discover import PARQUET, DataFile, Paths, describe, find_files
from elastic_fsdp.data.files.row_groups import MEMORY, GroupedDataset, Transform, column_list
from elastic_fsdp.errors import DataError

_MAX_FOOTERS = 32  # Parsed footers that a process keeps.


class _RowGroup(NamedTuple):
    file: DataFile
    number: int
    first_row: int
    rows: int
    nbytes: int


class ParquetDataset(GroupedDataset):
    """The rows of Parquet files, as dicts. Numbers and lists of numbers become tensors.

    Args:
        path: A file, a folder or a glob, local or a URL such as s3://bucket/train; or a list of those.
        columns: The columns to read. By default all of the first file's.
        transform: Turns a row into a sample. It may draw random numbers.
        memory: Bytes of row groups to keep in each process. Larger data is shuffled in windows of this size.
    """

    def __init__(
        self,
        path: Paths,
        columns: str | Sequence[str] | None = None,
        *,
        transform: Transform | None = None,
        memory: int = MEMORY,
    ) -> None:
        files = find_files(path, PARQUET)
        self.columns = column_list(columns) or parquet_columns(files)
        with ThreadPoolExecutor(16) as pool:
            indexed = [(kinds, groups) for kinds, groups in pool.map(self._index_file, files) if groups]
        self._groups = [group for _, groups in indexed for group in groups]
        for (expected_kinds, _), (kinds, groups) in pairwise(indexed):
            for column, expected, kind in zip(self.columns, expected_kinds, kinds, strict=True):
                if kind != expected:
                    raise DataError(
                        f"column {column!r} holds {expected} in {self._groups[0].file}, but {kind} in "
                        f"{groups[0].file}; write all files with one schema"
                    )
        self._footers: dict[DataFile, pq.FileMetaData] = {}
        super().__init__(describe(path), self._groups, memory, transform)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_footers": {}}

    def origin(self, index: int) -> str:
        group, row = self._locate(index)
        return f"{self._groups[group].file}, row {self._groups[group].first_row + row + 1}"

    def content_digest(self) -> str:
        """Return a hash of every row where they fit in memory, else of the first, the middle and the last row group."""
        count = len(self._groups)
        numbers = range(count) if count <= self._window else sorted({0, count // 2, count - 1})
        hashes: dict[str, Any] = defaultdict(xxhash.xxh3_64)
        for number in numbers:
            for batch in self._read(number):
                for name in self.columns:
                    _hash(batch[name], name, hashes)
        return xxhash.xxh3_64_hexdigest(b"".join(hashes[name].digest() for name in sorted(hashes)))

    def _index_file(self, file: DataFile) -> tuple[list[str], list[_RowGroup]]:
        """Return the kinds of a file's columns and its row groups, from the footer alone."""
        with _opened(file) as reader:
            schema, footer = reader.schema_arrow, reader.metadata
            if not footer.num_rows:
                return [], []
            for column in self.columns:
                if column not in schema.names:
                    raise self._missing_column(str(file), column, schema.names)
                if schema.names.count(column) > 1:
                    raise DataError(f"{file} has several columns named {column!r}; rename all but one")
            prefixes = tuple(f"{column}." for column in self.columns)  # A nested column has several leaves.
            leaves = [n for n in range(footer.num_columns) if f"{footer.schema.column(n).path}.".startswith(prefixes)]
            groups = []
            first_row = 0
            for number in range(footer.num_row_groups):
                metadata = footer.row_group(number)
                chunks = [metadata.column(leaf) for leaf in leaves]
                # Dictionary and run-length encodings can be far smaller than the values in memory.
                nbytes = sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)
                if metadata.num_rows:
                    groups.append(_RowGroup(file, number, first_row, metadata.num_rows, nbytes))
                    # The statistics of a list count empty ones as nulls, so those wait until they are read.
                    flat = [chunk.statistics for chunk in chunks if chunk.path_in_schema in self.columns]
                    if any(statistics and statistics.null_count for statistics in flat):
                        self._read_columns(reader, groups[-1])
                first_row += metadata.num_rows
            return [_kind(schema.field(column).type) for column in self.columns], groups

    def _read(self, group: int) -> list[pa.RecordBatch]:
        file = self._groups[group].file
        with _opened(file, self._footers.get(file)) as reader:
            if len(self._footers) > _MAX_FOOTERS:
                self._footers.clear()
            self._footers[file] = reader.metadata
            return pa.table(self._read_columns(reader, self._groups[group])).to_batches()

    def _read_columns(self, reader: pq.ParquetFile, group: _RowGroup) -> dict[str, pa.ChunkedArray]:
        table = reader.read_row_group(group.number, self.columns, use_threads=False)
        if table.num_rows != group.rows:
            raise DataError(f"{group.file} has changed since the run started; keep the data as it is")
        columns = {}
        for name in self.columns:
            column = table[name]
            columns[name] = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
            if (row := _first_null(columns[name])) is not None:
                raise self._null_value(f"{group.file}, row {group.first_row + row + 1}", name)
        return columns

    def _row(self, rows: pa.RecordBatch, row: int) -> dict[str, Any]:
        return {name: _value(rows[name][row]) for name in self.columns}


def parquet_columns(files: Sequence[DataFile]) -> list[str]:
    """Return the columns of the first file that has rows, without the index that pandas adds."""
    for file in files:
        with _opened(file) as reader:
            if reader.metadata.num_rows:
                return [name for name in reader.schema_arrow.names if not re.fullmatch(r"__index_level_\d+__", name)]
    raise DataError(f"{describe(files)} holds no rows")


@contextmanager
def _opened(file: DataFile, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    try:
        # Without pre_buffer no Arrow thread calls back into Python, which could hang at exit or after a fork.
        yield pq.ParquetFile(file.open(), metadata=footer, pre_buffer=False, page_checksum_verification=True)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        reason = " ".join(str(error).split())
        raise DataError(f"{file} cannot be read as Parquet ({reason}); replace it or leave it out") from None


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _dtype(kind: pa.DataType) -> type | None:
    """Return the type that models and losses take for numbers of this kind, or None if it is no number."""
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return np.float32
    if pa.types.is_integer(kind):
        return np.uint8 if pa.types.is_uint8(kind) else np.int64
    return np.bool_ if pa.types.is_boolean(kind) else None


def _kind(kind: pa.DataType) -> str:
    """Name a type, with one name for all types that give the same samples."""
    if _is_list(kind):
        return f"lists of {_kind(kind.value_type)}"
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if _dtype(kind):
        return "floats" if _dtype(kind) is np.float32 else "integers"
    return "structs" if pa.types.is_struct(kind) else re.sub("large_|_view", "", str(kind))


def _first_null(values: pa.ChunkedArray) -> int | None:
    if values.null_count:
        return int(np.argmax(values.is_null().to_numpy()))
    if _is_list(values.type) and (item := _first_null(pc.list_flatten(values))) is not None:
        return int(np.searchsorted(pc.list_value_length(values).to_numpy().cumsum(), item, side="right"))
    return None


def _value(scalar: pa.Scalar) -> Any:
    if isinstance(scalar, pa.ExtensionScalar):
        return _value(scalar.value)
    if dtype := _dtype(scalar.type):
        return torch.from_numpy(np.array(scalar.as_py(), dtype))
    if not _is_list(scalar.type):
        return scalar.as_py()
    if dtype := _dtype(scalar.type.value_type):
        # astype copies, so a transform that works in place cannot change the rows that are kept.
        return torch.from_numpy(scalar.values.to_numpy(zero_copy_only=False).astype(dtype))
    parts = [_value(part) for part in scalar.values]
    regular = parts and all(isinstance(part, torch.Tensor) and part.shape == parts[0].shape for part in parts)
    return torch.stack(parts) if regular else parts


def _hash(values: pa.Array, name: str, hashes: dict[str, Any]) -> None:
    """Feed one hash for each level of nesting, so that the result does not depend on the row groups."""
    if _is_list(values.type):
        _hash(pc.list_value_length(values), f"{name}/lengths", hashes)
        _hash(values.flatten(), f"{name}/items", hashes)
    elif dtype := _dtype(values.type):
        hashes[name].update(values.to_numpy(zero_copy_only=False).astype(dtype))
    elif _kind(values.type) in ("string", "binary"):
        wide = values.cast(pa.large_binary())
        _, offsets, data = wide.buffers()
        edges = np.frombuffer(offsets, np.int64, len(wide) + 1, 8 * wide.offset)
        hashes[f"{name}/lengths"].update(np.diff(edges))
        hashes[name].update(memoryview(data or b"")[edges[0] : edges[-1]])
    elif pa.types.is_struct(values.type):
        for field, part in zip(values.type, values.flatten(), strict=True):
            _hash(part.drop_null(), f"{name}/{field.name}", hashes)
