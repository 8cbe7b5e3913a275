"""Free-form state as an outline of plain data, with its tensors set aside, and the way back.

An outline names classes, but none is ever imported: only those that the caller lists are built.
"""

import copy
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.errors import CheckpointError

KIND = "__outline__"  # A dict with this key stands for something that is not plain data. It is stored.
CODE = {KIND: "code"}  # What cannot be saved, such as a function. The present one stays.

_ATOMS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.Size)
_BUILT_IN: dict[str, Any] = {
    f"{kind.__module__}.{kind.__qualname__}": kind
    for kind in (dict, OrderedDict, defaultdict, Counter, list, tuple, set, frozenset, deque, int, float)
}


def is_plain(value: Any) -> bool:
    """Whether a value is its own outline."""
    if type(value) in (dict, OrderedDict, Counter):
        return KIND not in value and all(map(is_plain, value)) and all(map(is_plain, value.values()))
    return all(map(is_plain, value)) if type(value) in (list, tuple, set) else type(value) in _ATOMS


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor, or its shard, is no subclass with a form of its own, such as a quantized one."""
    return type(local(tensor)) in (Tensor, nn.Parameter)


@dataclass
class Outliner:
    references: Mapping[int, Any]  # By id, the names of objects that the reader has too.
    has_state: Callable[[Any], bool]  # Whether an object's attributes are saved. Otherwise it is code.
    tensors: list[Tensor] | None = field(default_factory=list)  # With None, they stay in the outline.
    classes: dict[str, type] = field(default_factory=dict)  # Those that a `Rebuilder` will need.
    _open: set[int] = field(default_factory=set)

    def outline(self, value: Any) -> Any:
        if id(value) in self.references:
            return {KIND: "reference", "name": self.references[id(value)]}
        if isinstance(value, Tensor):
            return self._tensor(value)
        if type(value) in _ATOMS:
            return value
        if id(value) in self._open:
            return CODE
        self._open.add(id(value))
        try:
            return self._container(value) if isinstance(value, _CONTAINERS) else self._other(value)
        finally:
            self._open.remove(id(value))

    def _tensor(self, tensor: Tensor) -> Any:
        if not is_ordinary(tensor):
            if isinstance(tensor, DTensor) or not hasattr(tensor, "__tensor_flatten__"):
                raise CheckpointError(f"a tensor of the type {type(local(tensor)).__name__} cannot be saved")
            names, context = tensor.__tensor_flatten__()  # The protocol by which torch takes a subclass apart.
            inner = {name: getattr(tensor, name) for name in names}
            return self._node("subclass", tensor, [inner, context, tensor.shape, tensor.stride()])
        if self.tensors is None:
            return tensor.detach().clone()
        number = next((n for n, other in enumerate(self.tensors) if other is tensor), len(self.tensors))
        self.tensors[number : number + 1] = [tensor]
        node = {KIND: "tensor", "number": number, "host": tensor.is_cpu}
        if isinstance(tensor, DTensor):
            node["shard_dim"] = getattr(tensor.placements[-1], "dim", None)
        elif tensor.layout == torch.strided and not tensor.is_contiguous():
            # A product with a transposed matrix rounds differently.
            node["stride"] = torch.empty_like(tensor, device="meta").stride()
        return node

    def _container(self, value: Any) -> Any:
        if type(value) is dict and KIND not in value and all(map(is_plain, value)):
            return {key: self.outline(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.outline, value))
        if is_plain(value):
            return copy.deepcopy(value)
        node = self._node("container", value, list(value.items() if isinstance(value, dict) else value))
        if isinstance(value, deque):
            node["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            node["factory"] = next((name for name, kind in _BUILT_IN.items() if kind is value.default_factory), None)
        return node

    def _other(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {KIND: "numpy", "dtype": value.dtype.name, "content": value.tolist()}
        if isinstance(value, torch.device):
            return {KIND: "device", "host": value.type == "cpu"}
        if isinstance(value, enum.Enum):
            return self._node("enum", value, value.name)
        if isinstance(value, torch.Generator):
            return {KIND: "generator", "host": value.device.type == "cpu", "content": self.outline(value.get_state())}
        if type(value) is random.Random:
            return {KIND: "random", "content": value.getstate()}
        if isinstance(value, np.random.RandomState):
            return {KIND: "numpy random", "content": self.outline(value.get_state(legacy=False))}
        if isinstance(value, np.random.Generator):
            return self._node("numpy generator", value.bit_generator, value.bit_generator.state)
        return self._node("object", value, dict(vars(value))) if self.has_state(value) else CODE

    def _node(self, kind: str, value: Any, content: Any) -> dict[str, Any]:
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        self.classes[name] = type(value)
        return {KIND: kind, "class": name, "content": self.outline(content)}


_CONTAINERS = (dict, list, tuple, set, frozenset, deque)


def nodes(outline: Any) -> Iterator[dict[str, Any]]:
    """The parts of an outline that are not plain data."""
    if isinstance(outline, dict) and KIND in outline:
        yield outline
    if isinstance(outline, dict | list | tuple):
        for item in outline.values() if isinstance(outline, dict) else outline:
            yield from nodes(item)


def as_data(outline: Any, tensors: Mapping[Any, Tensor]) -> Any:
    """The content of an outline in dicts, lists and tensors, for a reader that has none of its classes."""
    if type(outline) in (list, tuple):
        return type(outline)(as_data(item, tensors) for item in outline)
    if type(outline) is not dict:
        return outline
    if KIND not in outline:
        return {key: as_data(item, tensors) for key, item in outline.items()}
    if outline[KIND] == "tensor":
        return tensors[outline["number"]]
    content = as_data(outline.get("content", outline.get("name")), tensors)
    return content[0] if outline[KIND] == "subclass" else content


@dataclass
class Rebuilder:
    references: Mapping[Any, Any]  # By name.
    classes: Mapping[str, type]
    device: torch.device  # For what was not on the host.
    tensors: dict[int, Tensor] = field(default_factory=dict)
    _filled: dict[int, int] = field(default_factory=dict)  # By the id of a present tensor, the number that it took.

    def rebuild(self, outline: Any, present: Any = None) -> Any:
        """The value of an outline. Tensors, generators and objects of `present` are filled in place where they fit."""
        if type(outline) in (list, tuple):
            olds = [*(present if isinstance(present, list | tuple) else ()), *[None] * len(outline)]
            return type(outline)(map(self.rebuild, outline, olds))
        if type(outline) is not dict:
            return copy.deepcopy(outline)
        if KIND not in outline:
            known = present if isinstance(present, dict) else {}
            return {key: self.rebuild(item, known.get(key)) for key, item in outline.items()}
        match outline[KIND]:
            case "code":
                return present
            case "reference":
                return self.references.get(outline["name"], present)
            case "tensor":
                return self._tensor(outline["number"], present)
            case "device":
                return torch.device("cpu") if outline["host"] else self.device
            case "numpy":
                return np.array(outline["content"], outline["dtype"])[()]
            case "enum":
                return self._class(outline)[outline["content"]]
            case "subclass":
                return self._class(outline).__tensor_unflatten__(*self.rebuild(outline["content"]))
            case "container":
                return self._container(outline, present)
            case "object":
                same = f"{type(present).__module__}.{type(present).__qualname__}" == outline["class"]
                value = present if same else object.__new__(self._class(outline))
                vars(value).update(self.rebuild(outline["content"], vars(value)))
                return value
        return self._generator(outline, present)

    def _tensor(self, number: int, present: Any) -> Tensor:
        tensor = self.tensors[number]
        fits = type(present) is type(tensor) and _form(present) == _form(tensor)
        if not fits or self._filled.setdefault(id(present), number) != number:
            return tensor
        self.tensors[number] = present.copy_(tensor)
        return present

    def _container(self, node: dict[str, Any], present: Any) -> Any:
        kind = self._class(node)
        olds = list(present.items() if isinstance(present, dict) else present) if type(present) is kind else None
        items = self.rebuild(node["content"], olds)
        if issubclass(kind, defaultdict):
            return kind(getattr(present, "default_factory", _BUILT_IN.get(node["factory"])), items)
        if issubclass(kind, deque):
            return kind(items, node["maxlen"])
        return kind(dict(items)) if issubclass(kind, dict) else getattr(kind, "_make", kind)(items)

    def _generator(self, node: dict[str, Any], present: Any) -> Any:
        state = self.rebuild(node["content"])
        match node[KIND]:
            case "generator":
                fresh = torch.Generator("cpu" if node["host"] else self.device)
                return (present if isinstance(present, torch.Generator) else fresh).set_state(state)
            case "random":
                present = present if isinstance(present, random.Random) else random.Random()
                present.setstate(state)
            case "numpy random":
                present = present if isinstance(present, np.random.RandomState) else np.random.RandomState()
                present.set_state(state)
            case "numpy generator":
                if not isinstance(present, np.random.Generator):
                    present = np.random.Generator(self._class(node)())
                present.bit_generator.state = state
            case kind:
                raise CheckpointError(f"the checkpoint holds state of the kind {kind!r}; upgrade elastic-fsdp")
        return present

    def _class(self, node: dict[str, Any]) -> Any:
        if kind := self.classes.get(node["class"], _BUILT_IN.get(node["class"])):
            return kind
        raise CheckpointError(
            f"the checkpoint holds a {node['class']}, which your optimizer and scheduler do not make; put "
            "back their options, and the version of their package"
        )


def _form(tensor: Tensor) -> tuple[Any, ...]:
    stride = tensor.stride() if tensor.layout == torch.strided else object()
    return tensor.shape, tensor.dtype, tensor.device, stride, getattr(tensor, "placements", None)
