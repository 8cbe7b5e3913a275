"""A recipe as the loop that its author would have written by hand."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch

from elastic_fsdp.check.plain import PlainJob
from elastic_fsdp.check.plain_model import evaluating
from elastic_fsdp.data.build import build_datasets
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.recipe import Program, Recipe
from elastic_fsdp.training.model.modes import built_for_training
from elastic_fsdp.training.optim.schedule import Schedule


def as_function(program: Program) -> Callable[[Any], object]:
    return program if callable(program) else partial(_train, program)


def _train(recipe: Recipe, job: PlainJob) -> None:
    seed = job.config.seed
    data = build_datasets(recipe, seed)
    model = job.shard(partial(built_for_training, recipe.model), blocks=recipe.blocks)
    seed_all(seed, 0, 0, "optimizer")
    optimizers = _listed(recipe.optimizer(model))
    schedulers = [(each, o) for o in optimizers if recipe.scheduler for each in _listed(recipe.scheduler(o))]
    embed = recipe.embed and partial(recipe.embed, model)
    job.track(**{f"optimizer {number}": optimizer for number, optimizer in enumerate(optimizers)})

    def evaluate() -> None:
        for name, dataset in data.evaluation.items():
            if recipe.evaluate:
                seed_all(seed, job.step, 0, "after a step")
                job.prefix = name and f"{name}/"
                with evaluating(model), torch.no_grad():
                    job.log(recipe.evaluate(model, dataset, cast(Any, job)) or {})
                job.prefix = ""
            else:
                job.evaluate(dataset, partial(recipe.loss, model), name=name, embed=embed)

    steps = job.steps(data.train, collate=recipe.collate, evaluate=evaluate)
    seed_all(seed, 0, 0, "extras")
    job.extras = dict(recipe.extras(model)) if recipe.extras else {}
    for step in steps:
        for batch in step.whole(embed) if embed else step:
            step.backward(recipe.loss(model, batch))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        for scheduler, optimizer in schedulers:
            if (schedule := Schedule(scheduler, optimizer)).by_metric:
                schedule.observe("train", step.metrics)
            elif hasattr(scheduler, "step_update"):  # timm's schedulers count epochs in step().
                scheduler.step_update(step.number)
            else:
                scheduler.step()
        for extra in job.extras.values():
            if hasattr(extra, "after_step"):
                extra.after_step(step.number)


def _listed(built: Any) -> list[Any]:
    return [each for each in (built if isinstance(built, Sequence) else [built]) if each is not None]
