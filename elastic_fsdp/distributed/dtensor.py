"""Reading and filling tensors in the same way whether or not they are sharded."""

import math
from typing import cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def local(tensor: Tensor) -> Tensor:
    """The part of a tensor that this rank holds, sharing its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    if not torch.is_grad_enabled():  # Entering the context takes longer than the rest.
        return tensor.to_local()
    with torch.no_grad():
        return tensor.to_local()


def gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor. For a DTensor it is collective, and passes no gradient back."""
    if not isinstance(tensor, DTensor):
        return tensor
    # Offloaded shards are gathered on the device, since the process group may have no backend for the CPU.
    return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()


def chunk(whole: Tensor, count: int, index: int, dim: int = 0) -> Tensor:
    """One of `count` pieces, cut as FSDP cuts them: the last ones may be short or empty."""
    length = whole.size(dim)
    size = math.ceil(length / count)
    start = min(length, size * index)
    return whole.narrow(dim, start, min(size, length - start))


@torch.no_grad()
def fill(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of `whole` into `target`, with no communication."""
    part = whole
    if isinstance(target, DTensor):
        mesh = target.device_mesh
        if any(type(placement) not in (Shard, Replicate) for placement in target.placements):
            part = distribute_tensor(whole, mesh, target.placements, src_data_rank=None).to_local()
        else:  # A view of `whole`, where distribute_tensor would first move all of it to the device.
            for axis, placement in enumerate(target.placements):
                if isinstance(placement, Shard):
                    part = chunk(part, mesh.size(axis), mesh.get_local_rank(axis), placement.dim)
    local(target).copy_(part)
