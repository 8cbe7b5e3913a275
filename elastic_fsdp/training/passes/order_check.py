"""Refuses ranks that come to different collectives, before those mix up two tensors or hang."""

import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.distributed.mesh import global_rank, side_group, world_size
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.passes.collectives import Collective
from elastic_fsdp.training.passes.gathers import Gathers

TIMEOUT = 10.0  # Seconds that a rank which leaves the usual order waits for the others to leave it too.
_STOP_BYTES = 512
_POLL = timedelta(seconds=1)


class Stop(NamedTuple):
    """A point that all ranks must reach together."""

    what: str
    line: str = ""  # The user's. Ranks may call one collective from different lines.

    def __str__(self) -> str:
        return f"{self.what} at {self.line}" if self.line else self.what


LEFT = Stop("left the loop")


class OrderCheck:
    """The ranks compare each stop in the first forward pass, and after that only if the order changes."""

    def __init__(self, device: torch.device, *, compiled: bool) -> None:
        """It is collective."""
        self._device = device
        self._gathers: Gathers | None = None
        self._timeout = TIMEOUT * (60 if compiled else 1)
        self._usual: dict[str, list[Stop] | None] = {}  # The order of stops in each mode, or None once it has varied.
        self._mode: str | None = None
        self._order: list[Stop] = []
        self._active = world_size() > 1
        self._group = side_group(self._device.type) if self._active else None
        self._stretches = 0  # Those of the loop's own code that this rank has finished.
        self._publish()

    def follow(self, sharded: ShardedModel, gathers: Gathers) -> None:
        """Make a stop of each block, but where `gathers` lets the ranks go their own ways."""
        self._gathers = gathers
        clean = cleaner(sharded.model)
        for path, module in sharded.model.named_modules():
            if module in sharded.units and module not in sharded.outermost:
                hook = functools.partial(self.reach, Stop(f"ran {clean(path)}"))
                module.register_forward_pre_hook(torch.compiler.disable(hook), prepend=True)

    @contextmanager
    def forward(self, mode: str) -> Iterator[None]:
        """Check one forward pass. Each `mode`, such as training or evaluation, has its own usual order."""
        with self._section(mode, Stop("finished the forward pass")):
            yield
        self._usual.setdefault(mode, self._order)

    @contextmanager
    def extra(self, name: str) -> Iterator[None]:
        """Check an extra's `after_step`. It has no usual order, and one rank may take any time in it."""
        with self._section("extra", Stop(f"finished the after_step of the extra {name!r}")):
            yield

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Check a stretch of the loop's own code. One rank may take any time in it, and none waits at its end."""
        with self._section("loop", None):
            yield
        self._stretches += 1
        self._publish()

    def reach(self, stop: Stop, block: nn.Module | None = None, *_: Any) -> None:
        gathers = self._gathers if self._gathers and self._gathers.active else None
        if (gathers and gathers.ready(block)) or self._mode is None:  # Nothing to compare, or a backward pass.
            return
        usual = None if gathers else self._usual.get(self._mode)
        if usual is None:
            self._compare(stop, None)
        elif stop.what != usual[len(self._order)].what:
            self._compare(stop, usual[len(self._order)])
            self._usual[self._mode] = None
        self._order.append(stop)

    def reach_collective(self, call: Collective, shard_size: int) -> None:
        """Wait until all ranks are at this collective, if it needs all."""
        if (call.group.size() if call.group else shard_size) == world_size():
            what = "gathered or reduced a sharded tensor" if call.by_dtensor else f"called {call.name}"
            self.reach(Stop(what, call.line))

    @contextmanager
    def _section(self, mode: str, end: Stop | None) -> Iterator[None]:
        self._mode = mode if self._active else None
        self._order = []
        try:
            yield
            if end:
                self.reach(end)
        finally:
            self._mode = None

    def _compare(self, stop: Stop, expected: Stop | None) -> None:
        """Refuse unless all ranks are at `stop`. Those that went to `expected` never join, so that wait is limited."""
        if expected is not None and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # After this, no rank is more than one unit behind.
        text = f"{stop.what}\n{stop.line[-_STOP_BYTES // 2 :]}".encode()[:_STOP_BYTES].ljust(_STOP_BYTES)
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        everyone = own.new_empty(world_size(), _STOP_BYTES)
        work = dist.all_gather(list(everyone), own, self._group, async_op=True)
        began = time.monotonic()
        if self._mode == "loop":
            self._wait_unless_passed(work, stop)
        try:
            work.wait(timedelta(seconds=0 if expected is None else self._timeout))  # 0 is the group's own limit.
        except RuntimeError:
            if expected is None or time.monotonic() - began < self._timeout * 0.99:
                raise  # A rank has gone.
            raise _refusal(f"rank {global_rank()}", stop, "others", expected) from None
        if (everyone == own).all():
            return
        stops = [Stop(*row.tobytes().decode(errors="replace").rstrip().split("\n", 1)) for row in everyone.numpy()]
        for rank, other in enumerate(stops):
            if other.what != stops[0].what:
                raise _refusal("rank 0", stops[0], f"rank {rank}", other)

    def _publish(self) -> None:
        """Two ranks say how far they are, which costs no wait. Whichever one strays, the other shows it."""
        if self._group and global_rank() < 2:
            self._group.get_group_store().set(f"stretches/{global_rank()}", str(self._stretches))

    def _wait_unless_passed(self, work: Any, stop: Stop) -> None:
        assert self._group
        passed = False
        while True:
            with suppress(RuntimeError):  # The time is up, or else the caller's own wait raises it again.
                work.wait(_POLL)
                return
            if work.is_completed():
                return
            if passed:  # Not at once, since the others may just have been here.
                raise _refusal(f"rank {global_rank()}", stop, "others", Stop("went on"))
            store = self._group.get_group_store()
            passed = any(int(store.get(f"stretches/{rank}")) > self._stretches for rank in range(2))


def _refusal(who: str, stop: Stop, other: str, other_stop: Stop) -> RecipeError:
    if LEFT.what in (stop.what, other_stop.what):
        advice = (
            "All workers must leave it in the same step, so decide from what they all know, such as step.metrics or "
            "the result of job.evaluate, and not from a micro-batch, the rank or the clock"
        )
    elif stop.line or other_stop.line:
        advice = (
            "Every worker must come to a collective, which gathering a sharded tensor or calling a model is too. Call "
            "it on all of them, and use its result on one. In job.collect, each worker may call a model as often as "
            "it likes"
        )
    else:
        advice = (
            "Blocks are gathered by all workers together, so every micro-batch must run the same blocks in the same "
            "order. Set blocks= to modules that always run, such as the layer around the experts; branches "
            "inside a block are fine. To decode, as generate() does, use job.collect"
        )
    return RecipeError(f"{who} {stop} where {other} {other_stop}. {advice}")
