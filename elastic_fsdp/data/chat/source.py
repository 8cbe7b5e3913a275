"""Tells chat data from text by the columns of its files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from elastic_fsdp.data.chat.formats import Completion, Example, Format, recognise
from elastic_fsdp.data.chat.rows import Row, RowReader, format_of
from elastic_fsdp.data.files.discover import PARQUET, TEXT, DataFile
from elastic_fsdp.data.files.line_file import format_by_content, json_columns, parse_line, read_objects
from elastic_fsdp.data.files.lines import JsonRecords
from elastic_fsdp.data.files.many import map_files
from elastic_fsdp.data.files.parquet import ParquetRecords, first_records
from elastic_fsdp.data.files.parquet_file import data_columns, opened, parquet_columns
from elastic_fsdp.data.tokens import usual_column
from elastic_fsdp.errors import DataError, ElasticError
from elastic_fsdp.text import listing

_HEAD = 100  # Rows that decide what the data is.
_IDS = Format("input_ids", ("input_ids", "labels"))


@dataclass(frozen=True)
class Source:
    files: Sequence[DataFile]
    kind: str
    reader: RowReader
    head: list[Row]
    text_column: str | None  # What the same files train on if they are not read as chat data.

    def objection(self, encode: Callable[[list[Example]], object]) -> ElasticError | None:
        """Why most of the first rows cannot be trained on as chat data, if that is so."""
        errors = []
        for row in self.head:
            try:
                encode([self.reader.read(row)])
            except ElasticError as error:
                errors.append(error)
                if not isinstance(error, DataError):  # Such as a tokenizer that cannot be loaded.
                    return error
        return errors[0] if 2 * len(errors) > len(self.head) else None

    def whole(self, row: Row) -> Example | None:
        """The row's text or ids with every token trained, which stand in where it is not valid chat data."""
        value = row.get(self.text_column) if self.text_column else None
        if isinstance(value, str):
            return Completion("", value)
        with suppress(DataError):
            return _IDS.read({"input_ids": value, "labels": value})
        return None

    def rows(self, memory: int) -> JsonRecords | ParquetRecords:
        if self.kind != PARQUET:
            return JsonRecords(self.files, self._check, memory=memory)
        columns = dict.fromkeys(chain.from_iterable(map_files(self._columns_of, self.files, 16)))
        return ParquetRecords(self.files, list(columns), memory=memory)

    def _check(self, row: Row) -> Row:
        text = {self.text_column: row.get(self.text_column)} if self.text_column else {}
        try:
            return self.reader.check(row) | text
        except DataError:
            if self.whole(row) is None:
                raise
            return text

    def _columns_of(self, file: DataFile) -> list[str]:
        with opened(file) as reader:
            present = data_columns(reader.schema_arrow) if reader.metadata.num_rows else []
        columns = self.reader.columns(present) + [each for each in present if each == self.text_column]
        if present and not columns:
            raise DataError(
                f"{file} is not chat data like the files beside it: its columns are {listing(map(repr, present))}. "
                "Leave it out with a glob, or give it as a source of its own"
            )
        return columns


def find_source(files: Sequence[DataFile], column: str | None) -> Source | None:
    """None for data that is text or token ids alone, and where `column` names those."""
    kind = files[0].format or format_by_content(files[0])
    if kind == TEXT:
        return None
    head: list[Row] = []
    if kind == PARQUET:
        present = leading = parquet_columns(files)
    else:
        leading = json_columns(files)
        lines = ((file, line) for file in files for line in read_objects(file))
        head = [parse_line(file, line) for file, line in islice(lines, _HEAD)]
        present = list(dict.fromkeys(chain.from_iterable(head)))
    text_column = None if column else usual_column(leading)
    if column or not recognise(present):
        column = column or text_column
        if column not in present:
            return None
    usual = format_of(present, column)
    assert usual
    reader = RowReader(usual, column)
    if kind == PARQUET:
        with suppress(ValueError, OverflowError):  # Such as text that is not UTF-8. The dataset names the row.
            head = first_records(files, [*reader.columns(present), *filter(None, [text_column])], _HEAD)
    if column:
        return Source(files, kind, reader, head, None) if any(_has_objects(row.get(column)) for row in head) else None
    usable = text_column and head and _is_text_or_ids(head[0].get(text_column))
    return Source(files, kind, reader, head, text_column if usable else None)


def _has_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(each, dict) for each in value)


def _is_text_or_ids(value: Any) -> bool:
    return isinstance(value, str | bytes) or (
        isinstance(value, list) and all(isinstance(n, int | float) for n in value)
    )
