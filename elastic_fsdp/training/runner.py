"""Runs the passes of a step or of an evaluation, whose bodies are the user's code."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from elastic_fsdp.config import Config
from elastic_fsdp.data.loader import StepBatches
from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.mesh import data_parallel_group, data_parallel_size
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import Uploader
from elastic_fsdp.training.measure.flops import FlopMeter, peak_flops
from elastic_fsdp.training.model.calls import start_roots
from elastic_fsdp.training.model.precision import losses_in_float32
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.module_state import ModuleState
from elastic_fsdp.training.optim.gradients import NORM_BINS, GradientReducer, clip_factor, scale_gradients
from elastic_fsdp.training.passes.collective_rules import CollectiveRules
from elastic_fsdp.training.passes.collectives import watch_collectives
from elastic_fsdp.training.passes.compiler import compiled_graphs
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.gathers import Gathers
from elastic_fsdp.training.passes.order_check import OrderCheck
from elastic_fsdp.training.passes.parameters import Parameters
from elastic_fsdp.training.passes.shards import OnWrite
from elastic_fsdp.training.passes.torch_metrics import TorchMetrics
from elastic_fsdp.training.reports import GpuWork
from elastic_fsdp.training.step_metrics import StepMetrics, checked_metrics, loss_sums

Passes = Callable[..., Generator[Any, None, float]]  # As `StepRunner.passes`.

_UNEVEN_MEANS = (
    "the loss is a mean over a number of terms that varies between micro-batches, as a transformers model's "
    ".loss does for padded batches. It is weighted by the samples, so the gradient is not that of the step's mean, and "
    "depends on micro_batch. Give (loss * n, n), where n is the number of terms: for a causal language model, "
    "n = (labels[:, 1:] != -100).sum()"
)
_SUM_OVER_SHARDS = (
    "sums over a sharded tensor before weights or gradients are changed, and that sum's rounding depends on the "
    "shards. Sum over its .full_tensor(), or for clipping use max_grad_norm or step.clip_grad_norm"
)
_PART_OF_A_NUMBER = (
    "reads a number that was worked out from a sharded tensor, and gets only this worker's part. Read it from its "
    ".full_tensor(), on every worker"
)
_NOT_COMPILED = (
    "compile is set, but the compiler has given up on every block; TORCH_LOGS=graph_breaks shows why. With both exact "
    "and activation_checkpointing it gives up more often"
)
_COMPILED = "your compiled code picks kernels by the shapes that a worker has seen, unless exact is set"
_NO_BACKWARD = (
    "a micro-batch ended without step.backward. Call step.backward(loss) once for each, in the place of "
    "loss.backward(), and give one that should not count as (loss * 0, 0). To walk a step without training, put "
    "`for batch in step` inside torch.no_grad()"
)


@dataclass(frozen=True)
class Walked:
    """What all ranks know after they have run a step's micro-batches."""

    metrics: dict[str, float]  # With loss and grad_norm (before clipping), if there were backward passes.
    weight: float
    data_wait: float  # Seconds that this rank waited for its micro-batches.
    skipped: bool  # The loss or the gradient was not finite, so the gradients are zeros, and the buffers unchanged.
    sums: list[float]  # Of the numbers that the ranks sent along.
    gpu: GpuWork | None


@dataclass
class _Pass:
    micro: MicroBatch
    batches: StepBatches
    forward: ExitStack  # What lasts as long as the forward pass.
    rest: ExitStack  # What lasts as long as the micro-batch.
    last: bool  # Whether it is in the last round.
    trains: bool
    has_loss: bool = False


