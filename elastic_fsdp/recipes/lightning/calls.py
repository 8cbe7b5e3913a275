"""Calls a module's hooks and steps, and answers what they call in turn, so that all workers stay alike."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes.lightning import hooks
from elastic_fsdp.recipes.lightning.effects import Accumulators, Effects, arrived, portable
from elastic_fsdp.recipes.lightning.logs import Entry, Logger, Tally, number, reduction_of
from elastic_fsdp.recipes.lightning.manual import Action, Recorder, parameters_of, refuse
from elastic_fsdp.recipes.lightning.trainer import StandIn, Trainer
from elastic_fsdp.training.batches import map_tensors
from elastic_fsdp.training.job import Job
from elastic_fsdp.training.passes.order_check import Stop

_IN_A_STEP = ("training_step", "on_before_optimizer_step", "optimizer_step", "on_train_batch_end")
_TAKEN = ("loss", "lr", "grad_norm")


@dataclass
class _Call:
    name: str
    batch: Any  # None outside a pass.
    size: int = 1
    suffix: str = ""
    effects: Effects = field(default_factory=Effects)


class Calls:
    def __init__(self, module: Any, trainer: Trainer, job: Job) -> None:
        self.overridden = hooks.overridden(module)
        self.recorder: Recorder | None = None
        self.step: Any = None
        self.of_step, self.of_epoch, self.of_validation = Tally("step"), Tally("epoch"), Tally("epoch")
        self.logged_metrics: list[str] = []  # The paths of those that the epoch's end resets.
        self._validated_metrics: list[str] = []
        self._module = module
        self._trainer = trainer
        self._job = job
        self._engine = getattr(job, "_engine", None)  # The plain loop of a check has none.
        self._accumulators = Accumulators(module)
        self._call: _Call | None = None
        self._said: set[str] = set()
        self._batch_size = hooks.library(module, "utilities.data").extract_batch_size

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Replace the methods that reach into a Trainer's private parts. A user's override still comes before them."""
        module, trainer = self._module, self._trainer
        trainer.strategy = Strategy(self, self._job)
        trainer.logger = Logger(self._log, lambda: self._running().effects)
        for each in self._accumulators.owners.values():
            each.trainer, each._device = trainer, self._job.device  # Only `to` would set the device otherwise.
        methods = {
            "log": staticmethod(self._log),
            "optimizers": staticmethod(self._optimizers),
            "toggle_optimizer": staticmethod(lambda optimizer: self._toggle(self.number_of(optimizer))),
            "untoggle_optimizer": staticmethod(lambda optimizer: self._toggle(None)),
        }
        with (
            patch.multiple(hooks.base_of(module), **methods),  # type: ignore[call-overload]
            patch.object(hooks.library(module, "utilities").rank_zero_only, "rank", self._job.rank),
        ):
            yield

    def hook(self, name: str, *arguments: Any, size: int = 1, **options: Any) -> None:
        """Call it on all workers, outside a pass. What rank 0 logs there counts."""
        if name not in self.overridden:
            getattr(self._module, name)(*arguments, **options)
            return
        runner = getattr(self._engine, "runner", None)
        seldom = runner and ("epoch" in name or "validation" in name or name == "on_train_end")
        if runner and seldom:
            runner.allow_parts()
        with self._job._untimed() if seldom else nullcontext():
            with self._calling(_Call(name, None, size)) as effects, _WholeNumbers():
                getattr(self._module, name)(*arguments, **options)
            if runner:  # A rank that has called the model alone is named.
                runner.order_check.reach(Stop(f"finished {name}"))
        self.apply(all_gather_object(portable(effects) if self._job.rank == 0 else None)[0])

    @contextmanager
    def micro_batch(self, name: str, batch: Any, suffix: str = "") -> Iterator[Effects]:
        with (
            self._calling(_Call(name, batch, 0, suffix)) as effects,
            self._accumulators.taking(effects, validating=self._trainer.validating),
        ):
            yield effects

    def apply(self, effects: Effects) -> None:
        """Do what a micro-batch or a hook has done, on any worker."""
        trainer, effects = self._trainer, arrived(effects, self._job.device)
        self._accumulators.apply(effects)
        trainer.should_stop |= effects.should_stop
        for notice in effects.notices:
            self.notify(notice)
        for method, name, sample in effects.samples:
            getattr(self._job, method)(name, sample)
        for entry in effects.entries:
            logged = self._validated_metrics if trainer.validating else self.logged_metrics
            logged += [entry.metric] if entry.metric and entry.metric not in logged else []
            if trainer.validating:
                self.of_validation.add(entry)
                continue
            if entry.on_epoch:
                self.of_epoch.add(entry)
            if entry.on_step and entry.value is not None:
                self.of_step.add(entry)
                trainer.latest.update(dict.fromkeys(entry.names("step"), entry.value))

    def results(self, tally: Tally) -> dict[str, float]:
        """The values to show, which are in `callback_metrics` from then on. A step has its last micro-batch's there."""
        shown = tally.results(self._accumulators.metrics, {} if tally is self.of_step else self._trainer.latest)
        if tally is self.of_validation:
            return shown
        return {f"module/{name}" if name in _TAKEN else name: value for name, value in shown.items()}

    def reset(self, tally: Tally) -> None:
        tally.rows = {}
        paths = self._validated_metrics if tally is self.of_validation else self.logged_metrics
        while paths:
            self._accumulators.metrics[paths.pop()].reset()

    def notify(self, text: str) -> None:
        if self._engine and text not in self._said:
            self._said.add(text)
            self._engine.notify(text)

    def number_of(self, optimizer: Any) -> int:
        optimizer = optimizer.optimizer if type(optimizer) is _Wrapped else optimizer
        return [each is optimizer for each in self._trainer.optimizers].index(True)

    def recording(self, what: str) -> Recorder:
        if self._module.automatic_optimization or not self.recorder:
            raise RecipeError(f"{what} belongs in the training_step of a module with automatic_optimization = False")
        return self.recorder

    def in_pass(self) -> Effects | None:
        return self._call.effects if self._call and self._call.batch is not None else None

    @contextmanager
    def _calling(self, call: _Call) -> Iterator[Effects]:
        outer, self._call, stopping = self._call, call, self._trainer.should_stop
        yield call.effects
        self._call = outer
        call.effects.should_stop, self._trainer.should_stop = self._trainer.should_stop, stopping

    def _running(self) -> _Call:
        if self._call is None:
            raise RecipeError("the module logs outside its steps and hooks, where Lightning does not allow it either")
        return self._call

    @torch.compiler.disable
    def _log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *_: Any,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        **__: Any,
    ) -> None:
        """Every value is reduced over all micro-batches, so the options about ranks have nothing left to choose."""
        call, reduction = self._running(), reduction_of(name, reduce_fx)
        in_step = call.name in (*_IN_A_STEP, "configure_gradient_clipping")
        on_step, on_epoch = in_step if on_step is None else on_step, not in_step if on_epoch is None else on_epoch
        if metric := self._accumulators.paths.get(id(value)):
            value = value._forward_cache if on_step else None  # What it has last returned, which Lightning reads too.
        elif isinstance(value, torch.nn.Module):
            raise RecipeError(f"self.log({name!r}) has a metric that is no attribute of the module; make it one")
        if not (call.size or batch_size or metric) and reduction == "mean" and (on_epoch or self._trainer.validating):
            call.size = self._batch_size(call.batch)
        value = None if metric and value is None else number(name, value)
        shown, suffix = logger is not False or prog_bar, call.suffix if add_dataloader_idx else ""
        weight = int(batch_size or (call.size if on_epoch else 1) or 1)
        call.effects.entries.append(Entry(name, value, metric, weight, reduction, on_step, on_epoch, shown, suffix))

    def _optimizers(self, use_pl_optimizer: bool = True) -> Any:
        optimizers = [_Wrapped(each) if use_pl_optimizer else each for each in self._trainer.optimizers]
        return optimizers[0] if len(optimizers) == 1 else optimizers

    def _toggle(self, number: int | None) -> None:
        recorder = self.recording("toggle_optimizer")
        if number is None and recorder.loss is None:
            refuse("untoggles an optimizer before manual_backward")
        recorder.toggled = number


