"""Keeps buffers the same on all ranks and at all world sizes.

Every micro-batch starts from the buffers that its step started with. What the micro-batches only add or append to a
buffer is joined in their order. Of any other change, such as to BatchNorm's statistics, only the first micro-batch's
is kept. So fillers, evaluation and skipped steps leave no trace. A buffer that is replaced by one of another shape is
left alone here, and counts as an attribute. Numbers and flags that a module changes along with a buffer, such as how
much of a table is filled, follow that buffer.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from elastic_fsdp.checkpoint.state import Key
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.distributed.mesh import data_parallel_group, data_parallel_size
from elastic_fsdp.text import listing
from elastic_fsdp.training.model.sharding import PlacedTensor, find_tensors
from elastic_fsdp.training.passes.attribute_values import PLAIN
from elastic_fsdp.training.passes.buffer_use import Use, new_marker
from elastic_fsdp.training.passes.findings import Findings

_WORD = 8  # Buffers are compared in words of this many bytes.


@dataclass(eq=False)
class _Buffer:
    name: str
    placed: PlacedTensor  # The tensor that the model was built with.
    persistent: bool
    is_norm: bool
    before: Tensor | None = None  # Its value at the start of the step, if it can be written to.
    shape: torch.Size | None = None  # The same for its shape, which `resize_` can change.

    @property
    def is_resized(self) -> bool:
        return self.placed.tensor.shape != self.shape

    @property
    def current(self) -> Tensor | None:
        module, name = self.placed.places[0]
        return module._buffers.get(name)  # `getattr` would count as the model's own reading of it.

    def rebind(self, *, counted: bool) -> None:
        """Take `self.mean = ...` for an update like any other. If the buffer is not persistent, it is a cache's."""
        own, current = self.placed.tensor, self.current
        if current is not own and current is not None and current.shape == own.shape and (self.persistent or counted):
            own.copy_(current)
            self.placed.replace(own)


