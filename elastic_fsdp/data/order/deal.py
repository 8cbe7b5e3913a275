"""How one epoch of a dataset is split among the lanes.

Lane `i` is micro-batch `i` of every step, which one process fetches. Each lane gets a stretch of the line, and so
groups of its own. It cuts that into strands, and draws from them in turn. When the lanes or the data change within an
epoch, what is left is dealt again, together with any new samples. So nothing is repeated or skipped.

Where two strands meet, they share a group. It is still read only once if one process has both: every other strand runs
backwards, so they are in it together, and lanes that share a rank among 2, 4, 8... workers lie side by side.
"""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from elastic_fsdp.data.groups import Groups
from elastic_fsdp.data.order.line import Ranges, Run, Span, Style, make_line
from elastic_fsdp.data.order.permutation import Key, Permutation


class Lanes(NamedTuple):
    """Which micro-batch of its step each offset of the stream falls in."""

    global_batch: int
    micro_batch: int
    origin: int  # An offset at which a step begins.

    def of(self, offset: int) -> int:
        return (offset - self.origin) % self.global_batch // self.micro_batch

    def counts(self, start: int, stop: int) -> np.ndarray:
        """How many of the offsets from `start` up to `stop` each lane has."""
        edges = np.append(np.arange(0, self.global_batch, self.micro_batch), self.global_batch)
        (first, begin), (last, end) = (divmod(offset - self.origin, self.global_batch) for offset in (start, stop))
        return np.diff((last - first) * edges + edges.clip(max=end) - edges.clip(max=begin))


class Deal(NamedTuple):
    style: Style
    fresh: Ranges  # The samples that join what the epoch's last deal has left.
    quotas: np.ndarray  # By lane. There is one, unless the style is "lanes".
    drawn: np.ndarray  # It changes in place, until the next deal.

    @property
    def strands(self) -> int:
        """In each lane."""
        return max(1, self.style.mixed // len(self.quotas)) if self.style.kind == "lanes" else 1

    def to_state(self) -> dict[str, Any]:
        return {"style": list(self.style), "fresh": _packed(self.fresh), "counts": _packed((self.quotas, self.drawn))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fresh = _unpacked(state["fresh"]).reshape(-1, 2).tolist()
        quotas, drawn = _unpacked(state["counts"]).reshape(2, -1)
        return cls(Style(*state["style"]), tuple(map(tuple, fresh)), quotas, drawn)


class Dealt:
    """Finds the samples of the last of an epoch's `deals`."""

    def __init__(self, deals: Sequence[Deal], groups: Groups | None, key: Key) -> None:
        self.strands = deals[-1].strands
        self._quotas = deals[-1].quotas.tolist()
        self._stretches = _stretches(self._quotas)
        self._levels = []
        for number, deal in enumerate(deals):
            own_key = (*key, "deal", number) if number else key
            left = Span(list(_left_over(deals[number - 1])) if number else [])
            fresh = Span(deal.fresh)
            line = make_line(deal.style, fresh, groups, own_key) if len(fresh) else None
            total = len(left) + len(fresh)
            shuffle = Permutation(total, "samples", *own_key) if deal.style.kind == "samples" and total else None
            self._levels.append((shuffle, left, fresh, line))

    def run(self, lane: int, draw: int) -> Run | None:
        """The sample of a lane's draw, with those that follow in its strand. None beyond the lane's quota."""
        if draw >= self._quotas[lane]:
            return None
        done, strand = divmod(draw, self.strands)
        places = _strand(*self._stretches[lane], self.strands, strand)[done:]
        for shuffle, left, fresh, line in reversed(self._levels):
            if shuffle:
                place = shuffle(places[0])
                places = range(place, place + 1)
            if line and places[0] >= len(left):
                return line(_shifted(places, -len(left), range(len(fresh))))
            within, shift = left.around(places[0], 0, len(left))
            places = _shifted(places, shift, within)
        raise AssertionError("an epoch's first deal has all its places in its own line")


def _packed(numbers: Any) -> str:
    """Each snapshot saves and checks a position, which takes microseconds for each number in a list."""
    return base64.b64encode(np.array(numbers, "<i8").tobytes()).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<i8").astype(np.int64)


def _stretches(quotas: Sequence[int]) -> dict[int, tuple[int, range]]:
    """For each lane, from the line's start to its end: how many lie before it, and its places."""
    stretches, start = {}, 0
    for before, lane in enumerate(sorted(range(len(quotas)), key=lambda lane: f"{lane:032b}"[::-1])):
        stretches[lane] = (before, range(start, start + quotas[lane]))
        start += quotas[lane]
    return stretches


def _strand(lanes_before: int, stretch: range, strands: int, strand: int) -> range:
    """Its places, in the order in which they are drawn. The earlier strands of a lane are the longer."""
    each, more = divmod(len(stretch), strands)
    places = stretch[strand * each + min(strand, more) :][: each + (strand < more)]
    return places[::-1] if (lanes_before * strands + strand) % 2 else places


def _shifted(places: range, shift: int, within: range) -> range:
    """`places` moved by `shift`, until they leave `within`."""
    end = within.stop if places.step > 0 else within.start - 1
    return range(places.start + shift, end, places.step)[: len(places)]


def _left_over(deal: Deal) -> Iterator[tuple[int, int]]:
    for lane, stretch in _stretches(deal.quotas.tolist()).items():
        for strand in range(deal.strands):
            if rest := _strand(*stretch, deal.strands, strand)[len(range(strand, deal.drawn[lane], deal.strands)) :]:
                yield min(rest[0], rest[-1]), max(rest[0], rest[-1]) + 1
