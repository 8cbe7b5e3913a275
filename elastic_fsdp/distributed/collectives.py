"""Sharing values and errors among all ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from elastic_fsdp.distributed.mesh import world_size
from elastic_fsdp.errors import ElasticError


def all_gather_object(value: Any) -> list[Any]:
    """Every rank's value, in rank order."""
    if world_size() == 1:
        return [value]
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def raise_on_all_ranks() -> Iterator[None]:
    """If the block raises one of our errors on any rank, every rank raises the same one."""
    error = None
    try:
        yield
    except ElasticError as caught:
        error = caught
    if errors := [each for each in all_gather_object(error) if each is not None]:
        # An outage on one rank says nothing about the data, so a lasting error from another goes first.
        chosen = min(errors, key=lambda each: each.retryable)
        if error is not None and type(error) is type(chosen) and error.args == chosen.args:
            raise error  # Unlike the gathered copy, it has a traceback.
        raise chosen
