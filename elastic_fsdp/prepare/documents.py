"""The documents in a part of a file: a row of JSON Lines or Parquet each, or all of its plain text.

Chat data comes as whole rows.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, dropwhile
from typing import Any, NamedTuple

from elastic_fsdp.data.files.arrays import plain
from elastic_fsdp.data.files.data_file import PARQUET, TEXT, DataFile
from elastic_fsdp.data.files.line_file import MAX_LINE, Line, parse_line, place_of, read_lines, read_objects
from elastic_fsdp.data.files.parquet_file import data_columns, leaves_of, opened, read_batches
from elastic_fsdp.errors import DataError
from elastic_fsdp.prepare.examples import BadRow, Chat, Row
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
    chat: Chat | None = None


class Span(NamedTuple):
    """Row groups of a Parquet file, or else the lines that begin in a range of bytes."""

    file: str
    start: int
    stop: int | None  # None for all of a file that can only be read from its start.
    nbytes: int  # As stored.


class RowGroup(NamedTuple):
    nbytes: int  # Of the columns that are read, as stored.
    text_bytes: int


def read_documents(file: DataFile, span: Span, reading: Reading) -> Iterator[Document | None]:
    """Yields None for a row without text, where `reading` allows those. Pass errors to `with_line_number`."""
    if reading.format == PARQUET:
        return _parquet_documents(file, span, reading)
    return _line_documents(file, span, reading, from_top=False)


def read_rows(file: DataFile, span: Span, reading: Reading) -> Iterator[Row]:
    """Like `read_documents`, for chat data."""
    if reading.format != PARQUET:
        for line in _lines(file, span, reading, from_top=False):
            yield Row(parse_line(file, line), place_of(file, line), line.offset)
        return
    with opened(file) as reader:
        columns = _chat_columns(file, reader, reading)
    for number, scalars in _parquet_rows(file, span, columns):
        place = f"{file}, row {number}"
        try:
            values = dict(zip(columns, map(plain, scalars), strict=True))
        except (ValueError, OverflowError) as error:  # Such as text that is not UTF-8.
            raise DataError(f"{place} cannot be read ({error}); mend or remove it") from None
        yield Row(values, place)


def with_line_number(error: DataError, file: DataFile, span: Span, reading: Reading) -> DataError:
    """Lines are counted from their span's start. Return the same error with the line's number in the file."""
    if reading.format == PARQUET or not span.start or f"{file}, line " not in str(error):
        return error
    if span.start > MAX_RECOUNT:
        start = _line_start(file, span.start, file.size)
        return DataError(f"{error}. Lines are counted from byte {start}, as `tail -c +{start + 1}` shows them")
    try:
        if not reading.chat:
            for _ in _line_documents(file, span, reading, from_top=True):
                pass
            return error
        for line in _lines(file, span, reading, from_top=True):
            parse_line(file, line)
            if isinstance(error, BadRow) and line.offset == error.offset:
                return DataError(f"{place_of(file, line)}: {error.fault}")
    except DataError as renumbered:
        return renumbered
    return error


def row_groups(file: DataFile, reading: Reading) -> list[RowGroup]:
    """From a Parquet file's footer, which also shows a wrong column and most nulls before any work is done."""
    with opened(file) as reader:
        footer, schema = reader.metadata, reader.schema_arrow
        if not footer.num_rows:
            return []
        if reading.chat:
            leaves = list(leaves_of(footer, _chat_columns(file, reader, reading)))
            return [_row_group(footer.row_group(number), leaves) for number in range(footer.num_row_groups)]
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
        groups.append(_row_group(footer.row_group(number), leaves))
    return groups


def _row_group(group: Any, leaves: list[int]) -> RowGroup:
    chunks = list(map(group.column, leaves))
    return RowGroup(sum(c.total_compressed_size for c in chunks), sum(c.total_uncompressed_size for c in chunks))


def _chat_columns(file: DataFile, reader: Any, reading: Reading) -> list[str]:
    assert reading.chat
    present = data_columns(reader.schema_arrow)
    if not (columns := reading.chat.reader.columns(present)):
        raise DataError(
            f"{file} is not chat data like the files beside it, with the columns {listing(map(repr, present))}; leave "
            "it out with a glob"
        )
    return columns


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


def _lines(file: DataFile, span: Span, reading: Reading, *, from_top: bool) -> Iterator[Line]:
    start, stop = 0, None
    if span.stop is not None:
        if (start := _line_start(file, span.start, span.stop)) >= span.stop:
            return iter(())
        stop = _line_start(file, span.stop, min(file.size, span.stop + MAX_LINE + 1))
    read = partial(read_lines, keep_blank=True) if reading.format == TEXT else read_objects
    return dropwhile(lambda line: line.offset < start, read(file, 0 if from_top else start, stop=stop))


def _line_documents(file: DataFile, span: Span, reading: Reading, *, from_top: bool) -> Iterator[Document | None]:
    lines = _lines(file, span, reading, from_top=from_top)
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


def _parquet_rows(file: DataFile, span: Span, columns: list[str]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Each row's number in the file, and Arrow's scalars."""
    with opened(file) as reader:
        footer = reader.metadata
    before = sum(footer.row_group(group).num_rows for group in range(span.start))
    groups = (read_batches(file, group, columns, footer.serialized_size) for group in range(span.start, span.stop or 0))
    rows = chain.from_iterable(zip(*batch.columns, strict=True) for batch in chain.from_iterable(groups))
    return enumerate(rows, before + 1)


def _parquet_documents(file: DataFile, span: Span, reading: Reading) -> Iterator[Document | None]:
    for number, (scalar,) in _parquet_rows(file, span, [reading.column]):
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
