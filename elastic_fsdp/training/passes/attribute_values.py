"""The values that modules keep in attributes: noticing that one has changed, and saving it as plain data."""

import argparse
import copy
import ctypes
import enum
import random
import sys
import weakref
from collections import deque
from collections.abc import Collection, Mapping
from itertools import chain, islice
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from elastic_fsdp.checkpoint.format.values import map_items
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.training.batches import map_tensors, tensors_in

_MAX_ITEMS = 32  # Of a container, from each end, and of an object's fields, in which changes are looked for.
_MAX_ELEMENTS = 1024  # Of an array, or a tensor on the host, whose values are compared.
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
PLAIN = frozenset({bool, int, float, str, bytes, complex, type(None)})
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DATA = (Tensor, list, tuple, dict, set, deque, np.generic, np.ndarray, *_GENERATORS)
_CONSTANTS = (torch.dtype, torch.device, enum.Enum)
_ARRAY = "__array__"  # A dict with this key stands for an array inside a container.


class _Helper(NamedTuple):
    """The fingerprint of a helper object."""

    kind: type
    fields: dict[str, Any]


class Fingerprinter:
    """Takes the fingerprints of all attributes and buffers of some modules, by the module's path and their name."""

    def __init__(self, modules: Mapping[str, nn.Module], live: Collection[int]) -> None:
        self._attributes = {path: vars(module) for path, module in modules.items()}
        self._live = live
        self._sort()

    def take(self) -> dict[tuple[str, str], Any]:
        # It runs twice a step, and most steps assign to no attribute.
        if self._identities() != self._sorted:
            self._sort()
        found = dict(self._plain)
        shared: dict[int, Any] = {}  # Many modules may hold one configuration.
        for slot, table in self._others.items():
            value = table[slot[1]]
            if id(value) not in shared:
                shared[id(value)] = fingerprint(value, self._live)
            found[slot] = shared[id(value)]
        return found

    def _identities(self) -> list[int]:
        return list(map(id, chain(*self._tables, *map(dict.values, self._tables))))

    def _sort(self) -> None:
        self._tables = [table for each in self._attributes.values() for table in (each, each["_buffers"])]
        self._sorted = self._identities()
        self._plain: dict[tuple[str, str], Any] = {}  # Held here, so their ids are not used again.
        self._others: dict[tuple[str, str], dict[str, Any]] = {}  # Where each is. A tensor must not be kept alive.
        for path, attributes in self._attributes.items():
            for table in (attributes, attributes["_buffers"]):
                for name in table.keys() - MODULE_INTERNALS:
                    if type(table[name]) in PLAIN:
                        self._plain[path, name] = table[name]
                    else:
                        self._others[path, name] = table


