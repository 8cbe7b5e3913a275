"""A whole checkpoint in one process."""

import os
from typing import Any

from elastic_fsdp.checkpoint.format.manifest import Key
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.outline import as_data
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.checkpoint.selection import Selection
from elastic_fsdp.errors import CheckpointError


def load_full(
    run: str | os.PathLike[str], step: int | None = None, *, model: str | None = None, raw: bool = False
) -> dict[str, Any]:
    """Read a run's latest checkpoint, or the one at `step`, whole and on the CPU. It needs no Ray.

    Returns `{"model": {name: tensor}, "optimizer": [{"state": {name: {...}}, "param_groups": [...]}], "step": n}`
    with the names of the unwrapped model's `state_dict()`. `run` may also be one checkpoint's directory.

    Args:
        model: Read only the model or module of this name, and its optimizers. Otherwise names begin with their model's.
        raw: Where the run has a `weight_average`, read the weights that it trains, and not that average.
    """
    with open_checkpoint(run, step) as checkpoint:
        return read_full(Selection(checkpoint, model, raw=raw))


def read_full(checkpoint: Checkpoint, *, optimizer: bool = True) -> dict[str, Any]:
    """`load_full` for a checkpoint that is open. Without `optimizer`, the list of optimizers is empty."""
    entries = checkpoint.manifest.entries
    if ("step",) not in entries:
        raise CheckpointError("this checkpoint was not saved by a run; read it with dcp.load and ShardReader")
    keys = [key for key in entries if key[0] in ("model", "step") or (optimizer and key[0] == "optimizer")]
    values = checkpoint.read(keys)
    nested: dict[Any, Any] = {"model": {}, "optimizer": {}}
    levels: dict[Key, dict[Any, Any]] = {}
    for key in keys:
        level = nested
        for depth, part in enumerate(key[:-1]):
            levels[key[: depth + 1]] = level
            level = level.setdefault(part, {})
        level[key[-1]] = values[key]
    for key in keys:
        if key[0] == "optimizer" and key[-1] == "outline" and len(key) == (4 if key[2] == "shared" else 6):
            level = levels[key[:-1]]
            level[key[-2]] = as_data(values[key], level[key[-2]])
    optimizers = [{"state": {}} | nested["optimizer"][index] for index in sorted(nested["optimizer"])]
    return {"model": nested["model"], "optimizer": optimizers, "step": nested["step"]}
