"""Lets extras and step hooks treat sharded tensors as whole ones, where DTensor would quietly do something else."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.
from torch.utils.weak import WeakIdKeyDictionary

from elastic_fsdp.distributed.dtensor import fill, gathered, local
from elastic_fsdp.training.batches import map_tensors
from elastic_fsdp.training.optim.watch import is_cut, operands, reads_values, storage_of, written_by
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.writes import DATA

OnLine = Callable[[str], None]
OnWrite = Callable[[list[Tensor]], None]


class ShardWork:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._parameters = list(parameters)
        self._aliases = WeakIdKeyDictionary()  # What `.data` has returned, each with the id of its source.

    @contextmanager
    def running(
        self,
        on_rounding: OnLine = lambda _: None,
        on_write: OnWrite = lambda _: None,
        on_part: OnLine | None = None,
    ) -> Iterator[None]:
        """Run the user's code. `on_write` gets the tensors that are about to be changed in place.

        `on_rounding` gets the line of a sum over shards after which the code changed the model. `on_part` gets one
        that reads this rank's part of such a sum as a number. Without it, the ranks complete the sum together.
        """
        # A DTensor accepts `p.data = ...` and ignores it.
        data = property(self._get_data, self._set_data)
        mode = _AsWhole(self._parameters, on_rounding, on_write, on_part)
        with patch.object(DTensor, "data", data, create=True), mode:
            yield

    def _get_data(self, tensor: DTensor) -> Tensor:
        alias = DATA.__get__(tensor)
        self._aliases[alias] = id(tensor)
        return alias

    @torch.no_grad()
    def _set_data(self, tensor: DTensor, value: Tensor) -> None:
        if not isinstance(value, DTensor) or (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
            DATA.__set__(tensor, value)
            return
        # FSDP sees only what is written into the shard's memory, but `backup = p.data` must keep the old values.
        for alias in [alias for alias, source in self._aliases.items() if source == id(tensor)]:
            alias._local_tensor = alias._local_tensor.clone()  # Nothing public replaces a DTensor's shard.
            del self._aliases[alias]
        tensor.detach().copy_(value)


class _AsWhole(TorchDispatchMode):
    """Draws random numbers for whole tensors, and writes through views that cross the shards."""

    supports_higher_order_operators = True

    def __init__(
        self, parameters: list[Tensor], on_rounding: OnLine, on_write: OnWrite, on_part: OnLine | None
    ) -> None:
        super().__init__()
        self._parameters = parameters
        self._on_rounding = on_rounding
        self._on_write = on_write
        self._on_part = on_part
        self._summed_at = ""
        self._model: set[int] = set()  # The memory of the parameters and their gradients, once there has been a sum.
        self._gathered = WeakIdKeyDictionary()  # By the memory of a whole copy: the sharded tensor.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(func, "is_view") and func._schema.is_mutable:
            targets = written_by(func, args, kwargs)
            self._on_write(targets)
            for tensor in targets:
                _memory(tensor)  # Asking for it breaks a frozen weight's seal, which CUDA's foreach kernels may not.
        inputs = operands(*args, *kwargs.values())
        has_shards = any(isinstance(tensor, DTensor) for tensor in inputs)
        if not (has_shards or self._summed_at) or not hasattr(func, "is_view"):  # Or an operator such as `cond`.
            return func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default and _is_part(args[0]):  # The operator of `item()`.
            if self._on_part is None:
                return func(_whole(args[0]))
            self._on_part(user_line())
        written = written_by(func, args, kwargs)
        if self._summed_at and any(_memory(tensor) in self._model for tensor in written):
            self._on_rounding(self._summed_at)
        if self._gathered and written and isinstance(written[0], DTensor) and storage_of(written[0]) in self._gathered:
            return self._write_through(func, args, kwargs, written[0])
        if not (cut := [tensor for tensor in inputs if is_cut(tensor)]):
            return func(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags:
            return _draw(func, args, kwargs, cut[0], written)
        result = func(*args, **kwargs)
        if func.is_view and any(not is_cut(view) for view in operands(result)):
            return self._view_of_whole(func, args, kwargs)
        if not self._summed_at and any(map(_is_partial_sum, operands(result))):
            self._summed_at = user_line()
            tensors = (tensor for p in self._parameters for tensor in (p, p.grad) if tensor is not None)
            self._model = set(map(_memory, tensors)) - {0}
        return result

    def _view_of_whole(self, func: Any, args: Any, kwargs: Any) -> Any:
        """DTensor's own result is a view of a gathered copy too, but nothing leads from that back to the shards."""
        sharded = args[0]
        whole = _whole(sharded).clone(memory_format=torch.contiguous_format)
        self._gathered[whole.untyped_storage()] = sharded
        replicas = [Replicate()] * sharded.device_mesh.ndim
        return func(DTensor.from_local(whole, sharded.device_mesh, replicas), *args[1:], **kwargs)

    def _write_through(self, func: Any, args: Any, kwargs: Any, view: DTensor) -> Any:
        sharded = self._gathered[storage_of(view)]
        storage = local(view).untyped_storage()
        whole = local(view).new_empty(0, dtype=sharded.dtype).set_(storage).view(sharded.shape)
        whole.copy_(_whole(sharded))  # The shards may have changed since the view was made.
        args, kwargs = map_tensors((args, kwargs), lambda tensor: local(view) if tensor is view else _whole(tensor))
        func(*args, **kwargs)
        fill(sharded, whole)
        return view if func._schema.returns else None


def _draw(func: Any, args: Any, kwargs: Any, like: Any, written: list[Tensor]) -> Any:
    """All ranks have the same seed here, so each can draw all the numbers and keep its own."""

    def whole(tensor: Tensor) -> Tensor:
        if is_cut(tensor) and (not reads_values(func) or any(tensor is each for each in written)):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        return _whole(tensor)

    def sharded(result: Tensor) -> Tensor:
        if result.shape != like.shape:
            return DTensor.from_local(result, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
        target = written[0] if written else torch.empty_like(like, dtype=result.dtype)
        fill(target, result)
        return target

    args, kwargs = map_tensors((args, kwargs), whole)
    return map_tensors(func(*args, **kwargs), sharded)


def _whole(tensor: Tensor) -> Tensor:
    return gathered(tensor).to(tensor.device) if isinstance(tensor, DTensor) else tensor


def _memory(tensor: Tensor) -> int:
    return 0 if (storage := storage_of(tensor)) is None else storage.data_ptr()


def _is_part(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and not tensor.placements[-1].is_replicate()


def _is_partial_sum(tensor: Tensor) -> bool:
    if not isinstance(tensor, DTensor) or not tensor.is_floating_point():
        return False
    return getattr(tensor.placements[-1], "reduce_op", None) in ("sum", "avg")
