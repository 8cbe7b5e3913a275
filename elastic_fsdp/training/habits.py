"""Habits of plain loops that would go wrong in a training function, without a word or with an obscure one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import LRScheduler

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.passes.explain import user_line


@contextmanager
def minding_habits(engine: Engine) -> Iterator[None]:
    build = LRScheduler.__init__

    def build_scheduler(scheduler: LRScheduler, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if engine.current and any(optimizer is each for each in engine.optimizers.optimizers):
            raise RecipeError(
                f"{user_line()} builds a {type(scheduler).__name__} inside the loop, which a resume would not do "
                "again. Build and track it before job.steps; SequentialLR starts one at a later step"
            )
        build(scheduler, optimizer, *args, **kwargs)

    with (
        patch.object(LRScheduler, "__init__", build_scheduler),
        patch.object(GradScaler, "scale", _scale),
        patch.object(DTensor, "__format__", _format),
    ):
        yield


def _scale(scaler: GradScaler, loss: Any) -> Any:
    if scaler.is_enabled():
        raise RecipeError(
            f"{user_line()} uses a GradScaler, which would never lower its scale, since a step that overflows is "
            "skipped before it looks. Leave it out or give it enabled=False, and set precision to bf16"
        )
    return loss


def _format(tensor: DTensor, spec: str) -> str:
    """torch formats only a plain tensor as a number."""
    return format(tensor.item(), spec) if spec and not tensor.ndim else Tensor.__format__(tensor, spec)
