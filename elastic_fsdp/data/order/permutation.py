"""A shuffle that has no state."""

import hashlib
import math
from typing import Any

import numpy as np

_FEISTEL_ROUNDS = 8
_UINT64 = 2**64 - 1

Key = tuple[int | str, ...]


class Permutation:
    """A keyed bijection on `range(size)` in constant memory: a Feistel network with cycle walking."""

    def __init__(self, size: int, *key: int | str) -> None:
        digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8 * _FEISTEL_ROUNDS).digest()
        self._keys = [int.from_bytes(digest[i : i + 8], "little") for i in range(0, len(digest), 8)]
        self._size = size
        # Halves with fewer values than this mix poorly.
        self._side = max(6, math.isqrt(size - 1) + 1)

    def __call__(self, value: int) -> int:
        while self._size > 1 and (value := self._rounds(value)) >= self._size:
            pass
        return value

    def many(self, values: np.ndarray) -> np.ndarray:
        result = self._rounds(values.astype(np.uint64))
        while (outside := np.flatnonzero(result >= self._size)).size:
            result[outside] = self._rounds(result[outside])
        return result.astype(np.int64)

    def _rounds(self, value: Any) -> Any:
        side = self._side
        left, right = divmod(value, side)
        for key in self._keys:
            mixed = (right + key) & _UINT64  # SplitMix64's finalizer
            mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
            mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB & _UINT64
            left, right = right, (left + (mixed ^ mixed >> 31) % side) % side
        return left * side + right
