"""One training step, and one evaluation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from elastic_fsdp.config import Config
from elastic_fsdp.data.loader import MicroBatch, StepBatches
from elastic_fsdp.distributed.fqn import reshard
from elastic_fsdp.distributed.mesh import data_parallel_size
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import to_device
from elastic_fsdp.training.model.buffers import Buffers
from elastic_fsdp.training.model.order_check import OrderCheck
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.gradients import NORM_BINS, GradientReducer, init_gradient_dtypes
from elastic_fsdp.training.step_metrics import StepMetrics, loss_sums


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]  # loss, grad_norm (before clipping), lr (of the first group) and the recipe's own.
    samples: int
    weight: float
    data_wait: float  # Seconds that this rank waited for its micro-batches.
    skipped: bool  # The loss or the gradient was not finite, so weights, buffers and optimizer state are unchanged.
    votes: tuple[int, ...]


@dataclass
class StepRunner:
    sharded: ShardedModel
    buffers: Buffers
    optimizers: Optimizers
    loss: Callable[[Any, Any], Any]
    config: Config
    ordered: bool  # Whether gradients are summed in an order that no world size changes.

    def __post_init__(self) -> None:
        self._reducer = GradientReducer(self.sharded, ordered=self.ordered)
        self._order_check = OrderCheck(self.sharded, compiled=self.config.compile)
        self._metrics = StepMetrics(self.sharded.device)
        self._first_pass = True

    def train(
        self, step: int, batches: StepBatches, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]
    ) -> StepResult:
        """Train on `batches`, with `step` steps completed."""
        reducer = self._reducer
        self._begin()
        reducer.clear()
        data_wait = self._accumulate(step, batches)

        # One all-reduce carries all that the ranks must agree on.
        on_device = torch.cat([reducer.squared_norm(self.sharded.device), self.buffers.changed])
        votes = poll()
        totals = self._metrics.all_reduce(batches.count, [*votes, *reducer.used], on_device)
        summed_votes, used = totals.host[: len(votes)], totals.host[len(votes) :]
        squares, buffers_changed = totals.device[:NORM_BINS], totals.device[NORM_BINS:]
        norm = math.sqrt(math.fsum(squares)) / totals.weight if totals.weight > 0 else math.nan
        metrics = {**totals.means, "grad_norm": norm, "lr": self.optimizers.learning_rate()}
        skipped = not (math.isfinite(norm) and math.isfinite(metrics["loss"]) and math.isfinite(totals.weight))

        before_update()
        seed_all(self.config.seed, step, 0, "update")
        if not skipped:
            limit = self.config.max_grad_norm
            clip = 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))  # As in torch's clip_grad_norm_.
            reducer.drop_unused(used)
            reducer.scale(clip / totals.weight)
            self.optimizers.step()
            if any(buffers_changed):
                self.buffers.share_changes()
        reducer.clear()
        self.optimizers.step_schedulers(skipped=skipped)
        return StepResult(metrics, batches.samples, totals.weight, data_wait, skipped, tuple(map(int, summed_votes)))

    def evaluate(self, batches: StepBatches) -> dict[str, float]:
        root = self.sharded.root
        modes = {module: module.training for module in root.modules()}
        self._begin()
        root.eval()
        try:
            with torch.no_grad():
                for micro in batches:
                    self._forward(micro, 0, batches.count, "evaluation")
                    self.buffers.put_back()
        finally:
            # Parents come first, so each module ends up as it was. `train` may do more than set the flag.
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)
        reshard(root)
        return self._metrics.all_reduce(batches.count).means

    def _begin(self) -> None:
        if self._first_pass:
            init_gradient_dtypes(self.sharded)
            self._first_pass = False
        self.buffers.remember()

    def _accumulate(self, step: int, batches: StepBatches) -> float:
        """Run each micro-batch forward and backward. Returns the seconds spent waiting for them."""
        world = data_parallel_size()
        waited = 0.0
        waiting_since = time.perf_counter()
        for number, micro in enumerate(batches):
            waited += time.perf_counter() - waiting_since
            self._reducer.filler = micro.index is None
            self._reducer.contributors = min(world, batches.count - number * world)
            total = self._forward(micro, step, batches.count, "forward")
            if not total.requires_grad:
                raise RecipeError(
                    "the loss does not depend on any trainable parameter. Compute it from the model's output in "
                    "every micro-batch, and give a micro-batch that should not count the weight 0"
                )
            total.backward()
            del total
            if micro.index == 0:
                self.buffers.keep_changes()
            self.buffers.put_back()
            waiting_since = time.perf_counter()
        return waited

    def _forward(self, micro: MicroBatch, step: int, count: int, purpose: str) -> torch.Tensor:
        """The summed loss of one of `count` micro-batches."""
        batch = to_device(micro.batch, self.sharded.device)

        def run() -> torch.Tensor:
            sums = loss_sums(self.loss(self.sharded.model, batch), micro.size)
            if micro.index is not None:
                self._metrics.add(micro.index, sums)
            return sums["loss"]

        # A filler repeats the last micro-batch, down to its random choices.
        seed_all(self.config.seed, step, count - 1 if micro.index is None else micro.index, purpose)
        with self._order_check.forward(purpose):
            return self.sharded.root(run)
