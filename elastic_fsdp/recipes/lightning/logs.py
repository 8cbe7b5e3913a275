"""The values of `self.log`, reduced as Lightning reduces them, and the module's logger."""

import numbers
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes.lightning.trainer import StandIn

_COMBINE: dict[str, Callable[[float, float], float]] = {
    "mean": operator.add,
    "sum": operator.add,
    "min": min,
    "max": max,
}


@dataclass
class Entry:
    """One call of `self.log`."""

    name: str
    value: Any  # A number. For a metric it is that of the last call, or None if it was only updated.
    metric: str | None  # The path of a torchmetrics object.
    weight: int
    reduction: str
    on_step: bool
    on_epoch: bool
    shown: bool  # Whether it goes into the run's metrics, or only into `callback_metrics`.
    suffix: str  # What Lightning adds to the name for one of several loaders.

    def names(self, level: str) -> list[str]:
        """Those that Lightning's callbacks know it by. The first is the one to show."""
        names = [f"{self.name}_{level}", self.name] if self.on_step and self.on_epoch else [self.name]
        return [name + self.suffix for name in names]


@dataclass
class Tally:
    """The entries of a step, an epoch or a validation, as plain data."""

    level: str  # "step" or "epoch"
    rows: dict[str, dict[str, Any]] = field(default_factory=dict)

    def add(self, entry: Entry) -> None:
        metric = entry.metric if self.level == "epoch" else None
        if metric is None and entry.value is None:
            return
        names, weight = entry.names(self.level), entry.weight if entry.reduction == "mean" else 1
        value = 0.0 if metric else entry.value * weight
        if row := self.rows.get(names[0]):
            row["value"] = _COMBINE[entry.reduction](row["value"], value)
            row["weight"] += weight if entry.reduction == "mean" else 0
        else:
            self.rows[names[0]] = {
                "names": names,
                "shown": entry.shown,
                "metric": metric,
                "value": value,
                "weight": weight,
            }

    def results(self, metrics: Mapping[str, Any], latest: dict[str, float]) -> dict[str, float]:
        """The values to show. All go into `latest`."""
        shown = {}
        for name, row in self.rows.items():
            if row["metric"]:
                value = float(number(name, metrics[row["metric"]].compute()))
            else:
                value = row["value"] / row["weight"] if row["weight"] else torch.nan
            latest.update(dict.fromkeys(row["names"], value))
            if row["shown"]:
                shown[name] = value
        return shown


class Logger(StandIn):
    """It is its own `experiment`, with the methods of TensorBoard's that the run's log has a place for."""

    __slots__ = ("_effects", "_log")
    _called = "logger"

    def __init__(self, log: Callable[..., None], effects: Callable[[], Any]) -> None:
        self._log = log
        self._effects = effects  # Those of the running step or hook.

    def __getattr__(self, name: str) -> Any:
        """A plot that cannot be shown is no reason to end a run, perhaps after its first epoch."""
        if name == "log_dir" or not (name.startswith(("add_", "log_")) or name in ("log", "watch", "flush")):
            return super().__getattr__(name)
        notice = f"the module calls its logger's {name}, which does nothing here. Use self.log, add_text or add_image"
        return lambda *_, **__: self._effects().notices.append(notice)

    @property
    def experiment(self) -> "Logger":
        return self

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._log(name, value)

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int | None = None) -> None:
        self._log(tag, scalar_value)

    def add_text(self, tag: str, text_string: str, global_step: int | None = None) -> None:
        self._effects().samples.append(("log_text", tag, text_string))

    def add_image(self, tag: str, img_tensor: Any, global_step: int | None = None, dataformats: str = "") -> None:
        self._effects().samples.append(("log_image", tag, img_tensor))  # The shape shows its format.

    add_images = add_image


def reduction_of(name: str, reduce_fx: Any) -> str:
    text = reduce_fx.lower() if isinstance(reduce_fx, str) else getattr(reduce_fx, "__name__", "")
    if (text := text.replace("avg", "mean")) not in _COMBINE:
        raise RecipeError(f"self.log({name!r}) has reduce_fx={reduce_fx!r}; give mean, sum, min or max")
    return text


def number(name: str, value: Any) -> Tensor | float:
    """A tensor stays on its device, so that a pass does not wait for it."""
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise RecipeError(f"self.log({name!r}) needs one number, but has {found}; reduce it, or log each part by name")
