"""Sums the micro-batches' gradients over the ranks: plainly, or in an order that no world size changes."""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard

from elastic_fsdp.distributed.dtensor import chunk, local
from elastic_fsdp.distributed.mesh import data_parallel_group, is_first_replica, shard_of_each_rank
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model.blocks import has_rows
from elastic_fsdp.training.model.sharding import Place, ShardedModel, hook_beside_fsdp

NORM_BINS = 256  # The squared norm travels as one sum for each exponent of a float32.
_ELEMENTS_AT_ONCE = {"cpu": 2**17, "cuda": 2**24}  # Converted to float64 for a norm, which makes a copy.
_FROZEN_WITHIN_A_STEP = "parameters were frozen or unfrozen between micro-batches; do that after the last one"


class GradientReducer:
    """Has FSDP sum the gradients of one step, leaves out those of fillers, and notes which parameters were used."""

    def __init__(self, sharded: ShardedModel, *, ordered: bool) -> None:
        self.parameters: list[DTensor] = []
        self.used: list[int] = []  # For each parameter, whether a real micro-batch on this rank gave it a gradient.
        self.filler = False  # Whether this rank's micro-batch only keeps it in step with the others.
        self.contributors = 0  # The number of ranks with a real micro-batch in this round. They are the first ones.
        self._ordered = ordered
        self._reduce_scatters: list[_OrderedReduceScatter] = []
        self._unsharded: dict[int, Tensor] = {}  # The whole parameters that have our hooks, by number.
        self._zero_grads: dict[int, Tensor] = {}
        self._past_fsdp: dict[int, Tensor] = {}  # This rank's part of the sums that `add_whole` was given, by number.
        self._summed_past_fsdp: set[int] = set()
        # In torch 2.11, FSDP reduces only the parameters that have a gradient.
        self._reduces_unused = hasattr(FSDPModule, "set_reduce_scatter_unused_params")

        for unit, places in sharded.units.items():
            assert isinstance(unit, FSDPModule)
            numbered = dict(enumerate(places.values(), start=len(self.parameters)))
            parameters = [getattr(*place) for place in places.values()]
            self.parameters += parameters
            if sharded.mesh.size() > 1:
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
            if self._reduces_unused:
                unit.set_reduce_scatter_unused_params(True, recurse=False)
            if ordered and places:
                self._reduce_scatters.append(_OrderedReduceScatter(self, parameters))
                unit.set_custom_reduce_scatter(self._reduce_scatters[-1])  # type: ignore[arg-type]
            after_unshard = functools.partial(self._after_unshard, numbered)
            hook_beside_fsdp(unit, "after gathering", after_unshard)
            for root in sharded.roots:
                if unit is root.model:
                    root.after_unshard = after_unshard
        self.parameters += [p for p in sharded.parameters.values() if isinstance(p, DTensor) and not has_rows(p)]
        self._numbers = {id(parameter): number for number, parameter in enumerate(self.parameters)}
        self._shard_of_rank = shard_of_each_rank(sharded.mesh)
        self._device = sharded.device
        self._roots: Any = sharded.roots
        # Sums that await their all-reduce stay on the device, which is what offloading is there to prevent.
        offloaded = any(parameter.device.type != sharded.device.type for parameter in self.parameters)
        self._holds_back = sharded.mesh.ndim > 1 and not offloaded
        self._held_back: dict[int, bool] = {}  # Whether each parameter is in the sums that await their all-reduce.

    def before_backward(self, *, last: bool) -> None:
        """Have the replicas of hybrid sharding add their gradients only in a step's `last` round."""
        if not self._holds_back:
            return
        trained = {number: whole.requires_grad for number, whole in self._unsharded.items()}
        if not self._held_back.items() <= trained.items():
            raise RecipeError(_FROZEN_WITHIN_A_STEP)
        if last and self._held_back and not self._reduces_unused:
            for number, whole in self._unsharded.items():  # A unit that has not run in this round has sums too.
                self._give_zeros(number, whole)
        self._held_back = {} if last else trained
        for root in self._roots:
            root.set_requires_all_reduce(last)

    def add_whole(self, gradients: Mapping[Any, Tensor | None]) -> None:
        """Sum, in order, one round's whole gradients that FSDP has not seen. They are keyed by sharded parameter."""
        batches: dict[Any, dict[int, Tensor]] = {}
        for parameter, gradient in gradients.items():
            number = self._numbers[id(parameter)]
            if gradient is None or self.filler:
                gradient = torch.zeros(parameter.shape, dtype=parameter.dtype, device=self._device)
            else:
                self.used[number] = 1
            # Those that are not sharded are tiny, and travel together.
            key = number if has_rows(parameter) else parameter.dtype
            batches.setdefault(key, {})[number] = gradient.to(parameter.dtype)
        for batch in batches.values():
            self._reduce_whole(batch)

    def finish(self) -> None:
        """Call after a step's last round."""
        for number, total in self._past_fsdp.items():
            parameter = self.parameters[number]
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).add_(total.to(parameter.device))
        self._summed_past_fsdp, self._past_fsdp = set(self._past_fsdp), {}
        for reduce_scatter in self._reduce_scatters:
            reduce_scatter.total = None

    def begin(self) -> None:
        """Call before a step's first round, with no gradients in the parameters."""
        self.used = [0] * len(self.parameters)
        for number, whole in self._unsharded.items() if self._holds_back else ():
            whole.requires_grad_(self.parameters[number].requires_grad)  # FSDP does so only once the unit runs.

    def zero(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                local(parameter.grad).zero_()

    def drop_unused(self, used: Sequence[float]) -> None:
        """Take the zeros away from parameters that no rank used, so that optimizers pass over them."""
        for number, count in enumerate(used):
            if not count and (number in self._unsharded or number in self._summed_past_fsdp):
                self.parameters[number].grad = None

    @torch.no_grad()
    def squared_norm(self, parameters: Iterable[Any]) -> Tensor:
        """This rank's part of the squared norm, in bins. Sum them over the ranks, and only then add them up."""
        device = self._device
        bins = torch.zeros(NORM_BINS, dtype=torch.float64, device=device)
        counted = [(local(p.grad), p) for p in parameters if p.grad is not None and is_first_replica(p)]
        counted = [(shard, parameter) for shard, parameter in counted if shard.numel()]
        if not counted:
            return bins
        if not self._ordered:
            bins[0] = torch.nn.utils.get_total_norm([shard for shard, _ in counted]).double().square()
            return bins
        # No rank splits a row, so each row's square is the same everywhere. Rounded to float32, squares that share
        # an exponent then add up in float64 with no rounding at all, in any order.
        norms = [piece for shard, parameter in counted for piece in _row_norms(shard, parameter)]
        squares = torch.cat(norms).square().float().to(device)
        exponents = (squares.view(torch.int32) >> 23) & (NORM_BINS - 1)
        return bins.index_add_(0, exponents, squares.double())

    def _reduce_whole(self, gradients: dict[int, Tensor]) -> None:
        placement = self.parameters[next(iter(gradients))].placements[-1]
        if isinstance(placement, Shard):
            [whole] = gradients.values()
            shards = max(self._shard_of_rank) + 1
            parts = [chunk(whole, shards, index, placement.dim).flatten() for index in self._shard_of_rank]
        else:
            parts = [torch.cat([gradient.flatten() for gradient in gradients.values()])] * len(self._shard_of_rank)
        shapes = [local(self.parameters[number]).shape for number in gradients]
        sizes = [shape.numel() for shape in shapes]
        received = parts[0].new_empty(len(parts), sum(sizes))
        incoming, outgoing = [sum(sizes)] * len(parts), [part.numel() for part in parts]
        dist.all_to_all_single(received.view(-1), torch.cat(parts), incoming, outgoing, group=data_parallel_group())
        totals = [self._past_fsdp.get(n, received.new_zeros(size)) for n, size in zip(gradients, sizes, strict=True)]
        total = torch.cat([each.flatten() for each in totals])
        for term in received[: self.contributors]:
            total += term
        for number, part, shape in zip(gradients, total.split(sizes), shapes, strict=True):
            self._past_fsdp[number] = part.view(shape)

    def _after_unshard(self, places: dict[int, Place], *_: Any) -> None:
        """Hook a unit's whole parameters, which FSDP makes in its first forward pass and reuses ever after."""
        # Also under no_grad: FSDP gives such a unit zeros for gradients, which `drop_unused` must know to drop.
        if self._reduces_unused and next(iter(places), None) in self._unsharded:
            return
        for number, place in places.items():
            whole = getattr(*place)
            if self._unsharded.get(number) is not whole:
                self._unsharded[number] = whole
                self._add_hooks(number, whole)
            if not self._reduces_unused and torch.is_grad_enabled():
                self._give_zeros(number, whole)

    def _give_zeros(self, number: int, whole: Tensor) -> None:
        """All ranks must reduce the same parameters, so each gets zeros that take no memory."""
        if whole.requires_grad and whole.grad is None:
            whole.grad = self._zero_grads[number] = whole.new_zeros(()).expand(whole.shape)

    def _add_hooks(self, number: int, whole: Tensor) -> None:
        def before_accumulate(grad: Tensor) -> None:
            if whole.grad is self._zero_grads.pop(number, None):
                whole.grad = None

        # The garbage collector cannot see through a post-accumulate hook, so a cycle would hold the model for good.
        reducer = weakref.proxy(self)

        def after_accumulate(parameter: Tensor) -> None:
            if not reducer.filler:
                reducer.used[number] = 1
            elif parameter.grad is not None:
                # Multiplying the loss by zero would let a NaN through.
                parameter.grad = torch.zeros_like(parameter.grad)

        if whole.is_floating_point() or whole.is_complex():
            trained = whole.requires_grad
            whole.requires_grad_(True)  # It may be unfrozen later.
            # The tensor's own methods would take these for the user's.
            Tensor.register_post_accumulate_grad_hook(whole, after_accumulate)
            if not self._reduces_unused:
                Tensor.register_hook(whole, before_accumulate)
            whole.requires_grad_(trained)


class _OrderedReduceScatter:
    """One unit's reduce-scatter. It adds the micro-batches to a running total one by one, as one worker does."""

    def __init__(self, reducer: GradientReducer, parameters: list[DTensor]) -> None:
        self.total: Tensor | None = None
        self._reducer = reducer
        self._parameters = parameters

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        # One worker accumulates in the weights' type, whatever type the policy reduces in.
        dtype = next((p.dtype for p in self._parameters if p.requires_grad), dtype)
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, op: Any, async_op: bool = False
    ) -> None:
        size = output_tensor.numel()
        count, world = self._reducer.contributors, group.size()
        if self.total is not None and self.total.numel() != size:
            raise RecipeError(_FROZEN_WITHIN_A_STEP)
        received = input_tensor.new_empty(count * size)
        if count == world:
            dist.all_to_all_single(received, input_tensor, group=group)
        else:  # Ranks with a filler send nothing.
            sent = size if group.rank() < count else 0
            incoming = [size] * count + [0] * (world - count)
            dist.all_to_all_single(received, input_tensor[: sent * world], incoming, [sent] * world, group=group)
        terms = [term for term in (self.total, *received.view(count, size)) if term is not None]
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


@torch.no_grad()
def scale_gradients(parameters: Iterable[Tensor], factor: float) -> None:
    if shards := [local(p.grad) for p in parameters if isinstance(p.grad, DTensor)]:
        torch._foreach_mul_(shards, factor)  # Documented, despite the underscore.


def clip_factor(limit: float | None, norm: float) -> float:
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))  # As in torch's clip_grad_norm_.


def _row_norms(shard: Tensor, parameter: DTensor) -> list[Tensor]:
    """The norms of the rows of a gradient's shard, in pieces. A row is a slice along the sharded dimension."""
    placement = parameter.placements[-1]
    if isinstance(placement, Shard) and placement.dim:
        shard = shard.movedim(placement.dim, 0)
    shard = torch.atleast_1d(shard)
    rows = (torch.view_as_real(shard) if shard.is_complex() else shard).reshape(shard.size(0), -1)
    height = max(1, _ELEMENTS_AT_ONCE[shard.device.type] // rows.size(1))
    pieces = rows.split(height) if rows.size(0) > height else [rows]
    return [torch.linalg.vector_norm(piece, dim=1, dtype=torch.float64) for piece in pieces]
