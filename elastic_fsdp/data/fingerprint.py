"""Building and checking a recipe's dataset, and telling on resume whether it is still the same data."""

import dataclasses
import hashlib
import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from elastic_fsdp.data.order import groups_of
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError

VERSION = 1
_PROBES = 12  # Evenly spaced samples that a fingerprint describes.
_FETCHES = 3  # Of each one, to find the fields that are random.
_MAX_FIELDS = 16
_MAX_DEPTH = 6  # Of containers within a sample.
_PATH = re.compile(r"(\w+://|/|~/|\.\.?/)[^\n]*|[^\s]+/[^\s]+\.\w+")
_log = logging.getLogger("elastic_fsdp")

Summary = str | list[float]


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
    names = list(dict.fromkeys(name for sample in fetches[0] for name in sample))[:_MAX_FIELDS]
    samples = {}
    unrepeatable = []
    for name in names:
        first, *others = ([sample.get(name) for sample in fetch] for fetch in fetches)
        if all(all(map(_alike, first, other)) for other in others):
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
        "groups": _digest(repr((groups.window, groups.sizes)).encode()) if groups else None,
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
            changed = [index for index, before, now in pairs if not _alike(before, now)]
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
    return dict(islice(_walk("sample", sample, _MAX_DEPTH), _MAX_FIELDS))


def _walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, Summary]]:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        # Of a file's name, only the last part stays the same when the data moves.
        text = value.rpartition("/")[2] if _PATH.fullmatch(value) else value
        yield name, _digest(text.encode(errors="replace"))
    elif isinstance(value, bytes | bytearray):
        yield name, _digest(bytes(value))
    elif (numbers := _as_numbers(value)) is not None:
        yield name, _summarize(numbers)
    elif depth:
        for suffix, part in islice(_parts(value), 4 * _MAX_FIELDS):
            yield from _walk(name + suffix, part, depth - 1)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a container holds. Other objects are passed over: nothing says which of their state is data."""
    if isinstance(value, Mapping):
        keys = [key for key in value if isinstance(key, str | int)]
        yield from ((f"[{key!r}]", value[key]) for key in sorted(keys, key=str))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from ((f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))


def _as_numbers(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            return None
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    elif isinstance(value, list):
        if not value or not all(isinstance(item, int | float | np.number) for item in value):
            return None
    elif not isinstance(value, int | float) and not hasattr(value, "__array_interface__"):
        return None
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag])
    return array if array.dtype.kind in "biuf" else None


def _summarize(array: np.ndarray) -> Summary:
    """Describe integers by a hash, and floats by sums, since another CPU or library may round them otherwise."""
    # Bytes are often decoded images, which differ slightly between decoders.
    if array.dtype.kind != "f" and not (array.dtype == np.uint8 and array.ndim > 1):
        return _digest(array.astype("<i8").tobytes())
    flat = np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0).clip(-1e100, 1e100)
    mean = flat.sum() / max(flat.size, 1)
    centred = flat - mean
    places = np.arange(1, flat.size + 1)
    projections = [(centred * np.sin(places * rate)).sum() for rate in (1.0, 0.37)]
    sums = [np.linalg.norm(centred), mean * math.sqrt(flat.size), *projections]
    return [flat.size, *(float(f"{value:.6g}") for value in sums)]


def _alike(a: Summary | None, b: Summary | None) -> bool:
    if not isinstance(a, list) or not isinstance(b, list):
        return a == b
    # A summary of floats begins with their number, spread and scaled mean.
    tolerance = 0.02 * max(a[1], b[1]) + 1e-4 * abs(a[2]) + 1e-5
    return a[0] == b[0] and all(math.isclose(x, y, abs_tol=tolerance) for x, y in zip(a, b, strict=True))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
