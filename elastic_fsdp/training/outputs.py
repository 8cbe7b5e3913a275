"""What `job.collect` does with the outputs of all ranks' micro-batches: join them, or fold them into a metric."""

import numbers
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.data.loader import StepBatches
from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.mesh import data_parallel_group, data_parallel_rank, data_parallel_size
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import size
from elastic_fsdp.training.batches import map_tensors
from elastic_fsdp.training.passes.torch_metrics import unsynced

MAX_BYTES = 2 * 2**30  # Of a joined result, which each rank holds, and for a moment twice.
_SINGLE = (str, bytes, numbers.Number, np.generic)


class Outputs:
    """Passes outputs on after each round of micro-batches, so that a rank never has more than its last one to send."""

    def __init__(self, batches: StepBatches, function: Callable[[Any], Any]) -> None:
        self.batches = replace(batches, _batches=self._rounds(batches))
        self._function = function
        self._own = b""
        self._refusal = ""  # It ends the passes in good order, so that a loop may catch it and train on.

    def run(self, batch: Any) -> None:
        self._own = cloudpickle.dumps(output_of(self._function, batch))

    def result(self) -> Any:
        raise NotImplementedError

    def _pass_on(self, own: bytes, indices: range) -> None:
        """The first ranks have run the micro-batches with these `indices`, and the others fillers."""
        raise NotImplementedError

    def _rounds(self, batches: StepBatches) -> Iterator[MicroBatch]:
        world = data_parallel_size()
        for number, micro in enumerate(batches):
            yield micro
            own, self._own = b"" if micro.index is None else self._own, b""
            self._pass_on(own, range(batches.count)[number * world :][:world])
            if self._refusal:
                return


class Joined(Outputs):
    def __init__(self, batches: StepBatches, function: Callable[[Any], Any]) -> None:
        super().__init__(batches, function)
        self._parts: list[Any] = []
        self._sizes: list[int] = []

    def result(self) -> Any:
        parts, self._parts = self._parts, []
        if self._refusal:
            raise RecipeError(self._refusal)
        return join(parts)

    def _pass_on(self, own: bytes, indices: range) -> None:
        self._sizes += all_gather_object(len(own))[: len(indices)]
        so_far, expected = sum(self._sizes), self._sizes[0] * self.batches.count
        if so_far > MAX_BYTES or expected > 2 * MAX_BYTES:  # The first may be the longest.
            self._refusal = (
                f"job.collect would give every worker about {size(max(so_far, expected))} of outputs, and its limit is "
                f"{size(MAX_BYTES)}. Return less, such as predictions in the place of logits, or fold the outputs into "
                "a metric as they come: job.collect(data, function, into=metric)"
            )
        else:
            self._parts += map(pickle.loads, all_gather_object(own)[: len(indices)])


class Folded(Outputs):
    """The first rank updates the metric with one output at a time, in a plain loop's order."""

    def __init__(self, batches: StepBatches, function: Callable[[Any], Any], metric: Any, seed: int) -> None:
        super().__init__(batches, function)
        if isinstance(metric, type) or not all(callable(getattr(metric, name, None)) for name in ("update", "compute")):
            raise RecipeError(
                f"job.collect's into= takes an object with update() and compute(), such as a torchmetrics Metric, not "
                f"{metric!r:.80}"
            )
        modules = list(metric.modules()) if isinstance(metric, nn.Module) else [metric]
        if isinstance(metric, nn.Module) and any(isinstance(p, DTensor) for p in metric.parameters()):
            raise RecipeError(
                f"job.collect's into= is a {type(metric).__name__} with sharded parameters, but one worker runs it "
                "alone. Build it outside the model"
            )
        self._device = next((module.device for module in modules if hasattr(module, "device")), "cpu")
        self._metric = metric
        self._seed = seed
        self._reset()

    def result(self) -> Any:
        seed_all(self._seed, 0, self.batches.count, "metric")
        with unsynced(), torch.no_grad():
            own = map_tensors(self._metric.compute(), _host_copy) if data_parallel_rank() == 0 else None
        value = pickle.loads(all_gather_object(cloudpickle.dumps(own))[0])
        self._reset()
        return value

    def _pass_on(self, own: bytes, indices: range) -> None:
        group = data_parallel_group()
        if data_parallel_rank():
            if own:
                dist.send_object_list([own], group=group, group_dst=0)
            return
        for rank, index in enumerate(indices):
            received = [own]
            if rank:
                dist.recv_object_list(received, group=group, group_src=rank)
            seed_all(self._seed, 0, index, "metric")
            self._update(map_tensors(pickle.loads(received.pop()), lambda tensor: tensor.to(self._device)))

    def _update(self, output: Any) -> None:
        with unsynced():
            if isinstance(output, dict):
                self._metric.update(**output)
            else:
                self._metric.update(*output if isinstance(output, tuple) else [output])

    def _reset(self) -> None:
        if hasattr(self._metric, "reset"):
            self._metric.reset()


