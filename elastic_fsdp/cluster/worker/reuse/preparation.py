"""What a worker does before it has a rank, and keeps from one generation to the next."""

import fcntl
import functools
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from elastic_fsdp.cluster.worker.reuse.leftovers import CompiledCode, Leftovers, freeze_long_lived
from elastic_fsdp.cluster.worker.reuse.process_group import live_groups
from elastic_fsdp.cluster.worker.reuse.rankless import NeedsRank, Question, rankless, watch_questions
from elastic_fsdp.cluster.worker.reuse.warm_up import import_compiler, warm_up
from elastic_fsdp.config import Config
from elastic_fsdp.data.build import Datasets, build_datasets
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.recipe import Program, Recipe, RecipeWithLoop
from elastic_fsdp.training import exact
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.model import factory
from elastic_fsdp.training.model.sharding import PreparedModel, can_be_blank, prepare
from elastic_fsdp.training.optim.probe import Verdicts
from elastic_fsdp.training.recipe_loop import Supplies


class Spent(Exception):
    """This process can no longer build the model that a new one would. The message says why."""


class Preparation:
    """Builds one engine for each generation. Call all methods on the thread that trains.

    There are three stages: loading the job, the datasets, and the model. Each is done ahead, unless it needs the rank,
    the group or the GPU. Then all ranks do it inside the generation. A training function builds the last two itself.
    """

    config: Config  # Once the job is loaded.

    def __init__(self, load_job: Callable[[], tuple[Program, Config]], device_type: str) -> None:
        self.factory_seconds = 0.0
        self._load_job = load_job
        self._device_type = device_type
        self._recipe: Program | None = None
        self._datasets: Datasets | None = None  # Only those that were built with no rank.
        self._blank: PreparedModel | None = None
        self._deferred: set[str] = set()  # The stages that need a generation.
        self._blank_is_unsafe = False
        self._warm = False
        self._spent: str | None = None
        self._engine: Engine | None = None
        self._verdicts = Verdicts()
        self._leftovers = Leftovers()
        self._compiled = CompiledCode()

    @property
    def has_model(self) -> bool:
        """Whether the next engine's model has been built ahead."""
        return self._blank is not None

    def prepare(self, *, model: bool, local_world: int) -> None:
        """Do what needs no rank. Without `model`, only what the next generation would have to do anyway."""
        if model and not self._warm:
            warm_up()  # Before the user's code can set a mode or a hook.
            self._warm = True
        if self._recipe is None and "job" not in self._deferred:
            with self._ahead("job"):
                self._load()
            self._leftovers = Leftovers()
        if self._recipe is None:
            return
        if model and self.config.compile:
            import_compiler()
        if not isinstance(self._recipe, Recipe):
            freeze_long_lived()
            return
        if self._datasets is None and "data" not in self._deferred:
            with self._ahead("data"):
                self._datasets = build_datasets(self._recipe, self.config.seed)
            self._leftovers = Leftovers()
            gc.collect()
            freeze_long_lived()
        if model and not isinstance(self._recipe, RecipeWithLoop):
            self._build_blank(local_world)

    def begin(
        self,
        device: torch.device,
        *,
        restores_all: bool,
        local_rank: int,
        local_world: int,
        notify: Callable[[str], None],
    ) -> tuple[Program, Engine, Supplies | None]:
        """What this generation runs. `restores_all` says that every parameter will be loaded. It is collective."""
        if self._spent:
            raise Spent(self._spent)
        self._warm = True
        if self._recipe is None:
            with watch_questions(self._note):
                self._load()
            self._leftovers = Leftovers()
        recipe = self._recipe
        assert recipe
        node = {"local_rank": local_rank, "local_world": local_world}
        self._engine = engine = Engine(self.config, device, notify=notify, verdicts=self._verdicts, **node)
        if not isinstance(recipe, Recipe):
            return functools.partial(self._call_function, recipe), engine, None
        if isinstance(recipe, RecipeWithLoop):
            recipe = replace(recipe, model=watch_questions(self._note)(recipe.model))
        if self._blank and not restores_all:
            self._forget_model()

        # A stage that one rank runs may call collectives, so then all run it.
        has_datasets, has_blank = zip(*all_gather_object((bool(self._datasets), bool(self._blank))), strict=True)
        datasets = self._datasets
        if datasets is None or not all(has_datasets):
            datasets = self._datasets = None
            self._deferred.add("data")
            with watch_questions(self._note):
                datasets = build_datasets(recipe, self.config.seed)
        blank = any(has_blank)
        if blank and not all(has_blank):
            self._build_blank(local_world)
            blank = not any(all_gather_object("model" in self._deferred))

        build = functools.partial(self._build_model, local_rank, local_world, notify)
        return recipe, engine, Supplies(datasets, build, blank)

    def release(self) -> str | None:
        """Call once the group is left and the engine dropped. Returns why this process cannot serve again, if so."""
        if self._engine:
            self._engine.close()
            self._leftovers.track(self._engine.parts())
            self._engine = None
        self._leftovers.track({"process group": live_groups()})
        self._blank = None
        self._compiled.end_generation()
        self._spent = self._spent or self._leftovers.find()
        freeze_long_lived()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        return self._spent

    def _load(self) -> None:
        self._recipe, self.config = self._load_job()
        exact.choose_kernels(self.config, self._device_type)

    @contextmanager
    def _ahead(self, stage: str) -> Iterator[None]:
        try:
            with rankless():
                yield
        except (NeedsRank, factory.NeedsCuda):
            self._deferred.add(stage)

    def _note(self, question: Question) -> None:
        if question.on_import:
            self._spent = self._spent or f"{question.line} reads the rank on import"

    def _call_function(self, function: Callable[[Any], object], job: Any) -> object:
        """What it imports is imported only once, and may keep a rank that a later generation does not have."""
        with ExitStack() as set_up:
            set_up.enter_context(watch_questions(self._note))
            job._after_set_up = set_up.close
            return function(job)

    def _call_factory(self) -> nn.Module:
        assert isinstance(self._recipe, Recipe)
        began = time.monotonic()
        model = factory.call_factory(self._recipe, self.config.seed)
        self.factory_seconds = time.monotonic() - began
        return model

    def _build_blank(self, local_world: int) -> None:
        if self._blank or self._blank_is_unsafe or "model" in self._deferred:
            return
        self._blank_is_unsafe = True  # Unless all goes well. There is no use in running the factory for it again.
        with self._ahead("model"):
            if not self._build_within(factory.memory_share(local_world)):
                gc.collect()
                with _turn_on_this_node():
                    self._build_within(factory.available_memory() // 2)
        if self._blank is None:
            gc.collect()

    def _build_within(self, nbytes: float) -> bool:
        """False if the model is too large."""
        try:
            with factory.parameter_limit(nbytes):
                model = self._call_factory()
        except factory.TooLarge:
            return False
        if can_be_blank(model):
            self._leftovers.track({"model": model.modules()})
            self._blank = prepare(model, self.config, blank=True)
            self._blank_is_unsafe = False
        return True

    def _forget_model(self) -> None:
        """Make sure that the factory, which has run, would build the same again."""
        self._blank = None
        if reason := self._leftovers.find():
            self._spent = reason
            raise Spent(reason)

    def _build_model(
        self, local_rank: int, local_world: int, notify: Callable[[str], None], *, blank: bool
    ) -> PreparedModel:
        if not blank and self._leftovers.has_tracked:
            self._blank_is_unsafe = True  # The generation has found that it needs the values.
            self._forget_model()
        ready, self._blank = self._blank, None

        def call() -> nn.Module:
            with watch_questions(self._note):
                model = self._call_factory()
            self._leftovers.track({"model": model.modules()})
            return model

        return factory.build_model(call, self.config, local_rank, local_world, notify, ready=ready)


@contextmanager
def _turn_on_this_node() -> Iterator[None]:
    with open(os.path.join(tempfile.gettempdir(), f"elastic-fsdp-{os.getuid()}.lock"), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
