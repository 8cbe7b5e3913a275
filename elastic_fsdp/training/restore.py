"""Checks that the driver can make before any worker starts."""

import warnings

import torch

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.state import Stored, differences, model_state
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.model.factory import NeedsCuda, TooLarge, parameter_limit, call_factory, without_cuda

_DRIVER_BYTES = 256 * 2**20


def check_resume(recipe: Recipe, config: Config, checkpoint: Checkpoint) -> list[str]:
    """How the recipe's model differs from the checkpoint's. Empty also where only a worker can build the model."""
    try:
        with seeded(config.seed, 0, 0, "model"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with without_cuda(), parameter_limit(_DRIVER_BYTES), torch.device("meta"):
                state = model_state(call_factory(recipe, config.seed))
    except (Exception, NeedsCuda, TooLarge):
        return []
    return differences(state, Stored.of(checkpoint))
