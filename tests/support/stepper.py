"""A recipe's engine that a test moves on one step at a time, where a worker hands it a whole loop."""

from contextlib import contextmanager

import torch

from elastic_fsdp.training import job
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.recipe_loop import RecipeLoop


class Stepper:
    """It has the engine's attributes too."""

    def __init__(self, recipe, config, device="cpu", *, engine=None, supplies=None, **options):
        self.engine = engine or Engine(config, torch.device(device), **options)
        self._job = job.Job(self.engine, Host(None), own_loop=False)
        self._job._loop = ()  # As if it had begun.
        with self._running():
            self._loop = RecipeLoop(recipe, supplies, self._job)

    @classmethod
    def prepared(cls, preparation, device, **options):
        recipe, engine, supplies = preparation.begin(torch.device(device), notify=lambda _: None, **options)
        try:
            return cls(recipe, engine.config, engine=engine, supplies=supplies)
        except BaseException:
            engine.close()
            raise

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def initialize(self):
        with self._running():
            self.engine.initialize()

    def restore(self, checkpoint):
        with self._running():
            self.engine.restore(checkpoint)

    def train_step(self, poll=tuple, before_update=tuple):
        with self._running():
            self._loop.train(self.engine.begin_step(poll, before_update))
            return self.engine.end_step()

    def evaluate(self):
        with self._running():
            return self.engine.evaluate()

    @contextmanager
    def _running(self):
        token = job._current.set(self._job)
        try:
            with self.engine.explaining():
                yield
        finally:
            self.engine.drop_step()
            job._current.reset(token)
