"""Sums the micro-batches' gradients over the ranks: plainly, or in an order that no world size changes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model.sharding import Place, ShardedModel

BINS = 256
"""The squared norm travels as one sum for each exponent of a float32."""
_ELEMENTS_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}


class GradientReducer:
    """Owns the gradients of one step."""

    def __init__(self, sharded: ShardedModel, *, ordered: bool) -> None:
        self.parameters: list[DTensor] = []
        self.used: list[int] = []
        """For each parameter, whether a real micro-batch on this rank gave it a gradient."""
        self.filler = False
        self.contributors = 0
        """The number of ranks with a real micro-batch in this round. They are the first ones."""
        self._ordered = ordered
        self._mesh = sharded.mesh
        self._sums: list[_OrderedReduceScatter] = []
        self._watched: dict[int, Tensor] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._native = hasattr(FSDPModule, "set_reduce_scatter_unused_params")

        for unit, places in sharded.units.items():
            assert isinstance(unit, FSDPModule)
            numbers = dict(enumerate(places.values(), start=len(self.parameters)))
            self.parameters += [getattr(*place) for place in places.values()]
            if self._mesh.size() > 1:
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
            if self._native:
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            if ordered and places:
                self._sums.append(_OrderedReduceScatter(self, [self.parameters[number] for number in numbers]))
                unit.set_custom_reduce_scatter(self._sums[-1])  # type: ignore[arg-type]
            watch = functools.partial(self._watch, numbers)
            unit.register_forward_pre_hook(torch.compiler.disable(watch))
            if unit is sharded.root.model:
                sharded.root.gathered = watch

    def clear(self) -> None:
        self.used = [0] * len(self.parameters)
        for parameter in self.parameters:
            parameter.grad = None
        for total in self._sums:
            total.total = None

    def shards(self) -> list[Tensor]:
        with torch.no_grad():
            return [p.grad.to_local() for p in self.parameters if isinstance(p.grad, DTensor)]

    def drop_unused(self, used: Sequence[float]) -> None:
        """Take the zeros away from parameters that no rank used, so that optimizers pass over them."""
        for number, count in enumerate(used):
            if not count and number in self._watched:
                self.parameters[number].grad = None

    @torch.no_grad()
    def squares(self, device: torch.device) -> Tensor:
        """This rank's part of the squared norm, in a form whose sum over the ranks goes to `norm`."""
        bins = torch.zeros(BINS, dtype=torch.float64, device=device)
        mesh, graded = self._mesh, [p for p in self.parameters if p.grad is not None]
        if not self._ordered:
            counted = [local(p.grad) for p in graded if p.grad is not None and _first_replica(p, mesh)]
            if counted := [shard for shard in counted if shard.numel()]:
                bins[0] = torch.nn.utils.get_total_norm(counted).double().square()
            return bins
        # No rank splits a row, so each row's square is the same everywhere. Rounded to float32, squares that share
        # an exponent then add up in float64 with no rounding at all, in any order.
        rows = [norm for p in graded if _first_replica(p, mesh) for norm in _row_norms(p)]
        if rows:
            squares = torch.cat(rows).square().float().to(device)
            bins.index_add_(0, (squares.view(torch.int32) >> 23) & (BINS - 1), squares.double())
        return bins

    @staticmethod
    def norm(bins: Sequence[float]) -> float:
        return math.sqrt(math.fsum(bins))

    def _watch(self, places: dict[int, Place], *_: Any) -> None:
        """Runs once a unit's parameters are gathered. FSDP reuses those whole parameters ever after."""
        # Also under no_grad: FSDP gives such a unit zeros for gradients, which `drop_unused` must know to drop.
        if self._native and next(iter(places), None) in self._watched:
            return
        for number, place in places.items():
            whole = getattr(*place)
            if self._watched.get(number) is not whole:
                self._watched[number] = whole
                self._hook(number, whole)
            if not self._native and torch.is_grad_enabled() and whole.requires_grad and whole.grad is None:
                # Older FSDP reduces only what has a gradient, which must be the same on all ranks.
                whole.grad = self._stand_ins[number] = whole.new_zeros(()).expand(whole.shape)

    def _hook(self, number: int, whole: Tensor) -> None:
        def arriving(grad: Tensor) -> None:
            if whole.grad is self._stand_ins.pop(number, None):
                whole.grad = None

        def arrived(parameter: Tensor) -> None:
            if not self.filler:
                self.used[number] = 1
            elif parameter.grad is not None:
                # Multiplying the loss by zero would let a NaN through.
                parameter.grad = torch.zeros_like(parameter.grad)

        if whole.is_floating_point() or whole.is_complex():
            trained = whole.requires_grad
            whole.requires_grad_(True)  # It may be unfrozen later.
            whole.register_post_accumulate_grad_hook(arrived)
            if not self._native:
                whole.register_hook(arriving)
            whole.requires_grad_(trained)


