"""The optimizers and their schedulers: stepping them, saving them, and bringing them back."""

import copy
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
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
    """One optimizer as it was read, with the verdict on what the recipe has changed since."""

    state: dict[Tensor, dict[str, Any]]
    groups: list[Group]
    record: dict[str, Any]
    changes: Changes


class Optimizers:
    """Beside the live values, it saves what the recipe declared, to tell a changed recipe from a schedule at work."""

    def __init__(
        self,
        optimizers: list[Optimizer],
        make_scheduler: Callable[[Optimizer], Any] | None,
        named: Mapping[str, Tensor],
    ) -> None:
        self.optimizers, self.named = optimizers, named
        self._schedulers = [_check(make_scheduler(each)) if make_scheduler else None for each in optimizers]
        self._fresh = [declare(*pair, named) for pair in zip(optimizers, self._schedulers, strict=True)]
        self._declared = list(self._fresh)
        self._frozen = self._frozen_now()
        self._made_state = [{id(key) for key in optimizer.state} for optimizer in optimizers]

    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0)

    def update(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def advance(self, *, updated: bool) -> None:
        for scheduler in filter(None, self._schedulers):
            scheduler.step() if updated else _step_quietly(scheduler, 1)

    def state(self) -> dict[Key, Any]:
        state: dict[Key, Any] = {("frozen",): {"declared": self._frozen, "now": self._frozen_now()}}
        for index, (optimizer, scheduler) in enumerate(zip(self.optimizers, self._schedulers, strict=True)):
            replicated = []
            for name, fields in optimizer_fields(optimizer, self.named).items():
                for field, value in fields.items():
                    state["optimizer", index, "state", name, field] = value
                    if isinstance(value, DTensor) and value.shape != self.named[name].shape:
                        replicated.append((name, field))
            state["optimizer", index, "param_groups"] = optimizer_groups(optimizer, self.named)
            state["schedule", index] = {
                "declared": self._declared[index],
                "scheduler": scheduler.state_dict() if scheduler else None,
                "shared": {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)},
                "replicated": replicated,
            }
        return state

    def check(self, stored: Stored, *, allowed: bool) -> None:
        """Refuse a checkpoint whose optimizers cannot go on as the recipe's."""
        count = sum(key[0] == "schedule" for key in stored.entries)
        problems = []
        if count != len(self.optimizers):
            problems.append(f"the checkpoint has {count} optimizers, and the recipe {len(self.optimizers)}")
        for index in range(min(count, len(self.optimizers))):
            problems += self._compare(stored, index)[2].conflicts
        if problems and not allowed:
            raise ResumeMismatch(
                f"the optimizer differs from the checkpoint's: {listing(problems, separator='; ')}. Put the recipe "
                f"back, or pass {FLAG} to go on with the new one and whatever state fits it"
            )

    def read(self, stored: Stored, fitting: Collection[str]) -> list[LoadedOptimizer | None]:
        """Read the state of the `fitting` parameters. The present state is dropped first, to make room."""
        named = {name: parameter for name, parameter in self.named.items() if name in fitting}
        saved: list[LoadedOptimizer | None] = []
        for index, optimizer in enumerate(self.optimizers):
            # Some optimizers make their state in the constructor, and cannot do without it.
            made = self._made_state[index]
            for key in [key for key in optimizer.state if id(key) not in made]:
                del optimizer.state[key]
            if ("schedule", index) not in stored.entries:
                saved.append(None)
                continue
            groups, record, changes = self._compare(stored, index)
            state = {}
            if changes.same_optimizer:
                replicated = {tuple(field) for field in record["replicated"]}
                state = read_optimizer(optimizer, index, named, stored, replicated)
            saved.append(LoadedOptimizer(state, groups, record, changes))
        return saved

    def reset(self) -> None:
        """Go back to the groups and schedulers that the recipe built."""
        for optimizer, scheduler, fresh in zip(self.optimizers, self._schedulers, self._fresh, strict=True):
            del optimizer.param_groups[len(fresh["groups"]) :]
            for group, options in zip(optimizer.param_groups, fresh["groups"], strict=True):
                set_options(group, options)
            if scheduler:
                scheduler.load_state_dict(copy.deepcopy(fresh["schedule"]))
        self._declared = list(self._fresh)

    def apply(self, saved: list[LoadedOptimizer | None], step: int, *, allowed: bool, notify: Notify) -> None:
        for index, each in enumerate(saved):
            if each is None:
                _step_quietly(self._schedulers[index], step)
                continue
            who = f"optimizer {index}: " if len(saved) > 1 else ""
            for notice in each.changes.notices(allowed=allowed):
                notify(who + notice)
            self._apply(index, each, step, allowed)

    def apply_frozen(self, saved: Mapping[str, list[str]], notify: Notify) -> None:
        """A parameter that the run itself froze or unfroze stays so, unless the recipe has changed its mind."""
        edited = (set(saved["declared"]) ^ set(self._frozen)) & self.named.keys()
        frozen = (set(saved["now"]) - edited) | (edited & set(self._frozen))
        for name, parameter in self.named.items():
            parameter.requires_grad_(name not in frozen)
        for verb, names in (("freezes", edited & frozen), ("trains", edited - frozen)):
            if names:
                notify(f"the recipe now {verb} {listing(sorted(names))}; their optimizer state is kept")

    def _apply(self, index: int, saved: LoadedOptimizer, step: int, allowed: bool) -> None:
        optimizer, scheduler, changes = self.optimizers[index], self._schedulers[index], saved.changes
        optimizer.state.update(saved.state)
        if changes.same_optimizer:
            optimizer.state.update(saved.record["shared"])
        if changes.conflicts:
            _step_quietly(scheduler, step)
            return
        take_recipe = allowed and bool(changes.values or changes.functions)
        if take_recipe or changes.new_groups:
            _step_quietly(scheduler, step)

        # Groups that the run added as it went, unless an extra has just added them again.
        held = {name for group in optimizer_groups(optimizer, self.named) for name in group["params"]}
        for group in saved.groups[len(saved.record["declared"]["groups"]) :]:
            if held.isdisjoint(group["params"]) and (names := [n for n in group["params"] if n in self.named]):
                optimizer.add_param_group({**hyperparameters(group), "params": [self.named[n] for n in names]})
        matches = match_groups(optimizer_groups(optimizer, self.named), saved.groups)
        for number, (group, match) in enumerate(zip(optimizer.param_groups, matches, strict=True)):
            if match is not None:
                ours = changes.keys.get(number, set()) if take_recipe else set()
                set_options(group, {key: value for key, value in saved.groups[match].items() if key not in ours})
        if not take_recipe:
            self._declared[index] = changes.standing
        if scheduler and not (take_recipe and changes.schedule_changed):
            scheduler.load_state_dict(reorder(saved.record["scheduler"], scheduler.state_dict(), matches))
            if changes.functions and isinstance(scheduler, LambdaLR):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    for group, rate in zip(optimizer.param_groups, scheduler.get_lr(), strict=False):
                        set_options(group, {"lr": rate})

    def _compare(self, stored: Stored, index: int) -> tuple[list[Group], dict[str, Any], Changes]:
        keys: list[Key] = [("optimizer", index, "param_groups"), ("schedule", index)]
        values = stored.read(keys)
        groups, record = values[keys[0]], values[keys[1]]
        return groups, record, compare(self._fresh[index], record["declared"], groups)

    def _frozen_now(self) -> list[str]:
        return [name for name, parameter in self.named.items() if not parameter.requires_grad]


def _check(scheduler: Any) -> Any:
    if isinstance(scheduler, ReduceLROnPlateau):
        raise RecipeError(
            "Recipe.scheduler returned a ReduceLROnPlateau, which needs a metric, but schedulers are stepped once "
            "a step with none; use a schedule that depends on the step"
        )
    methods = ("step", "state_dict", "load_state_dict")
    if scheduler is not None and (lacking := [name for name in methods if not hasattr(scheduler, name)]):
        raise RecipeError(
            f"Recipe.scheduler returned a {type(scheduler).__name__}, which has no {listing(lacking)}; return a "
            "scheduler, such as torch.optim.lr_scheduler.LambdaLR(optimizer, function)"
        )
    return scheduler


def _step_quietly(scheduler: Any, times: int) -> None:
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # torch warns of a scheduler that steps before its optimizer.
        for _ in range(times if scheduler else 0):
            scheduler.step()
