"""A copy of an optimizer that shares nothing with the user's objects, and steps on made-up weights and gradients."""

import copy
import enum
import functools
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from elastic_fsdp.distributed.dtensor import fill, local
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.training.optim.attributes import STEP_HOOKS, Parts, has_modes, parameter_id
from elastic_fsdp.training.optim.state import OptimizerState
from elastic_fsdp.training.optim.watch import ModelTensors, Watch

Shape = tuple[int, ...]
# The whole weights (step 0) or gradient of a parameter, from its number, the step and its shape.
Values = Callable[[int, int, Shape], Tensor]


def noise(number: int, step: int, shape: Shape) -> Tensor:
    """Gradients that share a direction, and grow from tiny to huge so that any clipping sets in."""
    common, own = (torch.randn(shape, generator=torch.Generator().manual_seed(number * 100 + n)) for n in (99, step))
    return own * 0.05 if step == 0 else (common + own) * (1 + number % 3) * 3.0 ** (step - 7)


class Trial:
    """`tried` are the parameters that stay in the groups. Each has a stand-in whose shape is `resize` of its own."""

    def __init__(
        self,
        optimizer: Any,
        named: Mapping[str, Tensor],
        tried: Mapping[str, Tensor],
        model: ModelTensors,
        *,
        sharded: bool,
        resize: Callable[[Shape], Shape] = tuple,
        values: Values | None = noise,
    ) -> None:
        self.steps = 0
        self.history: list[dict[str, Tensor]] = []  # This rank's weights after each step.
        self.watch = Watch(model, sharded=sharded)
        self._values = values
        shapes = {parameter.shape for parameter in named.values()}

        def stand_in(tensor: Tensor) -> Tensor:
            follows = tensor.shape in shapes and (isinstance(tensor, DTensor) or tensor.numel() > 1)
            shape = resize(tuple(tensor.shape)) if follows else tuple(tensor.shape)
            if shape == tensor.shape and not isinstance(tensor, DTensor):
                return tensor.detach().clone()
            # What the constructor made from the weights may be anything yet, and would take a collective to read.
            if not (sharded and isinstance(tensor, DTensor)):
                return torch.ones(shape, dtype=tensor.dtype, device=tensor.device)
            if shape == tensor.shape:
                return torch.ones_like(tensor)
            form = {"dtype": tensor.dtype, "device_mesh": tensor.device_mesh, "placements": tensor.placements}
            return dtensor.ones(shape, **form).to(tensor.device)  # type: ignore[arg-type]

        self.named = {name: nn.Parameter(stand_in(p), p.requires_grad) for name, p in tried.items()}
        originals = {id(parameter) for parameter in named.values()}
        copier = _Copier(Parts(optimizer), stand_in, model, originals)
        copier.done = {id(tried[name]): parameter for name, parameter in self.named.items()}
        copier.stand_ins = dict(copier.done)
        for number, (name, parameter) in enumerate(self.named.items()):
            vars(parameter).update({k: copier.copy(v) for k, v in vars(tried[name]).items() if k != "_is_param"})
            self._fill(parameter, number)
        # FSDP sees only what is written into this memory, and not a tensor that is put in its place.
        self._weights = {name: local(p).detach() if sharded else p for name, p in self.named.items()}
        self.start = self.weights()
        self.optimizer = copier.copy(optimizer)
        Parts(self.optimizer).narrow(lambda parameter: id(parameter) not in originals)
        self.state = OptimizerState(self.optimizer, self.named, {})

    def run(self, until: int) -> "Trial":
        if self.steps == 0 and has_modes(self.optimizer):
            self.call("train")
        while self.steps < until:
            self.steps += 1
            for number, parameter in enumerate(self.named.values()):
                if parameter.requires_grad:
                    parameter.grad = torch.ones_like(parameter)
                    self._fill(parameter.grad, number)
            seed_all(0, self.steps, 0, "trial")
            self.call("step")
            for parameter in self.named.values():
                parameter.grad = None
            if self._values:
                self.history.append(self.weights())
        return self

    def call(self, name: str) -> None:
        with self._isolated():
            self.state.call(name)

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().clone() for name, weight in self._weights.items()} if self._values else {}

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._weights[name].copy_(weight)

    def _fill(self, tensor: Tensor, number: int) -> None:
        if self._values:
            fill(tensor, self._values(number, self.steps, tuple(tensor.shape)))

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        disabled = logging.root.manager.disable
        logging.disable(logging.ERROR)  # torch logs the traceback of some failures, which here are expected.
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                self.state.parts.wrapping_hooks(lambda _: lambda *args, **kwargs: None),  # The global ones.
                torch.compiler.set_stance("force_eager"),
                self.watch,
            ):
                yield
        finally:
            logging.disable(disabled)


