"""Where a tensor's chunks are stored, as runs: chunks of one size whose other numbers rise evenly.

Ranks lay out their objects alike, so a tensor sharded over thousands of ranks takes only a few runs.
A run of a tensor with D dimensions is a list of integers:

    count, object, start, stop, D sizes, D offsets                  its first chunk, and unless count is 1
    object step, start step, stop step, D offset steps              what is added for each further chunk

A table holds one chunk in each row: object, start, stop, D sizes, D offsets.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from elastic_fsdp.checkpoint.format.boxes import Shape

Run = list[int]
OBJECT, START, STOP, SIZES = range(4)


class Chunk(NamedTuple):
    """Its data begins at byte `start` of the object with the number `object`, and its frame ends at `stop`."""

    object: int
    start: int
    stop: int
    sizes: Shape
    offsets: Shape


def nth(run: Run, ndim: int, n: int) -> Chunk:
    middle, steps = 4 + ndim, 4 + 2 * ndim
    if n == 0:
        return Chunk(run[1], run[2], run[3], tuple(run[4:middle]), tuple(run[middle:steps]))
    moved = [first + n * step for first, step in zip(run[1:4] + run[middle:steps], run[steps:], strict=True)]
    return Chunk(moved[0], moved[1], moved[2], tuple(run[4:middle]), tuple(moved[3:]))


def overlapping(runs: Sequence[Run], offsets: Shape, sizes: Shape) -> Iterator[Chunk]:
    """The chunks that share elements with a box, in time that does not depend on the others."""
    ndim = len(sizes)
    for run in runs:
        first, last = 0, run[0] - 1
        for dim in range(ndim):
            # Chunk n overlaps where low <= n * step <= high.
            low = offsets[dim] - run[4 + dim] + 1 - run[4 + ndim + dim]
            high = offsets[dim] + sizes[dim] - 1 - run[4 + ndim + dim]
            step = run[7 + 2 * ndim + dim] if run[0] > 1 else 0
            if step < 0:
                low, high, step = -high, -low, -step
            if step:
                first, last = max(first, -(-low // step)), min(last, high // step)
            elif not low <= 0 <= high:
                last = -1
        for n in range(first, last + 1):
            yield nth(run, ndim, n)


def compress(owners: np.ndarray, table: np.ndarray, ndim: int) -> Iterator[tuple[int, Run]]:
    """Runs, each with the number of its tensor, for a table that is sorted by `owners`."""
    steps = np.diff(table, axis=0)
    barred = (np.diff(owners) != 0) | steps[:, SIZES : SIZES + ndim].any(axis=1)
    bends = barred.copy()
    bends[1:] |= (steps[1:] != steps[:-1]).any(axis=1)
    firsts = [0]
    for link in np.flatnonzero(bends).tolist():
        if barred[link] or link > firsts[-1]:  # A run's first link sets its step, so it cannot bend.
            firsts.append(link + 1)
    counts = np.diff([*firsts, len(table)]).tolist()
    moves = np.delete(table[np.minimum(np.add(firsts, 1), len(table) - 1)] - table[firsts], _sizes(ndim), axis=1)
    for owner, count, row, move in zip(
        owners[firsts].tolist(), counts, table[firsts].tolist(), moves.tolist(), strict=True
    ):
        yield owner, [count, *row, *move] if count > 1 else [count, *row]


def expand(runs: Sequence[Run], ndim: int) -> np.ndarray:
    """The table of all the chunks of some runs."""
    width = SIZES + 2 * ndim
    still = [0] * (SIZES + ndim)
    padded = np.array([run if run[0] > 1 else run + still for run in runs], np.int64)
    padded = padded.reshape(len(runs), 1 + width + len(still))
    counts = padded[:, 0]
    steps = np.insert(padded[:, 1 + width :], [SIZES] * ndim, 0, axis=1)
    places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.repeat(padded[:, 1 : 1 + width], counts, axis=0) + places[:, None] * np.repeat(steps, counts, 0)


def gaps_or_overlaps(owners: np.ndarray, table: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """The tensors, by their row in `shapes`, that their chunks do not cover exactly once.

    A box is given a volume under a random measure on each axis. Those of a tiling add up to the whole's, and
    others only by a chance near 2**-60. This takes linear time, which comparing the chunks does not.
    """
    ndim = shapes.shape[1]
    totals = np.zeros(len(shapes), np.uint64)
    np.add.at(totals, owners, _measure(table[:, SIZES + ndim :], table[:, _sizes(ndim)]))
    return np.flatnonzero(totals != _measure(np.zeros_like(shapes), shapes))


def volume(runs: Sequence[Run], ndim: int) -> int:
    return sum(run[0] * math.prod(run[4 : 4 + ndim]) for run in runs)


def _sizes(ndim: int) -> slice:
    return slice(SIZES, SIZES + ndim)


def _measure(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    product = np.ones(len(offsets), np.uint64)
    for dim in range(offsets.shape[1]):
        product *= _scramble(offsets[:, dim] + sizes[:, dim], dim) - _scramble(offsets[:, dim], dim)
    return product


def _scramble(numbers: np.ndarray, salt: int) -> np.ndarray:
    mixed = numbers.astype(np.uint64) + np.uint64((salt + 1) << 56)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(32))
