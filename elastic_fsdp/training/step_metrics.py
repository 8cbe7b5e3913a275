"""The numbers of a step, summed over the ranks in one all-reduce.

Each micro-batch has a row of its own, which the other ranks leave at zero, so the sums are the same at any world size.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.errors import RecipeError

Number = Tensor | float
_RESERVED = ("loss", "grad_norm", "lr")


@dataclass(frozen=True)
class LossOutput:
    """What the recipe's loss returned for one micro-batch."""

    total: Tensor
    weight: Number
    metrics: Mapping[str, Number]

    @classmethod
    def of(cls, result: Any, size: int) -> "LossOutput":
        if isinstance(result, Tensor):
            result = (_scalar(result, "loss").float() * size if result.itemsize < 4 else result * size, size)
        if not isinstance(result, tuple | list) or len(result) not in (2, 3) or not isinstance(result[0], Tensor):
            hint = "; for a transformers model, return its .loss" if hasattr(result, "loss") else ""
            raise RecipeError(
                "Recipe.loss must return a tensor, (sum, weight) or (sum, weight, {name: sum}), "
                f"but returned a {type(result).__name__}{hint}"
            )
        metrics = result[2] if len(result) == 3 else {}
        if not isinstance(metrics, Mapping):
            raise RecipeError(f"the third result of Recipe.loss must be a dict, but is a {type(metrics).__name__}")
        for name in metrics:
            if not isinstance(name, str) or name in _RESERVED:
                raise RecipeError(
                    f"Recipe.loss returned a metric named {name!r}; use a string other than {', '.join(_RESERVED)}"
                )
        checked = {name: _scalar(value, f"metric {name!r}") for name, value in metrics.items()}
        return cls(_scalar(result[0], "loss"), _scalar(result[1], "weight"), checked)


@dataclass(frozen=True)
class Totals:
    weight: float
    means: dict[str, float]
    """The loss and the recipe's metrics, divided by the weight."""
    host: list[float]
    device: list[float]


class StepMetrics:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._names: list[str] = []
        """The metrics that any rank has seen. All ranks agree on this list."""
        self._rows: dict[int, dict[str | None, Number]] = {}

    def add(self, index: int, output: LossOutput) -> None:
        row: dict[Any, Number] = {None: output.weight, "loss": output.total, **output.metrics}
        # A copy, since a model may hand out a buffer that it goes on changing.
        self._rows[index] = {
            name: (value.item() if value.is_cpu else value.detach().to(torch.float64, copy=True))
            if isinstance(value, Tensor)
            else value
            for name, value in row.items()
        }

    def sum(self, count: int, host: Sequence[float] = (), device: Tensor | None = None) -> Totals:
        """Sum `count` micro-batches, and with them other numbers that lie on the host and on the device."""
        rows, self._rows = self._rows, {}
        seen = {name for row in rows.values() for name in row if name not in (None, "loss")}
        while True:
            columns = [None, "loss", *self._names]
            flags = [float(not seen <= set(columns)), *(float(name in seen) for name in self._names)]
            head = [*host, *flags]
            summed = self._all_reduce(head, rows, count, columns, device)
            unknown, *present = summed[len(host) : len(head)]
            if not unknown:
                break
            self._names = sorted({name for names in all_gather_object(seen) for name in names} | set(self._names))

        end = len(head) + count * len(columns)
        weight, *sums = (_sum(summed[len(head) + i : end : len(columns)]) for i in range(len(columns)))
        means = {
            name: total / weight if weight else math.nan
            for name, total, shown in zip(["loss", *self._names], sums, [1, *present], strict=True)
            if shown
        }
        return Totals(weight, means, summed[: len(host)], summed[end:])

    def _all_reduce(
        self,
        head: list[float],
        rows: dict[int, dict[str | None, Number]],
        count: int,
        columns: list[str | None],
        tail: Tensor | None,
    ) -> list[float]:
        values = head + [0.0] * (count * len(columns))
        pending: dict[int, Tensor] = {}
        for index, row in rows.items():
            for place, name in enumerate(columns, start=len(head) + index * len(columns)):
                if isinstance(value := row.get(name, 0.0), Tensor):
                    pending[place] = value
                else:
                    values[place] = value
        vector = self._upload(values, torch.float64)
        if pending:
            vector.index_copy_(0, self._upload(list(pending), torch.int64), torch.stack(list(pending.values())))
        if tail is not None:
            vector = torch.cat([vector, tail])
        dist.all_reduce(vector)
        return vector.tolist()  # The step's only wait for the device.

    def _upload(self, values: Sequence[float], dtype: torch.dtype) -> Tensor:
        host = torch.tensor(values, dtype=dtype, device="cpu")
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host


def _scalar(value: Any, what: str) -> Any:
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.sum() if value.dim() else value
    found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise RecipeError(f"the {what} that Recipe.loss returns must be one number, but is {found}; reduce it first")


def _sum(values: list[float]) -> float:
    try:
        return math.fsum(values)
    except (ValueError, OverflowError):  # Infinities of both signs, or a sum beyond float64.
        return math.nan
