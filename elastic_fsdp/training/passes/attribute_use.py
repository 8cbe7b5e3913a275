"""Tells whether code reads what an earlier pass has left in modules' attributes."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.model.proxy import METADATA, operation_name

Slot = tuple[str, str]  # A module's path, and a name. A module is no key, since the hash of a metric changes.


class Accesses:
    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self.read: set[Slot] = set()  # Those that a pass has read before it set them.
        self.written: set[Slot] = set()
        self.paused = False
        self._modules = modules
        self._written_in_pass: set[Slot] = set()

    def next_pass(self) -> None:
        self._written_in_pass.clear()

    @contextmanager
    def watch(self, slots: Collection[Slot]) -> Iterator[None]:
        watched = {(id(self._modules[path]), name): (path, name) for path, name in slots}

        def getting(original: Any) -> Callable[..., Any]:
            def get(module: Any, name: str) -> Any:
                if (slot := watched.get((id(module), name))) and slot not in self._written_in_pass and not self.paused:
                    self.read.add(slot)
                return original(module, name)

            return get

        def setting(original: Any) -> Callable[..., Any]:
            def set_(module: Any, name: str, value: Any) -> None:
                if slot := watched.get((id(module), name)):
                    self._written_in_pass.add(slot)
                    self.written.add(slot)
                original(module, name, value)

            return set_

        with ExitStack() as stack:
            for kind in {type(self._modules[path]) for path, _ in slots}:
                stack.enter_context(patch.object(kind, "__getattribute__", getting(kind.__getattribute__)))
                stack.enter_context(patch.object(kind, "__setattr__", setting(kind.__setattr__)))
            yield


class _Unused(Tensor):
    """An ordinary tensor again after the first operation on its values."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation_name(func) not in METADATA:
            _unmark(tensors_in((args, kwargs)))
        with torch._C.DisableTorchFunctionSubclass():  # The documented way to go on to torch's own function.
            return func(*args, **(kwargs or {}))


@contextmanager
def unused_among(tensors: Mapping[Slot, list[Tensor]]) -> Iterator[set[Slot]]:
    """Collect the slots none of whose tensors meets an operation, however the code comes by them."""
    everything = [tensor for each in tensors.values() for tensor in each]
    for tensor in everything:
        if type(tensor) is Tensor:
            tensor.__class__ = _Unused
    unused: set[Slot] = set()
    try:
        yield unused
        unused.update(slot for slot, each in tensors.items() if all(type(tensor) is _Unused for tensor in each))
    finally:
        _unmark(everything)


def _unmark(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        if type(tensor) is _Unused:
            tensor.__class__ = Tensor  # type: ignore[assignment]
