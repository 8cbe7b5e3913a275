"""Text and JSON Lines files. They have no index, so building a dataset reads them once to make one."""

import io
import json
import logging
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import torch
import xxhash

from elastic_fsdp.data.files.discover import JSON_LINES, TEXT, DataFile, Paths, describe, find_files
from elastic_fsdp.data.files.row_groups import MEMORY, GroupedDataset, Transform, column_list
from elastic_fsdp.errors import DataError

# These shape the groups, and through them the samples and the shuffle of stored runs: they must not change.
_GROUPS_IN_MEMORY = 16
_LINE_OVERHEAD = 64

_CHUNK = 4 << 20  # Bytes in one request to the storage.
# By a file's first bytes, since a name such as part-00000 does not tell.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", **{b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}}
_log = logging.getLogger("elastic_fsdp")


class Line(NamedTuple):
    number: int
    offset: int  # In the file's content as uncompressed UTF-8.
    text: str


class _Block(NamedTuple):
    """Consecutive lines of one file, which are read together."""

    file: DataFile
    offset: int
    number: int  # Of the first line.
    rows: int
    nbytes: int


def read_lines(file: DataFile, offset: int = 0, number: int = 1, *, keep_blank: bool = False) -> Iterator[Line]:
    """Yield the lines without their ends, by default not the blank ones, from the one that has this offset and number."""
    try:
        # Bytes that are not UTF-8 become surrogates, which `encode` refuses, so the error can name their line.
        for line in io.TextIOWrapper(_open_at(file, offset), "utf-8", "surrogateescape", newline=""):
            # Not utf-8-sig: files that were joined with cat have byte-order marks in the middle too.
            # DOS ends a file with Ctrl-Z.
            text = line.lstrip("\ufeff").rstrip("\r\n\x1a")
            end = offset + len(line.encode())
            if 4 * text.count("\0") > len(text):  # NUL is valid UTF-8, but no text is full of it.
                raise _not_utf8(file, number)
            if text.strip() or (keep_blank and (text or line[-1] in "\r\n")):
                yield Line(number, offset, text)
            number += 1
            offset = end
    except UnicodeEncodeError:
        raise _not_utf8(file, number) from None
    except (OSError, pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise DataError(f"{file} is damaged or cut short ({error}); replace it or leave it out") from None


def _open_at(file: DataFile, offset: int) -> pa.NativeFile:
    """Open the content of `file`, as uncompressed UTF-8, at `offset`."""
    compression = _compression_of(file)
    encoding = json.detect_encoding(pa.input_stream(file.open(), compression=compression).read(4))
    wide = encoding in ("utf-16", "utf-32")  # These two names stand for a byte-order mark. The others are guesses.
    reader = file.open()
    position = reader.seek(0 if compression or wide else offset)
    stream = pa.input_stream(reader, compression=compression, buffer_size=min(_CHUNK, file.size))
    if wide:
        stream = pa.transcoding_input_stream(stream, encoding, "utf-8")
    for start in range(position, offset, _CHUNK):
        stream.read(min(_CHUNK, offset - start))
    return stream


def _compression_of(file: DataFile) -> str | None:
    head = file.open().read(8) or b""
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


def _not_utf8(file: DataFile, number: int) -> DataError:
    return DataError(f"{file}, line {number} is not UTF-8 text; save the file as UTF-8, or convert it with iconv")


class _LineDataset(GroupedDataset):
    _keep_blank = False

    def __init__(self, name: str, files: list[DataFile], transform: Transform | None, memory: int) -> None:
        digest = xxhash.xxh3_64()
        self._blocks: list[_Block] = []
        for file in files:
            blocks = list(self._scan(file, digest, memory // _GROUPS_IN_MEMORY))
            if len(blocks) > 4 * _GROUPS_IN_MEMORY and _compression_of(file):
                _log.warning(
                    "%s is large and compressed, so each part is reached by unpacking all that comes before it; "
                    "split it into smaller files, unpack it, or use Parquet",
                    file,
                )
            self._blocks += blocks
        self._digest = digest.hexdigest()
        super().__init__(name, self._blocks, memory, transform)

    def content_digest(self) -> str:
        return self._digest

    def origin(self, index: int) -> str:
        group, row = self._locate(index)
        block = self._blocks[group]
        line = next(islice(read_lines(block.file, block.offset, block.number, keep_blank=self._keep_blank), row, None))
        return f"{block.file}, line {line.number}"

    @abstractmethod
    def _check(self, file: DataFile, line: Line) -> str:
        """Refuse a malformed line, and give the content of a good one in a form that hides its spelling."""

    def _scan(self, file: DataFile, digest: Any, max_bytes: int) -> Iterator[_Block]:
        """Check and hash every line of `file`, and cut it into blocks."""
        offset = number = rows = nbytes = 0
        for line in read_lines(file, keep_blank=self._keep_blank):
            if not rows:
                offset, number = line.offset, line.number
            digest.update(self._check(file, line).encode() + b"\n")
            rows += 1
            nbytes += len(line.text) + _LINE_OVERHEAD
            if nbytes >= max_bytes:
                yield _Block(file, offset, number, rows, nbytes)
                rows = nbytes = 0
        if rows:
            yield _Block(file, offset, number, rows, nbytes)

    def _read(self, group: int) -> Iterator[pa.Array]:
        file, offset, number, rows, nbytes = self._blocks[group]
        texts = [line.text for line in islice(read_lines(file, offset, number, keep_blank=self._keep_blank), rows)]
        if sum(map(len, texts)) + _LINE_OVERHEAD * len(texts) != nbytes:
            raise DataError(f"{file} has changed since the run started; keep the data as it is")
        yield pa.array(texts, pa.large_string())


class TextDataset(_LineDataset):
    """The lines of text files, each as `{"text": line}`.

    Lines of nothing but white space are left out, unless `keep_blank_lines` is set. The other arguments are those of
    `ParquetDataset`.
    """

    def __init__(
        self, path: Paths, *, transform: Transform | None = None, memory: int = MEMORY, keep_blank_lines: bool = False
    ) -> None:
        self.columns = ["text"]
        self._keep_blank = keep_blank_lines
        super().__init__(describe(path), find_files(path, TEXT), transform, memory)

    def _check(self, file: DataFile, line: Line) -> str:
        return line.text

    def _row(self, rows: pa.Array, row: int) -> dict[str, Any]:
        return {"text": rows[row].as_py()}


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
                raise self._missing_column(f"{file}, line {line.number}", column, list(record))
            types = self._types[column]
            types |= _leaf_types(record[column])
            if type(None) in types:
                raise self._null_value(f"{file}, line {line.number}", column)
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

    def _row(self, rows: pa.Array, row: int) -> dict[str, Any]:
        record = json.loads(rows[row].as_py())
        return {column: _value(record[column], self._types[column]) for column in self.columns}


def json_columns(files: Sequence[DataFile]) -> list[str]:
    """Return the keys of the first object."""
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
    dtype = torch.bool if types == {bool} else torch.int64
    if float in types:
        dtype = torch.float32
    try:
        return torch.tensor(value, dtype=dtype)
    except (ValueError, TypeError, RuntimeError):  # lists of unequal lengths, or an integer beyond 64 bits
        return [_value(part, types) for part in value] if isinstance(value, list) else value