def fingerprint(value: Any, live: Collection[int], depth: int = 3) -> Any:
    """Something that compares equal for as long as `value` is unchanged, as far as a quick look shows."""
    if type(value) in PLAIN:
        return value
    if isinstance(value, Tensor):
        if isinstance(value, nn.Parameter) or id(value) in live or value.is_inference():
            return Tensor
        reference = weakref.ref(value)  # Unlike the tensor's own id, this one is not reused while it is held.
        return id(reference), value._version, _memory(value), reference  # Nothing public counts a tensor's changes.
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.flat[:: 1 + value.size // _MAX_ELEMENTS].tobytes()
    if isinstance(value, _GENERATORS):
        state = _generator_state(value)
        return state.numpy().tobytes() if isinstance(state, Tensor) else repr(state)
    if not depth or isinstance(value, nn.Module):
        return type(value)
    if isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        ends = items if len(items) <= _MAX_ITEMS else [*islice(items, _MAX_ITEMS), *islice(reversed(items), _MAX_ITEMS)]
        return len(items), [fingerprint(item, live, depth - 1) for item in ends]
    if isinstance(value, set):
        return len(value)
    if is_helper(value):
        return _Helper(type(value), {name: fingerprint(field, live, depth - 1) for name, field in vars(value).items()})
    return type(value)


def _memory(tensor: Tensor) -> Any:
    """Where a tensor lies, and on the host its first values. A write through `.data` leaves its version alone."""
    if type(tensor) is not Tensor or tensor.requires_grad or not has_memory(tensor):
        return None
    if not (tensor.is_cpu and tensor.is_contiguous()):
        return tensor.data_ptr()
    return tensor.data_ptr(), ctypes.string_at(tensor.data_ptr(), min(tensor.numel(), _MAX_ELEMENTS) * tensor.itemsize)


def has_memory(tensor: Tensor) -> bool:
    """False for a view of a parameter that FSDP has freed, and for tensors that never have memory of their own."""
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def is_helper(value: Any, depth: int = 2) -> bool:
    """Whether this is a small object of data and functions, such as a schedule, and not a logger or a client."""
    fields = getattr(value, "__dict__", None)
    if (
        type(fields) is not dict
        or not 0 < len(fields) <= _MAX_ITEMS
        or isinstance(value, (nn.Module, *_DATA, enum.Enum))
    ):
        return False
    origin = type(value).__module__
    if origin.partition(".")[0] in sys.stdlib_module_names or origin.startswith("torch.distributed."):
        return isinstance(value, SimpleNamespace | argparse.Namespace)
    return all(
        _is_data(field) or callable(field) or isinstance(field, _CONSTANTS) or (depth and is_helper(field, depth - 1))
        for field in fields.values()
    )


def _is_data(value: Any) -> bool:
    return type(value) in PLAIN or isinstance(value, _DATA)


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return [part.tolist() if isinstance(part, np.ndarray) else part for part in value.get_state()]
    return None if isinstance(value, random.SystemRandom) else value.getstate()


def copy_data(value: Any) -> Any:
    """A copy of a generator, an array or a container, whose items are shared. Anything else comes back as it is."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if isinstance(value, (np.ndarray, *_GENERATORS)) and not isinstance(value, random.SystemRandom):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, list | dict | set | deque) else value


def encode(value: Any, built: Any = None) -> tuple[str, Any]:
    """`value` as its kind and plain data, for `decode`. `built` is the fingerprint of what the recipe puts there."""
    if isinstance(value, _GENERATORS):
        return "generator", _generator_state(value)
    if _is_array(value):
        return "array", torch.tensor(value)
    if isinstance(value, deque):
        return "deque", (encode(list(value)), value.maxlen)
    if isinstance(value, torch.device) and value.type != "cpu":
        return "device", None  # Each worker has its own.
    if is_helper(value):
        if not isinstance(built, _Helper) or built.kind is not type(value):
            raise CheckpointError(f"a {type(value).__name__} is made only after the model is built")
        fields = {name: field for name, field in vars(value).items() if _is_data(field) or is_helper(field)}
        return "record", {name: encode(field, built.fields.get(name)) for name, field in fields.items()}
    tensors = tensors_in(value)
    if not all(has_memory(tensor) for tensor in tensors if tensor.numel() and tensor.layout == torch.strided):
        raise CheckpointError("they refer to parameters")
    kind = "on host" if all(tensor.is_cpu for tensor in tensors) else "on device"
    return kind, mark_arrays(map_tensors(value, lambda tensor: tensor.detach().to("cpu", copy=True)))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def mark_arrays(value: Any) -> Any:
    """`value` with tensors for the arrays in its containers, such as a list of predictions."""
    if _is_array(value):
        return value
    return map_tensors(value, lambda x: {_ARRAY: torch.from_numpy(x.copy())} if _is_array(x) else x, _is_array)


def _with_arrays(value: Any) -> Any:
    return value[_ARRAY].numpy() if type(value) is dict and _ARRAY in value else map_items(value, _with_arrays)


def decode(encoded: tuple[str, Any], built: Any, device: torch.device) -> Any:
    """The saved value. Where the recipe has `built` a mutable one, it is filled, since others may refer to it."""
    kind, data = encoded
    if kind == "array":
        return data.numpy()
    if kind == "deque":
        return deque(decode(data[0], None, device), data[1])
    if kind == "device":
        return device
    if kind == "record":
        if built is not None:
            vars(built).update({name: decode(field, vars(built).get(name), device) for name, field in data.items()})
        return built
    if kind == "generator":
        return _set_generator(built, data, device)
    data = _with_arrays(data)
    value = map_tensors(data, lambda tensor: tensor.to(device)) if kind == "on device" else data
    if isinstance(built, list) and isinstance(value, list):
        built[:] = value
    elif isinstance(built, dict) and isinstance(value, dict):
        built.clear()
        built.update(value)
    else:
        return value
    return built


def _set_generator(built: Any, state: Any, device: torch.device) -> Any:
    if isinstance(state, Tensor):
        on_host = state.numel() == torch.Generator().get_state().numel()
        return (built or torch.Generator("cpu" if on_host else device)).set_state(state)
    if isinstance(state, dict):
        built = built or np.random.default_rng()
        built.bit_generator.state = state
    elif isinstance(state, list):
        built = built or np.random.RandomState()
        built.set_state(tuple(state))
    elif state is None:
        return random.SystemRandom()
    else:
        built = built or random.Random()
        built.setstate(state)
    return built
