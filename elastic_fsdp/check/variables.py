"""Finds state that a training function keeps in its own variables, and that a resume does not bring back.

Comparing weights misses what has no effect on the first steps, such as an average that is exported at the end. So the
workers read the function's variables between two steps, and reduce each number or tensor in them to one number.
"""

import inspect
import itertools
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from elastic_fsdp.check.processes import is_users
from elastic_fsdp.check.records import Trace, Variables, dense
from elastic_fsdp.training.optim.attributes import is_optimizer

BEFORE_RESTORE = -1  # In the place of a step.
# A variable may hold the whole dataset.
_MAX_ELEMENTS = 2**20
_MAX_ITEMS = 2000
_MAX_PARTS = 10_000
_MAX_DEPTH = 8
_GENERATORS: dict[type, Callable[[Any], Any]] = {
    torch.Generator: lambda generator: generator.get_state(),
    random.Random: lambda generator: hash(generator.getstate()[1]),
    np.random.Generator: lambda generator: generator.bit_generator.state,
    np.random.RandomState: lambda generator: generator.get_state(),
    itertools.count: repr,
}


def read_variables(outermost: FrameType, saved: Iterable[object]) -> Variables:
    """Those of the functions that are running below `outermost`, less what is known to be `saved`."""
    frames, frame = [], sys._getframe()
    while (frame := frame.f_back) not in (None, outermost):  # type: ignore[assignment]
        frames.append(frame)
    # The training function may itself be installed. A library's generator, such as tqdm's, may wrap the steps.
    functions = [frame for frame in frames if not frame.f_code.co_flags & inspect.CO_GENERATOR]
    packages = {_package(frame.f_globals.get("__name__")) for frame in functions}
    reader = _Reader(packages - {"elastic_fsdp", *sys.stdlib_module_names}, set(map(id, saved)))
    found = {}
    for frame in frames:
        if reader.is_own(frame.f_globals.get("__name__")):
            named = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
            for name, value in (named | dict(frame.f_locals)).items():
                if not name.startswith("_"):
                    found[name, frame.f_code.co_name] = dict(itertools.islice(reader.parts(value), _MAX_PARTS))
    return found


@dataclass(frozen=True)
class _Reader:
    packages: set[str]
    saved: set[int]

    def is_own(self, module: str | None) -> bool:
        if _package(module) in self.packages or (module or "") not in sys.modules:  # It may have travelled by value.
            return True
        return is_users(vars(sys.modules[module or ""]).get("__file__") or "")

    def parts(self, value: Any, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, float]]:
        if id(value) in self.saved or id(value) in above or len(above) > _MAX_DEPTH:
            return
        with suppress(Exception):  # Any object may lie in a variable, and one that cannot be read is left out.
            if (summary := _summary(value)) is not None:
                yield path, summary
                return
            for key, item in itertools.islice(self._members(value), _MAX_ITEMS):
                yield from self.parts(item, path + key, (*above, id(value)))

    def _members(self, value: Any) -> Iterator[tuple[str, Any]]:
        if type(value) in _GENERATORS:
            yield "", _GENERATORS[type(value)](value)
        elif isinstance(value, dict | list | tuple | deque | set):
            yield "", len(value)
            items = value.items() if isinstance(value, dict) else () if isinstance(value, set) else enumerate(value)
            yield from ((f"[{key!r}]", item) for key, item in items if isinstance(key, str | int))
        elif isinstance(value, nn.Module):
            yield from ((f".{name}", tensor) for name, tensor in [*value.named_parameters(), *value.named_buffers()])
            yield from ((f".{name}", item) for name, item in vars(value).items() if type(item) in (int, float))
        elif isinstance(value, FunctionType):
            if self.is_own(value.__module__):
                names = inspect.getclosurevars(value)
                yield from ((f"'s {k}", v) for k, v in {**names.globals, **names.nonlocals}.items() if k[0] != "_")
        elif isinstance(value, Dataset) or is_optimizer(value):  # The one may cache, and the other is guarded.
            return
        elif isinstance(value, SimpleNamespace) or self.is_own(type(value).__module__):
            yield from ((f".{name}", item) for name, item in vars(value).items())
        elif hasattr(type(value), "state_dict") and _package(type(value).__module__) != "elastic_fsdp":
            yield "", value.state_dict()


def _summary(value: Any) -> float | None:
    if isinstance(value, int | str):
        return value if isinstance(value, int) else float(zlib.crc32(value.encode()))
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.flat[:_MAX_ELEMENTS].astype(np.float64))
    elif isinstance(value, float | np.number):
        value = torch.tensor(float(value), dtype=torch.float64)
    if not isinstance(value, Tensor):
        return None
    flat = dense(value).reshape(-1)[:_MAX_ELEMENTS].cpu().double().nan_to_num(0, 1e30, -1e30)
    return float(flat @ torch.linspace(1, 2, len(flat), dtype=torch.float64))  # A plain sum may always be 0 or 1.


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


Parts = Mapping[tuple[str, str], list[str]]  # Paths within variables.


def not_restored(undisturbed: Trace, resumed: Trace, save_step: int) -> Parts:
    """What had changed by the save, and what the restore did not touch. Any step may assign it afresh, though."""
    start, saved = undisturbed.variables[0], undisturbed.variables.get(save_step, {})
    built, restored = resumed.variables[BEFORE_RESTORE], resumed.variables[save_step]
    last = max(undisturbed.variables.keys() & resumed.variables.keys())
    found = {}
    for key, now in saved.items():
        if key in start:
            changed = [path for path in start[key] | now if start[key].get(path) != now.get(path)]
            paths = [path for path in changed if built.get(key, {}).get(path) == restored.get(key, {}).get(path)]
        else:  # Of what the loop itself creates, only a count such as `enumerate`'s can hold the past.
            counts = len(now) == 1 and type(now.get("")) is int
            paths = [""] if counts and undisturbed.variables[last].get(key) != resumed.variables[last].get(key) else []
        if paths:
            found[key] = paths
    return found


def still_lost(suspects: Parts, undisturbed: Trace, again: Trace, resumed: Trace, step: int) -> Parts:
    """Those that differ after `step` in a resume on the same workers, but not, as a time would, in a second run."""

    def is_lost(key: tuple[str, str], path: str) -> bool:
        wanted, repeated, found = (
            each.variables.get(step, {}).get(key, {}).get(path) for each in (undisturbed, again, resumed)
        )
        if wanted is None or repeated is None or found is None:
            return (wanted is None) == (repeated is None) != (found is None)
        moved = abs(wanted - undisturbed.variables[0].get(key, {}).get(path, 0))
        # `moved` keeps a GPU's rounding out. A value that began as infinite has moved by no more than its size.
        return abs(found - wanted) > max(1e3 * abs(repeated - wanted), 1e-3 * min(moved, abs(wanted)))

    lost = {key: [path for path in paths if is_lost(key, path)] for key, paths in suspects.items()}
    return {key: paths for key, paths in lost.items() if paths}
