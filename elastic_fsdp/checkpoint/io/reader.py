"""Reads a checkpoint at any world size. Opening and verifying one import no torch."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128

from elastic_fsdp.checkpoint.format.manifest import MANIFEST, METADATA, Entry, Key, Manifest, dotted, wrong_size
from elastic_fsdp.checkpoint.format.manifest_json import LARGEST_MANIFEST, decode
from elastic_fsdp.checkpoint.io.fetch import LARGEST_NEED, Fetcher
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, ObjectMissing, ResumeMismatch
from elastic_fsdp.storage import ObjectTooLarge, Readable, Storage, redact

if TYPE_CHECKING:
    import torch


class Checkpoint:
    """No method uses a collective. Damage raises `CheckpointDamaged`; an outage raises `StorageUnavailable`."""

    def __init__(self, store: Readable, manifest: Manifest) -> None:
        self.store = store
        self.manifest = manifest

    @classmethod
    def open(cls, storage: Storage, checksum: str | None = None) -> "Checkpoint":
        """Open a directory. With a commit's `checksum`, every byte that is read is the one committed."""
        with suppress(CheckpointDamaged):  # It may have been garbled on the way.
            return cls(storage, _read_manifest(storage, checksum))
        return cls(storage, _read_manifest(storage, checksum))

    def read_into(self, targets: Mapping[Key, "torch.Tensor"], *, cast: bool = False) -> None:
        """Fill the local part of each tensor or DTensor. After an error, some may have been filled."""
        import torch

        from elastic_fsdp.checkpoint.io.local_shards import Locator
        from elastic_fsdp.checkpoint.io.read_plan import Load

        load, locator, seen = Load(self.manifest), Locator(), set()
        with torch.no_grad():
            for key, target in targets.items():
                name, entry = dotted(key), self._entry(key)
                if entry.shape != target.shape or not (cast or entry.torch_dtype == target.dtype):
                    wanted = Entry(tuple(target.shape), str(target.dtype).removeprefix("torch."))
                    raise ResumeMismatch(f"{name} is {entry.describe()} in the checkpoint, not {wanted.describe()}")
                if (id(entry), id(target)) not in seen and (found := locator.locate(name, target)):
                    load.box(name, entry, found[1], found[0])
                seen.add((id(entry), id(target)))
        load.run(self.store)

    def read(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Whole tensors on the CPU, and opaque values. Tied keys get one tensor."""
        import torch

        from elastic_fsdp.checkpoint.format import values
        from elastic_fsdp.checkpoint.io.read_plan import Load

        load, firsts, found = Load(self.manifest), {key: self.manifest.ties.get(key, key) for key in keys}, {}
        for key in dict.fromkeys(firsts.values()):
            entry = self._entry(key)
            try:
                item: Any = (
                    load.value(entry)
                    if entry.shape is None
                    else torch.empty(entry.shape, dtype=entry.torch_dtype, device="cpu")
                )
            except (MemoryError, RuntimeError):
                raise CheckpointError(f"{dotted(key)} takes {entry.nbytes:,} bytes, more than fit in memory") from None
            if entry.shape is not None:
                load.box(dotted(key), entry, (0,) * item.ndim, item)
            found[key] = item
        load.run(self.store)
        for key, item in found.items():
            if isinstance(item, memoryview):
                found[key] = values.load(dotted(key), item)
        return {key: found[first] for key, first in firsts.items()}

    def verify(self, progress: Callable[[int], object] | None = None) -> None:
        """Check every stored byte. `progress` gets byte counts, one at a time, that add up to `manifest.nbytes`."""
        lock = threading.Lock()

        def report(nbytes: int) -> None:
            if progress is not None:
                with lock:
                    progress(nbytes)

        Fetcher(self.store).verify(self.manifest.stored, report)
        if isinstance(self.store, Storage) and self.manifest.metadata:
            _verify_directory(self.store, self.manifest.objects, *self.manifest.metadata)

    def _entry(self, key: Key) -> Entry:
        if key not in self.manifest.entries:
            raise ResumeMismatch(f"{dotted(key)} is not in the checkpoint")
        return self.manifest.entries[key]


def _read_manifest(storage: Storage, checksum: str | None) -> Manifest:
    where = redact(f"{storage.uri}/{MANIFEST}")
    try:
        return decode(storage.get(MANIFEST, limit=LARGEST_MANIFEST), where, checksum)
    except ObjectTooLarge:
        raise CheckpointDamaged(f"{where} is larger than a manifest may be") from None
    except ObjectMissing:
        if checksum is not None:
            raise CheckpointDamaged(f"{where} is missing") from None
        raise CheckpointError(
            f"{where} does not exist: the path is wrong, the save did not finish, or another writer made it"
        ) from None


def _verify_directory(storage: Storage, objects: dict[str, int], size: int, checksum: str) -> None:
    if problem := wrong_size({**objects, METADATA: size}, storage.list()):
        raise CheckpointDamaged(f"{redact(storage.uri)}/{problem}")
    buffer = memoryview(bytearray(min(size, LARGEST_NEED)))
    for _ in range(2):  # It may have been garbled on the way.
        digest = xxh3_128()
        for start in range(0, size, len(buffer)):
            storage.read_into(METADATA, start, buffer[: size - start])
            digest.update(buffer[: size - start])
        if digest.hexdigest() == checksum:
            return
    raise CheckpointDamaged(f"{redact(storage.uri)}/{METADATA} does not match its checksum")
