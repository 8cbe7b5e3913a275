"""An optimizer's schedulers, whatever their protocol: stepping them, and their state as plain data."""

import dis
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from elastic_fsdp.checkpoint.outline import CODE, Outliner, Rebuilder, nodes
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training.optim.attributes import Parts, is_optimizer

_LEFT_OUT = "_attributes"  # The key, in the saved state, of the attributes that `state_dict()` leaves out.
_COUNTERS = ("epoch", "step", "iter", "update")  # An argument with one of these in its name asks for the step.
_METRICS = ("metric", "loss")  # And with one of these, for a metric.

Source = Literal["train", "eval"]


class Monitor(NamedTuple):
    kind: str  # Of the scheduler.
    source: Source
    metric: str


class Schedule:
    def __init__(self, scheduler: Any, optimizer: Any, *, by_loop: bool = False) -> None:
        """`by_loop` says that a training function steps it, when and with what it likes."""
        self.scheduler = scheduler
        self._by_loop = by_loop
        self._optimizer = optimizer
        self.steps = 0  # Completed.
        # timm's have both, and follow the one that they were built for.
        names = [name for name in ("step", "step_update") if callable(getattr(scheduler, name, None))]
        if not names or is_optimizer(scheduler) or not hasattr(scheduler, "__dict__"):
            raise RecipeError(
                f"Recipe.scheduler returned a {type(scheduler).__name__}, which is no scheduler with a step method; "
                "return one, such as torch.optim.lr_scheduler.LambdaLR(optimizer, function)"
            )
        self._parts = Parts(scheduler)
        needed = self._needs("step") if names == ["step"] else []
        self.by_metric = len(needed) == 1 and any(word in needed[0] for word in _METRICS)
        if by_loop or self.by_metric:  # Catching up after a resume cannot make up arguments.
            self._takes_step = {name: False for name in names if not self._needs(name)}
        else:
            self._takes_step = {name: self._check(name) for name in names}
        self._has_state_dict = hasattr(scheduler, "state_dict") and hasattr(scheduler, "load_state_dict")
        self._classes: dict[str, type] = {}

    def step(self) -> None:
        self.steps += 1
        for name, takes_step in self._takes_step.items():
            getattr(self.scheduler, name)(*[self.steps] * takes_step)

    def monitors(self) -> list[Monitor]:
        """The metrics that we are to step it with."""
        if self._by_loop or not self.by_metric:
            return []
        name = getattr(self.scheduler, "monitor", "loss")
        if not isinstance(name, str):
            raise RecipeError(f"the scheduler's monitor is {name!r:.80}; give a metric's name, such as 'loss'")
        source: Source = "train" if name.startswith("train/") else "eval"
        return [Monitor(type(self.scheduler).__name__, source, name.removeprefix(f"{source}/"))]

    def observe(self, source: Source, metrics: Mapping[str, float]) -> None:
        """Step it, if it follows one of these metrics of a step or of an evaluation."""
        for kind, _, name in (each for each in self.monitors() if each.source == source):
            if name not in metrics:
                given = listing([f"{source}/{each}" for each in sorted(metrics)], 12) or "no metric"
                raise RecipeError(
                    f"the {kind} follows {source}/{name}, but has been given {given}. Set its attribute `monitor` to a "
                    "metric that is always there; in a run that has a checkpoint, also pass "
                    "--allow-changes hyperparameters"
                )
            self.scheduler.step(metrics[name])

    def step_quietly(self, times: int) -> None:
        # torch warns of a scheduler that steps before its optimizer.
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            for _ in range(times):
                self.step()

    def steps_in(self, saved: dict[str, Any] | None, step: int) -> int:
        """How often it had been stepped when the state `saved` was taken, at this `step` of the run."""
        return saved.get("last_epoch", step) if self._by_loop and saved else step

    def state(self) -> dict[str, Any]:
        """A copy, in which functions and optimizers are only marked."""
        groups = self._optimizer.param_groups
        others = [*filter(is_optimizer, self._parts.by_path.values()), self._optimizer, groups, *groups]
        references = dict.fromkeys(map(id, [*others, *(p for group in groups for p in group["params"])]))
        outliner = Outliner(references, self._parts.belongs, tensors=None, classes=self._classes)
        state = dict(outliner.outline(self._live()))
        if self._has_state_dict:
            rest = {key: value for key, value in vars(self.scheduler).items() if key not in state}
            outlines = {key: outliner.outline(value) for key, value in rest.items() if id(value) not in references}
            if left_out := {key: outline for key, outline in outlines.items() if outline not in (None, CODE)}:
                state[_LEFT_OUT] = left_out
        return state

    def holds_code(self) -> bool:
        """Whether it has what cannot be saved. An iterator, say, must be brought to its place by stepping."""
        functions = (f for part in self._parts.by_path.values() for f in getattr(part, "lr_lambdas", ()))
        return CODE in nodes(self.state()) or any(map(keeps_state, functions))

    def load(self, state: dict[str, Any], steps: int) -> None:
        self.steps = steps
        rebuilder = Rebuilder({}, self._classes, torch.device("cpu"))
        rebuilt = rebuilder.rebuild({key: value for key, value in state.items() if key != _LEFT_OUT}, self._live())
        if self._has_state_dict:
            self.scheduler.load_state_dict(rebuilt)
            rebuilt = rebuilder.rebuild(state.get(_LEFT_OUT, {}), vars(self.scheduler))
        vars(self.scheduler).update(rebuilt)

    def _live(self) -> dict[str, Any]:
        return dict(self.scheduler.state_dict() if self._has_state_dict else vars(self.scheduler))

    def _needs(self, name: str) -> list[str]:
        arguments = inspect.signature(getattr(self.scheduler, name)).parameters.values()
        return [a.name for a in arguments if a.default is a.empty and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]

    def _check(self, name: str) -> bool:
        """Whether this method takes the number of the step. One that needs anything else is refused."""
        needed = self._needs(name)
        counts = len(needed) == 1 and (needed[0] == "t" or any(word in needed[0] for word in _COUNTERS))
        if (needed and not counts) or any(isinstance(part, ReduceLROnPlateau) for part in self._parts.by_path.values()):
            raise RecipeError(
                f"Recipe.scheduler returned a {type(self.scheduler).__name__}, which cannot be stepped with nothing, "
                "with the step's number or with a metric alone. For a plateau, return torch's ReduceLROnPlateau, by "
                "itself or in a list with other schedulers"
            )
        return counts


