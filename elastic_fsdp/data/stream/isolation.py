"""Keeps from a lane all that depends on the world size: the other lanes of its process, and the job's ranks."""

import io
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any
from unittest.mock import patch

import cloudpickle
import numpy as np

from elastic_fsdp.data.stream import libraries
from elastic_fsdp.distributed.rank_lookups import intercept
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError

_RANK_VARIABLES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "GROUP_RANK"}
_lane_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def private_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of `function` and of all that it holds or names, but for classes, modules and what cannot change."""
    shared: list[Any] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not _is_constant(value):
                return None
            shared.append(value)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    file = io.BytesIO()
    try:
        Pickler(file).dump(_without_name(function))
        file.seek(0)
        return Unpickler(file).load()
    except Exception as error:
        raise DataError(
            f"each lane needs its own copy of what the Stream's open_lane uses, and that cannot be made ({error}); "
            "create generators, open files and clients inside open_lane, so that each call starts afresh"
        ) from None


@contextmanager
def alone() -> Iterator[None]:
    """Run a lane's code as if in a single process, and put the global generators back afterwards.

    Libraries split their data by the rank where they find one. So this thread, and those that it starts, see no
    process group and none of torchrun's variables. The worker's other threads still do.
    """
    names, start = type(os.environ).__iter__, threading.Thread.start

    def sees_ranks() -> bool:
        return threading.current_thread() not in _lane_threads

    def list_variables(self: Any) -> Iterator[str]:
        return (name for name in names(self) if name not in _RANK_VARIABLES or sees_ranks())

    def start_thread(self: threading.Thread) -> None:
        if not sees_ranks():
            _lane_threads.add(self)
        start(self)

    try:
        _lane_threads.add(threading.current_thread())
        with (
            intercept(_RANK_VARIABLES, sees_ranks),
            patch.object(type(os.environ), "__iter__", list_variables),
            patch.object(threading.Thread, "start", start_thread),
            seeded(0, 0, 0, "lane"),
            libraries.pause_at_exit(),
        ):
            yield
    finally:
        _lane_threads.discard(threading.current_thread())


def _without_name(function: Any) -> Any:
    """cloudpickle copies a function's globals only if it cannot import the function."""
    if not isinstance(function, FunctionType):
        return function
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _is_constant(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return isinstance(value, np.memmap) or not value.flags.writeable
    if type(value) in (str, bytes):
        return len(value) > 256
    return isinstance(value, type | ModuleType | mmap.mmap) or type(value).__module__ == "pyarrow.lib"
