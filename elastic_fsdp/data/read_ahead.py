"""Tells the datasets' caches which groups a process is about to draw from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, groupby

import numpy as np

from elastic_fsdp.data.cache import GroupCache, Need
from elastic_fsdp.data.groups import Groups
from elastic_fsdp.data.order.course import Draw
from elastic_fsdp.data.order.line import Run

Pick = tuple[Draw, Run]
STEPS_AHEAD = 2  # Besides those, each strand's next group is read, however far away it is.


class ReadAhead:
    """For the sources that have a cache, and whose order it can follow: by lanes, or else in order."""

    def __init__(self, sources: Mapping[str, Groups], *, shuffled: bool) -> None:
        self._sources = sources
        self._shuffled = shuffled
        # By source, lane and strand: the last pick, and the run after its own.
        self._strands: dict[str, dict[tuple[int, int], tuple[Pick, Run | None]]] = {name: {} for name in sources}

    def update(self, *steps: Iterable[Pick]) -> None:
        """Call it before each step, with this process's samples of that step and of each of the next few."""
        by_source: dict[str, list[list[Pick]]] = {name: [[] for _ in steps] for name in self._sources}
        for which, picks in enumerate(steps):
            for pick in picks:
                if lists := by_source.get(pick[0].source):
                    lists[which].append(pick)
        plans: dict[GroupCache, tuple[list[Need], bool]] = {}  # Two sources may be one dataset.
        for name, own in by_source.items():
            groups = self._sources[name]
            assert groups.cache
            needs, _ = plans.setdefault(groups.cache, ([], groups.all_fits))
            if self._shuffled:
                needs += self._by_lanes(name, own[0], chain(*own[1:]))
            else:
                needs += in_order(groups, *([run.first for _, run in picks] for picks in own))
        for cache, (needs, all_fits) in plans.items():
            cache.plan(sorted(needs, key=lambda need: need.ahead), keep_others=all_fits)

    def _by_lanes(self, name: str, now: list[Pick], later: Iterable[Pick]) -> Iterator[Need]:
        strands = self._strands[name]
        seen: set[tuple[tuple[int, int], range]] = set()

        def need(strand: tuple[int, int], run: Run | None, *, ahead: bool) -> Iterator[Need]:
            if run and run.group and run.upcoming and (strand, run.group) not in seen:
                seen.add((strand, run.group))
                yield Need(run.group, run.upcoming, ahead)

        for draw, run in now:
            yield from need(_strand_of(draw), run, ahead=False)
            last = strands.get(_strand_of(draw))
            same_run = last and last[0][0].dealt is draw.dealt and last[0][1].group == run.group
            following = last[1] if last and same_run else _run_after(draw, run)
            strands[_strand_of(draw)] = ((draw, run), following)
        for strand, ((draw, run), following) in list(strands.items()):
            if draw.dealt is not (now[-1][0].dealt if now else draw.dealt) or not (run.length > 1 or following):
                del strands[strand]
            elif run.length > 1:
                yield from need(strand, run, ahead=False)
        for draw, run in later:
            yield from need(_strand_of(draw), run, ahead=True)
        for strand, (_, following) in sorted(strands.items(), key=lambda item: item[1][0][1].length):
            yield from need(strand, following, ahead=True)


def in_order(groups: Groups, now: Sequence[int], *later: Sequence[int]) -> Iterator[Need]:
    """What is needed for rising indices: the samples alone where any range can be read, and else their groups.

    Each of `later` is to be the `now` of a later call, which then finds the very ranges that were read ahead.
    """
    assert groups.cache
    block = groups.sizes if isinstance(groups.sizes, int) else 0
    for indices, ahead in ((now, False), *((each, True) for each in later)):
        if block:
            for _, run in groupby(enumerate(indices), lambda pair: (pair[1] - pair[0], pair[1] // block)):
                first, *rest = (index for _, index in run)
                yield _onwards(range(first, first + 1 + len(rest)), first, ahead)
        else:
            for group, within in groupby(indices, groups.cache.group_of):
                yield _onwards(group, next(within), ahead)
    if now and not block and (following := groups.cache.group_of(now[-1]).stop) < groups.length:
        yield _onwards(groups.cache.group_of(following), following, True)


def _onwards(group: range, first: int, ahead: bool) -> Need:
    return Need(group, partial(_rising, first, group.stop), ahead)


def _rising(first: int, stop: int, most: int) -> np.ndarray:
    return np.arange(first, min(stop, first + most))


def _strand_of(draw: Draw) -> tuple[int, int]:
    return draw.lane, draw.number % draw.dealt.strands


def _run_after(draw: Draw, run: Run) -> Run | None:
    return draw.dealt.run(draw.lane, draw.number + run.length * draw.dealt.strands)
