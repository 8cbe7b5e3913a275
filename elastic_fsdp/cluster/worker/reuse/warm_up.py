"""Pays torch's lazy imports and first-use costs while a worker is idle, so that they do not fall inside a pause."""

import importlib
import sys
from collections.abc import Generator
from contextlib import suppress

import torch
import torch.distributed as dist
import torch.distributed.checkpoint  # DTensor would import it in the first restore.
from torch import nn

from elastic_fsdp.cluster.worker.reuse.process_group import clear_mesh_caches
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.model.factory import NeedsCuda, without_cuda
from elastic_fsdp.training.program import run_program
from elastic_fsdp.training.step import Step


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
        # Where there is a GPU, torch may ask it for its stream even in a step on the CPU.
        with seeded(0, 0, 0, "warm-up"), suppress(NeedsCuda), without_cuda():
            run_program(recipe, Engine(config, torch.device("cpu"), notify=lambda _: None), Host(_one_step))
    finally:
        dist.destroy_process_group()
        sys.excepthook = excepthook
        clear_mesh_caches()


def _one_step(engine: Engine) -> Generator[Step, None, None]:
    engine.initialize()
    yield engine.begin_step(tuple, lambda: None)
    engine.end_step()


def import_compiler() -> None:
    """Import what the first compilation would. Nothing public does so without compiling."""
    with suppress(NeedsCuda), without_cuda():
        importlib.import_module("torch._inductor.compile_fx")
