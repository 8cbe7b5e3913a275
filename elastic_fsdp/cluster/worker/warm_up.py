"""Pays torch's lazy imports and first-use costs while a worker is idle, so that they do not fall inside a pause."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # DTensor would import it in the first restore.
from torch import nn

from elastic_fsdp.cluster.worker.process_group import clear_mesh_caches
from elastic_fsdp.config import Config
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.engine import Engine


def warm_up() -> None:
    """Train a toy model for a step on the CPU, in a group of one."""
    recipe = Recipe(
        model=lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)),
        optimizer=lambda model: torch.optim.AdamW(model.parameters()),
        data=lambda: [torch.ones(2)],
        loss=lambda model, batch: model(batch).mean(),
        blocks=list,
    )
    # With `exact` on, the engine would choose kernels for the whole process.
    config = Config(run="unused", steps=1, global_batch=1, micro_batch=1, loaders=0, exact=False)
    excepthook = sys.excepthook
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        engine = Engine(recipe, config, "cpu", notify=lambda _: None)
        engine.initialize()
        engine.train_step(tuple, lambda: None)
        engine.close()
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
        clear_mesh_caches()