@dataclass
class StepRunner:
    sharded: ShardedModel
    modules: ModuleState
    config: Config
    order_check: OrderCheck
    ordered: bool  # Whether gradients are summed in an order that no world size changes.
    flops: Callable[[Any], float] | None = None  # Of a micro-batch.

    def __post_init__(self) -> None:
        self._buffers = self.modules.buffers
        self._findings = self.modules.findings
        self._gathers = Gathers(self.sharded, bf16=self.config.precision == "bf16")
        self.order_check.follow(self.sharded, self._gathers)
        self._collectives = CollectiveRules(self.order_check, self.sharded.mesh.size(-1), self._buffers, self._findings)
        self.torch_metrics = TorchMetrics(self.order_check, self._findings)
        self._parameters = Parameters(self.sharded, self.config, self.order_check, self.modules.hooks, self._findings)
        # The newer hook runs first, and the reducer's must see FSDP's own parameters.
        self._reducer = GradientReducer(self.sharded, ordered=self.ordered)
        self._metrics = StepMetrics(self.sharded.device)
        self._upload = Uploader(self.sharded.device)
        self._losses = losses_in_float32 if self.config.precision == "bf16" else nullcontext
        self._pass: _Pass | None = None
        self._may_decode = False  # Of the last evaluation.
        self._divisor = 1.0  # What the last loss's gradient is to be divided by, as far as that is known in its pass.
        self._meter: FlopMeter | None = None
        if self.sharded.device.type == "cuda":
            self._meter = FlopMeter(self.flops, may_count=not self.ordered)
            self._peak_flops = peak_flops(torch.cuda.get_device_name(self.sharded.device))

    @property
    def in_pass(self) -> bool:
        return self._pass is not None

    @property
    def micro(self) -> MicroBatch:
        """That of the running pass."""
        assert self._pass
        return self._pass.micro

    def walk(
        self,
        batches: StepBatches,
        step: int,
        purpose: str,
        send_along: Callable[[], Sequence[float]],
        before_update: Callable[[], None],
        *,
        skipped: bool,
        passes: Passes | None = None,
    ) -> Generator[Any, None, Walked]:
        """Yield each batch for the caller's pass, with `step` steps completed, and then leave the mean's gradient.

        The parameters must have no gradients. `purpose` seeds the passes. `skipped` says that the step is already so.
        """
        reducer, parameters = self._reducer, self._parameters
        trains = torch.is_grad_enabled()
        self._begin()
        reducer.begin()
        graphs = compiled_graphs()
        with (
            self.modules.attributes.passes(batches.count, self._findings, lambda: parameters.has_writes),
            watch_collectives(self._collectives.in_training),
            self._losses(),
        ):
            data_wait = yield from (passes or self.passes)(batches, step, purpose, trains=trains, kept=True)
        reducer.finish()
        if not trains:
            self.sharded.reshard()
        if compiled_graphs() > graphs and self.ordered and not self.config.exact:
            self._findings.add("compiled", _COMPILED, obstacle=True)
        if self.config.compile and not compiled_graphs():
            self._findings.add("not compiled", _NOT_COMPILED)

        # One all-reduce carries all that the ranks must agree on.
        on_device = torch.cat([reducer.squared_norm(reducer.parameters), self._buffers.device_flags()])
        flags = [parameters.has_writes, self._findings.pending]
        on_host = [send_along(), reducer.used, self._buffers.host_flags(), flags]
        own_flops = [self._meter.end_step(), self._peak_flops] if self._meter else []
        totals = self._metrics.all_reduce(batches.count, [*on_host, own_flops], on_device)
        sums, used, buffer_flags, (has_writes, has_findings), flops = totals.host
        squares, buffers_changed = totals.device[:NORM_BINS], totals.device[NORM_BINS:]
        norm = math.sqrt(math.fsum(squares)) / totals.weight if totals.weight > 0 else math.nan
        metrics = totals.means | ({"grad_norm": norm} if trains else {})
        skipped |= trains and not all(map(math.isfinite, (norm, metrics["loss"], totals.weight)))
        if totals.uneven_means:
            has_findings += self._findings.add("uneven means", _UNEVEN_MEANS)
        if has_findings:
            self._findings.share()

        before_update()
        reducer.drop_unused(used)
        if skipped:
            reducer.zero()
        else:
            if trains:
                scale_gradients(reducer.parameters, clip_factor(self.config.max_grad_norm, norm) / totals.weight)
            self._buffers.finish_step(buffer_flags, buffers_changed, batches.count, self._findings)
            if has_writes:
                parameters.keep_writes()
        gpu = GpuWork(*(value if math.isfinite(value) else None for value in flops)) if flops else None
        return Walked(metrics, totals.weight, data_wait, skipped, sums, gpu)

    def backward(self, result: Any) -> None:
        """End the running forward pass with this loss."""
        current = self._pass
        if current is None or not current.trains:
            raise RecipeError("step.backward belongs inside `for batch in step`, and outside torch.no_grad()")
        if current.has_loss:
            raise RecipeError(
                "step.backward was called twice for one micro-batch. Add up the losses, or walk the step once more"
            )
        total = self._end_forward(result)
        if not total.requires_grad:
            raise RecipeError(
                "the loss does not depend on any trainable parameter. Compute it from the model's output in "
                "every micro-batch, and give a micro-batch that should not count the weight 0"
            )
        self._propagate(current, total)

    def backward_part(self, part: Tensor) -> None:
        """End the running forward pass with its part of a loss that an earlier pass has given to `backward`."""
        assert self._pass
        self._pass.has_loss = True
        if self.micro.index is not None:
            self._parameters.hooks.divisor = self._divisor
        self._propagate(self._pass, self._leave_roots(part))

    def _propagate(self, current: _Pass, total: Tensor) -> None:
        self._reducer.before_backward(last=current.last)
        total.backward()
        self._reducer.add_whole(self._parameters.copy_gradients())
        for root in self.sharded.roots:
            current.rest.enter_context(root.model.register_forward_pre_hook(_refuse_late_call, prepend=True))

    def log(self, means: Mapping[str, Any], weight: Any = None) -> None:
        """Note the running micro-batch's means. They count by its samples, unless they have a `weight`."""
        assert self._pass
        micro, checked = self._pass.micro, checked_metrics(means)
        if micro.index is not None:
            self._metrics.add_means(micro.index, checked, micro.size if weight is None else weight)

    def gradient_norm(self, parameters: Iterable[Tensor]) -> float:
        """Like a walk's own, it is the same at every world size if the sums are ordered. It is collective."""
        squares = self._reducer.squared_norm(parameters)
        dist.all_reduce(squares, group=data_parallel_group())
        return math.sqrt(math.fsum(squares.tolist()))

    @contextmanager
    def between_passes(self) -> Iterator[None]:
        """For the user's code that runs on all ranks alike, and may call the models."""
        with (
            self.modules.running_extras(),
            self._parameters.whole_on_call(),
            watch_collectives(self._collectives.between_passes),
            self.torch_metrics.between_passes(),
        ):
            yield

    def allow_parts(self) -> None:
        """Until `between_passes` ends, a model's parts may be called too. That is too slow to do in every step."""
        for module in self.sharded.model.modules():
            if next(module.parameters(), None) is not None:
                self._parameters.include_part(module)

    @contextmanager
    def eval_mode(self) -> Iterator[None]:
        model = self.sharded.model
        modes = {module: module.training for module in model.modules()}
        model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            # Parents come first, so each module ends up as it was. `train` may do more than set the flag.
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)

    def evaluate(
        self,
        batches: StepBatches,
        body: Callable[[Any], Any],
        passes: Passes | None = None,
        *,
        is_loss: bool = True,
        may_decode: bool = True,
    ) -> dict[str, float]:
        """Returns the means of what `body` has logged, and of what it returns if that `is_loss`.

        If it `may_decode`, the ranks vote on each gather, and the host waits for that.
        """
        self._may_decode = may_decode
        if len(lengths := set(all_gather_object(batches.samples))) > 1:
            raise RecipeError(
                f"the workers evaluate sets of {min(lengths)} and of {max(lengths)} samples. Give each the whole set, "
                "which is divided among them for you"
            )
        self._begin()
        with (
            self.eval_mode(),
            self.modules.attributes.evaluation(batches.count, self._findings),
            watch_collectives(self._collectives.in_evaluation),
            self._losses(),
            closing((passes or self.passes)(batches, 0, "evaluation", trains=False, kept=False)) as inputs,
        ):
            for batch in inputs:
                result = body(batch)
                if is_loss:
                    self._end_forward(result)
        self.sharded.reshard()
        totals = self._metrics.all_reduce(batches.count, [[self._findings.pending]])
        [[has_findings]] = totals.host
        if has_findings:
            self._findings.share()
        return totals.means

    def _begin(self) -> None:
        start_roots(self.sharded)
        self._buffers.begin()
        self._parameters.begin()

    def passes(
        self, batches: StepBatches, step: int, purpose: str, *, trains: bool, kept: bool, metered: bool = True
    ) -> Generator[Any, None, float]:
        """Yield each batch inside its forward pass. Returns the seconds spent waiting for them.

        What the passes do to buffers and parameters leaves no trace, unless it is `kept`.
        """
        world = data_parallel_size()
        waited = 0.0
        waiting_since = time.perf_counter()
        for number, micro in enumerate(batches):
            waited += time.perf_counter() - waiting_since
            self._reducer.filler = micro.index is None
            self._reducer.contributors = min(world, batches.count - number * world)
            with ExitStack() as rest, ExitStack() as forward:
                rest.enter_context(self._micro_batch(micro.index if kept else None, batches.count))
                rest.enter_context(self.torch_metrics.micro_batch(step, filler=micro.index is None))
                if purpose == "evaluation" and self._may_decode:
                    rest.enter_context(self._gathers.on_demand())
                if self._meter and trains and metered:
                    rest.enter_context(self._meter.micro_batch(micro))
                torch.clear_autocast_cache()  # Through an earlier pass's casts, gradients would reach FSDP too late.
                batch = self._upload(micro.batch)
                # A filler repeats the last micro-batch, down to its random choices.
                seed_all(self.config.seed, step, batches.count - 1 if micro.index is None else micro.index, purpose)
                forward.enter_context(self.order_check.forward(purpose))
                for root in self.sharded.roots:
                    root.enter()
                self._parameters.hooks.divisor = None if micro.index is None else 1.0
                forward.enter_context(self._parameters.forward())
                self._pass = current = _Pass(
                    micro, batches, forward, rest, (number + 1) * world >= batches.count, trains
                )
                rest.callback(setattr, self, "_pass", None)
                yield batch
                if not current.has_loss:
                    if trains:
                        raise RecipeError(_NO_BACKWARD)
                    self._leave_roots(None)
            waiting_since = time.perf_counter()
        return waited

    @contextmanager
    def _micro_batch(self, index: int | None, count: int) -> Iterator[None]:
        """With no `index`, what the micro-batch does to buffers and parameters leaves no trace."""
        self.modules.attributes.next_pass()
        with self._buffers.micro_batch(index, count):
            yield
        self._parameters.end_pass(index, count)

    def _end_forward(self, result: Any) -> Tensor:
        """The summed loss in `result`."""
        assert self._pass
        self._pass.has_loss = True
        micro, batches, hooks = self._pass.micro, self._pass.batches, self._parameters.hooks
        sums = loss_sums(result, micro.size)
        is_mean = isinstance(result, Tensor)
        self._divisor = batches.samples if is_mean else 1.0
        if micro.index is not None:
            self._metrics.add(micro.index, sums)
            hooks.divisor = self._divisor
            hooks.report(self._findings, count=batches.count, loss_is_mean=is_mean)
        return self._leave_roots(sums["loss"])

    def _leave_roots(self, loss: Tensor | None) -> Any:
        assert self._pass
        self._pass.forward.close()
        for root in self.sharded.roots:
            loss = root.leave(loss)
        return loss

    def on_shards(
        self, on_write: OnWrite = lambda _: None, *, may_gather: bool = False
    ) -> AbstractContextManager[None]:
        """For the user's code that works on the sharded model.

        Without `may_gather`, one rank may read a number from shards alone, as extras and hooks always could.
        """

        def on_part(line: str) -> None:
            self._findings.add(f"part at {line}", f"{line} {_PART_OF_A_NUMBER}")

        def on_rounding(line: str) -> None:
            if self.ordered:
                self._findings.add(f"sum at {line}", f"{line} {_SUM_OVER_SHARDS}", obstacle=True)

        return self.modules.shards.running(on_rounding, on_write, None if may_gather else on_part)


def _refuse_late_call(*_: Any) -> NoReturn:
    raise RecipeError(
        f"{user_line()} calls a model after step.backward, which has put its weights away. Call it before that"
    )
