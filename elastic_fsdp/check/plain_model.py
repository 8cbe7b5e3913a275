"""A model of the plain loop: its initial values, its modes, and the average of its weights."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.check.records import BUFFER, PARAMETER, Name, Record, dense, live_tensors
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.fqn import cleaner, parameters


def set_up(model: nn.Module, config: Config, device: torch.device, start: Record) -> bool:
    """Move it to the device. True if it has taken from `start` what is left to files, or to the meta device's rules."""
    borrowed = _borrowed(model, config)
    _materialize(model, device)
    if borrowed:
        take(model, start, borrowed.__contains__)
        # The model's hooks see a load. The workers' values have been through them already.
        model.load_state_dict(model.state_dict(), strict=False)
        take(model, start, borrowed.__contains__)
    return bool(borrowed)


def take(model: nn.Module, record: Record, wanted: Callable[[Name], bool] = lambda name: True) -> None:
    """Give parameters and buffers the workers' values."""
    for name, tensor in live_tensors(model, {}).items():
        theirs = record.get(name) if wanted(name) else None
        if theirs is not None and theirs.shape == tensor.shape and not torch.equal(dense(tensor).cpu(), theirs):
            local(tensor).data.copy_(theirs)


def gradients(model: nn.Module) -> dict[str, Tensor]:
    return {path: local(p.grad) for path, p in parameters(model).items() if p.grad is not None}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, which leaves no trace in the buffers."""
    modes = {module: module.training for module in model.modules()}
    put_back = remember_buffers(model)
    model.eval()
    try:
        yield
    finally:
        put_back()
        for module, training in modes.items():
            if module.training != training:
                module.train(training)


def remember_buffers(model: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the buffers back as they are now."""
    kept = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]

    def put_back() -> None:
        saved = {id(tensor) for name, tensor in live_tensors(model, {}).items() if name.kind == BUFFER}
        for module, name, buffer, value in kept:
            current = getattr(module, name, None)
            # A cache that was built anew stays: the module may have noted its size elsewhere.
            if current is buffer or id(current) in saved or getattr(current, "shape", None) == value.shape:
                if buffer.shape != value.shape or not torch.equal(dense(buffer), dense(value)):
                    buffer.data = value.clone()
                setattr(module, name, buffer)

    return put_back


class Average:
    """As torch's `AveragedModel` keeps one. A parameter that has had no gradient is its own average."""

    def __init__(self, decay: float | None) -> None:
        self._decay = decay or 0.0
        self._tensors: dict[Tensor, Tensor] = {}
        self._begun = False

    def include(self, reached: list[Tensor]) -> None:
        for parameter in reached if self._decay else ():
            if parameter not in self._tensors:
                wide = torch.promote_types(parameter.dtype, torch.float32)
                self._tensors[parameter] = local(parameter).detach().to(wide, copy=True)

    def update(self) -> None:
        self._tensors, self._begun = self._next(), bool(self._tensors)

    @contextmanager
    def applied(self, *, ahead: bool) -> Iterator[None]:
        """With `ahead`, the average includes the weights as they are now."""
        originals = {parameter: local(parameter).detach().clone() for parameter in self._tensors}
        for parameter, average in (self._next() if ahead else self._tensors).items():
            local(parameter).data.copy_(average)
        yield
        for parameter, original in originals.items():
            local(parameter).data.copy_(original)

    def _next(self) -> dict[Tensor, Tensor]:
        share = 1 - self._decay if self._begun else 1.0
        return {p: mean.lerp(local(p).detach().to(mean.dtype), share) for p, mean in self._tensors.items()}


def _borrowed(model: nn.Module, config: Config) -> set[Name]:
    """The tensors to which the factory does not give their initial values."""
    clean = cleaner(model)
    loaded = [
        clean(f"{path}.") if path else ""
        for path, module in model.named_modules()
        if config.init_from or isinstance(vars(module).get("initial_weights"), str | os.PathLike)
    ]
    return {
        name
        for name, tensor in live_tensors(model, {}).items()
        if tensor.is_meta or (name.kind in (PARAMETER, BUFFER) and name.path.startswith(tuple(loaded)))
    }


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Move the model to `device`. Unlike `to_empty`, it keeps ties, hooks and the values that there are."""
    if any(isinstance(p, DTensor) and p.is_meta for p in model.parameters()):
        values = {name: dense(tensor) for name, tensor in live_tensors(model, {}).items() if not tensor.is_meta}
        model.to_empty(device=device)
        for name, tensor in live_tensors(model, {}).items():
            if name in values:
                local(tensor).data.copy_(values[name])
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_meta:
            real = torch.zeros_like(tensor, device=device)
            real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
            vars(real).update(vars(tensor))
            # Nothing public lists a tensor's hooks. Assigning them registers them with its new contents.
            hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
            torch.utils.swap_tensors(tensor, real)
            for attribute, value in hooks.items():
                if value:
                    setattr(tensor, attribute, value)
    if device.type != "cpu":
        model.to(device)
