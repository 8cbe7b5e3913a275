"""Recipes that behave otherwise than the workload, and train to the same weights. `workload.recipe` takes one."""

import os
import time
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist


def downloading(recipe):
    """In both factories, rank 0 writes a file into the folder $DOWNLOADS while the others wait."""
    folder = os.environ["DOWNLOADS"]

    def after_download(name, factory):
        def build():
            if not dist.is_initialized():  # The driver looks at the data too.
                return factory()
            file = Path(folder, name)
            if dist.get_rank() == 0:
                file.write_text(str(dist.get_world_size()))
            dist.barrier()
            assert file.read_text() == str(dist.get_world_size())
            return factory()

        return build

    return replace(recipe, data=after_download("data", recipe.data), model=after_download("model", recipe.model))


def slowed(recipe):
    """A micro-batch takes as long as its node's $MICRO_BATCH_SECONDS says."""
    return _before_loss(recipe, lambda: time.sleep(float(os.environ["MICRO_BATCH_SECONDS"])))


def leaking(recipe):
    """On a node with $LEAK_IF, the worker that finds that file takes memory until it is killed, or has 6 GiB."""

    def leak():
        trigger = os.environ.get("LEAK_IF")
        if trigger and os.path.exists(trigger):
            os.remove(trigger)
            leaked = []
            for _ in range(48):
                leaked.append(b"x" * 2**27)
                time.sleep(0.1)

    return _before_loss(recipe, leak)


def _before_loss(recipe, action):
    loss = recipe.loss
    return replace(recipe, loss=lambda model, batch: action() or loss(model, batch))
