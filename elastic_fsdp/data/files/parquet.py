"""Parquet files, read by row group."""

import logging
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from elastic_fsdp.data.files import arrays
from elastic_fsdp.data.files.discover import PARQUET, DataFile, Paths, describe, find_files
from elastic_fsdp.data.files.many import map_files
from elastic_fsdp.data.files.parquet_file import (
    data_columns,
    group_bytes,
    leaves_of,
    opened,
    parquet_columns,
    read_batches,
    shares_prefixes,
)
from elastic_fsdp.data.files.row_groups import (
    MEMORY,
    FileIndex,
    GroupedDataset,
    Transform,
    column_list,
    index_once,
    missing_column,
)
from elastic_fsdp.errors import DataError
from elastic_fsdp.text import listing

_PROBES = 8  # Files of which some rows are decoded, where footers do not tell their size.
_log = logging.getLogger("elastic_fsdp")


class _Places(NamedTuple):
    footer_size: int
    numbers: Sequence[int]  # Of the row groups that have rows.
    first_null: int | None  # The first of those whose statistics count a null in the first column, or that lacks it.


class _Footer(NamedTuple):
    """What one tells."""

    contents: FileIndex
    kinds: dict[str, str]  # Of all the file's columns, if it has rows.
    opaque: bool  # Its rows may be far larger than it says.


