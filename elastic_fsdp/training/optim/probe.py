"""Builds the optimizers, and steps trial copies of them first, so that none fails in the middle of a run."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from elastic_fsdp.checkpoint.state import optimizer_groups
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.model.sharding import ShardedModel

_TRIAL_ELEMENTS = 2**21  # The budget for a trial's parameters. One of each dimensionality is tried in any case.
_TRIAL_SHAPE = (24, 7)  # Rows this short fill no vector register.


def build_optimizers(recipe: Recipe, sharded: ShardedModel, seed: int) -> list[Optimizer]:
    seed_all(seed, 0, 0, "optimizer")
    built = recipe.optimizer(sharded.model)
    optimizers = list(built) if isinstance(built, Sequence) else [built]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        found = [type(each).__name__ for each in optimizers] if isinstance(built, Sequence) else type(built).__name__
        raise RecipeError(f"Recipe.optimizer must return a torch optimizer or a list of them, but returned {found}")
    for optimizer in optimizers:
        optimizer_groups(optimizer, sharded.parameters)  # Refuses tensors that are not the model's.
    return optimizers


def try_sharded(trial: Optimizer) -> set[str]:
    """Step a trial optimizer on a few real shards, and put them back. Returns the names of the state that it keeps.

    This also fills DTensor's dispatch caches, which would otherwise lengthen the first step.
    """
    kind = type(trial).__name__
    budget = _TRIAL_ELEMENTS
    for group in trial.param_groups:
        shapes = {(p.shape, p.dtype): p for p in group["params"] if p.requires_grad}
        group["params"] = []
        for parameter in sorted(shapes.values(), key=lambda p: p.numel()):
            if parameter.numel() <= budget or all(parameter.dim() != p.dim() for p in group["params"]):
                group["params"].append(parameter)
                budget -= parameter.numel()
    tried = [parameter for group in trial.param_groups for parameter in group["params"]]
    values = [local(parameter).clone() for parameter in tried]
    try:
        for parameter in tried:
            parameter.grad = torch.ones_like(parameter)
        with warnings.catch_warnings(action="ignore"):
            trial.step()
            trial.step()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise RecipeError(
            f"{kind} cannot step sharded parameters ({type(error).__name__}: {reason}). Use an optimizer that "
            "works on DTensors and needs no closure, such as AdamW, SGD or RMSprop"
        ) from error
    finally:
        with torch.no_grad():
            for parameter, value in zip(tried, values, strict=True):
                local(parameter).copy_(value)
                parameter.grad = None
    for parameter in tried:
        for field, value in trial.state.get(parameter, {}).items():
            if not _can_reshard(value, parameter):
                raise RecipeError(
                    f"{kind} keeps its state {field!r} in a form that cannot move to another world size. Use an "
                    "optimizer whose state is shaped like the parameters, or is the same on all workers"
                )
    return {field for parameter in tried for field in trial.state.get(parameter, {})}


def is_elementwise(build: Callable[[], list[Optimizer]], index: int) -> bool:
    """Whether the optimizer `build()[index]` gives the same bits for a matrix and for its rows one by one.

    That rules out norms over a whole tensor, noise, and vector kernels that round a short tail differently.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            whole = _trial_steps(build()[index], height=_TRIAL_SHAPE[0])
            rows = _trial_steps(build()[index], height=1)
    except Exception:
        return False
    return all(torch.equal(a, b) for a, b in zip(whole, rows, strict=True))


def _trial_steps(optimizer: Optimizer, height: int) -> list[Tensor]:
    """The weights and state after three steps on a matrix that is cut into parameters of `height` rows."""
    generator = torch.Generator().manual_seed(0)
    kinds: dict[Any, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        options = tuple((key, repr(value)) for key, value in group.items() if not _keeps_kernels(key, value))
        for parameter in group["params"]:
            if parameter.requires_grad:
                kinds.setdefault((options, parameter.dtype, parameter.device), group)
    groups = []
    for (_, dtype, device), group in kinds.items():
        start = torch.randn(_TRIAL_SHAPE, generator=generator, device="cpu").to(device, dtype)
        groups.append({**group, "params": [nn.Parameter(rows.clone()) for rows in start.split(height)]})
    optimizer.param_groups = groups
    optimizer.state = defaultdict(dict)
    if type(optimizer) is torch.optim.Adagrad:  # The one optimizer of torch that makes its state in the constructor.
        optimizer = torch.optim.Adagrad(groups)
    for _ in range(3):
        for group in groups:
            gradient = torch.randn(_TRIAL_SHAPE, generator=generator, device="cpu")
            for parameter, rows in zip(group["params"], gradient.split(height), strict=True):
                parameter.grad = rows.to(parameter, copy=True)
        optimizer.step()
    results = []
    for group in groups:
        parameters = group["params"]
        results.append(torch.cat(parameters))
        for field, value in optimizer.state[parameters[0]].items():
            if isinstance(value, Tensor) and value.shape == parameters[0].shape:
                results.append(torch.cat([optimizer.state[parameter][field] for parameter in parameters]))
    return results


def _keeps_kernels(key: str, value: Any) -> bool:
    """Whether groups that differ only in this option still run the same kernels."""
    return key in ("params", "param_names", "name", "lr") or (isinstance(value, float) and value != 0)


def _can_reshard(value: Any, parameter: Tensor) -> bool:
    if isinstance(value, DTensor) and isinstance(parameter, DTensor):
        alike = value.shape == parameter.shape and value.placements == parameter.placements
        return alike or all(placement.is_replicate() for placement in value.placements)
    if isinstance(value, Tensor):
        return value.dim() == 0 or value.shape == (1,)
    return all(not isinstance(tensor, DTensor) and tensor.numel() == 1 for tensor in tensors_in(value))
