"""The lines of a file, whatever its compression, byte-order mark and line ends."""

import codecs
import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from elastic_fsdp.data.files.discover import DataFile
from elastic_fsdp.errors import DataError

_CHUNK = 4 << 20
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", **{b"BZh%d1AY" % n: "bz2" for n in range(1, 10)}}
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Line(NamedTuple):
    number: int
    offset: int
    """Where it starts, in the file's content as uncompressed UTF-8."""
    text: str


def read_lines(file: DataFile, offset: int = 0, number: int = 1) -> Iterator[Line]:
    """The lines that are not blank, without their ends, from the one that has this offset and number."""
    for raw in _split(_utf8(file, offset)):
        try:
            # Files that were joined with cat have marks in the middle, and DOS ends a file with Ctrl-Z.
            text = raw.rstrip(b"\r\n\x1a").decode().lstrip("\ufeff")
        except UnicodeDecodeError as error:
            raise _not_utf8(file, number, raw[error.start]) from None
        if 4 * text.count("\0") > len(text):  # UTF-16 without a mark, or no text at all
            raise _not_utf8(file, number, 0)
        if text and not text.isspace():
            yield Line(number, offset, text)
        number, offset = number + 1, offset + len(raw)


def compression_of(file: DataFile) -> str | None:
    head = file.open().read(8) or b""
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic)), None)


def _not_utf8(file: DataFile, number: int, byte: int) -> DataError:
    return DataError(f"{file}, line {number} is not UTF-8 text (it has the byte 0x{byte:02x}); save the file as UTF-8")


def _utf8(file: DataFile, offset: int) -> Iterator[bytes]:
    reader, compression = file.open(), compression_of(file)
    if compression is None and not (reader.read(4) or b"").startswith(tuple(_MARKS)):
        reader.seek(offset)
        while chunk := reader.read(min(_CHUNK, file.size)):
            yield chunk
        return
    reader.seek(0)
    try:
        stream = pa.input_stream(reader, compression=compression, buffer_size=min(_CHUNK, file.size))
        first = stream.read(_CHUNK)
        chunks: Iterable[bytes] = chain([first], iter(functools.partial(stream.read, _CHUNK), b""))
        if encoding := next((name for mark, name in _MARKS.items() if first.startswith(mark)), None):
            chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding))
        for chunk in chunks:
            if offset < len(chunk):
                yield chunk[offset:]
            offset = max(0, offset - len(chunk))
    except (OSError, pa.ArrowInvalid, UnicodeDecodeError) as error:
        raise DataError(f"{file} is damaged or cut short ({error}); replace it or leave it out") from None


def _split(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Lines with their ends. Only LF, CRLF and CR count: JSON strings may hold Unicode's other ones."""
    pending: list[bytes] = []
    for chunk in chunks:
        pending.append(chunk)
        if b"\n" in chunk or b"\r" in chunk:
            *lines, last = b"".join(pending).splitlines(keepends=True)
            yield from lines
            pending = [last]
    yield from b"".join(pending).splitlines(keepends=True)
