"""A foreign checkpoint, presented in the layout of our own state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from elastic_fsdp.checkpoint.format.manifest import Key, dotted, dtype_name
from elastic_fsdp.checkpoint.importers import find_state, match_names
from elastic_fsdp.checkpoint.state import Layout, Stored
from elastic_fsdp.distributed.fqn import unwrapped
from elastic_fsdp.errors import CheckpointError

Groups = Sequence[Sequence[Sequence[str]]]  # The parameter names in each group of each optimizer.


@dataclass
class _KeyMap:
    """Where each of our keys is found."""

    paths: dict[Key, Key] = field(default_factory=dict)
    values: dict[Key, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    optimizer_problem: str = ""


@dataclass(frozen=True)
class Source:
    """Weights, and perhaps optimizer state, under the keys ("model", name) and ("optimizer", i, ...)."""

    kind: str
    uri: str  # Opens this very checkpoint again, also where a run has gone on since.
    _open: Callable[[], Stored]
    _names: Sequence[str] | None = None
    _groups: Groups | None = None

    def matching(self, model_names: Iterable[str], groups: Groups | None = None) -> "Source":
        """The same source under the names of the model that will take it.

        `groups` name optimizer state that was saved with no names, by position, as `Optimizer.load_state_dict` would.
        """
        return Source(self.kind, self.uri, self._open, list(model_names), groups)

    @cached_property
    def entries(self) -> dict[Key, Layout | None]:
        """Each key's shape and dtype, or None where it is not a tensor."""
        tensors = {key: self._open().entries[path] for key, path in self._mapping.paths.items()}
        return tensors | dict.fromkeys(self._mapping.values)

    @property
    def stored(self) -> Stored:
        return Stored(self.entries, self.read_into, self.read)

    @property
    def notices(self) -> list[str]:
        """What was inferred, for the user to see."""
        return [f"{self.uri}: {notice}" for notice in self._mapping.notices]

    @property
    def optimizer_problem(self) -> str:
        """Why there is no optimizer state to take; empty if there is."""
        return self._mapping.optimizer_problem

    def read_into(self, targets: Mapping[Key, torch.Tensor]) -> None:
        """Fill the local part of each target, converting to its dtype. No collectives."""
        entries = self.entries  # Its errors name the source already.
        with loading_from(self.uri):
            for key, target in targets.items():
                entry = entries.get(key)
                if entry is None or entry[0] != tuple(target.shape):
                    found = f"has the shape {list(entry[0])}" if entry else "is not among its tensors"
                    raise CheckpointError(f"{dotted(key)} {found}, but one of shape {list(target.shape)} is needed")
                if _is_quantized(entry[1], target):
                    raise CheckpointError(
                        f"{dotted(key[1:])} is quantized to {dtype_name(entry[1])}, and would be wrong "
                        "without its scale; start from the model's unquantized weights"
                    )
            self._open().read_into({self._mapping.paths[key]: target for key, target in targets.items()})

    def read(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Whole tensors on the CPU, and other values."""
        keys = list(keys)
        mapping = self._mapping
        with loading_from(self.uri):
            if unknown := [dotted(key) for key in keys if key not in self.entries]:
                raise CheckpointError(f"it has no {', '.join(unknown[:5])}")
            read = self._open().read([mapping.paths[key] for key in keys if key in mapping.paths])
        return {key: read[mapping.paths[key]] if key in mapping.paths else mapping.values[key] for key in keys}

    @cached_property
    def _mapping(self) -> _KeyMap:
        with loading_from(self.uri):
            contents = self._open()
            mapping = _KeyMap()
            model = find_state.find_model(contents.entries)
            if others := find_state.other_copies(contents.entries, model):
                taken = dotted(next(iter(model.values()))[:-1]) or "the top"
                mapping.notices.append(f"took the weights at {taken}, not those at {', '.join(others[:5])}")
            if self._names is None:
                renamed = match_names.without_ddp_prefix(model)
            else:
                renamed, notice = match_names.match(model, self._names)
                if notice:
                    mapping.notices.append(notice)
            for stored, name in renamed.items():
                if contents.entries.get(model[stored]) is None:
                    mapping.values["model", name] = find_state.read_subtree(contents, model[stored])
                else:
                    mapping.paths["model", name] = model[stored]
            try:
                self._map_optimizers(contents, mapping, renamed)
            except (CheckpointError, KeyError, TypeError) as error:  # The weights are of use without it.
                mapping.optimizer_problem = f"the optimizer state in {self.uri} cannot be used: {error}"
            return mapping

    def _map_optimizers(self, contents: Stored, mapping: _KeyMap, renamed: Mapping[str, str]) -> None:
        """Add every optimizer to `mapping`, or raise and add none."""
        roots = find_state.optimizer_roots(contents.entries)
        optimizers = [find_state.find_optimizer(contents, root) for root in roots]
        if not optimizers:
            raise CheckpointError("there is none; leave out init_optimizer")
        shapes = {key[1]: entry[0] for key, path in mapping.paths.items() if (entry := contents.entries[path])}
        paths: dict[Key, Key] = {}
        values: dict[Key, Any] = {}
        for index, optimizer in enumerate(optimizers):
            groups = self._groups[index] if self._groups and index < len(self._groups) else None
            found, by_position = find_state.parameter_names(optimizer, list(renamed.values()), groups)
            if not by_position:
                # Its names may have a wrapper's prefix where the model's have none, or the other way round.
                stored, _ = match_names.match(list(found.values()), list(renamed))
                found = {member: renamed.get(stored.get(name, name), name) for member, name in found.items()}
            for member, fields in optimizer.state.items():
                name = found.get(member, member)
                for field_name, path in fields.items():
                    entry = contents.entries[path]
                    if name not in shapes and member.isdigit():
                        raise CheckpointError(f"the parameter numbered {member} is not among the stored weights")
                    if by_position and entry and not _fits(entry[0], shapes[name]):
                        raise CheckpointError(
                            f"it has no parameter names, and by position {field_name} of shape {list(entry[0])} "
                            f"would go to {name} of shape {list(shapes[name])}; build the groups in the same order"
                        )
                    paths["optimizer", index, "state", name, field_name] = path
            stored_groups = optimizer.groups
            if optimizer.options and groups:
                members = {found[member]: member for member in optimizer.options}
                wanted = [[members[name] for name in group if name in members] for group in groups]
                stored_groups = find_state.regroup(contents, optimizer, wanted)
            values["optimizer", index, "param_groups"] = [
                {key: value for key, value in group.items() if key != "param_names"}
                | {"params": [found[unwrapped(str(member))] for member in group["params"]]}
                for group in stored_groups
            ]
        mapping.paths |= paths
        mapping.values |= values


@contextmanager
def loading_from(uri: str) -> Iterator[None]:
    """Put the source's URI into the block's errors. Damage there is not the run's, so it is not raised as such."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"cannot load from {uri}: {error}") from error


def _is_quantized(stored: torch.dtype, target: torch.Tensor) -> bool:
    is_weight = isinstance(target, torch.nn.Parameter) and target.is_floating_point()
    return is_weight and stored != target.dtype and (stored.itemsize == 1 or not stored.is_floating_point)


def _fits(state: Sequence[int], parameter: Sequence[int]) -> bool:
    """Whether state of this shape can belong to the parameter: a scalar, the same shape, or a factor of it."""
    return len(state) in (0, len(parameter)) and all(a in (1, b) for a, b in zip(state, parameter, strict=False))
