"""A model's and an optimizer's state as flat entries, and the way back.

What is stored decides what is loaded. Fresh objects are never used as a template, and never stepped to make one.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from elastic_fsdp.checkpoint.format.manifest import Key, dtype_name
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.distributed.dtensor import fill, gathered, local
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import RecipeError, ResumeMismatch
from elastic_fsdp.text import listing

Layout = tuple[tuple[int, ...], torch.dtype]  # A tensor's shape and dtype.
Group = dict[str, Any]  # An optimizer's parameter group.

# These options choose an implementation, which is the business of the running process.
_LOCAL_OPTIONS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})
HOST_FIELDS = ("step", "mu_product")  # As in torch, they stay on the host unless the update reads them on the device.
_SCALAR_FIELDS = (*HOST_FIELDS, "eta", "mu")  # Those that torch's optimizers keep as one number for a parameter.


@dataclass(frozen=True)
class Stored:
    """State that can be read in parts, with no collectives: a checkpoint, another tool's files, or a dict."""

    entries: Mapping[Key, Layout | None]  # The shape and dtype of each tensor, and None for other values.
    read_into: Callable[[Mapping[Key, Tensor]], None]
    read: Callable[[list[Key]], Mapping[Key, Any]]
    # From each later name of a tied tensor to its first, or None where ties were not recorded.
    ties: Mapping[Key, Key] | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Stored":
        entries = {
            key: None if entry.shape is None else (tuple(entry.shape), entry.torch_dtype)
            for key, entry in checkpoint.manifest.entries.items()
        }
        return cls(entries, checkpoint.read_into, checkpoint.read, checkpoint.manifest.ties)

    @classmethod
    def in_memory(cls, values: Mapping[Key, Any]) -> "Stored":
        """Unlike the others, it makes a collective for each DTensor that is sharded otherwise than its target."""

        @torch.no_grad()
        def read_into(targets: Mapping[Key, Tensor]) -> None:
            for key, target in targets.items():
                value = values[key]
                both = isinstance(value, DTensor) and isinstance(target, DTensor)
                if both and (value.device_mesh, value.placements) == (target.device_mesh, target.placements):  # type: ignore[attr-defined]
                    local(target).copy_(local(value))
                else:
                    fill(target, gathered(value))

        def read(keys: list[Key]) -> dict[Key, Any]:
            return {k: gathered(values[k]) if isinstance(values[k], Tensor) else copy.deepcopy(values[k]) for k in keys}

        return cls({key: layout_of(value) for key, value in values.items()}, read_into, read)


def model_state(model: nn.Module) -> dict[str, Any]:
    """The live tensors under clean names. Tied ones are the same object."""
    clean = cleaner(model)
    # FSDP's own hook puts the shards back first.
    return {clean(name): value for name, value in model.state_dict(keep_vars=True).items()}


def differences(state: Mapping[str, Any], stored: Stored) -> list[str]:
    """How a model's names, shapes, dtypes and ties differ from the stored ones, in both directions."""
    saved = {str(key[1]): layout for key, layout in stored.entries.items() if key[0] == "model"}
    found = [f"{name} is only in the checkpoint" for name in saved if name not in state]
    for name, value in state.items():
        layout = layout_of(value)
        if name not in saved:
            found.append(f"{name} is only in the model")
        elif layout != saved[name] and not is_extra_state(name):
            found.append(f"{name} is {describe(saved[name])} in the checkpoint, {describe(layout)} in the model")
    if (ties := stored.ties) is not None:
        names = [name for name in state if saved.get(name) and isinstance(state[name], Tensor)]
        here = sets_of(names, lambda name: id(state[name]))
        there = sets_of(names, lambda name: ties.get(("model", name), ("model", name)))
        for ours, theirs, where in ((here, there, "model"), (there, here, "checkpoint")):
            unmatched = [tied for tied in ours if len(tied) > 1 and not any(set(tied) <= set(each) for each in theirs)]
            found += [f"{' and '.join(tied)} are tied only in the {where}" for tied in unmatched]
    return found


def sets_of(names: Iterable[str], identity: Callable[[str], object]) -> list[list[str]]:
    """Group the names that have the same `identity`."""
    groups: dict[object, list[str]] = {}
    for name in names:
        groups.setdefault(identity(name), []).append(name)
    return list(groups.values())


def layout_of(value: Any) -> Layout | None:
    return (tuple(value.shape), value.dtype) if isinstance(value, Tensor) else None


def describe(layout: Layout | None) -> str:
    return "no tensor" if layout is None else f"{dtype_name(layout[1])}{list(layout[0])}"


def is_extra_state(name: str) -> bool:
    """Whether this is the value of a module's `get_extra_state`, which may take any form."""
    return name.rpartition(".")[2] == "_extra_state"


def read_model(state: Mapping[str, Any], stored: Stored, names: Iterable[str]) -> dict[str, Any]:
    """Fill the tensors of `state` that `names` lists. Returns the listed values that are not filled in place."""
    targets: dict[int, tuple[Key, Tensor]] = {}
    values: list[Key] = []
    for name in names:
        if isinstance(state[name], Tensor) and not is_extra_state(name):
            targets.setdefault(id(state[name]), (("model", name), state[name]))
        else:
            values.append(("model", name))
    with torch.no_grad():
        stored.read_into(dict(targets.values()))
    return {str(key[1]): value for key, value in stored.read(values).items()} if values else {}


