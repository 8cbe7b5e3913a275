"""Building and checking a recipe's dataset, and telling on resume whether it is still the same data."""

import logging
import os
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from elastic_fsdp.data.order import groups_of
from elastic_fsdp.data.summaries import MAX_FIELDS, Summary, alike, short_hash, summarize
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError

VERSION = 1
_PROBES = 12  # Evenly spaced samples that a fingerprint describes.
_FETCHES = 3  # Of each one, to find the fields that are random.
_log = logging.getLogger("elastic_fsdp")


def build_dataset(factory: Callable[[], Any], seed: int, name: str) -> Any:
    """Call the recipe's field `name`, "data" or "eval_data", and refuse a result that cannot be read by index."""
    # Both get the same seed everywhere, so that each can take its own part of one random split.
    with seeded(seed, 0, 0, "dataset"):
        dataset = factory()
    kind = type(dataset)
    found = f"Recipe.{name} returned a {kind.__name__}"
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise DataError(f"{found}; return its dataset instead, and pass its collate_fn as Recipe.collate")
    if isinstance(dataset, str | bytes | os.PathLike):
        raise DataError(f"{found}; return the samples, for example ParquetDataset(path)")
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        keys = ", ".join(map(repr, islice(dataset, 5)))
        raise DataError(f"{found} with the keys {keys}; return one split, whose samples are numbered from 0")
    indexed = hasattr(kind, "__len__") and hasattr(kind, "__getitem__")
    if isinstance(dataset, IterableDataset) or (not indexed and hasattr(kind, "__iter__")):
        raise DataError(
            f"{found}, which can only be iterated. Resuming on another number of workers needs to fetch any "
            "sample by its index; return something with __len__ and __getitem__, such as a ParquetDataset "
            "or a Hugging Face dataset loaded without streaming=True"
        )
    if not indexed:
        raise DataError(f"{found}; return something with __len__ and __getitem__")
    if len(dataset) == 0:
        raise DataError(f"{found} with no samples; check its path and its filters")
    return dataset


def fingerprint(dataset: Any) -> dict[str, Any]:
    """Return a small JSON description of the samples, which does not depend on where they are kept."""
    groups = groups_of(dataset)
    # Each further group would cost a large read, and content_digest covers other parts.
    probed_length = next(filter(None, groups.sizes)) if groups else len(dataset)
    indices = sorted({(probed_length - 1) * probe // (_PROBES - 1) for probe in range(_PROBES)})
    fetches = [[_fields(dataset, index) for index in indices] for _ in range(_FETCHES)]
    names = list(dict.fromkeys(name for sample in fetches[0] for name in sample))[:MAX_FIELDS]
    samples = {}
    unrepeatable = []
    for name in names:
        first, *others = ([sample.get(name) for sample in fetch] for fetch in fetches)
        if all(all(map(alike, first, other)) for other in others):
            samples[name] = first
        else:
            unrepeatable.append(name)
    if unrepeatable:
        _log.warning(
            "%s differs between fetches of the same sample with the same seed, so the run cannot be repeated "
            "to the bit. Draw random numbers from the global generators of torch, NumPy or random",
            ", ".join(unrepeatable),
        )
    digest = getattr(type(dataset), "content_digest", None)
    return {
        "version": VERSION,
        "length": len(dataset),
        "content": digest(dataset) if digest else None,
        "groups": short_hash(repr((groups.window, groups.sizes)).encode()) if groups else None,
        "indices": indices,
        "samples": samples,
    }


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a line for each way in which two fingerprints differ."""
    if saved["length"] != current["length"]:
        return [f"the data had {saved['length']:,} samples, and now has {current['length']:,}"]
    if saved["version"] != current["version"]:
        return []
    found = []
    if saved["groups"] != current["groups"]:
        found.append("the data is cut into other row groups, which changes the order of the shuffle")
    if saved.get("set_epoch") not in (None, current.get("set_epoch")):
        found.append(f"the dataset {'no longer' if saved['set_epoch'] else 'now'} has set_epoch")
    if saved["content"] and current["content"] and saved["content"] != current["content"]:
        found.append("the data has as many samples as before, but other content")
    elif saved["indices"] == current["indices"]:
        for name in saved["samples"].keys() & current["samples"].keys():
            pairs = zip(saved["indices"], saved["samples"][name], current["samples"][name], strict=True)
            changed = [index for index, before, now in pairs if not alike(before, now)]
            if changed:
                found.append(
                    f"{name} has changed in {len(changed)} of the {len(saved['indices'])} samples compared, "
                    f"first at index {changed[0]}"
                )
    return sorted(found)


def _fields(dataset: Any, index: int) -> dict[str, Summary]:
    # Under a fixed seed, augmentation is repeatable, so augmented data can be compared like any other.
    with seeded(0, 0, index, "fingerprint"):
        sample = dataset[index]
    return summarize(sample)
