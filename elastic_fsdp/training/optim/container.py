"""The optimizers and their schedulers: stepping them, saving them, and bringing them back."""

import copy
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from elastic_fsdp.checkpoint.state import (
    Group,
    Key,
    Stored,
    hyperparameters,
    match_groups,
    optimizer_fields,
    optimizer_groups,
    read_optimizer,
    set_options,
)
from elastic_fsdp.errors import RecipeError, ResumeMismatch
from elastic_fsdp.text import listing
from elastic_fsdp.training.optim.resume_diff import FLAG, Changes, compare, declare, reorder

Notify = Callable[[str], None]


@dataclass(frozen=True)
class LoadedOptimizer:
    """One optimizer as it was read from a checkpoint, and what the recipe has changed since."""

    groups: list[Group]
    record: dict[str, Any]  # Its "schedule" entry.
    changes: Changes
    state: dict[Any, Any] = field(default_factory=dict)  # Filled by `Optimizers.read_state`.


class Optimizers:
    """Saves what the recipe declared beside the live values, to tell a changed recipe from a schedule at work."""

    def __init__(
        self, optimizers: list[Optimizer], make_scheduler: Callable[..., Any] | None, named: Mapping[str, Tensor]
    ) -> None:
        self.optimizers = optimizers
        self._named = named
        self._schedulers = [_check_scheduler(make_scheduler(each)) if make_scheduler else None for each in optimizers]
        self._initial = [declare(*pair, named) for pair in zip(optimizers, self._schedulers, strict=True)]
        self._declared = list(self._initial)  # What is saved. A resume may put the checkpoint's declaration here.
        self._initially_frozen = self._frozen()
        self._initial_state = [{id(key) for key in optimizer.state} for optimizer in optimizers]

    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0)

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def step_schedulers(self, *, skipped: bool) -> None:
        for scheduler in filter(None, self._schedulers):
            if skipped:
                _step_quietly(scheduler, 1)
            else:
                scheduler.step()

    def state(self) -> dict[Key, Any]:
        state: dict[Key, Any] = {("frozen",): {"declared": self._initially_frozen, "now": self._frozen()}}
        for index, (optimizer, scheduler) in enumerate(zip(self.optimizers, self._schedulers, strict=True)):
            replicated = []
            for name, fields in optimizer_fields(optimizer, self._named).items():
                for key, value in fields.items():
                    state["optimizer", index, "state", name, key] = value
                    if isinstance(value, DTensor) and value.shape != self._named[name].shape:
                        replicated.append((name, key))
            state["optimizer", index, "param_groups"] = optimizer_groups(optimizer, self._named)
            state["schedule", index] = {
                "declared": self._declared[index],
                "scheduler": scheduler.state_dict() if scheduler else None,
                "shared": {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
                "replicated": replicated,
            }
        return state

    def read_settings(self, stored: Stored, *, allowed: bool) -> list[LoadedOptimizer]:
        """Read the optimizers that both sides have, less their state. Refuse any that cannot go on as the recipe's."""
        count = sum(key[0] == "schedule" for key in stored.entries)
        all_loaded = []
        for index, initial in enumerate(self._initial[:count]):
            values = stored.read([("optimizer", index, "param_groups"), ("schedule", index)])
            groups = values["optimizer", index, "param_groups"]
            record = values["schedule", index]
            all_loaded.append(LoadedOptimizer(groups, record, compare(initial, record["declared"], groups)))
        problems = [conflict for loaded in all_loaded for conflict in loaded.changes.conflicts]
        if count != len(self.optimizers):
            problems.insert(0, f"the checkpoint has {count} optimizers, and the recipe {len(self.optimizers)}")
        if problems and not allowed:
            raise ResumeMismatch(
                f"the optimizer differs from the checkpoint's: {listing(problems, separator='; ')}. Put the recipe "
                f"back, or pass {FLAG} to go on with the new one and whatever state fits it"
            )
        return all_loaded

    def read_state(self, stored: Stored, all_loaded: list[LoadedOptimizer], fitting: Collection[str]) -> None:
        """Read the state of the `fitting` parameters. The present state is dropped first, to make room."""
        named = {name: parameter for name, parameter in self._named.items() if name in fitting}
        for optimizer, initial in zip(self.optimizers, self._initial_state, strict=True):
            # Some optimizers make their state in the constructor, and cannot do without it.
            for key in [key for key in optimizer.state if id(key) not in initial]:
                del optimizer.state[key]
        for index, loaded in enumerate(all_loaded):
            if loaded.changes.same_optimizer:
                replicated = {tuple(pair) for pair in loaded.record["replicated"]}
                loaded.state.update(read_optimizer(self.optimizers[index], index, named, stored, replicated))
                loaded.state.update(loaded.record["shared"])

    def reset(self) -> None:
        """Go back to the groups and schedulers that the recipe built."""
        for optimizer, scheduler, initial in zip(self.optimizers, self._schedulers, self._initial, strict=True):
            del optimizer.param_groups[len(initial["groups"]) :]
            for group, options in zip(optimizer.param_groups, initial["groups"], strict=True):
                set_options(group, options)
            if scheduler:
                scheduler.load_state_dict(copy.deepcopy(initial["schedule"]))
        self._declared = list(self._initial)

    def load(self, all_loaded: list[LoadedOptimizer], step: int, *, allowed: bool, notify: Notify) -> None:
        """Take on what was read. Where changes are `allowed`, the recipe's hyperparameters win."""
        for index, loaded in enumerate(all_loaded):
            prefix = f"optimizer {index}: " if len(self.optimizers) > 1 else ""
            for notice in loaded.changes.notices(allowed=allowed):
                notify(prefix + notice)
            self._load_one(index, loaded, step, allowed)
        for scheduler in self._schedulers[len(all_loaded) :]:
            _step_quietly(scheduler, step)

    def load_frozen(self, saved: Mapping[str, list[str]], notify: Notify) -> None:
        """Set `requires_grad` as it was in the run, except where the recipe now declares something else."""
        edited = (set(saved["declared"]) ^ set(self._initially_frozen)) & self._named.keys()
        frozen = (set(saved["now"]) - edited) | (edited & set(self._initially_frozen))
        for name, parameter in self._named.items():
            parameter.requires_grad_(name not in frozen)
        for verb, names in (("freezes", edited & frozen), ("trains", edited - frozen)):
            if names:
                notify(f"the recipe now {verb} {listing(sorted(names))}; their optimizer state is kept")

    def _load_one(self, index: int, saved: LoadedOptimizer, step: int, allowed: bool) -> None:
        optimizer, scheduler = self.optimizers[index], self._schedulers[index]
        changes = saved.changes
        optimizer.state.update(saved.state)
        if changes.conflicts:
            _step_quietly(scheduler, step)
            return
        take_recipe = allowed and bool(changes.values or changes.function_changed)
        if take_recipe or changes.new_groups:
            _step_quietly(scheduler, step)

        # Groups that the run added as it went, unless an extra has just added them again.
        held = {name for group in optimizer_groups(optimizer, self._named) for name in group["params"]}
        for group in saved.groups[len(saved.record["declared"]["groups"]) :]:
            parameters = [self._named[name] for name in group["params"] if name in self._named]
            if parameters and held.isdisjoint(group["params"]):
                optimizer.add_param_group({**hyperparameters(group), "params": parameters})
        matches = match_groups(optimizer_groups(optimizer, self._named), saved.groups)
        for number, (group, match) in enumerate(zip(optimizer.param_groups, matches, strict=True)):
            if match is not None:
                kept = changes.options.get(number, set()) if take_recipe else set()
                set_options(group, {key: value for key, value in saved.groups[match].items() if key not in kept})
        if not take_recipe:
            self._declared[index] = changes.declaration
        if scheduler and not (take_recipe and changes.schedule_changed):
            scheduler.load_state_dict(reorder(saved.record["scheduler"], scheduler.state_dict(), matches))
            if changes.function_changed and isinstance(scheduler, LambdaLR):
                with warnings.catch_warnings(action="ignore"):  # torch warns of get_lr outside a step.
                    for group, rate in zip(optimizer.param_groups, scheduler.get_lr(), strict=False):
                        set_options(group, {"lr": rate})

    def _frozen(self) -> list[str]:
        return [name for name, parameter in self._named.items() if not parameter.requires_grad]


def _check_scheduler(scheduler: Any) -> Any:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise RecipeError(
            "Recipe.scheduler returned a ReduceLROnPlateau, which needs a metric, but schedulers are stepped once "
            "a step with none; use a schedule that depends on the step"
        )
    lacking = [name for name in ("step", "state_dict", "load_state_dict") if not hasattr(scheduler, name)]
    if scheduler is not None and lacking:
        raise RecipeError(
            f"Recipe.scheduler returned a {type(scheduler).__name__}, which has no {listing(lacking)}; return a "
            "scheduler, such as torch.optim.lr_scheduler.LambdaLR(optimizer, function)"
        )
    return scheduler


def _step_quietly(scheduler: Any, times: int) -> None:
    # torch warns of a scheduler that steps before its optimizer.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        for _ in range(times if scheduler else 0):
            scheduler.step()