class ParquetDataset(GroupedDataset):
    """The rows of Parquet files, as dicts. Numbers and lists of numbers become tensors, and nulls `None`.

    Args:
        path: A file, a folder or a glob, local or a URL such as s3://bucket/train; or a list of those.
        columns: The columns to read. By default all of the first file's. In a file that lacks one, it is `None`.
        transform: Turns a row into a sample. It may draw random numbers.
        memory: The most bytes of rows that each process holds.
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
        named = column_list(columns)
        how = (PARQUET, tuple(named or ()))
        self.columns, indexes = index_once(files, how, lambda: _index(describe(path), files, named))
        super().__init__(describe(path), files, indexes, memory, transform)

    def origin(self, index: int) -> str:
        file, file_index, group, row = self._locate(index)
        return f"{file}, row {sum(file_index.rows[:group]) + row + 1}"

    def rows_with_null(self) -> range:
        for first, (_, index) in zip(self._first_groups, self._files, strict=False):
            if index.places.first_null is not None:
                return self.group_of(self._starts[first + index.places.first_null])
        return range(0)

    def content_digest(self) -> str:
        """Return a hash of every row where they fit in memory, else of the first, the middle and the last row group."""
        count = len(self._starts) - 1
        numbers = range(count) if count <= self._window else sorted({0, count // 2, count - 1})

        def digest() -> str:
            hashed = arrays.ValueHash()
            for number in numbers:
                for rows in self.read_group(self.group_of(self._starts[number])):
                    for name, values in zip(self.columns, rows.columns, strict=True):  # type: ignore[attr-defined]
                        hashed.update(name, values)
            return hashed.hexdigest()

        return index_once([file for file, _ in self._files], ("digest", tuple(self.columns), len(numbers)), digest)

    def _read(self, file: DataFile, index: FileIndex, group: int, rows: int) -> Iterator["_Rows"]:
        for batch in read_batches(file, index.places.numbers[group], self.columns, index.places.footer_size):
            yield _Rows(batch.columns)
            if (rows := rows - len(batch)) <= 0:
                return

    def _row(self, chunk: "_Rows", row: int) -> dict[str, Any]:
        return dict(zip(self.columns, chunk.row(row), strict=True))


class ParquetRecords(ParquetDataset):
    """The same rows as JSON would give them, with no tensors."""

    def _row(self, chunk: "_Rows", row: int) -> dict[str, Any]:
        return {name: arrays.plain(values[row]) for name, values in zip(self.columns, chunk.columns, strict=True)}


def first_records(files: Sequence[DataFile], columns: Sequence[str], count: int) -> list[dict[str, Any]]:
    """At most `count` of the first rows that `ParquetRecords` would give, for which only one batch is read."""
    columns = list(dict.fromkeys(columns))
    for file in files:
        places = _read_footer(file, columns).contents.places
        for number in places.numbers[:1]:
            batch = next(read_batches(file, number, columns, places.footer_size))
            return [{name: arrays.plain(batch[name][row]) for name in columns} for row in range(min(count, len(batch)))]
    return []


class _Rows:
    """A chunk for the cache. A record batch would not do: what is taken from one keeps its whole dictionaries."""

    def __init__(self, columns: list[pa.Array]) -> None:
        self.columns = columns
        self.nbytes = sum(values.get_total_buffer_size() for values in columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def take(self, rows: np.ndarray) -> "_Rows":
        return _Rows([arrays.take(values, rows) for values in self.columns])

    def row(self, number: int) -> list[Any]:
        return [convert(values[number]) for convert, values in zip(self._converters, self.columns, strict=True)]

    @cached_property
    def _converters(self) -> list[Callable[[pa.Scalar], Any]]:
        return [_converter(values.type) for values in self.columns]


def _index(name: str, files: Sequence[DataFile], named: list[str] | None) -> tuple[list[str], list[FileIndex]]:
    columns = named or parquet_columns(files)
    if not columns:
        raise DataError(f"{name} has no columns")
    footers = dict(zip(files, map_files(lambda file: _read_footer(file, columns), files, 16), strict=True))
    present = dict.fromkeys(column for footer in footers.values() for column in footer.kinds)
    for column in columns if present else ():
        if column not in present:
            raise missing_column(name, column, list(present))
        _check_kinds(column, {file: footer.kinds[column] for file, footer in footers.items() if column in footer.kinds})
    if not named and (others := [repr(column) for column in present if column not in columns]):
        _log.warning("%s: left out %s, which the first file lacks; name the columns to read", name, listing(others, 3))
    if opaque := [file for file, footer in footers.items() if footer.opaque]:
        probed = opaque[:: -(-len(opaque) // _PROBES)]
        row_bytes = sum(_row_bytes(file, footers[file].contents, columns) for file in probed) / len(probed)
        for file in opaque:
            index = footers[file].contents
            index = index._replace(nbytes=max(index.nbytes, int(row_bytes * sum(index.rows))))
            footers[file] = footers[file]._replace(contents=index)
    return columns, [footers[file].contents for file in files]


def _read_footer(file: DataFile, columns: list[str]) -> _Footer:
    with opened(file) as reader:
        schema, footer = reader.schema_arrow, reader.metadata
        leaves = leaves_of(footer, columns)
        numbers, rows, weights = array("q"), array("q"), []
        nbytes, opaque, first_null = 0, False, None
        for number in range(footer.num_row_groups if footer.num_rows else 0):
            group = footer.row_group(number)
            if group.num_rows > 0:
                chunks = {leaf: group.column(leaf) for leaf in leaves}
                nbytes += group_bytes(file, footer, number, chunks)
                opaque = opaque or any(map(shares_prefixes, chunks.values()))
                if first_null is None and _has_null([c for leaf, c in chunks.items() if leaves[leaf] == columns[0]]):
                    first_null = len(numbers)
                numbers.append(number)
                rows.append(group.num_rows)
                weights.append(sum(max(c.total_uncompressed_size, 4 * c.num_values) for c in chunks.values()))
        wanted = set(columns)
        names = [*data_columns(schema), *(name for name in schema.names if name in wanted)] if rows else []
    for column in columns if rows else ():
        if len(schema.get_all_field_indices(column)) > 1:
            raise DataError(f"{file} has several columns named {column!r}; rename all but one")
    kinds = {name: arrays.kind_of(schema.field(name).type) if name in wanted else "" for name in names}
    places = _Places(footer.serialized_size, numbers, first_null)
    return _Footer(FileIndex(rows, places, sum(weights), max(weights, default=0), nbytes, file.version), kinds, opaque)


def _has_null(chunks: list[Any]) -> bool:
    """By the footer, which may have no statistics, and which counts empty lists too."""
    return not chunks or any(chunk.statistics and chunk.statistics.null_count for chunk in chunks)


def _check_kinds(column: str, kinds: dict[DataFile, str]) -> None:
    """Refuse a column whose type differs between files, and name first a file of the rarer type."""
    files: dict[str, list[DataFile]] = {}
    for file, kind in kinds.items():
        files.setdefault(kind, []).append(file)
    # A writer that saw only nulls, or only empty lists, could not know the type.
    known = [
        kind
        for kind in files
        if not (kind.endswith("null") and any(other != kind and other.startswith(kind[:-4]) for other in files))
    ]
    if len(known) > 1:
        usual, *_, rare = sorted(known, key=lambda kind: -len(files[kind]))
        raise DataError(
            f"column {column!r} holds {rare} in {files[rare][0]}, but {usual} in {files[usual][0]}; write all files "
            "with one schema"
        )


def _row_bytes(file: DataFile, index: FileIndex, columns: list[str]) -> float:
    batches = list(islice(read_batches(file, index.places.numbers[0], columns, index.places.footer_size), 2))
    return sum(batch.nbytes for batch in batches) / sum(map(len, batches))


def _converter(kind: pa.DataType) -> Callable[[pa.Scalar], Any]:
    """Return what turns a value of this type into its part of a sample."""
    convert: Callable[[pa.Scalar], Any]
    if isinstance(kind, pa.BaseExtensionType):
        inner = _converter(kind.storage_type)

        def convert(scalar: pa.Scalar) -> Any:
            return inner(scalar.value)

    elif dtype := arrays.number_type(kind):

        def convert(scalar: pa.Scalar) -> Any:
            return torch.from_numpy(np.array(scalar.as_py(), dtype))

    elif not arrays.is_list(kind):
        return lambda scalar: scalar.as_py()
    elif dtype := arrays.number_type(kind.value_type):

        def convert(scalar: pa.Scalar) -> Any:
            if (values := scalar.values).null_count:
                return values.to_pylist()
            # astype copies, so a transform that works in place cannot change the rows that are kept.
            return torch.from_numpy(values.to_numpy(zero_copy_only=False).astype(dtype))

    else:
        inner = _converter(kind.value_type)

        def convert(scalar: pa.Scalar) -> Any:
            parts = list(map(inner, scalar.values))
            regular = parts and all(isinstance(part, torch.Tensor) and part.shape == parts[0].shape for part in parts)
            return torch.stack(parts) if regular else parts

    return lambda scalar: convert(scalar) if scalar.is_valid else None
