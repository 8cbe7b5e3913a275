"""A foreign checkpoint, presented in the layout of our own state."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from elastic_fsdp.checkpoint.format.manifest import Key, dotted, dtype_name
from elastic_fsdp.checkpoint.importers import find_state, match_names
from elastic_fsdp.checkpoint.state import Stored
from elastic_fsdp.distributed.fqn import unwrapped
from elastic_fsdp.errors import CheckpointError

Groups = Sequence[Sequence[Sequence[str]]]  # The parameter names in each group of each optimizer.


class Source:
    """Weights, and perhaps optimizer state, under the keys ("model", name) and ("optimizer", i, ...).

    `names` are those of the model that will take it. `groups` name optimizer state that was saved with no names,
    by position, as `Optimizer.load_state_dict` would.
    """

    def __init__(self, uri: str, contents: Stored, names: Collection[str], groups: Groups) -> None:
        self.uri = uri  # Opens this very checkpoint again, also where a run has gone on since.
        self.notices: list[str] = []  # What was inferred, for the user to see.
        self.optimizer_problem = ""  # Why there is no optimizer state to take; empty if there is.
        self._contents = contents
        self._paths: dict[Key, Key] = {}  # Where our keys are found in the contents,
        self._values: dict[Key, Any] = {}  # except for these, which have been read.
        with loading_from(uri):
            renamed = self._map_model(names)
        try:
            self._map_optimizers(renamed, groups)
        except (CheckpointError, KeyError, TypeError) as error:  # The weights are of use without it.
            self.optimizer_problem = f"the optimizer state in {uri} cannot be used: {error}"
        self.entries = {key: contents.entries[path] for key, path in self._paths.items()} | dict.fromkeys(self._values)

    @property
    def stored(self) -> Stored:
        return Stored(self.entries, self.read_into, self.read)

    def read_into(self, targets: Mapping[Key, torch.Tensor]) -> None:
        """Fill the local part of each target, converting to its dtype. No collectives."""
        with loading_from(self.uri):
            for key, target in targets.items():
                entry = self.entries.get(key)
                if entry is None or entry[0] != tuple(target.shape):
                    found = f"has the shape {list(entry[0])}" if entry else "is not among its tensors"
                    raise CheckpointError(f"{dotted(key)} {found}, but one of shape {list(target.shape)} is needed")
                if _is_quantized(entry[1], target):
                    raise CheckpointError(
                        f"{dotted(key[1:])} is quantized to {dtype_name(entry[1])}, and would be wrong "
                        "without its scale; start from the model's unquantized weights"
                    )
            self._contents.read_into({self._paths[key]: target for key, target in targets.items()})

    def read(self, keys: Iterable[Key]) -> dict[Key, Any]:
        """Whole tensors on the CPU, and other values."""
        keys = list(keys)
        with loading_from(self.uri):
            if unknown := [dotted(key) for key in keys if key not in self.entries]:
                raise CheckpointError(f"it has no {', '.join(unknown[:5])}")
            read = self._contents.read([self._paths[key] for key in keys if key in self._paths])
        return {key: read[self._paths[key]] if key in self._paths else self._values[key] for key in keys}

    def _map_model(self, names: Collection[str]) -> dict[str, str]:
        """Add the model's keys. Returns our name for each stored one."""
        model = find_state.find_model(self._contents.entries)
        if others := find_state.other_copies(self._contents.entries, model):
            taken = dotted(next(iter(model.values()))[:-1]) or "the top"
            self.notices.append(f"{self.uri}: took the weights at {taken}, not those at {', '.join(others[:5])}")
        renamed, notice = match_names.match(model, names)
        if notice:
            self.notices.append(f"{self.uri}: {notice}")
        for stored, name in renamed.items():
            if self._contents.entries.get(model[stored]) is None:
                self._values["model", name] = find_state.read_subtree(self._contents, model[stored])
            else:
                self._paths["model", name] = model[stored]
        return renamed

    def _map_optimizers(self, renamed: Mapping[str, str], all_groups: Groups) -> None:
        """Add the keys of every optimizer, or raise and add none."""
        contents = self._contents
        roots = find_state.optimizer_roots(contents.entries)
        optimizers = [find_state.find_optimizer(contents, root) for root in roots]
        if not optimizers:
            raise CheckpointError("there is none; leave out init_optimizer")
        shapes = {key[1]: entry[0] for key, path in self._paths.items() if (entry := contents.entries[path])}
        paths: dict[Key, Key] = {}
        values: dict[Key, Any] = {}
        for index, optimizer in enumerate(optimizers):
            groups = all_groups[index] if index < len(all_groups) else []
            found, by_position = find_state.parameter_names(optimizer, groups)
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
        self._paths |= paths
        self._values |= values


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
