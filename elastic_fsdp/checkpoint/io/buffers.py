"""Memory into which a state is staged, and what another process must know to read it. It imports no torch."""

import functools
import mmap
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from elastic_fsdp.checkpoint.format.packing import Layout, Piece, Shard, lay_out
from elastic_fsdp.checkpoint.io.writer import Staged

STREAMING_BYTES = 2**20
# glibc's memcpy goes past the cache only for blocks of about the cache's size, although a state of many smaller tensors
# gains as much: it is copied 1.7 times as fast. Only a process that starts with this in its environment has it.
STREAMING_COPIES = {"GLIBC_TUNABLES": f"glibc.cpu.x86_non_temporal_threshold={STREAMING_BYTES - 1}"}


class Buffer:
    """Pages of its own, which CUDA can pin in place. Torch's pinned allocator would round up to a power of two."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self.pinned: bool | None = None  # Until that has been tried.
        with suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)

    @classmethod
    def private(cls, size: int) -> "Buffer":
        return cls(mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))

    @classmethod
    def shared(cls, path: str, *, touch: bool) -> "Buffer":
        """Map a file. `touch` overwrites a byte of each page, or the first copy would take ten times as long."""
        with open(path, "r+b") as file:
            buffer = cls(mmap.mmap(file.fileno(), 0))
        if touch:
            np.frombuffer(buffer.memory, np.uint8)[:: mmap.PAGESIZE] = 0  # Unlike MAP_POPULATE, this releases the GIL.
        return buffer


@dataclass(frozen=True, eq=False)
class TensorPlan:
    """Where a rank's tensors lie in a buffer, and in the objects. It seldom changes, so it is pickled only once."""

    catalogue: bytes
    layout: Layout
    starts: list[int]  # Of each shard in the buffer, and then the buffer's size.

    @functools.cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps((self.catalogue, self.layout, self.starts))

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_plan, (self._pickled,)


@functools.lru_cache(maxsize=4)
def _load_plan(pickled: bytes) -> TensorPlan:
    return TensorPlan(*pickle.loads(pickled))


@dataclass(frozen=True)
class Part:
    """A rank's part of a state, less the tensors' bytes, which are in a buffer."""

    rank: int
    tensors: TensorPlan
    values: dict[int, bytes]  # All that is no tensor, by its place in the state.
    indexes: dict[int, bytes] = field(default_factory=dict, repr=False)  # The checksums, once they are computed.
    frozen: str | None = None  # The name of the part that holds the rank's frozen weights, if this one leaves them out.

    @property
    def buffer_bytes(self) -> int:
        return self.tensors.starts[-1]

    def in_buffer(self, buffer: Buffer, ready: Callable[[], None] = lambda: None) -> Staged:
        starts, blobs = self.tensors.starts, list(self.values.values())
        shards = len(starts) - 1
        memory = memoryview(buffer.memory)

        def data(piece: Piece) -> memoryview:
            if piece.source >= shards:
                return memoryview(blobs[piece.source - shards])
            start = starts[piece.source] + piece.skip
            return memory[start : start + piece.nbytes]

        opaque = [Shard(number, len(blob)) for number, blob in self.values.items()]
        layout = self.tensors.layout + lay_out(opaque, first_source=shards)
        nbytes = self.buffer_bytes + sum(map(len, blobs))
        return Staged(self.rank, self.tensors.catalogue, layout, data, nbytes, ready, indexes=self.indexes)
