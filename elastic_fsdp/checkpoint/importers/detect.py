"""Telling what kind of checkpoint is at a location."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch

from elastic_fsdp.checkpoint.format.manifest import MANIFEST, METADATA, Key, dotted
from elastic_fsdp.checkpoint.importers.dcp_directory import dcp_items
from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.checkpoint.importers.lazy_tensors import (
    Contents,
    Entry,
    Region,
    StoredContents,
    StoredTensor,
    StoredValue,
)
from elastic_fsdp.checkpoint.importers.safetensors_file import is_safetensors, safetensors_items
from elastic_fsdp.checkpoint.importers.source import Source, naming
from elastic_fsdp.checkpoint.importers.torch_file import TORCH_SUFFIXES, load_tree, tree_items
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run import replay
from elastic_fsdp.checkpoint.run.locate import choose, open_run
from elastic_fsdp.checkpoint.run.records import record_name
from elastic_fsdp.checkpoint.state import Stored
from elastic_fsdp.distributed.collectives import all_gather_object, raise_on_all_ranks
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError
from elastic_fsdp.paths import in_job_copy
from elastic_fsdp.storage import Storage

# In the order in which transformers prefers them.
_STANDARD = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
)
_NUMBERED = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.safetensors")
_MAX_INDEX = 64 * 2**20

Files = Callable[[str], Region]


def open_source(uri: str | os.PathLike[str], *, trust_pickles: bool = False) -> Source:
    """Open a run, a checkpoint directory, a DCP or Lightning checkpoint, a torch.save file or safetensors.

    It reads only indexes. A model on the Hugging Face Hub is looked up now, and downloaded when it is first used.
    """
    text = os.fspath(uri)
    if hub := HubModel.parse(text):
        return _open_hub(hub, text, trust_pickles)
    storage = Storage(text)
    with naming(storage.uri):
        kind, pinned, contents = _open(storage, trust_pickles)
    source = Source(kind, pinned, lambda: contents)
    _ = source.entries  # so that a source with no model in it fails here
    return source


def open_together(uri: str | os.PathLike[str], *, trust_pickles: bool) -> Source:
    """`open_source` on all ranks. A run that is still training may commit meanwhile, so they take rank 0's choice."""
    with raise_on_all_ranks():
        source = open_source(uri, trust_pickles=trust_pickles)
    pinned = all_gather_object(source.uri)[0]
    with raise_on_all_ranks():
        moved_on = source.kind == "run" and source.uri != pinned and not in_job_copy(source.uri)
        return open_source(pinned) if moved_on else source


def _open(storage: Storage, trust: bool) -> tuple[str, str, Contents]:
    if storage.is_local and not os.path.lexists(storage.uri):
        raise CheckpointError("there is no such file or directory; every node must see it under this path")
    folder, _, name = storage.uri.rpartition("/")
    parent = None if folder.endswith(":/") or not name else Storage(folder or "/")
    (parent or storage).check()
    if parent and parent.exists(name):
        if name not in (METADATA, MANIFEST):
            kind, contents = _open_files(partial(_region, parent), [name], trust)
            return kind, storage.uri, contents
        storage = parent
    if storage.exists(record_name(0)) or replay.read_summary(storage).length:
        commit = choose(open_run(storage), None)
        directory = storage.child(commit.directory)
        return "run", directory.uri, OwnContents(Checkpoint.open(directory, commit.checksum))
    files = storage.list()
    if MANIFEST in files and any(name == METADATA or name.endswith(".distcp") for name in files):
        return "checkpoint", storage.uri, OwnContents(Checkpoint.open(storage))
    if METADATA in files:
        kind = "lightning-sharded" if "meta.pt" in files else "dcp"
        return kind, storage.uri, StoredContents(dcp_items(storage, files, trust=trust))
    kind, contents = _open_files(partial(_region, storage), _weight_files(files), trust)
    return kind, storage.uri, contents


def _weight_files(files: Mapping[str, int]) -> list[str]:
    names = [name for name in files if "/" not in name and not name.startswith(".")]
    if standard := [name for name in _STANDARD if name in names]:
        return standard[:1]
    if len(indexes := [name for name in names if name.endswith(".safetensors.index.json")]) == 1:
        return indexes
    if safetensors := [name for name in names if name.endswith(".safetensors")]:
        return _with_siblings(safetensors)
    if len(saved := [name for name in names if name.endswith(TORCH_SUFFIXES)]) == 1:
        return saved
    if any(name.endswith(".distcp") for name in names):
        raise CheckpointError(f"it has shards but no {METADATA}: the save did not finish, or a copy left it out")
    inside = sorted(
        {name.rpartition("/")[0] for name in files if name.endswith((f"/{METADATA}", "/model.safetensors"))}
        | {name for name in files if name.endswith(TORCH_SUFFIXES)}
    )
    if inside:
        raise CheckpointError(f"it is not one checkpoint; name one of those in it, such as {', '.join(inside[-5:])}")
    raise CheckpointError(
        "it holds no run, DCP or Lightning checkpoint, torch.save file or safetensors"
        if files
        else "there is nothing there"
    )


