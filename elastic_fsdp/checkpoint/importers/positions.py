"""Whose optimizer state is whose, where it was saved by position and not by name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from elastic_fsdp.checkpoint.format.boxes import Shape
from elastic_fsdp.checkpoint.importers.find_state import StoredOptimizer
from elastic_fsdp.checkpoint.state import Stored
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import CheckpointError

Names = Sequence[Sequence[str]]  # Those of the parameters in each group.
_Member = dict[str, Shape]  # The shape of each field of one parameter's state.
ADD_NAMES = "add each group's 'param_names' to the file, or leave out init_optimizer"


@dataclass(frozen=True)
class Positions:
    """An optimizer's stored groups, and the shapes of the stored weights by the names that they have in the model."""

    members: list[list[_Member]]
    like_trainers: bool  # Whether there are two groups, and the second has no weight decay.
    shapes: Mapping[str, Shape]

    @classmethod
    def of(cls, optimizer: StoredOptimizer, contents: Stored, shapes: Mapping[str, Shape]) -> "Positions":
        def member(number: Any) -> _Member:
            fields = optimizer.state.get(str(number), {})
            return {field: entry[0] for field, path in fields.items() if (entry := contents.entries[path])}

        groups = optimizer.groups
        like_trainers = len(groups) == 2 and not groups[1].get("weight_decay")
        return cls([list(map(member, group["params"])) for group in groups], like_trainers, shapes)

    def in_groups(self, groups: Names) -> Names:
        """The names of the new optimizer's `groups`, as `Optimizer.load_state_dict` would take them."""
        there, here = [len(group) for group in self.members], [len(group) for group in groups]
        if there != here:
            raise CheckpointError(
                f"its state has no parameter names, and its groups hold {there} parameters where the new ones "
                f"hold {here}; build the same groups in the same order"
            )
        for members, names in zip(self.members, groups, strict=True):
            for member, name in zip(members, names, strict=True):
                if member and name not in self.shapes:
                    raise CheckpointError(f"by position its state would go to {name}, not among the stored weights")
                for field, shape in member.items():
                    if not _fits(shape, self.shapes[name]):
                        raise CheckpointError(
                            f"it has no parameter names, and by position {field} of shape {list(shape)} would go to "
                            f"{name} of shape {list(self.shapes[name])}; build the groups in the same order"
                        )
        return groups

    def in_model(self, model: nn.Module, groups: Names, *, from_trainer: bool) -> tuple[Names, str]:
        """The names, and how they were found, for a folder whose groups need not be the new optimizer's.

        Any of the stored weights may have been frozen, so the shapes must leave only one way to place the state.
        """
        clean = cleaner(model)
        parameters = [clean(name) for name, _ in model.named_parameters()]
        stored = [name for name in parameters if name in self.shapes]
        decayed = _decayed_by_trainer(model) if self.like_trainers else None
        readings: dict[str, Names | None] = {}
        if decayed is not None:
            halves = [[name for name in stored if (name in decayed) == decays] for decays in (True, False)]
            readings["in Trainer's two groups"] = self._only_way(halves)
        readings["in the order of the model's parameters"] = self._only_way([stored] * len(self.members))
        if not (from_trainer and self.like_trainers):
            with suppress(CheckpointError):
                readings["in the new optimizer's groups"] = self.in_groups(groups)
        fitting = {how: [list(group) for group in names] for how, names in readings.items() if names is not None}
        if not fitting:
            raise CheckpointError(
                f"it has no parameter names, and the shapes in its groups of {[len(each) for each in self.members]} "
                f"parameters do not tell which of the model's {len(stored)} they are, as when some layers were "
                f"frozen or the model is another; {ADD_NAMES}"
            )
        (how, names), *others = fitting.items()
        for other in (other for other, theirs in others if theirs != names):
            raise CheckpointError(
                f"it has no parameter names, and fits both {how} and {other}, which differ; {ADD_NAMES}"
            )
        return names, how

    def could_be_of(self, shape: Shape) -> bool:
        return any(member and self._takes(member, shape) for members in self.members for member in members)

    def _only_way(self, candidates: Names) -> Names | None:
        """Each group as a selection from its `candidates` in their order, if there is just one such."""
        found = []
        for members, names in zip(self.members, candidates, strict=True):
            earliest, latest = self._earliest(members, names), self._earliest(members[::-1], names[::-1])
            if len(earliest) < len(members) or earliest != latest[::-1]:
                return None
            found.append(earliest)
        return found if len({name for names in found for name in names}) == sum(map(len, found)) else None

    def _earliest(self, members: Sequence[_Member], names: Sequence[str]) -> list[str]:
        taken: list[str] = []
        for name in names:
            if len(taken) < len(members) and self._takes(members[len(taken)], self.shapes[name]):
                taken.append(name)
        return taken

    @staticmethod
    def _takes(member: _Member, parameter: Shape) -> bool:
        return all(_fits(shape, parameter) for shape in member.values())


def _decayed_by_trainer(model: nn.Module) -> set[str] | None:
    try:
        from transformers import Trainer
    except ImportError:
        return None
    return set(map(cleaner(model), Trainer.get_decay_parameter_names(None, model)))  # type: ignore[arg-type]


def _fits(state: Shape, parameter: Shape) -> bool:
    """Whether state of this shape can belong to the parameter: a scalar, the same shape, or a factor of it."""
    return len(state) in (0, len(parameter)) and all(a in (1, b) for a, b in zip(state, parameter, strict=False))
