"""The mutable state that a dataset holds, which `set_epoch` may change.

It is put back in place. A deep copy would not do: closures, `collate` and globals would still see the original.
"""

import math
import mmap
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.sharedctypes import Synchronized
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

_ATOMS = (str, bytes, int, float, type(None))
_MAX_PARTS = 1000  # A longer container holds samples, and not the parts of a dataset.


def remember(roots: Iterable[Any]) -> Callable[[], None]:
    """Return a function that puts all that `roots` hold back as it is now. Mapped files are left alone."""
    undo = list(filter(None, map(_remember, _reachable(roots, math.inf))))

    def put_back() -> None:
        for each in undo:
            each()

    return put_back


def holds(root: Any, parts: Iterable[Any]) -> bool:
    """Whether `root` is one of `parts`, or wraps one."""
    return not {id(part) for part in parts}.isdisjoint(map(id, _reachable([root], _MAX_PARTS)))


def unshare_numbers(roots: Iterable[Any]) -> None:
    """Give this process its own copy of each number in shared memory.

    Datasets keep their epoch there to reach a DataLoader's persistent workers. Here each fork is at its own epoch.
    """
    for value in _reachable(roots, _MAX_PARTS):
        if isinstance(value, Synchronized):
            value._obj = type(value.get_obj())(value.value)  # type: ignore[attr-defined]  # Nothing public moves it.
        elif _is_ordinary_tensor(value) and _is_shared_number(value):
            value.data = value.clone()


def _reachable(roots: Iterable[Any], max_items: float) -> Iterator[Any]:
    seen: set[int] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, dict | list | tuple | deque) and len(value) <= max_items:
            items = value.values() if isinstance(value, dict) else value
            pending += [item for item in items if not isinstance(item, _ATOMS)]
        elif isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
            pending.append(value.base)
        if _has_own_attributes(value):
            pending.append(vars(value))


def _has_own_attributes(value: Any) -> bool:
    """False for loggers, threads and the like, which the whole process shares."""
    package = str(type(value).__module__).partition(".")[0]
    shared = isinstance(value, type | ModuleType) or package in sys.stdlib_module_names
    return isinstance(value, SimpleNamespace) or (not shared and hasattr(value, "__dict__"))


def _remember(value: Any) -> Callable[[], Any] | None:
    match value:
        case dict() | set() | list() | deque():
            return partial(_refill, value, list(value.items() if isinstance(value, dict) else value))
        case np.ndarray() if value.flags.writeable and not isinstance(value.base, np.ndarray | mmap.mmap):
            return partial(np.copyto, value, value.copy())
        # The storage of a mapped file cannot be resized.
        case _ if _is_ordinary_tensor(value) and (value.untyped_storage().resizable() or _is_shared_number(value)):
            return partial(value.copy_, value.clone())
        case Synchronized():
            return partial(setattr, value, "value", value.value)
        case random.Random() if not isinstance(value, random.SystemRandom):
            return partial(value.setstate, value.getstate())
        case torch.Generator():
            return partial(value.set_state, value.get_state())
        case np.random.RandomState():
            return partial(value.set_state, value.get_state())
        case np.random.Generator():
            return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, dict):
        now, before = ([id(each) for pair in pairs for each in pair] for pairs in (container.items(), items))
    else:
        now, before = (list(map(id, each)) for each in (container, items))
    if now != before:  # Which also spares the containers that are frozen.
        container.clear()
        if isinstance(container, dict):
            for key, item in items:
                container[key] = item
        else:
            (container.update if isinstance(container, set) else container.extend)(items)


def _is_ordinary_tensor(value: Any) -> bool:
    if type(value) is not torch.Tensor:
        return False
    special = value.layout != torch.strided or value.is_nested or value.requires_grad or value.is_inference()
    return value.is_cpu and not special and 0 not in value.stride()


def _is_shared_number(tensor: torch.Tensor) -> bool:
    return tensor.numel() == 1 and tensor.is_shared()
