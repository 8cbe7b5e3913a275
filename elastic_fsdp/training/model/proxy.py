"""Parameters that stand for another tensor, which they look up in each operation."""

import math
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import map_tensors, tensors_in

# What an operation needs of a tensor: its shape and the like, its values, or its place in autograd's graph.
Need = Literal["metadata", "values", "graph"]

METADATA = frozenset(
    {"device", "dim", "dtype", "element_size", "get_device", "is_complex", "is_contiguous", "is_cpu", "is_cuda"}
    | {"is_floating_point", "is_leaf", "is_meta", "is_sparse", "itemsize", "layout", "nbytes", "ndim", "ndimension"}
    | {"nelement", "numel", "requires_grad", "requires_grad_", "shape", "size", "grad", "grad_fn", "__len__"}
)


class ParameterProxy(nn.Parameter):
    resolve: Callable[[Need], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operation_name(func)
        need: Need = "metadata" if name in METADATA else "values"
        if func is torch.autograd.grad:
            need = "graph"
        elif not torch.is_grad_enabled() and any(isinstance(each, DTensor) for each in tensors_in((args, kwargs))):
            need = "metadata"  # The code works on shards.
        args, kwargs = map_tensors((args, kwargs or {}), lambda t: t.resolve(need) if isinstance(t, cls) else t)
        if name == "data":  # By name, since the target may have a property of its own.
            return setattr(args[0], name, args[1]) if args[1:] else args[0].data
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "resolve" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.resolve("metadata"), name)

    def full_tensor(self) -> Tensor:
        """For code that expects a DTensor."""
        whole = self.resolve("values")
        return whole.full_tensor() if isinstance(whole, DTensor | ParameterProxy) else whole


def operation_name(func: Any) -> str:
    """The name of a function that `__torch_function__` was given, or of the property that it gets or sets."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else name


def make_proxy(parameter: nn.Parameter, name: str, resolve: Callable[[Need], Tensor]) -> ParameterProxy:
    """Turn `parameter` itself into a proxy, and free its memory."""

    def refuse(_: Tensor) -> NoReturn:
        raise RecipeError(
            f"{name} goes straight into an autograd.Function, from outside the module that holds it, so its gradient "
            "would be lost. Pass parameter.clone() instead"
        )

    # Native code that takes no notice of the proxy finds NaN.
    fill = math.nan if parameter.is_floating_point() else 0
    parameter.data = parameter.new_full((), fill).expand(parameter.shape)
    if parameter.requires_grad:
        parameter.register_hook(refuse)
    vars(parameter).clear()
    parameter.__class__ = ParameterProxy
    assert isinstance(parameter, ParameterProxy)
    parameter.resolve = resolve
    return parameter
