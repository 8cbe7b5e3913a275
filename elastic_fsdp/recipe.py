"""The user's contract: the code of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from elastic_fsdp.errors import RecipeError

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What to train. The fields are factories, because every worker builds its own objects."""

    model: Callable[[], nn.Module]
    """Builds the model, after `torch.manual_seed(seed)`. It may be on the meta device."""

    optimizer: Callable[[Any], Optimizer | Sequence[Optimizer]]
    """Builds one optimizer, or a list, from the model's ordinary `parameters()`."""

    data: Callable[[], Any]
    """Builds the training samples: anything with `__len__` and `__getitem__`, a `Mixture` or a `Stream`."""

    loss: Callable[[Any, Any], Any]
    """`loss(model, batch)` gives the mean over the samples, `(sum, weight)` or `(sum, weight, {name: sum})`."""

    scheduler: Callable[[Optimizer], Any] | None = None
    """Builds a scheduler, or a list, for each optimizer. It is stepped once a step, or with the metric it needs."""

    eval_data: Callable[[], Any] | None = None
    """Builds the evaluation samples, or a dict of named sets."""

    collate: Callable[[list[Any]], Any] | None = None
    """Joins samples into a micro-batch. The default is torch's `default_collate`."""

    blocks: Callable[[Any], Iterable[nn.Module]] | None = None
    """Lists the modules to shard one by one."""

    extras: Callable[[Any], Mapping[str, Any]] | None = None
    """Builds named objects that are saved with the model, and told of each step through `after_step`."""

    flops: Callable[[Any, Any], float] | None = None
    """`flops(model, batch)` gives the FLOPs of a forward and a backward pass, for the utilization of GPUs."""

    embed: Callable[[Any, Any], Any] | None = None
    """For a contrastive loss: `loss` gets the outputs of `embed(model, batch)` for the whole step, as one batch."""

    evaluate: Callable[[Any, Any, Any], Mapping[str, Any] | None] | None = None
    """`evaluate(model, data, job)` gives the metrics of each evaluation set, in the place of the loss's means."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            # A module is callable too, so a built model is recognised by its state.
            built = field.name == "model" and not isinstance(value, type) and hasattr(value, "state_dict")
            if built or not callable(value):
                raise RecipeError(
                    f"Recipe.{field.name} must be a function, but is a {type(value).__name__}. Every worker "
                    f"builds its own objects, so pass the code that makes it: {field.name}=lambda ...: ..."
                )


class RecipeWithLoop(Recipe):
    """A recipe that is also the training function which runs it.

    Its data is checked and built ahead like any recipe's, and comes as `datasets`. Its loop builds the model, and
    names the metrics.
    """

    def __call__(self, job: Any, datasets: Any = None) -> None:
        raise NotImplementedError


Program = Recipe | Callable[[Any], object]  # A recipe, or a training function, which takes a `Job`.
