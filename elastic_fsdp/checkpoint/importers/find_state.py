"""Finding the model and the optimizers among whatever else someone saved."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.checkpoint.format.manifest import Key, dotted
from elastic_fsdp.checkpoint.state import Layout, Stored
from elastic_fsdp.distributed.fqn import unwrapped
from elastic_fsdp.errors import CheckpointError

_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network", "weights")


@dataclass(frozen=True)
class StoredOptimizer:
    state: dict[str, dict[str, Key]]  # By parameter, which is a name or the digits of an index, and by field.
    groups: list[dict[str, Any]]
    # Flattened state has no groups, but each parameter's hyperparameters. They are by name and option.
    options: dict[str, dict[str, Key]]


def optimizer_roots(entries: Mapping[Key, Layout | None]) -> list[Key]:
    """The paths under which there are `param_groups`."""
    roots = {
        path[:depth]: None
        for path in entries
        for depth, part in enumerate(path)
        if isinstance(part, str) and part.partition(".")[0] == "param_groups"
    }
    # Numbered roots such as optimizer_10 go by their number; others stay in the order in which they were saved.
    return sorted(roots, key=lambda root: _trailing_number(dotted(root)))


def _section(path: Key, root: Key) -> str:
    """The first name below `root`, or nothing for a path that lies elsewhere."""
    return str(path[len(root)]).partition(".")[0] if path[: len(root)] == root and path != root else ""


def _trailing_number(text: str) -> int:
    return int(text[len(text.rstrip("0123456789")) :][:9] or 0)


def find_model(entries: Mapping[Key, Layout | None]) -> dict[str, Key]:
    """The path of each of the model's tensors, and the root of each module's extra state, by unwrapped name."""
    roots = optimizer_roots(entries)
    paths = [path for path in entries if not any(_section(path, root) in ("state", "param_groups") for root in roots)]
    tensors = [path for path in paths if entries[path] is not None]
    if not tensors or tensors == [()]:
        raise CheckpointError("it holds no model: save the model's state_dict(), alone or under the key 'model'")
    root = _model_root(tensors)
    inside = [path for path in paths if path[: len(root)] == root]
    # A flat state dict at the top may have other things beside it, in dicts of their own.
    flat = not root and 2 * sum(len(path) == 1 for path in tensors) > len(tensors)
    model: dict[str, Key] = {}
    for path in inside:
        extra = [depth for depth, part in enumerate(path) if str(part).rpartition(".")[2] == "_extra_state"]
        if extra:
            model[unwrapped(dotted(path[len(root) : extra[0] + 1]))] = path[: extra[0] + 1]
        elif entries[path] is not None and (not flat or len(path) == 1):
            model[unwrapped(dotted(path[len(root) :]))] = path
    if any(name.rpartition(".")[2] in ("_flat_param", "flat_param") for name in model):
        raise CheckpointError(
            "it holds FullyShardedDataParallel's flat parameters, which have no names or shapes; "
            "save it again with StateDictType.SHARDED_STATE_DICT or FULL_STATE_DICT"
        )
    return model


def other_copies(entries: Mapping[Key, Layout | None], model: Mapping[str, Key]) -> list[str]:
    """The other places that hold tensors with the model's names, such as its moving average."""
    chosen = set(model.values())
    others = (path for path, entry in entries.items() if entry and len(path) > 1 and path not in chosen)
    return list(dict.fromkeys(dotted(path[:-1]) for path in others if unwrapped(str(path[-1])) in model))


def _model_root(tensors: Sequence[Key]) -> Key:
    root: Key = ()
    while True:
        below = [path[len(root) :] for path in tensors if path[: len(root)] == root]
        branches = {path[0] for path in below if len(path) > 1}
        direct = sum(len(path) == 1 for path in below)
        known = [key for key in _MODEL_KEYS if key in branches]
        if known:
            return (*root, known[0])
        if len(branches) != 1 or direct:
            return root
        root = (*root, *branches)


def find_optimizer(contents: Stored, root: Key) -> StoredOptimizer:
    state: dict[str, dict[str, Key]] = defaultdict(dict)
    flattened: dict[str, dict[str, Key]] = defaultdict(dict)
    for path in contents.entries:
        rest = path[len(root) :]
        if path[: len(root)] != root or not rest:
            continue
        section, _, tail = str(rest[0]).partition(".")
        name, _, field = tail.rpartition(".")
        if section == "state" and len(rest) == 3:
            state[unwrapped(str(rest[1]))][str(rest[2])] = path
        elif section == "state" and name:  # DCP's flatten_optimizer_state_dict
            state[unwrapped(name)][field] = path
        elif section == "param_groups" and name:
            flattened[unwrapped(name)][field] = path[: len(root) + 1]
        elif section == "state" and len(rest) > 3:
            raise CheckpointError(f"{dotted(path)} is nested state, which cannot be matched to a parameter")
    if flattened:
        return StoredOptimizer(dict(state), [{"params": list(flattened)}], dict(flattened))
    groups = read_subtree(contents, (*root, "param_groups"))
    if not isinstance(groups, list) or not all(isinstance(group, dict) and "params" in group for group in groups):
        raise CheckpointError(f"{dotted((*root, 'param_groups'))} is not a list of parameter groups")
    return StoredOptimizer(dict(state), groups, {})


def regroup(contents: Stored, optimizer: StoredOptimizer, groups: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
    """Flattened state in these groups of its parameters, and one more for those that they leave out."""
    grouped = {name for group in groups for name in group}
    rest = [name for name in optimizer.options if name not in grouped]
    return [
        {option: read_subtree(contents, path) for option, path in optimizer.options[group[0]].items()}
        | {"params": group}
        for group in (*groups, rest)
        if group
    ]


def read_subtree(contents: Stored, root: Key) -> Any:
    """The value at `root`, with the dicts and lists that flattening took apart."""
    values = contents.read([path for path in contents.entries if path[: len(root)] == root])
    return _nest({path[len(root) :]: value for path, value in values.items()})


def _nest(values: Mapping[Key, Any]) -> Any:
    if () in values:
        return values[()]
    children: dict[str | int, dict[Key, Any]] = defaultdict(dict)
    for path, value in values.items():
        children[path[0]][path[1:]] = value
    if children.keys() == set(range(len(children))):
        return [_nest(children[index]) for index in range(len(children))]
    return {key: _nest(child) for key, child in children.items()}


def parameter_names(optimizer: StoredOptimizer) -> dict[str, str] | None:
    """The name of each of the optimizer's parameters, or None if they were saved by position."""
    members = [member for group in optimizer.groups for member in group["params"]]
    if all(isinstance(member, str) for member in members):
        return {name: name for name in [*map(unwrapped, members), *optimizer.state]}
    if all("param_names" in group for group in optimizer.groups):
        names = [unwrapped(name) for group in optimizer.groups for name in group["param_names"]]
        return dict(zip(map(str, members), names, strict=False))
    return None
