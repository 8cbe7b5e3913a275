"""Calls of a sharded model from outside a pass, where no root has been entered."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from elastic_fsdp.training.model.sharding import ShardedModel


@contextmanager
def without_inference_mode() -> Iterator[None]:
    """FSDP keeps the tensors of a unit's first gather for good, and those of that mode could never be trained."""
    if not torch.is_inference_mode_enabled():
        yield
        return
    with torch.inference_mode(False), torch.no_grad():
        yield


@torch.no_grad()
def start_roots(sharded: ShardedModel) -> None:
    """Give FSDP an empty first pass, in which it finds each root and fixes the type of each unit's gradients."""
    if not (roots := [root for root in sharded.roots if not root.started]):
        return
    frozen: list[nn.Parameter] = []  # A frozen unit must be seen as trainable, or it could never be unfrozen.
    for places in sharded.units.values():
        floats = [p for p in (getattr(*place) for place in places.values()) if p.is_floating_point()]
        if floats and not any(p.requires_grad for p in floats):
            frozen.append(floats[0].requires_grad_(True))
    for root in roots:
        root.enter()
        root.leave(None)
    sharded.reshard()
    for parameter in frozen:
        parameter.requires_grad_(False)


@contextmanager
def whole_roots(sharded: ShardedModel) -> Iterator[None]:
    """Gather the parameters that belong to no block. It is collective."""
    with without_inference_mode():
        start_roots(sharded)
        for unit in sharded.outermost:
            unit.unshard()
    yield
    sharded.reshard()


@contextmanager
def around_calls(
    sharded: ShardedModel, context: Callable[[], AbstractContextManager[None]]
) -> Iterator[Callable[[nn.Module], None]]:
    """Run each call of one of the models in a `context`, unless it comes from inside another.

    The function that this yields does the same for a part of a model.
    """
    calls: list[ExitStack] = []

    def begin(*_: Any) -> None:
        calls.append(ExitStack())
        if len(calls) == 1:
            calls[0].enter_context(context())

    def end(*_: Any) -> None:
        calls.pop().close()

    @functools.cache
    def include(module: nn.Module) -> None:
        hooks.enter_context(module.register_forward_pre_hook(begin, prepend=True))
        hooks.enter_context(module.register_forward_hook(end, always_call=True))

    with ExitStack() as hooks:
        for root in sharded.roots:
            include(root.model)
        yield include
