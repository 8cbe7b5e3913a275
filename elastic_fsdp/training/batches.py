"""The tensors inside a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(value: Any, convert: Callable[[Any], Any], is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """`value` with its tensors converted, and the objects that `is_leaf` picks. Containers keep their types."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, MutableMapping):
        items = dict(value.items())
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return convert(value) if is_leaf and is_leaf(value) else value

    mapped = {key: map_tensors(item, convert, is_leaf) for key, item in items.items()}
    changed = {key: item for key, item in mapped.items() if item is not items[key]}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(mapped.values())  # A named tuple has `_make`.
    result = copy.copy(value)
    for key, item in changed.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # The dataclass may be frozen.
    return result


def tensors_in(value: Any) -> list[Tensor]:
    found = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch's tensors, and its objects that have a `to` method, without waiting for the device."""
    if device.type == "cpu":
        return batch

    def move(item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item.to(device)
        # A copy from pageable memory would wait for the previous micro-batch's kernels.
        if device.type == "cuda" and item.is_cpu and item.layout == torch.strided:
            item = item.contiguous().pin_memory()
        return item.to(device, non_blocking=True)

    return map_tensors(batch, move, is_leaf=lambda item: callable(getattr(item, "to", None)))
