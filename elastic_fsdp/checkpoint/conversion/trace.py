"""Which stored elements a box of a converted tensor is made of.

A conversion runs once on the meta device, where torch shows it as views, copies and concatenations, whatever
transformers calls its operations. A box is then followed back through those.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from elastic_fsdp.checkpoint.conversion.rules import Convert
from elastic_fsdp.checkpoint.format import boxes
from elastic_fsdp.checkpoint.format.boxes import Box, Shape

_SCRATCH_BYTES = 8 * 2**20  # The most in one piece that has to be rearranged after it is read.
_aten = torch.ops.aten


@dataclass(frozen=True)
class _Memory:
    """A contiguous tensor: the stored one of this `name`, or else `parts` end to end along `dim`."""

    shape: Shape
    dtype: torch.dtype
    name: str = ""
    parts: tuple["Traced", ...] = ()
    dim: int = 0


@dataclass(frozen=True)
class Traced:
    """A view of memory whose origin is known."""

    memory: _Memory
    shape: Shape
    strides: Shape
    offset: int


@dataclass(frozen=True)
class Read:
    """Fill `out` with the box of a stored tensor that begins at `origin`."""

    name: str
    origin: Shape
    out: Tensor


@dataclass(frozen=True)
class Copy:
    """Copy a view of scratch memory to `out`, once all that came before is done."""

    scratch: Tensor
    out: Tensor


def trace(convert: Convert, inputs: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Traced | None]]:
    """Each result on the meta device, and its origin, unless an operation did more than move elements."""
    with _Recorder(inputs) as recorder:
        results = convert(inputs)
    return {name: (result, recorder.traced(result)) for name, result in results.items()}


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._memories = {
            tensor.untyped_storage(): _Memory(tuple(tensor.shape), tensor.dtype, name)
            for name, tensor in inputs.items()
        }

    def traced(self, tensor: Tensor) -> Traced | None:
        memory = self._memories.get(tensor.untyped_storage())
        if memory is None or memory.dtype != tensor.dtype:
            return None
        return Traced(memory, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func._schema.is_mutable:
            self._memories.clear()
        elif func in (_aten.cat.default, _aten.stack.default):
            dim = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % result.ndim
            self._join([part.unsqueeze(dim) if part.ndim < result.ndim else part for part in args[0]], dim, result)
        elif func in (_aten.clone.default, _aten._to_copy.default):
            self._join(args[:1], 0, result)
        return result

    def _join(self, tensors: list[Tensor], dim: int, result: Tensor) -> None:
        parts = tuple(part for part in map(self.traced, tensors) if part and len(part.shape) == result.ndim > 0)
        lossless = all(_holds(result.dtype, part.memory.dtype) for part in parts)
        if len(parts) == len(tensors) and lossless and result.is_contiguous():
            self._memories[result.untyped_storage()] = _Memory(tuple(result.shape), result.dtype, "", parts, dim)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or (wide.is_floating_point and narrow.is_floating_point and wide.itemsize > narrow.itemsize)


def plan(view: Traced, origin: Shape, out: Tensor) -> Iterator[Read | Copy]:
    """What fills `out` with the box of `view` that begins at `origin`. Where it can, it reads straight into `out`."""
    if not out.numel():
        return
    sizes = tuple(out.shape)
    offset = view.offset + boxes.position(origin, view.strides)
    (corner, extent), strides, start = _enclose(view.memory.shape, sizes, view.strides, offset)
    if (direct := _as_box(out, strides, extent)) is not None:
        yield from _fill(view.memory, corner, direct)
    elif math.prod(extent) * out.itemsize <= _SCRATCH_BYTES:
        scratch = torch.empty(extent, dtype=out.dtype, device="cpu")
        yield from _fill(view.memory, corner, scratch)
        yield Copy(scratch.as_strided(sizes, strides, start), out)
    else:
        dim = max((dim for dim, size in enumerate(sizes) if size > 1), key=lambda dim: view.strides[dim])
        first, second = out.tensor_split(2, dim)
        yield from plan(view, origin, first)
        yield from plan(view, _shifted(origin, dim, first.shape[dim]), second)


def _fill(memory: _Memory, origin: Shape, out: Tensor) -> Iterator[Read | Copy]:
    if not memory.parts:
        yield Read(memory.name, origin, out)
    dim, start = memory.dim, 0
    for part in memory.parts:
        first, end = max(start, origin[dim]), min(start + part.shape[dim], origin[dim] + out.shape[dim])
        if first < end:
            within = _shifted(origin, dim, first - start - origin[dim])
            yield from plan(part, within, out.narrow(dim, first - origin[dim], end - first))
        start += part.shape[dim]


def _shifted(origin: Shape, dim: int, by: int) -> Shape:
    return (*origin[:dim], origin[dim] + by, *origin[dim + 1 :])


def _enclose(shape: Shape, sizes: Shape, strides: Shape, offset: int) -> tuple[Box, Shape, int]:
    """The box of a contiguous tensor that holds a view of it, and the view's strides and offset in a copy of the box.

    Dimensions are the digits of an element's position. One from which the view carries into the next is taken whole.
    """
    corner, extent = [0] * len(shape), list(shape)
    new_strides, new_offset = [0] * len(sizes), 0
    unit = new_unit = 1  # The stride, before and after, of the lowest digit that has not been settled.
    whole = 1  # The elements in the digits from there on that are taken whole.
    for dim in reversed(range(len(shape))):
        base = whole * shape[dim]
        steps = [stride // unit % base for stride in strides]
        low = offset // unit % base
        high = low + sum(step * (size - 1) for step, size in zip(steps, sizes, strict=True))
        if high >= base:
            whole = base
            continue
        corner[dim], extent[dim] = low // whole, high // whole - low // whole + 1
        new_strides = [stride + step * new_unit for stride, step in zip(new_strides, steps, strict=True)]
        new_offset += low % whole * new_unit
        unit, new_unit, whole = unit * base, new_unit * whole * extent[dim], 1
    return (tuple(corner), tuple(extent)), tuple(new_strides), new_offset


def _as_box(out: Tensor, strides: Shape, extent: Shape) -> Tensor | None:
    """`out` in the shape of the box, if it holds just the box's elements and can be viewed so."""
    order = sorted(range(out.ndim), key=lambda dim: -strides[dim])
    long = [dim for dim in order if out.shape[dim] > 1]
    dense = boxes.contiguous_strides(tuple(out.shape[dim] for dim in long))
    if out.numel() == math.prod(extent) and tuple(strides[dim] for dim in long) == dense:
        with suppress(RuntimeError):
            return out.permute(order).view(extent)
    return None
