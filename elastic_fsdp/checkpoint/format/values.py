"""Opaque values: whatever in a state is not a tensor. Loading one runs no code."""

import copy
import io
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from elastic_fsdp.checkpoint.format import dcp_frames
from elastic_fsdp.errors import CheckpointError

MAX_VALUE_BYTES = 2 << 30
_SCALARS = (bool, float, str, type(None))
_ADVICE = "keep to tensors, numbers, strings, lists and dicts"


@dataclass(frozen=True)
class Owned:
    """Marks a plain tensor or a value in a state that this rank alone has, and so writes."""

    value: Any


def dump(name: str, value: Any, checked: bytes | None = None) -> bytes:
    """`value` as a `torch.save` file that `load` accepts. `checked` is one that it is known to accept."""
    try:
        return _dump(name, value, checked)
    except CheckpointError:
        # A schedule that calls np.cos leaves a NumPy number in the optimizer, perhaps only after warming up.
        with suppress(RecursionError):
            return _dump(name, _without_numpy(value), checked)
        raise


def map_items(value: Any, convert: Callable[[Any], Any]) -> Any:
    """A dict, list or tuple like `value`, with its items converted. Anything else comes back as it is."""
    if isinstance(value, dict):
        mapped = copy.copy(value)
        for key, item in value.items():
            mapped[key] = convert(item)
        return mapped
    return type(value)(map(convert, value)) if type(value) in (list, tuple) else value


def _without_numpy(value: Any) -> Any:
    return value.item() if isinstance(value, np.number | np.bool_) else map_items(value, _without_numpy)


def _dump(name: str, value: Any, checked: bytes | None) -> bytes:
    if type(value) in _SCALARS or (type(value) is int and value.bit_length() < 1024):
        return dcp_frames.around_pickle(pickle.dumps(value, 2))
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
    except Exception as error:
        raise CheckpointError(f"{name} cannot be saved ({error}); {_ADVICE}") from None
    data = buffer.getvalue()
    if data != checked:
        check(name, data)
    return data


def check(name: str, data: bytes) -> None:
    """Refuse now what could not be loaded later."""
    if len(data) > MAX_VALUE_BYTES:
        raise CheckpointError(f"{name} takes more than 2 GiB; give each of its tensors a key of its own")
    if _holds_dtensor(load(name, data), set()):
        raise CheckpointError(
            f"{name} holds a DTensor, of which only one rank's part would be saved; give it a key of its own"
        )


def load(name: str, data: bytes | memoryview) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a {culprit[1]}" if culprit else str(error).strip().partition("\n")[0][:200]
        raise CheckpointError(f"{name} cannot be loaded without running code ({cause}); {_ADVICE}") from None


def _holds_dtensor(value: Any, seen: set[int]) -> bool:
    if isinstance(value, torch.Tensor):
        return hasattr(value, "placements")
    if not isinstance(value, dict | list | tuple | set) or id(value) in seen:
        return False
    seen.add(id(value))
    return any(_holds_dtensor(item, seen) for item in (value.values() if isinstance(value, dict) else value))
