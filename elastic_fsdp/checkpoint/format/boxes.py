"""Arithmetic on boxes: the rectangular parts of a tensor."""

import math
import operator
import secrets
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # Offsets and sizes.

_SALT = np.uint64(secrets.randbits(64))  # So that no manifest can be made to fool `_volumes`.


def contiguous_strides(sizes: Shape) -> Shape:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))


def span(sizes: Shape, strides: Shape) -> int:
    """The number of elements from a box's first to its last, in a tensor with these strides."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def position(offsets: Shape, strides: Shape) -> int:
    return sum(map(operator.mul, offsets, strides))


def add(left: Shape, right: Shape) -> Shape:
    return tuple(map(operator.add, left, right))


def subtract(left: Shape, right: Shape) -> Shape:
    return tuple(map(operator.sub, left, right))


def slices(offsets: Shape, sizes: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, offsets, add(offsets, sizes)))


def intersect(left: Box, right: Box) -> Box:
    """The part that two boxes share. If there is none, one of its sizes is 0 or less."""
    offsets = tuple(map(max, left[0], right[0]))
    return offsets, subtract(tuple(map(min, add(*left), add(*right))), offsets)


def split(sizes: Shape, strides: Shape, max_span: int) -> Iterator[Box]:
    """Cut a box, in order, into nearly equal boxes that each span at most `max_span` elements."""
    if span(sizes, strides) <= max_span:
        yield (0,) * len(sizes), sizes
    elif (row_span := span(sizes[1:], strides[1:])) <= max_span:
        pieces = math.ceil(sizes[0] / (1 + (max_span - row_span) // strides[0]))
        rows = math.ceil(sizes[0] / pieces)
        for first in range(0, sizes[0], rows):
            yield (first, *(0 for _ in sizes[1:])), (min(rows, sizes[0] - first), *sizes[1:])
    else:
        for first in range(sizes[0]):
            for offsets, inner in split(sizes[1:], strides[1:], max_span):
                yield (first, *offsets), (1, *inner)


@lru_cache(maxsize=256)  # A model has many tensors of each shape.
def tile(parts: tuple[Box, ...], whole: Box) -> bool:
    """Whether `parts` cover `whole` exactly once."""
    every = np.array([whole, *parts], np.int64)
    volumes = _volumes(every[:, 0], every[:, 1])
    return volumes[0] == volumes[1:].sum()


def not_tiled(owners: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """`tile` for many tensors at once: the rows of `shapes` that fail. Box n is a part of `shapes[owners[n]]`."""
    totals = np.zeros(len(shapes), np.uint64)
    np.add.at(totals, owners, _volumes(offsets, sizes))
    return np.flatnonzero(totals != _volumes(np.zeros_like(shapes), shapes))


def _volumes(offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The volume of each row's box, once every coordinate has been replaced by its hash.

    Those of a tiling add up to the whole's, and others only by a chance near 2**-60. This takes linear time,
    which comparing the boxes does not.
    """
    axes = np.arange(sizes.shape[1], dtype=np.uint64) << np.uint64(56)
    ends = np.array([offsets.T, (offsets + sizes).T], np.uint64) + (axes + _SALT)[:, None]
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        ends = (ends ^ (ends >> np.uint64(29))) * np.uint64(factor)
    ends ^= ends >> np.uint64(32)
    return (ends[1] - ends[0]).prod(axis=0)
