"""Splits a JSON array into its objects, and holds only one of them at a time."""

import json
import re
from collections.abc import Iterator

from elastic_fsdp.errors import DataError
from elastic_fsdp.text import size

_SPACE = re.compile(r"[ \t\r\n\x1a]*")  # DOS ends a file with Ctrl-Z.
_LONGEST_WORD = 16  # An error this near the end of what has been read may be a word that is cut, such as -Infinity.
# It only finds where an object ends, and leaves the limit on digits to whoever parses that.
_DECODER = json.JSONDecoder(parse_int=len)


def split_array(
    name: str, pieces: Iterator[bytes], offset: int, number: int, *, to_end: bool, limit: int
) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number of the line on which each object begins, its offset, and its bytes.

    Args:
        pieces: UTF-8 from `offset` on, which is 0 or that of an object, on the line with this `number`.
        to_end: Whether the pieces reach to the file's end, rather than to an object's start.
        limit: The most bytes in an object.
    """
    text = _Text(name, pieces, offset, number, limit)
    if not offset:
        text.skip_past("[")
    ended = text.peek() == "]"
    while not ended and (text.peek() or to_end):
        yield text.take_object()
        if not (ended := text.peek() == "]"):
            text.expect(",", "a comma or the array's end")
            text.skip_past(",")
    if ended:
        text.skip_past("]")
        text.expect("", "nothing more after the array's end")


class _Text:
    """A window on the file. It is decoded as Latin-1, which keeps JSON's syntax and gives each byte a character."""

    def __init__(self, name: str, pieces: Iterator[bytes], offset: int, number: int, limit: int) -> None:
        self._name = name
        self._pieces = pieces
        self._limit = limit
        self._window = ""
        self._offset = offset  # Of the window.
        self._place = 0  # In the window.
        self._number = number  # Of the line at that place.
        self._after_return = False

    def peek(self) -> str:
        """Go to the next character that is not white space, and return it, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._window, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._window) or not self._read():
                return self._window[self._place : self._place + 1]

    def expect(self, character: str, wanted: str) -> None:
        if self.peek() != character:
            raise self._invalid(f"Expecting {wanted}")

    def skip_past(self, character: str) -> None:
        while (found := self._window.find(character, self._place)) < 0:
            self._advance(len(self._window))
            if not self._read():
                raise self._invalid(f"Expecting {character!r}")
        self._advance(found + 1)

    def take_object(self) -> tuple[int, int, bytes]:
        self.expect("{", "an object, as each row must be")
        while True:
            try:
                _, end = _DECODER.raw_decode(self._window, self._place)
                break
            except RecursionError:
                raise DataError(f"{self._where()} is nested too deeply; flatten it") from None
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_WORD > len(self._window)
                if not (cut and self._read()):
                    self._advance(error.pos)
                    raise self._invalid(error.msg.removesuffix(" at")) from None
        found = self._number, self._offset + self._place, self._window[self._place : end].encode("latin-1")
        self._advance(end)
        return found

    def _read(self) -> bool:
        """At least double what is left of the window, so that a long object is parsed only a few times."""
        left = len(self._window) - self._place
        if left > self._limit:
            raise DataError(f"{self._where()} begins an object longer than the limit of {size(self._limit)}; split it")
        added = bytearray()
        while len(added) <= min(left, self._limit - left) and (piece := next(self._pieces, b"")):
            added += piece
        if added:
            self._window = self._window[self._place :] + added.decode("latin-1")
            self._offset += self._place
            self._place = 0
        return bool(added)

    def _advance(self, place: int) -> None:
        if passed := self._window[self._place : place]:
            self._number += passed.count("\n") + passed.count("\r") - passed.count("\r\n")
            self._number -= self._after_return and passed[0] == "\n"
            self._after_return = passed[-1] == "\r"
            self._place = place

    def _where(self) -> str:
        return f"{self._name}, line {self._number} (byte {self._offset + self._place:,})"

    def _invalid(self, problem: str) -> DataError:
        if self._place == len(self._window):
            return DataError(f"{self._where()} ends before its JSON array does; replace the file, which is cut short")
        return DataError(f"{self._where()} is not a valid JSON array of objects ({problem}); mend it there")
