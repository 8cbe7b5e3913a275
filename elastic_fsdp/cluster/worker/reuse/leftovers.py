"""Checks that nothing of a generation lives on in its process, and keeps that check short."""

import gc
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.nn.modules import module
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from elastic_fsdp.training.passes.compiler import compiled_graphs

_MAX_UNFROZEN = 30_000  # Objects. A collection walks this many in some milliseconds.
_MAX_COMPILING_GENERATIONS = 8


class Leftovers:
    """Knows the process as it was before any model was built, and what has been built since."""

    def __init__(self) -> None:
        self._state = _torch_state()
        self._built: list[tuple[str, weakref.ref[Any]]] = []

    @property
    def has_tracked(self) -> bool:
        return bool(self._built)

    def track(self, by_kind: Mapping[str, Iterable[Any]]) -> None:
        for kind, objects in by_kind.items():
            for each in objects:
                with suppress(TypeError):  # A class with __slots__ may allow no weak reference.
                    self._built.append((kind, weakref.ref(each)))

    def find(self) -> str | None:
        """Collect garbage, and say what would make the next model differ from that of a new process."""
        gc.collect()
        if self._survivor():
            gc.unfreeze()  # A frozen object may be garbage by now, and hold it.
            gc.collect()
        if kind := self._survivor():
            return f"your code holds on to its {kind}"
        self._built = []
        changed = [name for name, value in _torch_state().items() if value != self._state[name]]
        return f"your code has changed torch's {changed[0]}" if changed else None

    def _survivor(self) -> str | None:
        return next((kind for kind, reference in self._built if reference() is not None), None)


class CompiledCode:
    """Keeps compiled code for later generations, without letting it count towards their limits on recompiling."""

    def __init__(self) -> None:
        self._graphs = 0  # As the compiler counted them at the last call.
        self._kept = 0
        self._generations = 0  # Those that have added to what is kept.

    def end_generation(self) -> None:
        added = compiled_graphs() - self._graphs
        if added <= 0:
            return
        self._generations += 1
        if self._generations > _MAX_COMPILING_GENERATIONS:  # It is not being reused, and only takes memory.
            torch.compiler.reset()
            added, self._generations = -self._kept, 0
        self._kept += added
        self._graphs = compiled_graphs()
        torch._dynamo.config.recompile_limit += added  # Both are documented, despite the underscore.
        torch._dynamo.config.accumulated_recompile_limit += added


def freeze_long_lived() -> None:
    """Spare later collections the imports and the datasets. Call it after a collection, while no model is alive.

    What is frozen is never collected, so the few objects that each generation leaves for a while are not frozen.
    """
    if len(gc.get_objects()) > _MAX_UNFROZEN:
        gc.freeze()


def _torch_state() -> dict[str, Any]:
    """What changes the way in which a model is built or run. Nothing public lists the modes or the global hooks."""
    hooks = [value for name, value in vars(module).items() if name.startswith("_global_") and name.endswith("_hooks")]
    return {
        "default dtype": torch.get_default_dtype(),
        "default device or function modes": torch._C._len_torch_function_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "gradient mode": torch.is_grad_enabled(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "hooks for saved tensors": torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
        "global hooks": sum(map(len, [*hooks, _global_optimizer_pre_hooks, _global_optimizer_post_hooks])),
    }
