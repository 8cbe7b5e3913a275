"""Lets each rank of an evaluation run the blocks that it likes, as often as it likes, which decoding needs.

A gather takes all ranks that hold a shard. So they vote on the block to gather next, and those that do not need it, or
have finished, only lend their shards. A block that runs a second time stays whole if there is room, and needs no vote.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from elastic_fsdp.distributed import memory
from elastic_fsdp.distributed.mesh import world_size
from elastic_fsdp.training.model.calls import without_inference_mode
from elastic_fsdp.training.model.sharding import ShardedModel

_WANTED, _RUNNING = 1, 2  # The highest vote counts, since a rank cannot gather the block that it is inside.


@dataclass(eq=False)
class _Block:
    """Nothing public says whether a unit is whole or running, so this looks into FSDP's state."""

    state: Any
    units: list[Any]  # Several, if they were sharded as a list.
    nbytes: int = 0

    @property
    def group(self) -> Any:
        return self.state._fsdp_param_group

    @property
    def running(self) -> bool:
        return self.group._training_state.name == "FORWARD"

    def lend(self) -> None:
        """Take part in its gather, and leave it as it was."""
        unit, was_whole = self.units[0], self.group.is_unsharded
        tables = [(m._parameters, dict(m._parameters)) for each in self.units for m in each.modules()]
        unit.reshard()
        with without_inference_mode():
            unit.unshard()
        if not was_whole:
            unit.reshard()
        for table, before in tables:
            table.update(before)


class Gathers:
    def __init__(self, sharded: ShardedModel, *, bf16: bool) -> None:
        self._device = sharded.device
        self._group = sharded.mesh.get_group(sharded.mesh.ndim - 1)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._generating = [module for module in sharded.model.modules() if hasattr(module, "generate")]
        by_state: dict[Any, _Block] = {}
        for unit, places in sharded.units.items():
            state = unit._get_fsdp_state()  # type: ignore[operator]
            block = by_state.setdefault(state, _Block(state, []))
            block.units.append(unit)
            block.nbytes += sum(
                p.numel() * (2 if bf16 else p.itemsize) for p in (getattr(*at) for at in places.values())
            )
        self._all = list(by_state.values())
        self._blocks = [block for block in self._all if block.group and block.units[0] not in sharded.outermost]
        self._block_of = {unit: block for block in self._blocks for unit in block.units}
        self._pass: ExitStack | None = None
        self._ran: set[_Block] = set()
        self._room: float | None = None

    @property
    def active(self) -> bool:
        return self._pass is not None

    @contextmanager
    def on_demand(self) -> Iterator[None]:
        """Run one pass so."""
        self._ran, self._room = set(), None
        with ExitStack() as self._pass:
            self._pass.callback(setattr, self, "_pass", None)
            for module in self._generating:
                # transformers would keep the ranks in step by itself, which takes equally many calls on each.
                self._pass.enter_context(patch.object(module, "_is_fsdp_managed_module", False, create=True))
            for block in self._all:
                self._pass.enter_context(patch.object(block.state, "_states_to_forward_prefetch", []))
            yield
        for group in (block.group for block in self._all if block.group):
            # FSDP lists each run of a block until the next backward pass, and prefetches by that list.
            group._post_forward_indices.clear()
            group.comm_ctx.post_forward_order.clear()

    def ready(self, unit: nn.Module | None) -> bool:
        """Lend shards until `unit` may run. False once no rank can run one, which is how to wait for the others."""
        assert self._pass
        if unit is None or torch.is_grad_enabled():  # A backward pass would gather without a vote.
            return self._vote(None)
        block = self._block_of.get(unit)
        if block is None or block.group.is_unsharded:
            return True
        if block in self._ran:
            self._keep_whole(block, self._pass)
        self._ran.add(block)
        block.units[0].reshard()  # It may be sharded over fewer ranks since its last run.
        return self._vote(block)

    def _vote(self, wanted: _Block | None) -> bool:
        own = [_RUNNING if block.running else _WANTED if block is wanted else 0 for block in self._blocks]
        while _WANTED in (votes := self._highest(own)):
            chosen = self._blocks[votes.index(_WANTED)]  # The first, so that the ranks fall into step.
            if chosen is wanted:
                return True
            chosen.lend()
        return False

    def _highest(self, own: list[int]) -> list[int]:
        if self._group.size() == 1 or not own:
            return own
        with torch.cuda.stream(self._stream):  # On its own stream, a vote does not wait for the block before.
            votes = torch.tensor(own, dtype=torch.int32, device=self._device)
            dist.all_reduce(votes, dist.ReduceOp.MAX, self._group)
            return votes.tolist()

    def _keep_whole(self, block: _Block, until: ExitStack) -> None:
        if self._room is None:
            self._room = free_bytes(self._device) / 2  # The rest is for the cache of keys and values.
        if block.nbytes <= self._room:
            self._room -= block.nbytes
            until.callback(block.units[0].reshard)
            until.enter_context(patch.object(block.group, "post_forward_mesh_info", None))


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    used, total = memory.usage()
    return (total - used) / world_size()  # All ranks may be on this node.
