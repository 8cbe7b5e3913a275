"""Storing a run's frozen weights, and finding that they are stored already."""

from collections.abc import Iterable

from elastic_fsdp.checkpoint.format.dcp_metadata import dcp_metadata
from elastic_fsdp.checkpoint.format.manifest import Frozen, Manifest, Receipt, assemble, dotted, wrong_size
from elastic_fsdp.checkpoint.format.spec import MANIFEST, METADATA
from elastic_fsdp.checkpoint.io.frozen import path_for_dcp
from elastic_fsdp.checkpoint.io.reader import Checkpoint, read_manifest
from elastic_fsdp.checkpoint.io.writer import publish
from elastic_fsdp.checkpoint.run.records import Commit, FrozenWeights
from elastic_fsdp.errors import CheckpointDamaged
from elastic_fsdp.storage import Storage
from elastic_fsdp.storage.local import modified


class FrozenStore:
    """A driver's view of the frozen weights that its run stored last."""

    def __init__(self, run: Storage) -> None:
        self._run = run
        self._manifests: dict[FrozenWeights, Manifest] = {}
        self._tags: dict[FrozenWeights, dict[str, str]] = {}

    def publish(self, directory: str, receipts: Iterable[Receipt], checkpoint: Manifest) -> FrozenWeights:
        """Finish a directory into which the ranks have written the frozen weights of `checkpoint`."""
        fingerprints = {dotted(key): fingerprint for key, fingerprint in checkpoint.fingerprints.items()}
        manifest = assemble(receipts, {"fingerprints": fingerprints})
        weights = FrozenWeights(
            directory, publish(manifest, self._run.child(directory), for_dcp=False), manifest.nbytes
        )
        self._manifests = {weights: manifest}
        self._tags = {weights: self._list(weights)[1]}
        return weights

    def serve(self, weights: FrozenWeights, checkpoint: Manifest) -> bool:
        """Whether `weights` have all that is frozen in `checkpoint`. Raises CheckpointDamaged if they are not whole.

        Their bytes are not read. An object counts as damaged if it has been written since this driver first saw it.
        """
        manifest = self._manifest(weights)
        stored = manifest.info.get("fingerprints", {})
        for key, fingerprint in checkpoint.fingerprints.items():
            if stored.get(dotted(key)) != fingerprint or manifest.entries.get(key) != checkpoint.entries[key]:
                return False
        sizes, tags = self._list(weights)
        first = self._tags.setdefault(weights, tags)
        names = [*manifest.objects, MANIFEST]
        changed = (f"{name} has been changed or removed" for name in names if tags.get(name) != first.get(name))
        if problem := wrong_size(manifest.objects, sizes) or next(changed, None):
            raise CheckpointDamaged(f"{weights.directory}/{problem}")
        return True

    def attach(self, weights: FrozenWeights, checkpoint: Manifest) -> Manifest:
        name = weights.directory.rpartition("/")[2]
        return checkpoint.with_frozen(Frozen(name, weights.checksum, self._manifest(weights)))

    def _manifest(self, weights: FrozenWeights) -> Manifest:
        if weights not in self._manifests:
            self._manifests = {weights: read_manifest(self._run.child(weights.directory), weights.checksum)}
        return self._manifests[weights]

    def _list(self, weights: FrozenWeights) -> tuple[dict[str, int], dict[str, str]]:
        stats = self._run.child(weights.directory).stats()
        tags = {name: modified(stat.tag) if self._run.is_local else stat.tag for name, stat in stats.items()}
        return {name: stat.size for name, stat in stats.items()}, tags


def complete_for_dcp(run: Storage, commit: Commit) -> None:
    """Add the `.metadata` that a checkpoint may lack if it was not saved as the end of its run."""
    directory = run.child(commit.directory)
    if commit.frozen and not directory.exists(METADATA):
        manifest = Checkpoint.open(directory, commit.checksum).manifest
        assert manifest.frozen
        directory.put(METADATA, dcp_metadata(manifest, path_for_dcp(directory, manifest.frozen.name)))
