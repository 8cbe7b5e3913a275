"""A lane's place as bytes. Loading them runs no code."""

import io
import pickle
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic_fsdp.data.stream.marks import Marks
from elastic_fsdp.errors import DataError

VERSION = 1
_CONTAINERS = {("collections", "OrderedDict"), ("collections", "deque"), ("collections", "Counter")}


class Bookmark(NamedTuple):
    """How to get back to a place in one epoch of a lane, and how to know it again."""

    read: int = 0  # Samples before the place.
    anchor: int = 0  # Samples before `anchor_state` was taken, a little earlier.
    anchor_state: bytes | None = None  # The iterable's own. None where the epoch must be read from its start.
    marks: Marks = {}  # noqa: RUF012  Of the samples between the two, and of the first.


class Place(NamedTuple):
    samples: int = 0  # Taken in all epochs.
    epoch: int = 0
    block: Bookmark = Bookmark()  # The start of the block that is being shuffled.
    taken: int = 0  # Of that block.

    def encode(self) -> bytes:
        return pickle.dumps((VERSION, self.samples, self.epoch, tuple(self.block), self.taken), 5)

    @classmethod
    def decode(cls, data: bytes) -> "Place":
        try:
            version, *fields = load_plain(data)
            if version == VERSION:
                samples, epoch, block, taken = fields
                return cls(samples, epoch, Bookmark(*block), taken)
        except Exception as error:
            raise DataError(f"a lane's saved place cannot be read ({error}); resume from another checkpoint") from None
        raise DataError(f"a lane's saved place has version {version}, and this release reads {VERSION}; upgrade it")


def dump_plain(value: Any) -> bytes:
    """Pickle what `load_plain` accepts: built-in values and containers, arrays and tensors. Else raise."""
    file = io.BytesIO()
    _Pickler(file, 5).dump(value)
    return file.getvalue()


def load_plain(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            file = io.BytesIO()
            np.save(file, value, allow_pickle=False)
            return _array, (file.getvalue(), isinstance(value, np.generic))
        if type(value) is torch.Tensor:
            file = io.BytesIO()
            torch.save(value.detach().clone(), file)
            return _tensor, (file.getvalue(),)
        kind = value if isinstance(value, type) else type(value)
        if value is _array or value is _tensor or (kind.__module__, kind.__name__) in _CONTAINERS:
            return NotImplemented
        raise pickle.PicklingError(f"it holds a {kind.__name__}")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # By name alone, so that stored states outlive a move of this module.
        if name in ("_array", "_tensor"):
            return globals()[name]
        if (module, name) in _CONTAINERS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")


def _array(data: bytes, scalar: bool) -> Any:
    array = np.load(io.BytesIO(data), allow_pickle=False)
    return array[()] if scalar else array


def _tensor(data: bytes) -> torch.Tensor:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
