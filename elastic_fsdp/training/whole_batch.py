"""A loss over the embeddings of a whole step, with one micro-batch's activations at a time (gradient caching).

The micro-batches are embedded without a graph, and all ranks get all outputs. The loss is then a pass of its own, which
every rank runs alike. It counts as the first rank's micro-batch and as the others' filler, so what it gives to
parameters, buffers and metrics is taken once. Last, each micro-batch is embedded again, with the same random numbers,
and its rows of the loss's gradient go back through the model.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic_fsdp.data.loader import StepBatches
from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.mesh import data_parallel_group, data_parallel_rank, data_parallel_size
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import map_tensors, tensors_in
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.runner import StepRunner

_ROUNDING = 0.03  # Of an output's norm. In bf16, kernels that keep no graph may differ by a third of this.
_NOT_REPEATED = (
    "embed gives other outputs when it runs a micro-batch again, so the gradient is not that of the loss. Draw random "
    "numbers from the global generators, and do not let it depend on torch.is_grad_enabled() or on its earlier calls"
)


@dataclass(frozen=True)
class WholeBatch:
    """Its two methods take the place of `StepRunner.passes`."""

    runner: StepRunner
    embed: Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not callable(self.embed):
            raise RecipeError(f"embed must be a function of a micro-batch, but is a {type(self.embed).__name__}")

    def of_step(
        self, batches: StepBatches, step: int, purpose: str, *, trains: bool, kept: bool
    ) -> Generator[Any, None, float]:
        """Yield the joined outputs, inside the loss's pass."""
        runner = self.runner
        own: list[MicroBatch] = []

        def copied(micro: MicroBatch) -> MicroBatch:
            own.append(micro)
            return replace(micro, batch=map_tensors(micro.batch, Tensor.clone))  # `embed` may change its batch.

        with runner.torch_metrics.micro_batch(step, filler=trains):  # They count the second run alone.
            parts, waited = self._outputs(batches, map(copied, batches), step, purpose, kept=kept and not trains)
        for tensor in tensors_in([part.batch for part in parts]) if trains else ():
            tensor.requires_grad_(tensor.is_floating_point() or tensor.is_complex())
        with _sparing_idle_blocks(runner.sharded):
            yield from self._loss_pass(parts, 0, step, purpose, trains=trains, kept=kept)
        if trains:
            self._back_propagate(replace(batches, _batches=iter(own)), parts, step, purpose)
        return waited

    def of_set(
        self, batches: StepBatches, step: int, purpose: str, *, trains: bool, kept: bool
    ) -> Generator[Any, None, float]:
        """Yield an evaluation set in batches of a step's size, so that its loss compares with training's."""
        size = self.runner.config.micro_batches
        rounds = -(-size // data_parallel_size())
        parts: list[MicroBatch] = []
        for group, first in enumerate(range(0, batches.count, size)):
            if len(parts) < min(size, batches.count - first):
                parts += self._outputs(batches, itertools.islice(batches, rounds), step, purpose, kept=kept)[0]
            yield from self._loss_pass(parts[:size], group, step, purpose, trains=trains, kept=kept)
            del parts[:size]
        next(iter(batches), None)  # At its end, it frees what it has cached.
        return 0.0

    @torch.no_grad()
    def _outputs(
        self, batches: StepBatches, micros: Iterable[MicroBatch], step: int, purpose: str, *, kept: bool
    ) -> tuple[list[MicroBatch], float]:
        """Embed some rounds. Returns all ranks' outputs in order, and the seconds spent waiting for data."""
        runner = self.runner
        own = []
        some = replace(batches, _batches=iter(micros))
        with closing(runner.passes(some, step, purpose, trains=False, kept=kept)) as passes:
            while True:
                try:
                    batch = next(passes)
                except StopIteration as end:
                    waited = end.value
                    break
                outputs = self.embed(batch)
                if runner.micro.index is not None:
                    # An output may be a view of a block's weights, which are about to be freed.
                    copies = map_tensors(outputs, lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
                    own.append(replace(runner.micro, batch=copies))
        runner.sharded.reshard()
        return _gather(own, runner.sharded.device), waited

    def _loss_pass(
        self, parts: list[MicroBatch], number: int, step: int, purpose: str, *, trains: bool, kept: bool
    ) -> Generator[Any, None, float]:
        sizes = [part.size for part in parts]
        whole = join([part.batch for part in parts], sizes)
        micro = MicroBatch(None if data_parallel_rank() else number, sum(sizes), whole)
        alone = StepBatches(number + 1, micro.size, iter([micro]))
        return self.runner.passes(alone, step, f"{purpose} loss", trains=trains, kept=kept, metered=False)

    def _back_propagate(self, batches: StepBatches, parts: list[MicroBatch], step: int, purpose: str) -> None:
        runner, device = self.runner, self.runner.sharded.device
        differs = torch.zeros((), dtype=torch.bool, device=device)
        with closing(runner.passes(batches, step, purpose, trains=True, kept=True)) as passes:
            for batch in passes:
                index = runner.micro.index
                # It has a gradient even if all of the model that `embed` runs is frozen.
                total = torch.zeros((), device=device, requires_grad=True)
                for again, first in zip(
                    tensors_in(self.embed(batch)), tensors_in(parts[index or 0].batch), strict=True
                ):
                    if first.grad is None or not again.requires_grad:
                        continue
                    output = again.to(device)
                    gradient = torch.zeros_like(output) if index is None else first.grad
                    total = total + (output * gradient.conj()).real.sum()
                    if index is not None:
                        differs |= _norm(output.detach() - first.detach()) > _ROUNDING * _norm(first.detach())
                runner.backward_part(total)
        if differs:
            runner.modules.findings.add("embed differs", _NOT_REPEATED)


def join(outputs: Sequence[Any], sizes: Sequence[int], where: str = "embed(batch)") -> Any:
    """What `embed` gave for micro-batches of these sizes, as if it had been given them in one."""
    first = outputs[0]
    if others := [form for form in map(_form, outputs) if form != _form(first)]:
        raise RecipeError(
            f"{where} is {_form(first)} for one micro-batch and {others[0]} for another, so they cannot be joined. "
            "Return the same items from each, pooled or padded to one shape"
        )
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: join([each[key] for each in outputs], sizes, f"{where}[{key!r}]") for key in first}
    if _has_items(first):
        items = [join(each, sizes, f"{where}[{number}]") for number, each in enumerate(zip(*outputs, strict=True))]
        return getattr(type(first), "_make", type(first))(items)  # A named tuple has `_make`.
    if isinstance(first, Tensor) and not first.dim() and first.is_floating_point():
        # In float64, a number that is the same for all, such as a temperature, stays what it is.
        shares = torch.tensor(sizes, dtype=torch.float64, device=first.device) / sum(sizes)
        return (torch.stack(list(outputs)).double() * shares).sum().to(first.dtype)
    for output, size in zip(outputs, sizes, strict=True):
        has_rows = isinstance(output, list | tuple) or (isinstance(output, Tensor) and output.dim())
        if not has_rows or len(output) != size:
            found = f"has the shape {list(output.shape)}" if isinstance(output, Tensor) else f"is {_form(output)}"
            raise RecipeError(
                f"{where} {found} for a micro-batch of {size}. Return tensors or lists with one row for each sample, "
                "or floating-point tensors without dimensions, alone or in a tuple or a dict"
            )
    return torch.cat(list(outputs)) if isinstance(first, Tensor) else [item for each in outputs for item in each]


def _has_items(value: Any) -> bool:
    """Whether it is a sequence of outputs, and not one output with an item for each sample, such as their ids."""
    return isinstance(value, list | tuple) and bool(tensors_in(value))


def _form(value: Any) -> str:
    """What the micro-batches must agree in."""
    if isinstance(value, Tensor):
        return f"a tensor with rows of shape {list(value.shape[1:])}" if value.dim() else "a tensor without dimensions"
    if isinstance(value, Mapping):
        return f"a dict of {sorted(map(str, value))}"
    return f"a {type(value).__name__}" + (f" of {len(value)}" if _has_items(value) else "")


@contextmanager
def _sparing_idle_blocks(sharded: ShardedModel) -> Iterator[None]:
    """FSDP would sum zeros for each block that the loss does not run, which is usually all of them."""

    def take_part(block: Any, *_: Any) -> None:
        block.set_requires_gradient_sync(True, recurse=False)

    blocks: list[Any] = [unit for unit in sharded.units if unit not in sharded.outermost]
    with ExitStack() as stack:
        for block in blocks:
            block.set_requires_gradient_sync(False, recurse=False)
            stack.callback(take_part, block)
            stack.enter_context(block.register_forward_pre_hook(torch.compiler.disable(take_part)))
        yield


def _gather(own: list[MicroBatch], device: torch.device) -> list[MicroBatch]:
    """All ranks' outputs, by their micro-batch's index. The tensors travel as bytes, and stay on the device."""
    outlines = all_gather_object([map_tensors(part, lambda tensor: tensor.to("meta")) for part in own])
    sizes = [[tensor.nbytes for tensor in tensors_in(outline)] for outline in outlines]
    everyone = torch.empty(len(outlines), max(1, *map(sum, sizes)), dtype=torch.uint8, device=device)
    sent = torch.zeros_like(everyone[0])
    own_sizes = sizes[data_parallel_rank()]
    for piece, tensor in zip(sent[: sum(own_sizes)].split(own_sizes), tensors_in(own), strict=True):
        piece.copy_(tensor.view(-1).view(torch.uint8))
    dist.all_gather(list(everyone), sent, group=data_parallel_group())
    pieces = (piece for row, each in zip(everyone, sizes, strict=True) for piece in row[: sum(each)].split(each))
    filled = map_tensors(outlines, lambda like: next(pieces).clone().view(like.dtype).view(like.shape).detach())
    return sorted(itertools.chain(*filled), key=lambda part: part.index)


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
