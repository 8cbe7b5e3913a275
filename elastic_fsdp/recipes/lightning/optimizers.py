"""What `configure_optimizers` may return."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes.lightning.hooks import library
from elastic_fsdp.training.optim.attributes import is_optimizer


def configure_optimizers(module: Any) -> list[Any]:
    """The module's optimizers. Its trainer is given their schedulers."""
    found = module.configure_optimizers()
    items = list(found) if isinstance(found, list | tuple) else [] if found is None else [found]
    pairs: list[tuple[Any, str | None]]  # Each scheduler, with the monitor that stands beside it.
    if len(items) == 2 and isinstance(items[0], list | tuple):
        optimizers = list(items[0])
        pairs = [(each, None) for each in (items[1] if isinstance(items[1], list | tuple) else [items[1]])]
    elif all(isinstance(item, Mapping) for item in items):
        optimizers = [item.get("optimizer") for item in items]
        pairs = [(item["lr_scheduler"], item.get("monitor")) for item in items if "lr_scheduler" in item]
    else:
        optimizers, pairs = items, []
    if not all(map(is_optimizer, optimizers)):
        raise RecipeError(
            f"configure_optimizers returned {found!r:.80}; return an optimizer, a list of them, a list of optimizers "
            "and one of schedulers, a dict with the key 'optimizer', a list of such dicts, or None"
        )
    if module.automatic_optimization and len(optimizers) > 1:
        raise RecipeError(
            f"configure_optimizers returned {len(optimizers)} optimizers, which Lightning allows only with "
            "automatic_optimization = False; set that and step them in training_step, or use parameter groups"
        )
    module.trainer.lr_scheduler_configs = [_config(module, *pair, optimizers) for pair in pairs]
    return optimizers


def _config(module: Any, given: Any, monitor: str | None, optimizers: list[Any]) -> Any:
    options = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    scheduler = options.get("scheduler")
    if not any(getattr(scheduler, "optimizer", None) is optimizer for optimizer in optimizers):
        raise RecipeError(
            f"configure_optimizers returned {given!r:.80} as a scheduler; give one whose optimizer it returns too, "
            "or a dict that has such a one under the key 'scheduler'"
        )
    defaults = {"monitor": monitor, "reduce_on_plateau": isinstance(scheduler, ReduceLROnPlateau)}
    kind = library(module, "utilities.types").LRSchedulerConfig
    known = {field.name for field in fields(kind)}
    config = kind(**defaults | {key: value for key, value in options.items() if key in known})
    subject = f"the {type(scheduler).__name__} of configure_optimizers"
    if config.interval not in ("step", "epoch") or not (isinstance(config.frequency, int) and config.frequency > 0):
        raise RecipeError(
            f"{subject} has the interval {config.interval!r} and the frequency {config.frequency!r}; give 'step' or "
            "'epoch', and a whole number above 0"
        )
    if not module.automatic_optimization:
        return config
    if config.interval == "epoch" and module.trainer.data.length is None:
        raise RecipeError(f"{subject} is stepped in each epoch, but this data has none; give it the interval 'step'")
    if config.reduce_on_plateau and config.monitor is None:
        raise RecipeError(f"{subject} needs a metric; give the name that the module logs it under as 'monitor'")
    return config
