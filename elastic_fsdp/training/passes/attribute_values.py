"""The values that modules keep in attributes: noticing that one has changed, and saving it as plain data."""

import random
import weakref
from collections import deque
from collections.abc import Collection
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from elastic_fsdp.training.batches import map_tensors, tensors_in

_MAX_ITEMS = 32  # Of a container, from each end, and of an object's fields, in which changes are looked for.
PLAIN = frozenset({bool, int, float, str, bytes, complex, type(None)})


def fingerprint(value: Any, live: Collection[int], depth: int = 3) -> Any:
    """Something that compares equal for as long as `value` is unchanged, as far as a quick look shows."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or id(value) in live or value.is_inference():
            return Tensor
        reference = weakref.ref(value)  # Unlike the tensor's own id, this one is not reused while it is held.
        return id(reference), value._version, reference  # Nothing public counts a tensor's changes.
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.flat[:_MAX_ITEMS].tobytes()
    if (state := _generator_state(value)) is not None:
        return state.numpy().tobytes() if isinstance(state, Tensor) else repr(state)
    if not depth or isinstance(value, nn.Module):
        return type(value)
    if isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        ends = items if len(items) <= _MAX_ITEMS else [*islice(items, _MAX_ITEMS), *islice(reversed(items), _MAX_ITEMS)]
        return len(items), [fingerprint(item, live, depth - 1) for item in ends]
    if isinstance(value, set):
        return len(value)
    return fingerprint(vars(value), live, depth) if _is_record(value) else type(value)


def _is_record(value: Any) -> bool:
    """Whether this is a small object of plain data, such as a schedule, and not a logger or a configuration."""
    fields = getattr(value, "__dict__", None)
    if type(fields) is not dict or not 0 < len(fields) <= _MAX_ITEMS:
        return False
    kinds = (Tensor, list, tuple, dict, set, deque, np.generic, torch.Generator, random.Random, np.random.Generator)
    return all(type(field) in PLAIN or isinstance(field, kinds) for field in fields.values())


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if type(value) is random.Random else None


def encode(value: Any) -> tuple[str, Any]:
    """`value` as its kind and plain data, for `decode`."""
    if (state := _generator_state(value)) is not None:
        return "generator", state
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "array", torch.tensor(value)
    if isinstance(value, deque):
        return "deque", (encode(list(value)), value.maxlen)
    if not isinstance(value, Tensor | nn.Module | dict) and _is_record(value):
        return "record", {name: encode(field) for name, field in vars(value).items()}
    kind = "on host" if all(tensor.is_cpu for tensor in tensors_in(value)) else "on device"
    return kind, map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True))


def decode(encoded: tuple[str, Any], built: Any, device: torch.device) -> Any:
    """The saved value. Where the recipe has `built` a mutable one, it is filled, since others may refer to it."""
    kind, data = encoded
    if kind == "array":
        return data.numpy()
    if kind == "deque":
        return deque(decode(data[0], None, device), data[1])
    if kind == "record":
        if built is not None:
            vars(built).update({name: decode(field, vars(built).get(name), device) for name, field in data.items()})
        return built
    if kind == "generator":
        if isinstance(data, Tensor):
            return (built or torch.Generator(device)).set_state(data)
        if isinstance(data, dict):
            built = built or np.random.default_rng()
            built.bit_generator.state = data
        else:
            built = built or random.Random()
            built.setstate(data)
        return built
    value = map_tensors(data, lambda tensor: tensor.to(device)) if kind == "on device" else data
    if isinstance(built, list) and isinstance(value, list):
        built[:] = value
    elif isinstance(built, dict) and isinstance(value, dict):
        built.clear()
        built.update(value)
    else:
        return value
    return built
