"""Activation checkpointing whose second run sees the state that the first one saw, and leaves no trace."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from elastic_fsdp.training.passes.attribute_values import MODULE_INTERNALS, PLAIN, copy_data, has_memory, is_helper

_SMALL_BYTES = 2**16  # A larger tensor is copied only if the block's first pass changes it.

State = list[tuple[nn.Module, dict[str, Any]]]  # Each module with its attributes.


def recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    def run(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    # `checkpoint` replays the random numbers only of the devices that it finds among its positional arguments.
    return checkpoint(run, *args, *kwargs.values(), use_reentrant=False)


def recomputed_with_state(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, recomputed on copies of the buffers and attributes that `block` had before its first run."""
    constant: dict[int, Tensor] | None = None

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal constant
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        copies: list[tuple[Tensor, Tensor]] = []
        before = _copy_state([(module, vars(module)) for module in block.modules()], constant or {}, copies)
        ran = False

        def first_or_again(*args: Any, **kwargs: Any) -> Any:
            nonlocal ran
            if not ran:
                ran = True
                return forward(*args, **kwargs)
            with _swapped_in(_copy_state(before, constant or {}, [])):
                return forward(*args, **kwargs)

        result = recomputed(first_or_again, *args, **kwargs)
        if constant is None:
            with torch._C.DisableTorchFunctionSubclass():
                constant = {id(old): old for old, new in copies if old.nbytes > _SMALL_BYTES and torch.equal(old, new)}
        return result

    return run


def _copy_state(state: State, constant: dict[int, Tensor], copies: list[tuple[Tensor, Tensor]]) -> State:
    """Copy all but the `constant` tensors, and add each tensor with its copy to `copies`."""
    done: dict[int, Any] = {}  # What several modules share, their copies share too.

    def copied(value: Any) -> Any:
        if type(value) in PLAIN:
            return value
        if id(value) in done:
            return done[id(value)]
        if isinstance(value, Tensor):
            if isinstance(value, nn.Parameter) or id(value) in constant or value.is_sparse:
                return value
            if value.requires_grad or (type(value) is Tensor and not has_memory(value)):
                return value
            done[id(value)] = value.clone()
            copies.append((value, done[id(value)]))
        elif is_helper(value):
            done[id(value)] = copy.copy(value)
            vars(done[id(value)]).update({name: copied(field) for name, field in vars(value).items()})
        else:
            done[id(value)] = copy_data(value)
        return done[id(value)]

    def copied_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
        own = {name: copied(value) for name, value in attributes.items() if name not in MODULE_INTERNALS}
        return attributes | own | {"_buffers": {name: copied(each) for name, each in attributes["_buffers"].items()}}

    # These copies are not the model's own use of a buffer, which a subclass may be observing.
    with torch._C.DisableTorchFunctionSubclass():
        return [(module, copied_attributes(attributes)) for module, attributes in state]


@contextmanager
def _swapped_in(state: State) -> Iterator[None]:
    originals = [(module, vars(module)) for module, _ in state]
    for module, attributes in state:
        object.__setattr__(module, "__dict__", attributes)
    try:
        yield
    finally:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", attributes)
