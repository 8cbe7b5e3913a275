"""Tensors that stay in their files until a part of them is asked for. Every foreign format comes down to these."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from elastic_fsdp.checkpoint.format.boxes import Shape, position, span
from elastic_fsdp.checkpoint.format.manifest import Key, dotted
from elastic_fsdp.checkpoint.io.local_shards import ShardLocator
from elastic_fsdp.errors import CheckpointDamaged, ObjectMissing
from elastic_fsdp.storage import Readable

Entry = tuple[Shape, torch.dtype] | None

# A load holds at most _THREADS blocks beside its targets.
_BLOCK_BYTES = 8 * 2**20
_THREADS = 8


class Contents(Protocol):
    """What a file or directory holds, under the paths that its writer chose."""

    entries: dict[Key, Entry]

    def read_into(self, targets: Mapping[Key, torch.Tensor]) -> None: ...

    def read(self, paths: Iterable[Key]) -> dict[Key, Any]: ...


@dataclass(frozen=True)
class Region:
    """A range of an object's bytes."""

    store: Readable
    name: str
    start: int
    size: int

    def part(self, start: int, size: int) -> "Region":
        if start < 0 or size < 0 or start + size > self.size:
            raise CheckpointDamaged(f"{self.name} is cut short or damaged: it refers to bytes beyond its end")
        return Region(self.store, self.name, self.start + start, size)

    def read_into(self, out: memoryview) -> None:
        try:
            if self.size:
                self.store.read_into(self.name, self.start, out)
        except ObjectMissing as error:
            raise CheckpointDamaged(f"{self.name} is missing or cut short") from error

    def read(self) -> bytes:
        buffer = bytearray(self.size)
        self.read_into(memoryview(buffer))
        return bytes(buffer)


@dataclass(frozen=True)
class View:
    """A strided tensor over raw bytes. `locate` finds the bytes, which may cost a request."""

    shape: Shape
    dtype: torch.dtype
    strides: Shape
    offset: int
    locate: Callable[[], Region]

    def blocks(self, corner: Shape, out: torch.Tensor) -> Iterator[tuple[Shape, torch.Tensor]]:
        """Cut the box at `corner` into boxes whose bytes lie close together."""
        if span(out.shape, self.strides) * self.dtype.itemsize <= _BLOCK_BYTES:
            yield corner, out
            return
        axis = max((axis for axis in range(out.ndim) if out.shape[axis] > 1), key=self.strides.__getitem__)
        count = max(1, min(_BLOCK_BYTES // (self.strides[axis] * self.dtype.itemsize), out.shape[axis] - 1))
        for first in range(0, out.shape[axis], count):
            moved = (*corner[:axis], corner[axis] + first, *corner[axis + 1 :])
            yield from self.blocks(moved, out.narrow(axis, first, min(count, out.shape[axis] - first)))

    def fill(self, corner: Shape, out: torch.Tensor) -> None:
        first = self.offset + position(corner, self.strides)
        region = self.locate().part(first * self.dtype.itemsize, span(out.shape, self.strides) * self.dtype.itemsize)
        # glibc does not reuse the aligned blocks that torch.empty frees, so a thread would pile them up.
        buffer = torch.from_numpy(np.empty(region.size, np.uint8))
        region.read_into(memoryview(buffer.numpy()))  # type: ignore[arg-type]
        out.copy_(buffer.view(self.dtype).as_strided(out.shape, self.strides))


@dataclass(frozen=True)
class Chunk:
    corner: Shape
    shape: Shape
    open: Callable[[], View | torch.Tensor]


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: torch.dtype
    chunks: Sequence[Chunk]

    @classmethod
    def whole(cls, data: View | torch.Tensor) -> "StoredTensor":
        shape = tuple(data.shape)
        return cls(shape, data.dtype, [Chunk((0,) * len(shape), shape, lambda: data)])


@dataclass(frozen=True)
class StoredValue:
    load: Callable[[], Any]


class StoredContents:
    """`Contents` made of stored tensors and values."""

    def __init__(self, items: Mapping[Key, StoredTensor | StoredValue]) -> None:
        self._items = items
        self.entries: dict[Key, Entry] = {
            path: (item.shape, item.dtype) if isinstance(item, StoredTensor) else None for path, item in items.items()
        }

    def read_into(self, targets: Mapping[Key, torch.Tensor]) -> None:
        locator, pieces = ShardLocator(), []
        with torch.no_grad():
            for path, target in targets.items():
                if found := locator.locate(dotted(path), target):
                    pieces += self._pieces(path, found[0].detach(), found[1])
        # The threads copy on the default stream, which need not be the caller's.
        gpus = {out.device for _, _, out in pieces if out.is_cuda}
        for gpu in gpus:
            torch.cuda.synchronize(gpu)
        with ThreadPoolExecutor(_THREADS) as pool:
            blocks = []
            for data, (_, corner, out) in zip(pool.map(lambda piece: piece[0].open(), pieces), pieces, strict=True):
                if isinstance(data, View):
                    blocks += [(data, *block) for block in data.blocks(corner, out)]
                else:
                    out.copy_(_box(data.detach(), corner, out.shape))
            for _ in pool.map(lambda block: block[0].fill(*block[1:]), blocks):
                pass
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    def read(self, paths: Iterable[Key]) -> dict[Key, Any]:
        items = {path: self._items[path] for path in paths}
        tensors = {
            path: torch.empty(item.shape, dtype=item.dtype, device="cpu")
            for path, item in items.items()
            if isinstance(item, StoredTensor)
        }
        self.read_into(tensors)
        return {path: item.load() if isinstance(item, StoredValue) else tensors[path] for path, item in items.items()}

    def _pieces(self, path: Key, local: torch.Tensor, origin: Shape) -> list[tuple[Chunk, Shape, torch.Tensor]]:
        """Each chunk that overlaps the box `local` at `origin`, the overlap's corner in it, and where that goes."""
        item = self._items[path]
        assert isinstance(item, StoredTensor)
        pieces = []
        for chunk in item.chunks:
            low = tuple(map(max, origin, chunk.corner))
            high = [
                min(a + m, b + n) for a, m, b, n in zip(origin, local.shape, chunk.corner, chunk.shape, strict=True)
            ]
            if all(start < end for start, end in zip(low, high, strict=True)):
                pieces.append((chunk, _minus(low, chunk.corner), _box(local, _minus(low, origin), _minus(high, low))))
        if sum(out.numel() for _, _, out in pieces) != local.numel():
            raise CheckpointDamaged(f"the stored chunks of {dotted(path)} do not cover it exactly")
        return pieces


def _minus(left: Sequence[int], right: Sequence[int]) -> Shape:
    return tuple(a - b for a, b in zip(left, right, strict=True))


def _box(tensor: torch.Tensor, corner: Shape, shape: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))]
