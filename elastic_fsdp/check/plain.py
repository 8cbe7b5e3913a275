"""The oracle: stand-ins for `Job` and `Step` that train in plain PyTorch, with gradient accumulation.

They run none of the engine's training code, and refuse nothing, since the workers have run the same code before. The
process has a group of one, so code that asks for its rank or calls a collective works as on a single worker.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic_fsdp.check import plain_model
from elastic_fsdp.check.compare import norm
from elastic_fsdp.check.means import Mean, Tally, number
from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.precision import Bf16
from elastic_fsdp.check.records import Trace
from elastic_fsdp.check.samples import Batch, Samples
from elastic_fsdp.config import Config
from elastic_fsdp.data.build import checked_training
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.seeding import remember_generators, seed_all
from elastic_fsdp.training import outputs
from elastic_fsdp.training.batches import Uploader, map_tensors
from elastic_fsdp.training.job import Halt, _current
from elastic_fsdp.training.model.blocks import find_blocks
from elastic_fsdp.training.model.factory import seed_for_models
from elastic_fsdp.training.optim.attributes import has_modes
from elastic_fsdp.training.tracked import Tracked
from elastic_fsdp.training.whole_batch import join


class Observer:
    """Says which steps a plain job makes, and looks at their walks."""

    def steps(self, job: "PlainJob") -> Generator["PlainStep", None, None]:
        """When it returns, the function is unwound, without its code after the loop."""
        raise NotImplementedError

    def before_walk(self, step: "PlainStep") -> Iterable[Any]:
        """The loop's body is first run on the batches that this gives."""
        return ()

    def after_first_micro_batch(self) -> None:
        pass

    def after_walk(self, step: "PlainStep", means: dict[str, Mean]) -> dict[str, float]:
        """The parameters hold this walk's gradient alone. Returns the metrics that the loop is to see."""
        return {name: mean.value for name, mean in means.items()}


@dataclass
class Pass:
    tally: Tally
    backward: Callable[[Any], object] = lambda _: None
    size: int = 1


