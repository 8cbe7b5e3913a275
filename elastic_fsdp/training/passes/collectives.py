"""Tells of each collective that the user's code is about to call."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed._functional_collectives as functional
from torch.distributed import ProcessGroup

from elastic_fsdp.training.passes.explain import PACKAGE, TORCH

# torch has no hook for collectives, and a dispatch mode would slow every operation. So these are wrapped: the methods
# in which the functions of torch.distributed end, and the functions that DTensor uses. No version has all of them.
_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier", "gather", "scatter", "allgather"),
    *("_allgather_base", "all_gather_single", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
)
_FUNCTIONS = ("all_reduce", "all_gather_tensor", "all_gather_single", "reduce_scatter_tensor", "reduce_scatter_single")
_DTENSOR = os.path.join(TORCH, "distributed", "tensor", "")
_OWN = (os.path.join(TORCH, "distributed", "fsdp", ""), os.path.join(PACKAGE, "training", ""))
_SHARDS = os.path.join(PACKAGE, "training", "passes", "shards.py")  # It acts for the user's code.


@dataclass(frozen=True)
class Collective:
    name: str
    line: str  # The file and line of the innermost code that is neither torch's nor this package's.
    by_dtensor: bool  # It completes an operation on sharded tensors, and so does not mix the ranks' data.
    group: ProcessGroup | None  # None where it is not known.
    arguments: tuple[Any, ...]


@contextmanager
def watch_collectives(listener: Callable[[Collective], None]) -> Iterator[None]:
    def wrap(name: str, original: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and (caller := _user_caller(sys._getframe(1))):
                group = args[0] if args and isinstance(args[0], ProcessGroup) else None
                listener(Collective(name.strip("_"), *caller, group, args[1:] if group else args))
            return original(*args, **kwargs)

        return call

    owners: list[tuple[Any, tuple[str, ...]]] = [(ProcessGroup, _METHODS), (functional, _FUNCTIONS)]
    originals = {(owner, name): vars(owner)[name] for owner, names in owners for name in names if name in vars(owner)}
    for owner, name in originals:
        setattr(owner, name, wrap(name, getattr(owner, name)))
    try:
        yield
    finally:
        for (owner, name), original in originals.items():
            setattr(owner, name, original)


def _user_caller(frame: FrameType | None) -> tuple[str, bool] | None:
    """The user's line and whether DTensor lies in between, or None for a collective of FSDP's or of the engine's."""
    by_dtensor = False
    while frame and (not (file := frame.f_code.co_filename).startswith(_OWN) or file == _SHARDS):
        if not file.startswith((TORCH, PACKAGE)):
            return f"{file}:{frame.f_lineno}", by_dtensor
        by_dtensor = by_dtensor or file.startswith(_DTENSOR)
        frame = frame.f_back
    return None
