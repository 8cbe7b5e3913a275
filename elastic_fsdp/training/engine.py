"""One rank's models, optimizers and data. All ranks call each method together."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from elastic_fsdp.checkpoint.conversion.layout import record_rules
from elastic_fsdp.checkpoint.export.at_finish import check_models
from elastic_fsdp.checkpoint.export.description import describe_export, keep_originals, note_original
from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.checkpoint.format.manifest import dotted
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.selection import MODELS
from elastic_fsdp.checkpoint.state import Key, Stored, model_state
from elastic_fsdp.config import Config
from elastic_fsdp.data.feeds import Collate
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.mesh import (
    connect,
    data_parallel_group,
    data_parallel_rank,
    data_parallel_size,
    global_rank,
)
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training import exact
from elastic_fsdp.training.average import WeightAverage
from elastic_fsdp.training.decisions import EarlyStop
from elastic_fsdp.training.extras import extras_state
from elastic_fsdp.training.gpu_memory import Footprint, check_fit, explaining_shortage
from elastic_fsdp.training.model.blocks import Blueprint
from elastic_fsdp.training.model.sharding import PreparedModel, ShardedModel, shard
from elastic_fsdp.training.model.warm_start import WarmStart
from elastic_fsdp.training.module_state import ModuleState
from elastic_fsdp.training.optim.accumulation import Accumulation
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.factory import Construction
from elastic_fsdp.training.optim.probe import Verdicts
from elastic_fsdp.training.optim.schedule import Schedule
from elastic_fsdp.training.passes.explain import explained
from elastic_fsdp.training.passes.order_check import OrderCheck
from elastic_fsdp.training.reports import Evaluated
from elastic_fsdp.training.restore import STATE_VERSION, restore
from elastic_fsdp.training.runner import StepRunner
from elastic_fsdp.training.step import Step, StepParts, StepResult, Watch


class Engine:
    """It is built in this order: `add_model` for each model, `join_models`, `add_optimizers`, and `initialize` or
    `restore`. `open_data` may come at any time before the last.
    """

    loader: Loader
    sharded: ShardedModel
    optimizers: Optimizers
    runner: StepRunner
    average: WeightAverage

    def __init__(
        self,
        config: Config,
        device: torch.device,
        *,
        local_rank: int = 0,
        local_world: int = 1,
        notify: Callable[[str], None],
        verdicts: Verdicts | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self.local_rank = local_rank
        self.local_world = local_world
        self.notify = notify
        self.step = 0  # Steps completed.
        self.current: Step | None = None
        self.stopping = False  # Whether the loop has asked for the run to end before `config.steps`.
        self.early_stop = EarlyStop(config, notify)
        self.trains = True  # Otherwise it only evaluates a checkpoint.
        self.models: dict[str, ShardedModel] = {}
        self.warm_start = WarmStart(config, notify)
        self.build_extras: Callable[[], dict[str, Any]] = dict  # It is called once the weights have their values.
        self.extras: dict[str, Any] = {}
        self.evaluation: Callable[[], object] | None = None  # What `eval_every` asks for.
        self.eval_set = ""  # The name of the set that `Recipe.evaluate` is at.
        self.watch = Watch()
        self._verdicts = verdicts
        self._before_update: Callable[[], None] = lambda: None
        self._filled = 0  # The number of models that have their initial values.
        self._exports: dict[str, Any] = {}
        self._has_extras = False
        self._evaluations: dict[int, Evaluated] = {}  # By step, those that have not been taken.
        self._footprint: Footprint | None = None
        exact.choose_kernels(config, device.type)

    @property
    def model(self) -> nn.Module:
        return self.sharded.model

    @functools.cached_property
    def order_check(self) -> OrderCheck:
        return OrderCheck(self.device, compiled=self.config.compile)

    @property
    def has_eval(self) -> bool:
        return self.evaluation is not None

    @property
    def finished(self) -> bool:
        return self.stopping or self.early_stop.over or self.step >= self.config.steps

    @property
    def exact(self) -> bool:
        """Whether the weights are bit-identical at every world size. What a pass does can end that."""
        return self.runner.ordered and not self._modules.findings.obstacles

    def open_data(self, data: Any, collate: Collate | None, terms: Terms) -> None:
        """The loader forks, so it is cheapest while the process is still small."""
        rank, world = data_parallel_rank(), data_parallel_size()
        self.loader = Loader(data, collate, self.config, rank=rank, world=world, terms=terms)

    def connect(self) -> None:
        """Take the GPU, before any model does."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            connect(data_parallel_group())

    def add_model(self, name: str, prepared: PreparedModel, blueprint: Blueprint) -> None:
        mesh = next((model.mesh for model in self.models.values()), None)
        self._exports[name] = describe_export(prepared.model)  # Sharding may change a model's config.
        self.models[name] = shard(prepared, blueprint, self.config, self.device, self.notify, mesh)

    def fill_models(self) -> None:
        """Give the models that have been added their initial values. Otherwise only `initialize` does."""
        for name in list(self.models)[self._filled :]:
            record_rules(self._exports[name], self.warm_start.fill(self.models[name], name, self._filled))
            self.models[name] = replace(self.models[name], uninitialized=frozenset())
            self._filled += 1

    def forget_models(self) -> None:
        self.models, self._filled = {}, 0
        for name in ("sharded", "_modules", "optimizers", "runner", "average", "_parts"):
            vars(self).pop(name, None)

    def join_models(self) -> None:
        check_models(self.config, {name: self._exports[name] for name in self.models})
        self.sharded = ShardedModel.join(self.models)
        self._modules = ModuleState(self.sharded, self._checked_model_state(), self.config, self.notify)
        self.average = WeightAverage(self.sharded, self.config.weight_average)

    def add_optimizers(
        self,
        optimizers: list[Any],
        schedule_of: Callable[[Any], Schedule | None],
        construction: Construction | None = None,
        flops: Callable[[Any], float] | None = None,
    ) -> None:
        config, sharded, notify = self.config, self.sharded, self.notify
        options: dict[str, Any] = {"exact": bool(config.exact), "known": self._verdicts, "construction": construction}
        self.optimizers = Optimizers(optimizers, schedule_of, sharded, config.seed, notify, **options)
        if self.device.type == "cuda" and self.trains:
            self._footprint = Footprint.of(sharded, self.optimizers, config)
            check_fit(self._footprint, config, self.device, notify)
        ordered = exact.decide_exact(config, sharded, self.optimizers.inexact(), notify)
        self.runner = StepRunner(sharded, self._modules, config, self.order_check, ordered, flops)
        with torch.no_grad():
            for parameter in {(p.shape, p.dtype): p for p in sharded.parameters.values()}.values():
                # A restore's operations, so that DTensor has cached their sharding before training pauses for one.
                torch.empty_like(parameter.copy_(parameter), dtype=parameter.dtype)

    def initialize(self) -> None:
        """Start a new run."""
        filled_late = self._filled < len(self.models)
        self.fill_models()
        self.warm_start.finish(self.sharded, list(self.models), self.optimizers)
        for name in filter(self._exports.get, self.models if global_rank() == 0 else ()):  # Its values are stored.
            source, names = self.warm_start.sources.get(name), self.models[name].parameters
            note_original(self._exports[name], source, names, trust=self.config.trust_pickles)
        self.optimizers.start(new_weights=filled_late and self.warm_start.changed_weights)
        self.step = 0
        self.loader.seek(0, Position())
        self._extras_once()
        for key, value in self.state().items():
            if not isinstance(value, torch.Tensor | values.Owned):
                values.dump(dotted(key), value)  # What cannot be saved is refused now, not at the first save.

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint. If it turns out to be damaged, another may be tried."""
        parts = (self.sharded, self._modules, self.optimizers, self.loader, self._extras_once)
        self.step, record = restore(checkpoint, self.config, *parts, self.notify, trains=self.trains)
        self.average.restore(Stored.of(checkpoint))
        keep_originals({name: self._exports[name] for name in self.models}, checkpoint)
        if self.trains:
            self.early_stop.load(record)
        if self.exact:
            exact.report_changes(record["conditions"], exact.conditions(self.config, self.device), self.notify)

    def begin_step(self, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]) -> Step:
        """What `poll` returns comes back in the result's `votes`, summed over the ranks."""
        if not hasattr(self, "_parts"):
            accumulation = Accumulation(self.sharded.parameters)
            self._parts = StepParts(self.runner, self.optimizers, self.loader, accumulation, self.average, self.watch)
        self._before_update = before_update
        self.current = Step(self._parts, self.step + 1, poll, before_update)
        return self.current

    def end_step(self) -> StepResult | None:
        """None for a step at whose beginning the loop has stopped."""
        assert self.current
        result = self.current._result(may_be_empty=self.stopping)
        self.optimizers.refuse_eval_mode()
        self.drop_step()
        self.step += result is not None
        if result and not result.skipped:
            self.average.update()
        return result

    def drop_step(self) -> None:
        if self.current:
            self.current._close()
        self.current = None

    @contextmanager
    def evaluation_weights(self, *, raw: bool) -> Iterator[None]:
        """Give the models the weights that an export would have now. It is collective."""
        self._before_update()
        ahead = bool(self.current and self.current._walks and not self.current.skipped)
        with self.optimizers.evaluating(), nullcontext() if raw else self.average.applied(ahead=ahead):
            yield

    def evaluate(self) -> dict[str, float]:
        """Run `evaluation`, and return what it has logged on rank 0, without the prefix `eval/`."""
        assert self.evaluation
        self.evaluation()
        own = self._evaluations.get(self.step)
        logged = all_gather_object(own.metrics if own and global_rank() == 0 else {})[0]
        return {name.removeprefix("eval/"): value for name, value in logged.items()}

    def note_evaluation(self, metrics: Mapping[str, float], began: float | None = None) -> None:
        """Log metrics of the weights as they are now. Their evaluation `began` at this `time.perf_counter()`."""
        step = self.step + bool(self.current and self.current._walks)
        before = self._evaluations.get(step, Evaluated(step, {}, 0.0))
        seconds = before.seconds + (0.0 if began is None else time.perf_counter() - began)
        self._evaluations[step] = Evaluated(
            step, before.metrics | {f"eval/{self.in_set(k)}": v for k, v in metrics.items()}, seconds
        )

    def in_set(self, name: str) -> str:
        return f"{self.eval_set}/{name}" if self.eval_set and name and isinstance(name, str) else name

    @property
    def seconds_evaluated(self) -> float:
        """In the evaluations that have not been taken."""
        return sum(each.seconds for each in self._evaluations.values())

    def take_evaluations(self) -> list[Evaluated]:
        taken, self._evaluations = list(self._evaluations.values()), {}
        return taken

    def state(self) -> dict[Key, Any]:
        """Everything that a checkpoint holds, as live tensors. It is collective."""
        model = model_state(self.model)
        # The first rank writes all buffers. One that a pass resizes may have another shape on the others.
        left_out = {id(buffer) for buffer in self.model.buffers() if type(buffer) is torch.Tensor and global_rank()}
        state: dict[Key, Any] = {("model", name): value for name, value in model.items() if id(value) not in left_out}
        state |= self._modules.state(model)
        if self.device.type == "cuda":
            # The next forward pass changes buffers while a side stream may still be copying the state.
            copies = {id(buffer): buffer.clone() for buffer in self._modules.buffers.live}
            state = {key: copies.get(id(value), value) for key, value in state.items()}
        state |= self.optimizers.state(state) | self.average.state(model) | extras_state(self.extras)
        state["step",] = self.step
        conditions = exact.conditions(self.config, self.device)
        position = self.loader.position.to_state()
        state["engine",] = {"version": STATE_VERSION, "position": position, "conditions": conditions}
        state["engine",] |= self.early_stop.state()
        state |= {("lanes", lane): values.Owned(list(place)) for lane, place in self.loader.own_lanes().items()}
        several = len(self.models) > 1
        state |= {MODELS: list(self.models)} if several else {}
        for name in filter(self._exports.get, self.models):
            state[("export", "hf", name) if several else ("export", "hf")] = self._exports[name]
        return state

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Add the cause and the way out to those errors of torch's that have a known one."""
        with (
            explaining_shortage(lambda: self._footprint if hasattr(self, "_parts") else None, self.config),
            explained(),
        ):
            yield

    def close(self) -> None:
        self.drop_step()
        if hasattr(self, "loader"):
            self.loader.close()

    def parts(self) -> dict[str, list[Any]]:
        """By kind, what has been built that the user's code could keep a reference to."""
        parts: dict[str, list[Any]] = {"model": [], "extras": list(self.extras.values())}
        for sharded in self.models.values():
            parts["model"] += [*sharded.roots[0].modules(), *sharded.parameters.values()]
            parts["device mesh"] = [sharded.mesh]
        if hasattr(self, "optimizers"):
            parts["optimizer"] = self.optimizers.optimizers
        return parts

    def _checked_model_state(self) -> dict[str, Any]:
        state = model_state(self.model)
        saved = {id(value) for value in state.values()}
        trained = {name: p for name, p in self.sharded.parameters.items() if p.requires_grad}
        if lost := [name for name, p in trained.items() if id(p) not in saved and name not in state]:
            raise RecipeError(f"the model's state_dict() leaves out {listing(lost)}, so their training would be lost")
        return state

    def _extras_once(self) -> dict[str, Any]:
        if not self._has_extras:
            with self.runner.on_shards():
                self.extras = self.build_extras()
            self._modules.mark_built()
            self._has_extras = True
        return self.extras
