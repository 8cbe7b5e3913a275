"""Text and JSON Lines files. They have no index, so building a dataset reads them once to make one."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
import xxhash

from elastic_fsdp.data.files.discover import JSON_LINES, TEXT, DataFile, Paths, describe, find_files
from elastic_fsdp.data.files.line_file import Line, coding_of, parse_line, place_of, read_lines, read_objects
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

MAX_COLUMNS = 10_000

# These shape the groups, and through them the samples and the shuffle of stored runs: they must not change.
_GROUPS_IN_MEMORY = 16
_LINE_OVERHEAD = 64

_CHUNK = 2 << 20  # Of weight, in one array.
_VOTERS = 1000  # Rows that are read on after a column has had two types, to see which is the odd one.
_NUMBERS = {bool, int, float}
_log = logging.getLogger("elastic_fsdp")


class _Block(NamedTuple):
    """Consecutive lines of one file, which are read together."""

    offset: int
    stop: int | None  # Where the next block begins.
    number: int  # Of the first line.
    hash: int


class _LineDataset(GroupedDataset):
    _digest: str

    def content_digest(self) -> str:
        return self._digest

    def origin(self, index: int) -> str:
        file, file_index, group, row = self._locate(index)
        return place_of(file, next(islice(self._lines(file, file_index.places[group]), row, None)))

    def _lines(self, file: DataFile, block: _Block) -> Iterator[Line]:
        return read_objects(file, block.offset, block.number, stop=block.stop)

    def _read(self, file: DataFile, index: FileIndex, group: int, rows: int) -> Iterator[pa.Array]:
        """Read a whole block, whose hash shows any change, even in a node's own copy."""
        block = index.places[group]
        digest = xxhash.xxh3_64()
        texts: list[bytes] = []
        weight = 0
        for line in self._lines(file, block):
            if weight >= _CHUNK:
                yield _array(texts)
                texts, weight = [], 0
            texts.append(line.text.encode())
            digest.update(texts[-1] + b"\n")
            weight += len(texts[-1]) + _LINE_OVERHEAD
        if digest.intdigest() != block.hash:
            raise file.changed()
        yield _array(texts)

    def _scan(
        self, files: Sequence[DataFile], memory: int, check: Callable[[DataFile, Line], str] | None
    ) -> tuple[list[FileIndex], str]:
        """Cut the files into blocks, and hash them. `check` gives a line in a form that hides its spelling."""
        digest = xxhash.xxh3_64()
        indexes = []
        for file in files:
            indexes.append(self._scan_file(file, memory // _GROUPS_IN_MEMORY, check, digest))
            if len(indexes[-1].rows) > 4 * _GROUPS_IN_MEMORY and coding_of(file).compression:
                _log.warning(
                    "%s is large and compressed, so each part is reached by unpacking all that comes before it; "
                    "split it into smaller files, unpack it, or use Parquet",
                    file,
                )
        return indexes, digest.hexdigest()

    def _scan_file(
        self, file: DataFile, max_weight: int, check: Callable[[DataFile, Line], str] | None, digest: Any
    ) -> FileIndex:
        firsts: list[tuple[int, int]] = []
        rows: list[int] = []
        weights: list[int] = []
        hashes: list[Any] = []
        version = xxhash.xxh3_64()
        nbytes = 0
        for line in self._lines(file, _Block(0, None, 1, 0)):
            if not weights or weights[-1] >= max_weight:
                firsts.append((line.offset, line.number))
                rows.append(0)
                weights.append(0)
                hashes.append(xxhash.xxh3_64())
            raw = line.text.encode() + b"\n"
            digest.update(check(file, line).encode() + b"\n" if check else raw)
            hashes[-1].update(raw)
            version.update(raw)
            rows[-1] += 1
            weights[-1] += len(line.text) + _LINE_OVERHEAD
            nbytes += len(raw) + 3  # An offset takes the place of the line's end.
        stops = [*(offset for offset, _ in firsts[1:]), None]
        blocks = [_Block(offset, stops[n], number, hashes[n].intdigest()) for n, (offset, number) in enumerate(firsts)]
        return FileIndex(rows, blocks, sum(weights), max(weights, default=0), nbytes, version.hexdigest()[:12])


class TextDataset(_LineDataset):
    """The lines of text files, each as `{"text": line}`.

    Lines of nothing but white space are left out, unless `keep_blank_lines` is set. The other arguments are those of
    `ParquetDataset`.
    """

    def __init__(
        self, path: Paths, *, transform: Transform | None = None, memory: int = MEMORY, keep_blank_lines: bool = False
    ) -> None:
        files = find_files(path, TEXT)
        self.columns = ["text"]
        self._keep_blank = keep_blank_lines
        how = (TEXT, memory, keep_blank_lines)
        indexes, self._digest = index_once(files, how, lambda: self._scan(files, memory, None))
        super().__init__(describe(path), files, indexes, memory, transform)

    def _lines(self, file: DataFile, block: _Block) -> Iterator[Line]:
        return read_lines(file, block.offset, block.number, keep_blank=self._keep_blank, stop=block.stop)

    def _row(self, chunk: pa.Array, row: int) -> dict[str, Any]:
        return {"text": chunk[row].as_py()}


class JsonLinesDataset(_LineDataset):
    """The objects of JSON Lines files or .json arrays, as dicts. Numbers and lists of numbers become tensors.

    The arguments are those of `ParquetDataset`. Without `columns`, a row has every key that any object has. What is
    missing or null is `None`.
    """

    def __init__(
        self,
        path: Paths,
        columns: str | Sequence[str] | None = None,
        *,
        transform: Transform | None = None,
        memory: int = MEMORY,
    ) -> None:
        files = find_files(path, JSON_LINES)
        named = column_list(columns)

        def scan() -> tuple[list[FileIndex], str, dict[str, torch.dtype | None], range]:
            survey = _Survey(named)
            return *self._scan(files, memory, survey.add), survey.dtypes(describe(path)), survey.first_null

        how = (JSON_LINES, memory, tuple(named or ()))
        indexes, self._digest, self._dtypes, self._first_null = index_once(files, how, scan)
        self.columns = list(self._dtypes)
        super().__init__(describe(path), files, indexes, memory, transform)

    def rows_with_null(self) -> range:
        return self._first_null

    def _row(self, chunk: pa.Array, row: int) -> dict[str, Any]:
        record = json.loads(chunk[row].as_py())
        return {column: _value(record.get(column), dtype) for column, dtype in self._dtypes.items()}


class JsonRecords(_LineDataset):
    """The same objects as JSON has them, with no tensors and no rule for their types.

    `check` sees each while the files are indexed, and returns the part that is data, or raises a `DataError`.
    """

    def __init__(self, files: Sequence[DataFile], check: Callable[[dict[str, Any]], Any], *, memory: int) -> None:
        def spelled(file: DataFile, line: Line) -> str:
            record = parse_line(file, line)
            try:
                return json.dumps(check(record))
            except DataError as error:
                raise DataError(f"{place_of(file, line)}: {error}") from None

        indexes, self._digest = self._scan(files, memory, spelled)
        super().__init__(describe(files), files, indexes, memory, None)

    def _row(self, chunk: pa.Array, row: int) -> dict[str, Any]:
        return json.loads(chunk[row].as_py())


class _Survey:
    """Finds the columns of JSON objects, and the type of each."""

    def __init__(self, named: list[str] | None) -> None:
        self._named = named
        self._hashed = sorted(named) if named else None
        self._keys: dict[str, None] = {}  # Of the first objects, for an error.
        self._types: dict[str, set[type]] = {}
        self._counts: Counter[tuple[str, str]] = Counter()  # Rows by column and by "text" or "numbers".
        self._firsts: dict[tuple[str, str], tuple[str, str]] = {}  # The place and the value of the first of those.
        self._mixed: str | None = None
        self._rows = self._rows_since_mixed = 0
        self.first_null = range(0)  # The first row in which the first named column is absent, or holds a null.

    def add(self, file: DataFile, line: Line) -> str:
        record = parse_line(file, line)
        self._rows += 1
        if self._named and self._rows <= _VOTERS and len(self._keys) < MAX_COLUMNS:
            self._keys |= dict.fromkeys(record)
        present = {column: record[column] for column in self._named if column in record} if self._named else record
        for column, value in present.items():
            types = _leaf_types(value)
            self._types.setdefault(column, set()).update(types)
            if str in types:
                self._count(column, "text", file, line, value)
            if int in types or float in types:
                self._count(column, "numbers", file, line, value)
        if self._named and not self.first_null:
            first = self._named[0]
            if first not in present or type(None) in self._types[first]:
                self.first_null = range(self._rows - 1, self._rows)
        if len(self._types) > MAX_COLUMNS and not self._named:
            raise DataError(
                f"{place_of(file, line)} brings the objects' keys past the limit of {MAX_COLUMNS:,}; name the "
                "columns to read"
            )
        if self._mixed is not None:
            self._rows_since_mixed += 1
            if self._rows_since_mixed > _VOTERS:
                raise self._mixed_types(self._mixed)
        values = {column: value for column, value in present.items() if value is not None}
        self._hashed = self._hashed or sorted(values)
        usual = len(values) == len(self._hashed) and all(column in values for column in self._hashed)
        return json.dumps([values[column] for column in self._hashed] if usual else values, sort_keys=True)

    def dtypes(self, name: str) -> dict[str, torch.dtype | None]:
        """The columns, each with the type of its tensors if it holds only numbers."""
        if self._mixed is not None:
            raise self._mixed_types(self._mixed)
        if not self._rows:
            raise DataError(f"{name} holds no rows")
        for column in self._named or ():
            if column not in self._types:
                raise missing_column(name, column, list(self._keys))
        if not self._types:
            raise DataError(f"{name} holds only objects with no columns")
        return {column: _dtype(self._types[column] - {type(None)}) for column in self._named or self._types}

    def _count(self, column: str, kind: str, file: DataFile, line: Line, value: Any) -> None:
        self._counts[column, kind] += 1
        if (column, kind) not in self._firsts:
            self._firsts[column, kind] = place_of(file, line), f"{value!r:.40}"
            if self._mixed is None and (column, "text") in self._firsts and (column, "numbers") in self._firsts:
                self._mixed = column

    def _mixed_types(self, column: str) -> DataError:
        seen = [kind for name, kind in self._firsts if name == column]
        usual, rare = sorted(seen, key=lambda kind: -self._counts[column, kind])
        (place, value), (other_place, other) = self._firsts[column, rare], self._firsts[column, usual]
        return DataError(
            f"{place}: column {column!r} holds {value}, and so has both text and numbers: {usual} in "
            f"{self._counts[column, usual]:,} of the first {self._rows:,} rows, such as {other} in {other_place}. "
            "Give it one type, or leave the column out"
        )


def _array(texts: list[bytes]) -> pa.Array:
    """Not `pa.array`, which grows its buffer by doubling."""
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(texts)))


def _leaf_types(value: Any) -> set[type]:
    if not isinstance(value, list):
        return {type(value)}
    types = set(map(type, value))
    return set().union(*map(_leaf_types, value)) if list in types else types


def _dtype(types: set[type]) -> torch.dtype | None:
    """JSON may spell 1.0 as 1, so the whole column decides the type."""
    if not types <= _NUMBERS:
        return None
    return torch.float32 if float in types else torch.bool if types == {bool} else torch.int64


def _value(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None or value is None:
        return value
    if isinstance(value, list) and None in value and list not in map(type, value):
        return value
    try:
        return torch.tensor(value, dtype=dtype)
    except (ValueError, TypeError, RuntimeError):  # lists of unequal lengths or with nulls, or beyond 64 bits
        return [_value(part, dtype) for part in value] if isinstance(value, list) else value
