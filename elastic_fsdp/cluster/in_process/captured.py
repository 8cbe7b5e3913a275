"""A model that the recipe has captured, and not built. Ray's workers get a copy of it, and so does this one."""

import copy
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NoReturn

from torch import Tensor, nn

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Program, Recipe


@contextmanager
def copying_captured_modules(recipe: Program) -> Iterator[Program]:
    """Yield `recipe` with a model that shares no module with the caller, since sharding changes modules for good."""
    if not isinstance(recipe, Recipe):  # `job.shard` must return the module that it is given.
        yield recipe
        return

    def build() -> nn.Module:
        older = {id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Module)}
        model = recipe.model()
        if not isinstance(model, nn.Module) or not any(id(module) in older for module in model.modules()):
            return model
        copied = copy.deepcopy(model)
        for parameter in model.parameters():
            if parameter.requires_grad:
                guards.enter_context(parameter.register_hook(_refuse_gradient))
        return copied

    with ExitStack() as guards:
        yield replace(recipe, model=build)


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RecipeError(
        "the loss uses a model that the recipe has captured, but in_process trains a copy of it, to leave yours as it "
        "is. Use the model that loss is given as its first argument"
    )
