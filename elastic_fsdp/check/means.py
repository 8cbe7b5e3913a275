"""The plain loop's metrics, with the terms that they are made of."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass
class Mean:
    terms: list[float] = field(default_factory=list)  # Each micro-batch's sum.
    weight: float = 0.0

    @property
    def value(self) -> float:
        return sum(self.terms) / self.weight if self.weight else math.nan

    @property
    def magnitude(self) -> float:
        """The size of the terms, which may cancel."""
        size = sum(map(abs, self.terms)) / abs(self.weight) if self.weight else 0.0
        return size if math.isfinite(size) else 0.0


@dataclass
class Tally:
    """What the micro-batches of a walk or an evaluation have returned and logged."""

    weight: float = 0.0
    _sums: dict[str, list[float]] = field(default_factory=dict)
    _logged: dict[str, Mean] = field(default_factory=dict)

    def add_loss(self, result: Any, size: int) -> None:
        total, weight, *metrics = (number(result) * size, size) if isinstance(result, Tensor) else result
        self.weight += number(weight)
        for name, value in {"loss": total, **dict(*metrics)}.items():
            self._sums.setdefault(name, []).append(number(value))

    def add_means(self, means: Mapping[str, Any], weight: Any) -> None:
        for name, value in means.items():
            mean = self._logged.setdefault(name, Mean())
            mean.terms.append(number(value) * number(weight))
            mean.weight += number(weight)

    def means(self) -> dict[str, Mean]:
        return {name: Mean(terms, self.weight) for name, terms in self._sums.items()} | self._logged


def number(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)
