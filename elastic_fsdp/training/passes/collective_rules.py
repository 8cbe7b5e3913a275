"""What follows from a collective in the user's code. Each method is a listener for `watch_collectives`."""

import torch.distributed as dist

from elastic_fsdp.distributed.mesh import data_parallel_rank
from elastic_fsdp.text import listing
from elastic_fsdp.training.passes.buffers import Buffers
from elastic_fsdp.training.passes.collectives import Collective
from elastic_fsdp.training.passes.findings import Findings
from elastic_fsdp.training.passes.order_check import OrderCheck


class CollectiveRules:
    def __init__(self, order: OrderCheck, shard_size: int, buffers: Buffers, findings: Findings) -> None:
        self._order = order
        self._shard_size = shard_size
        self._buffers = buffers
        self._findings = findings

    def in_training(self, call: Collective) -> None:
        if self._reach(call):
            self._findings.add(
                call.line,
                f"{call.line} calls a collective ({call.name}) in a pass. It joins the micro-batches that happen to "
                "run side by side, and the fillers of idle workers. Have the layer or the loss work on its own "
                "micro-batch, as with BatchNorm for SyncBatchNorm. For the negatives of the whole step, use "
                "Recipe.embed or step.whole",
                obstacle=True,
            )

    def in_evaluation(self, call: Collective) -> None:
        if self._reach(call):
            self._findings.add(
                call.line,
                f"{call.line} calls a collective ({call.name}) in an evaluation, whose result may therefore depend on "
                "the number of workers. Return sums from the loss, which are added over all of them",
            )

    def between_passes(self, call: Collective) -> None:
        if not self._reach(call) or not self._buffers.counters or call.name == "broadcast":
            return
        if call.name == "allreduce" and self._buffers.counter_at(call.arguments[0][0]):
            # The extra takes each worker's buffer for a part of the sum, but it is the whole sum already.
            if call.arguments[1].reduceOp == dist.ReduceOp.SUM and data_parallel_rank() > 0:
                call.arguments[0][0].zero_()
            return
        self._findings.add_obstacle(
            f"{call.line} calls a collective ({call.name}), but the buffers {listing(self._buffers.counters)} hold the "
            "sum over all workers already. If it adds up a copy of those, leave it out"
        )

    def _reach(self, call: Collective) -> bool:
        """Wait until all ranks are at this collective, if it needs all. True if it mixes their data."""
        self._order.reach_collective(call, self._shard_size)
        return not call.by_dtensor and call.name != "barrier"
