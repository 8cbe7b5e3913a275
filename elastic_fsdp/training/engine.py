"""One rank's model, optimizers and data. All ranks call each method together."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.checkpoint.format.manifest import dotted
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.state import (
    Key,
    Stored,
    differences,
    finish_model,
    is_extra_state,
    layout_of,
    model_state,
    read_model,
)
from elastic_fsdp.config import Config
from elastic_fsdp.data.fingerprint import build_dataset
from elastic_fsdp.data.loader import Loader, eval_batches
from elastic_fsdp.data.order import Position
from elastic_fsdp.distributed.collectives import raise_on_all_ranks
from elastic_fsdp.distributed.fqn import parameters
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import CheckpointError, RecipeError, ResumeMismatch
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.text import listing
from elastic_fsdp.training import exact
from elastic_fsdp.training.extras import build_extras, extras_state, read_extras
from elastic_fsdp.training.model import meta_init
from elastic_fsdp.training.model.buffers import Buffers
from elastic_fsdp.training.model.factory import NeedsCuda, build_model, call_factory, without_cuda
from elastic_fsdp.training.model.sharding import PreparedModel, shard, shrink
from elastic_fsdp.training.model.warm_start import describe_export, load_sources
from elastic_fsdp.training.optim.container import Optimizers
from elastic_fsdp.training.optim.probe import build_optimizers, try_sharded
from elastic_fsdp.training.step import StepRunner, StepResult

VERSION = 1
"""Of the entries that only the engine reads: schedules, extras and the position in the data."""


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
    ) -> None:
        self.step = 0
        """Steps completed."""
        self._recipe, self._config, self._notify = recipe, config, notify
        self._node = {"local_rank": local_rank, "local_world": local_world}
        self._loader_args: dict[str, Any] = {
            "collate": recipe.collate,
            "seed": config.seed,
            "micro_batch": config.micro_batch,
            "rank": dist.get_rank(),
            "world": dist.get_world_size(),
        }
        self._extras: dict[str, Any] | None = None
        self._prepared: PreparedModel | None = None
        self._active = False
        # The loader forks, so it comes while the process is still small.
        data = build_dataset(recipe.data, config.seed, "data")
        self.loader = Loader(
            data, shuffle=config.shuffle, global_batch=config.global_batch, processes=config.loaders, **self._loader_args
        )
        try:
            if recipe.eval_data is not None:
                self._eval_data = build_dataset(recipe.eval_data, config.seed, "eval_data")
            exact.choose_kernels(config, device_type)
            if device_type == "cpu":
                self.activate(torch.device("cpu"))
            else:
                with suppress(NeedsCuda), without_cuda():
                    self._prepared = self._build()
        except BaseException:
            self.close()
            raise

    @property
    def has_eval(self) -> bool:
        return self._recipe.eval_data is not None

    def activate(self, device: torch.device) -> None:
        """Shard the model and build the optimizers. On the CPU, the constructor has done so."""
        if self._active:
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        recipe, config = self._recipe, self._config
        built, self._prepared = self._prepared or self._build(), None
        self.model, self._device = built.model, device
        self._export = describe_export(self.model)
        self._sharded = shard(built, recipe, config, device, self._notify)
        self._named = parameters(self.model)
        self._buffers = Buffers(self.model, self._check_state())

        def optimizers() -> list[torch.optim.Optimizer]:
            seed_all(config.seed, 0, 0, "optimizer")
            return build_optimizers(recipe, self.model, self._named)

        trials = optimizers()
        self._fields = [try_sharded(trial) for trial in trials]
        self.exact = exact.decide_exact(config, self._sharded, trials, optimizers, self._notify)
        """Whether the weights are bit-identical at every world size."""
        del trials
        # Built last, so that a recipe that keeps a reference to its optimizer has the real one.
        self._optimizers = Optimizers(optimizers(), recipe.scheduler, self._named)
        self._runner = StepRunner(
            self._sharded, self._buffers, self._optimizers, recipe.loss, config, device, ordered=self.exact
        )
        with torch.no_grad():
            for parameter in {(p.shape, p.dtype): p for p in self._named.values()}.values():
                # What a restore will do, so that DTensor has worked out how before the pause.
                torch.empty_like(parameter.copy_(parameter), dtype=parameter.dtype)
        self._active = True

    def initialize(self) -> None:
        """Start a new run."""
        state = model_state(self.model)
        optimizers = dict(zip(self._optimizers.optimizers, self._fields, strict=True))
        loaded = load_sources(self.model, state, self._named, optimizers, self._config, self._notify)
        self._fill_uninitialized([state[name] for name in loaded])
        if loaded:
            finish_model(self.model, state)
        self.step = 0
        self.loader.seek(0, Position())
        self._build_extras()
        for key, value in self.state().items():
            if not isinstance(value, torch.Tensor):
                values.dump(dotted(key), value)  # What cannot be saved is refused now, not at the first save.

    def restore(self, checkpoint: Checkpoint) -> None:
        """Go on from a checkpoint. If it turns out to be damaged, another may be tried."""
        stored, state = Stored.of(checkpoint), model_state(self.model)
        allowed = self._config.allow_changes
        with raise_on_all_ranks():
            if ("engine",) not in stored.entries:
                raise CheckpointError("this checkpoint was not saved by a run; start from it with init_from")
            small = stored.read([("engine",), ("step",), ("frozen",)])
            record, step = small["engine",], small["step",]
            if record["version"] > VERSION:
                raise CheckpointError(f"the training state has version {record['version']}; upgrade elastic-fsdp")
            position = Position.from_state(record["position"])
            if (changes := differences(state, stored)) and "model" not in allowed:
                raise ResumeMismatch(
                    f"the model differs from the checkpoint's: {listing(changes, separator='; ')}. Put the model "
                    "back, start a new run with init_from, or pass --allow-changes model to load what fits"
                )
            self._optimizers.check(stored, allowed="hyperparameters" in allowed)
            self.loader.seek(step, position)  # It fetches while the weights load.

            fitting = [name for name, value in state.items() if _fits(("model", name), value, stored)]
            buffers = self._buffers.non_persistent.items()
            non_persistent: dict[Key, Any] = {("buffers", n): b for n, b in buffers if _fits(("buffers", n), b, stored)}
            state.update(read_model(state, stored, fitting))
            stored.read_into(non_persistent)
            unchanged = set(self._named) - (set(state) - set(fitting))
            optimizers = self._optimizers.read(stored, unchanged)
            home = next(iter(self._named.values())).device
            extras = read_extras(stored, self._sharded.mesh, self._device, home)

        # From here on, the user's code runs, on all ranks together.
        filled = [*(state[name] for name in fitting), *non_persistent.values()]
        if changes:
            self._notify(f"the model has changed, and only what fits was loaded: {listing(changes, separator='; ')}")
        self._fill_uninitialized(filled)
        finish_model(self.model, state)
        self.step = step
        self._optimizers.reset()
        self._restore_extras(extras, small["frozen",])
        self._optimizers.apply(optimizers, step, allowed="hyperparameters" in allowed, notify=self._notify)
        if self.exact and (notice := exact.changed_conditions(record["conditions"], self._conditions())):
            self._notify(notice)

    def train_step(self, poll: Callable[[], Sequence[int]], before_update: Callable[[], None]) -> StepResult:
        """Run one step. What `poll` returns comes back in the result's `votes`, summed over the ranks."""
        result = self._runner.train(self.step, self.loader.next_step(), poll, before_update)
        self.step += 1
        if self._extras:
            with self._sharded.root.unshard_on_call():
                for extra in self._extras.values():
                    if hasattr(extra, "after_step"):
                        extra.after_step(self.step)
        return result

    def evaluate(self) -> dict[str, float]:
        return self._runner.evaluate(eval_batches(self._eval_data, **self._loader_args))

    def state(self) -> dict[Key, Any]:
        """Everything that a checkpoint holds, as live tensors. It is collective if the recipe has extras."""
        state: dict[Key, Any] = {("model", name): value for name, value in model_state(self.model).items()}
        state |= {("buffers", name): buffer for name, buffer in self._buffers.non_persistent.items()}
        if self._device.type == "cuda":
            # The next forward pass changes buffers while a side stream may still be copying the state.
            copies = {id(buffer): buffer.clone() for buffer in self._buffers.live}
            state = {key: copies.get(id(value), value) for key, value in state.items()}
        state |= self._optimizers.state() | extras_state(self._extras or {})
        state["step",] = self.step
        position = self.loader.position.to_state()
        state["engine",] = {"version": VERSION, "position": position, "conditions": self._conditions()}
        if self._export:
            state["export", "hf"] = self._export
        return state

    def close(self) -> None:
        self.loader.close()

    def _build(self) -> PreparedModel:
        config = self._config
        return build_model(self._recipe, config.seed, lambda m: shrink(m, config), notify=self._notify, **self._node)

    def _check_state(self) -> dict[str, Any]:
        state = model_state(self.model)
        saved = {id(value) for value in state.values()}
        if lost := [n for n, p in self._named.items() if p.requires_grad and id(p) not in saved and n not in state]:
            raise RecipeError(f"the model's state_dict() leaves out {listing(lost)}, so their training would be lost")
        return state

    def _fill_uninitialized(self, filled: list[Any]) -> None:
        # A state_dict hook may have shown a copy of a tensor, which gets its values when the copy is loaded.
        uninitialized = self._sharded.uninitialized - {id(value) for value in filled}
        recipe, seed = self._recipe, self._config.seed
        meta_init.initialize(self.model, uninitialized, lambda: call_factory(recipe, seed), seed, self._device)

    def _build_extras(self) -> dict[str, Any]:
        # Only now do the weights have the values that an extra may copy.
        if self._extras is None:
            seed_all(self._config.seed, 0, 0, "extras")
            self._extras = build_extras(self._recipe.extras, self.model)
        return self._extras

    def _restore_extras(self, saved: dict[str, Any], frozen: dict[str, list[str]]) -> None:
        extras = {name: extra for name, extra in self._build_extras().items() if hasattr(extra, "state_dict")}
        if gone := [name for name in saved if name not in extras]:
            if "model" not in self._config.allow_changes:
                raise ResumeMismatch(
                    f"the checkpoint has extras that the recipe lacks: {listing(gone)}. Put them back, or pass "
                    "--allow-changes model to drop their state"
                )
            self._notify(f"dropped the state of the extras {listing(gone)}")
        self._optimizers.apply_frozen(frozen, self._notify)
        for name, extra in extras.items():
            if name in saved:
                extra.load_state_dict(saved[name])
            else:
                self._notify(f"the extra {name!r} is not in the checkpoint, so it starts afresh")

    def _conditions(self) -> dict[str, Any]:
        return exact.conditions(self._device) | {"precision": self._config.precision}


def _fits(key: Key, value: Any, stored: Stored) -> bool:
    return key in stored.entries and (stored.entries[key] == layout_of(value) or is_extra_state(str(key[1])))
