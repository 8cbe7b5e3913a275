"""Runs a recipe or a training function on one rank, for one generation."""

import functools
import gc
import inspect
from contextlib import closing, suppress
from dataclasses import replace

from elastic_fsdp.data.build import build_datasets
from elastic_fsdp.data.terms import under
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Program, Recipe, RecipeWithLoop
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.habits import minding_habits
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.job import Halt, Job, NeedsInitialValues
from elastic_fsdp.training.model.factory import seed_for_models
from elastic_fsdp.training.passes.explain import explaining_deepcopy
from elastic_fsdp.training.recipe_loop import Supplies, train_recipe


def run_program(program: Program, engine: Engine, host: Host, supplies: Supplies | None = None) -> None:
    """Return once the run has ended, or the host has halted it."""
    with closing(engine), engine.explaining(), suppress(Halt):
        if isinstance(program, RecipeWithLoop):
            datasets = supplies.datasets if supplies else build_datasets(program, engine.config.seed)
            program, host = functools.partial(program, datasets=datasets), replace(host, terms=datasets.terms)
        if isinstance(program, Recipe):
            job = Job(engine, host, own_loop=False)
            with job._running():
                train_recipe(program, supplies, job)
            return
        engine.connect()
        call = functools.partial(_call, program, engine, host)
        with suppress(NeedsInitialValues):
            call(fills=not host.resumes)
            return
        engine.notify(
            "the function uses the weights before job.steps, so each resume first gives the model its initial values "
            "again. If that is slow, move that use into the loop, under `if step.number == 1`"
        )
        engine.forget_models()
        gc.collect()
        call(fills=True)


def _call(function: Program, engine: Engine, host: Host, *, fills: bool) -> None:
    assert callable(function)
    job = Job(engine, host, own_loop=True, fills=fills)
    seed_for_models(engine.config.seed)
    with under(host.terms), minding_habits(engine), job._running():
        with explaining_deepcopy("a sharded model cannot be copied. Copy it before job.shard, and shard both"):
            returned = function(job)
        if inspect.isgenerator(returned) or inspect.iscoroutine(returned):
            returned.close()
            raise RecipeError("the training function must be an ordinary one, without yield or async")
