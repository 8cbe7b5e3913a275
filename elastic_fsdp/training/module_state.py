"""Saves and restores what a model holds besides its `state_dict()`: non-persistent buffers, and attributes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from elastic_fsdp.checkpoint.state import Key, Stored, layout_of
from elastic_fsdp.config import Config
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.model import buffer_diff
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.passes.attributes import Attributes
from elastic_fsdp.training.passes.buffers import Buffers
from elastic_fsdp.training.passes.findings import Findings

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
        recipe: Recipe,
        config: Config,
        notify: Callable[[str], None],
    ) -> None:
        """`state` is the model's, as the recipe has built it. It is collective."""
        model = sharded.model
        self.findings = Findings(notify)
        self.buffers = Buffers(model, state, sharded.device)
        self.attributes = Attributes(model, self.buffers.live, sharded.device)
        self._config = config
        self._notify = notify
        self._layouts = {name: layout_of(value) for name, value in state.items()}
        self._declared = buffer_diff.declare(sharded, self.buffers.non_persistent, recipe, config.seed)
        self._sketches = self._declared  # What is saved. A resume leaves out those that do not apply.

    def state(self, model_state: Mapping[str, Any]) -> dict[Key, Any]:
        record = {
            "resized": buffer_diff.resized(model_state, self._layouts),
            "sketches": self._sketches,
            "attributes": self.attributes.state(self.findings),
            "obstacles": self.findings.obstacles,
        }
        return {**self.buffers.non_persistent, _KEY: record}

    def read(self, stored: Stored) -> SavedModules:
        """Read what fits. It makes no collective."""
        fitting = {k: b for k, b in self.buffers.non_persistent.items() if stored.entries.get(k) == layout_of(b)}
        buffers = {key: torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu") for key, buffer in fitting.items()}
        stored.read_into(buffers)
        return SavedModules(read_record(stored), buffers)

    @torch.no_grad()
    def load_buffers(self, saved: SavedModules) -> list[Tensor]:
        """Refuse an edited recipe, or else fill the non-persistent buffers. Returns those that it filled."""
        sketches = saved.record.get("sketches", {})
        keys, self._sketches = buffer_diff.keep_from_checkpoint(
            saved.buffers, sketches, self._declared, self._config, self._notify
        )
        targets = {key: self.buffers.non_persistent[key] for key in keys}
        for key, target in targets.items():
            if not torch.equal(target.cpu(), saved.buffers[key]):  # An expanded tensor cannot be written to.
                target.copy_(saved.buffers[key])
        return list(targets.values())

    def load_attributes(self, saved: SavedModules) -> None:
        self.attributes.load(saved.record.get("attributes", {}))
        for obstacle in saved.record.get("obstacles", ()):
            self.findings.add_obstacle(obstacle)


def read_record(stored: Stored) -> Mapping[str, Any]:
    return stored.read([_KEY])[_KEY] if _KEY in stored.entries else {}
