"""The optimizers and their schedulers: stepping them, saving them, and bringing them back."""

import copy
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from elastic_fsdp.checkpoint.outline import Outliner
from elastic_fsdp.checkpoint.state import (
    Group,
    Key,
    Stored,
    hyperparameters,
    match_groups,
    optimizer_groups,
    set_options,
)
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError, ResumeMismatch
from elastic_fsdp.text import listing
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.attributes import has_modes
from elastic_fsdp.training.optim.exchange import Exchange
from elastic_fsdp.training.optim.factory import Construction
from elastic_fsdp.training.optim.probe import Placement, Verdicts, is_torchs, probe
from elastic_fsdp.training.optim.resume_diff import FLAG, Changes, compare, declare, reorder
from elastic_fsdp.training.optim.schedule import Schedule
from elastic_fsdp.training.optim.state import LoadedState, OptimizerState
from elastic_fsdp.training.optim.watch import ModelTensors
from elastic_fsdp.training.optim.whole import WholeTensors

Notify = Callable[[str], None]

_COSTS = {
    "owners": (
        "each parameter is updated whole, on one worker. Every step sends the weights and gradients to their owners "
        "and the weights back, and a worker needs room for two more shares of the weights"
    ),
    "everywhere": (
        "every worker updates all of its parameters whole, since their updates depend on each other. Every step "
        "gathers their weights and gradients, and each worker needs room for those and all of the optimizer's state"
    ),
}


@dataclass
class LoadedOptimizer:
    """One optimizer as it was read from a checkpoint, and what the recipe has changed since."""

    groups: list[Group]
    record: dict[str, Any]  # Its "schedule" entry.
    changes: Changes
    state: LoadedState | None = None  # Set by `Optimizers.read_state`.