class PlainJob:
    config: Config
    device: torch.device
    rank = 0
    world_size = 1
    step = 0
    model: nn.Module  # The one model, or all in a ModuleDict.
    samples: Samples
    optimizers: list[Any]
    extras: dict[str, Any]

    def __init__(self, plan: Plan, start: Trace, observer: Observer) -> None:
        """`start` has the initial values that do not come from the models' own code."""
        self.config = plan.config
        self.device = torch.device("cpu") if plan.device_type == "cpu" else torch.device("cuda", 0)
        self.observer = observer
        self.borrowed = False  # Whether any such values were taken.
        self.stopped = False
        self.current: PlainStep | None = None
        self.running: Pass | None = None
        self.evaluated: dict[str, Mean | float] = {}  # Since the observer has last cleared it.
        self.prefix = ""  # Of their names, while a recipe evaluates a named set.
        self.average = plain_model.Average(plan.config.weight_average)
        self.cleanup = ExitStack()
        self._plan = plan
        self._start = start
        self._models: dict[str, nn.Module] = {}
        self._bf16: list[Bf16] = []
        self._tracked = Tracked()
        self._evaluation: Callable[[], object] | None = None
        self._left = False

    def shard(self, model: Any, *, name: str | None = None, blocks: Any = None) -> nn.Module:
        model = self._plan.cut_model(model if isinstance(model, nn.Module) else model())
        model = model.module if isinstance(model, DistributedDataParallel) else model
        put_back = self._generators()
        self.borrowed |= plain_model.set_up(model, self.config, self.device, self._start.model(len(self._models)))
        put_back()
        self._models[str(len(self._models)) if name is None else name] = model
        if self.config.precision == "bf16":
            self._bf16.append(Bf16(model, find_blocks(model, blocks)))
            self.cleanup.enter_context(self._bf16[-1].when_called(unless=lambda: self.running is not None))
        return model

    def track(self, **objects: Any) -> None:
        self._tracked.add(objects, list(self._models.values()))

    def steps(self, data: Any, *, collate: Any = None, evaluate: Any = None) -> Iterator["PlainStep"]:
        models = list(self._models.values())
        self.model = nn.ModuleDict(self._models) if models[1:] else models[0]
        self.samples = Samples(checked_training(data, "job.steps was given"), collate, self.config)
        self.optimizers, self.extras = self._tracked.optimizers, self._tracked.extras(models)
        self._evaluation = evaluate
        for optimizer in self.optimizers:
            guarded = partial(self._update, optimizer.step)
            vars(guarded).update(getattr(optimizer.step, "__dict__", {}))  # A scheduler looks for its mark.
            self.cleanup.enter_context(patch.object(optimizer, "step", guarded))
        self._switch_optimizers("train")
        self._loop = self.cleanup.enter_context(closing(self.observer.steps(self)))
        return self._steps()

    def evaluate(
        self,
        data: Any,
        loss: Callable[[Any], Any],
        *,
        name: str = "",
        collate: Any = None,
        embed: Any = None,
        raw: bool = False,
    ) -> dict[str, float]:
        tally = Tally()
        with self._evaluating(raw=raw):
            batches = self.samples.of_evaluation(self._plan.cut_evaluation(data), collate)
            for batch in self.passes(batches, Pass(tally), 0, "evaluation", embed):
                assert self.running
                tally.add_loss(loss(batch), self.running.size)
        means = {f"{name}/{key}" if name else key: mean for key, mean in tally.means().items()}
        self._note_evaluation(means)
        return {key: mean.value for key, mean in means.items()}

    def collect(
        self, data: Any, function: Callable[[Any], Any], *, collate: Any = None, into: Any = None, raw: bool = False
    ) -> Any:
        tally = Tally()
        with self._evaluating(raw=raw):
            batches = self.samples.of_evaluation(self._plan.cut_evaluation(data), collate)
            passes = self.passes(batches, Pass(tally), 0, "evaluation", None)
            parts = [outputs.output_of(function, batch) for batch in passes]
            self._note_evaluation(tally.means())
            return outputs.join(parts) if into is None else _fold(parts, into, self.config.seed)

    def log(self, metrics: Mapping[str, Any], *, weight: Any = None) -> None:
        if self.running:
            self.running.tally.add_means(metrics, self.running.size if weight is None else weight)
        else:
            note = self.current.logged.update if self.current and not self._left else self._note_evaluation
            note({name: number(value) for name, value in metrics.items()})

    def log_text(self, name: str, text: Any) -> None:
        """Text and images are not compared."""

    def log_image(self, name: str, image: Any) -> None:
        pass

    def stop(self) -> None:
        self.stopped = True

    # The rest is for the check.

    def run(self, function: Callable[[Any], object]) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        seed_for_models(self.config.seed)
        with suppress(Halt), self.cleanup:
            self.cleanup.callback(_current.reset, _current.set(cast(Any, self)))
            self.cleanup.enter_context(patch.object(Tensor, "full_tensor", Tensor.clone, create=True))
            function(self)
            self._leave()

    def call_evaluation(self) -> None:
        if self._evaluation:
            seed_all(self.config.seed, self.step, 0, "after a step")
            self._evaluation()

    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0) if self.optimizers else 0.0

    def upload(self, batch: Any) -> Any:
        return Uploader(self.device)(batch)

    def passes(self, batches: list[Batch], running: Pass, step: int, purpose: str, embed: Any) -> Iterator[Any]:
        """Yield each micro-batch inside its pass, or with `embed` the joined outputs of a step's worth of them."""
        seed, count = self.config.seed, self.config.micro_batches if embed else 1
        for first in range(0, len(batches), count):
            group, embedded = batches[first : first + count], []
            with self.one_pass(running):
                for index, batch in enumerate(group, first):
                    running.size = batch.size
                    seed_all(seed, step, index, purpose)
                    if embed:
                        embedded.append(embed(self.upload(map_tensors(batch.content, Tensor.clone))))
                    else:
                        yield self.upload(map_tensors(batch.content, Tensor.clone))
                    if index == 0:
                        self.observer.after_first_micro_batch()
                if embed:
                    sizes = [batch.size for batch in group]
                    running.size = sum(sizes)
                    seed_all(seed, step, first // count, f"{purpose} loss")
                    yield join(embedded, sizes)

    @contextmanager
    def one_pass(self, running: Pass, *, rounded: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(patch.object(self, "running", running))
            for each in self._bf16 if rounded else ():
                stack.enter_context(each.one_pass())
            yield

    def _steps(self) -> Iterator["PlainStep"]:
        for step in self._loop:
            try:
                yield step
            except GeneratorExit:
                self._left = self.stopped = True
                raise
        raise Halt

    def _leave(self) -> None:
        """Let the observer see the end of the step in which the function has left its loop."""
        if self._left:
            self._left = False
            next(self._loop, None)
            raise Halt

    @contextmanager
    def _evaluating(self, *, raw: bool) -> Iterator[None]:
        self._leave()
        put_back, step = self._generators(), self.current
        trained = self.step or (step and step.rate is not None)  # Some cannot switch before that.
        if trained:
            self._switch_optimizers("eval")
        weights = nullcontext() if raw else self.average.applied(ahead=bool(step and step.walks and not step.skipped))
        with weights, plain_model.evaluating(self.model), torch.no_grad():
            yield
        if trained:
            self._switch_optimizers("train")
        put_back()

    def _note_evaluation(self, metrics: Mapping[str, Mean | float]) -> None:
        self.evaluated |= {self.prefix + name: value for name, value in metrics.items()}

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = self.current
        assert step
        if step.rate is None:
            step.rate = self.learning_rate()
        if not step.skipped:
            return update(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        return closure() if closure else None

    def _switch_optimizers(self, mode: str) -> None:
        for optimizer in filter(has_modes, self.optimizers):
            getattr(optimizer, mode)()

    def _generators(self) -> Callable[[], None]:
        return remember_generators(cuda=self.device.type == "cuda")


class PlainStep:
    number: int
    skipped: bool

    def __init__(self, job: PlainJob) -> None:
        """Begin the job's next step."""
        self.job = job
        self.number = job.step + 1
        self.skipped = False
        self.batches = job.samples.of_step(job.step)
        self.walks: list[dict[str, float]] = []
        self.logged: dict[str, Any] = {}
        self.rate: float | None = None  # At the first update.
        self.embed: Any = None  # Of the present walk.
        self._reached: list[Tensor] = []
        self._divisor = 0.0  # What its gradients have been divided by already.
        job.current = self
        seed_all(job.config.seed, job.step, 0, "step")

    @property
    def epoch(self) -> int:
        return self.job.samples.epoch_after(self.number - 1)

    @property
    def metrics(self) -> dict[str, float]:
        metrics = {name: value for walk in self.walks for name, value in walk.items()}
        if len(trained := [walk for walk in self.walks if "loss" in walk]) > 1:
            metrics["loss"] = sum(walk["loss"] for walk in trained)
            metrics["grad_norm"] = math.hypot(*(walk["grad_norm"] for walk in trained))
            metrics |= {f"loss/{count}": walk["loss"] for count, walk in enumerate(trained, 1)}
        return metrics

    def __iter__(self) -> Iterator[Any]:
        return self.whole(None)

    def whole(self, embed: Any) -> Iterator[Any]:
        self.embed = embed
        return self.job.cleanup.enter_context(closing(self._walk()))

    def backward(self, loss: Any) -> None:
        assert self.job.running
        self.job.running.backward(loss)

    def clip_grad_norm(self, max_norm: float, parameters: Any = None) -> float:
        given = [parameters] if isinstance(parameters, Tensor) else self._reached if parameters is None else parameters
        return _clip([local(p.grad) for p in dict.fromkeys(given) if p.grad is not None], max_norm)

    # The rest is for the check.

    def end(self) -> None:
        self.job.current = None
        self.job.step += bool(self.walks)
        if self.walks and not self.skipped:
            self.job.average.update()

    def _walk(self) -> Generator[Any, None, None]:
        job, count, trains = self.job, len(self.walks), torch.is_grad_enabled()
        earlier = {p: p.grad for p in job.model.parameters() if p.grad is not None}
        job.model.zero_grad()
        yield from job.observer.before_walk(self)
        put_back, tally = plain_model.remember_buffers(job.model), Tally()
        purpose, self._divisor = f"forward {count}" if count else "forward", 0.0
        yield from job.passes(self.batches, Pass(tally, self._backward), job.step, purpose, self.embed)

        means, gradients = tally.means(), list(plain_model.gradients(job.model).values())
        if trains:
            _scale(gradients, self._divisor / tally.weight if tally.weight else math.nan)
            total = _clip(gradients, job.config.max_grad_norm or math.inf) if tally.weight else math.nan
            means["grad_norm"] = Mean([total], 1)
            self.skipped |= not (math.isfinite(total) and math.isfinite(means["loss"].value))
        if self.skipped:
            put_back()
            for gradient in gradients:
                gradient.zero_()
        self.walks.append(job.observer.after_walk(self, means))
        self._reached = [p for p in job.model.parameters() if p.grad is not None]
        job.average.include(self._reached)
        for parameter, gradient in earlier.items():
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        seed_all(job.config.seed, job.step, count, "update")

    def _backward(self, loss: Any) -> None:
        """As by hand: a mean takes its share of the step at once, and sums are divided at the end."""
        running, is_mean = self.job.running, isinstance(loss, Tensor)
        assert running
        if not self._divisor:
            self._divisor = sum(batch.size for batch in self.batches) if is_mean else 1
            # A power of two rounds as the workers do, which matters where terms in 16 bits cancel. Hooks need the
            # true scale, and nothing public lists them.
            if not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in self.job.model.parameters()):
                self._divisor = 2 ** round(math.log2(self._divisor))
        (loss.float() * (running.size / self._divisor) if is_mean else loss[0] / self._divisor).backward()
        running.tally.add_loss(loss, running.size)


def _fold(parts: list[Any], metric: Any, seed: int) -> Any:
    modules = metric.modules() if isinstance(metric, nn.Module) else [metric]
    device = next((module.device for module in modules if hasattr(module, "device")), "cpu")
    reset = getattr(metric, "reset", lambda: None)
    reset()
    for index, part in enumerate(map_tensors(parts, lambda tensor: tensor.to(device))):
        seed_all(seed, 0, index, "metric")
        if isinstance(part, dict):
            metric.update(**part)
        else:
            metric.update(*part if isinstance(part, tuple) else [part])
    seed_all(seed, 0, len(parts), "metric")
    value = map_tensors(metric.compute(), lambda tensor: tensor.to("cpu", copy=True))
    reset()
    return value


def _clip(gradients: list[Tensor], limit: float) -> float:
    """As torch's `clip_grad_norm_`, with the norm in float64."""
    total = math.hypot(*map(norm, gradients))
    if total + 1e-6 > limit:
        _scale(gradients, limit / (total + 1e-6))
    return total


def _scale(gradients: list[Tensor], factor: float) -> None:
    for gradient in gradients:
        gradient.mul_(factor)