class _Wrapped:
    """Stands for a `LightningOptimizer`, which passes for its optimizer and has it as an attribute."""

    def __init__(self, optimizer: Any) -> None:
        vars(self)["optimizer"] = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.optimizer)


class Strategy(StandIn):
    """That of one device. Outside a pass, every worker has the values of all micro-batches already."""

    __slots__ = ("_calls", "root_device")
    _called = "trainer.strategy"

    def __init__(self, calls: Calls, job: Job) -> None:
        self._calls = calls
        self.root_device = job.device

    def all_gather(self, tensor: Any, *_: Any, **__: Any) -> Any:
        if effects := self._calls.in_pass():
            effects.notices.append(
                "a step gathers or reduces across devices, which gives only its own micro-batch, as on one device. For "
                "more negatives, write a training function with a loss over the whole batch"
            )
        return tensor

    reduce = all_gather

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._calls.in_pass() else all_gather_object(obj)[src]

    def barrier(self, name: str | None = None) -> None:
        self.broadcast(None)

    def backward(self, loss: Tensor, _: None, *args: Any, retain_graph: bool = False, **kwargs: Any) -> None:
        if args or kwargs:
            refuse("gives manual_backward more than a loss")
        self._calls.recording("manual_backward").backward(loss)

    def clip_gradients(self, optimizer: Any, limit: float, algorithm: Any) -> None:
        calls = self._calls
        if calls.recorder:
            calls.recording("clip_gradients").note(Action("clip", calls.number_of(optimizer), (limit, algorithm)))
        elif limit > 0 and algorithm == "norm":
            calls.step.clip_grad_norm(limit, parameters_of(optimizer))
        elif limit > 0:
            torch.nn.utils.clip_grad_value_(parameters_of(optimizer), limit, foreach=False)


class _WholeNumbers(TorchFunctionMode):
    """Lets `torch.tensor` take a list of sharded tensors' norms, as Lightning's `grad_norm` gives it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor:
            args = map_tensors(args, lambda each: each.full_tensor() if isinstance(each, DTensor) else each)
        return func(*args, **(kwargs or {}))
