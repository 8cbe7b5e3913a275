"""What a recipe declares about an optimizer and its scheduler, and how that differs from a checkpoint's."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import Tensor

from elastic_fsdp.checkpoint.outline import KIND, as_data
from elastic_fsdp.checkpoint.state import Group, hyperparameters, match_groups
from elastic_fsdp.errors import ResumeMismatch
from elastic_fsdp.text import listing
from elastic_fsdp.training.optim.schedule import Schedule, keeps_state
from elastic_fsdp.training.optim.state import OptimizerState

FLAG = "--allow-changes hyperparameters"

# The lists in which the schedulers of torch and timm keep one value for each parameter group.
_PER_GROUP = (
    "base_lrs",
    "_last_lr",
    "lr_lambdas",
    "max_lrs",
    "min_lrs",
    "base_momentums",
    "max_momentums",
    "base_values",
    "warmup_steps",
)
# A function cannot be saved, so its values at these steps stand for it. They are stored: never change them.
_SAMPLED_STEPS = (0, *sorted({int(1.3**power) for power in range(64)}))


@dataclass
class Changes:
    """How the recipe differs from what it declared when a checkpoint was saved."""

    declaration: dict[str, Any]  # The one to save for as long as the checkpoint's values apply.
    same_optimizer: bool = True
    conflicts: list[str] = field(default_factory=list)  # Differences under which the checkpoint's values cannot apply.
    values: list[str] = field(default_factory=list)  # A sentence for each hyperparameter that differs.
    options: dict[int, set[str]] = field(default_factory=dict)  # By group, what changes if the recipe's values apply.
    schedule_changed: bool = False
    function_changed: bool = False  # That of a LambdaLR or the like.
    new_groups: bool = False
    membership: list[str] = field(default_factory=list)  # Sentences on the parameters that have joined or left.
    attributes: list[str] = field(default_factory=list)  # Sentences on options that are kept outside the groups.

    def notices(self, *, allowed: bool) -> Iterator[str]:
        if self.conflicts:
            kept = "its state is kept" if self.same_optimizer else "its state starts afresh"
            yield f"the code's optimizer and schedule now apply, and {kept}: {listing(self.conflicts, 4, '; ')}"
            return
        changed = listing(self.values, 4, "; ")
        if self.values and allowed:
            yield f"the code's hyperparameters now apply: {changed}"
        elif self.values:
            yield f"the checkpoint's hyperparameters still apply: {changed}. Pass {FLAG} to take the code's"
        if self.function_changed:
            yield (
                "the function of the learning-rate schedule has changed since the checkpoint. A function is code, "
                "so the code's applies from here on; put it back to keep the old schedule"
            )
        if self.attributes:
            changed = listing(self.attributes, 4, "; ")
            yield f"the optimizer was built with other options, and the code's apply: {changed}"
        yield from self.membership


def declare(state: OptimizerState, schedule: Schedule | None) -> dict[str, Any]:
    """Describe an optimizer and its scheduler as the recipe has just built them."""
    groups = state.groups()
    parts = list(_parts(schedule.scheduler)) if schedule else []
    return {
        "optimizer": type(state.optimizer).__name__,
        "groups": copy.deepcopy(groups),
        "attributes": state.options(),
        "scheduler": " of ".join(type(part).__name__ for part in parts) or "no scheduler",
        "schedule": schedule.state() if schedule else None,
        "curves": [[value for part in parts for value in _curve(part, number)] for number in range(len(groups))],
    }


def compare(
    current: dict[str, Any], declared: dict[str, Any], saved_groups: list[Group], *, by_metric: bool = False
) -> Changes:
    """Compare the `current` declaration with the one that was `declared` in a checkpoint.

    A schedule that goes `by_metric` cannot be gone through again, so a changed one starts from the rates reached.
    """
    changes = Changes(copy.deepcopy(current), same_optimizer=current["optimizer"] == declared["optimizer"])
    for kind in ("optimizer", "scheduler"):
        if current[kind] != declared[kind]:
            changes.conflicts.append(f"the checkpoint has {declared[kind]} and the code {current[kind]}")
    try:
        matches = match_groups(current["groups"], saved_groups)
    except ResumeMismatch as error:
        changes.conflicts.append(str(error))
    if changes.conflicts:
        return changes

    scheduled = current["schedule"] is not None
    for number, (group, match) in enumerate(zip(current["groups"], matches, strict=True)):
        if match is None:
            changes.new_groups = True
            continue
        # A group that the run added as it went was never declared.
        was_declared = match < len(declared["groups"])
        before = hyperparameters((declared["groups"] if was_declared else saved_groups)[match])
        now = hyperparameters(group)
        keys = {key for key in now.keys() & before.keys() if not _same(now[key], before[key])}
        changes.options[number] = keys
        changes.declaration["groups"][number].update(before)
        # A scheduler moves the optimizer's own rate to initial_lr, and puts its first step in its place.
        for key in sorted(keys - ({"lr"} if "initial_lr" in now else set())):
            label = ("lr" if key == "initial_lr" else key) + (f" of group {number}" if len(matches) > 1 else "")
            changes.values.append(_sentence(label, before[key], now[key]))
        changes.schedule_changed |= scheduled and any("lr" in key or "momentum" in key for key in keys)
        if was_declared and not _same(current["curves"][number], declared["curves"][match]):
            changes.function_changed = changes.schedule_changed = True

    if scheduled:
        before = changes.declaration["schedule"] = reorder(declared["schedule"], current["schedule"], matches)
        found = list(_scheduler_differences(before, current["schedule"]))
        changes.values += found
        changes.schedule_changed |= bool(found)
    if changes.schedule_changed:
        for keys in (keys for keys in changes.options.values() if not by_metric or keys & {"lr", "initial_lr"}):
            keys |= {"lr", "initial_lr"}
            if current["schedule"].get("cycle_momentum"):
                keys |= {"betas", "momentum"}

    for path, value in declared.get("attributes", {}).items():
        if not _same(value, current["attributes"].get(path, value)):
            changes.attributes.append(_sentence(path, value, current["attributes"][path]))

    ours = {name for group in current["groups"] for name in group["params"]}
    if joined := ours - {name for group in saved_groups for name in group["params"]}:
        changes.membership.append(f"the optimizer now also holds {listing(sorted(joined))}")
    if left := {name for group in declared["groups"] for name in group["params"]} - ours:
        changes.membership.append(f"the optimizer no longer holds {listing(sorted(left))}")
    return changes


def reorder(saved: dict[str, Any], current: dict[str, Any], matches: list[int | None]) -> dict[str, Any]:
    """A scheduler's saved state, with its values for each group in the order of the present groups."""
    state = dict(saved)
    for key in _PER_GROUP:
        if isinstance(saved.get(key), list):
            state[key] = []
            for number, match in enumerate(matches):
                if match is not None and match < len(saved[key]):
                    state[key].append(saved[key][match])
                elif number < len(current.get(key, [])):
                    state[key].append(current[key][number])
    if "_schedulers" in saved:
        pairs = zip(saved["_schedulers"], current["_schedulers"], strict=True)
        state["_schedulers"] = [reorder(old, new, matches) for old, new in pairs]
    return state


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    # SequentialLR and ChainedScheduler show their parts only under this name, here and in their state.
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _parts(part)


