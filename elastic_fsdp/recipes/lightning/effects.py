"""What a micro-batch leaves behind in a module: its logs, and what it adds to metrics and lists.

Micro-batches run side by side, and some are fillers. So each one's additions are taken out of the module, and every
worker then makes those of all real ones, in their order. The module ends up as it would on one device, and any
worker's copy can be saved in the middle of an epoch.
"""

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from elastic_fsdp.recipes.lightning.hooks import base_of
from elastic_fsdp.recipes.lightning.logs import Entry
from elastic_fsdp.training.batches import map_tensors
from elastic_fsdp.training.passes.attribute_values import MODULE_INTERNALS, fingerprint
from elastic_fsdp.training.passes.torch_metrics import kept_whole

_MERGE = {"dim_zero_sum": operator.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}
_MAX_KEYS = 256  # A larger dict is a table, such as a vocabulary, and is not searched in every pass.
_Place = tuple[str, str, Any]  # A module's path, its attribute, and the key in that if it is a dict, or else None.


@dataclass
class Effects:
    """Those of a micro-batch, or of a hook."""

    entries: list[Entry] = field(default_factory=list)
    samples: list[tuple[str, str, Any]] = field(default_factory=list)  # A method of the job, and its arguments.
    notices: list[str] = field(default_factory=list)
    should_stop: bool = False
    actions: list[Any] = field(default_factory=list)
    output: Any = None
    states: dict[str, dict[str, Any]] = field(default_factory=dict)  # Of metrics that have seen only this micro-batch.
    calls: list[tuple[str, str, Any, Any]] = field(default_factory=list)  # Of metrics whose states cannot be merged.
    items: dict[_Place, list[Any]] = field(default_factory=dict)


