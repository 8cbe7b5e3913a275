"""Runs an optimizer that cannot work on shards on whole tensors.

The user's object stays the optimizer. Only while one of its methods runs does it hold whole copies in the place of the
sharded parameters, so schedulers, hooks and extras see the model's own.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.distributed.dtensor import gathered
from elastic_fsdp.training.optim.attributes import Parts, parameter_id
from elastic_fsdp.training.optim.exchange import Exchange, Transfer


class WholeTensors:
    """Each parameter is updated by one owner, which alone has its state, or else by every rank. It is collective."""

    def __init__(self, parts: Parts, exchange: Exchange, *, everywhere: bool) -> None:
        self.everywhere = everywhere
        self.exchange = exchange
        self._parts = parts
        self._loads = [0] * exchange.count
        self._weights: dict[int, Transfer] = {}  # By the id of the sharded parameter.
        self._gradients: list[Transfer] = []
        self._widen: Callable[[], None] = lambda: None
        self._adopted = 0  # The number of parameters whose state is whole.
        self.assign(self._in_use())

    def assign(self, parameters: Iterable[Tensor]) -> None:
        """Give an owner to those that have none: the largest first, each to the rank that has least."""
        for parameter in sorted(parameters, key=lambda p: -p.numel()):
            if id(parameter) in self._weights:
                continue
            owner = None if self.everywhere else self._loads.index(min(self._loads))
            self._loads[owner or 0] += parameter.numel()
            whole = nn.Parameter(self._allocate(parameter, owner), parameter.requires_grad)
            self._weights[id(parameter)] = Transfer(parameter, whole, owner)
            vars(whole).update({key: value for key, value in vars(parameter).items() if key != "_is_param"})

    def held(self, parameter: Tensor) -> Tensor | None:
        """The whole copy of a parameter, on a rank that updates it."""
        transfer = self._weights.get(id(parameter))
        return transfer.whole if transfer and transfer.owner in (None, self.exchange.rank) else None

    def is_elsewhere(self, parameter: Tensor) -> bool:
        return id(parameter) in self._weights and self.held(parameter) is None

    def adopt(self) -> None:
        """Take on parameters that have joined or thawed, and gather what the constructor made from their shards."""
        self.assign(self._in_use())
        if self._adopted == len(self._weights):
            return
        self._adopted = len(self._weights)
        parameters = set(map(id, self._in_groups())) | self._weights.keys()
        for table in self._parts.tables().values():
            keys = {parameter_id(key): key for key in table}
            for number, (parameter, _, _) in self._weights.items():  # One by one, so that no rank has all of it.
                if (key := keys.get(number)) is not None:
                    table[key] = self._parts.converted(table[key], lambda value: _whole(value, parameters))
                    if self.is_elsewhere(parameter):
                        del table[key]
        self._parts.replace(lambda value: _whole(value, parameters), closed=parameters)

    def call(self, method: Callable[[], Any]) -> None:
        """Run a method of the optimizer, and put the weights that it leaves into the shards."""
        self.adopt()
        self._gradients = []
        self._enter()
        try:
            with self._parts.wrapping_hooks(self._on_shards):
                method()
        finally:
            self._put_back()
            self._gradients = []
            for each in self._weights.values():
                each.whole.grad = None
        self.exchange.scatter(list(self._weights.values()))

    def _on_shards(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """A step hook may use the model, so the shards are brought up to date for it."""

        def run(*args: Any, **kwargs: Any) -> Any:
            self._put_back()
            self.exchange.scatter([*self._weights.values(), *self._gradients])
            result = hook(*args, **kwargs)
            self._enter()
            return result

        return run

    def _enter(self) -> None:
        self._gradients = []
        for sharded, whole, owner in self._weights.values():
            whole.requires_grad_(sharded.requires_grad)
            whole.grad = None
            if sharded.grad is not None:
                self._gradients.append(Transfer(sharded.grad, self._allocate(sharded.grad, owner), owner))
                if self.held(sharded) is not None:
                    whole.grad = self._gradients[-1].whole
        self.exchange.gather([*self._weights.values(), *self._gradients])
        absent = {id(parameter) for parameter in self._in_groups() if self.held(parameter) is None}
        self._widen = self._parts.narrow(lambda parameter: id(parameter) not in absent)
        self._swap({key: each.whole for key, each in self._weights.items()})

    def _put_back(self) -> None:
        self._swap({id(each.whole): each.sharded for each in self._weights.values()})
        self._widen()

    def _swap(self, others: dict[int, Tensor]) -> None:
        def convert(value: Any) -> Any:
            other = others.get(parameter_id(value))
            return value if other is None else id(other) if type(value) is int else other

        self._parts.replace(convert, closed=others)

    def _in_groups(self) -> list[Tensor]:
        return [parameter for group in self._parts.root.param_groups for parameter in group["params"]]

    def _in_use(self) -> list[Tensor]:
        """A frozen parameter is left out, unless it has state."""
        has_state = {parameter_id(k) for t in self._parts.tables().values() for k, v in t.items() if not _is_empty(v)}
        return [p for p in self._in_groups() if p.requires_grad or id(p) in has_state]

    def _allocate(self, like: Tensor, owner: int | None) -> Tensor:
        shape = like.shape if owner in (None, self.exchange.rank) else ()
        return torch.zeros(shape, dtype=like.dtype, device=like.device).expand(like.shape).detach()


def _whole(value: Any, parameters: set[int]) -> Any:
    if not isinstance(value, DTensor) or id(value) in parameters:
        return value
    return gathered(value).to(value.device, copy=True)


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict) and not value
