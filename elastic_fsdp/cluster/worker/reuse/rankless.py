"""Notices when the user's code asks for its rank or its group, or uses the GPU, before the worker has them."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from elastic_fsdp.cluster.worker.reuse.process_group import RANK_VARIABLES
from elastic_fsdp.distributed import rank_lookups
from elastic_fsdp.training.model.factory import NeedsCuda, without_cuda

# These ask for their callers.
_PASS_ON = ("os", "collections.abc", "_collections_abc", "torch.distributed", rank_lookups.__name__, __name__)
# These look for a group, and build the same thing without one. peft's layers look for tensor parallelism.
# The last three keep a rank on import. Lightning's is set again in each generation, and the other decides who warns.
_ONLY_LOOK = (
    *("torch", "transformers", "peft.tuners.lora.layer"),
    *("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero", "torchmetrics.utilities.prints"),
)
_NEED_A_GROUP = ("_get_default_group", "init_process_group")


@dataclass(frozen=True)
class Question:
    line: str
    on_import: bool  # A module is being imported, and may keep the answer.


class NeedsRank(BaseException):
    """It passes through the user's code, which must not be able to catch it by accident."""


@contextmanager
def watch_questions(listener: Callable[[Question], None]) -> Iterator[None]:
    """Tell of each use of the default group, and each read of torchrun's variables, that this thread makes."""
    thread = threading.get_ident()
    outside = {frame for frame, _ in traceback.walk_stack(sys._getframe())}

    def notice() -> bool:
        if threading.get_ident() == thread and (question := _question(sys._getframe(1), outside)):
            listener(question)
        return True

    try:
        with rank_lookups.intercept(RANK_VARIABLES, notice):
            yield
    finally:
        outside.clear()


@contextmanager
def rankless() -> Iterator[None]:
    """Raise `NeedsRank` or `NeedsCuda` where the block needs either, also if it catches them."""
    asked: list[Question] = []

    def stop(question: Question) -> None:
        asked.append(question)
        raise NeedsRank

    with watch_questions(stop), without_cuda(), _NoGpuTensors() if torch.cuda.is_initialized() else nullcontext():
        try:
            yield
        except Exception:
            if not asked:
                raise
    if asked:
        raise NeedsRank


class _NoGpuTensors(TorchFunctionMode):
    """For a process that has a CUDA context from an earlier generation, where `without_cuda` sees nothing."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.is_cuda:
            raise NeedsCuda
        return result


def _question(innermost: FrameType, outside: set[FrameType]) -> Question | None:
    frames = [frame for frame, _ in traceback.walk_stack(innermost) if frame not in outside]
    if any(_within(frame, ("torch._logging",)) for frame in frames):  # It puts the rank before a line, and keeps none.
        return None
    if not any(frame.f_code.co_name in _NEED_A_GROUP for frame in frames):
        asker = next((frame for frame in frames if _imports(frame) or not _within(frame, _PASS_ON)), None)
        if asker is None or _within(asker, _ONLY_LOOK):
            return None
    own = next((frame for frame in frames if not _within(frame, (*_PASS_ON, *_ONLY_LOOK))), frames[-1])
    file = Path(own.f_code.co_filename)
    name = f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name
    return Question(f"{name}:{own.f_lineno}", any(map(_imports, frames)))


def _imports(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _within(frame: FrameType, packages: tuple[str, ...]) -> bool:
    name = f"{frame.f_globals.get('__name__')}."
    return any(name.startswith(f"{package}.") for package in packages)