class ScheduleList(Schedule):
    """Several schedulers of one optimizer, which are stepped in turn. Its state has the shape of torch's composites."""

    def __init__(self, schedulers: Sequence[Any], optimizer: Any) -> None:
        self._each = [Schedule(scheduler, optimizer) for scheduler in schedulers]
        self._schedulers = list(schedulers)
        self._by_loop = False
        self.scheduler = self
        self.steps = 0
        self.by_metric = any(schedule.by_metric for schedule in self._each)

    def step(self) -> None:
        self.steps += 1
        for schedule in self._each:
            schedule.step()

    def monitors(self) -> list[Monitor]:
        return [monitor for schedule in self._each for monitor in schedule.monitors()]

    def observe(self, source: Source, metrics: Mapping[str, float]) -> None:
        for schedule in self._each:
            schedule.observe(source, metrics)

    def state(self) -> dict[str, Any]:
        return {"_schedulers": [schedule.state() for schedule in self._each]}

    def holds_code(self) -> bool:
        return any(schedule.holds_code() for schedule in self._each)

    def load(self, state: dict[str, Any], steps: int) -> None:
        self.steps = steps
        for schedule, saved in zip(self._each, state["_schedulers"], strict=True):
            schedule.load(saved, steps)


def schedule_for(built: Any, optimizer: Any) -> Schedule | None:
    """From what `Recipe.scheduler` has returned: a scheduler, a list of them, or None."""
    schedulers = [each for each in (built if isinstance(built, list | tuple) else [built]) if each is not None]
    if len(schedulers) > 1:
        return ScheduleList(schedulers, optimizer)
    return Schedule(schedulers[0], optimizer) if schedulers else None


def keeps_state(function: Any) -> bool:
    """Whether a call may change what the next one returns, as with a function that counts its calls."""
    if not isinstance(function, FunctionType):
        return False
    if any(isinstance(value, Iterator) for value in inspect.getclosurevars(function).nonlocals.values()):
        return True
    return any(
        each.opname in ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR")
        or (each.opname == "STORE_DEREF" and each.argval in function.__code__.co_freevars)
        for each in dis.get_instructions(function)
    )
