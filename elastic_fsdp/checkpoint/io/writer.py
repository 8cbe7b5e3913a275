"""Streams one rank's shards from memory into a store."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from xxhash import xxh3_128

from elastic_fsdp.checkpoint.format import checksums
from elastic_fsdp.checkpoint.format.dcp_metadata import dcp_metadata
from elastic_fsdp.checkpoint.format.manifest import MANIFEST, METADATA, Manifest, Receipt, StoredObject
from elastic_fsdp.checkpoint.format.manifest_json import encode
from elastic_fsdp.checkpoint.format.packing import Layout, Piece
from elastic_fsdp.checkpoint.io.transfer import Cancelled, Transfer
from elastic_fsdp.errors import CheckpointError, StorageError
from elastic_fsdp.storage import Storage, Writable
from elastic_fsdp.storage.backend import Parts

__all__ = ["Cancelled", "Staged", "UploadCache", "write"]

# Below this size an upload costs no more than the request that would replace it.
_SMALLEST_COPY = 64 << 10
_READ_BACK = 4 << 20


@dataclass
class Staged:
    """A rank's part of a checkpoint, ready to be written."""

    rank: int
    catalogue: bytes
    layout: Layout
    data: Callable[[Piece], memoryview]
    nbytes: int
    ready: Callable[[], None] = lambda: None
    """Waits until the data has arrived from the device."""
    suffix: str = ""
    """Keeps the names apart from those of an earlier save into the same directory."""
    overwritten: bool = False
    indexes: dict[int, bytes] = field(default_factory=dict, repr=False)


class _Original(NamedTuple):
    name: str
    tag: str
    verified: bool


class UploadCache:
    """What one process last wrote to storage, so that its next save can copy what has not changed.

    Damage must not pass from one checkpoint to the next. So an upload is read back before its first copy, and
    each copy names the tag that the store gave to the original, which an overwrite changes.
    """

    def __init__(self) -> None:
        self.copied = 0
        """Bytes that the last save copied inside the store, and did not upload."""
        self._storage: Storage | None = None
        self._objects: dict[str, _Original] = {}

    def _copy(self, stored: StoredObject, parts: Parts, storage: Storage) -> str | None:
        """The copy's tag, or None where the object has to be uploaded."""
        source, found = self._storage, self._objects.get(stored.checksum)
        if source is None or found is None or source.uri.split("/")[:3] != storage.uri.split("/")[:3]:
            return None
        try:
            if not found.verified and not _holds(storage.at(source.uri), found.name, parts):
                return None
            return storage.copy(found.name, stored.name, source=source, tag=found.tag)
        except StorageError as error:
            if error.retryable:
                raise
            return None


def _holds(storage: Storage, name: str, parts: Parts) -> bool:
    expected, found, size = xxh3_128(), xxh3_128(), sum(map(len, parts))
    for part in parts:
        expected.update(part)
    buffer = memoryview(bytearray(min(size, _READ_BACK)))
    for start in range(0, size, len(buffer)):
        storage.read_into(name, start, buffer[: size - start])
        found.update(buffer[: size - start])
    return found.digest() == expected.digest()


def write(
    staged: Staged, store: Writable, *, cancel: threading.Event | None = None, cache: UploadCache | None = None
) -> Receipt:
    """Write every object, or raise. The receipt depends on `staged` alone, not on the store or the cache."""
    staged.ready()
    transfer = Transfer(store, cancel)
    packs = staged.layout.packs
    done: dict[int, StoredObject] = {}
    tags: dict[str, _Original] = {}
    copied: list[int] = []

    def put(number: int) -> None:
        done[number], parts = _encode(staged, number)
        stored, target = done[number], transfer.store
        if cache is None or not isinstance(target, Storage) or stored.size < _SMALLEST_COPY:
            target.put(stored.name, parts)
            return
        if tag := cache._copy(stored, parts, target):
            copied.append(stored.size)
            tags[stored.checksum] = _Original(stored.name, tag, verified=True)
        elif tag := target.put(stored.name, parts):
            tags[stored.checksum] = _Original(stored.name, tag, verified=False)

    # The largest go first, so that none is left to run alone at the end.
    order = sorted(range(len(packs)), key=lambda n: -sum(piece.nbytes for piece in packs[n].pieces))
    transfer.run([partial(put, number) for number in order])
    if staged.overwritten:
        raise CheckpointError("the staging buffer was reused during a write; wait for it before staging again")
    if cache is not None and isinstance(store, Storage):
        cache._storage, cache._objects, cache.copied = store, tags, sum(copied)
    return Receipt(staged.rank, staged.catalogue, tuple(done[n] for n in sorted(done)), staged.layout.tables)


def _encode(staged: Staged, number: int) -> tuple[StoredObject, list[bytes | memoryview]]:
    pack = staged.layout.packs[number]
    items = [staged.data(piece) for piece in pack.pieces]
    if number not in staged.indexes:
        staged.indexes[number] = checksums.build(pack.starts, items, b"".join([*pack.heads, pack.tails]))
    table = staged.indexes[number]
    parts: list[bytes | memoryview] = [part for pair in zip(pack.heads, items, strict=True) for part in pair]
    start = pack.starts[-1] + len(items[-1]) + len(pack.tails)
    name = f"{staged.rank:05d}-{number:04d}{staged.suffix}.distcp"
    stored = StoredObject(name, start + len(table), start, checksums.checksum(table))
    return stored, [part for part in (*parts, pack.tails, table) if len(part)]


def publish(manifest: Manifest, storage: Writable) -> str:
    """Write stock DCP's metadata and then the manifest. Returns the checksum that vouches for every byte."""
    parts, digest = dcp_metadata(manifest), xxh3_128()
    for part in parts:
        digest.update(part)
    data, checksum = encode(replace(manifest, metadata=(sum(map(len, parts)), digest.hexdigest())))
    storage.put(METADATA, parts)
    storage.put(MANIFEST, [data])
    return checksum
