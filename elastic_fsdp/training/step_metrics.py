"""The numbers of a step, summed over the ranks in one all-reduce.

Each micro-batch has cells of its own, which the other ranks leave at zero, so the sums are the same at any world size.
"""

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.mesh import data_parallel_group
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.passes.loss_divisor import divisor_of

Number = Tensor | float
_RESERVED = ("loss", "grad_norm", "lr")
_WEIGHT = None  # The weight's key among the metrics, any of which may be named "weight".
_OWN_WEIGHT = "\0"  # Put before the name of a logged mean, for the column that it is divided by.
_DIVISOR = 0  # The key of what a bare mean was divided by.


def loss_sums(result: Any, size: int) -> dict[Any, Any]:
    """The weight, "loss" and metrics in what the loss returned for `size` samples. A bare tensor is their mean."""
    divisor: Number = 0.0
    if isinstance(result, Tensor):
        divisor = divisor_of(result)
        mean = _scalar(result, "loss").float() if result.itemsize < 4 else result
        result = (mean * size, size)
    if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not isinstance(result[0], Tensor):
        hint = "; for a transformers model, return its .loss" if hasattr(result, "loss") else ""
        raise RecipeError(
            "the loss must be a tensor, (sum, weight) or (sum, weight, {name: sum}), "
            f"but is a {type(result).__name__}{hint}"
        )
    metrics = result[2] if len(result) == 3 else {}
    if not isinstance(metrics, Mapping):
        raise RecipeError(f"the third part of the loss must be a dict, but is a {type(metrics).__name__}")
    own = {"loss": _scalar(result[0], "loss"), _WEIGHT: _scalar(result[1], "weight"), _DIVISOR: divisor}
    return {**checked_metrics(metrics), **own}


def checked_metrics(metrics: Mapping[Any, Any], reserved: Sequence[str] = _RESERVED) -> dict[str, Any]:
    for name in metrics:
        if not isinstance(name, str) or not name.isprintable() or not name or name in reserved:
            taken = f" other than {', '.join(reserved)}, which are logged already" if reserved else ""
            raise RecipeError(f"there is a metric named {name!r}; use a printable string{taken}")
    return {name: _scalar(value, f"metric {name!r}") for name, value in metrics.items()}


@dataclass(frozen=True)
class Totals:
    weight: float
    means: dict[str, float]  # The loss and the recipe's metrics, divided by the weight.
    uneven_means: bool  # Bare means were taken over numbers of terms that the numbers of samples do not explain.
    host: list[list[float]]
    device: list[float]


class StepMetrics:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._names: list[str] = []  # The metrics that any rank has ever seen. All ranks agree on this list.
        self._rows: dict[int, dict[Any, Number]] = {}  # This rank's micro-batches, by their index in the step.

    def add(self, index: int, sums: Mapping[Any, Number]) -> None:
        row = self._rows.setdefault(index, {})
        for name, value in sums.items():
            row[name] = row[name] + _held(value) if name in row else _held(value)

    def add_means(self, index: int, means: Mapping[str, Number], weight: Number) -> None:
        """Metrics that are averaged by a weight of their own, over the micro-batches that have them."""
        for name, mean in means.items():
            self.add(index, {name: _held(mean) * _held(weight), _OWN_WEIGHT + name: weight})

    def all_reduce(self, count: int, host: Sequence[Sequence[float]] = (), device: Tensor | None = None) -> Totals:
        """Sum `count` micro-batches, and with them other numbers that lie on the host and on the device."""
        rows = [self._rows.get(index, {}) for index in range(count)]
        self._rows = {}
        seen = {name for row in rows for name in row} - {_WEIGHT, _DIVISOR, "loss"}
        while True:
            flags = [
                not seen <= set(self._names),
                any("loss" in row for row in rows),
                *(name in seen for name in self._names),
            ]
            columns = [[row.get(name, 0.0) for row in rows] for name in (_WEIGHT, _DIVISOR, "loss", *self._names)]
            sums = self._sum([*host, flags, *columns], device)
            flag_sums, weights, divisors, losses, *metrics, device_sums = sums[len(host) :]
            new_names, has_loss, *present = flag_sums
            if not new_names:
                break
            # A rank has a metric with no column yet. Agree on the names, and sum again.
            self._names = sorted(set(self._names).union(*all_gather_object(seen)))

        weight = _exact_sum(weights)
        shown = dict(itertools.compress(zip(self._names, metrics, strict=True), present))
        shown = ({"loss": losses} if has_loss else {}) | shown
        means = {}
        for name, column in shown.items():
            if not name.startswith(_OWN_WEIGHT):
                total = _exact_sum(shown.get(_OWN_WEIGHT + name, weights))
                means[name] = _exact_sum(column) / total if total else math.nan
        per_sample = [divisor / size for divisor, size in zip(divisors, weights, strict=True) if size]
        return Totals(weight, means, _vary(divisors) and _vary(per_sample), sums[: len(host)], device_sums)

    def _sum(self, parts: list[Sequence[Number]], tail: Tensor | None) -> list[list[float]]:
        """Each of `parts`, and then `tail`, summed over the ranks element by element."""
        values = [value for part in parts for value in part]
        tensors = {place: value for place, value in enumerate(values) if isinstance(value, Tensor)}
        vector = self._upload([0.0 if isinstance(value, Tensor) else value for value in values], torch.float64)
        if tensors:
            vector.index_copy_(0, self._upload(list(tensors), torch.int64), torch.stack(list(tensors.values())))
        if tail is not None:
            vector = torch.cat([vector, tail])
        dist.all_reduce(vector, group=data_parallel_group())
        summed = iter(vector.tolist())  # The step's only wait for the device.
        return [*(list(itertools.islice(summed, len(part))) for part in parts), list(summed)]

    def _upload(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        host = torch.tensor(values, dtype=dtype, device="cpu")
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host


def _held(value: Number) -> Number:
    """A copy, since a model may hand out a buffer that it goes on changing."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.detach().to(torch.float64, copy=True)


def _scalar(value: Any, what: str) -> Any:
    if isinstance(value, DTensor) and all(each.is_replicate() for each in value.placements):
        value = value.to_local()  # As the norm that torch's clipping returns.
    if isinstance(value, DTensor):
        raise RecipeError(f"the {what} is a sharded tensor; take its .full_tensor(), on every worker")
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.sum() if value.dim() else value
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise RecipeError(f"the {what} must be one number, but is {found}; reduce it first")


def _vary(values: list[float]) -> bool:
    return bool(values) and not math.isclose(min(values), max(values), rel_tol=0.01)


def _exact_sum(values: list[float]) -> float:
    try:
        return math.fsum(values)
    except (ValueError, OverflowError):  # Infinities of both signs, or a sum beyond float64.
        return math.nan
