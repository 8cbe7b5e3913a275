"""bf16 for the plain loop: rounded copies of the weights compute, and nothing else is rounded unless it has to be."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from elastic_fsdp.training.batches import map_tensors, tensors_in


class Bf16:
    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        self._model = model
        # Batch normalisation keeps float32, and what the recipe has sharded follows its own policy.
        owned = {
            module: [p for p in module.parameters(recurse=False) if _is_rounded(p)]
            for module in model.modules()
            if not hasattr(module, "running_mean")
        }
        self._parameters = list(dict.fromkeys(p for parameters in owned.values() for p in parameters))
        blocks = [block for block in blocks if any(map(_is_rounded, block.parameters()))]
        self._modules = {model, *blocks, *(module for module in owned if owned[module])} & owned.keys()

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """Run one micro-batch in bf16. Its gradients are then added to those in the weights' own type."""
        kept = [(p, p.data, p.grad) for p in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
            parameter.data = parameter.data.to(torch.bfloat16)
        try:
            with ExitStack() as stack:
                for module in self._modules:
                    stack.enter_context(module.register_forward_pre_hook(_cast_activation, with_kwargs=True))
                with _CastWhereRefused():
                    yield
        finally:
            for parameter, weight, total in kept:
                rounded, gradient = parameter.data, parameter.grad
                if not torch.equal(rounded, weight.to(torch.bfloat16)):  # The forward pass wrote to it.
                    weight = torch.where(rounded == weight.to(torch.bfloat16), weight, rounded)
                parameter.grad = None
                parameter.data = weight
                if gradient is not None:
                    total = gradient.to(weight.dtype) if total is None else total.add_(gradient)
                parameter.grad = total

    @contextmanager
    def when_called(self, unless: Callable[[], bool]) -> Iterator[None]:
        """For code outside a pass, which sees the weights in their own type, but calls the model in bf16."""

        def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
            if unless():
                return None
            call.enter_context(self.one_pass())
            return _cast_activation(module, args, kwargs)

        with (
            ExitStack() as call,
            self._model.register_forward_pre_hook(enter, with_kwargs=True),
            self._model.register_forward_hook(lambda *_: call.close(), always_call=True),
        ):
            yield


def _is_rounded(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.dim() > 0 and not isinstance(parameter, DTensor)


def _cast_activation(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Cast a module's first batch of features, unless it is given one in bf16 already."""
    batches = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point() and tensor.dim() > 1]
    if not batches or any(tensor.dtype == torch.bfloat16 for tensor in batches):
        return None
    return map_tensors((args, kwargs), lambda tensor: tensor.to(torch.bfloat16) if tensor is batches[0] else tensor)


class _CastWhereRefused(TorchFunctionMode):
    """Where an operation refuses to mix bf16 with a wider type, as a matrix product does, tries it in one type."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, ValueError):
            floats = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()]
            if not {torch.bfloat16} < {tensor.dtype for tensor in floats}:
                raise
        in_place = getattr(func, "__name__", "").endswith("_") and func.__name__ != "__matmul__"
        dtype = floats[0].dtype if in_place else torch.bfloat16
        args, kwargs = map_tensors((args, kwargs), lambda t: t.to(dtype) if t.is_floating_point() else t)
        return func(*args, **(kwargs or {}))
