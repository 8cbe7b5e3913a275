"""Gradients that a loop has not zeroed. They add up within a step, as in a plain loop, but no snapshot holds them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing


class Accumulation:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._aside: dict[str, Tensor] = {}
        # By name, a gradient that began in an earlier step, and whether this rank's rows still hold any of that.
        self._carried: dict[str, tuple[Tensor, Tensor | bool]] = {}

    def begin_step(self) -> None:
        self._carried = {name: (p.grad, True) for name, p in self._parameters.items() if p.grad is not None}

    @torch.no_grad()
    def set_aside(self) -> None:
        """Take the gradients out of the parameters, so that a walk can sum and divide its own."""
        self._aside = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        self._carried = {
            name: (gradient, local(gradient).any() & left)  # It may have been zeroed in place.
            for name, (gradient, left) in self._carried.items()
            if self._aside.get(name) is gradient
        }
        for name in self._aside:
            self._parameters[name].grad = None

    @torch.no_grad()
    def add_back(self) -> tuple[list[Tensor], bool]:
        """Returns the parameters that the walk gave a gradient, and whether it is all that they now have."""
        reached = {name: p for name, p in self._parameters.items() if p.grad is not None}
        alone = self._aside.keys().isdisjoint(reached)
        while self._aside:
            name, earlier = self._aside.popitem()
            parameter = self._parameters[name]
            if parameter.grad is not None:
                local(earlier).add_(local(parameter.grad))
            parameter.grad = earlier
        return list(reached.values()), alone

    def refuse_carried(self, parameters: Iterable[Tensor]) -> None:
        """Call before these parameters' gradients are used."""
        ids = set(map(id, parameters)) if self._carried else set()
        names = [
            name
            for name, (gradient, left) in self._carried.items()
            if id(self._parameters[name]) in ids and self._parameters[name].grad is gradient
            if left and local(gradient).any()
        ]
        if names:
            raise RecipeError(
                f"the gradients of {listing(names, 3)} still hold those of an earlier step, which a resume would lose. "
                "Call optimizer.zero_grad() in every step; to accumulate over more samples, raise global_batch"
            )