def _curve(scheduler: Any, group: int) -> Iterator[float | None]:
    """The values of a group's `lr_lambda`, if it has one, at the sampled steps."""
    for function in getattr(scheduler, "lr_lambdas", [])[group : group + 1]:
        # The attributes of a callable object are part of the scheduler's state.
        if not keeps_state(function) and (
            isinstance(function, FunctionType) or not getattr(function, "__dict__", None)
        ):
            for step in _SAMPLED_STEPS:
                try:
                    yield float(function(step))
                except Exception:  # It need not be defined beyond the last step.
                    yield None


def _scheduler_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    # Keys that only one side has come from another version of torch.
    for key in (key for key in now if key in before and key not in ("base_lrs", "_last_lr", "base_values")):
        if key == "_schedulers":
            for old, new in zip(before[key], now[key], strict=True):
                yield from _scheduler_differences(old, new)
        elif key == "lr_lambdas" and _one_object(before[key], now[key]):
            yield from _scheduler_differences(before[key][0], now[key][0])
        elif not _same(before[key], now[key]):
            yield _sentence(f"the scheduler's {key.lstrip('_')}", before[key], now[key])


def _one_object(before: Any, now: Any) -> bool:
    """Whether on each side all groups have one callable object, with attributes of the same names."""
    alike = all(
        side and all(isinstance(each, dict) and _same(each, side[0]) for each in side) for side in (before, now)
    )
    return alike and len(before) == len(now) and KIND not in now[0] and before[0].keys() == now[0].keys()


def _sentence(label: str, before: Any, now: Any) -> str:
    return f"{label} is {_plain(before)!r:.60} in the checkpoint and {_plain(now)!r:.60} in the code"


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.tolist()
    if isinstance(value, Mapping) and KIND in value:
        return _plain(as_data(value, {}))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _same(first: Any, second: Any) -> bool:
    first, second = _plain(first), _plain(second)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        # Two machines may round a cosine differently.
        return math.isclose(first, second, rel_tol=1e-9) or (math.isnan(first) and math.isnan(second))
    return bool(first == second)