class _OrderedReduceScatter:
    """One unit's reduce-scatter. It adds the micro-batches to a running total one by one, as one worker does."""

    def __init__(self, reducer: GradientReducer, parameters: list[DTensor]) -> None:
        self.total: Tensor | None = None
        self._reducer, self._parameters = reducer, parameters

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        # One worker accumulates in the weights' type, whatever type the policy reduces in.
        dtype = next((p.dtype for p in self._parameters if p.requires_grad), dtype)
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        size, count, world = output_tensor.numel(), self._reducer.contributors, group.size()
        if self.total is not None and self.total.numel() != size:
            raise RecipeError("parameters were frozen or unfrozen within a step; do that in an extra's after_step")
        received = input_tensor.new_empty(count * size)
        if count == world:
            dist.all_to_all_single(received, input_tensor, group=group)
        else:
            sent = size if group.rank() < count else 0
            incoming = [size] * count + [0] * (world - count)
            dist.all_to_all_single(received, input_tensor[: sent * world], incoming, [sent] * world, group=group)
        terms = [*([] if self.total is None else [self.total]), *received.view(count, size)]
        if len(terms) == 1:
            output_tensor.copy_(terms[0])
        else:
            torch.add(terms[0], terms[1], out=output_tensor)
        for term in terms[2:]:
            output_tensor.add_(term)
        if self.total is not None:
            # FSDP now takes its gradients from the total, where otherwise it would add the total to them.
            for parameter in self._parameters:
                parameter.grad = None
        self.total = output_tensor


def _first_replica(parameter: DTensor, mesh: Any) -> bool:
    places = zip(parameter.placements, mesh.get_coordinate(), strict=True)
    return all(isinstance(placement, Shard) or index == 0 for placement, index in places)


def _row_norms(parameter: DTensor) -> list[Tensor]:
    assert parameter.grad is not None
    shard, placement = local(parameter.grad), parameter.placements[-1]
    if not shard.numel():
        return []
    if isinstance(placement, Shard) and placement.dim:
        shard = shard.movedim(placement.dim, 0)
    rows = (torch.view_as_real(shard) if shard.is_complex() else shard).reshape(shard.size(0), -1)
    # The conversion to float64 makes a copy, so a large gradient goes in pieces.
    height = max(1, _ELEMENTS_AT_ONCE[shard.device.type] // rows.size(1))
    pieces = rows.split(height) if rows.size(0) > height else [rows]
    return [torch.linalg.vector_norm(piece, dim=1, dtype=torch.float64) for piece in pieces]


def init_gradient_dtypes(sharded: ShardedModel) -> None:
    """Let FSDP see each frozen unit as trainable once. It fixes a unit's gradient type at its first forward pass."""
    frozen: list[nn.Parameter] = []
    for places in sharded.units.values():
        floats = [p for p in (getattr(*place) for place in places.values()) if p.is_floating_point()]
        if floats and not any(p.requires_grad for p in floats):
            frozen.append(floats[0].requires_grad_(True))
    if frozen:
        with torch.no_grad():
            sharded.root(lambda: None)
        for unit in sharded.units:
            unit.reshard()  # type: ignore[operator]
        for parameter in frozen:
            parameter.requires_grad_(False)