def check_ties(state: Mapping[str, Any], stored: Stored, names: Iterable[str], origin: str) -> None:
    """After `read_model` from a source that records no ties, refuse if a tied tensor has two values there."""
    tensors = [name for name in names if isinstance(state[name], Tensor)]
    for first, *others in sets_of(tensors, lambda name: id(state[name])):
        for other in others:
            second = torch.empty_like(state[first])
            stored.read_into({("model", other): second})
            if not torch.equal(local(second), local(state[first])):
                raise ResumeMismatch(
                    f"{first} and {other} are tied in the model, but differ in {origin}, so one of them would be "
                    "lost; untie them in the model"
                )


def finish_model(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Pass a filled state through `load_state_dict`, so that the model's hooks see it. They may be collective."""
    clean = cleaner(model)
    # The model's own dictionary carries the version numbers that some modules look for.
    wrapped = model.state_dict(keep_vars=True)
    for name in wrapped:
        wrapped[name] = state[clean(name)]
    model.load_state_dict(wrapped, strict=False)


def optimizer_groups(optimizer: Optimizer, named: Mapping[str, Tensor]) -> list[Group]:
    """The optimizer's groups, with names in place of parameters."""
    names = {id(parameter): name for name, parameter in named.items()}
    groups = []
    for group in optimizer.param_groups:
        if foreign := [describe(layout_of(p)) for p in group["params"] if id(p) not in names]:
            raise RecipeError(
                f"the {type(optimizer).__name__} holds tensors that are not parameters of the model: "
                f"{listing(foreign)}. Make them parameters of the model, and build the optimizer from "
                "model.parameters() after the model is sharded (by job.shard, in a training function)"
            )
        options = {key: value for key, value in group.items() if not callable(value)}
        groups.append({**options, "params": [names[id(p)] for p in group["params"]]})
    return groups


def optimizer_fields(optimizer: Optimizer, named: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """The live state of each parameter that has any."""
    return {name: optimizer.state[p] for name, p in named.items() if optimizer.state.get(p)}


def follows_parameter(field: Any, shape: tuple[int, ...] | None, parameter: Tensor) -> bool:
    """Whether stored state of this name and shape is taken to have a value for each element of the parameter."""
    return shape == parameter.shape and field not in (_SCALAR_FIELDS if parameter.dim() == 0 else ("step",))


def read_optimizer(
    optimizer: Optimizer,
    index: int,
    named: Mapping[str, Tensor],
    stored: Stored,
    replicated: Collection[tuple[str, str]] = (),
) -> dict[Tensor, dict[str, Any]]:
    """The stored state of the `named` parameters, sharded like them. `replicated` fields become DTensors too."""
    keys: list[Key] = [k for k in stored.entries if len(k) == 5 and k[:3] == ("optimizer", index, "state")]
    keys = [key for key in keys if key[3] in named]
    sharded = {}
    for key in keys:
        name, field = key[3:5]
        shape, dtype = stored.entries[key] or (None, None)
        if follows_parameter(field, shape, named[str(name)]) and (name, field) not in replicated:
            sharded[key] = torch.empty_like(named[str(name)], dtype=dtype)
    stored.read_into(sharded)
    values = {**stored.read([key for key in keys if key not in sharded]), **sharded}
    # By the group that holds the parameter. A whole copy of one is in no group, and goes by the first.
    in_group = {id(parameter): group for group in optimizer.param_groups for parameter in group["params"]}
    state: dict[Tensor, dict[Any, Any]] = {}
    for key in keys:
        name, field = key[3:5]
        parameter = named[str(name)]
        value = values[key]
        if key not in sharded and isinstance(value, Tensor):
            group = in_group.get(id(parameter), optimizer.param_groups[0])
            host = field in HOST_FIELDS and not (group.get("fused") or group.get("capturable"))
            # The copy keeps counters apart that were equal, or one object, where they were stored.
            value = value.to("cpu" if host else parameter.device, copy=True)
            if (name, field) in replicated and isinstance(parameter, DTensor):
                value = DTensor.from_local(value, parameter.device_mesh)  # Replicated, by default.
        state.setdefault(parameter, {})[field] = value
    return state


def match_groups(groups: list[Group], saved: list[Group]) -> list[int | None]:
    """For each group, the saved group that held its parameters, or None if none did."""
    group_of = {name: number for number, group in enumerate(saved) for name in group["params"]}
    empty = [number for number, group in enumerate(saved) if not group["params"]]
    matches: list[int | None] = []
    for group in groups:
        members = {group_of[name]: name for name in group["params"] if name in group_of}
        if len(members) > 1:
            raise ResumeMismatch(f"{listing(members.values())} share a parameter group, but did not when saved")
        if not group["params"] and empty:
            matches.append(empty.pop(0))
            continue
        match = next(iter(members), None)
        if match is not None and match in matches:
            other = next(name for name in groups[matches.index(match)]["params"] if name in group_of)
            raise ResumeMismatch(f"{other} and {members[match]} shared a parameter group when saved, but do not")
        matches.append(match)
    return matches


def hyperparameters(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _LOCAL_OPTIONS and not callable(value)}


def set_options(group: Group, options: Mapping[str, Any]) -> None:
    """Give a live group the stored hyperparameters. A tensor stays the same tensor, on its device."""
    for key, value in hyperparameters(options).items():
        if isinstance(group.get(key), Tensor):
            with torch.no_grad():
                group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
        elif isinstance(value, Tensor):
            group[key] = value.item() if isinstance(group.get(key), float) else value.clone()
        else:
            group[key] = value
