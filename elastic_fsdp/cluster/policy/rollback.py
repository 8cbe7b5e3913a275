"""Deciding from the steps' losses when training must go back and leave some data out."""

import statistics
from collections import deque
from dataclasses import dataclass

from elastic_fsdp.training.reports import Stepped

SKIPS_IN_A_ROW = 5
MAX_ROLLBACKS = 5
_MAX_HISTORY = 100
_MIN_HISTORY = 20


@dataclass(frozen=True)
class Rollback:
    step: int  # The first bad step.
    offsets: tuple[int, int]  # The part of the sample stream to leave out.
    reason: str


class BadSteps:
    def __init__(self, max_loss_spike: float | None) -> None:
        self._factor = max_loss_spike
        self._recent: deque[Stepped] = deque(maxlen=_MAX_HISTORY)
        self._streak: list[Stepped] = []

    @property
    def first_suspect(self) -> int | None:
        """The step from which all have been skipped, while that goes on."""
        return self._streak[0].step if self._streak else None

    def observe(self, report: Stepped) -> Rollback | None:
        # Steps that are redone after a crash count once.
        while self._recent and self._recent[-1].step >= report.step:
            self._recent.pop()
        if report.skipped:
            return self._skipped(report)
        self._streak = []
        if self._factor and len(self._recent) >= _MIN_HISTORY:
            loss = report.metrics["loss"]
            usual = statistics.median(old.metrics["loss"] for old in self._recent)
            if loss - usual > (self._factor - 1) * abs(usual):
                reason = f"the loss of step {report.step} is {loss:.4g}, against a recent median of {usual:.4g}"
                return Rollback(report.step, report.offsets, reason)
        self._recent.append(report)
        return None

    def _skipped(self, report: Stepped) -> Rollback | None:
        self._streak = [*(old for old in self._streak if old.step < report.step), report]
        if len(self._streak) < SKIPS_IN_A_ROW:
            return None
        first = self._streak[0]
        self._streak = []
        reason = f"steps {first.step} to {report.step} had no finite loss or gradient"
        return Rollback(first.step, (first.offsets[0], report.offsets[1]), reason)
