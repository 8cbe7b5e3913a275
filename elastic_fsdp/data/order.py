"""The one global stream of samples: epochs laid end to end, each in its own order.

A checkpoint holds only an offset into this stream, so the arithmetic here is stored format. It uses Python's
integers and BLAKE2 alone, which no library's version can change. Another order needs another `VERSION`.
"""

import functools
import hashlib
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

from elastic_fsdp.data import groups as layout
from elastic_fsdp.errors import CheckpointError

VERSION = 1
_FEISTEL_ROUNDS = 8
_UINT64 = 2**64 - 1


@dataclass(frozen=True)
class Position:
    """How far a run has come in the stream."""

    offset: int = 0
    skipped: tuple[tuple[int, int], ...] = ()  # Sorted, disjoint (start, stop) ranges of offsets to leave out.

    def take(self, count: int) -> tuple[list[int], Self]:
        """Return the offsets of the next `count` samples, and the position after them."""
        offsets: list[int] = []
        offset = self.offset
        for start, stop in self.skipped:
            if stop <= offset:
                continue
            if start - offset >= count - len(offsets):
                break
            offsets.extend(range(offset, start))
            offset = stop
        end = offset + count - len(offsets)
        return [*offsets, *range(offset, end)], replace(self, offset=end)

    def skip(self, start: int, stop: int) -> Self:
        """Return this position, with the offsets from `start` up to `stop` left out from now on."""
        if start >= stop:
            return self
        merged: list[tuple[int, int]] = []
        for low, high in sorted([*self.skipped, (start, stop)]):
            if merged and low <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            else:
                merged.append((low, high))
        return replace(self, skipped=tuple(merged))

    def to_state(self) -> dict[str, Any]:
        return {"version": VERSION, "offset": self.offset, "skipped": [list(r) for r in self.skipped]}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        if state.get("version") != VERSION:
            raise CheckpointError(
                f"the run's samples are in order version {state.get('version')!r}, and this release knows "
                f"only version {VERSION}; upgrade elastic-fsdp"
            )
        return cls(state["offset"], tuple((start, stop) for start, stop in state["skipped"]))


def groups_of(dataset: Any) -> Any:
    """Return the groups that a shuffle must respect, or None where any order is as cheap as another."""
    groups: Any = layout.groups_of(dataset)
    return groups if groups and groups.window and len(groups.sizes) > groups.window else None


class Permutation:
    """A keyed bijection on `range(size)` in constant memory: a Feistel network with cycle walking."""

    def __init__(self, size: int, *key: int | str) -> None:
        digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8 * _FEISTEL_ROUNDS).digest()
        self._keys = [int.from_bytes(digest[i : i + 8], "little") for i in range(0, len(digest), 8)]
        self._size = size
        # Halves with fewer values than this mix poorly.
        self._side = max(6, math.isqrt(size - 1) + 1)

    def __call__(self, value: int) -> int:
        side = self._side
        while True:
            left, right = divmod(value, side)
            for key in self._keys:
                mixed = (right + key) & _UINT64  # SplitMix64's finalizer
                mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
                mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _UINT64
                left, right = right, (left + (mixed ^ mixed >> 31)) % side
            value = left * side + right
            if value < self._size:
                return value


class _WindowedPermutation:
    """Shuffles the groups, splits them into windows of at most `window`, and shuffles within each."""

    def __init__(self, groups: Any, seed: int, epoch: int) -> None:
        count = len(groups.sizes)
        order = list(map(Permutation(count, "groups", seed, epoch), range(count)))
        firsts = [0, *accumulate(groups.sizes)]
        # Where each of the shuffled groups starts in the dataset, and in the epoch.
        self._firsts = [firsts[group] for group in order]
        self._starts = [0, *accumulate(groups.sizes[group] for group in order)]
        windows = math.ceil(count / groups.window)
        self._edges = [self._starts[count * window // windows] for window in range(windows + 1)]
        self._key = ("window", seed, epoch)

    def __call__(self, value: int) -> int:
        window = bisect_right(self._edges, value) - 1
        start, stop = self._edges[window : window + 2]
        value = start + Permutation(stop - start, *self._key, window)(value - start)
        group = bisect_right(self._starts, value) - 1
        return self._firsts[group] + value - self._starts[group]


class Order:
    """Maps offsets in the stream to indices in the dataset."""

    def __init__(self, length: int, *, seed: int, shuffle: bool = True, groups: Any = None) -> None:
        self._length = length
        self._seed = seed
        self._shuffle = shuffle
        self._groups = groups
        self._permutation_of = functools.lru_cache(maxsize=1)(self._permutation)

    def indices(self, offsets: Sequence[int]) -> list[int]:
        places = [divmod(offset, self._length) for offset in offsets]
        return [self._permutation_of(epoch)(place) if self._shuffle else place for epoch, place in places]

    def _permutation(self, epoch: int) -> Permutation | _WindowedPermutation:
        if self._groups is None:
            return Permutation(self._length, "samples", self._seed, epoch)
        return _WindowedPermutation(self._groups, self._seed, epoch)
