"""Reads the lines of one text or JSON file, however it is encoded and compressed, within stated limits."""

import codecs
import io
import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from elastic_fsdp.data.files.data_file import JSON_LINES, PARQUET, TEXT, DataFile
from elastic_fsdp.data.files.discover import describe
from elastic_fsdp.data.files.json_array import split_array
from elastic_fsdp.errors import DataError
from elastic_fsdp.text import size

MAX_LINE = 256 << 20  # Bytes.
MAX_NESTING = 200
# A file is refused where it has unpacked to more than both of these. Text packs to between a third and a tenth.
MAX_UNPACKED = 1 << 30
MAX_RATIO = 250

_REQUEST = 4 << 20  # Bytes in one request to the storage.
_PIECE = 256 << 10  # Bytes that are split into lines at once.
_FEED = 4 << 10  # Bytes that a decompressor gets at once, so that it is known how many it has used.
_SURVEY = 100  # Objects whose keys stand for a file's.
# By a file's first bytes, since a name such as part-00000 does not tell.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", **{b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}}


class Line(NamedTuple):
    number: int
    offset: int  # In the file's content as uncompressed UTF-8.
    text: str


class Coding(NamedTuple):
    compression: str | None
    wide: str | None  # UTF-16 or UTF-32.


def read_lines(
    file: DataFile, offset: int = 0, number: int = 1, *, keep_blank: bool = False, stop: int | None = None
) -> Iterator[Line]:
    """Yield lines without their ends, from the one that has this offset and number, up to the one at offset `stop`.

    It holds a few MiB and one line. Of plain UTF-8 it fetches only that range, and of any other file all that precedes
    it too. A damaged or changed file, and one past a limit, raise `DataError`.
    """
    try:
        for raw in chain.from_iterable(_split(_content(file, offset, stop))):
            if len(raw) > MAX_LINE:
                raise DataError(
                    f"{file}, line {number} is longer than the limit of {size(MAX_LINE)}; split it, and give JSON "
                    "Lines one object on each line"
                )
            try:
                # Not utf-8-sig: files that were joined with cat have byte-order marks in the middle too.
                # DOS ends a file with Ctrl-Z.
                text = raw.decode().lstrip("\ufeff").rstrip("\r\n\x1a")
            except UnicodeDecodeError:
                raise _not_utf8(file, number) from None
            if "\0" in text and 4 * text.count("\0") > len(text):  # NUL is valid UTF-8, but no text is full of it.
                raise _not_utf8(file, number)
            if (text and not text.isspace()) or (keep_blank and (text or raw[-1] in b"\r\n")):
                yield Line(number, offset, text)
            number += 1
            offset += len(raw)
    except (OSError, pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise _damaged(file, error) from None


def read_objects(file: DataFile, offset: int = 0, number: int = 1, *, stop: int | None = None) -> Iterator[Line]:
    """Like `read_lines`, for a JSON file. Each object of an array counts as a line, numbered by where it begins."""
    if not is_array(file):
        yield from read_lines(file, offset, number, stop=stop)
        return
    try:
        pieces = _content(file, offset, stop)
        for begins, start, raw in split_array(str(file), pieces, offset, number, to_end=stop is None, limit=MAX_LINE):
            try:
                text = raw.decode()
            except UnicodeDecodeError as error:
                raise _not_utf8(file, begins + raw.count(b"\n", 0, error.start)) from None
            yield Line(begins, start, text)
    except (OSError, pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise _damaged(file, error) from None


@lru_cache(maxsize=4096)
def is_array(file: DataFile) -> bool:
    """Whether it is a .json file that holds one array, and so can be split only from its start."""
    try:
        head = b"".join(_content(file, 0, min(file.size, _FEED))) if file.extension == "json" else b""
    except (OSError, pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise _damaged(file, error) from None
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def place_of(file: DataFile, line: Line) -> str:
    """For a message about one of `read_objects`. An array may have all its objects on one line."""
    return f"{file}, line {line.number}{f' (byte {line.offset:,})' if is_array(file) else ''}"


def parse_line(file: DataFile, line: Line) -> dict[str, Any]:
    """Return the JSON object on a line, or raise a `DataError` that names the line."""
    try:
        record = json.loads(line.text)
        if line.text.count("[") + line.text.count("{") > MAX_NESTING and _too_deep(record):
            raise RecursionError
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    except RecursionError:
        raise DataError(
            f"{place_of(file, line)} is nested too deeply, past the limit of {MAX_NESTING} levels; flatten it"
        ) from None
    except ValueError:
        raise DataError(f"{place_of(file, line)} has a number of thousands of digits; write it as text") from None
    else:
        if isinstance(record, dict):
            return record
        problem = f"holds {line.text.strip()[:40]!r:.40}, which is not an object"
    whole = "; a file that is one JSON array must be named .json" if line.text.lstrip().startswith("[") else ""
    raise DataError(f"{file}, line {line.number} {problem}. JSON Lines has one whole object on each line{whole}")


def json_columns(files: Sequence[DataFile]) -> list[str]:
    """Return the keys of the first object, or those of all the first few if one of them lacks any."""
    lines = ((file, line) for file in files for line in read_objects(file))
    keys = [dict.fromkeys(parse_line(file, line)) for file, line in islice(lines, _SURVEY)]
    if not any(keys):
        raise DataError(f"{describe(files)} holds no rows" if not keys else f"{describe(files)} has no columns")
    if keys[0] and all(keys[0].keys() <= each.keys() for each in keys):
        return list(keys[0])
    return list(dict.fromkeys(chain.from_iterable(keys)))


def format_by_content(file: DataFile) -> str:
    """For a file whose name does not tell."""
    if file.read(0, 4) == b"PAR1":
        return PARQUET
    first = next(read_lines(file), None)
    return JSON_LINES if first and re.match(r'\s*\{\s*"', first.text) else TEXT


def is_plain_utf8(file: DataFile) -> bool:
    """Whether the offsets of its lines are those in the file, so that reading can begin at any of them."""
    return not any(coding_of(file))


@lru_cache(maxsize=4096)
def coding_of(file: DataFile) -> Coding:
    head = bytes(file.read(0, 8))
    compression = next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)
    if compression:
        try:
            head = pa.input_stream(_Packed(file, 64 << 10), compression=compression).read(4)
        except (OSError, pa.ArrowInvalid) as error:
            raise _damaged(file, error) from None
    encoding = json.detect_encoding(head[:4])
    # These two names stand for a byte-order mark. The others are guesses.
    return Coding(compression, encoding if encoding in ("utf-16", "utf-32") else None)


def _split(pieces: Iterator[bytes]) -> Iterator[list[bytes]]:
    """Yield lists of whole lines with their ends. A line that outgrows the limit is the last, and is cut."""
    begun = bytearray()
    for piece in pieces:
        lines = piece.splitlines(keepends=True)
        if begun and (not begun.endswith(b"\r") or lines[0] == b"\n"):
            begun += lines.pop(0)
        if begun and (lines or begun.endswith(b"\n")):
            yield [begun]  # type: ignore[list-item]
            begun = bytearray()
        if lines and not lines[-1].endswith(b"\n"):  # A "\r" may be the first half of a line's end.
            begun += lines.pop()
        yield lines
        if len(begun) > MAX_LINE:
            break
    if begun:
        yield [begun]  # type: ignore[list-item]


def _content(file: DataFile, start: int, stop: int | None) -> Iterator[bytes]:
    """Yield a range of the file's content as uncompressed UTF-8, in pieces that are not empty."""
    coding = coding_of(file)
    position = 0
    if any(coding):
        pieces = _decoded(file, coding, look_ahead=stop is None)
    else:
        position, end = start, file.size if stop is None else stop
        requests = (memoryview(file.read(first, min(_REQUEST, end - first))) for first in range(start, end, _REQUEST))
        pieces = (bytes(data[first : first + _PIECE]) for data in requests for first in range(0, len(data), _PIECE))
    for piece in pieces:
        if wanted := piece[max(0, start - position) : None if stop is None else stop - position]:
            yield wanted
        position += len(piece)
        if stop is not None and position >= stop:
            return


def _decoded(file: DataFile, coding: Coding, *, look_ahead: bool) -> Iterator[bytes]:
    packed = _Packed(file, _REQUEST) if coding.compression else io.BufferedReader(file.open(), _REQUEST)
    stream = pa.input_stream(packed, compression=coding.compression)
    if coding.wide:
        stream = pa.transcoding_input_stream(stream, coding.wide, "utf-8")
    unpacked = 0
    for piece in iter(partial(stream.read, _PIECE), b""):
        unpacked += len(piece)
        if unpacked > MAX_RATIO * packed.tell():
            if unpacked > MAX_UNPACKED:
                raise DataError(
                    f"{file} unpacks to more than {size(MAX_UNPACKED)} and {MAX_RATIO} times its size, which is the "
                    "limit; if it really holds the data, unpack it"
                )
            if look_ahead:  # Unpacking alone reaches the limit in a second. The lines up to it could take an hour.
                look_ahead = False
                for _ in _decoded(file, coding, look_ahead=False):
                    pass
        yield piece


class _Packed(io.BufferedReader):
    def __init__(self, file: DataFile, request: int) -> None:
        super().__init__(file.open(), max(1, min(request, file.size)))

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size or 0, _FEED))


def _too_deep(record: Any) -> bool:
    level = [record]
    for _ in range(MAX_NESTING):
        parts = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [part for part in parts if isinstance(part, dict | list)]):
            return False
    return True


def _damaged(file: DataFile, error: Exception) -> DataError:
    return DataError(f"{file} is damaged or cut short ({error}); replace it or leave it out")


def _not_utf8(file: DataFile, number: int) -> DataError:
    return DataError(f"{file}, line {number} is not UTF-8 text; save the file as UTF-8, or convert it with iconv")
