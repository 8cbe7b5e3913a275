"""Where a run's wall time went, over all of its drivers."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from elastic_fsdp.observe.summary import SPENT_ON, Summary

PARTS = {
    "useful": "useful steps",
    "evaluation": "evaluation",
    "redone": "redone steps",
    "saves": "saves",
    "restarts": "starts and restarts",
    "waiting": "waiting for nodes",
    "down": "no driver",
}
NEW_DRIVER = "new driver"
ON_PURPOSE = ("finished", "stopped")  # Outcomes after which a time without a driver is not lost time.

Ranges = list[tuple[int, int]]  # Each holds the steps after its first number, up to its second.


@dataclass(frozen=True)
class Goodput:
    seconds: dict[str, float]  # By the keys of PARTS.
    paused: float  # Seconds between a driver that ended on purpose and the next. No part of the wall time.
    steps_redone: int
    restarts: dict[str, int]  # By cause.

    @property
    def wall(self) -> float:
        return sum(self.seconds.values())

    @property
    def ratio(self) -> float | None:
        """The share of the wall time that an undisturbed run would have needed too."""
        return (self.seconds["useful"] + self.seconds["evaluation"]) / self.wall if self.wall else None


def account(drivers: Sequence[Summary], step: int) -> Goodput:
    """Return the goodput of a run that now stands at `step`. `drivers` are in the order of their claims.

    Of the times that a step was taken, the last is useful, unless the run has since gone back to before it.
    """
    seconds = dict.fromkeys(PARTS, 0.0)
    paused = 0.0
    steps_redone = 0
    unexplained = [(0, step)]
    successor: Summary | None = None
    for driver in reversed(drivers):
        length = sum(driver.spent[-1])
        if successor:
            # A driver that was taken over may go on for a while, but its time ends where the next one's begins.
            until_next = max(0.0, successor.began - driver.began)
            gap = max(0.0, until_next - length)
            length = min(length, until_next)
            if driver.outcome in ON_PURPOSE:
                paused += gap
            else:
                seconds["down"] += gap
        spent = _spent_within(driver, length)
        steps, times = zip(*(driver.trained or [(0, 0.0)]), strict=True)
        kept, unexplained = split(unexplained, steps[0], steps[-1])
        seconds_to = partial(_interpolate, steps, times)
        stepping = spent.pop("steps")
        useful = min(stepping, sum(seconds_to(last) - seconds_to(first) for first, last in kept))
        for part, amount in {**spent, "useful": useful, "redone": stepping - useful}.items():
            seconds[part] += amount
        steps_redone += max(0, driver.steps_taken - sum(last - first for first, last in kept))
        successor = driver
    restarts = sum((Counter(driver.restarts) for driver in drivers), Counter({NEW_DRIVER: len(drivers) - 1}))
    return Goodput(seconds, paused, steps_redone, dict(restarts.most_common()))


def split(ranges: Ranges, low: int, high: int) -> tuple[Ranges, Ranges]:
    """Return the parts of `ranges` that lie between two steps, and the rest."""
    inside = [(max(first, low), min(last, high)) for first, last in ranges]
    outside = [piece for first, last in ranges for piece in ((first, min(last, low)), (max(first, high), last))]
    return [(a, b) for a, b in inside if a < b], [(a, b) for a, b in outside if a < b]


def _spent_within(driver: Summary, length: float) -> dict[str, float]:
    """Return where the driver's first `length` seconds went."""
    marks = [(0.0,) * len(SPENT_ON), *driver.spent]
    moments = [sum(mark) for mark in marks]
    columns = zip(SPENT_ON, zip(*marks, strict=True), strict=True)
    return {part: max(0.0, _interpolate(moments, column, length)) for part, column in columns}


def _interpolate(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """Do what numpy.interp does, since `status` should not wait for NumPy to load."""
    after = bisect.bisect_right(xs, x)
    if after in (0, len(xs)):
        return ys[max(after - 1, 0)]
    before = after - 1
    return ys[before] + (ys[after] - ys[before]) * (x - xs[before]) / (xs[after] - xs[before])
