"""A `Recipe` as a training function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from elastic_fsdp.data.build import Datasets, build_datasets
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.decisions import refuse_unknown_set
from elastic_fsdp.training.extras import build_extras
from elastic_fsdp.training.model.blocks import Blueprint
from elastic_fsdp.training.model.factory import build_model, call_factory
from elastic_fsdp.training.model.sharding import PreparedModel
from elastic_fsdp.training.optim.factory import Construction, build_optimizers
from elastic_fsdp.training.optim.schedule import Schedule, schedule_for
from elastic_fsdp.training.step import Step

if TYPE_CHECKING:
    from elastic_fsdp.training.job import Job


@dataclass(frozen=True)
class Supplies:
    """What a recipe gets from a process that outlives its generations, and would otherwise build itself."""

    datasets: Datasets
    build_model: Callable[..., PreparedModel]  # It takes `blank`: whether the parameters may come without values.
    blank: bool  # Whether they may at first. It is the same on all ranks.


def train_recipe(recipe: Recipe, supplies: Supplies | None, job: Job) -> None:
    loop = RecipeLoop(recipe, supplies, job)
    for step in job._steps():
        loop.train(step)


class RecipeLoop:
    """Factories allow an order that a function's own objects do not: the data first, and the weights' values last."""

    def __init__(self, recipe: Recipe, supplies: Supplies | None, job: Job) -> None:
        self._recipe = recipe
        self._job = job
        self._engine = engine = job._engine
        config = engine.config
        self._data = supplies.datasets if supplies else build_datasets(recipe, config.seed)
        engine.open_data(self._data.train, recipe.collate, self._data.terms)
        engine.connect()

        blank = bool(supplies and supplies.blank)
        optimizers, construction = self._build(supplies, blank=blank)
        # What the recipe has worked out from the weights must be the same as in any other generation.
        if blank and construction.read_weights:
            del optimizers, construction
            engine.forget_models()
            optimizers, construction = self._build(supplies, blank=False)

        self._embed = recipe.embed and functools.partial(recipe.embed, engine.model)
        flops = recipe.flops and functools.partial(recipe.flops, engine.model)
        engine.add_optimizers(optimizers, self._schedule_of, construction, flops)
        engine.build_extras = functools.partial(build_extras, recipe.extras, engine.model, config.seed)
        engine.evaluation = self._evaluate if recipe.eval_data else None

    def train(self, step: Step) -> None:
        engine, model = self._engine, self._engine.model
        for batch in step.whole(self._embed) if self._embed else step:
            step.backward(self._recipe.loss(model, batch))
        for optimizer in engine.optimizers.states:
            step._update(optimizer)
        for parameter in engine.sharded.parameters.values():
            parameter.grad = None
        engine.optimizers.step_schedulers(step.metrics, skipped=step.skipped)
        if told := {name: extra for name, extra in engine.extras.items() if hasattr(extra, "after_step")}:
            with engine.runner.between_passes():
                for name, extra in told.items():
                    with engine.runner.order_check.extra(name), engine.runner.on_shards():
                        extra.after_step(step.number)

    def _build(self, supplies: Supplies | None, *, blank: bool) -> tuple[list[Any], Construction]:
        """Shard the model, and return its optimizers."""
        recipe, engine, config = self._recipe, self._engine, self._engine.config
        factory = functools.partial(call_factory, recipe, config.seed)
        if supplies:
            prepared = supplies.build_model(blank=blank)
        else:
            prepared = build_model(factory, config, engine.local_rank, engine.local_world, engine.notify)
        blueprint = Blueprint(factory, recipe.blocks, getattr(recipe.loss, "calls_model_once", False))
        engine.add_model("model", prepared, blueprint)
        engine.join_models()
        return build_optimizers(recipe.optimizer, engine.sharded, config.seed)

    def _evaluate(self) -> None:
        engine = self._engine
        for name, dataset in self._data.evaluation.items():
            if self._recipe.evaluate:
                engine.eval_set = name
                with engine.runner.eval_mode():
                    self._job._call_back(functools.partial(self._evaluate_set, dataset))
                engine.eval_set = ""
            else:
                loss = functools.partial(self._recipe.loss, engine.model)
                self._job.evaluate(dataset, loss, name=name, embed=self._embed)

    def _evaluate_set(self, dataset: Any) -> None:
        assert self._recipe.evaluate
        metrics = self._recipe.evaluate(self._engine.model, dataset, self._job)
        if not isinstance(metrics, Mapping | None):
            raise RecipeError(
                f"Recipe.evaluate must return a dict of numbers by name, or None, not a {type(metrics).__name__}"
            )
        self._job.log(metrics or {})

    def _schedule_of(self, optimizer: Any) -> Schedule | None:
        schedule = schedule_for(self._recipe.scheduler(optimizer), optimizer) if self._recipe.scheduler else None
        for kind, source, metric in schedule.monitors() if schedule and self._engine.trains else ():
            if source == "eval" and not (self._data.evaluation and self._engine.config.eval_every):
                raise RecipeError(
                    f"Recipe.scheduler returned a {kind}, which needs a metric of evaluations. Give the recipe "
                    "eval_data and set eval_every, or set scheduler.monitor = 'train/loss' for each step's loss"
                )
            if source == "eval":
                refuse_unknown_set(f"the {kind}'s monitor is {metric!r}", metric, self._data.evaluation)
        return schedule
