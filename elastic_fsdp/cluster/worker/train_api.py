"""Ray Train's ranks and collectives know only a worker's group. A recipe that uses them means the generation."""

import logging
import os
from typing import Any

import ray.train.collective

# The methods of Ray Train's context, and the variables that have their answers.
_CONTEXT = {
    "get_world_rank": "RANK",
    "get_world_size": "WORLD_SIZE",
    "get_local_rank": "LOCAL_RANK",
    "get_local_world_size": "LOCAL_WORLD_SIZE",
    "get_node_rank": "NODE_RANK",
}


def span_the_generation(context: object) -> None:
    """Call this before the user's code is imported."""
    for method, variable in _CONTEXT.items():
        setattr(type(context), method, lambda _, variable=variable: int(os.environ[variable]))
    ray.train.collective.broadcast_from_rank_zero = _broadcast_from_rank_zero
    ray.train.collective.barrier = lambda: _broadcast_from_rank_zero(None)
    ray.train.report = _report


def _report(*_: Any, **__: Any) -> None:
    """Ray's own would wait for the rest of the group, and store the checkpoint where nothing looks for it."""
    logging.getLogger("elastic_fsdp").warning(
        "ray.train.report does nothing here: the job saves its own checkpoints, and job.log takes the metrics"
    )


def _broadcast_from_rank_zero(data: Any) -> Any:
    import torch.distributed as dist

    shared: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(shared, None if dist.get_rank() else data)  # Ray's is a barrier too.
    return shared[0]
