"""Some of a dataset's samples, laid out in the line from which an epoch is dealt."""

import functools
import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, Self

import numpy as np

from elastic_fsdp.data.groups import Groups
from elastic_fsdp.data.order.permutation import Key, Permutation
from elastic_fsdp.data.terms import FIRST_EDITION

_SMALL = 32 << 20  # Bytes of data that each process may as well read, for a shuffle of single samples.
_MAX_MIXED = 128

Ranges = tuple[tuple[int, int], ...]  # Of indices, each a start and a stop.


class Style(NamedTuple):
    """How a dataset is shuffled. A run stores it, so that it does not follow a later change of `memory`."""

    kind: Literal["in order", "samples", "windows", "lanes"]
    mixed: int = 0  # The groups that are drawn from at once: in a window, or by all lanes, which have one at least.
    block: int = 0  # The samples of a group, for a dataset that has none of its own.

    @classmethod
    def choose(cls, groups: Groups | None, *, shuffle: bool, edition: int) -> Self:
        if not shuffle:
            return cls("in order")
        if groups is None:
            return cls("samples")
        memory = groups.cache.memory if groups.cache else 0
        if isinstance(groups.sizes, int):
            count, block = math.ceil(groups.length / groups.sizes), groups.sizes
        elif edition == FIRST_EDITION:
            window = groups.window or len(groups.sizes)
            return cls("windows", window) if len(groups.sizes) > window else cls("samples")
        elif groups.nbytes <= min(memory, _SMALL):
            return cls("samples")
        else:
            count, block = len(groups.sizes), 0
        if groups.nbytes > memory:
            count = count * memory // (2 * groups.nbytes)  # The other half is for reading ahead.
        return cls("lanes", max(1, min(count, _MAX_MIXED)), block)


class Run(NamedTuple):
    """A sample, and those that follow it in the same group."""

    first: int  # Its index in the dataset.
    length: int = 1
    group: range | None = None  # What is read to get it. None where the order has no regard for that.
    upcoming: Callable[[int], np.ndarray] | None = None  # The indices of at most so many of the run's samples.


class Span:
    """Ranges of indices, numbered through from 0."""

    def __init__(self, ranges: Ranges | np.ndarray) -> None:
        firsts, stops = np.array(ranges, np.int64).reshape(-1, 2).T
        self._firsts = _compact(firsts)
        self._starts = _compact(np.append(0, (stops - firsts).cumsum()))

    def __len__(self) -> int:
        return self._starts[-1]

    def rest(self, number: int) -> range:
        """From this number's index to the end of its range."""
        return self.around(number, number, len(self))[0]

    def around(self, number: int, first: int, stop: int) -> tuple[range, int]:
        """The indices of those numbers from `first` up to `stop` that share its range, and index less number there."""
        which = bisect_right(self._starts, number) - 1
        shift = self._firsts[which] - self._starts[which]
        return range(max(first, self._starts[which]) + shift, min(stop, self._starts[which + 1]) + shift), shift

    def cut(self, edges: Sequence[int]) -> list[int]:
        """The sizes of what it holds of the groups between these edges."""
        sizes: list[int] = []
        for start, (before, after) in zip(self._firsts, pairwise(self._starts), strict=True):
            stop = start + after - before
            cuts = [start, *edges[bisect_right(edges, start) : bisect_left(edges, stop)], stop]
            sizes += (high - low for low, high in pairwise(cuts) if high > low)
        return sizes


def make_line(style: Style, span: Span, groups: Groups | None, key: Key) -> Callable[[range], Run]:
    """Return a function from consecutive places in the line, rising or falling, to the run that they begin with."""
    if style.block:
        return _ShuffledGroups(span, style.block, (), key)
    if groups and isinstance(groups.sizes, tuple):
        if style.kind == "lanes":
            return _ShuffledGroups(span, 0, groups.edges, key)
        if style.kind == "windows":
            # Empty groups count in this shuffle.
            windows = _Windows(groups.sizes if len(span) == groups.length else span.cut(groups.edges), style.mixed, key)
            return lambda places: Run(span.rest(windows(places[0])).start)
    return lambda places: Run(span.rest(places[0]).start)


def _compact(numbers: np.ndarray) -> Sequence[int]:
    """A fifth of a list's memory, and quicker to bisect than NumPy's array."""
    return array("q", numbers.astype(np.int64).tobytes())


class _Windows:
    """Shuffles the groups, splits them into windows of at most `window`, and shuffles within each."""

    def __init__(self, sizes: Sequence[int], window: int, key: Key) -> None:
        count = len(sizes)
        order = Permutation(count, "groups", *key).many(np.arange(count)).tolist()
        firsts = [0, *accumulate(sizes)]
        # Where each of the shuffled groups starts in the dataset, and in the epoch.
        self._firsts = [firsts[group] for group in order]
        self._starts = [0, *accumulate(sizes[group] for group in order)]
        windows = math.ceil(count / window)
        self._edges = [self._starts[count * number // windows] for number in range(windows + 1)]
        self._key = key

    def __call__(self, value: int) -> int:
        window = bisect_right(self._edges, value) - 1
        start, stop = self._edges[window : window + 2]
        value = start + Permutation(stop - start, "window", *self._key, window)(value - start)
        group = bisect_right(self._starts, value) - 1
        return self._firsts[group] + value - self._starts[group]


class _ShuffledGroups:
    """Shuffles the groups, and the samples within each. Groups of one size cost neither time nor memory."""

    def __init__(self, span: Span, block: int, edges: Sequence[int], key: Key) -> None:
        self._span = span
        self._block = block
        self._rows = functools.lru_cache(4096)(lambda first, count: Permutation(count, "rows", *key, first))
        if block:
            self._whole_blocks = len(span) // block
            self._shuffled = functools.lru_cache(4096)(Permutation(max(1, self._whole_blocks), "groups", *key))
            return
        self._edges = edges
        own = np.array(span.cut(edges))
        order = Permutation(len(own), "groups", *key).many(np.arange(len(own)))
        self._firsts = _compact((own.cumsum() - own)[order])
        self._starts = _compact(np.append(0, own[order].cumsum()))

    def __call__(self, places: range) -> Run:
        first, count, within = self._group_at(places[0])
        rows = self._rows(first, count)
        number = first + rows(within)
        part, shift = self._span.around(number, first, first + count)
        length = min(len(places), count - within if places.step > 0 else within + 1)

        def upcoming(most: int) -> np.ndarray:
            indices = first + shift + rows.many(within + places.step * np.arange(min(most, length)))
            return indices[(indices >= part.start) & (indices < part.stop)]

        if self._block:
            return Run(number + shift, length, part, upcoming)
        group = bisect_right(self._edges, part.start) - 1
        return Run(number + shift, length, range(*self._edges[group : group + 2]), upcoming)

    def _group_at(self, place: int) -> tuple[int, int, int]:
        """The group's first number in the span, its size, and the place within it."""
        if not self._block:
            group = bisect_right(self._starts, place) - 1
            return self._firsts[group], self._starts[group + 1] - self._starts[group], place - self._starts[group]
        block, within = divmod(place, self._block)
        if block == self._whole_blocks:  # The short one stays last.
            return place - within, len(self._span) % self._block, within
        return self._shuffled(block) * self._block, self._block, within
