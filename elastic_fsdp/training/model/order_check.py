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
from elastic_fsdp.distributed.mesh import global_rank, side_group, world_size
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model.sharding import ShardedModel

TIMEOUT = 10.0  # Seconds that a rank which leaves the usual order waits for the others to leave it too.
_END = -1  # In place of a unit's number, at the end of a forward pass.


class OrderCheck:
    """The ranks compare each unit before they run it in the first pass, and after that only if the order changes."""

    def __init__(self, sharded: ShardedModel, *, compiled: bool) -> None:
        self._device = sharded.device
        self._timeout = TIMEOUT * (60 if compiled else 1)
        self._usual: dict[str, list[int] | None] = {}  # The order of units in each mode, or None once it has varied.
        self._mode: str | None = None
        self._order: list[int] = []
        self._names: list[str] = []
        clean = cleaner(sharded.model)
        for path, module in sharded.model.named_modules():
            if module in sharded.units and module is not sharded.model and world_size() > 1:
                hook = functools.partial(self._enter, len(self._names))
                module.register_forward_pre_hook(torch.compiler.disable(hook), prepend=True)
                self._names.append(clean(path))
        self._group = side_group(self._device.type) if self._names else None

    @contextmanager
    def forward(self, mode: str) -> Iterator[None]:
        """Check one forward pass. Each `mode`, training or evaluation, has its own usual order."""
        self._mode = mode if self._names else None
        self._order = []
        try:
            yield
            self._enter(_END)
        finally:
            self._mode = None
        self._usual.setdefault(mode, self._order)

    def _enter(self, unit: int, *_: Any) -> None:
        if self._mode is None:  # Nothing to compare, a block that is being recomputed, or an extra that runs the model.
            return
        usual = self._usual.get(self._mode)
        if usual is None:
            self._compare(unit, None)
        elif unit != usual[len(self._order)]:
            self._compare(unit, usual[len(self._order)])
            self._usual[self._mode] = None
        self._order.append(unit)

    def _compare(self, unit: int, expected: int | None) -> None:
        """Refuse unless all ranks are at `unit`. Those that ran `expected` never join, so then the wait is limited."""
        if expected is not None and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # After this, no rank is more than one unit behind.
        units = [torch.empty(1, dtype=torch.int64, device="cpu") for _ in range(world_size())]
        work = dist.all_gather(units, torch.tensor([unit], device="cpu"), self._group, async_op=True)
        began = time.monotonic()
        try:
            work.wait(timedelta(seconds=0 if expected is None else self._timeout))  # 0 is the group's own limit.
        except RuntimeError:
            if expected is None or time.monotonic() - began < self._timeout * 0.99:
                raise  # A rank has gone.
            raise self._refusal(f"rank {global_rank()}", unit, "others", expected) from None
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
