"""The fields of a recipe, made of a LightningModule's hooks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from elastic_fsdp.data.build import Datasets, build_datasets
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe, RecipeWithLoop
from elastic_fsdp.recipes.lightning import hooks
from elastic_fsdp.recipes.lightning.data import Data, Sources
from elastic_fsdp.recipes.lightning.fit import Fit
from elastic_fsdp.recipes.lightning.optimizers import configure_optimizers
from elastic_fsdp.recipes.lightning.trainer import Trainer
from elastic_fsdp.training.job import Job

_USED = ("model", "optimizer", "loss", "data", "eval_data", "collate", "blocks", "loaded")


def from_lightning(module: Callable[[], Any], data: Any = None) -> Recipe:
    """A recipe that trains a `LightningModule`, as a `Trainer` on one device would by accumulating gradients.

    Args:
        module: The module's class, or a function that builds it.
        data: A `LightningDataModule`, or a class or function that builds one, a `DataLoader` or a dataset. By default
            the module's own loaders are used.
    """
    if not callable(module) or (hooks.base_of(module) and not isinstance(module, type)):
        raise RecipeError(
            f"from_lightning needs a class or a function, but got a {type(module).__name__}. Every worker builds its "
            "own module, so pass the code that makes it: from_lightning(lambda: MyModule(...))"
        )
    if not (data is None or callable(data) or hooks.base_of(data, "LightningDataModule")):
        raise RecipeError(
            f"from_lightning's data is a {type(data).__name__}. Every worker builds its own, so pass the code that "
            "makes it: data=lambda: ..."
        )
    sources = Sources(module, data)
    return LightningRecipe(
        model=functools.partial(_build, sources),
        optimizer=configure_optimizers,
        loss=hooks.training_step,
        data=sources.train,
        eval_data=sources.validation if sources.validates else None,
        collate=sources.collate,
        loaded=sources.built,
    )


@dataclass(frozen=True, kw_only=True)
class LightningRecipe(RecipeWithLoop):
    """Lightning's hooks need a loop of their own."""

    loaded: Callable[[], Data]  # What `data` has last built in this process, with its DataModule and loaders.

    def __post_init__(self) -> None:
        super().__post_init__()
        if unused := [each.name for each in fields(self) if each.name not in _USED and getattr(self, each.name)]:
            raise RecipeError(
                f"a recipe from from_lightning cannot take Recipe.{unused[0]}, since the module's hooks run its "
                "training; do that in the module, or write a training function"
            )

    def __call__(self, job: Job, datasets: Datasets | None = None) -> None:
        datasets = datasets or build_datasets(self, job.config.seed)
        Fit(self, self.loaded(), datasets, job).run()


def _build(sources: Sources) -> Any:
    data, module = sources.built(), sources.module()
    module.trainer = Trainer(module, data)
    data.set_up(module)
    module.configure_model()
    return module
