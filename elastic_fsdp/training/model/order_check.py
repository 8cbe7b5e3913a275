"""Refuses ranks that run different FSDP units, before their all-gathers mix up two units' weights or hang."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model.sharding import ShardedModel

TIMEOUT = 10.0
"""Seconds that a rank waits for the others to leave the usual order at the place where it did."""
_END = -1


class OrderCheck:
    """The ranks compare notes before each unit in the first pass, and after that only if the order changes."""

    def __init__(self, sharded: ShardedModel, device: torch.device, *, compiled: bool) -> None:
        model = sharded.root.model
        clean, self._device = cleaner(model), device
        self._timeout = TIMEOUT * (60 if compiled else 1)
        self._usual: dict[str, list[int] | None] = {}
        """For training and for evaluation, the order of units. None once it has varied."""
        self._mode: str | None = None
        self._order: list[int] = []
        self._names: list[str] = []
        self._group = None
        for path, module in model.named_modules():
            if module in sharded.units and module is not model and dist.get_world_size() > 1:
                hook = functools.partial(self._enter, len(self._names))
                module.register_forward_pre_hook(torch.compiler.disable(hook), prepend=True)
                self._names.append(clean(path))
        if self._names:
            # It must not be the backend on which the other ranks may be waiting in an all-gather.
            self._group = dist.new_group(backend="gloo") if device.type == "cpu" else dist.group.WORLD

    @contextmanager
    def forward(self, mode: str) -> Iterator[None]:
        """Wraps one forward pass."""
        if self._group is None:
            yield
            return
        self._mode, self._order = mode, []
        try:
            yield
            self._enter(_END)
        finally:
            self._mode = None
        self._usual.setdefault(mode, self._order)

    def _enter(self, unit: int, *_: Any) -> None:
        if self._mode is None:  # A block that is being recomputed, or an extra that runs the model.
            return
        usual = self._usual.get(self._mode)
        if usual is None:
            self._compare(unit, None)
        elif (expected := usual[len(self._order)]) != unit:
            self._compare(unit, expected)
            self._usual[self._mode] = None
        self._order.append(unit)

    def _compare(self, unit: int, expected: int | None) -> None:
        if expected is not None and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # After this, no rank is more than one unit behind.
        units = [torch.empty(1, dtype=torch.int64, device="cpu") for _ in range(dist.get_world_size())]
        work = dist.all_gather(units, torch.tensor([unit], device="cpu"), self._group, async_op=True)
        began = time.monotonic()
        try:
            work.wait() if expected is None else work.wait(timedelta(seconds=self._timeout))
        except RuntimeError:
            if expected is None or time.monotonic() - began < self._timeout * 0.99:
                raise  # A rank has gone.
            raise self._refusal(f"rank {dist.get_rank()}", unit, "others", expected) from None
        for rank, other in enumerate(units):
            if not torch.equal(other, units[0]):
                raise self._refusal("rank 0", int(units[0]), f"rank {rank}", int(other))

    def _refusal(self, who: str, unit: int, other: str, other_unit: int) -> RecipeError:
        first, second = (
            "finished the forward pass" if each == _END else f"ran {self._names[each]}" for each in (unit, other_unit)
        )
        return RecipeError(
            f"{who} {first} where {other} {second}. Blocks are gathered by all workers together, so every "
            "micro-batch must run the same blocks in the same order. Set Recipe.blocks to modules that always run, "
            "such as the layer around the experts; branches inside a block are fine"
        )