class Optimizers:
    """Saves what the recipe declared beside the live values, to tell a changed recipe from a schedule at work."""

    def __init__(
        self,
        optimizers: list[Any],
        schedule_of: Callable[[Any], Schedule | None],
        sharded: ShardedModel,
        seed: int,
        notify: Notify,
        *,
        exact: bool,
        known: Verdicts | None = None,
        construction: Construction | None = None,
    ) -> None:
        """Choose how each optimizer runs. It is collective."""
        self._named = named = sharded.parameters
        self._mesh = sharded.mesh
        self._seed = seed
        self._notify = notify
        self._exact = exact
        self.optimizers = optimizers
        for optimizer in optimizers:
            optimizer_groups(optimizer, named)  # Refuses tensors that are not the model's.
        model = ModelTensors(sharded.model)
        self._construction = construction or Construction(model)
        decide = functools.partial(known.recall_or_probe, tuple(sharded.mesh.shape)) if known else probe
        self.verdicts = []
        for optimizer in optimizers:
            with _unscheduled(optimizer):
                self.verdicts.append(decide(optimizer, named, model, exact=exact))
        seed_all(seed, 0, 0, "optimizer")
        self._schedules = list(map(schedule_of, optimizers))
        self.states = [OptimizerState(o, named, v.classes) for o, v in zip(self.optimizers, self.verdicts, strict=True)]
        for state, verdict in zip(self.states, self.verdicts, strict=True):
            self._place(state, verdict.placement, f"cannot run on shards (it {verdict.reason})")
        self._initial = [declare(*pair) for pair in zip(self.states, self._schedules, strict=True)]
        self._declared = list(self._initial)  # What is saved. A resume may put the checkpoint's declaration here.
        self._initially_frozen = self._frozen()
        self._with_modes = [state for state in self.states if has_modes(state.optimizer)]
        self._switched: set[OptimizerState] = set()  # Those on which the loop itself has called `eval()`.
        self.taken: dict[int, LoadedState] = {}  # By optimizer, state from elsewhere for `start` to load.
        self._trained: set[int] = set()  # The ids of the parameters that may have state, which `eval()` may move.

    def inexact(self) -> str | None:
        """Why the bits of the updates depend on the world size, if they do."""
        for optimizer, verdict in zip(self.optimizers, self.verdicts, strict=True):
            if not verdict.exact:
                cause = "where the parameters are cut" if verdict.placement == "shards" else "where the run resumes"
                advice = " (try it without fused=True)" if any(g.get("fused") for g in optimizer.param_groups) else ""
                if verdict.placement == "shards" and not self._exact:
                    advice += ", unless exact is set"
                return f"the result of {type(optimizer).__name__} depends on {cause}{advice}"
        return None

    def state_bytes(self, *, certain: bool) -> int:
        """How large the state will be, over all shards. Only that of torch's own optimizers is `certain`."""
        return sum(
            int(verdict.state_ratio * parameter.numel() * parameter.itemsize)
            for optimizer, verdict in zip(self.optimizers, self.verdicts, strict=True)
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad and (is_torchs(optimizer) or not certain)
        )

    def start(self, *, new_weights: bool) -> None:
        """Begin a new run, once the weights have their values. It is collective."""
        if new_weights:
            seed_all(self._seed, 0, 0, "optimizer")
            self._construction.repeat(strict=True)
        self._construction.forget()
        while self.taken:
            index, loaded = self.taken.popitem()
            self.states[index].load(loaded)
            self._trained |= {id(self._named[name]) for name in loaded.names}
        for state in self._with_modes:
            state.call("train")

    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0) if self.optimizers else 0.0

    def step(
        self, state: OptimizerState, around_hook: Callable[[], AbstractContextManager[None]], *args: Any, **kwargs: Any
    ) -> None:
        def wrap(hook: Callable[..., Any]) -> Callable[..., Any]:
            def run(*args: Any, **kwargs: Any) -> Any:
                with around_hook():
                    return hook(*args, **kwargs)

            return run

        if self._with_modes:
            self._trained |= {id(parameter) for parameter in self._named.values() if parameter.requires_grad}
        with state.parts.wrapping_hooks(wrap):
            state.call("step", *args, **kwargs)

    def switch(self, state: OptimizerState, mode: str) -> None:
        """Call `train` or `eval` for a loop that does so itself."""
        state.call(mode)
        self._switched = self._switched | {state} if mode == "eval" else self._switched - {state}

    def refuse_eval_mode(self) -> None:
        if self._switched:
            name = type(next(iter(self._switched)).optimizer).__name__
            raise RecipeError(f"a step ends with the {name} in eval mode; call its train() again within the step")

    @property
    def schedules(self) -> list[Schedule]:
        return list(filter(None, self._schedules))

    def step_schedulers(self, metrics: Mapping[str, float], *, skipped: bool) -> None:
        for schedule in self.schedules:
            if skipped:
                schedule.step_quietly(1)
            else:
                schedule.step()
            schedule.observe("train", metrics)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Give the model the weights that `optimizer.eval()` gives it. It is collective."""
        if not self._trained:  # Some cannot switch before their first step.
            yield
            return
        # `train()` comes back to the weights only up to rounding.
        shards = [local(self._named[name]) for name in self._with_two_weights()]
        copies = [shard.detach().clone() for shard in shards]
        in_training = [state for state in self._with_modes if state not in self._switched]
        for state in in_training:
            state.call("eval")
        yield
        for state in reversed(in_training):
            state.call("train")
        with torch.no_grad():
            for shard, original in zip(shards, copies, strict=True):
                shard.copy_(original)

    def state(self, model: Mapping[Key, Any]) -> dict[Key, Any]:
        """The optimizers' entries, and those of `model` that differ for evaluation. It is collective."""
        state: dict[Key, Any] = {}
        if indices := self._with_two_weights():
            with self.evaluating():
                copies = {id(self._named[name]): self._named[name].detach().clone() for name in indices}
            for key, value in model.items():
                # The model's `state_dict()` may show a parameter as another object.
                found = copies.get(id(value), copies.get(id(self._named.get(str(key[-1])))))
                if key[0] == "model" and found is not None:
                    state[key] = found
            state |= {("optimizer", i, "training_weights", name): self._named[name] for name, i in indices.items()}
        state["frozen",] = {"declared": self._initially_frozen, "now": self._frozen()}
        for index, (each, schedule) in enumerate(zip(self.states, self._schedules, strict=True)):
            if each.whole:
                each.whole.adopt()
            shared = {("optimizer", index, "param_groups"): each.groups(), **each.shared_entries(index)}
            if each.whole and not each.whole.everywhere:
                _check_shared(each.optimizer, shared)
            state |= each.entries(index) | shared
            state["schedule", index] = {
                "declared": self._declared[index],
                "scheduler": schedule.state() if schedule else None,
                "replicated": each.replicated(),
                "placement": "shards" if not each.whole else "everywhere" if each.whole.everywhere else "owners",
            }
        return state

    def read_settings(self, stored: Stored, *, allowed: bool) -> list[LoadedOptimizer]:
        """Read the optimizers that both sides have, less their state. Refuse any that cannot go on as the recipe's."""
        count = sum(key[0] == "schedule" for key in stored.entries)
        all_loaded = []
        for index, initial in enumerate(self._initial[:count]):
            found = stored.read([("optimizer", index, "param_groups"), ("schedule", index)])
            groups = found["optimizer", index, "param_groups"]
            record, schedule = found["schedule", index], self._schedules[index]
            changes = compare(initial, record["declared"], groups, by_metric=bool(schedule and schedule.by_metric))
            all_loaded.append(LoadedOptimizer(groups, record, changes))
        problems = [conflict for loaded in all_loaded for conflict in loaded.changes.conflicts]
        if count != len(self.optimizers):
            problems.insert(0, f"the checkpoint has {count} optimizers, and the code {len(self.optimizers)}")
        if problems and not allowed:
            raise ResumeMismatch(
                f"the optimizer differs from the checkpoint's: {listing(problems, separator='; ')}. Put the code "
                f"back, or pass {FLAG} to go on with the new one and whatever state fits it"
            )
        return all_loaded

    def read_state(
        self, stored: Stored, all_loaded: list[LoadedOptimizer], fitting: Collection[str], *, trains: bool
    ) -> None:
        """Read the state of the `fitting` parameters. The present state is dropped first, to make room."""
        for state in self.states:
            state.drop()
        for index, loaded in enumerate(all_loaded):
            state = self.states[index]
            if not loaded.changes.same_optimizer or not (trains or _may_hold_weights(state.optimizer)):
                continue
            if not state.whole:  # Trials at another world size may have found what those at this one did not.
                self._place(state, loaded.record.get("placement", "shards"), "has whole state in the checkpoint")
            replicated = {tuple(pair) for pair in loaded.record["replicated"]}
            loaded.state = state.read(stored, index, fitting, replicated)
            self._trained |= {id(self._named[name]) for name in loaded.state.names}
            keys = {("optimizer", index, "training_weights", name): self._named[name] for name in fitting}
            stored.read_into({key: parameter for key, parameter in keys.items() if key in stored.entries})

    def reset(self) -> None:
        """Go back to the groups and schedulers that the recipe built, once the weights have their values."""
        seed_all(self._seed, 0, 0, "optimizer")
        self._construction.repeat(strict=False)  # For parameters that have no state in the checkpoint.
        self._construction.forget()
        for optimizer, schedule, initial in zip(self.optimizers, self._schedules, self._initial, strict=True):
            del optimizer.param_groups[len(initial["groups"]) :]
            for group, options in zip(optimizer.param_groups, initial["groups"], strict=True):
                set_options(group, copy.deepcopy(options))
            if schedule:
                schedule.load(initial["schedule"], 0)
        self._declared = list(self._initial)

    def load(self, all_loaded: list[LoadedOptimizer], step: int, *, allowed: bool, notify: Notify) -> None:
        """Take on what was read. Where changes are `allowed`, the recipe's hyperparameters win."""
        for state in self._with_modes:
            state.call("train")  # Before it has state, this moves no weights.
        for index, loaded in enumerate(all_loaded):
            prefix = f"optimizer {index}: " if len(self.optimizers) > 1 else ""
            for notice in loaded.changes.notices(allowed=allowed):
                notify(prefix + notice)
            predates = "placement" not in loaded.record and not loaded.record["shared"]
            if predates and step and loaded.state and self.verdicts[index].has_shared_state:
                notify(f"{prefix}the checkpoint lacks the state in the optimizer's attributes, which starts afresh")
            self._load_one(index, loaded, step, allowed)
        for schedule in filter(None, self._schedules[len(all_loaded) :]):
            schedule.step_quietly(step)

    def load_frozen(self, saved: Mapping[str, list[str]], notify: Notify) -> None:
        """Set `requires_grad` as it was in the run, except where the recipe now declares something else."""
        edited = (set(saved["declared"]) ^ set(self._initially_frozen)) & self._named.keys()
        frozen = (set(saved["now"]) - edited) | (edited & set(self._initially_frozen))
        for name, parameter in self._named.items():
            parameter.requires_grad_(name not in frozen)
        for verb, names in (("freezes", edited & frozen), ("trains", edited - frozen)):
            if names:
                notify(f"the code now {verb} {listing(sorted(names))}; their optimizer state is kept")

    def _load_one(self, index: int, saved: LoadedOptimizer, step: int, allowed: bool) -> None:
        optimizer, state, schedule = self.optimizers[index], self.states[index], self._schedules[index]
        changes = saved.changes
        if saved.state:
            state.load(saved.state)
            for key, value in saved.record.get("shared", {}).items():  # Where older checkpoints have it.
                optimizer.state[key] = value
        step = schedule.steps_in(saved.record["scheduler"], step) if schedule else step
        take_recipe = allowed and bool(changes.values or changes.function_changed)
        if schedule and (changes.conflicts or take_recipe or changes.new_groups or schedule.holds_code()):
            schedule.step_quietly(step)
        if changes.conflicts:
            return

        # Groups that the run added as it went, unless an extra has just added them again.
        held = {name for group in state.groups() for name in group["params"]}
        for group in saved.groups[len(saved.record["declared"]["groups"]) :]:
            parameters = [self._named[name] for name in group["params"] if name in self._named]
            if parameters and held.isdisjoint(group["params"]):
                optimizer.add_param_group({**hyperparameters(group), "params": parameters})
        matches = match_groups(state.groups(), saved.groups)
        for number, (group, match) in enumerate(zip(optimizer.param_groups, matches, strict=True)):
            if match is not None:
                kept = changes.options.get(number, set()) if take_recipe else set()
                set_options(group, {key: value for key, value in saved.groups[match].items() if key not in kept})
        if saved.state:
            state.load_groups(saved.state, matches)
        if not take_recipe:
            self._declared[index] = changes.declaration
        if schedule and not (take_recipe and changes.schedule_changed):
            schedule.load(reorder(saved.record["scheduler"], schedule.state(), matches), step)
            if changes.function_changed and isinstance(schedule.scheduler, LambdaLR):
                with warnings.catch_warnings(action="ignore"):  # torch warns of get_lr outside a step.
                    for group, rate in zip(optimizer.param_groups, schedule.scheduler.get_lr(), strict=False):
                        set_options(group, {"lr": rate})

    def _place(self, state: OptimizerState, placement: Placement, reason: str) -> None:
        if placement != "shards":
            state.whole = WholeTensors(state.parts, Exchange(self._mesh), everywhere=placement == "everywhere")
            self._notify(f"{type(state.optimizer).__name__} {reason}, so {_COSTS[placement]}")

    def _with_two_weights(self) -> dict[str, int]:
        """The parameters that `eval()` may move, and the number of the optimizer that does so."""
        indices = {
            name: self.states.index(state)
            for state in self._with_modes
            for group in state.groups()
            for name in group["params"]
        }
        return {name: index for name, index in indices.items() if id(self._named[name]) in self._trained}

    def _frozen(self) -> list[str]:
        return [name for name, parameter in self._named.items() if not parameter.requires_grad]


