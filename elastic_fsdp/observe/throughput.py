"""How fast training goes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

RECENT_STEPS = 50  # Over which the pace is averaged.


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    data_wait_seconds: float
    samples_per_second: float
    tokens_per_second: float | None  # The loss's weight per second, where that is not the number of samples.

    @property
    def throughput(self) -> str:
        if self.tokens_per_second is None:
            return f"{self.samples_per_second:,.1f} samples/s"
        return f"{self.tokens_per_second:,.0f} tokens/s"


def pace_of(steps: Iterable[Mapping[str, Any]]) -> Pace:
    """Return the mean over the data of one or more step events."""
    steps = list(steps)
    # A generation's first step pays for warming up, and would spoil the estimate.
    timed = [data for data in steps if not data["first"]] or steps
    seconds, data_wait, samples = (sum(data[name] for data in timed) for name in ("seconds", "data_wait", "samples"))
    weight = sum(weight_of(data) for data in timed)
    seconds = max(seconds, 1e-9)
    tokens = None if weight == samples else weight / seconds
    return Pace(seconds / len(timed), data_wait / len(timed), samples / seconds, tokens)


def weight_of(step: Mapping[str, Any]) -> float:
    """Return a step's weight, or 0 where it is not finite, or was stored as null for that reason."""
    weight = step["weight"]
    return weight if weight is not None and abs(weight) < float("inf") else 0.0
