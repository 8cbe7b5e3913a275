"""Arithmetic on boxes: the rectangular parts of a row-major tensor."""

import math
import secrets
from collections.abc import Iterator, Sequence
from functools import lru_cache

from xxhash import xxh3_64_intdigest

Shape = tuple[int, ...]


def strides(sizes: Shape) -> Shape:
    steps = [1] * len(sizes)
    for dim in range(len(sizes) - 1, 0, -1):
        steps[dim - 1] = steps[dim] * sizes[dim]
    return tuple(steps)


def span(sizes: Shape, steps: Shape) -> int:
    """Elements from a box's first to its last, inside a tensor with the strides `steps`."""
    return 1 + sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))


def position(offsets: Shape, steps: Shape) -> int:
    return sum(offset * step for offset, step in zip(offsets, steps, strict=True))


def tile(parts: Sequence[tuple[Shape, Shape]], whole: tuple[Shape, Shape]) -> bool:
    """Whether boxes, as (offsets, sizes), cover `whole` exactly once: their volumes under a random measure add up."""
    return parts == [whole] or sum(_volume(*part) for part in parts) == _volume(*whole)


def _volume(offsets: Shape, sizes: Shape) -> int:
    return math.prod(_mark(dim, offsets[dim] + size) - _mark(dim, offsets[dim]) for dim, size in enumerate(sizes))


_SECRET = secrets.randbits(64)


@lru_cache(maxsize=4096)
def _mark(dim: int, place: int) -> int:
    return xxh3_64_intdigest(b"%d %d" % (dim, place), _SECRET)


def split(sizes: Shape, steps: Shape, most: int) -> Iterator[tuple[Shape, Shape]]:
    """Cut a box, in order, into nearly equal (offsets, sizes) that each span at most `most` elements."""
    if span(sizes, steps) <= most:
        yield (0,) * len(sizes), sizes
    elif (row := span(sizes[1:], steps[1:])) <= most:
        pieces = math.ceil(sizes[0] / (1 + (most - row) // steps[0]))
        rows = math.ceil(sizes[0] / pieces)
        for first in range(0, sizes[0], rows):
            yield (first, *(0 for _ in sizes[1:])), (min(rows, sizes[0] - first), *sizes[1:])
    else:
        for first in range(sizes[0]):
            for offsets, inner in split(sizes[1:], steps[1:], most):
                yield (first, *offsets), (1, *inner)