class Buffers:
    def __init__(self, model: nn.Module, state: dict[str, Any], device: torch.device) -> None:
        """`state` is the model's."""
        clean = cleaner(model)
        saved = {id(value) for value in state.values()}
        self._all = [
            _Buffer(clean(name), placed, id(placed.tensor) in saved, hasattr(placed.places[0][0], "running_mean"))
            for name, placed in find_tensors(model, nn.Module.named_buffers).items()
            if not isinstance(placed.tensor, DTensor)
        ]
        self.non_persistent: dict[Key, Tensor] = {
            ("buffers", buffer.name): buffer.placed.tensor for buffer in self._all if not buffer.persistent
        }
        markers: dict[tuple[type, str], Any] = defaultdict(new_marker)
        places = {buffer: buffer.placed.places[0] for buffer in self._all if not buffer.is_norm}
        self._observed = {buffer: markers[_own_class(module), name] for buffer, (module, name) in places.items()}
        self._holders: dict[int, list[_Buffer]] = defaultdict(list)  # By the id of the module.
        for buffer, (module, _) in places.items():
            self._holders[id(module)].append(buffer)
        self._device = device
        self.live_ids: set[int] = set()
        self._lay_out()
        self._first_changed = torch.zeros((), dtype=torch.bool, device=device)
        self._added: dict[_Buffer, dict[int, Tensor]] = defaultdict(dict)  # By the micro-batch's index.
        self._appended: dict[_Buffer, dict[int, Tensor]] = defaultdict(dict)
        self._counters: list[_Buffer] = []
        # What else the first micro-batch did, by the buffer's name: its resized value, and attributes that follow it.
        self._first_resized: dict[str, Tensor] = {}
        self._first_attributes: dict[str, dict[str, Any]] = {}

    def begin(self) -> None:
        """Call before a step or an evaluation."""
        self._rebind()
        if any(buffer.is_resized for buffer in self._all):
            self._lay_out()
        _copy(self._before, self.live)
        self._first_changed.zero_()
        self._added.clear()
        self._appended.clear()
        self._first_resized, self._first_attributes = {}, {}

    def built_with(self) -> dict[str, Tensor]:
        """The buffers that are still the tensors which the model was built with."""
        return {buffer.name: buffer.placed.tensor for buffer in self._all if buffer.current is buffer.placed.tensor}

    @contextmanager
    def micro_batch(self, index: int | None, count: int) -> Iterator[None]:
        """Run one of `count` micro-batches, and put the buffers back. With no `index`, its changes are dropped."""
        uses = {}
        for buffer, marker in self._observed.items():
            if (tensor := buffer.current) is not None:
                uses[buffer] = use = Use(marker)
                use.observe(tensor)
        attributes = [dict(vars(held[0].placed.places[0][0])) for held in self._holders.values()]
        try:
            yield
        finally:
            for use in uses.values():
                use.close()
        with torch.no_grad():
            added = [buffer for buffer, use in uses.items() if self._take_additions(buffer, use, index)]
            self._rebind()
            for held, before in zip(self._holders.values(), attributes, strict=True):
                self._put_back_attributes([buffer for buffer in held if buffer not in added], before, index)
            for buffer in self._all:
                if buffer.is_resized:
                    self._put_back_shape(buffer, index)
            if self.live and index == 0:
                _copy(self._now, self.live)
                # A loss over the whole batch counts as the first too, and comes earlier.
                earlier = self._first_changed & (self._flat_now == self._flat_before)
                self._flat_first.copy_(self._flat_first.where(earlier, self._flat_now))
                self._first_changed.copy_((self._flat_first != self._flat_before).any())
            if self.live and index is not None and count > 1:
                _copy([buffer.placed.tensor for buffer in added], [buffer.before for buffer in added])
                _copy(self._now, self.live)
                self._overwritten |= self._flat_now != self._flat_before
            _copy(self.live, self._before)

    def host_flags(self) -> list[int]:
        """What this rank's micro-batches did. Sum these and `device_flags` over the ranks, for `finish_step`."""
        return [
            bool(self._appended),
            bool(self._first_resized or self._first_attributes),
            *(buffer in self._added for buffer in self._observed),
        ]

    def device_flags(self) -> Tensor:
        return torch.stack([self._first_changed, (self._overwritten & self._unreported).any()]).double()

    @torch.no_grad()
    def finish_step(self, host: list[float], device: list[float], count: int, findings: Findings) -> None:
        """Give every rank the changes of a step of `count` micro-batches."""
        appended, first_has_more, *added = host
        first_changed, overwritten = device
        if first_changed:
            dist.broadcast(self._flat_first, group=data_parallel_group(), group_src=0)
            _copy(self.live, self._first)
        counters = [buffer for buffer, flag in zip(self._observed, added, strict=True) if flag]
        self._counters += [buffer for buffer in counters if buffer not in self._counters]
        for dtype in dict.fromkeys(buffer.placed.tensor.dtype for buffer in counters):
            self._sum_additions([buffer for buffer in counters if buffer.placed.tensor.dtype == dtype], count)
        if appended:
            self._join_appended()
        if overwritten:
            self._report_overwritten(findings)
        if first_has_more:
            self._share_first()

    def counter_at(self, tensor: Tensor) -> str | None:
        """The name of the buffer whose memory `tensor` shares, if it is one that has been summed over the ranks."""
        memory = tensor.untyped_storage().data_ptr()
        return next((b.name for b in self._counters if b.placed.tensor.untyped_storage().data_ptr() == memory), None)

    @property
    def counters(self) -> list[str]:
        return [buffer.name for buffer in self._counters]

    def _take_additions(self, buffer: _Buffer, use: Use, index: int | None) -> bool:
        """Keep what a micro-batch only added or appended. True if it added."""
        current = buffer.current
        if current is None or not any(current is tensor for tensor in use.tensors):
            return False
        start = use.tensors[0]
        if use.kind == "appends" and current is not start:
            if index is not None:
                self._appended[buffer][index] = current[len(start) :].to("cpu", copy=True)
            buffer.placed.replace(start)
        own = buffer.placed.tensor
        same_layout = (current.shape, current.dtype) == (own.shape, own.dtype) and own.dtype != torch.bool
        if use.kind != "adds" or buffer.before is None or buffer.is_resized or start is not own or not same_layout:
            return False
        buffer.rebind(counted=True)
        if index is not None:
            # The first micro-batch's own result is kept, and so is not rounded twice.
            self._added[buffer][index] = own - buffer.before if index else torch.zeros_like(own)
        return True

    def _put_back_attributes(self, held: list[_Buffer], before: dict[str, Any], index: int | None) -> None:
        """If a micro-batch has changed one of the buffers that a module holds, undo its changes to plain attributes."""
        now = vars(held[0].placed.places[0][0]) if held else {}
        changed = {
            name: value
            for name, value in now.items()
            if value is not before.get(name) and type(value) in PLAIN and type(before.get(name)) in PLAIN
        }
        changed = {name: value for name, value in changed.items() if value != before.get(name)}
        if not changed or not any(
            buffer.is_resized or (buffer.before is not None and not torch.equal(buffer.placed.tensor, buffer.before))
            for buffer in held
        ):
            return
        if index == 0:
            self._first_attributes[held[0].name] = changed
        for name in changed:
            if name in before:
                now[name] = before[name]
            else:
                del now[name]

    def _put_back_shape(self, buffer: _Buffer, index: int | None) -> None:
        tensor = buffer.placed.tensor
        if index == 0:
            self._first_resized[buffer.name] = tensor.to("cpu", copy=True)
        tensor.data = tensor.new_zeros(buffer.shape or ()) if buffer.before is None else buffer.before.clone()

    def _share_first(self) -> None:
        first = [(self._first_resized, self._first_attributes)]
        dist.broadcast_object_list(first, group=data_parallel_group(), group_src=0)
        [(resized, attributes)] = first
        for buffer in self._all:
            vars(buffer.placed.places[0][0]).update(attributes.get(buffer.name, {}))
            if buffer.name in resized:
                buffer.placed.tensor.data = resized[buffer.name].to(self._device)
        if resized:
            self._lay_out()

    def _sum_additions(self, buffers: list[_Buffer], count: int) -> None:
        world = data_parallel_size()
        tensors = [buffer.placed.tensor for buffer in buffers]
        sizes = [tensor.numel() for tensor in tensors]
        own = tensors[0].new_zeros(math.ceil(count / world), sum(sizes))
        for buffer, columns in zip(buffers, own.split(sizes, dim=1), strict=True):
            for index, addition in self._added.get(buffer, {}).items():
                columns[index // world] = addition.flatten()
        everyone = [torch.empty_like(own) for _ in range(world)]
        dist.all_gather(everyone, own, group=data_parallel_group())
        # One row for each micro-batch: the same matrix, and so the same sum, at any world size.
        total = torch.stack(everyone, dim=1).flatten(0, 1)[:count].sum(0, dtype=own.dtype)
        for tensor, part in zip(tensors, total.split(sizes), strict=True):
            tensor.add_(part.view(tensor.shape))

    def _join_appended(self) -> None:
        everyone = all_gather_object({buffer.name: rows for buffer, rows in self._appended.items()})
        for buffer in self._observed:
            rows = {index: part for theirs in everyone for index, part in theirs.get(buffer.name, {}).items()}
            if rows and (start := buffer.current) is not None:
                buffer.placed.replace(torch.cat([start, *(rows[index].to(start.device) for index in sorted(rows))]))

    def _report_overwritten(self, findings: Findings) -> None:
        changed = (self._overwritten & self._unreported).split(self._words)
        own = {buffer.name for buffer, words in zip(self._writable, changed, strict=True) if words.any()}
        names = set().union(*all_gather_object(own))
        for buffer, words in zip(self._writable, self._unreported.split(self._words), strict=True):
            if buffer.name in names:
                words.zero_()
        if norms := [buffer.name for buffer in self._writable if buffer.name in names and buffer.is_norm]:
            findings.add(
                "norms",
                "running statistics move once a step, by its first micro-batch, where a plain loop would move them "
                f"with each: {listing(norms, 3)}",
            )
        if hidden := [buffer.name for buffer in self._counters if self._observed[buffer].compiled]:
            findings.add_obstacle(f"compiled code has begun to use {listing(hidden)}, which were summed until then")
        if others := [buffer.name for buffer in self._writable if buffer.name in names and not buffer.is_norm]:
            findings.add(
                f"buffers {others}",
                f"the model changes the buffers {listing(others)} in a way that cannot be summed over micro-batches, "
                "so only the change of each step's first one is kept, where a plain loop would keep all. Only add to "
                "a buffer in the forward pass, and act on it in the loop or in an extra's after_step",
            )
        findings.share()

    @torch.no_grad()
    def _rebind(self) -> None:
        for buffer in self._all:
            buffer.rebind(counted=False)

    def _lay_out(self) -> None:
        """Make room for copies of the buffers, in their present shapes."""
        self._writable = [buffer for buffer in self._all if _is_writable(buffer.placed.tensor)]
        self.live = [buffer.placed.tensor for buffer in self._writable]
        self.live_ids.clear()
        self.live_ids.update(map(id, self.live))
        self._words = [math.ceil(tensor.nbytes / 16) * 16 // _WORD for tensor in self.live]  # Aligned for every dtype.
        self._flat_before, self._before = self._flat_copy()
        self._flat_first, self._first = self._flat_copy()  # After the step's first micro-batch.
        self._flat_now, self._now = self._flat_copy()
        for buffer in self._all:
            buffer.before, buffer.shape = None, buffer.placed.tensor.shape
        for buffer, before in zip(self._writable, self._before, strict=True):
            buffer.before = before
        # The words that were changed under the rule of the first micro-batch, and those that have had no notice yet.
        self._overwritten = torch.zeros_like(self._flat_now, dtype=torch.bool)
        self._unreported = torch.ones_like(self._overwritten)

    def _flat_copy(self) -> tuple[Tensor, list[Tensor]]:
        """One block of words, and a view of it in the shape of each live buffer."""
        flat = torch.zeros(sum(self._words), dtype=torch.int64, device=self._device)
        pieces = zip(flat.split(self._words), self.live, strict=True)
        return flat, [piece.view(torch.uint8)[: t.nbytes].view(t.dtype).view(t.shape) for piece, t in pieces]


@torch.no_grad()
def _copy(targets: list[Tensor], sources: list[Any]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)  # Documented, despite the underscore.


def _own_class(module: nn.Module) -> type:
    """FSDP gives each of its modules a class of its own."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def _is_writable(tensor: Tensor) -> bool:
    if not tensor.numel() or tensor.layout != torch.strided:
        return False
    return not any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
