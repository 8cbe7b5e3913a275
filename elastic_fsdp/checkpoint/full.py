"""A whole checkpoint in one process."""

import os
from typing import Any

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.errors import CheckpointError


def load_full(run: str | os.PathLike[str], step: int | None = None) -> dict[str, Any]:
    """Read a run's latest checkpoint, or the one at `step`, whole and on the CPU. It needs no Ray.

    Returns `{"model": {name: tensor}, "optimizer": [{"state": {name: {...}}, "param_groups": [...]}], "step": n}`
    with the names of the unwrapped model's `state_dict()`. `run` may also be one checkpoint's directory.
    """
    with open_checkpoint(run, step) as checkpoint:
        return read_full(checkpoint)


def read_full(checkpoint: Checkpoint, *, optimizer: bool = True) -> dict[str, Any]:
    """`load_full` for a checkpoint that is open. Without `optimizer`, the list of optimizers is empty."""
    entries = checkpoint.manifest.entries
    if ("step",) not in entries:
        raise CheckpointError("this checkpoint was not saved by a run; read it with dcp.load and ShardReader")
    keys = [key for key in entries if key[0] in ("model", "step") or (optimizer and key[0] == "optimizer")]
    values = checkpoint.read(keys)
    nested: dict[Any, Any] = {"model": {}, "optimizer": {}}
    for key in keys:
        level = nested
        for part in key[:-1]:
            level = level.setdefault(part, {})
        level[key[-1]] = values[key]
    optimizers = [nested["optimizer"][index] for index in sorted(nested["optimizer"])]
    return {
        "model": nested["model"],
        "optimizer": [{"state": each.get("state", {}), "param_groups": each["param_groups"]} for each in optimizers],
        "step": nested["step"],
    }
