"""Walks the stream: which source each offset draws from, and which of its samples."""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any, Self

from elastic_fsdp.config import Config
from elastic_fsdp.data.groups import groups_of
from elastic_fsdp.data.mixture import ALONE, WHOLE, Mixture, sources_of
from elastic_fsdp.data.order.course import Course, Draw
from elastic_fsdp.data.order.deal import Lanes
from elastic_fsdp.data.order.line import Style
from elastic_fsdp.data.terms import LATEST_EDITION


class Cursor:
    """It only moves forwards: over one dataset to any offset at once, and over a mixture sample by sample."""

    def __init__(self, data: Any, config: Config, edition: int = LATEST_EDITION) -> None:
        self.offset = 0
        self.edition = edition
        self.lanes = Lanes(config.global_batch, config.micro_batch, 0)
        self.courses: dict[str, Course] = {}  # Also of sources that a mixture has dropped, since they may come back.
        for name, dataset in sources_of(data).items():
            groups = groups_of(dataset)
            style = Style.choose(groups, shuffle=config.shuffle, edition=edition)
            self.courses[name] = Course(name, len(dataset), style, groups=groups)
        self._seed = config.seed
        self._names = list(self.courses)
        self._stages = data.stages if isinstance(data, Mixture) else None
        self._owed = [0] * len(self._names)  # Each source's share less its count, in parts of WHOLE.

    def draw(self, offsets: Iterable[int]) -> list[Draw]:
        """The samples at these offsets, which must rise."""
        draws = []
        for offset in offsets:
            self.move_to(offset)
            name = self._next_source() if self._stages else ALONE
            draws.append(self.courses[name].draw(name, offset, self.lanes, self._seed))
            self.offset += 1
        return draws

    def move_to(self, offset: int) -> None:
        assert offset >= self.offset
        if not self._stages and offset > self.offset:
            self.courses[ALONE].count_all(self.offset, offset, self.lanes)
            self.offset = offset
        while self.offset < offset:
            self.courses[self._next_source()].count(self.offset, self.lanes)
            self.offset += 1

    def to_state(self) -> dict[str, Any]:
        return {
            "edition": self.edition,
            "offset": self.offset,
            "lanes": list(self.lanes),
            "courses": {name: course.to_state() for name, course in self.courses.items()},
            "owed": dict(zip(self._names, self._owed, strict=True)),
        }

    @classmethod
    def from_state(cls, data: Any, config: Config, state: Mapping[str, Any]) -> Self:
        """A source that `state` lacks is at its start."""
        cursor = cls(data, config, state["edition"])
        cursor.offset = state["offset"]
        cursor.lanes = Lanes(*state["lanes"])
        for name, course in state["courses"].items():
            groups = cursor.courses[name].groups if name in cursor.courses else None
            cursor.courses[name] = Course.from_state(course, groups)
        if state["owed"].keys() == set(cursor._names):
            cursor._owed = [state["owed"][name] for name in cursor._names]
        return cursor

    def _next_source(self) -> str:
        """Of those that have a share in this stage, the one that is furthest behind."""
        assert self._stages
        shares = self._stages[bisect_right(self._stages, self.offset, key=operator.itemgetter(0)) - 1][1]
        owed = self._owed = list(map(operator.add, self._owed, shares))
        chosen = owed.index(max(owed))
        if not shares[chosen]:
            chosen = max((number for number, share in enumerate(shares) if share), key=owed.__getitem__)
        owed[chosen] -= WHOLE
        return self._names[chosen]
