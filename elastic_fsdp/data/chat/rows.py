"""Reads the rows of chat data as examples."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.data.chat.formats import Example, Format, recognise
from elastic_fsdp.errors import DataError

_MESSAGES = "messages"

Row = dict[str, Any]


@dataclass(frozen=True)
class RowReader:
    """Each row has a format of its own, so files in several formats can lie in one folder."""

    usual: Format  # For a row that fits none, to say what it lacks.
    column: str | None  # One that holds the conversations, whatever its name.

    def read(self, row: Row) -> Example:
        found, values = self._select(row)
        try:
            return found.read(values)
        except DataError as error:
            raise DataError(
                str(error).replace(f"column {_MESSAGES!r}", f"column {self.column or _MESSAGES!r}")
            ) from None

    def check(self, row: Row) -> Row:
        """Refuse a malformed row, and return the part of a good one that is read."""
        self.read(row)
        found, values = self._select(row)
        return {column: values[column] for column in found.columns}

    def columns(self, present: Iterable[str]) -> list[str]:
        """Those to read of a file that has these. There are none if it is not chat data."""
        present = list(present)
        found = format_of(present, self.column)
        named = (self.column or each if each == _MESSAGES else each for each in (found.columns if found else ()))
        return [column for column in named if column in present]

    def _select(self, row: Row) -> tuple[Format, Row]:
        if self.column:
            row = {name: value for name, value in row.items() if name != _MESSAGES} | (
                {_MESSAGES: row[self.column]} if self.column in row else {}
            )
        values = {name: value for name, value in row.items() if value is not None}
        found = format_of(values, self.column and _MESSAGES)
        return (found, values) if found else (self.usual, row)


def format_of(present: Iterable[str], column: str | None) -> Format | None:
    """That of these columns, of which `column` holds the conversations if it is given."""
    if column is None:
        return recognise(present)
    names = set(present)
    return recognise({_MESSAGES, *names} - {"input_ids"}) if column in names else None
