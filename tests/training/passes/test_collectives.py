import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from elastic_fsdp.training.passes.collectives import watch_collectives
from tests.support.ranks import run_ranks


def test_a_functional_collective_is_seen_and_still_gives_its_result():
    """It guards the use of torch's private module."""

    def reduce():
        seen = []
        with watch_collectives(seen.append):
            total = functional.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item()
        return [call.name for call in seen], total

    assert run_ranks(2, reduce) == [(["all_reduce"], 2.0)] * 2
