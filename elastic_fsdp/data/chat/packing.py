"""Puts whole conversations into as few sequences as it can. The samples of stored runs depend on the result."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence

import numpy as np


def arrange(tokens: np.ndarray, seq_len: int, *, packed: bool) -> list[list[int]]:
    """Return the conversations of each sample, given the tokens that truncation leaves of each."""
    return pack(inputs_of(tokens), seq_len) if packed else np.argwhere(tokens).tolist()


def inputs_of(tokens: np.ndarray) -> np.ndarray:
    """The positions that conversations of so many tokens take. The last token is only a target."""
    return np.maximum(tokens - 1, 0)


def pack(lengths: Sequence[int] | np.ndarray, capacity: int) -> list[list[int]]:
    """Return, for each sequence, the rising indices of the `lengths` in it. A length of 0 is left out.

    This is best-fit decreasing. The sequences come in the order of their longest members, so any stretch of them is a
    fair sample of all.
    """
    sizes = np.asarray(lengths, np.int64)
    if len(sizes) and not 0 <= sizes.min() <= sizes.max() <= capacity:
        raise ValueError(f"the lengths go from {sizes.min()} to {sizes.max()}, and the capacity is {capacity}")
    sequences: list[list[int]] = []
    by_room: dict[int, deque[list[int]]] = {}
    rooms: list[int] = []  # The keys of `by_room`, sorted.
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    for index, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        if (place := bisect_left(rooms, size)) < len(rooms):
            room = rooms[place]
            sequence = by_room[room].popleft()
            if not by_room[room]:
                del by_room[room], rooms[place]
        else:
            room, sequence = capacity, []
            sequences.append(sequence)
        sequence.append(index)
        if room := room - size:
            if room not in by_room:
                by_room[room] = deque()
                insort(rooms, room)
            by_room[room].append(sequence)
    return [sorted(sequence) for sequence in sorted(sequences)]
