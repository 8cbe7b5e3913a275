"""What the user's code finds as `self.trainer`: a Trainer on one device, whatever the number of workers."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes.lightning.hooks import fit_stage, library
from elastic_fsdp.training.job import current_job

if TYPE_CHECKING:
    from elastic_fsdp.recipes.lightning.data import Data


class NotOffered(RecipeError, AttributeError):
    """It is an AttributeError too, so that `hasattr` and `getattr` with a default work."""


class StandIn:
    """It names what it lacks. With no `__dict__`, it is not taken for state of the module that holds it."""

    __slots__ = ()
    _called: str

    def __getattr__(self, name: str) -> Any:
        offered = ", ".join(each for each in dir(type(self)) if not each.startswith("_"))
        raise NotOffered(
            f"the module uses {self._called}.{name}, which from_lightning does not offer; do without it, or write a "
            f"training function. There are {offered}"
        )


@dataclass
class Clock:
    """Epochs lie end to end. One ends with the step that takes its last sample, whose rest counts towards the next."""

    global_step: int = 0  # Calls of an optimizer's `step`.
    epoch: int = 0
    steps: int = 0  # Completed in this epoch, as are the samples.
    samples: int = 0

    def steps_left(self, global_batch: int, length: int | None) -> float:
        return math.inf if length is None else max(1, math.ceil((length - self.samples) / global_batch))

    def advance(self, global_batch: int, length: int | None) -> None:
        if length and self.steps_left(global_batch, length) == 1:
            self.epoch, self.steps, self.samples = self.epoch + 1, 0, (self.samples + global_batch) % length
        else:
            self.steps, self.samples = self.steps + 1, self.samples + global_batch


class DataTrainer(StandIn):
    """The trainer of code that builds or fetches the data, which is the whole set in every process."""

    __slots__ = ("datamodule",)
    _called = "trainer"

    # What is scaled by these must not change with the cluster.
    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = node_rank = 0
    is_global_zero = True
    sanity_checking = testing = predicting = fast_dev_run = False
    overfit_batches = num_sanity_val_steps = 0
    limit_train_batches = limit_val_batches = 1.0
    callbacks = ()
    progress_bar_callback = checkpoint_callback = None

    def __init__(self, datamodule: Any) -> None:
        self.datamodule = datamodule

    def __getattr__(self, name: str) -> Any:
        if type(self) is DataTrainer and not name.startswith("_") and hasattr(Trainer, name):
            raise RecipeError(
                f"the data's code reads trainer.{name}, but the data is built once, before the job is known, and is "
                "fetched ahead in other processes. Pass the value to the constructor, give the dataset a set_epoch, or "
                "move the code to on_after_batch_transfer"
            )
        return super().__getattr__(name)


class Trainer(DataTrainer):
    __slots__ = (
        *("batch_idx", "clock", "data", "latest", "lightning_module", "logger", "lr_scheduler_configs", "optimizers"),
        *("should_stop", "strategy", "validating"),
    )

    # `max_grad_norm` has clipped the gradient before any hook sees it.
    gradient_clip_val = gradient_clip_algorithm = None

    def __init__(self, module: Any, data: Data) -> None:
        super().__init__(data.datamodule)
        self.lightning_module = module
        self.data = data
        self.clock = Clock()
        self.batch_idx = 0
        self.latest: dict[str, float] = {}  # Of each logged value.
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.should_stop = self.validating = False
        self.logger: Any = None
        self.strategy: Any = None

    @property
    def model(self) -> Any:
        return self.lightning_module

    @property
    def global_rank(self) -> int:  # type: ignore[override]
        return current_job().rank

    local_rank = global_rank  # As if all workers were on one node, so that only one is the first.

    @property
    def is_global_zero(self) -> bool:  # type: ignore[override]
        return self.global_rank == 0

    @property
    def global_step(self) -> int:
        return self.clock.global_step

    @property
    def current_epoch(self) -> int:
        return self.clock.epoch

    @property
    def max_steps(self) -> int:
        return current_job().config.steps

    estimated_stepping_batches = max_steps

    @property
    def max_epochs(self) -> int:
        """Those that the run begins."""
        steps, length = self.max_steps, self.data.length
        return min(steps, (steps - 1) * current_job().config.global_batch // length + 1) if length else 1

    @property
    def accumulate_grad_batches(self) -> int:
        return current_job().config.micro_batches if self.lightning_module.automatic_optimization else 1

    @property
    def num_training_batches(self) -> float:
        left = self.clock.steps_left(current_job().config.global_batch, self.data.length)
        return (self.clock.steps + left) * self.accumulate_grad_batches

    @property
    def num_val_batches(self) -> list[int]:
        return [math.ceil(len(each.dataset) / current_job().config.micro_batch) for each in self.data.validation]

    @property
    def is_last_batch(self) -> bool:
        return self.batch_idx + 1 == self.num_training_batches

    @property
    def train_dataloader(self) -> Any:
        return self.data.train_loader

    @property
    def val_dataloaders(self) -> Any:
        return self.data.val_loaders

    @property
    def training(self) -> bool:
        return not self.validating

    @property
    def evaluating(self) -> bool:
        return self.validating

    @property
    def state(self) -> Any:
        states = library(self.lightning_module, "trainer.states")
        stage = states.RunningStage.VALIDATING if self.validating else states.RunningStage.TRAINING
        return states.TrainerState(states.TrainerStatus.RUNNING, fit_stage(self.lightning_module), stage)

    @property
    def precision(self) -> str:
        return "bf16-mixed" if current_job().config.precision == "bf16" else "32-true"

    @property
    def precision_plugin(self) -> Any:
        return self.strategy  # The module's `clip_gradients` goes through it.

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        return {name: torch.tensor(value) for name, value in self.latest.items()}

    logged_metrics = callback_metrics

    @property
    def loggers(self) -> list[Any]:
        return [self.logger]
