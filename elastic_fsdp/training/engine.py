"""One rank's model, optimizers and data. All ranks call each method together."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.checkpoint.format.manifest import dotted
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.state import Key, finish_model, model_state
from elastic_fsdp.config import Config
from elastic_fsdp.data.build import Datasets, build_datasets
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.distributed.mesh import (
    connect,
    data_parallel_group,
    data_parallel_rank,
    data_parallel_size,
    global_rank,
)
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.text import listing
from elastic_fsdp.training import exact
from elastic_fsdp.training.extras import build_extras, extras_state
from elastic_fsdp.training.gpu_memory import Footprint, check_fit, explaining_shortage
from elastic_fsdp.training.model import meta_init
from elastic_fsdp.training.model.factory import NeedsCuda, build_model, without_cuda
from elastic_fsdp.training.model.sharding import PreparedModel, shard
from elastic_fsdp.training.model.warm_start import describe_export, load_sources
from elastic_fsdp.training.module_state import ModuleState
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.probe import Verdicts
from elastic_fsdp.training.restore import STATE_VERSION, restore
from elastic_fsdp.training.step import StepResult, StepRunner


@dataclass(frozen=True)
class Supplies:
    """What an engine gets from a process that outlives it, and would otherwise build itself."""

    datasets: Datasets
    build_model: Callable[..., PreparedModel]  # It takes `blank`: whether the parameters may come without values.
    blank: bool  # Whether they may at first. It is the same on all ranks.
    verdicts: Verdicts


class Engine:
    """The constructor does all that can be done before the GPU is free and the checkpoint is known."""

    def __init__(
        self,
        recipe: Recipe,
        config: Config,
        device_type: str,
        *,
        local_rank: int = 0,
        local_world: int = 1,
        notify: Callable[[str], None],
        supplies: Supplies | None = None,
    ) -> None:
        """With `supplies`, the model is left to `activate`."""
        self.step = 0  # Steps completed.
        self._recipe = recipe
        self._config = config
        self._notify = notify
        self._build_model = functools.partial(build_model, recipe, config, local_rank, local_world, notify)
        self._supplies = supplies
        self._extras: dict[str, Any] | None = None
        self._prepared: PreparedModel | None = None
        self._active = False
        self._footprint: Footprint | None = None
        # The loader forks, so it comes while the process is still small.
        data = supplies.datasets if supplies else build_datasets(recipe, config.seed)
        rank, world = data_parallel_rank(), data_parallel_size()
        self.loader = Loader(data.train, recipe.collate, config, rank=rank, world=world, terms=data.terms)
        self._eval_sets = data.evaluation
        if supplies:
            exact.choose_kernels(config, device_type)
            return
        try:
            exact.choose_kernels(config, device_type)
            if device_type == "cpu":
                self.activate(torch.device("cpu"))
            else:
                with suppress(NeedsCuda), without_cuda():
                    self._prepared = self._build_model()
        except BaseException:
            self.close()
            raise

    @property
    def has_eval(self) -> bool:
        return self._recipe.eval_data is not None

    @property
    def exact(self) -> bool:
        """Whether the weights are bit-identical at every world size. What a pass does can end that."""
        return self._ordered and not self._modules.findings.obstacles

    def activate(self, device: torch.device) -> None:
        """Shard the model and build the optimizers. On the CPU, the constructor has done so."""
        if self._active:
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
            connect(data_parallel_group())
        with explaining_shortage(None, self._config):
            self._build(device, blank=bool(self._supplies and self._supplies.blank))
            if self._supplies and self._supplies.blank and self._optimizers.read_weights:
                # What the recipe has worked out from them must be the same as in any other generation.
                del self.model, self._sharded, self._modules, self._optimizers
                self._build(device, blank=False)
        recipe, config, sharded = self._recipe, self._config, self._sharded
        if device.type == "cuda":
            self._footprint = Footprint.of(sharded, self._optimizers, config)
            check_fit(self._footprint, config, device, self._notify)
        self._ordered = exact.decide_exact(config, sharded, self._optimizers.inexact(), self._notify)
        self._runner = StepRunner(sharded, self._modules, self._optimizers, recipe, config, ordered=self._ordered)
        with torch.no_grad():
            for parameter in {(p.shape, p.dtype): p for p in sharded.parameters.values()}.values():
                # A restore's operations, so that DTensor has cached their sharding before training pauses for one.
                torch.empty_like(parameter.copy_(parameter), dtype=parameter.dtype)
        self._active = True

    def initialize(self) -> None:
        """Start a new run."""
        state = model_state(self.model)
        loaded = load_sources(self._sharded, state, self._optimizers, self._config, self._notify)
        meta_init.initialize(self._sharded, [state[name] for name in loaded], self._recipe, self._config.seed)
        if loaded:
            finish_model(self.model, state)
        self._optimizers.start(new_weights=bool(loaded or self._sharded.uninitialized))
        self.step = 0
        self.loader.seek(0, Position())
        self._build_extras()
        for key, value in self.state().items():
            if not isinstance(value, torch.Tensor | values.Owned):
                values.dump(dotted(key), value)  # What cannot be saved is refused now, not at the first save.

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint. If it turns out to be damaged, another may be tried."""
        parts = (self._sharded, self._modules, self._optimizers, self.loader, self._build_extras)
        with explaining_shortage(None, self._config):
            self.step, conditions = restore(checkpoint, self._recipe, self._config, *parts, self._notify)
        if self.exact:
            exact.report_changes(conditions, exact.conditions(self._config, self._sharded.device), self._notify)

    def train_step(self, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]) -> StepResult:
        """Run one step. What `poll` returns comes back in the result's `votes`, summed over the ranks."""
        with explaining_shortage(self._footprint, self._config):
            result = self._runner.train(self.step, self.loader.next_step(), poll, before_update)
            self.step += 1
            self._runner.after_step(self._extras or {}, self.step)
        return result

    def evaluate(self) -> dict[str, float]:
        """The metrics of a named set are called SET/NAME."""
        metrics: dict[str, float] = {}
        with explaining_shortage(self._footprint, self._config), self._optimizers.evaluating():
            for name, dataset in self._eval_sets.items():
                found = self._runner.evaluate(self.loader.eval_batches(dataset))
                metrics |= {f"{name}/{key}" if name else key: value for key, value in found.items()}
        return metrics

    def state(self) -> dict[Key, Any]:
        """Everything that a checkpoint holds, as live tensors. It is collective."""
        model = model_state(self.model)
        # The first rank writes all buffers. One that a pass resizes may have another shape on the others.
        left_out = {id(buffer) for buffer in self.model.buffers() if type(buffer) is torch.Tensor and global_rank()}
        state: dict[Key, Any] = {("model", name): value for name, value in model.items() if id(value) not in left_out}
        state |= self._modules.state(model)
        if self._sharded.device.type == "cuda":
            # The next forward pass changes buffers while a side stream may still be copying the state.
            copies = {id(buffer): buffer.clone() for buffer in self._modules.buffers.live}
            state = {key: copies.get(id(value), value) for key, value in state.items()}
        state |= self._optimizers.state(state) | extras_state(self._extras or {})
        state["step",] = self.step
        conditions = exact.conditions(self._config, self._sharded.device)
        position = self.loader.position.to_state()
        state["engine",] = {"version": STATE_VERSION, "position": position, "conditions": conditions}
        state |= {("lanes", lane): values.Owned(list(place)) for lane, place in self.loader.own_lanes().items()}
        if self._export:
            state["export", "hf"] = self._export
        return state

    def close(self) -> None:
        self.loader.close()

    def parts(self) -> dict[str, list[Any]]:
        """By kind, what has been built that the user's code could keep a reference to."""
        parts: dict[str, list[Any]] = {"model": [], "extras": list((self._extras or {}).values())}
        if sharded := getattr(self, "_sharded", None):
            parts["model"] = [*sharded.root.modules(), *sharded.parameters.values()]
            parts["device mesh"] = [sharded.mesh]
        if optimizers := getattr(self, "_optimizers", None):
            parts["optimizer"] = optimizers.optimizers
        return parts

    def _build(self, device: torch.device, *, blank: bool) -> None:
        recipe, config = self._recipe, self._config
        prepared = self._supplies.build_model(blank=blank) if self._supplies else self._prepared or self._build_model()
        self._prepared = None
        self.model = prepared.model
        self._export = describe_export(self.model)
        self._sharded = sharded = shard(prepared, recipe, config, device, self._notify)
        self._modules = ModuleState(sharded, self._checked_model_state(), recipe, config, self._notify)
        known = self._supplies.verdicts if self._supplies else None
        self._optimizers = Optimizers(recipe, sharded, config.seed, self._notify, exact=bool(config.exact), known=known)

    def _checked_model_state(self) -> dict[str, Any]:
        state = model_state(self.model)
        saved = {id(value) for value in state.values()}
        trained = {name: p for name, p in self._sharded.parameters.items() if p.requires_grad}
        if lost := [name for name, p in trained.items() if id(p) not in saved and name not in state]:
            raise RecipeError(f"the model's state_dict() leaves out {listing(lost)}, so their training would be lost")
        return state

    def _build_extras(self) -> dict[str, Any]:
        if self._extras is None:
            with self._modules.shards.running():
                self._extras = build_extras(self._recipe.extras, self.model, self._config.seed)
            self._modules.mark_built()
        return self._extras