class Accumulators:
    """A module's torchmetrics objects, and the lists in its attributes. Nothing public splits a metric's state."""

    def __init__(self, module: nn.Module) -> None:
        import torchmetrics  # It comes with Lightning.

        everything = dict(module.named_modules())
        self.owners: dict[str, Any] = {path: each for path, each in everything.items() if base_of(each)}
        self.metrics: dict[str, Any] = {
            p: each for p, each in everything.items() if isinstance(each, torchmetrics.Metric)
        }
        self.paths = {id(metric): path for path, metric in self.metrics.items()}
        self._replayed: set[str] = set()
        for metric in self.metrics.values():
            metric.distributed_available_fn = kept_whole
            family = [self.paths[id(each)] for each in metric.modules() if id(each) in self.paths]
            if len(family) > 1 or not _can_merge(metric):
                self._replayed.update(family)
        for each in everything.values():
            if isinstance(each, torchmetrics.MetricCollection):
                # It would let metrics share their states if those happen to be equal on a worker's first micro-batch.
                vars(each).update(_enable_compute_groups=False, _groups_checked=False, _groups={})
        self._depth = 0

    @contextmanager
    def taking(self, effects: Effects, *, validating: bool) -> Iterator[None]:
        """Run one micro-batch. What it has added is in `effects` afterwards, and no longer in the module."""
        marks = self._fingerprints() if validating else {}  # In training, the engine looks for other changes.
        lengths = {place: (each, len(each)) for place, each in self._lists()}
        before = {path: dict(vars(metric)) for path, metric in self.metrics.items()}
        begun: set[str] = set()
        for path, metric in self.metrics.items():
            for name in ("update", "forward", "compute", "reset"):
                vars(metric)[name] = functools.partial(self._call, path, name, getattr(metric, name), begun, effects)
        yield
        for path, metric in self.metrics.items():
            if path in begun - self._replayed and metric.update_called:
                effects.states[path] = metric.metric_state
            vars(metric).clear()
            vars(metric).update(before[path])
        for place, each in self._lists():
            # A list that has replaced another is the micro-batch's own. One under a new key is a defaultdict's.
            old, length = lengths.get(place, (None if place[2] is None else each, 0))
            if old is each and len(each) > length:
                effects.items[place] = each[length:]
                del each[length:]
        effects.notices += [
            f"validation changes {name} in its micro-batches, so each worker's copy sees only that worker's own. To "
            "have those of all, append to a list in the module, or use a torchmetrics Metric"
            for name, mark in (self._fingerprints() if validating else {}).items()
            if [marks.get(name)] != [mark]
        ]

    def apply(self, effects: Effects) -> None:
        for path, states in effects.states.items():
            metric = self.metrics[path]
            for name, added in states.items():
                if isinstance(added, list):
                    getattr(metric, name).extend(added)
                else:
                    setattr(metric, name, _MERGE[metric._reductions[name].__name__](getattr(metric, name), added))
            metric._update_count += 1
            metric._computed = None
        for path, name, args, kwargs in effects.calls:
            getattr(self.metrics[path], name)(*args, **kwargs)
        for (path, name, key), items in effects.items.items():
            value = getattr(self.owners[path], name)
            (value if key is None else value.setdefault(key, [])).extend(items)

    def _call(
        self, path: str, name: str, method: Any, begun: set[str], effects: Effects, /, *args: Any, **kwargs: Any
    ) -> Any:
        metric = self.metrics[path]
        if path not in begun:
            begun.add(path)
            metric._computed, metric._update_count = None, 0
            for state, default in metric._defaults.items():
                setattr(metric, state, default.to(metric.device, copy=True) if isinstance(default, Tensor) else [])
        if not self._depth and name in ("compute", "reset"):
            effects.notices.append(
                f"a step calls {path}.{name}(), which there covers only its own micro-batch; log the metric itself"
            )
        elif not self._depth and path in self._replayed:
            effects.calls.append(map_tensors((path, name, args, kwargs), lambda tensor: tensor.detach().clone()))
        self._depth += 1
        try:
            return method(*args, **kwargs)
        finally:
            self._depth -= 1

    def _attributes(self) -> Iterator[tuple[_Place, Any]]:
        for path, owner in self.owners.items():
            for name, value in (vars(owner) | dict(owner.named_buffers(recurse=False))).items():
                if isinstance(value, dict) and name not in MODULE_INTERNALS and len(value) <= _MAX_KEYS:
                    yield from (((path, name, key), item) for key, item in value.items())
                elif name not in MODULE_INTERNALS:
                    yield (path, name, None), value

    def _lists(self) -> list[tuple[_Place, list[Any]]]:
        return list({id(value): (at, value) for at, value in self._attributes() if isinstance(value, list)}.values())

    def _fingerprints(self) -> dict[str, Any]:
        return {
            f"{path}.{name}".removeprefix(".") + ("" if key is None else f"[{key!r}]"): fingerprint(value, (), depth=1)
            for (path, name, key), value in self._attributes()
            if not (isinstance(value, list) and not value)
        }


def _can_merge(metric: Any) -> bool:
    """Whether the states of two parts of a set give that of the whole."""
    for name, default in metric._defaults.items():
        reduction = getattr(metric._reductions[name], "__name__", None)
        if isinstance(default, list):
            if reduction not in (None, "dim_zero_cat"):
                return False
        elif reduction not in _MERGE or (reduction == "dim_zero_sum" and default.any()):
            return False
    return bool(metric._defaults)


class _FromDevice:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def portable(effects: Effects) -> Effects:
    """As they can be sent to other workers, each of which has a device of its own."""

    def convert(tensor: Tensor) -> Any:
        on_host = tensor.detach().to("cpu", copy=True)
        return on_host if tensor.is_cpu else _FromDevice(on_host)

    for entry in effects.entries:
        entry.value = None if entry.value is None else float(entry.value)
    return map_tensors(effects, convert)


def arrived(effects: Effects, device: torch.device) -> Effects:
    def convert(item: Any) -> Any:
        return item.tensor.to(device) if isinstance(item, _FromDevice) else item

    return map_tensors(effects, convert, is_leaf=lambda item: isinstance(item, _FromDevice))
