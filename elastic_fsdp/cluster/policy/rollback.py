"""Deciding from the steps' losses when training must go back and leave some data out.

A decision depends on the steps that led to it, and on nothing else. So each checkpoint holds the `History` of its
step, and a restore puts the history back with the weights.
"""

import statistics
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, NamedTuple

from elastic_fsdp.checkpoint.run.records import LeftOut
from elastic_fsdp.training.reports import Stepped

SKIPS_IN_A_ROW = 5
MAX_ROLLBACKS = 5
ROLLBACK_STEPS = 1000  # How long a rollback counts towards that limit.
_MAX_LOSSES = 100
_MIN_LOSSES = 20

History = dict[str, list[Any]]  # JSON, as docs/run-directory.md describes it.


@dataclass(frozen=True)
class Rollback:
    left_out: LeftOut
    reason: str
    one_too_many: bool


class _Step(NamedTuple):
    number: int
    loss: float | None  # None if the step was skipped.
    offset: int  # Where it began in the sample stream.


class BadSteps:
    def __init__(self, max_loss_spike: float | None, rollbacks: Iterable[LeftOut] = ()) -> None:
        self.rollbacks = set(rollbacks)
        self._factor = max_loss_spike
        self._steps: list[_Step] = []

    @property
    def first_suspect(self) -> int | None:
        """The step from which all have been skipped, while that goes on."""
        streak = self._streak()
        return streak[0].number if streak else None

    def observe(self, report: Stepped) -> Rollback | None:
        if report.skipped and report.weight == 0:  # It had nothing to train on, which says nothing of the model.
            return None
        if report.skipped:
            self._steps.append(_Step(report.step, None, report.offsets[0]))
            streak = self._streak()
            if len(streak) < SKIPS_IN_A_ROW:
                return None
            first = streak[0]
            reason = f"steps {first.number} to {report.step} had no finite loss or gradient"
            return self._roll_back(LeftOut(first.number, first.offset, report.offsets[1]), reason)
        loss = report.metrics["loss"]
        if self._factor and len(recent := self._recent_losses()) >= _MIN_LOSSES:
            usual = statistics.median(recent)
            if loss - usual > (self._factor - 1) * abs(usual):
                reason = f"the loss of step {report.step} is {loss:.4g}, against a recent median of {usual:.4g}"
                return self._roll_back(LeftOut(report.step, *report.offsets), reason)
        self._steps.append(_Step(report.step, loss, report.offsets[0]))
        return None

    def history(self, step: int) -> History:
        """What a checkpoint of `step` must hold."""
        steps = self._steps[self._first_needed(step) : self._end_of(step)]
        rollbacks = [[each.step, each.start, each.stop] for each in self._counting_at(step)]
        return {"steps": [list(each) for each in steps], "rollbacks": sorted(rollbacks)}

    def load(self, history: History | None) -> None:
        """Go on from a checkpoint, or from the start. Those of older releases have no history."""
        self._steps = [_Step(*each) for each in history["steps"]] if history else []
        self.rollbacks.update(LeftOut(*each) for each in (history["rollbacks"] if history else ()))

    def go_back_to(self, step: int) -> None:
        """Go on from a snapshot."""
        del self._steps[self._end_of(step) :]

    def forget_before(self, step: int) -> None:
        """Keep only what is needed to go on from `step`, or from a later one."""
        del self._steps[: self._first_needed(step)]

    def _roll_back(self, left_out: LeftOut, reason: str) -> Rollback:
        one_too_many = len(self._counting_at(left_out.step)) >= MAX_ROLLBACKS
        if not one_too_many:
            self.rollbacks.add(left_out)
        return Rollback(left_out, reason, one_too_many)

    def _counting_at(self, step: int) -> list[LeftOut]:
        return [each for each in self.rollbacks if each.step > step - ROLLBACK_STEPS]

    def _streak(self) -> list[_Step]:
        return list(takewhile(lambda each: each.loss is None, reversed(self._steps)))[::-1]

    def _recent_losses(self) -> list[float]:
        return list(islice((each.loss for each in reversed(self._steps) if each.loss is not None), _MAX_LOSSES))

    def _end_of(self, step: int) -> int:
        return bisect_right(self._steps, step, key=lambda each: each.number)

    def _first_needed(self, step: int) -> int:
        with_loss = (index for index in reversed(range(self._end_of(step))) if self._steps[index].loss is not None)
        return next(islice(with_loss, _MAX_LOSSES - 1, None), 0)