def _with_siblings(names: list[str]) -> list[str]:
    """`names`, and the other files of a numbered set among them, so that one that is missing is noticed."""
    wanted = set(names)
    for stem, total in {match.groups() for match in map(_NUMBERED.fullmatch, names) if match}:
        first = 0 if f"{stem}-00000-of-{total}.safetensors" in names else 1
        wanted |= {f"{stem}-{number:05d}-of-{total}.safetensors" for number in range(first, first + int(total))}
    return sorted(wanted)


def _open_files(files: Files, names: Iterable[str], trust: bool) -> tuple[str, Contents]:
    """Single files that together hold one model, or the index that lists them."""
    names = list(names)
    index = _read_index(files(names[0])) if names[0].endswith(".index.json") else {}
    items: dict[Key, StoredTensor | StoredValue] = {}
    kind = "safetensors"
    for name in dict.fromkeys(index.values()) or names:
        region = files(name)
        found: Mapping[Key, StoredTensor | StoredValue]
        if name.endswith(".safetensors") or is_safetensors(region.part(0, min(region.size, 9)).read()):
            found = safetensors_items(region)
        else:
            found = tree_items(load_tree(region, trust=trust), name)
            kind = "lightning" if ("pytorch-lightning_version",) in found else "torch"
        for path, item in found.items():
            if index and index.get(dotted(path)) != name:
                continue
            if items.setdefault(path, item) is not item:
                raise CheckpointError(f"{dotted(path)} is in {name} and in another file; name the one to load")
    if missing := sorted(index.keys() - set(map(dotted, items))):
        raise CheckpointDamaged(f"{missing[0]} is not in {index[missing[0]]}, where {names[0]} says it is")
    return kind, StoredContents(items)


def _read_index(region: Region) -> dict[str, str]:
    try:
        weights = json.loads(region.part(0, min(region.size, _MAX_INDEX)).read())["weight_map"]
        if not weights or any("/" in file or "\\" in file for file in weights.values()):
            raise ValueError("it lists no files, or one in another directory")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointDamaged(f"{region.name} is not an index of weights: {error}") from error
    return weights


def _region(storage: Storage, name: str) -> Region:
    if not storage.exists(name):
        raise CheckpointDamaged(f"{name} is missing")
    return Region(storage, name, 0, storage.size(name))


def _open_hub(hub: HubModel, text: str, trust: bool) -> Source:
    with naming(text):
        first = hub.first_of(_STANDARD)
        if first is None:
            raise CheckpointError(
                "there is no such file or directory, and no weights under that name on the Hugging Face Hub "
                "(or in its cache, where HF_HUB_OFFLINE is set)"
            )

    def download(name: str) -> Region:
        if (path := hub.download(name)) is None:
            raise CheckpointError(f"{name} could not be downloaded; check the network")
        return _region(Storage(os.path.dirname(path)), name)

    @cache
    def contents() -> Contents:
        # A mistyped relative path reads as a Hub name too, whose owner must not get the trust that the path had.
        withheld = trust and hub.revision is None
        try:
            return _open_files(download, [first], trust and not withheld)[1]
        except CheckpointError as error:
            if withheld and "trust_pickles" in str(error):
                raise CheckpointError(f"{error}. A name on the Hub is trusted only as {text}@REVISION") from None
            raise

    return Source("hub", text, contents)


class OwnContents:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.entries: dict[Key, Entry] = dict(Stored.of(checkpoint).entries)
        if "world_size" in checkpoint.manifest.info and ("step",) in self.entries:
            # A run's extras may hold models and optimizers too, which are not the run's own.
            self.entries = {key: entry for key, entry in self.entries.items() if key[0] in ("model", "optimizer")}

    def read_into(self, targets: Mapping[Key, torch.Tensor]) -> None:
        self._checkpoint.read_into(targets, cast=True)

    def read(self, paths: Iterable[Key]) -> dict[Key, Any]:
        return self._checkpoint.read(list(paths))
