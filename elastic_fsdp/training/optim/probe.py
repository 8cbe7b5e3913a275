"""Builds the optimizers, and tries out trial ones first, so that none fails in the middle of a run."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from elastic_fsdp.checkpoint.state import optimizer_groups
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.batches import map_tensors

_TRIAL_ELEMENTS = 2**21
"""Beyond one parameter of each kind, a trial takes one of each shape until it has this many elements."""


def build_optimizers(recipe: Recipe, model: nn.Module, named: Mapping[str, Tensor]) -> list[Optimizer]:
    built = recipe.optimizer(model)
    optimizers = list(built) if isinstance(built, Sequence) else [built]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        found = [type(each).__name__ for each in optimizers] if isinstance(built, Sequence) else type(built).__name__
        raise RecipeError(f"Recipe.optimizer must return a torch optimizer or a list of them, but returned {found}")
    for optimizer in optimizers:
        optimizer_groups(optimizer, named)
    return optimizers


def try_sharded(trial: Optimizer) -> set[str]:
    """Step a trial optimizer on a few real shards, and put them back. Returns the names of the state that it keeps.

    This also fills DTensor's dispatch caches, which would otherwise lengthen the first step.
    """
    kind, budget = type(trial).__name__, _TRIAL_ELEMENTS
    for group in trial.param_groups:
        shapes = {(p.shape, p.dtype): p for p in group["params"] if p.requires_grad}
        group["params"], dimensions = [], set()
        for parameter in sorted(shapes.values(), key=lambda p: p.numel()):
            if parameter.numel() <= budget or parameter.dim() not in dimensions:
                group["params"].append(parameter)
                dimensions.add(parameter.dim())
                budget -= parameter.numel()
    tried = [parameter for group in trial.param_groups for parameter in group["params"]]
    values = [local(parameter).clone() for parameter in tried]
    try:
        for parameter in tried:
            parameter.grad = torch.ones_like(parameter)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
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


def is_elementwise(trial: Callable[[], Optimizer]) -> bool:
    """Whether an optimizer gives the same bits for a matrix and for its rows one by one.

    That rules out norms over a whole tensor, noise, and vector kernels that round a short tail differently.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole, rows = _trial_steps(trial(), 24), _trial_steps(trial(), 1)
    except Exception:
        return False
    return all(torch.equal(a, b) for a, b in zip(whole, rows, strict=True))


def _trial_steps(optimizer: Optimizer, height: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    kinds: dict[Any, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        options = tuple((key, repr(value)) for key, value in group.items() if not _is_amount(key, value))
        for parameter in group["params"]:
            if parameter.requires_grad:
                kinds.setdefault((options, parameter.dtype, parameter.device), group)
    groups, optimizer.state = [], defaultdict(dict)
    for (_, dtype, device), group in kinds.items():
        start = torch.randn(24, 7, generator=generator, device="cpu").to(device, dtype)
        groups.append({**group, "params": [nn.Parameter(rows.clone()) for rows in start.split(height)]})
    # Adagrad is the one optimizer of torch that makes its state in the constructor.
    optimizer.param_groups = groups
    if type(optimizer) is torch.optim.Adagrad:
        optimizer = torch.optim.Adagrad(groups)
    for _ in range(3):
        for group in groups:
            gradient = torch.randn(24, 7, generator=generator, device="cpu")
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


def _is_amount(key: str, value: Any) -> bool:
    """Whether groups that differ only in this option still run the same kernels."""
    return key in ("params", "param_names", "name", "lr") or (isinstance(value, float) and value != 0)


def _can_reshard(value: Any, parameter: Tensor) -> bool:
    if isinstance(value, DTensor) and isinstance(parameter, DTensor):
        alike = value.shape == parameter.shape and value.placements == parameter.placements
        return alike or all(placement.is_replicate() for placement in value.placements)
    if isinstance(value, Tensor):
        return value.dim() == 0 or value.shape == (1,)
    nested: list[Tensor] = []
    map_tensors(value, lambda tensor: nested.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return all(not isinstance(tensor, DTensor) and tensor.numel() == 1 for tensor in nested)
