"""Runs `Recipe.optimizer`, once, before the weights have their values."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.

from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.attributes import is_optimizer
from elastic_fsdp.training.optim.watch import ModelTensors, operands, reads_values, written_by


class Construction(TorchDispatchMode):
    """The factory's tensor operations, so that what it made from the weights can be made again from the loaded ones."""

    def __init__(self, model: ModelTensors) -> None:
        super().__init__()
        self._model = model
        self._operations: list[tuple[Any, Any, Any, Any]] = []
        self.read_weights = False  # Whether the factory looked at their values.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not func.is_view and not any(tensor in self._model for tensor in written_by(func, args, kwargs)):
            self._operations.append((func, args, kwargs, result))
            self.read_weights |= reads_values(func) and any(t in self._model for t in operands(*args, *kwargs.values()))
        return result

    @torch.no_grad()
    def repeat(self, *, strict: bool) -> None:
        """With `strict`, refuse a factory that took a number from the weights, which cannot be taken again."""
        for func, args, kwargs, result in self._operations:
            again = func(*args, **kwargs)
            if strict and isinstance(result, bool | int | float) and again != result:
                raise RecipeError(
                    "Recipe.optimizer takes a number from the weights, which are loaded or initialised only after it "
                    "has run. Work it out in the optimizer's first step, or in Recipe.extras"
                )
            for old, new in zip(operands(result), operands(again), strict=True):
                if old is not new:
                    old.copy_(new)

    def forget(self, *, unless_needed: bool = False) -> None:
        if not (unless_needed and self.read_weights):
            self._operations = []


def build_optimizers(factory: Callable[[Any], Any], sharded: ShardedModel, seed: int) -> tuple[list[Any], Construction]:
    seed_all(seed, 0, 0, "optimizer")
    with Construction(ModelTensors(sharded.model)) as construction:
        built = factory(sharded.model)
    construction.forget(unless_needed=True)
    optimizers = list(built) if isinstance(built, Sequence) else [built]
    if not optimizers or not all(map(is_optimizer, optimizers)):
        found = [type(each).__name__ for each in optimizers] if isinstance(built, Sequence) else type(built).__name__
        raise RecipeError(f"Recipe.optimizer must return a torch optimizer or a list of them, but returned {found}")
    return optimizers, construction
