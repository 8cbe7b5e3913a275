"""Where a tensor's chunks are stored, as series: chunks of one size whose other numbers rise evenly.

Ranks lay out their objects alike, so a tensor sharded over thousands of ranks takes only a few series.
A series of a tensor with D dimensions is a list of integers:

    count, object, start, stop, D sizes, D offsets                  its first chunk, and unless count is 1
    object step, start step, stop step, D offset steps              what is added for each further chunk

A table holds one chunk in each row: object, start, stop, D sizes, D offsets.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from elastic_fsdp.checkpoint.format.boxes import Shape

ChunkSeries = list[int]
OBJECT, START, STOP, SIZES = range(4)  # A table's columns.


class Chunk(NamedTuple):
    """Its data begins at byte `start` of the object with the number `object`, and its frame ends at `stop`."""

    object: int
    start: int
    stop: int
    sizes: Shape
    offsets: Shape


def nth(series: ChunkSeries, ndim: int, n: int) -> Chunk:
    sizes = series[4 : 4 + ndim]
    numbers = series[1:4] + series[4 + ndim : 4 + 2 * ndim]
    if n:
        numbers = [first + n * step for first, step in zip(numbers, series[4 + 2 * ndim :], strict=True)]
    return Chunk(numbers[OBJECT], numbers[START], numbers[STOP], tuple(sizes), tuple(numbers[3:]))


def overlapping(all_series: Sequence[ChunkSeries], offsets: Shape, sizes: Shape) -> Iterator[Chunk]:
    """The chunks that share elements with a box, in time that does not depend on the others."""
    ndim = len(sizes)
    for series in all_series:
        first, last = 0, series[0] - 1
        for dim in range(ndim):
            # Chunk n overlaps where low <= n * step <= high.
            low = offsets[dim] - series[4 + dim] + 1 - series[4 + ndim + dim]
            high = offsets[dim] + sizes[dim] - 1 - series[4 + ndim + dim]
            step = series[7 + 2 * ndim + dim] if series[0] > 1 else 0
            if step < 0:
                low, high, step = -high, -low, -step
            if step:
                first = max(first, -(-low // step))
                last = min(last, high // step)
            elif not low <= 0 <= high:
                last = -1
        for n in range(first, last + 1):
            yield nth(series, ndim, n)


def compress(owners: np.ndarray, table: np.ndarray, ndim: int) -> Iterator[tuple[int, ChunkSeries]]:
    """Turn a table into series, each with its owner. `owners` is sorted, and numbers each row's tensor."""
    sizes = slice(SIZES, SIZES + ndim)
    steps = np.diff(table, axis=0)
    must_end = (np.diff(owners) != 0) | steps[:, sizes].any(axis=1)
    may_end = must_end.copy()
    may_end[1:] |= (steps[1:] != steps[:-1]).any(axis=1)
    firsts = [0]
    for row in np.flatnonzero(may_end).tolist():
        if must_end[row] or row > firsts[-1]:  # The step after a series' first row may be anything.
            firsts.append(row + 1)
    lengths = np.diff([*firsts, len(table)]).tolist()
    seconds = np.minimum(np.add(firsts, 1), len(table) - 1)
    first_steps = np.delete(table[seconds] - table[firsts], sizes, axis=1).tolist()
    found = zip(owners[firsts].tolist(), lengths, table[firsts].tolist(), first_steps, strict=True)
    for owner, length, chunk, step in found:
        yield owner, [length, *chunk, *step] if length > 1 else [length, *chunk]


def expand(all_series: Sequence[ChunkSeries], ndim: int) -> np.ndarray:
    """The table of all the chunks of some series."""
    width = SIZES + 2 * ndim
    no_steps = [0] * (SIZES + ndim)
    padded = np.array([series if series[0] > 1 else series + no_steps for series in all_series], np.int64)
    padded = padded.reshape(len(all_series), 1 + width + len(no_steps))
    counts = padded[:, 0]
    steps = np.insert(padded[:, 1 + width :], [SIZES] * ndim, 0, axis=1)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(padded[:, 1 : 1 + width], counts, axis=0) + places[:, None] * np.repeat(steps, counts, 0)


def count(all_series: Sequence[ChunkSeries]) -> int:
    return sum(series[0] for series in all_series)


def numel(all_series: Sequence[ChunkSeries], ndim: int) -> int:
    return sum(series[0] * math.prod(series[4 : 4 + ndim]) for series in all_series)
