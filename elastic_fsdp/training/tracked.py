"""What a training function has given to `job.track`, sorted by how it is saved."""

import functools
import gc
import random
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.optim.attributes import Parts, is_optimizer
from elastic_fsdp.training.optim.schedule import Schedule

_IN_PLACE = "__in_place__"  # In a dict's state, the keys whose items the loop has not replaced.


@dataclass
class _Adapter:
    state_dict: Callable[[], Any]
    load_state_dict: Callable[[Any], Any]


class _Dict:
    """An item that the loop has only changed is restored in place, since a variable may refer to it too."""

    def __init__(self, mapping: MutableMapping[Any, Any]) -> None:
        self._mapping = mapping
        self._first = {key: (item, saver) for key, item in mapping.items() if (saver := _saved_by(item)) is not None}

    def state_dict(self) -> dict[Any, Any]:
        self._first = {key: pair for key, pair in self._first.items() if self._mapping.get(key) is pair[0]}
        inner = {key: saver.state_dict() for key, (_, saver) in self._first.items()}
        return dict(self._mapping) | inner | ({_IN_PLACE: list(inner)} if inner else {})

    def load_state_dict(self, saved: Mapping[Any, Any]) -> None:
        items = dict(saved)
        for key in items.pop(_IN_PLACE, ()):
            if key in self._first:
                items[key], saver = self._first[key]
                saver.load_state_dict(saved[key])
        _refill(self._mapping, items)


class Tracked:
    def __init__(self) -> None:
        self._objects: dict[str, Any] = {}
        self._strays: list[tuple[LRScheduler, Any]] = []  # Schedulers that nothing saves, with their `last_epoch`.

    def add(self, objects: Mapping[str, Any], models: list[nn.Module]) -> None:
        sharded = {module for model in models for module in model.modules()}
        for name, value in objects.items():
            if self._objects.get(name, value) is not value:
                raise RecipeError(f"job.track was given two objects named {name}; give each its own name")
            if isinstance(value, nn.Module) and value in sharded:
                continue  # It is saved already.
            if not is_optimizer(value) and _saved_by(value) is None:
                raise RecipeError(
                    f"job.track cannot restore {name}, a {type(value).__name__}, in place. Give it an object with "
                    "state_dict and load_state_dict, a tensor, a list, a random generator, or a dict such as "
                    f"{{{name!r}: {name}}}, whose item the loop then uses in the place of the variable"
                )
            items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
            if any(is_optimizer(item) or isinstance(item, LRScheduler) for item in items):
                raise RecipeError(f"job.track takes each optimizer and scheduler by its own name, not inside {name}")
            if not any(value is known for known in self._objects.values()):
                self._objects[name] = value

    @property
    def optimizers(self) -> list[Any]:
        """Without those that another one wraps."""
        found = [each for each in self._objects.values() if is_optimizer(each)]
        inner = {id(part) for each in found for part in Parts(each).by_path.values() if part is not each}
        return [each for each in found if id(each) not in inner]

    def schedule_of(self, optimizer: Any) -> Schedule | None:
        scheduler = self._scheduler_of(optimizer)
        return None if scheduler is None else Schedule(scheduler, optimizer, by_loop=True)

    def extras(self, models: list[nn.Module]) -> dict[str, Any]:
        """All but the sharded models, the optimizers and the first scheduler of each."""
        others = {id(self._scheduler_of(each)) for each in self.optimizers} | set(map(id, models))
        return {
            name: _saved_by(value)
            for name, value in self._objects.items()
            if not is_optimizer(value) and id(value) not in others
        }

    def find_strays(self) -> None:
        """Look for schedulers of the optimizers that were not tracked. Only they know their optimizer."""
        held = [
            *self._objects.values(),
            *(v for o in self._objects.values() for v in getattr(o, "__dict__", {}).values()),
        ]
        saved = {id(part) for each in held if isinstance(each, LRScheduler) for part in _with_parts(each)}
        optimizers = set(map(id, self._objects.values()))
        self._strays = [
            (each, getattr(each, "last_epoch", None))
            for each in gc.get_objects()
            if issubclass(type(each), LRScheduler) and id(each) not in saved
            if id(getattr(each, "optimizer", None)) in optimizers
        ]

    def refuse_strays(self) -> None:
        for scheduler, epoch in self._strays:
            if getattr(scheduler, "last_epoch", None) != epoch:
                raise RecipeError(
                    f"the loop steps a {type(scheduler).__name__} that was never tracked, so a resume would start its "
                    "schedule again. Pass it to job.track(scheduler=...), before job.steps"
                )

    def _scheduler_of(self, optimizer: Any) -> Any:
        parts = Parts(optimizer).by_path.values()
        schedulers = [
            each
            for each in self._objects.values()
            if callable(getattr(each, "step", None)) and not is_optimizer(each) and not isinstance(each, nn.Module)
            if any(getattr(each, "optimizer", None) is part for part in parts)
            if isinstance(each, LRScheduler) or "sched" in type(each).__module__
        ]
        return schedulers[0] if schedulers else None


def _with_parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in _with_parts(inner))]


def _saved_by(value: Any) -> Any:
    """An object whose `state_dict` and `load_state_dict` stand for `value`, or None."""
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value
    if isinstance(value, torch.Generator):
        return _Adapter(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _Adapter(value.getstate, value.setstate)
    if isinstance(value, np.random.Generator):
        return _Adapter(lambda: value.bit_generator.state, functools.partial(setattr, value.bit_generator, "state"))
    if isinstance(value, Tensor):
        return _Adapter(lambda: value, functools.partial(_copy_into, value))
    if isinstance(value, list | deque | set):
        return _Adapter(lambda: set(value) if isinstance(value, set) else [*value], functools.partial(_refill, value))
    return _Dict(value) if isinstance(value, MutableMapping) else None


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    container.extend(saved) if isinstance(container, list | deque) else container.update(saved)


def _copy_into(tensor: Tensor, saved: Tensor) -> None:
    if tensor.shape != saved.shape and not isinstance(tensor, DTensor):
        tensor.data = saved.to(tensor)
    else:
        tensor.detach().copy_(saved)
