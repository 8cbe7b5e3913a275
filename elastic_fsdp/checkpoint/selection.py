"""The weights that a user means, among a run's: one of several models, and its average or its raw weights."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from elastic_fsdp.checkpoint.format.manifest import Key
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.text import listing

MODELS = ("export", "models")  # The names of a run's models, if it has several.


class Selection(Checkpoint):
    """Shows a checkpoint as if its run had trained only the chosen weights. `model` may name any module."""

    def __init__(self, checkpoint: Checkpoint, model: str | None, *, raw: bool) -> None:
        manifest = checkpoint.manifest
        self.models: list[str] = checkpoint.read([MODELS])[MODELS] if MODELS in manifest.entries else []
        self._prefix = "" if model is None else f"{model}."
        keys = {key: key for key in manifest.entries}  # The stored key for each one that is shown.
        is_run = ("engine",) in keys
        if model is not None and not is_run:
            raise CheckpointError(f"this checkpoint was not saved by a run, so {model!r} cannot be chosen in it")
        if is_run and not raw:
            keys |= {key: average for key in keys if key[0] == "model" and (average := ("average", key[1])) in keys}
        if model is not None:
            keys = self._of_model(checkpoint, keys, model)
            self.models = []
        self.averaged = any(key[0] == "model" and stored[0] == "average" for key, stored in keys.items())
        firsts: dict[Key, Key] = {}
        ties = {key: firsts.setdefault(manifest.ties.get(stored, stored), key) for key, stored in keys.items()}
        entries = {key: manifest.entries[stored] for key, stored in keys.items()}
        ties = {key: first for key, first in ties.items() if first != key}
        super().__init__(checkpoint.store, replace(manifest, entries=entries, ties=ties))

    def read(self, keys: Iterable[Key]) -> dict[Key, Any]:
        values = super().read(keys)
        for key, groups in values.items() if self._prefix else ():
            if key[0] == "optimizer" and key[2] == "param_groups":
                values[key] = self._own_groups(groups)
        return values

    def _of_model(self, checkpoint: Checkpoint, keys: dict[Key, Key], model: str) -> dict[Key, Key]:
        """Its tensors without their prefix, and the optimizers that hold any of them."""
        names = [str(key[1]) for key in keys if key[0] == "model"]
        if not (own := self._own(names)):
            modules = dict.fromkeys(name.partition(".")[0] for name in names if "." in name)
            found = f"the models {listing(self.models)}" if self.models else f"one model, with {listing(modules)}"
            raise CheckpointError(f"the run has no model or module named {model!r}; it has {found}")
        shown: dict[Key, Key] = {("model", name): keys["model", self._prefix + name] for name in own}
        shown |= {key[:2]: key for key in [("step",), ("export", "hf", model)] if key in keys}
        groups = checkpoint.read(key for key in keys if key[0] == "optimizer" and key[2] == "param_groups")
        indices = sorted(key[1] for key, each in groups.items() if self._own_groups(each))
        for key in keys:
            if key[0] == "optimizer" and key[1] in indices:
                head = ("optimizer", indices.index(key[1]), key[2])
                if key[2] in ("state", "training_weights"):
                    shown |= {(*head, name, *key[4:]): key for name in self._own([str(key[3])])}
                else:
                    shown[*head, *key[3:]] = key
        return shown

    def _own(self, names: Iterable[str]) -> list[str]:
        return [name.removeprefix(self._prefix) for name in names if name.startswith(self._prefix)]

    def _own_groups(self, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in group.items() if key != "param_names"} | {"params": names}
            for group in groups
            if (names := self._own(group["params"]))
        ]