class _Copier:
    """`copy.deepcopy` would lose an optimizer's attributes to `__getstate__`, and share what its functions hold."""

    def __init__(self, parts: Parts, tensor: Callable[[Tensor], Tensor], model: ModelTensors, ids: set[int]) -> None:
        self.done: dict[int, Any] = {}
        self.stand_ins: dict[int, Any] = {}
        self._parts = parts
        self._tensor = tensor
        self._model = model
        self._parameter_ids = ids
        self._originals: list[Any] = []  # Kept, so that no id is used twice.

    def copy(self, value: Any) -> Any:
        if type(value) is int:
            return id(self.stand_ins[value]) if value in self.stand_ins else value
        if value is None or isinstance(value, str | float | type | enum.Enum):
            return value
        if id(value) not in self.done:
            self._originals.append(value)
            self.done[id(value)] = self._new(value)
        return self.done[id(value)]

    def _new(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value if value in self._model else self._tensor(value)  # The watch guards the model's.
        if isinstance(value, dict):
            new = self.done[id(value)] = copy.copy(value)
            new.clear()
            for key, item in value.items():
                if parameter_id(key) in self.stand_ins or parameter_id(key) not in self._parameter_ids:
                    new[self.copy(key)] = self.copy(item)
            return new
        if isinstance(value, list):
            items = self.done[id(value)] = copy.copy(value)
            items[:] = map(self.copy, value)
            return items
        if isinstance(value, tuple | set | frozenset):
            return getattr(type(value), "_make", type(value))([self.copy(item) for item in value])
        if isinstance(value, nn.Module) or self._parts.belongs(value):
            return self._object(value)
        if isinstance(value, FunctionType | MethodType | functools.partial | weakref.ref):
            return self._callable(value)
        if isinstance(getattr(value, "__self__", None), list | dict | set):  # Such as `log.append`.
            return getattr(self.copy(value.__self__), value.__name__)
        if type(value).__module__.startswith("torch.distributed"):
            return value
        try:
            return copy.deepcopy(value, dict(self.stand_ins))
        except Exception:  # An open file, a lock or a module.
            return value

    def _object(self, value: Any) -> Any:
        new = self.done[id(value)] = object.__new__(type(value))
        for name, item in vars(value).items():
            if name in STEP_HOOKS:
                vars(new)[name] = type(item)()
            elif isinstance(value, nn.Module) and name in ("_parameters", "_buffers", "_modules"):
                vars(new)[name] = {key: self.copy(member) for key, member in item.items()}
            elif isinstance(value, nn.Module) and (name.startswith("_") or callable(item)):  # FSDP's, above all.
                vars(new)[name] = item
            else:
                vars(new)[name] = self.copy(item)
        return new

    def _callable(self, value: Any) -> Any:
        if isinstance(value, weakref.ref):
            return value if value() is None else weakref.ref(self.copy(value()))
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        if value.__globals__.get("__name__", "").startswith("torch._"):  # The compiler's wrappers hold its own state.
            return value
        originals = value.__closure__ or ()
        fresh = [cell for cell in originals if id(cell) not in self.done]  # Functions may share a variable.
        self.done |= {id(cell): CellType() for cell in fresh}
        cells = tuple(self.done[id(cell)] for cell in originals)
        new = self.done[id(value)] = FunctionType(value.__code__, value.__globals__, value.__name__, None, cells)
        new.__defaults__, new.__kwdefaults__ = self.copy(value.__defaults__), self.copy(value.__kwdefaults__)
        vars(new).update(vars(value))
        for cell in fresh:
            if cell != CellType():  # It is empty until its variable is set.
                self.done[id(cell)].cell_contents = self.copy(cell.cell_contents)
        return new
