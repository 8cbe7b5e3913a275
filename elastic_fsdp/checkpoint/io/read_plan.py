"""Works out which stored bytes belong in which tensors, and puts them there."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from elastic_fsdp.checkpoint.format import boxes, chunks
from elastic_fsdp.checkpoint.format.boxes import Shape
from elastic_fsdp.checkpoint.format.manifest import ITEM_SIZES, Entry, Manifest, StoredObject
from elastic_fsdp.checkpoint.io import fetch
from elastic_fsdp.checkpoint.io.fetch import Fetcher, Need
from elastic_fsdp.errors import CheckpointDamaged
from elastic_fsdp.storage import Readable

# numpy lets other threads run during a copy, which is worth the switch only for a long one.
_LONG_COPY = 256 << 10


class Load:
    """Collects what is wanted, so that `run` can fetch it all in few requests."""

    def __init__(self, manifest: Manifest) -> None:
        self._stored = manifest.stored
        self._needs: dict[int, list[Need]] = {}
        self._gpus: set[torch.device] = set()

    def box(self, name: str, entry: Entry, offsets: Shape, target: torch.Tensor) -> None:
        """Have `target` filled with the box of its own size at `offsets` in a stored tensor."""
        target, sizes = target.detach(), tuple(target.shape)
        if 0 in sizes:
            return
        if target.is_cuda:
            self._gpus.add(target.device)
        dtype, itemsize = entry.torch_dtype, ITEM_SIZES[str(entry.dtype)]
        raw = raw_bytes(target) if target.dtype == dtype else None
        target_steps, covered = boxes.strides(sizes), []
        for chunk in chunks.overlapping(entry.runs, offsets, sizes):
            corner = tuple(map(max, offsets, chunk.offsets))
            shared = tuple(
                min(offsets[dim] + sizes[dim], chunk.offsets[dim] + chunk.sizes[dim]) - corner[dim]
                for dim in range(len(sizes))
            )
            covered.append((corner, shared))
            steps, nbytes = boxes.strides(chunk.sizes), math.prod(chunk.sizes) * itemsize
            first = boxes.position(corner, steps) - boxes.position(chunk.offsets, steps)
            needs = self._needs.setdefault(chunk.object, [])
            for within, part in boxes.split(shared, steps, fetch.LARGEST_NEED // itemsize):
                place = tuple(c + w - o for c, w, o in zip(corner, within, offsets, strict=True))
                count, length = math.prod(part), boxes.span(part, steps)
                deliver: Callable[[memoryview], None]
                if raw is not None and count == length == boxes.span(part, target_steps):
                    deliver = partial(_copy_bytes, raw, boxes.position(place, target_steps) * itemsize)
                else:
                    deliver = partial(_copy_box, target, place, part, steps, dtype)
                low = chunk.start + (first + boxes.position(within, steps)) * itemsize
                needs.append(Need(low, low + length * itemsize, chunk.start, nbytes, deliver))
        if not boxes.tile(covered, (offsets, sizes)):
            raise CheckpointDamaged(f"the manifest's chunks of {name} leave a gap or overlap")

    def value(self, entry: Entry) -> memoryview:
        """Memory that will hold an opaque value's bytes."""
        chunk = chunks.nth(entry.runs[0], 0, 0)
        raw = np.empty(entry.nbytes, np.uint8).data
        for skip in range(0, len(raw), fetch.LARGEST_NEED):
            low, deliver = chunk.start + skip, partial(_copy_bytes, raw, skip)
            need = Need(low, min(low + fetch.LARGEST_NEED, chunk.stop), chunk.start, len(raw), deliver)
            self._needs.setdefault(chunk.object, []).append(need)
        return raw

    @property
    def needs(self) -> dict[StoredObject, list[Need]]:
        return {self._stored[number]: needs for number, needs in self._needs.items()}

    def run(self, store: Readable) -> None:
        # The threads copy on the default stream, which need not be the caller's.
        self._synchronize()
        Fetcher(store).fetch(self.needs)
        self._synchronize()

    def _synchronize(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def raw_bytes(tensor: torch.Tensor) -> memoryview | None:
    """A tensor's own memory, where that is its elements in order."""
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    if not (plain and tensor.is_contiguous()):
        return None
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def _copy_bytes(target: memoryview, start: int, data: memoryview) -> None:
    if len(data) < _LONG_COPY:
        target[start : start + len(data)] = data
    else:
        np.frombuffer(target, np.uint8)[start : start + len(data)] = np.frombuffer(data, np.uint8)


def _copy_box(
    target: torch.Tensor, place: Shape, sizes: Shape, steps: Shape, dtype: torch.dtype, data: memoryview
) -> None:
    box = tuple(slice(offset, offset + size) for offset, size in zip(place, sizes, strict=True))
    with torch.inference_mode(target.is_inference()):
        target[box].copy_(torch.frombuffer(data, dtype=dtype).as_strided(sizes, steps))
