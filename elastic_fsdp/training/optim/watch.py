"""Watches the tensor operations of a trial step, and keeps them away from the model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.

from elastic_fsdp.checkpoint.outline import is_ordinary
from elastic_fsdp.distributed.dtensor import local


class Unfit(Exception):
    """Why an optimizer cannot run in the way that is being tried, as the rest of a sentence that begins with "it"."""


class ModelTensors:
    """Contains a model's parameters and buffers, and all views of them."""

    def __init__(self, model: nn.Module) -> None:
        storages = (storage_of(tensor) for tensor in (*model.parameters(), *model.buffers()))
        self._storages = {id(storage): storage for storage in storages if storage is not None}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(storage_of(tensor)) in self._storages


class Watch(TorchDispatchMode):
    """A step may reach the model through a global or a closure, which no copy of the optimizer replaces."""

    def __init__(self, model: ModelTensors, *, sharded: bool) -> None:
        super().__init__()
        self.reduces = False  # Whether a result was made of several shards, so that its rounding depends on the cuts.
        self._model = model
        self._sharded = sharded

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = operands(*args, *kwargs.values())
        if "c10d" in func.namespace:
            self.reduces = True
            if not self._sharded:
                raise Unfit("calls collectives of its own")
        if any(tensor in self._model for tensor in inputs):
            if not self._sharded:
                raise Unfit("uses tensors of the model other than through its groups")
            if written := written_by(func, args, kwargs):
                return written[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        if any(map(is_cut, inputs)):
            outputs = operands(result)
            if func.__name__.startswith("_foreach_"):  # Its list may have replicated parameters among the others.
                outputs = [output for output, first in zip(outputs, inputs, strict=False) if is_cut(first)]
            outputs = [tensor for tensor in outputs if tensor.is_floating_point()]
            self.reduces |= reads_values(func) and not all(map(is_cut, outputs))
        return result


def operands(*values: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results, which lie at most in a list."""
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else (value,)))
    return [item for item in items if isinstance(item, Tensor)]


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that an operation changes in place."""
    declared = func._schema.arguments  # Only the private name has the signature.
    values = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return operands(*(values.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write))


def reads_values(func: Any) -> bool:
    """False for operations such as `zeros_like` and `new_ones`, which look only at the form of a tensor."""
    name = func.__name__.partition(".")[0]
    return not (name.endswith("_like") or name.startswith("new_"))


def is_cut(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.placements[-1].is_shard()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    shard = local(tensor)
    return shard.untyped_storage() if is_ordinary(shard) and shard.layout == torch.strided else None
