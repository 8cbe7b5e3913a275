"""A source's tensors as transformers would convert them for a model, read so that a rank takes only its own part."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from elastic_fsdp.checkpoint.conversion.rules import (
    TRANSPOSED,
    UPGRADE,
    Step,
    can_convert,
    label,
    optional_transposes,
    rules_of,
    to_modules,
)
from elastic_fsdp.checkpoint.conversion.skeleton import skeletons
from elastic_fsdp.checkpoint.conversion.trace import Copy, Read, Traced, plan, trace
from elastic_fsdp.checkpoint.format import boxes
from elastic_fsdp.checkpoint.format.boxes import Shape
from elastic_fsdp.checkpoint.format.manifest import Key
from elastic_fsdp.checkpoint.importers.lazy_tensors import Files, read_boxes
from elastic_fsdp.checkpoint.importers.match_names import without_peft
from elastic_fsdp.checkpoint.io.local_shards import ShardLocator
from elastic_fsdp.checkpoint.state import Layout, Stored
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.text import listing

_WRAPPER_PREFIXES = ("", "model.", "module.")  # Under which a source may have the model, beside the model's own.
_PENDING_COPIES = 8  # Each holds a piece of scratch memory until its reads are done.


@dataclass(frozen=True)
class Converted:
    """One result of a step that has operations."""

    step: Step
    result: str
    paths: Mapping[str, Key]  # Where each of the step's tensors is stored.
    layout: Layout
    traced: Traced | None


@dataclass(frozen=True)
class Conversion:
    """One way to fill a model of transformers. Its dicts go by the names in the whole model."""

    kind: str
    prefix: str  # Of the model's names.
    dropped: str  # From the stored names.
    renamed: dict[str, str]  # The stored name of each tensor that needs no more than another name.
    converted: dict[str, Converted]
    consumed: set[str]  # The stored names.
    rules: list[str]  # Those that it uses.
    problems: dict[str, str]


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers under all their names. Unlike `state_dict`, it runs no hooks."""
    clean = cleaner(model)
    named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return {clean(name): tensor for name, tensor in named}


def conversions(
    model: nn.Module, names: Collection[str], contents: Stored, paths: Mapping[str, Key], matched: Mapping[str, str]
) -> list[Conversion]:
    """A conversion for each model of transformers in `model` that it fills better than the names `matched` do."""
    if not (found := skeletons(model)):
        return []
    live = {name: tensor for name, tensor in tensors_of(model).items() if name in names}
    layouts = {stored: layout for stored, path in paths.items() if (layout := contents.entries.get(path))}
    as_they_are = {stored: name for stored, name in matched.items() if stored in layouts and name in live}

    def filled(shapes: Mapping[str, Shape | None]) -> tuple[int, int]:
        fitting = [name for name, shape in shapes.items() if shape == live[name].shape]
        return len({id(live[name]) for name in shapes}), len({id(live[name]) for name in fitting})

    def unconverted(prefix: str, consumed: Collection[str] = ()) -> tuple[int, int]:
        pairs = as_they_are.items()
        return filled({name: layouts[old][0] for old, name in pairs if name.startswith(prefix) or old in consumed})

    scored = []
    for prefix, bare in found.items():
        own = {name: tuple(tensor.shape) for name, tensor in live.items() if name.startswith(prefix)}
        if unconverted(prefix) == filled(own):
            continue
        usual = without_peft(prefix)
        for dropped in dict.fromkeys([usual, *_WRAPPER_PREFIXES]):
            each = _convert(bare, prefix, own, dropped, layouts, paths)
            shapes: dict[str, Shape | None] = dict.fromkeys(each.problems)
            shapes |= {name: layouts[stored][0] for name, stored in each.renamed.items()}
            score = filled(shapes | {name: tensor.layout[0] for name, tensor in each.converted.items()})
            plausible = dropped == usual or 2 * score[0] > min(len(layouts), len(own))
            if plausible and score > unconverted(prefix, each.consumed):
                scored.append(((*score, dropped == usual), each))
            if score == filled(own):
                break
    chosen = _without_rivals(scored)
    for problem in chain.from_iterable(each.problems.values() for each in chosen):
        raise CheckpointError(problem)
    return chosen


def _without_rivals(scored: list[tuple[tuple[int, int, bool], Conversion]]) -> list[Conversion]:
    """The best for each model. Of two models that want the same tensors, only one that is clearly better gets them."""
    prefixes = dict.fromkeys(each.prefix for _, each in scored)
    best = [max((pair for pair in scored if pair[1].prefix == at), key=lambda pair: pair[0]) for at in prefixes]
    return [
        each
        for score, each in best
        if not any(rival is not each and theirs >= score and rival.consumed & each.consumed for theirs, rival in best)
    ]


