"""Reads a checkpoint at any world size. Opening and verifying one import no torch."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from elastic_fsdp.checkpoint.format.manifest import Entry, Key, Manifest, dotted, wrong_size
from elastic_fsdp.checkpoint.format.manifest_json import decode
from elastic_fsdp.checkpoint.format.spec import MANIFEST, MAX_MANIFEST_BYTES, METADATA
from elastic_fsdp.checkpoint.io.fetch import READ_ATTEMPTS, Fetcher, stored_checksum
from elastic_fsdp.checkpoint.io.frozen import Stores, WithFrozen, beside, in_frozen_weights
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, FrozenDamaged, ObjectMissing, ResumeMismatch
from elastic_fsdp.storage import ObjectTooLarge, Storage, redact

if TYPE_CHECKING:
    import torch


class Checkpoint:
    """One checkpoint, open for reading. No method uses a collective.

    Damage raises `CheckpointDamaged`, and an outage `StorageUnavailable`.
    """

    def __init__(self, store: Stores, manifest: Manifest) -> None:
        self.store = store
        self.manifest = manifest

    @classmethod
    def open(cls, storage: Storage, checksum: str | None = None) -> "Checkpoint":
        """Open a directory. With a commit's `checksum`, every byte that is read is the one committed."""
        manifest = read_manifest(storage, checksum)
        if manifest.frozen is None:
            return cls(storage, manifest)
        shared = beside(storage, manifest.frozen.name)
        if not shared.exists(MANIFEST):
            raise FrozenDamaged(
                f"{redact(storage.uri)} shares its frozen weights with other checkpoints, and "
                f"{redact(shared.uri)}/{MANIFEST} is missing; put the run's checkpoints/{manifest.frozen.name} "
                "beside it"
            )
        with in_frozen_weights():
            frozen = manifest.frozen._replace(manifest=read_manifest(shared, manifest.frozen.checksum))
            assert frozen.manifest
            if frozen.manifest.frozen or not frozen.manifest.entries.keys() >= set(manifest.frozen_keys):
                raise CheckpointDamaged(f"{redact(shared.uri)} lacks tensors that {redact(storage.uri)} places there")
        return cls(WithFrozen(storage, shared), manifest.with_frozen(frozen))

    @property
    def frozen(self) -> "Checkpoint | None":
        """The frozen weights that it shares with others, as a checkpoint of their own."""
        if isinstance(self.store, WithFrozen) and self.manifest.frozen and self.manifest.frozen.manifest:
            return Checkpoint(self.store.frozen, self.manifest.frozen.manifest)
        return None

    def check_sizes(self) -> None:
        """Raise if a listing lacks an object, or shows it with another size."""
        store = self.store.own if isinstance(self.store, WithFrozen) else self.store
        if isinstance(store, Storage) and (problem := wrong_size(self.manifest.objects, store.list())):
            raise CheckpointDamaged(f"{redact(store.uri)}/{problem}")
        if frozen := self.frozen:
            with in_frozen_weights():
                frozen.check_sizes()

    def read_into(self, targets: Mapping[Key, "torch.Tensor"], *, cast: bool = False) -> None:
        """Fill the local part of each tensor or DTensor. After an error, some may have been filled."""
        import torch

        from elastic_fsdp.checkpoint.io.local_shards import ShardLocator
        from elastic_fsdp.checkpoint.io.read_plan import ReadPlan

        plan = ReadPlan(self.manifest)
        locator = ShardLocator()
        seen = set()
        with torch.no_grad():
            for key, target in targets.items():
                entry = self._entry(key)
                if entry.shape != target.shape or not (cast or entry.torch_dtype == target.dtype):
                    wanted = f"{str(target.dtype).removeprefix('torch.')} {list(target.shape)}"
                    raise ResumeMismatch(f"{dotted(key)} is {entry.describe()} in the checkpoint, not {wanted}")
                if (id(entry), id(target)) not in seen and (shard := locator.locate(dotted(key), target)):
                    local, offsets = shard
                    plan.add_box(dotted(key), entry, offsets, local)
                seen.add((id(entry), id(target)))
        plan.run(self.store)

    def read(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Whole tensors on the CPU, and opaque values. Tied keys get one tensor."""
        import torch

        from elastic_fsdp.checkpoint.format import values
        from elastic_fsdp.checkpoint.io.read_plan import ReadPlan

        plan = ReadPlan(self.manifest)
        firsts = {key: self.manifest.ties.get(key, key) for key in keys}
        found: dict[Key, Any] = {}
        for key in dict.fromkeys(firsts.values()):
            entry = self._entry(key)
            try:
                if entry.shape is None:
                    found[key] = plan.add_value(entry)
                    continue
                found[key] = torch.empty(entry.shape, dtype=entry.torch_dtype, device="cpu")
            except (MemoryError, RuntimeError):
                raise CheckpointError(f"{dotted(key)} takes {entry.nbytes:,} bytes, more than fit in memory") from None
            plan.add_box(dotted(key), entry, (0,) * len(entry.shape), found[key])
        plan.run(self.store)
        for key, item in found.items():
            if isinstance(item, memoryview):
                found[key] = values.load(dotted(key), item)
        return {key: found[first] for key, first in firsts.items()}

    def verify(self, progress: Callable[[int], object] = lambda nbytes: None) -> None:
        """Check every stored byte but those of `frozen`. `progress` gets counts that add up to `manifest.nbytes`."""
        store = self.store.own if isinstance(self.store, WithFrozen) else self.store
        lock = threading.Lock()

        def report(nbytes: int) -> None:
            with lock:
                progress(nbytes)

        Fetcher(store).verify(self.manifest.stored, report)
        if isinstance(store, Storage) and self.manifest.metadata:
            size, checksum = self.manifest.metadata
            if problem := wrong_size({**self.manifest.objects, METADATA: size}, store.list()):
                raise CheckpointDamaged(f"{redact(store.uri)}/{problem}")
            if not any(stored_checksum(store, METADATA, size) == checksum for _ in range(READ_ATTEMPTS)):
                raise CheckpointDamaged(f"{redact(store.uri)}/{METADATA} does not match its checksum")

    def _entry(self, key: Key) -> Entry:
        if key not in self.manifest.entries:
            raise ResumeMismatch(f"{dotted(key)} is not in the checkpoint")
        return self.manifest.entries[key]


def read_manifest(storage: Storage, checksum: str | None) -> Manifest:
    with suppress(CheckpointDamaged):  # It may have been garbled on the way.
        return _read_manifest(storage, checksum)
    return _read_manifest(storage, checksum)


def _read_manifest(storage: Storage, checksum: str | None) -> Manifest:
    where = redact(f"{storage.uri}/{MANIFEST}")
    try:
        return decode(storage.get(MANIFEST, limit=MAX_MANIFEST_BYTES), where, checksum)
    except ObjectTooLarge:
        raise CheckpointDamaged(f"{where} is larger than a manifest may be") from None
    except ObjectMissing:
        if checksum is not None:
            raise CheckpointDamaged(f"{where} is missing") from None
        raise CheckpointError(
            f"{where} does not exist: the path is wrong, the save did not finish, or another writer made it"
        ) from None
