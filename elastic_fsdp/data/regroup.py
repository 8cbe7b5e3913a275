"""Samples that are made of the rows of one group each, read by the plans that are made for the samples."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from elastic_fsdp.data.cache import Need
from elastic_fsdp.data.groups import Groups

RowsOf = Callable[[int, int], np.ndarray]  # The indices of the rows in a sample, given its group and its number there.


def regroup(rows: Groups, sizes: Sequence[int], rows_of: RowsOf, *, overlapping: bool) -> Groups:
    """The groups of the samples, of which each group of `rows` gives one of `sizes`.

    `overlapping` says that a sample may end in the row in which the next one starts.
    """
    starts = [0, *accumulate(sizes)]
    samples_before = dict(zip(rows.edges, starts, strict=True))  # A file ends where a group does.
    edges = [samples_before[row] for row in accumulate((file.samples for file in rows.files), initial=0)]
    files = (file._replace(samples=b - a) for file, (a, b) in zip(rows.files, pairwise(edges), strict=True))
    cache: Any = _CacheOfRows(rows, starts, rows_of, overlapping)
    return replace(rows, length=starts[-1], sizes=tuple(sizes), files=tuple(files), cache=cache)


class _CacheOfRows:
    """The rows' `GroupCache`, which takes its plans in terms of the samples."""

    def __init__(self, rows: Groups, starts: list[int], rows_of: RowsOf, overlapping: bool) -> None:
        assert rows.cache
        self._cache = rows.cache
        self._firsts = rows.edges
        self._starts = starts
        self._rows_of = rows_of
        self._overlapping = overlapping

    @property
    def memory(self) -> int:
        return self._cache.memory

    @property
    def window(self) -> int:
        return self._cache.window

    @window.setter
    def window(self, groups: int) -> None:
        self._cache.window = groups

    def group_of(self, index: int) -> range:
        group = bisect_right(self._starts, index) - 1
        return range(*self._starts[group : group + 2])

    def plan(self, needs: Sequence[Need], *, keep_others: bool) -> None:
        self._cache.plan([self._need_of_rows(need) for need in needs if need.group], keep_others=keep_others)

    def close(self) -> None:
        self._cache.close()

    def _need_of_rows(self, need: Need) -> Need:
        group = bisect_right(self._starts, need.group.start) - 1
        rows = range(*self._firsts[group : group + 2])
        return Need(rows, functools.partial(self._upcoming_rows, group, need.upcoming), need.ahead)

    def _upcoming_rows(self, group: int, upcoming: Callable[[int], np.ndarray], count: int) -> np.ndarray:
        samples = self._starts[group + 1] - self._starts[group]
        rows = self._firsts[group + 1] - self._firsts[group] + (samples + 1 if self._overlapping else 0)
        numbers = upcoming(max(1, count * samples // rows)) - self._starts[group]
        return np.concatenate([np.zeros(0, np.int64), *(self._rows_of(group, number) for number in numbers.tolist())])
