"""What a store must offer. `local`, `s3` and `fsspec_backend` are the three that exist.

A store that fsspec can open needs no code. For any other, write a `Backend`, return it for its scheme from
`Storage._choose_backend` in storage.py, and teach classify.py those of its errors that are not an `OSError`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from elastic_fsdp.errors import StorageError

Parts = Sequence[bytes | memoryview]


class Writable(Protocol):
    """All that writing shards needs. It is called from several threads at once."""

    def put(self, name: str, parts: Parts) -> object:
        """Store the parts, end to end, as one object: all of it or nothing. The result is not used."""


class Readable(Protocol):
    """All that reading shards needs. It is called from several threads at once."""

    def read_into(self, name: str, start: int, out: memoryview) -> None:
        """Fill `out` with the object's bytes from `start` on, or raise `ObjectMissing`."""


class Stat(NamedTuple):
    size: int
    tag: str  # It changes whenever the object is written. Empty where the store tells nothing of the kind.


@dataclass(frozen=True)
class Upload:
    """A write that has begun and not ended: a multipart upload, or a temporary file."""

    name: str
    id: str
    started: float


class Multipart(Protocol):
    """An object that is being written in parts. Each method makes one try."""

    parallel: int  # How many parts may be on their way at once.

    def send(self, number: int, data: memoryview) -> None:
        """Parts count from 1."""

    def finish(self) -> bool:
        """Make the object appear, unless one of its name exists. Returns whether it was written."""

    def abort(self) -> None: ...


class Backend(Protocol):
    """One try of each request, on full paths. It raises the client's own errors: `Storage` classifies and retries.

    A store with no tags inherits `copy`, and one that shows no unfinished writes `uploads` and `abort`.
    """

    def put(self, path: str, parts: Parts) -> str | None:
        """Write all or nothing. Returns a tag that changes whenever the object does, if the store has one."""

    def create(self, path: str, data: bytes) -> bool:
        """Write the object unless it exists, atomically. Returns whether it was written."""

    def begin(self, path: str) -> Multipart:
        """Only an export asks for this, and it writes to a directory by itself."""
        raise StorageError(f"{path}: this store cannot write an object in parts; use a directory or S3")

    def copy(self, source: str, path: str, tag: str | None) -> str | None:
        """Copy inside the store, if `source` still has any `tag`. Returns the copy's tag, or None for no copy."""
        return None

    def read_into(self, path: str, start: int, out: memoryview, tag: str) -> None:
        """Raise `ObjectChanged` if there is a `tag`, and the bytes are of an object with another."""

    def get(self, path: str, limit: int | None) -> bytes:
        """The object, cut off after `limit` bytes."""

    def stat(self, path: str) -> Stat: ...

    def scan(self, root: str, prefix: str, after: str) -> dict[str, Stat]:
        """Objects by name relative to `root`. It may leave out names that lack `prefix` or are not after `after`."""

    def delete(self, root: str, names: Sequence[str]) -> None: ...

    def uploads(self, root: str) -> list[Upload]:
        return []

    def abort(self, root: str, upload: Upload) -> None:
        return None

    def check(self, root: str) -> None:
        """Raise if `root` cannot be used. Writes nothing."""
