"""Finding one's way in an optimizer object: the optimizers that it wraps, its helpers, its groups and its hooks."""

import dataclasses
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# torch has no public way to list hooks.
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
STATE_DICT_HOOKS = ("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks")
HOOKS = (*STEP_HOOKS, *STATE_DICT_HOOKS, *(name.replace("_state", "_load_state") for name in STATE_DICT_HOOKS))


def is_optimizer(value: Any) -> bool:
    """Some wrappers do not inherit from `Optimizer`."""
    return isinstance(value, Optimizer) or (hasattr(type(value), "step") and hasattr(value, "param_groups"))


def has_modes(optimizer: Any) -> bool:
    """Whether the optimizer has other weights for evaluation than for training, as schedule-free ones do."""
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


class Parts:
    """An optimizer or a scheduler, and the objects that belong to it. A logger or a model that it holds does not."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.by_path: dict[str, Any] = {}  # Each path ends in a dot, but for the root's, which is empty.
        self._packages: set[str] = set()
        self._add("", root)

    def belongs(self, value: Any) -> bool:
        if isinstance(value, nn.Module | Tensor | type) or not hasattr(value, "__dict__"):
            return False
        if isinstance(value, SimpleNamespace | LRScheduler) or dataclasses.is_dataclass(value) or is_optimizer(value):
            return True
        return _package(type(value)) in self._packages

    def attributes(self) -> Iterator[tuple[str, Any]]:
        """The path and value of each part's attributes, less the bookkeeping of torch."""
        for path, part in self.by_path.items():
            for name, value in vars(part).items():
                if name not in HOOKS and name != "_opt_called":
                    yield path + name, value

    def holder(self, path: str) -> tuple[dict[str, Any] | None, str]:
        """The `vars` of the part that has this attribute, if there is such a part, and the attribute's name."""
        name = path.rpartition(".")[2]
        part = self.by_path.get(path.removesuffix(name))
        return None if part is None else vars(part), name

    def groups(self) -> list[dict[str, Any]]:
        optimizers = filter(is_optimizer, self.by_path.values())
        return list({id(group): group for each in optimizers for group in each.param_groups}.values())

    def tables(self) -> dict[str, dict[Any, Any]]:
        """The dicts that may have an entry for each parameter, by path. The optimizer's `state` is the first."""
        found = {"state": getattr(self.root, "state", None)} | dict(self.attributes())
        firsts: dict[int, str] = {}
        return {p: t for p, t in found.items() if isinstance(t, dict) and firsts.setdefault(id(t), p) == p}

    def replace(self, convert: Callable[[Any], Any], closed: Container[int] = ()) -> None:
        """Convert every tensor and key, in place. What a dict holds for the parameters in `closed` is not entered."""
        self.converted(self.root, convert, closed)

    def converted(self, root: Any, convert: Callable[[Any], Any], closed: Container[int] = ()) -> Any:
        """`replace`, for one value."""
        seen: dict[int, Any] = {}

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor) or type(value) is int:
                return convert(value)
            if isinstance(value, tuple):
                items = list(map(visit, value))
                same = all(new is old for new, old in zip(items, value, strict=True))
                return value if same else getattr(type(value), "_make", type(value))(items)
            if id(value) in seen or isinstance(value, str | float):
                return value
            seen[id(value)] = value
            if isinstance(value, dict):
                pairs = [(convert(k), v if parameter_id(k) in closed else visit(v)) for k, v in value.items()]
                if any(k is not old or v is not value[old] for (k, v), old in zip(pairs, value, strict=True)):
                    value.clear()
                    value.update(dict(pairs))
            elif isinstance(value, list):
                value[:] = map(visit, value)
            elif isinstance(value, set):
                members = list(map(visit, value))
                value.clear()
                value.update(members)
            elif self.belongs(value):
                visit(vars(value))
            return value

        return visit(root)

    def narrow(self, keep: Callable[[Tensor], bool]) -> Callable[[], None]:
        """Leave only some parameters in the groups. Returns the function that puts the others back."""
        originals = []
        for group in self.groups():
            kept = list(map(keep, group["params"]))
            for key in ("params", "param_names") if "param_names" in group else ("params",):
                originals.append((group, key, group[key]))
                group[key] = [item for item, is_kept in zip(group[key], kept, strict=False) if is_kept]

        def widen() -> None:
            for group, key, items in originals:
                group[key] = items

        return widen

    @contextmanager
    def wrapping_hooks(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Put `wrap(hook)` in the place of each hook that a step runs."""
        tables: list[Any] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
        tables += [vars(part).get(name, {}) for part in self.by_path.values() for name in STEP_HOOKS]
        hooks = [(table, *pair) for table in {id(each): each for each in tables}.values() for pair in table.items()]
        for table, key, hook in hooks:
            table[key] = wrap(hook)
        try:
            yield
        finally:
            for table, key, hook in hooks:
                if key in table:  # A hook may remove itself.
                    table[key] = hook

    def _add(self, path: str, part: Any) -> None:
        if any(part is known for known in self.by_path.values()):
            return
        self.by_path[path] = part
        if not path or is_optimizer(part):
            self._packages |= set(map(_package, type(part).__mro__)) - {"builtins", "abc", "typing", "torch"}
        for name, value in vars(part).items():
            if self.belongs(value):
                self._add(f"{path}{name}.", value)
            elif isinstance(value, list | tuple | dict):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(key, int | str) and is_optimizer(item):
                        self._add(f"{path}{name}.{key}.", item)


def parameter_id(key: Any) -> int:
    """The id of what a dict's key stands for. Optimizers use both parameters and their ids as keys."""
    return key if type(key) is int else id(key)


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]
