"""Small descriptions of samples, which another machine's rounding and another path to the files leave alike."""

import dataclasses
import hashlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

MAX_FIELDS = 16
_MAX_DEPTH = 6  # Of containers within a sample.
_PATH = re.compile(r"(\w+://|/|~/|\.\.?/)[^\n]*|[^\s]+/[^\s]+\.\w+")

Summary = str | list[float]


def summarize(sample: Any) -> dict[str, Summary]:
    """Describe a sample's first fields, by name, as JSON."""
    fields = islice(_walk("sample", sample, _MAX_DEPTH), MAX_FIELDS)
    return {name: short_hash(data) if isinstance(data, bytes) else _summarize_numbers(data) for name, data in fields}


def checksums(sample: Any) -> tuple[int, int]:
    """Quick hashes of the same fields: of those that no machine changes, and of those that another may round."""
    fixed, rounded = xxhash.xxh3_64(), xxhash.xxh3_64()
    for _, data in islice(_walk("sample", sample, _MAX_DEPTH), MAX_FIELDS):
        if isinstance(data, bytes):
            fixed.update(data)
        else:
            rounded.update(np.ascontiguousarray(data).data)
    return fixed.intdigest() >> 33, rounded.intdigest() >> 33


def _walk(name: str, value: Any, depth: int) -> Iterator[tuple[str, bytes | np.ndarray]]:
    """Yield each field as bytes, or as an array where another CPU or library may round it otherwise."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        # Of a file's name, only the last part stays the same when the data moves.
        text = value.rpartition("/")[2] if _PATH.fullmatch(value) else value
        yield name, text.encode(errors="replace")
    elif isinstance(value, bytes | bytearray):
        yield name, bytes(value)
    elif (numbers := _as_numbers(value)) is not None:
        # Bytes are often decoded images, which differ slightly between decoders.
        rounded = numbers.dtype.kind == "f" or (numbers.dtype == np.uint8 and numbers.ndim > 1)
        yield name, numbers if rounded else numbers.astype("<i8").tobytes()
    elif depth:
        for suffix, part in islice(_parts(value), 4 * MAX_FIELDS):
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
        if not value or not all(issubclass(kind, int | float | np.number) for kind in set(map(type, value))):
            return None
    elif not isinstance(value, int | float) and not hasattr(value, "__array_interface__"):
        return None
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag])
    return array if array.dtype.kind in "biuf" else None


def _summarize_numbers(array: np.ndarray) -> Summary:
    flat = np.nan_to_num(array.astype(np.float64).ravel(), posinf=0, neginf=0).clip(-1e100, 1e100)
    mean = flat.sum() / max(flat.size, 1)
    centred = flat - mean
    places = np.arange(1, flat.size + 1)
    projections = [(centred * np.sin(places * rate)).sum() for rate in (1.0, 0.37)]
    sums = [np.linalg.norm(centred), mean * math.sqrt(flat.size), *projections]
    return [flat.size, *(float(f"{value:.6g}") for value in sums)]


def alike(a: Summary | None, b: Summary | None) -> bool:
    if not isinstance(a, list) or not isinstance(b, list):
        return a == b
    # A summary of floats begins with their number, spread and scaled mean.
    tolerance = 0.02 * max(a[1], b[1]) + 1e-4 * abs(a[2]) + 1e-5
    return a[0] == b[0] and all(math.isclose(x, y, abs_tol=tolerance) for x, y in zip(a, b, strict=True))


def short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
