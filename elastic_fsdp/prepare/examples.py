"""The rows of chat data, as ids and masks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_fsdp.data.chat.formats import Encoded
from elastic_fsdp.data.chat.messages import Conversation
from elastic_fsdp.data.chat.rows import RowReader
from elastic_fsdp.data.chat.template import ChatEncoder
from elastic_fsdp.errors import DataError


class Row(NamedTuple):
    values: dict[str, Any]
    place: str
    offset: int | None = None  # Of its line.


class BadRow(DataError):
    def __init__(self, row: Row, fault: str) -> None:
        super().__init__(f"{row.place}: {fault}")
        self.offset, self.fault = row.offset, fault


@dataclass(frozen=True)
class Chat:
    reader: RowReader
    encoder: ChatEncoder
    size: int  # Of the vocabulary.

    def is_missing(self, row: Row) -> bool:
        return not self.reader.columns(name for name, value in row.values.items() if value is not None)

    def encode(self, row: Row) -> tuple[Encoded, bool]:
        """Also returns whether the row has gone through the template."""
        try:
            example = self.reader.read(row.values)
            (encoded,) = self.encoder.encode([example])
        except DataError as error:
            raise BadRow(
                row, f"{error}{', or leave such rows out with --skip-missing' * self.is_missing(row)}"
            ) from None
        if (highest := encoded.ids.max()) >= self.size:
            raise BadRow(
                row, f"the row has the token id {highest}, but the tokenizer's end at {self.size - 1}; give its --model"
            )
        return encoded, isinstance(example, Conversation)