def _may_hold_weights(optimizer: Any) -> bool:
    """Whether an evaluation might take its weights from the optimizer's state."""
    return not is_torchs(optimizer) or isinstance(optimizer, torch.optim.ASGD)


@contextmanager
def _unscheduled(optimizer: Any) -> Iterator[None]:
    """Undo what a scheduler has done to an optimizer. At a warm-up's rate of 0, trial steps would show nothing."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if "initial_lr" in group and "lr" in group]
    counted = hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")  # The mark of torch's schedulers.
    wrapper = {"step": vars(optimizer).pop("step")} if counted else {}
    for group, _ in rates:
        group["lr"] = group["initial_lr"]
    try:
        yield
    finally:
        vars(optimizer).update(wrapper)
        for group, rate in rates:
            group["lr"] = rate


def _check_shared(optimizer: Any, entries: Mapping[Key, Any]) -> None:
    """Refuse to save an optimizer with owners whose parameters have turned out to depend on each other."""
    text = repr(Outliner({}, lambda _: False).outline(list(entries.items())))
    if len(set(all_gather_object(text))) > 1:
        raise RecipeError(
            f"the groups or attributes of {type(optimizer).__name__} differ from worker to worker, although each "
            "worker updates its own parameters whole. Keep what depends on a parameter in optimizer.state[parameter], "
            "and do not compute the groups' options from that state"
        )
