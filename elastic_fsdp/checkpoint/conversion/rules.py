"""transformers' conversion mapping, applied to names first, and then to one small group of tensors at a time."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

Convert = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
_OLDEST = (5, 16)  # Earlier versions of transformers apply, record and undo their rules in other ways.
UPGRADE = "transformers {}.{} or later; upgrade it with pip install -U transformers".format(*_OLDEST)
TRANSPOSED = " (transposed)"  # After the label of a rule that transposes only where it must, and had to.


@dataclass(frozen=True)
class Group:
    """Tensors that are converted together."""

    names: tuple[str, ...]  # Those that `convert` takes.
    tensors: dict[str, Tensor]  # Those that it gives, on the meta device.
    convert: Convert


@dataclass(frozen=True)
class Step:
    """A group that has not been tried. Without `operations`, its one tensor only changes its name to `first`."""

    names: tuple[str, ...]
    first: str  # The name of its first result.
    operations: Convert | None = None
    rule: Any = None  # Whose operations they are.

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return self.operations(tensors) if self.operations else {self.first: tensors[self.names[0]]}

    def tried(self, on_meta: Mapping[str, Tensor]) -> Group:
        return Group(self.names, self.convert(on_meta), self.convert)


def can_convert() -> bool:
    """Whether the installed transformers is recent enough. An older one serves only to tell that a rule applies."""
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= _OLDEST


def rules_of(model: Any, *, legacy: bool = True) -> list[Any]:
    """Fresh rules for a model of transformers. Each notes whether it has been used."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model, add_legacy=legacy)


def label(rule: Any) -> str:
    """What tells a rule from the model's others, also in another process."""
    return f"{rule.scope_prefix or ''}: {', '.join(rule.source_patterns)} > {', '.join(rule.target_patterns)}"


def optional_transposes(rule: Any) -> list[Any]:
    """Its operations that pass over a tensor which has the module's shape, and so do nothing on the way back."""
    return [operation for operation in getattr(rule, "operations", ()) if getattr(operation, "check_dims", False)]


def to_modules(model: Any, rules: Sequence[Any], stored: Iterable[str], wanted: Collection[str]) -> list[Step]:
    """What `from_pretrained` would do with the `stored` tensors, as far as that leads to `wanted` ones."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _by_kind(rules)
    known = dict.fromkeys(wanted, True)
    members: dict[str, dict[str, str | None]] = {}
    for name in sorted(stored, key=dot_natural_key):
        first, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if first not in known and name in known:
            first, pattern = rename_source_key(name, [], [], model.base_model_prefix, known)
        if first in known:
            members.setdefault(first, {})[name] = pattern
    return [_step(model, first, patterns, converters, []) for first, patterns in members.items()]


def to_original(model: Any, rules: Sequence[Any], names: Iterable[str]) -> list[Step]:
    """What `save_pretrained` would do with the modules' tensors, had they been loaded by these `rules`."""
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    renamings, converters = _by_kind([rule.reverse_transform() for rule in reversed(rules)])
    members: dict[str, dict[str, str | None]] = {}
    steps = []
    for name in sorted(names, key=dot_natural_key):
        first, pattern = rename_source_key(name, [], converters)
        if pattern is None:
            steps.append(Step((name,), _renamed(name, renamings)))
        else:
            members.setdefault(first, {})[name] = pattern
    return steps + [_step(model, first, patterns, converters, renamings) for first, patterns in members.items()]


def _by_kind(rules: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Those that only rename, and those that have operations."""
    converters = [rule for rule in rules if hasattr(rule, "operations")]
    return [rule for rule in rules if not hasattr(rule, "operations")], converters


def _renamed(name: str, renamings: Sequence[Any]) -> str:
    for renaming in renamings:
        name, _ = renaming.rename_source_key(name)
    return name


def _step(model: Any, first: str, patterns: Mapping[str, str | None], converters: list[Any], after: list[Any]) -> Step:
    name, pattern = next(iter(patterns.items()))
    if pattern is None:
        return Step((name,), first)
    converter = next(each for each in reversed(converters) if pattern in each.source_patterns)
    matched = {name: pattern for name, pattern in patterns.items() if pattern is not None}
    return Step(tuple(matched), first, partial(_convert, model, converter, first, matched, after), converter)


def _convert(
    model: Any, rule: Any, first: str, patterns: Mapping[str, str], after: list[Any], tensors: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(rule)
    for name, pattern in patterns.items():
        converter.add_tensor(first, name, pattern, tensors[name])
    results = converter.convert(first, model=model, config=model.config)
    return {_renamed(name, after): value[0] if isinstance(value, list) else value for name, value in results.items()}
