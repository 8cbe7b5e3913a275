"""Keeps buffers, such as BatchNorm's statistics, the same on all ranks and at all world sizes.

Every micro-batch starts from the buffers that its step started with, and only the changes that the step's first
micro-batch makes are kept. So fillers, evaluation and skipped steps leave no trace.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.checkpoint.state import Key
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.distributed.mesh import data_parallel_group
from elastic_fsdp.training.model.sharding import Place, find_tensors


class Buffers:
    def __init__(self, model: nn.Module, state: dict[str, Any], device: torch.device) -> None:
        self.live: list[Tensor] = []  # The buffers that a forward pass can write to.
        self.non_persistent: dict[Key, Tensor] = {}  # One that the model replaces is a cache, and is left alone.
        self._persistent: list[tuple[Place, Tensor]] = []
        clean = cleaner(model)
        saved = {id(value) for value in state.values()}
        for name, (buffer, places) in find_tensors(model, nn.Module.named_buffers).items():
            if isinstance(buffer, DTensor):
                continue
            if id(buffer) in saved:
                self._persistent += [(place, buffer) for place in places]
            else:
                self.non_persistent["buffers", clean(name)] = buffer
            if buffer.numel() and buffer.layout == torch.strided and not _is_expanded(buffer):
                self.live.append(buffer)
        self._flat_before, self._before = _flat_like(self.live, device)
        self._flat_after, self._after = _flat_like(self.live, device)
        # Whether `keep_changes` found any in this step. It lies on the device, and is empty if there are no buffers.
        self.changed = torch.zeros(1 if self.live else 0, dtype=torch.float64, device=device)

    def remember(self) -> None:
        """Call before a step or an evaluation. `put_back` returns to these values."""
        self._copy(self._before, self.live)
        self.changed.zero_()

    def put_back(self) -> None:
        self._copy(self.live, self._before)

    def keep_changes(self) -> None:
        """Call after the step's first micro-batch. It does not wait for the device."""
        if self.live:
            self._copy(self._after, self.live)
            self.changed.copy_((self._flat_before.view(torch.int64) != self._flat_after.view(torch.int64)).any())

    def share_changes(self) -> None:
        """Give every rank the changes that `keep_changes` kept on the first."""
        dist.broadcast(self._flat_after, group=data_parallel_group(), group_src=0)
        self._copy(self.live, self._after)

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for (module, name), buffer in self._persistent:
            current = getattr(module, name)  # `self.mean = ...` is an update like any other.
            if current is not buffer and current is not None and current.shape == buffer.shape:
                buffer.copy_(current)
                setattr(module, name, buffer)
        if targets:
            torch._foreach_copy_(targets, sources)  # Documented, despite the underscore.


def _flat_like(buffers: list[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """One block of bytes, and a view of it in the shape of each buffer."""
    sizes = [math.ceil(buffer.nbytes / 16) * 16 for buffer in buffers]  # Aligned for every dtype.
    flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
    pieces = zip(flat.split(sizes), buffers, strict=True)
    return flat, [piece[: buffer.nbytes].view(buffer.dtype).view(buffer.shape) for piece, buffer in pieces]


def _is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
