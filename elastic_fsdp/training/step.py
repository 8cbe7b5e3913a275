"""One training step, as a loop sees it."""

import math
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from elastic_fsdp.data.loader import Loader, StepBatches
from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.distributed.mesh import data_parallel_size
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.average import WeightAverage
from elastic_fsdp.training.batches import map_tensors
from elastic_fsdp.training.optim.accumulation import Accumulation
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.gradients import clip_factor, scale_gradients
from elastic_fsdp.training.optim.state import OptimizerState
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.order_check import Stop
from elastic_fsdp.training.reports import GpuWork
from elastic_fsdp.training.runner import Passes, StepRunner, Walked
from elastic_fsdp.training.whole_batch import WholeBatch

_WALK_ALL = (
    "A step's gradient is complete, and the workers are in step, only once `for batch in step` has run to its end"
)


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]  # loss, grad_norm (before clipping), lr (of the first group) and the user's own.
    samples: int
    weight: float
    data_wait: float  # Seconds that this rank waited for its micro-batches.
    skipped: bool  # A loss or a gradient was not finite, and from then on the step changed nothing.
    votes: tuple[int, ...]
    gpu: GpuWork | None


class Watch:
    """What looks after a loop's own code. A recipe's loop is ours, and needs nothing."""

    writes = 0  # How often that code has changed the `follow`ed gradients in place.
    own_loop = False  # If so, it may walk a step again.

    def follow(self, parameters: Iterable[Tensor]) -> None:
        pass

    def before_backward(self) -> None:
        pass

    def paused(self, *, for_passes: bool = False) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass
class StepParts:
    """What all steps of a generation share."""

    runner: StepRunner
    optimizers: Optimizers
    loader: Loader
    accumulation: Accumulation
    average: WeightAverage
    watch: Watch
    updates: int = 0  # A checksum of the optimizers' steps so far, and of their rates.


