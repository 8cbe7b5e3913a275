"""An exponential moving average of the trained weights, as torch's `AveragedModel` keeps one, but sharded."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from elastic_fsdp.checkpoint.state import Key, Stored, layout_of
from elastic_fsdp.distributed.collectives import raise_on_all_ranks
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.training.model.sharding import ShardedModel


class WeightAverage:
    """It holds the parameters that have had a gradient, since any other is its own average. With no `decay`, none."""

    def __init__(self, sharded: ShardedModel, decay: float | None) -> None:
        self._sharded = sharded
        self._decay = decay
        self._names = {id(parameter): name for name, parameter in sharded.parameters.items()}
        self._tensors: dict[str, Tensor] = {}
        self._begun = False  # The first update takes the weights as they are.

    @torch.no_grad()
    def include(self, parameters: Iterable[Tensor]) -> None:
        """Call before these parameters are updated."""
        for parameter in parameters if self._decay else ():
            if (name := self._names[id(parameter)]) not in self._tensors:
                self._tensors[name] = parameter.detach().to(average_dtype(parameter), copy=True)

    @torch.no_grad()
    def update(self) -> None:
        """Call after a step that was not skipped, whose walk has waited for any snapshot of these tensors."""
        for average, weights in self._shards():
            self._move(average, weights)
        self._begun = bool(self._tensors)

    @contextmanager
    def applied(self, *, ahead: bool) -> Iterator[None]:
        """Give the model the average for a while. With `ahead`, it is what `update` would make of it now."""
        shards = self._shards() if self._begun else []
        with torch.no_grad():
            originals = [weights.clone() for _, weights in shards]
            for average, weights in shards:
                weights.copy_(self._move(average.clone(), weights) if ahead else average)
        try:
            yield
        finally:
            with torch.no_grad():
                for (_, weights), original in zip(shards, originals, strict=True):
                    weights.copy_(original)

    def state(self, model_state: Mapping[str, Any]) -> dict[Key, Tensor]:
        """Each tensor is under its parameter's name, and under any other that `state_dict()` has for that."""
        own = self._tensors if self._begun else {}
        names = {name: name for name in own} | {name: self._names.get(id(v), name) for name, v in model_state.items()}
        return {("average", name): own[first] for name, first in names.items() if first in own}

    def restore(self, stored: Stored) -> None:
        """Read what fits the model. It is collective."""
        if not self._decay:
            return
        self._tensors = {}
        for name, parameter in self._sharded.parameters.items():
            fits = stored.entries.get(("model", name)) in (None, layout_of(parameter))  # Or it starts afresh.
            if fits and stored.entries.get(("average", name)) == (parameter.shape, average_dtype(parameter)):
                self._tensors[name] = torch.empty_like(parameter.detach(), dtype=average_dtype(parameter))
        with raise_on_all_ranks():
            stored.read_into({("average", name): tensor for name, tensor in self._tensors.items()})
        self._begun = bool(self._tensors)

    def _shards(self) -> list[tuple[Tensor, Tensor]]:
        return [(local(tensor), local(self._sharded.parameters[name])) for name, tensor in self._tensors.items()]

    def _move(self, average: Tensor, weights: Tensor) -> Tensor:
        assert self._decay
        return average.lerp_(weights.to(average.dtype), 1 - self._decay) if self._begun else average.copy_(weights)


def average_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)  # In 16 bits, a small update would be rounded away.
