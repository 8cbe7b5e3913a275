"""Keeps buffers, such as BatchNorm's statistics, the same on all ranks and at all world sizes.

Every micro-batch starts from the buffers that its step started with, and only the changes that the step's first
micro-batch makes are kept. So fillers, evaluation and skipped steps leave no trace.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.training.model.sharding import places_of


class Buffers:
    def __init__(self, model: nn.Module, state: dict[str, Any]) -> None:
        clean, saved = cleaner(model), {id(value) for value in state.values()}
        places = places_of(model, nn.Module.named_buffers)
        found = {name: getattr(*where[0]) for name, where in places.items()}
        found = {name: buffer for name, buffer in found.items() if not isinstance(buffer, DTensor)}
        self.non_persistent = {clean(name): buffer for name, buffer in found.items() if id(buffer) not in saved}
        """The non-persistent buffers. One that the model replaces is a cache, and its successor is left alone."""
        self.live: list[Tensor] = [buffer for buffer in found.values() if buffer.numel()]
        self._persistent = [
            (place, buffer) for name, buffer in found.items() if id(buffer) in saved for place in places[name]
        ]
        # An expanded view cannot be written to, by the model or by us.
        self.live = [b for b in self.live if b.layout == torch.strided and not _overlaps(b)]
        sizes = [-(-buffer.nbytes // 16) * 16 for buffer in self.live]
        device = self.live[0].device if self.live else "cpu"
        self._flat = [torch.zeros(sum(sizes), dtype=torch.uint8, device=device) for _ in range(2)]
        self._before, self._after = (
            [
                piece[: buffer.nbytes].view(buffer.dtype).view(buffer.shape)
                for piece, buffer in zip(flat.split(sizes), self.live, strict=True)
            ]
            if self.live
            else []
            for flat in self._flat
        )

    def remember(self) -> None:
        self._copy(self._before, self.live)

    def put_back(self) -> None:
        self._copy(self.live, self._before)

    def keep_changes(self) -> Tensor | None:
        """Call after the first micro-batch. Returns whether it changed anything, without waiting for the device."""
        if not self.live:
            return None
        self._copy(self._after, self.live)
        before, after = (flat.view(torch.int64) for flat in self._flat)
        return (before != after).any()

    def share_changes(self) -> None:
        dist.broadcast(self._flat[1], src=0)
        self._copy(self.live, self._after)

    @torch.no_grad()
    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        for (module, name), buffer in self._persistent:
            # `self.mean = ...` is an update like any other.
            if (new := getattr(module, name)) is not buffer and new is not None and new.shape == buffer.shape:
                buffer.copy_(new)
                setattr(module, name, buffer)
        if targets:
            torch._foreach_copy_(targets, sources)  # Documented, despite the underscore.


def _overlaps(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
