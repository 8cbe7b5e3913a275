"""Moves tensors between their shards and the ranks that hold them whole."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from elastic_fsdp.distributed.dtensor import chunk, fill, local

_BUCKET_BYTES = 64 << 20  # What a rank sends or receives at once, on average.


class Transfer(NamedTuple):
    sharded: Tensor
    whole: Tensor  # It has memory only where it is held.
    owner: int | None  # None where every rank holds it.


class Exchange:
    """Among the ranks that share one copy of the model. With hybrid sharding, each such group does the same work."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.count = mesh.size(mesh.ndim - 1)
        self.rank = mesh.get_local_rank(mesh.ndim - 1)
        self.is_first_replica = not any((mesh.get_coordinate() or ())[:-1])
        self._mesh = mesh

    @torch.no_grad()
    def gather(self, transfers: list[Transfer]) -> None:
        ranks = range(self.count)
        for each in transfers:
            if _shard_dim(each) is None and each.owner in (None, self.rank):
                each.whole.copy_(local(each.sharded))
        for bucket in self._buckets([each for each in transfers if _shard_dim(each) is not None]):
            held = [each for each in bucket if each.owner in (None, self.rank)]
            outgoing = [[local(each.sharded) for each in bucket if each.owner in (None, rank)] for rank in ranks]
            self._all_to_all(outgoing, [[self._piece(each, rank) for each in held] for rank in ranks])

    @torch.no_grad()
    def scatter(self, transfers: list[Transfer]) -> None:
        ranks = range(self.count)
        for each in transfers:
            if each.owner is None:
                fill(each.sharded, each.whole)
        for bucket in self._buckets([each for each in transfers if each.owner is not None]):
            owned = [each for each in bucket if each.owner == self.rank]
            incoming = [[local(each.sharded) for each in bucket if each.owner == rank] for rank in ranks]
            self._all_to_all([[self._piece(each, rank) for each in owned] for rank in ranks], incoming)

    def _piece(self, transfer: Transfer, rank: int) -> Tensor:
        dim = _shard_dim(transfer)
        return transfer.whole if dim is None else chunk(transfer.whole, self.count, rank, dim)

    def _buckets(self, transfers: list[Transfer]) -> Iterator[list[Transfer]]:
        for dtype in dict.fromkeys(each.sharded.dtype for each in transfers):
            bucket: list[Transfer] = []
            size = 0
            for each in transfers:
                if each.sharded.dtype == dtype and each.sharded.numel():
                    bucket.append(each)
                    size += each.sharded.numel() * dtype.itemsize // (1 if each.owner is None else self.count)
                    if size >= _BUCKET_BYTES:
                        yield bucket
                        bucket, size = [], 0
            if bucket:
                yield bucket

    def _all_to_all(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Send each rank its list of tensors, and fill those that come from each. All have one dtype."""
        sources, targets = ([tensor for tensors in side for tensor in tensors] for side in (outgoing, incoming))
        dtype = [*sources, *targets][0].dtype
        # Offloaded shards travel through the device, since the group may have no backend for the CPU.
        sent, received = (
            torch.empty(sum(t.nbytes for t in side), dtype=torch.uint8, device=self._mesh.device_type)
            for side in (sources, targets)
        )
        for view, source in zip(_views(sent, sources, dtype), sources, strict=True):
            view.copy_(source)
        sizes = [[sum(tensor.nbytes for tensor in tensors) for tensors in side] for side in (incoming, outgoing)]
        dist.all_to_all_single(received, sent, sizes[0], sizes[1], group=self._mesh.get_group(self._mesh.ndim - 1))
        for view, target in zip(_views(received, targets, dtype), targets, strict=True):
            target.copy_(view)


def _shard_dim(transfer: Transfer) -> int | None:
    assert isinstance(transfer.sharded, DTensor)
    return getattr(transfer.sharded.placements[-1], "dim", None)


def _views(flat: Tensor, tensors: list[Tensor], dtype: torch.dtype) -> Iterator[Tensor]:
    start = 0
    for tensor in tensors:
        yield flat[start : start + tensor.nbytes].view(dtype).view(tensor.shape)
        start += tensor.nbytes
