"""Numbers and stored text as people read them."""

from collections.abc import Iterable


def printable(line: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in line)


def error_text(message: str) -> str:
    """What a command prints when it fails. The message may quote a run that someone else wrote."""
    return "\n".join(map(printable, f"error: {message}".expandtabs().split("\n")))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes == 0:
        return f"{rest} s"
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def listing(items: Iterable[str], limit: int = 8, separator: str = ", ") -> str:
    """The first few of `items`, for a message."""
    items = list(items)
    more = f"{separator}and {len(items) - limit} more" if len(items) > limit else ""
    return separator.join(items[:limit]) + more


def step_or_directory(text: str) -> int | str:
    """A checkpoint as a user has typed it."""
    return int(text) if text.strip().isdecimal() else text.rstrip("/").rpartition("/")[2]
