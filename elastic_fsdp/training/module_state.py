"""Saves and restores what a model holds besides its `state_dict()`: non-persistent buffers, and attributes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from elastic_fsdp.checkpoint.state import Key, Stored, layout_of
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.training.model import buffer_diff
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.passes.attributes import Attributes
from elastic_fsdp.training.passes.buffers import Buffers
from elastic_fsdp.training.passes.findings import Findings
from elastic_fsdp.training.passes.hooks import ParameterHooks
from elastic_fsdp.training.passes.shards import ShardWork

_KEY = ("modules",)


@dataclass(frozen=True)
class SavedModules:
    record: Mapping[str, Any]  # Empty for a checkpoint that has none.
    buffers: dict[Key, Tensor]


class ModuleState:
    def __init__(
        self,
        sharded: ShardedModel,
        state: dict[str, Any],
        config: Config,
        notify: Callable[[str], None],
    ) -> None:
        """`state` is the model's, as the recipe has built it. It is collective."""
        model = sharded.model
        self.findings = Findings(notify)
        self.buffers = Buffers(model, state, sharded.device)
        self.hooks = ParameterHooks(model, sharded.parameters)
        self.attributes = Attributes(model, self.buffers.live_ids, self.hooks.count, sharded.device, config.precision)
        self.shards = ShardWork(sharded.parameters.values())
        self._extras_hooks = 0  # How many more hooks the model has for what the extras did after they were built.
        self._edited = False  # Whether a resume has taken new values for buffers from the recipe.
        self._resized: set[str] = set()  # By this restore, or by an earlier one that failed.
        self._sharded = sharded
        self._kinds: dict[str, str] = {}
        self._config = config
        self._notify = notify
        self._layouts = {name: layout_of(value) for name, value in state.items()}
        self._declared = buffer_diff.declare(sharded, self.buffers.non_persistent, config.seed)
        self._sketches = self._declared  # What is saved. A resume leaves out those that do not apply.

    def mark_built(self) -> None:
        """Call once the extras are built. Only what changes from here on is training's."""
        self.attributes.mark_built()
        self._kinds = _module_kinds(self._sharded.model)

    @contextmanager
    def running_extras(self) -> Iterator[None]:
        """Run the extras' `after_step` or `load_state_dict`, or the code of a loop between its passes."""
        self.hooks.collect()
        hooks = self.hooks.count()
        with self.attributes.extras(self.findings, [root.model for root in self._sharded.roots]):
            yield
        self.hooks.collect()
        self._extras_hooks += self.hooks.count() - hooks

    def state(self, model_state: Mapping[str, Any]) -> dict[Key, Any]:
        resized = buffer_diff.resized(model_state, self._layouts)
        record = {
            "resized": resized,
            "resized in place": sorted(self.buffers.built_with().keys() & resized),
            "sketches": self._sketches,
            "attributes": self.attributes.state(self.findings),
            "rewired": self._rewired(),
            "obstacles": self.findings.obstacles,
        }
        return {**self.buffers.non_persistent, _KEY: record}

    def read(self, stored: Stored) -> SavedModules:
        """Read what fits. It makes no collective."""
        fitting = {k: b for k, b in self.buffers.non_persistent.items() if stored.entries.get(k) == layout_of(b)}
        buffers = {key: torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu") for key, buffer in fitting.items()}
        stored.read_into(buffers)
        return SavedModules(read_record(stored), buffers)

    def resize(self, saved: SavedModules, stored: Stored) -> None:
        """Give the buffers the shapes that training has given them. It makes no collective."""
        self._resized.update(saved.record.get("resized", ()))
        own = self.buffers.built_with()
        in_place = own.keys() & saved.record.get("resized in place", ())
        for name in in_place:
            shape, dtype = stored.entries["model", name] or ((), None)
            own[name].data = own[name].new_empty(shape, dtype=dtype)
        buffer_diff.resize(self._sharded.model, self._resized - in_place, stored, self._sharded.device)

    @torch.no_grad()
    def load_buffers(self, saved: SavedModules) -> list[Tensor]:
        """Refuse an edited recipe, or else fill the non-persistent buffers. Returns those that it filled."""
        sketches = saved.record.get("sketches", {})
        keys, self._sketches = buffer_diff.keep_from_checkpoint(
            saved.buffers, sketches, self._declared, self._config, self._notify
        )
        self._edited = len(keys) < len(self.buffers.non_persistent)
        targets = {key: self.buffers.non_persistent[key] for key in keys}
        for key, target in targets.items():
            if not torch.equal(target.cpu(), saved.buffers[key]):  # An expanded tensor cannot be written to.
                target.copy_(saved.buffers[key])
        return list(targets.values())

    def load_attributes(self, saved: SavedModules, *, edited: bool) -> None:
        self.attributes.load(saved.record.get("attributes", {}), edited=edited or self._edited)
        for obstacle in saved.record.get("obstacles", ()):
            self.findings.add_obstacle(obstacle)

    def check_rewiring(self, saved: SavedModules) -> None:
        """Call once the extras have their state. It is collective."""
        now = self._rewired()
        if any(all_gather_object(saved.record.get("rewired", now) != now)):
            self.findings.add_obstacle(
                "training had added or removed hooks or modules, which this resume has not repeated. Have the object "
                "that does so do it in its load_state_dict too, or build them all at the start and switch with a flag"
            )

    def _rewired(self) -> dict[str, Any]:
        """What training has done to the model that no checkpoint can bring back."""
        changed = _module_kinds(self._sharded.model).items() ^ self._kinds.items()
        return {"hooks": self._extras_hooks, "modules": sorted({path for path, _ in changed})}


def _module_kinds(model: nn.Module) -> dict[str, str]:
    return {path: type(module).__name__ for path, module in model.named_modules()}


def read_record(stored: Stored) -> Mapping[str, Any]:
    return stored.read([_KEY])[_KEY] if _KEY in stored.entries else {}
