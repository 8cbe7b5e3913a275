"""Which of Lightning's hooks an object overrides, and which of those will not be called."""

import importlib
import inspect
from collections.abc import Collection
from typing import Any

from elastic_fsdp.errors import RecipeError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_OWN = ("lightning.", "pytorch_lightning.", "lightning_fabric.")

TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
VALIDATION = (
    *("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start", "on_validation_batch_start"),
    *("validation_step", "on_validation_batch_end", "on_validation_epoch_end", "on_validation_end"),
    "on_validation_model_train",
)
OF_MODULE = (
    *("prepare_data", "setup", "configure_model", "configure_optimizers", "on_fit_start", "on_train_start"),
    *("on_train_epoch_start", "on_train_batch_start", "training_step", "on_before_backward", "optimizer_step"),
    *("configure_gradient_clipping", "lr_scheduler_step"),
    *("on_before_optimizer_step", "on_train_batch_end", "on_train_end", "on_fit_end", "teardown"),
    *("on_save_checkpoint", "on_load_checkpoint"),
)
OF_DATAMODULE = ("prepare_data", "setup", "train_dataloader", "teardown", "state_dict", "load_state_dict", *TRANSFER)
# No Trainer calls these: the user's own code does.
_NO_HOOKS = frozenset(
    {"forward", "log", "log_dict", "print", "optimizers", "lr_schedulers", "clip_gradients", "all_gather"}
    | {"freeze", "unfreeze", "save_hyperparameters", "load_from_checkpoint", "from_datasets"}
    | {"to", "cuda", "cpu", "type", "float", "double", "half"}
)


def base_of(value: Any, name: str = "LightningModule") -> type | None:
    """Lightning's class of this name among the bases of an object or a class, from either of its two packages."""
    bases = (value if isinstance(value, type) else type(value)).__mro__
    return next((base for base in bases if base.__name__ == name and base.__module__.startswith(_PACKAGES)), None)


def library(owner: Any, path: str) -> Any:
    """A part of the package that this LightningModule or LightningDataModule is built on."""
    base = base_of(owner, "DataHooks")
    assert base
    package = next(package for package in _PACKAGES if base.__module__.startswith(package))
    return importlib.import_module(f"{package}.{path}")


def fit_stage(owner: Any) -> Any:
    return library(owner, "trainer.states").TrainerFn.FITTING


def training_step(module: Any, batch: Any, batch_idx: int = 0) -> Any:
    return module.training_step(*accepted(module.training_step, batch, batch_idx))


def overridden(value: Any) -> frozenset[str]:
    """The hooks that the user's code has given a LightningModule or a LightningDataModule, or the class of one."""
    bases = (value if isinstance(value, type) else type(value)).__mro__
    theirs = {name for base in bases if base.__module__.startswith(_OWN) for name in vars(base)}
    users = [vars(base) for base in bases if not base.__module__.startswith((*_OWN, "torch.", "builtins"))]
    if not isinstance(value, type):
        users.append(vars(value))
    return frozenset(
        name
        for table in users
        for name, method in table.items()
        if callable(method) and not name.startswith("_") and name not in _NO_HOOKS
        # Other releases have other hooks, which all have such names.
        if name in theirs or name.startswith("on_") or name.endswith(("_epoch_end", "_step_end"))
    )


def uncalled(owner: str, hooks: Collection[str], called: Collection[str]) -> list[str]:
    return [f"{owner}.{name}" for name in sorted(hooks) if name not in called]


def accepted(hook: Any, *arguments: Any) -> tuple[Any, ...]:
    """The first of `arguments`, as many as the hook takes. A step may leave out its `batch_idx`."""
    parameters = inspect.signature(hook).parameters.values()
    if any(parameter.name == "dataloader_iter" for parameter in parameters):
        raise RecipeError(f"{hook.__name__} takes a dataloader_iter, but can only be given a batch; take one instead")
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return arguments
    return arguments[: sum(parameter.kind < parameter.VAR_POSITIONAL for parameter in parameters)]
