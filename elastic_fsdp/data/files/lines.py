"""Text and JSON Lines files. They have no index, so building a dataset reads them once to make one."""

import json
import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
import xxhash

from elastic_fsdp.data.files.decoding import Line, compression_of, read_lines
from elastic_fsdp.data.files.discover import JSON_LINES, TEXT, DataFile, Paths, describe, find_files
from elastic_fsdp.data.files.row_groups import (
    MEMORY,
    GroupedDataset,
    Transform,
    column_list,
    missing_column,
    null_value,
)
from elastic_fsdp.errors import DataError

# These shape the groups, and through them the samples and the shuffle of stored runs: they must not change.
_GROUPS_IN_MEMORY = 16
_LINE_OVERHEAD = 64
_log = logging.getLogger("elastic_fsdp")


class _Block(NamedTuple):
    file: DataFile
    offset: int
    number: int
    rows: int
    nbytes: int


class _LineDataset(GroupedDataset):
    def __init__(self, name: str, files: list[DataFile], transform: Transform | None, memory: int) -> None:
        digest = xxhash.xxh3_64()
        self._blocks: list[_Block] = []
        for file in files:
            blocks = list(self._scan(file, digest, memory // _GROUPS_IN_MEMORY))
            if len(blocks) > 4 * _GROUPS_IN_MEMORY and compression_of(file):
                _log.warning(
                    "%s is large and compressed, so each part is reached by unpacking all that comes before it; "
                    "split it into smaller files, unpack it, or use Parquet",
                    file,
                )
            self._blocks += blocks
        self._digest = digest.hexdigest()
        sizes, nbytes = [block.rows for block in self._blocks], [block.nbytes for block in self._blocks]
        super().__init__(name, sizes, nbytes, memory, transform)

    def content_digest(self) -> str:
        return self._digest

    def origin(self, index: int) -> str:
        group, row = self._locate(index)
        file, offset, number, *_ = self._blocks[group]
        return f"{file}, line {next(islice(read_lines(file, offset, number), row, None)).number}"

    @abstractmethod
    def _check(self, file: DataFile, line: Line) -> str:
        """Refuse a malformed line, and give the content of a good one in a form that hides its spelling."""

    def _scan(self, file: DataFile, digest: Any, most: int) -> Iterator[_Block]:
        offset = number = rows = nbytes = 0
        for line in read_lines(file):
            if not rows:
                offset, number = line.offset, line.number
            digest.update(self._check(file, line).encode() + b"\n")
            rows, nbytes = rows + 1, nbytes + len(line.text) + _LINE_OVERHEAD
            if nbytes >= most:
                yield _Block(file, offset, number, rows, nbytes)
                rows = nbytes = 0
        if rows:
            yield _Block(file, offset, number, rows, nbytes)

    def _read(self, group: int) -> list[str]:
        file, offset, number, rows, nbytes = self._blocks[group]
        texts = [line.text for line in islice(read_lines(file, offset, number), rows)]
        if sum(map(len, texts)) + _LINE_OVERHEAD * len(texts) != nbytes:
            raise DataError(f"{file} has changed since the run started; keep the data as it is")
        return texts


class TextDataset(_LineDataset):
    """The lines of text files that are not blank, each as `{"text": line}`.

    The arguments are those of `ParquetDataset`.
    """

    def __init__(self, path: Paths, *, transform: Transform | None = None, memory: int = MEMORY) -> None:
        self.columns = ["text"]
        super().__init__(describe(path), find_files(path, TEXT), transform, memory)

    def _check(self, file: DataFile, line: Line) -> str:
        return line.text

    def _row(self, rows: list[str], row: int) -> dict[str, Any]:
        return {"text": rows[row]}


class JsonLinesDataset(_LineDataset):
    """The objects of JSON Lines files, as dicts. Numbers and lists of numbers become tensors.

    The arguments are those of `ParquetDataset`. Without `columns`, all objects must have the same keys.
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
        self.columns = column_list(columns) or json_columns(files)
        self._all_columns = columns is None
        self._types: dict[str, set[type]] = defaultdict(set)
        super().__init__(describe(path), files, transform, memory)

    def _check(self, file: DataFile, line: Line) -> str:
        record = _parse(file, line)
        for column in self.columns:
            if column not in record:
                raise missing_column(f"{file}, line {line.number}", column, list(record))
            types = self._types[column]
            types |= _leaf_types(record[column])
            if type(None) in types:
                raise null_value(f"{file}, line {line.number}", column)
            if str in types and (int in types or float in types):
                raise DataError(
                    f"{file}, line {line.number}: column {column!r} holds {record[column]!r:.40}, and so has "
                    "both text and numbers; give it one type, or leave the column out"
                )
        if self._all_columns and (extra := sorted(record.keys() - self.columns)):
            raise DataError(
                f"{file}, line {line.number} has the column {extra[0]!r}, which the first row lacks; "
                "add it there, or name the columns to read"
            )
        return json.dumps([record[column] for column in sorted(self.columns)], sort_keys=True)

    def _row(self, rows: list[str], row: int) -> dict[str, Any]:
        record = json.loads(rows[row])
        return {column: _value(record[column], self._types[column]) for column in self.columns}


def json_columns(files: Sequence[DataFile]) -> list[str]:
    """The keys of the first object."""
    for file in files:
        for line in read_lines(file):
            if columns := list(_parse(file, line)):
                return columns
            raise DataError(f"{file}, line {line.number} is an object with no columns; remove it")
    raise DataError(f"{describe(files)} holds no rows")


def _parse(file: DataFile, line: Line) -> dict[str, Any]:
    try:
        record = json.loads(line.text)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except (RecursionError, ValueError):
        problem = "is nested too deeply, or has too long a number"
    else:
        if isinstance(record, dict):
            return record
        problem = f"holds {line.text.strip()!r:.40}, which is not an object"
    whole = "; jq -c '.[]' converts a JSON array" if line.text.lstrip().startswith("[") else ""
    raise DataError(f"{file}, line {line.number} {problem}. JSON Lines has one whole object on each line{whole}")


def _leaf_types(value: Any) -> set[type]:
    if not isinstance(value, list):
        return {type(value)}
    types = set(map(type, value))
    return set().union(*map(_leaf_types, value)) if list in types else types


def _value(value: Any, types: set[type]) -> Any:
    if not types <= {bool, int, float}:
        return value
    # JSON may spell 1.0 as 1, so the whole column decides the type.
    dtype = torch.float32 if float in types else torch.bool if types == {bool} else torch.int64
    try:
        return torch.tensor(value, dtype=dtype)
    except (ValueError, TypeError, RuntimeError):  # lists of unequal lengths, or an integer beyond 64 bits
        return [_value(part, types) for part in value] if isinstance(value, list) else value
