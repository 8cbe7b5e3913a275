"""All the state of one optimizer as checkpoint entries, wherever the optimizer keeps it, and the way back."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import Optimizer

from elastic_fsdp.checkpoint.format.values import Owned
from elastic_fsdp.checkpoint.outline import CODE, KIND, Outliner, Rebuilder, is_ordinary, is_plain, nodes
from elastic_fsdp.checkpoint.state import (
    HOST_FIELDS,
    Group,
    Key,
    Stored,
    follows_parameter,
    optimizer_groups,
    read_optimizer,
)
from elastic_fsdp.training.optim.attributes import STATE_DICT_HOOKS, Parts, parameter_id
from elastic_fsdp.training.optim.whole import WholeTensors

# A field whose name begins with one of these is a parameter's entry in the dict at that path, by itself or by its id.
_BY_PARAMETER, _BY_ID = ".", "#"

_Outlined = tuple[Any, dict[int, Tensor]]  # An outline, and its tensors by number.


@dataclass
class LoadedState:
    names: set[str] = field(default_factory=set)  # The parameters that have state on any rank.
    direct: dict[str, dict[Any, Any]] = field(default_factory=dict)  # By parameter and field, ready for use.
    outlined: dict[tuple[str, Any], _Outlined] = field(default_factory=dict)  # By parameter and field.
    shared: _Outlined | None = None


class OptimizerState:
    """Build it before the first step: of the attributes, it saves those that have changed since."""

    def __init__(self, optimizer: Any, named: Mapping[str, Tensor], classes: Mapping[str, type]) -> None:
        self.optimizer = optimizer
        self.parts = Parts(optimizer)
        self.whole: WholeTensors | None = None
        self.classes = dict(classes)  # Those that may be built when the state is loaded.
        self._named = named
        self._names = {id(parameter): name for name, parameter in named.items()}
        options = [pair for group in optimizer.param_groups for pair in group.items()]
        self._settings = {"params", "lr", "initial_lr"} | {key for key, value in options if _is_tensor_setting(value)}
        outliner = self._outliner()
        self._initial = {path: outliner.outline(value) for path, value in self._attributes()}
        self._initial_keys = {id(key) for table in self.parts.tables().values() for key in table}

    def call(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Call `step`, `train` or `eval`."""
        method = functools.partial(getattr(self.optimizer, name), *args, **kwargs)
        if self.whole:
            self.whole.call(method)
        else:
            method()

    def groups(self) -> list[Group]:
        """The groups, with names in place of parameters, and without tensors and objects that are state."""
        groups = optimizer_groups(self.optimizer, self._named)
        return [{key: value for key, value in group.items() if self._is_setting(key, value)} for group in groups]

    def options(self) -> dict[str, Any]:
        """The numbers and words that the constructor kept as attributes."""
        return {path: value for path, value in self._initial.items() if isinstance(value, int | float | str)}

    def entries(self, index: int) -> dict[Key, Any]:
        """This rank's entries for each parameter."""
        entries: dict[Key, Any] = {}
        references = self._reference_names()
        for name, key, value in self._fields():
            prefix = ("optimizer", index, "state", name, key)
            if _is_direct(key, value, self._named[name], whole=self.whole is not None):
                entries[prefix] = value
            else:
                outliner = Outliner(references, self.parts.belongs, classes=self.classes)
                entries |= _entries(prefix, outliner.outline(value), outliner)
        if self.whole and not self.whole.everywhere:
            return {key: Owned(value) for key, value in entries.items()} if self.whole.exchange.is_first_replica else {}
        return entries

    def shared_entries(self, index: int) -> dict[Key, Any]:
        """The entries for what belongs to no parameter, and is the same on all ranks."""
        outliner = self._outliner()
        outlines = {path: outliner.outline(value) for path, value in self._attributes()}
        shared = {
            "attributes": {
                path: outline
                for path, outline in outlines.items()
                if outline != self._initial.get(path, CODE) or any(node[KIND] == "tensor" for node in nodes(outline))
            },
            "groups": {
                (number, key): outliner.outline(value)
                for number, group in enumerate(self.optimizer.param_groups)
                for key, value in group.items()
                if not (callable(value) or self._is_setting(key, value))
            },
            "state_dict": outliner.outline(self._own_entries()),
        }
        return _entries(("optimizer", index, "shared"), shared, outliner) if any(shared.values()) else {}

    def replicated(self) -> list[tuple[str, Any]]:
        """The fields that are replicated DTensors, where their shape does not tell so."""
        return [
            (name, key)
            for name, key, value in self._fields()
            if isinstance(value, DTensor) and _is_replicated(value) and not _is_alike(key, value, self._named[name])
        ]

    def drop(self) -> None:
        """Free the parameters' state, but for what the constructor made, which some optimizers cannot do without."""
        for table in self.parts.tables().values():
            for key in [key for key in table if id(key) in self._names and id(key) not in self._initial_keys]:
                del table[key]

    def read(
        self, stored: Stored, index: int, names: Collection[str], replicated: Collection[tuple[str, str]] = ()
    ) -> LoadedState:
        """Read the state of the parameters with these `names` that this rank updates, with no collective."""
        keys = [key for key in stored.entries if key[:3] == ("optimizer", index, "state") and key[3] in names]
        loaded = LoadedState({str(key[3]) for key in keys})
        models: dict[str, Any] = {name: p for name, p in self._named.items() if name in loaded.names}
        if self.whole:
            self.whole.assign(models.values())
            models = {name: whole for name, p in models.items() if (whole := self.whole.held(p)) is not None}
        direct = read_optimizer(self.optimizer, index, models, stored, replicated)
        loaded.direct = {name: direct[model] for name, model in models.items() if model in direct}

        prefixes = [key[:5] for key in keys if key[5:] == ("outline",) and key[3] in models]
        shared = ("optimizer", index, "shared")
        outlined = self._read_outlined(stored, prefixes + [shared] * ((*shared, "outline") in stored.entries))
        loaded.shared = outlined.pop(shared, None)
        loaded.outlined = {(str(prefix[3]), prefix[4]): each for prefix, each in outlined.items()}
        return loaded

    @torch.no_grad()
    def load(self, loaded: LoadedState) -> None:
        """Take on what was read, but for the state in the groups."""
        if loaded.shared and (own := loaded.shared[0]["state_dict"]):
            # This comes first, since it converts the parameters' state to their dtype.
            self._load_state_dict(self._state_dict() | self._rebuilder(loaded.shared[1]).rebuild(own))
        if loaded.shared:
            rebuilder = self._rebuilder(loaded.shared[1])
            for path, outline in loaded.shared[0]["attributes"].items():
                holder, name = self.parts.holder(path)
                if holder is not None:
                    self._set_attribute(holder, name, rebuilder.rebuild(outline, holder.get(name)))

        for table in self.parts.tables().values():
            for key in [key for key in table if self._names.get(parameter_id(key)) in loaded.names]:
                del table[key]
        fields = [(name, key, value) for name, values in loaded.direct.items() for key, value in values.items()]
        rebuilder = self._rebuilder({})
        for (name, key), (outline, rebuilder.tensors) in loaded.outlined.items():
            fields.append((name, key, rebuilder.rebuild(outline)))
        for name, key, value in fields:
            self._set_field(self._named[name], key, value)

    @torch.no_grad()
    def load_groups(self, loaded: LoadedState, matches: list[int | None]) -> None:
        """`matches` has the number of the saved group for each present one."""
        if loaded.shared:
            rebuilder = self._rebuilder(loaded.shared[1])
            for (number, key), outline in loaded.shared[0]["groups"].items():
                if number in matches:
                    group = self.optimizer.param_groups[matches.index(number)]
                    group[key] = rebuilder.rebuild(outline, group.get(key))

    def _fields(self) -> Iterator[tuple[str, Any, Any]]:
        """The name of a parameter, that of a field, and its value."""
        for path, table in self.parts.tables().items():
            entries = {parameter_id(key): (key, value) for key, value in table.items()}
            for name, parameter in self._named.items():
                key, value = entries.get(id(parameter), (None, None))
                if key is None or (type(value) is dict and not value and id(key) not in self._initial_keys):
                    continue
                if path == "state" and key is parameter and type(value) is dict and all(map(_is_field, value)):
                    yield from ((name, *pair) for pair in value.items())
                else:
                    yield name, (_BY_PARAMETER if key is parameter else _BY_ID) + path, value

    def _set_field(self, parameter: Tensor, key: Any, value: Any) -> None:
        if _is_field(key):
            self.optimizer.state.setdefault(parameter, {})[key] = value
            return
        table = self.parts.tables().get(key[1:])
        holder, name = self.parts.holder(key[1:])
        if table is None and holder is not None:
            table = holder[name] = {}
        if table is not None:
            table[parameter if key[0] == _BY_PARAMETER else id(parameter)] = value

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, value in self.parts.attributes():
            if path.rpartition(".")[2] == "defaults":  # A tensor there is the one in the groups.
                yield path, {key: item for key, item in value.items() if is_plain(item)}
            elif isinstance(value, dict):
                rest = copy.copy(value)
                for key in (key for key in value if parameter_id(key) in self._names):
                    del rest[key]
                yield path, rest
            elif value is not self.optimizer.param_groups:
                yield path, value

    def _set_attribute(self, holder: dict[str, Any], name: str, value: Any) -> None:
        present = holder.get(name)
        if not (isinstance(present, dict) and isinstance(value, dict)):
            holder[name] = value
            return
        for key in [key for key in present if name != "defaults" and parameter_id(key) not in self._names]:
            del present[key]
        for key, item in value.items():
            present[key] = item

    def _own_entries(self) -> dict[Any, Any]:
        """What the optimizer's own `state_dict()` has beyond the groups and the parameters' state."""
        inherited = getattr(type(self.optimizer), "state_dict", Optimizer.state_dict) is Optimizer.state_dict
        if inherited and not any(vars(self.optimizer).get(name) for name in ("state_dict", *STATE_DICT_HOOKS)):
            return {}
        # A wrapper's has those under other keys too. With them out of sight, such keys have nothing to say.
        return {key: value for key, value in self._state_dict(hidden=True).items() if not _is_standard(key, value)}

    def _state_dict(self, *, hidden: bool = False) -> dict[Any, Any]:
        """`state_dict()` without the state of any parameter, or of those in no group, which torch's cannot list."""
        shown = set() if hidden else {id(p) for group in self.parts.groups() for p in group["params"]}
        tables = [(table, dict(table)) for path, table in self.parts.tables().items() if path.endswith("state")]
        for table, entries in tables:
            for key in [key for key in entries if id(key) in self._names and id(key) not in shown]:
                del table[key]
        try:
            return dict(self.optimizer.state_dict())
        finally:
            for table, entries in tables:
                table.clear()
                table.update(entries)

    def _load_state_dict(self, state: dict[Any, Any]) -> None:
        """torch's puts new groups and a new `state` in the place of those that wrappers and schedulers may hold."""
        holders = [vars(part) for part in self.parts.by_path.values()]
        kept = [(holder, key, holder[key]) for holder in holders for key in ("state", "param_groups") if key in holder]
        self.optimizer.load_state_dict(state)
        for holder, key, old in kept:
            for ours, theirs in [(old, holder[key])] if key == "state" else zip(old, holder[key], strict=True):
                if isinstance(ours, dict):
                    ours.update(theirs)
            holder[key] = old

    def _is_setting(self, key: str, value: Any) -> bool:
        items = value if type(value) in (list, tuple) else [value]
        return key in self._settings or all(isinstance(item, np.generic) or is_plain(item) for item in items)

    def _references(self) -> dict[tuple[str, Any], Any]:
        references: dict[tuple[str, Any], Any] = {("parameter", name): p for name, p in self._named.items()}
        references |= {("part", path): part for path, part in self.parts.by_path.items()}
        return references | {("group", number): group for number, group in enumerate(self.optimizer.param_groups)}

    def _reference_names(self) -> dict[int, Any]:
        return {id(value): name for name, value in self._references().items()}

    def _outliner(self) -> Outliner:
        return Outliner(self._reference_names(), self.parts.belongs, classes=self.classes)

    def _rebuilder(self, tensors: dict[int, Tensor]) -> Rebuilder:
        return Rebuilder(self._references(), self.classes, next(iter(self._named.values())).device, tensors)

    def _read_outlined(self, stored: Stored, prefixes: list[Key]) -> dict[Key, _Outlined]:
        outlines = stored.read([(*prefix, "outline") for prefix in prefixes])
        found = {(*key[:-1], n["number"]): n for key, o in outlines.items() for n in nodes(o) if n[KIND] == "tensor"}
        tensors = {key: self._allocate(node, *layout) for key, node in found.items() if (layout := stored.entries[key])}
        stored.read_into(tensors)
        for key, sparse in stored.read([key for key in found if key not in tensors]).items():
            tensors[key] = sparse.to("cpu" if found[key]["host"] else next(iter(self._named.values())).device)
        outlined: dict[Key, _Outlined] = {key[:-1]: (outline, {}) for key, outline in outlines.items()}
        for key, tensor in tensors.items():
            outlined[key[:-1]][1][int(key[-1])] = tensor
        return outlined

    def _allocate(self, node: dict[str, Any], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        parameter = next(iter(self._named.values()))
        if "shard_dim" in node and isinstance(parameter, DTensor) and not self.whole:
            mesh = parameter.device_mesh
            last = Replicate() if node["shard_dim"] is None else Shard(node["shard_dim"])
            placements = [*[Replicate()] * (mesh.ndim - 1), last]
            return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements).to(parameter.device)
        device = "cpu" if node["host"] and "shard_dim" not in node else parameter.device
        if "stride" in node:
            return torch.empty_strided(shape, node["stride"], dtype=dtype, device=device)
        return torch.empty(shape, dtype=dtype, device=device)