class Step:
    """One step's samples. `for batch in step` *walks* it: it gives this worker's micro-batches, on the device.

    When a walk ends, the gradient of the mean loss over all workers' micro-batches has been added to the parameters.
    A step may be walked again, and a walk inside `torch.no_grad()` trains nothing.
    """

    number: int
    """It counts from 1."""
    skipped: bool
    """Whether a walk has had no finite loss or gradient. The optimizers then do nothing for the rest of the step."""

    def __init__(
        self, parts: StepParts, number: int, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]
    ) -> None:
        self.number = number
        self.skipped = False
        self._parts = parts
        self._config = parts.runner.config
        self._poll = poll
        self._before_update = before_update
        self._position = parts.loader.position
        self._batches: StepBatches | None = None
        self._kept: list[MicroBatch] = []
        self._walking: Generator[Any, None, None] | None = None
        self._walks: list[Walked] = []
        self._logged: dict[str, float] = {}
        self._rate: float | None = None
        self._reached: list[Tensor] = []  # The parameters that the last walk gave a gradient.
        self._known_norm: tuple[float, object] | None = None  # Of those, and what it was true for.
        parts.accumulation.begin_step()
        seed_all(self._config.seed, number - 1, 0, "step")

    @property
    def epoch(self) -> int:
        """The passes over the data that were complete before this step. A mixture or a stream has no such number."""
        epoch = self._parts.loader.epoch_at(self._position)
        if epoch is None:
            raise RecipeError("step.epoch needs one dataset with a length; go by step.number")
        return epoch

    @property
    def metrics(self) -> dict[str, float]:
        """`loss`, `grad_norm` and the other metrics of the walks so far, which are the same on all workers.

        The losses of several walks are added up, and are also given as `loss/1`, `loss/2` and so on.
        """
        metrics = {name: value for walk in self._walks for name, value in walk.metrics.items()}
        if len(trained := [walk.metrics for walk in self._walks if "loss" in walk.metrics]) > 1:
            metrics["loss"] = sum(each["loss"] for each in trained)
            metrics["grad_norm"] = math.hypot(*(each["grad_norm"] for each in trained))
            metrics |= {f"loss/{number}": each["loss"] for number, each in enumerate(trained, 1)}
        return metrics

    def __iter__(self) -> Iterator[Any]:
        return self._begin_walk(None)

    def whole(self, embed: Callable[[Any], Any]) -> Iterator[Any]:
        """Walk the step as one batch: the outputs of `embed(batch)` for all workers' micro-batches, joined.

        It is for a loss in which the samples meet, such as a contrastive one. `embed` runs twice for each micro-batch,
        so that only one's activations are in memory at a time.
        """
        return self._begin_walk(WholeBatch(self._parts.runner, embed).of_step)

    def backward(self, loss: Any) -> None:
        """Run the micro-batch's backward pass. `loss` is its mean, `(sum, weight)` or `(sum, weight, {name: sum})`."""
        self._parts.watch.before_backward()
        self._parts.runner.backward(loss)

    def clip_grad_norm(self, max_norm: float, parameters: Iterable[Tensor] | None = None) -> float:
        """Clip as torch's `clip_grad_norm_` does, but alike at every world size. Returns the norm before.

        By default it takes the parameters to which the last walk gave a gradient.
        """
        self._refuse_in_walk("clips")
        if not self._walks:
            raise RecipeError(f"{user_line()} clips before the step has been walked; do so after `for batch in step`")
        given = [parameters] if isinstance(parameters, Tensor) else self._reached if parameters is None else parameters
        chosen = {id(p): p for p in given if p.grad is not None}
        if not chosen.keys() <= set(map(id, self._parts.runner.sharded.parameters.values())):
            raise RecipeError("step.clip_grad_norm takes only parameters of the models that job.shard has sharded")
        self._parts.accumulation.refuse_carried(chosen.values())
        norm, known_for = self._known_norm or (0.0, None)
        if known_for != self._gradients_now(chosen.values()):
            self._parts.runner.order_check.reach(Stop("clipped", user_line()))
            with self._parts.watch.paused():
                norm = self._parts.runner.gradient_norm(chosen.values())
        if (factor := clip_factor(max_norm, norm)) < 1:
            with self._parts.watch.paused():
                scale_gradients(chosen.values(), factor)
            self._known_norm = None
        return norm

    # The rest is for the engine.

    def _begin_walk(self, passes: Passes | None) -> Iterator[Any]:
        self._refuse_in_walk("walks the step again")
        self._walking = self._walk(passes)  # Held here, so that one which is left early is closed in its turn.
        return self._walking

    def _walk(self, passes: Passes | None) -> Generator[Any, None, None]:
        parts, count = self._parts, len(self._walks)
        with parts.watch.paused(for_passes=True):
            parts.accumulation.set_aside()
            walked = yield from parts.runner.walk(
                self._micro_batches(),
                self.number - 1,
                f"forward {count}" if count else "forward",
                lambda: [parts.updates, *self._poll()],
                self._before_update,
                skipped=self.skipped,
                passes=passes,
            )
            self._reached, alone = parts.accumulation.add_back()
            parts.average.include(self._reached)
        # A recipe's scheduler has always been free to go by each worker's clock.
        if parts.watch.own_loop and walked.sums[0] != parts.updates * data_parallel_size():
            raise RecipeError(
                "the workers have stepped different optimizers, or at different learning rates. Decide both from what "
                "they all know, such as step.metrics, and not from a micro-batch's loss, the rank or the clock"
            )
        self._walks.append(walked)
        self._walking = None
        self.skipped = walked.skipped
        norm = walked.metrics.get("grad_norm", 0.0)
        norm *= clip_factor(self._config.max_grad_norm, norm)
        parts.watch.follow(self._reached)
        self._known_norm = (norm, self._gradients_now(self._reached)) if alone and not walked.skipped else None
        seed_all(self._config.seed, self.number - 1, count, "update")

    def _micro_batches(self) -> StepBatches:
        if self._batches:
            return replace(self._batches, _batches=map(self._copy, self._kept))
        self._batches = fresh = self._parts.loader.next_step()

        def keeping() -> Iterator[MicroBatch]:
            for micro in fresh:
                self._kept.append(self._copy(micro))
                yield micro

        return replace(fresh, _batches=keeping()) if self._parts.watch.own_loop else fresh

    def _copy(self, micro: MicroBatch) -> MicroBatch:
        """A walk may change its batch, as `batch.pop("labels")` does. A GPU gets a copy in any case."""
        if self._parts.runner.sharded.device.type != "cpu":
            return micro
        return MicroBatch(micro.index, micro.size, map_tensors(micro.batch, Tensor.clone))

    def _gradients_now(self, parameters: Iterable[Tensor]) -> object:
        return self._parts.watch.writes, self._parts.updates, {id(p): id(p.grad) for p in parameters}

    def _update(self, state: OptimizerState, *args: Any, **kwargs: Any) -> None:
        """Step one optimizer."""
        parts = self._parts
        self._refuse_in_walk("steps an optimizer")
        parts.accumulation.refuse_carried(p for group in state.optimizer.param_groups for p in group["params"])
        if self._rate is None:
            self._rate = parts.optimizers.learning_rate()
        rates = [rate for group in state.optimizer.param_groups if isinstance(rate := group.get("lr"), float)]
        parts.updates = zlib.crc32(repr((parts.optimizers.states.index(state), rates)).encode(), parts.updates)
        if not self.skipped:
            with parts.watch.paused():
                if not self._walks:
                    self._before_update()
                parts.optimizers.step(state, parts.runner.on_shards, *args, **kwargs)

    def _log(self, values: Mapping[str, float]) -> None:
        self._logged |= values

    def _refuse_in_walk(self, what: str) -> None:
        if self._walking:
            raise RecipeError(
                f"{user_line()} {what} before all micro-batches of step {self.number} have been walked. {_WALK_ALL}: "
                "do this after that loop, and do not leave it early"
            )

    def _result(self, *, may_be_empty: bool) -> StepResult | None:
        """None for a step that the loop has not begun."""
        if self._walking or not (self._walks or may_be_empty):
            raise RecipeError(f"step {self.number} ends, but its micro-batches were not all walked. {_WALK_ALL}")
        if not self._batches:
            return None
        trained = [walk for walk in self._walks if "loss" in walk.metrics]
        if not trained:
            raise RecipeError(
                f"step {self.number} ends without a call of step.backward; walk it outside torch.no_grad()"
            )
        rate = self._parts.optimizers.learning_rate() if self._rate is None else self._rate
        last = self._walks[-1]
        flops = [walk.gpu.flops if walk.gpu else None for walk in trained]
        gpu = last.gpu and replace(last.gpu, flops=None if None in flops else sum(filter(None, flops)))
        metrics = {**self.metrics, "lr": rate, **self._logged}
        waited = sum(walk.data_wait for walk in self._walks)
        votes = tuple(map(int, last.sums[1:]))
        return StepResult(metrics, self._batches.samples, trained[0].weight, waited, self.skipped, votes, gpu)

    def _close(self) -> None:
        if self._walking:
            self._walking.close()
        self._kept = []