def _convert(
    model: Any, prefix: str, names: Iterable[str], dropped: str, layouts: Mapping[str, Layout], paths: Mapping[str, Key]
) -> Conversion:
    wanted = {without_peft(name.removeprefix(prefix)).replace(".base_model.model.", "."): name for name in names}
    offered = {plain[len(dropped) :]: old for old in layouts if (plain := without_peft(old)).startswith(dropped)}
    rules = rules_of(model)
    steps = to_modules(model, rules, offered, wanted)
    found = Conversion(type(model).__name__, prefix, dropped, {}, {}, set(), [], {})
    usable = steps if can_convert() else to_modules(model, [], offered, wanted)
    possible = {(step.first, step.operations) for step in usable}
    for step in steps:
        stored = {name: offered[name] for name in step.names}
        found.consumed.update(stored.values())
        if (step.first, step.operations) not in possible:
            found.problems[wanted[step.first]] = f"converting {stored[step.names[0]]} to {step.first} needs {UPGRADE}"
            continue
        if step.operations is None:
            found.renamed[wanted[step.first]] = stored[step.names[0]]
            continue
        inputs = {name: _on_meta(layouts[old]) for name, old in stored.items()}
        try:
            results = trace(step.convert, inputs)
        except (RuntimeError, ValueError, LookupError, AttributeError, TypeError) as error:
            found.problems[wanted[step.first]] = (
                f"transformers cannot convert {listing(stored.values(), 3)} to {step.first} ({error!s:.200}); "
                "check that the files are whole, unquantized, and of a model with this configuration"
            )
            continue
        # A quantized input shows in the results, so that they are refused like any other quantized weight.
        coarse = [each.dtype for each in inputs.values() if each.itemsize == 1 or not each.is_floating_point()]
        places = {name: paths[old] for name, old in stored.items()}
        for result in results.keys() & wanted.keys():
            tensor, traced = results[result]
            layout = (tuple(tensor.shape), coarse[0] if coarse else tensor.dtype)
            found.converted[wanted[result]] = Converted(step, result, places, layout, traced)
    if can_convert():
        for rule in (rule for rule in rules if rule.was_used()):
            made = [each for each in found.converted.values() if each.step.rule is rule]
            reshaped = all(each.layout[0] != layouts[offered[each.step.names[0]]][0] for each in made)
            found.rules.append(label(rule) + TRANSPOSED * bool(optional_transposes(rule) and made and reshaped))
    return found


def _on_meta(layout: Layout) -> Tensor:
    return torch.empty(layout[0], dtype=layout[1], device="meta")


@torch.no_grad()
def read_converted(contents: Stored, targets: Iterable[tuple[Converted, Tensor]]) -> None:
    """Fill the local part of each target."""
    locator = ShardLocator()
    plans = []
    untraced: dict[int, list[tuple[Converted, Tensor, Shape]]] = {}
    for each, target in targets:
        if (shard := locator.locate(each.result, target)) is None:
            continue
        if each.traced and isinstance(contents, Files):
            plans.append((each.paths, plan(each.traced, shard[1], shard[0].detach())))
        else:
            untraced.setdefault(id(each.step), []).append((each, *shard))
    if isinstance(contents, Files):
        _carry_out(contents, plans)
    for shards in untraced.values():
        _read_whole(contents, shards)


def _carry_out(files: Files, plans: Iterable[tuple[Mapping[str, Key], Iterator[Read | Copy]]]) -> None:
    reads: list[tuple[Key, Shape, Tensor]] = []
    copies: list[Copy] = []

    def flush() -> None:
        read_boxes(files.items, reads)
        for copy in copies:
            copy.out.copy_(copy.scratch)
        reads.clear()
        copies.clear()

    for paths, actions in plans:
        for action in actions:
            if isinstance(action, Read):
                reads.append((paths[action.name], action.origin, action.out))
                continue
            copies.append(action)
            if len(copies) == _PENDING_COPIES:
                flush()
    flush()


def _read_whole(contents: Stored, shards: list[tuple[Converted, Tensor, Shape]]) -> None:
    """Read all that one step takes, convert it, and keep the local parts."""
    step, paths = shards[0][0].step, shards[0][0].paths
    values = contents.read(list(paths.values()))
    results = step.convert({name: values[path] for name, path in paths.items()})
    for each, local, origin in shards:
        local.detach().copy_(results[each.result][boxes.slices(origin, local.shape)])