def join(parts: list[Any], where: str = "its output") -> Any:
    """Rows follow each other, and dicts and tuples are joined field by field. None has no rows."""
    if not (parts := [part for part in parts if part is not None]):
        return None
    first = parts[0]
    if other := next((form for form in map(_form, parts) if form != _form(first)), None):
        raise RecipeError(
            f"job.collect's function gives {where} as {_form(first)} for one micro-batch and as {other} for another; "
            "return the same form for all"
        )
    if isinstance(first, dict):
        return {key: join([part[key] for part in parts], repr(key)) for key in first}
    if isinstance(first, tuple):
        fields = [join(list(field), f"item {number}") for number, field in enumerate(zip(*parts, strict=True))]
        return _like(first, fields)
    if isinstance(first, _SINGLE):
        return parts
    if not isinstance(first, list):
        parts = [part if part.ndim else part[None] for part in parts]
        if len({part.shape[1:] for part in parts}) == 1:
            return torch.cat(parts) if isinstance(first, Tensor) else np.concatenate(parts)
    return [row for part in parts for row in part]


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict of {sorted(map(repr, value))}".replace('"', "")
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return "one value" if isinstance(value, _SINGLE) else f"a {type(value).__name__}"


def output_of(function: Callable[[Any], Any], batch: Any) -> Any:
    """On the host."""
    columns = list(_tuples_of_strings(batch))  # Before the function takes any out.
    return _on_host(function(batch), columns)


def _tuples_of_strings(batch: Any) -> Iterator[tuple[Any, ...]]:
    """torch collates the strings of samples that are tuples into a tuple, whose items are rows and not fields."""
    if type(batch) is tuple and all(isinstance(item, str | bytes) for item in batch):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tuples_of_strings(item)


def _on_host(value: Any, columns: list[Any]) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_host(item, columns) for key, item in value.items()}
    if any(value is column for column in columns):
        return list(value)
    if isinstance(value, tuple):
        return _like(value, [_on_host(item, columns) for item in value])
    if value is None or isinstance(value, (Tensor, list, np.ndarray, *_SINGLE)):
        return map_tensors(value, _host_copy)
    raise RecipeError(
        f"job.collect's function has returned a {type(value).__name__}, which cannot be joined with others. Return "
        "tensors, arrays, lists, strings or numbers, or a dict or a tuple of those"
    )


def _host_copy(tensor: Tensor) -> Tensor:
    """A copy, since a view would take all of its base along."""
    if isinstance(tensor, DTensor):
        raise RecipeError("job.collect's function has returned a sharded tensor; take its .full_tensor()")
    return tensor.detach().to("cpu", copy=True).as_subclass(Tensor)


def _like(first: tuple[Any, ...], fields: list[Any]) -> tuple[Any, ...]:
    return getattr(type(first), "_make", tuple)(fields)  # A named tuple has `_make`.
