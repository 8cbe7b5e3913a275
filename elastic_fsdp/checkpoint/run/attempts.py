"""The directories under checkpoints/. Each attempt to save gets its own, so no save ever overwrites another.

Frozen weights get one of their own, under a name that releases which do not know them take for none of theirs.
"""

import re
import secrets
from datetime import UTC, datetime

from elastic_fsdp.checkpoint.format.spec import MANIFEST, METADATA, OBJECT_NAME
from elastic_fsdp.storage import Storage

_TIME_FORMAT = "%Y%m%dT%H%M%S"
_ATTEMPT = re.compile(r"checkpoints/(?:step|frozen)-([0-9]{8,19})-([0-9]{8}T[0-9]{6})_[0-9a-f]{8}")


def new_directory(step: int, *, frozen: bool = False) -> str:
    """A name that no other attempt has, relative to the run."""
    kind = "frozen" if frozen else "step"
    return f"checkpoints/{kind}-{step:08d}-{datetime.now(UTC):{_TIME_FORMAT}}_{secrets.token_hex(4)}"


def is_frozen(directory: str) -> bool:
    return directory.startswith("checkpoints/frozen-")


def parse_directory(directory: str) -> tuple[int, float] | None:
    """The step and the time in a name from `new_directory`; None for any other name."""
    match = _ATTEMPT.fullmatch(directory)
    if not match:
        return None
    try:
        return int(match[1]), datetime.strptime(match[2], _TIME_FORMAT).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None


def split_name(name: str) -> tuple[str, str] | None:
    """The attempt and the name within it of an object that a save wrote; None for anyone else's."""
    directory, _, base = name.rpartition("/")
    return (directory, base) if _is_ours(base) and parse_directory(directory) else None


def list_attempts(storage: Storage) -> dict[str, dict[str, int]]:
    """The objects and their sizes in every attempt, committed or not."""
    attempts: dict[str, dict[str, int]] = {}
    for name, size in storage.list("checkpoints/").items():
        if parts := split_name(name):
            attempts.setdefault(parts[0], {})[parts[1]] = size
    return attempts


def delete_attempt(storage: Storage, directory: str) -> None:
    """Delete what a save wrote in `directory`, and leave anything else."""
    names = [name for name in storage.list(f"{directory}/") if _is_ours(name.removeprefix(f"{directory}/"))]
    manifest = f"{directory}/{MANIFEST}"
    if manifest in names:  # It goes first, so that a half-deleted directory does not pass for a checkpoint.
        storage.delete([manifest])
    if rest := [name for name in names if name != manifest]:
        storage.delete(rest)


def _is_ours(name: str) -> bool:
    return name in (MANIFEST, METADATA) or OBJECT_NAME.fullmatch(name) is not None
