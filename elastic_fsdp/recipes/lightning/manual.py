"""What a `training_step` does with its optimizers is recorded, and done once the whole step's gradient is there.

For manual optimization, that gives Lightning's result on a batch of `global_batch` samples, as long as nothing that
follows the backward pass needs its outcome. Anything else is refused.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes.lightning.trainer import Trainer
from elastic_fsdp.training.batches import map_tensors, tensors_in
from elastic_fsdp.training.model.proxy import METADATA, operation_name


class Action(NamedTuple):
    kind: str  # backward, zero_grad, clip, step, set or schedule
    number: int | None  # Of the optimizer or the scheduler. For a backward pass, of the optimizer that is toggled.
    arguments: tuple[Any, ...] = ()


def refuse(what: str) -> NoReturn:
    raise RecipeError(
        f"the module {what}. With automatic_optimization = False, from_lightning takes a training_step with one "
        "backward pass, followed by the steps of any optimizers and schedulers. For more, such as a GAN's two passes, "
        "write a training function, which may walk a step's micro-batches several times"
    )


class Recorder(TorchFunctionMode):
    """One micro-batch. From `manual_backward` on, it watches for uses of what is not there yet."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.actions: list[Action] = []
        self.loss: Tensor | None = None
        self.toggled: int | None = None
        self._trainer = trainer
        self._stack = ExitStack()
        self._steps = 0
        self._first_options = self._options = self._read_options()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards the optimizers are as they were."""
        trainer = self._trainer
        with self._stack as stack:
            if not trainer.lightning_module.automatic_optimization:
                for number, optimizer in enumerate(trainer.optimizers):
                    stack.enter_context(patch.object(optimizer, "step", partial(self._step, number)))
                    stack.enter_context(patch.object(optimizer, "zero_grad", partial(self._zero_grad, number)))
                for number, config in enumerate(trainer.lr_scheduler_configs):
                    stack.enter_context(patch.object(config.scheduler, "step", partial(self._schedule, number)))
            yield
        self._note_options()
        trainer.clock.global_step -= self._steps
        for optimizer, options in zip(trainer.optimizers, self._first_options, strict=True):
            set_options(optimizer, options)

    def backward(self, loss: Tensor) -> None:
        action = Action("backward", self.toggled)
        if self.loss is None:
            self.note(action)
            self._stack.enter_context(self)
        elif self.actions[-1] != action:
            refuse("calls manual_backward again after it has used or toggled an optimizer")
        self.loss = loss if self.loss is None else self.loss + loss

    def note(self, action: Action) -> None:
        self._note_options()
        self.actions.append(action)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        if name in ("grad", "backward"):
            refuse("uses gradients in training_step, as torch's clip_grad_norm_ does and self.clip_gradients does not")
        if name not in METADATA and any(isinstance(each, nn.Parameter) for each in tensors_in((args, kwargs))):
            if self._steps:
                refuse("uses its weights after an optimizer's step in training_step")
            if name == "requires_grad_":
                refuse("freezes or unfreezes parameters after manual_backward")
        return func(*args, **(kwargs or {}))

    def _step(self, number: int, closure: Any = None) -> None:
        if closure is not None:
            refuse("gives its optimizer a closure")
        if self.loss is None:
            refuse("steps an optimizer with no manual_backward before it")
        self.note(Action("step", number))
        self._steps += 1
        self._trainer.clock.global_step += 1

    def _zero_grad(self, number: int, set_to_none: bool = True) -> None:
        self.note(Action("zero_grad", number))

    def _schedule(self, number: int, *args: Any, **kwargs: Any) -> None:
        self.note(Action("schedule", number, map_tensors((args, kwargs), Tensor.item)))

    def _read_options(self) -> list[list[dict[str, Any]]]:
        return [
            [{key: value for key, value in group.items() if isinstance(value, int | float | tuple)} for group in groups]
            for groups in (optimizer.param_groups for optimizer in self._trainer.optimizers)
        ]

    def _note_options(self) -> None:
        """A rate that is set by hand must be the same on all workers too."""
        now = self._read_options()
        for number, (before, after) in enumerate(zip(self._options, now, strict=True)):
            pairs = zip(before, after, strict=True)
            if any(changes := [{k: v for k, v in new.items() if v is not old.get(k)} for old, new in pairs]):
                self.actions.append(Action("set", number, (changes,)))
        self._options = now


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_options(optimizer: Any, options: list[dict[str, Any]]) -> None:
    for group, values in zip(optimizer.param_groups, options, strict=True):
        group.update(values)
