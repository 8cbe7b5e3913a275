"""The documents in a part of a file: a row of JSON Lines or Parquet each, or all of its plain text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile
from typing import Any, NamedTuple

from elastic_fsdp.data.files.data_file import PARQUET, TEXT, DataFile
from elastic_fsdp.data.files.line_file import MAX_LINE, Line, parse_line, read_lines
from elastic_fsdp.data.files.parquet_file import opened, read_batches
from elastic_fsdp.errors import DataError
from elastic_fsdp.text import listing

MAX_RECOUNT = 4 << 30  # Bytes that are read again to give a bad line its number.
_SCAN = 64 << 10
_LINE_END = re.compile(rb"\r\n?|\n")

Document = Iterable[str]  # Its text in chunks, which must be read before the next document.


@dataclass(frozen=True)
class Reading:
    format: str
    column: str
    skip_missing: bool
    piece_bytes: int


class Span(NamedTuple):
    """Row groups of a Parquet file, or else the lines that begin in a range of bytes."""

    file: str
    start: int
    stop: int | None  # None for all of a file that can only be read from its start.
    nbytes: int  # As stored.


class RowGroup(NamedTuple):
    nbytes: int  # Of the text column, as stored.
    text_bytes: int


def read_documents(file: DataFile, span: Span, reading: Reading) -> Iterator[Document | None]:
    """Yields None for a row without text, where `reading` allows those. Pass errors to `with_line_number`."""
    if reading.format == PARQUET:
        return _parquet_documents(file, span, reading)
    return _line_documents(file, span, reading, from_top=False)


def with_line_number(error: DataError, file: DataFile, span: Span, reading: Reading) -> DataError:
    """Lines are counted from their span's start. Return the same error with the line's number in the file."""
    if reading.format == PARQUET or not span.start or f"{file}, line " not in str(error):
        return error
    if span.start > MAX_RECOUNT:
        start = _line_start(file, span.start, file.size)
        return DataError(f"{error}. Lines are counted from byte {start}, as `tail -c +{start + 1}` shows them")
    try:
        for _ in _line_documents(file, span, reading, from_top=True):
            pass
    except DataError as renumbered:
        return renumbered
    return error


def row_groups(file: DataFile, reading: Reading) -> list[RowGroup]:
    """From a Parquet file's footer, which also shows a wrong column and most nulls before any work is done."""
    with opened(file) as reader:
        footer, schema = reader.metadata, reader.schema_arrow
    if not footer.num_rows:
        return []
    if reading.column not in schema.names:
        raise no_column(str(file), reading.column, schema.names)
    leaves = [leaf for leaf in range(footer.num_columns) if footer.schema.column(leaf).path == reading.column]
    if len(leaves) != 1:
        raise DataError(f"{file}: {reading.column!r} is not one column of text; choose another with --column")
    groups = []
    for number in range(footer.num_row_groups):
        chunk = footer.row_group(number).column(leaves[0])
        if not reading.skip_missing and chunk.statistics and chunk.statistics.null_count:
            for _ in _parquet_documents(file, Span(file.name, number, number + 1, 0), reading):
                pass
        groups.append(RowGroup(chunk.total_compressed_size, chunk.total_uncompressed_size))
    return groups


def no_column(place: str, column: str, present: Iterable[str]) -> DataError:
    return DataError(f"{place} has no column {column!r}; choose one of {listing(map(repr, present), 20)} with --column")


def _line_start(file: DataFile, start: int, limit: int) -> int:
    """Where the first line from byte `start` on begins. It is not looked for beyond `limit`."""
    if start in (0, file.size):
        return start
    for offset in range(start - 1, limit, _SCAN):
        found = _LINE_END.search(file.read(offset, _SCAN + 1))
        if found and found.start() < _SCAN:
            return offset + found.end()
    return limit


def _line_documents(file: DataFile, span: Span, reading: Reading, *, from_top: bool) -> Iterator[Document | None]:
    start, stop = 0, None
    if span.stop is not None:
        if (start := _line_start(file, span.start, span.stop)) >= span.stop:
            return
        stop = _line_start(file, span.stop, min(file.size, span.stop + MAX_LINE + 1))
    lines: Iterator[Line] = read_lines(file, 0 if from_top else start, keep_blank=reading.format == TEXT, stop=stop)
    lines = dropwhile(lambda line: line.offset < start, lines)
    if reading.format != TEXT:
        for line in lines:
            yield _document(parse_line(file, line), reading, file, "line", line.number)
        return
    for first in lines:
        chunks = _running_text(first, lines, reading.piece_bytes)
        yield chunks
        for _ in chunks:  # What is left of a document that was skipped.
            pass


def _running_text(first: Line, rest: Iterator[Line], max_bytes: int) -> Iterator[str]:
    """A file that cannot be cut into pieces is cut into documents here, since each must fit in one output."""
    for line in chain([first], rest):
        yield line.text + "\n"
        if line.offset - first.offset >= max_bytes:
            return


def _parquet_documents(file: DataFile, span: Span, reading: Reading) -> Iterator[Document | None]:
    with opened(file) as reader:
        footer = reader.metadata
    number = sum(footer.row_group(group).num_rows for group in range(span.start))
    for group in range(span.start, span.stop or 0):
        for batch in read_batches(file, group, [reading.column], footer.serialized_size):
            for scalar in batch.column(0):
                number += 1
                try:
                    value = scalar.as_py()
                except UnicodeError:
                    raise _not_unicode(f"{file}, row {number}", reading) from None
                yield _document({reading.column: value}, reading, file, "row", number)


def _document(row: dict[str, Any], reading: Reading, file: DataFile, unit: str, number: int) -> Document | None:
    value = row.get(reading.column)
    try:
        if isinstance(value, bytes):
            return (value.decode(),)
        if isinstance(value, str):
            value.encode()  # JSON can spell half of a surrogate pair.
            return (value,)
    except UnicodeError:
        raise _not_unicode(f"{file}, {unit} {number}", reading) from None
    if value is None and reading.skip_missing:
        return None
    place, column = f"{file}, {unit} {number}", reading.column
    if value is not None:
        raise DataError(f"{place}: column {column!r} holds {value!r:.60}, which is not text; mend it, or set --column")
    problem = "a null in column" if column in row else "no column"
    raise DataError(f"{place} has {problem} {column!r}; mend it, or leave such rows out with --skip-missing")


def _not_unicode(place: str, reading: Reading) -> DataError:
    return DataError(f"{place}: column {reading.column!r} is not valid Unicode text; mend or remove that row")
