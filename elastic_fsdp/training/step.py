"""One training step, and one evaluation."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.data.loader import StepBatches
from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.distributed.fqn import reshard
from elastic_fsdp.distributed.mesh import data_parallel_rank, data_parallel_size, world_size
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.text import listing
from elastic_fsdp.training.batches import Uploader
from elastic_fsdp.training.measure.flops import FlopMeter, peak_flops
from elastic_fsdp.training.model.precision import losses_in_float32
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.module_state import ModuleState
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.gradients import NORM_BINS, GradientReducer, init_gradient_dtypes
from elastic_fsdp.training.passes.collectives import Collective, watch_collectives
from elastic_fsdp.training.passes.compiler import compiled_graphs
from elastic_fsdp.training.passes.explain import explained
from elastic_fsdp.training.passes.order_check import OrderCheck, Stop
from elastic_fsdp.training.passes.parameters import Parameters
from elastic_fsdp.training.reports import GpuWork
from elastic_fsdp.training.step_metrics import StepMetrics, loss_sums

_UNEVEN_MEANS = (
    "Recipe.loss returns a mean over a number of terms that varies between micro-batches, as a transformers model's "
    ".loss does for padded batches. It is weighted by the samples, so the gradient is not that of the step's mean, and "
    "depends on micro_batch. Return (loss * n, n), where n is the number of terms: for a causal language model, "
    "n = (labels[:, 1:] != -100).sum()"
)
_SUM_OVER_SHARDS = (
    "sums over a sharded tensor before weights or gradients are changed, and that sum's rounding depends on the "
    "shards. Sum over its .full_tensor(), or for clipping set max_grad_norm"
)
_NOT_COMPILED = (
    "compile is set, but the compiler has given up on every block; TORCH_LOGS=graph_breaks shows why. With both exact "
    "and activation_checkpointing it gives up more often"
)
_COMPILED = "the recipe's compiled code picks kernels by the shapes that a worker has seen, unless exact is set"


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]  # loss, grad_norm (before clipping), lr (of the first group) and the recipe's own.
    samples: int
    weight: float
    data_wait: float  # Seconds that this rank waited for its micro-batches.
    skipped: bool  # The loss or the gradient was not finite, so weights, buffers and optimizer state are unchanged.
    votes: tuple[int, ...]
    gpu: GpuWork | None


@dataclass
class StepRunner:
    sharded: ShardedModel
    modules: ModuleState
    optimizers: Optimizers
    recipe: Recipe
    config: Config
    ordered: bool  # Whether gradients are summed in an order that no world size changes.

    def __post_init__(self) -> None:
        self._buffers = self.modules.buffers
        self._findings = self.modules.findings
        self._order_check = OrderCheck(self.sharded, compiled=self.config.compile)
        self._parameters = Parameters(self.sharded, self.config, self._order_check, self.modules.hooks, self._findings)
        # The newer hook runs first, and the reducer's must see FSDP's own parameters.
        self._reducer = GradientReducer(self.sharded, ordered=self.ordered)
        self._metrics = StepMetrics(self.sharded.device)
        self._upload = Uploader(self.sharded.device)
        self._losses = losses_in_float32 if self.config.precision == "bf16" else nullcontext
        self._first_pass = True
        self._meter: FlopMeter | None = None
        if self.sharded.device.type == "cuda":
            stated = self.recipe.flops and functools.partial(self.recipe.flops, self.sharded.model)
            self._meter = FlopMeter(stated, may_count=not self.ordered)
            self._peak_flops = peak_flops(torch.cuda.get_device_name(self.sharded.device))

    def train(
        self, step: int, batches: StepBatches, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]
    ) -> StepResult:
        """Train on `batches`, with `step` steps completed."""
        reducer, parameters = self._reducer, self._parameters
        self._begin()
        reducer.clear()
        graphs = compiled_graphs()
        with (
            self.modules.attributes.passes(batches.count, self._findings, lambda: parameters.has_writes),
            watch_collectives(self._collective_in_training),
            self._losses(),
            explained(),
        ):
            data_wait = self._accumulate(step, batches)
        reducer.finish()
        if compiled_graphs() > graphs and self.ordered and not self.config.exact:
            self._findings.add("compiled", _COMPILED, obstacle=True)
        if self.config.compile and not compiled_graphs():
            self._findings.add("not compiled", _NOT_COMPILED)

        # One all-reduce carries all that the ranks must agree on.
        on_device = torch.cat([reducer.squared_norm(self.sharded.device), self._buffers.device_flags()])
        on_host = [poll(), reducer.used, self._buffers.host_flags(), [parameters.has_writes, self._findings.pending]]
        own_flops = [self._meter.end_step(), self._peak_flops] if self._meter else []
        totals = self._metrics.all_reduce(batches.count, [*on_host, own_flops], on_device)
        votes, used, buffer_flags, (has_writes, has_findings), flops = totals.host
        squares, buffers_changed = totals.device[:NORM_BINS], totals.device[NORM_BINS:]
        norm = math.sqrt(math.fsum(squares)) / totals.weight if totals.weight > 0 else math.nan
        metrics = {**totals.means, "grad_norm": norm, "lr": self.optimizers.learning_rate()}
        skipped = not (math.isfinite(norm) and math.isfinite(metrics["loss"]) and math.isfinite(totals.weight))
        if totals.uneven_means:
            has_findings += self._findings.add("uneven means", _UNEVEN_MEANS)
        if has_findings:
            self._findings.share()

        before_update()
        seed_all(self.config.seed, step, 0, "update")
        if not skipped:
            limit = self.config.max_grad_norm
            clip = 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))  # As in torch's clip_grad_norm_.
            reducer.drop_unused(used)
            reducer.scale(clip / totals.weight)
            self._buffers.finish_step(buffer_flags, buffers_changed, batches.count, self._findings)
            if has_writes:
                parameters.keep_writes()
            self.optimizers.step(around_hook=self._on_shards)
        reducer.clear()
        self.optimizers.step_schedulers(skipped=skipped)
        gpu = GpuWork(*(value if math.isfinite(value) else None for value in flops)) if flops else None
        return StepResult(metrics, batches.samples, totals.weight, data_wait, skipped, tuple(map(int, votes)), gpu)

    def after_step(self, extras: Mapping[str, Any], step: int) -> None:
        """Tell the extras that have an `after_step`."""
        told = {name: extra for name, extra in extras.items() if hasattr(extra, "after_step")}
        if not told:
            return
        with (
            self.modules.running_extras(),
            self._parameters.whole_on_call(),
            watch_collectives(self._collective_in_extra),
            explained(),
        ):
            for name, extra in told.items():
                with self._order_check.extra(name), self._on_shards():
                    extra.after_step(step)

    def evaluate(self, batches: StepBatches) -> dict[str, float]:
        root = self.sharded.root
        modes = {module: module.training for module in root.modules()}
        self._begin()
        root.eval()
        try:
            with (
                torch.no_grad(),
                self.modules.attributes.evaluation(batches.count, self._findings),
                watch_collectives(self._collective_in_evaluation),
                self._losses(),
                explained(),
            ):
                for micro in batches:
                    with self._micro_batch(None, batches.count):
                        self._forward(micro, 0, batches, "evaluation")
        finally:
            # Parents come first, so each module ends up as it was. `train` may do more than set the flag.
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)
        reshard(root)
        totals = self._metrics.all_reduce(batches.count, [[self._findings.pending]])
        [[has_findings]] = totals.host
        if has_findings:
            self._findings.share()
        return totals.means

    def _begin(self) -> None:
        if self._first_pass:
            init_gradient_dtypes(self.sharded)
            self._first_pass = False
        self._buffers.begin()
        self._parameters.begin()

    def _accumulate(self, step: int, batches: StepBatches) -> float:
        """Run each micro-batch forward and backward. Returns the seconds spent waiting for them."""
        world = data_parallel_size()
        waited = 0.0
        waiting_since = time.perf_counter()
        for number, micro in enumerate(batches):
            waited += time.perf_counter() - waiting_since
            self._reducer.filler = micro.index is None
            self._reducer.contributors = min(world, batches.count - number * world)
            metered = self._meter.micro_batch(micro) if self._meter else nullcontext()
            with self._micro_batch(micro.index, batches.count), metered:
                total = self._forward(micro, step, batches, "forward")
                if not total.requires_grad:
                    raise RecipeError(
                        "the loss does not depend on any trainable parameter. Compute it from the model's output in "
                        "every micro-batch, and give a micro-batch that should not count the weight 0"
                    )
                self._reducer.before_backward(last=(number + 1) * world >= batches.count)
                total.backward()
                del total
                self._reducer.add_whole(self._parameters.copy_gradients())
            waiting_since = time.perf_counter()
        return waited

    @contextmanager
    def _micro_batch(self, index: int | None, count: int) -> Iterator[None]:
        """With no `index`, what the micro-batch does to buffers and parameters leaves no trace."""
        self.modules.attributes.next_pass()
        with self._buffers.micro_batch(index, count):
            yield
        self._parameters.end_pass(index, count)

    def _forward(self, micro: MicroBatch, step: int, batches: StepBatches, purpose: str) -> torch.Tensor:
        """The summed loss of one of the micro-batches of `batches`."""
        batch = self._upload(micro.batch)
        hooks = self._parameters.hooks

        def run() -> torch.Tensor:
            hooks.divisor = None if micro.index is None else 1.0
            with self._parameters.forward():
                result = self.recipe.loss(self.sharded.model, batch)
                sums = loss_sums(result, micro.size)
            if micro.index is not None:
                self._metrics.add(micro.index, sums)
                is_mean = isinstance(result, torch.Tensor)
                hooks.divisor = batches.samples if is_mean else 1.0
                hooks.report(self._findings, count=batches.count, loss_is_mean=is_mean)
            return sums["loss"]

        # A filler repeats the last micro-batch, down to its random choices.
        seed_all(self.config.seed, step, batches.count - 1 if micro.index is None else micro.index, purpose)
        with self._order_check.forward(purpose):
            return self.sharded.root(run)

    def _on_shards(self) -> AbstractContextManager[None]:
        """For the user's code that works on the sharded model."""

        def on_rounding(line: str) -> None:
            if self.ordered:
                self._findings.add(f"sum at {line}", f"{line} {_SUM_OVER_SHARDS}", obstacle=True)

        return self.modules.shards.running(on_rounding)

    def _collective_in_training(self, call: Collective) -> None:
        if self._reach(call):
            self._findings.add(
                call.line,
                f"{call.line} calls a collective ({call.name}) in a pass. It joins the micro-batches that happen to "
                "run side by side, and the fillers of idle workers. Have the layer or the loss work on its own "
                "micro-batch, as with BatchNorm for SyncBatchNorm; for more negatives, raise micro_batch",
                obstacle=True,
            )

    def _collective_in_evaluation(self, call: Collective) -> None:
        if self._reach(call):
            self._findings.add(
                call.line,
                f"{call.line} calls a collective ({call.name}) in an evaluation, whose result may therefore depend on "
                "the number of workers. Return sums from Recipe.loss, which are added over all of them",
            )

    def _collective_in_extra(self, call: Collective) -> None:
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
        size = call.group.size() if call.group else self.sharded.mesh.size(-1)
        if size == world_size():
            what = "gathered or reduced a sharded tensor" if call.by_dtensor else f"called {call.name}"
            self._order_check.reach(Stop(what, call.line))
        return not call.by_dtensor and call.name != "barrier"
