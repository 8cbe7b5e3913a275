"""One training step, and one evaluation."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.data.loader import MicroBatch, StepBatches
from elastic_fsdp.distributed.fqn import reshard
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import to_device
from elastic_fsdp.training.model.buffers import Buffers
from elastic_fsdp.training.model.order_check import OrderCheck
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.gradients import BINS, GradientReducer, init_gradient_dtypes
from elastic_fsdp.training.step_metrics import LossOutput, StepMetrics


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    """loss, grad_norm (before clipping), lr (of the first group) and the recipe's own."""
    samples: int
    weight: float
    data_wait: float
    """Seconds that this rank waited for its micro-batches."""
    skipped: bool
    """The loss or the gradient was not finite, so weights, buffers and optimizer state were left as they were."""
    votes: tuple[int, ...]


class StepRunner:
    def __init__(
        self,
        sharded: ShardedModel,
        buffers: Buffers,
        optimizers: Optimizers,
        loss: Callable[[Any, Any], Any],
        config: Config,
        device: torch.device,
        *,
        ordered: bool,
    ) -> None:
        self._sharded, self._buffers, self._optimizers, self._loss = sharded, buffers, optimizers, loss
        self._config, self._device = config, device
        self._reducer = GradientReducer(sharded, ordered=ordered)
        self._order_check = OrderCheck(sharded, device, compiled=config.compile)
        self._metrics = StepMetrics(device)
        self._settled = False

    def train(
        self, step: int, batches: StepBatches, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]
    ) -> StepResult:
        """Train on `batches`, with `step` steps completed."""
        reducer, buffers, world = self._reducer, self._buffers, dist.get_world_size()
        self._begin()
        reducer.clear()
        changed, waits = None, list[float]()
        for number, micro in enumerate(_timed(batches, waits)):
            reducer.filler = micro.index is None
            reducer.contributors = min(world, batches.count - number * world)
            total = self._forward(micro, step, batches.count, "forward")
            if not total.requires_grad:
                raise RecipeError(
                    "the loss does not depend on any trainable parameter. Compute it from the model's output in "
                    "every micro-batch, and give a micro-batch that should not count the weight 0"
                )
            total.backward()
            del total
            if micro.index == 0:
                changed = buffers.keep_changes()
            buffers.put_back()

        squares = reducer.squares(self._device)
        if buffers.live:
            squares = torch.cat([squares, squares.new_zeros(1) if changed is None else changed.double().view(1)])
        votes = poll()
        totals = self._metrics.sum(batches.count, [*votes, *reducer.used], squares)
        norm = reducer.norm(totals.device[:BINS]) / totals.weight if totals.weight > 0 else math.nan
        metrics = {**totals.means, "grad_norm": norm, "lr": self._optimizers.learning_rate()}
        skipped = not (math.isfinite(norm) and math.isfinite(metrics["loss"]) and math.isfinite(totals.weight))

        before_update()
        seed_all(self._config.seed, step, 0, "update")
        if not skipped:
            reducer.drop_unused(totals.host[len(votes) :])
            limit = self._config.max_grad_norm
            # The 1e-6 is that of torch's clip_grad_norm_.
            factor = (1.0 if limit is None else min(1.0, limit / (norm + 1e-6))) / totals.weight
            if shards := reducer.shards():
                torch._foreach_mul_(shards, factor)  # Documented, despite the underscore.
            del shards
            self._optimizers.update()
            if any(totals.device[BINS:]):
                buffers.share_changes()
        reducer.clear()
        self._optimizers.advance(updated=not skipped)
        summed = tuple(int(vote) for vote in totals.host[: len(votes)])
        return StepResult(metrics, batches.samples, totals.weight, sum(waits), skipped, summed)

    def evaluate(self, batches: StepBatches) -> dict[str, float]:
        root = self._sharded.root
        modes = {module: module.training for module in root.modules()}
        self._begin()
        root.eval()
        try:
            with torch.no_grad():
                for micro in batches:
                    self._forward(micro, 0, batches.count, "evaluation")
                    self._buffers.put_back()
        finally:
            # Parents come first, so each module ends up as it was. `train` may do more than set the flag.
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)
        reshard(root)
        return self._metrics.sum(batches.count).means

    def _begin(self) -> None:
        if not self._settled:
            init_gradient_dtypes(self._sharded)
            self._settled = True
        self._buffers.remember()

    def _forward(self, micro: MicroBatch, step: int, count: int, purpose: str) -> torch.Tensor:
        batch, root = to_device(micro.batch, self._device), self._sharded.root

        def run() -> torch.Tensor:
            output = LossOutput.of(self._loss(root.model, batch), micro.size)
            if micro.index is not None:
                self._metrics.add(micro.index, output)
            return output.total

        # A filler repeats the last micro-batch, down to its random choices.
        seed_all(self._config.seed, step, count - 1 if micro.index is None else micro.index, purpose)
        with self._order_check.forward(purpose):
            total: torch.Tensor = root(run)
        return total


def _timed(batches: StepBatches, waits: list[float]) -> Iterator[MicroBatch]:
    began = time.perf_counter()
    for micro in batches:
        waits.append(time.perf_counter() - began)
        yield micro
        began = time.perf_counter()