def _entries(prefix: Key, outline: Any, outliner: Outliner) -> dict[Key, Any]:
    # A second object, so that a tensor in two places is not taken for a tie.
    tensors = {(*prefix, number): tensor.detach() for number, tensor in enumerate(outliner.tensors or ())}
    return {(*prefix, "outline"): outline, **tensors}


def _is_field(key: Any) -> bool:
    return type(key) is int or (type(key) is str and not key.startswith((_BY_PARAMETER, _BY_ID)))


def _is_direct(key: Any, value: Any, parameter: Tensor, *, whole: bool) -> bool:
    """Whether `read_optimizer` gives this value back as it is, with no outline."""
    if not isinstance(value, Tensor):
        return is_plain(value)
    if not is_ordinary(value) or value.layout != torch.strided:
        return False
    if isinstance(value, DTensor):
        return _is_replicated(value) or _is_alike(key, value, parameter)
    if isinstance(parameter, DTensor) and not whole and follows_parameter(key, value.shape, parameter):
        return False
    return value.is_contiguous() and (key in HOST_FIELDS or value.device == parameter.device)


def _is_alike(key: Any, value: DTensor, parameter: Any) -> bool:
    return follows_parameter(key, value.shape, parameter) and value.placements == parameter.placements


def _is_replicated(value: DTensor) -> bool:
    return all(placement.is_replicate() for placement in value.placements)


def _is_tensor_setting(value: Any) -> bool:
    items = value if type(value) is tuple else [value]
    return all(type(item) is Tensor and item.numel() == 1 for item in items)


def _is_standard(key: Any, value: Any) -> bool:
    return key in ("state", "param_groups") or (isinstance(value, dict) and (not value or "param_groups" in value))
