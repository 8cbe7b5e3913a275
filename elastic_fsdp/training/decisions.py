"""What follows from an evaluation: a step of the schedulers that watch a metric, and an early stop.

Only the evaluations that `eval_every` names decide anything, so no decision depends on where a run was cut or ended.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import LRScheduler

from elastic_fsdp.checkpoint.run.retention import metric_of
from elastic_fsdp.checkpoint.state import hyperparameters, set_options
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.text import count, listing
from elastic_fsdp.training.extras import digests
from elastic_fsdp.training.optim.schedule import Schedule

if TYPE_CHECKING:
    from elastic_fsdp.training.engine import Engine


class EarlyStop:
    """Counts the evaluations since the best one. One that equals the best, or is not finite, is no better."""

    def __init__(self, config: Config, notify: Callable[[str], None]) -> None:
        self._setting = config.early_stop or ""
        self._metric = metric_of(self._setting)
        self._sign = -1 if self._setting.startswith("max:") else 1
        self._patience = config.patience
        self._notify = notify
        self._best: tuple[int, float] | None = None  # The step and the value.
        self._waited = 0

    @property
    def over(self) -> bool:
        return self._patience is not None and self._waited >= self._patience

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._metric:
            return
        if (value := metrics.get(self._metric)) is None:
            raise ConfigError(
                f"early_stop is {self._setting!r}, but the evaluation of step {step} has given "
                f"{listing(sorted(metrics), 12) or 'no metric'}; name one that every evaluation gives"
            )
        if math.isfinite(value) and (self._best is None or self._sign * value < self._sign * self._best[1]):
            self._best, self._waited = (step, value), 0
        else:
            self._waited += 1
        self._announce()

    def state(self) -> dict[str, Any]:
        """Its part of the engine's record in a checkpoint."""
        own = {"metric": [self._metric, self._sign], "best": self._best, "waited": self._waited}
        return {"early_stop": own} if self._metric else {}

    def load(self, record: Mapping[str, Any]) -> None:
        """The count goes on under another patience, and starts afresh for another metric."""
        saved = record.get("early_stop")
        same = saved is not None and saved["metric"] == [self._metric, self._sign]
        self._best, self._waited = (saved["best"], saved["waited"]) if saved and same else (None, 0)
        self._announce()

    def _announce(self) -> None:
        if self.over:
            past = f"improved on {self._best[1]:.5g}, of step {self._best[0]}," if self._best else "been finite"
            self._notify(
                f"stopping early: eval/{self._metric} has not {past} in {count(self._waited, 'evaluation')}; "
                "raise patience to train further"
            )


def evaluate(engine: Engine, *, scheduled: bool) -> None:
    """One that is not `scheduled` takes place only because the run ends. It is collective."""
    if not scheduled:
        with _as_if_not_evaluated(engine):
            engine.evaluate()
        return
    metrics = engine.evaluate()
    for schedule in engine.optimizers.schedules:
        schedule.observe("eval", metrics)
    engine.early_stop.observe(engine.step, metrics)


def refuse_unknown_set(subject: str, metric: str, sets: Collection[str]) -> None:
    """`subject` says where the user has named the metric."""
    if not any(metric.startswith(f"{name}/") or not name for name in sets):
        raise ConfigError(
            f"{subject}, but the recipe evaluates on {listing(sets)}; put the set's name before the metric's, as in "
            f"{next(iter(sets))}/{metric}"
        )


@contextmanager
def _as_if_not_evaluated(engine: Engine) -> Iterator[None]:
    """Undo what a function's `evaluate` does to the schedules. Its other state may be as large as the model."""
    further = [each for each in engine.extras.values() if isinstance(each, LRScheduler)]
    schedules = [*engine.optimizers.schedules, *(Schedule(each, each.optimizer, by_loop=True) for each in further)]
    states = [schedule.state() for schedule in schedules]
    groups = [group for optimizer in engine.optimizers.optimizers for group in optimizer.param_groups]
    # A flag, such as a schedule-free optimizer's mode, describes the weights.
    options = [copy.deepcopy({k: v for k, v in hyperparameters(g).items() if not isinstance(v, bool)}) for g in groups]
    before = _digests_of_extras(engine)
    yield
    for schedule, state in zip(schedules, states, strict=True):
        if list(digests(schedule.state(), "")) != list(digests(state, "")):
            schedule.load(state, schedule.steps)
    for group, saved in zip(groups, options, strict=True):
        set_options(group, saved)
    if changed := [name for name, found in _digests_of_extras(engine).items() if found != before[name]]:
        engine.notify(
            f"the evaluation after the last step, which eval_every does not name, has changed {listing(changed)}. If "
            "you extend the run, it has had one evaluation more than a run that did not end here"
        )


def _digests_of_extras(engine: Engine) -> dict[str, object]:
    saved = {name: extra for name, extra in engine.extras.items() if hasattr(extra, "state_dict")}
    return {name: list(digests(extra.state_dict(), name)) for name, extra in saved.items() if engine.config.eval_every}
