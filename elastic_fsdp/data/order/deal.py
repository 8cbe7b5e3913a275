"""How one epoch of a dataset is split among the lanes.

Lane `i` is micro-batch `i` of every step, which one process fetches. Each lane gets a stretch of the line, and so
groups of its own. It cuts that into strands, and draws from them in turn. When the lanes or the data change within an
epoch, what is left is dealt again, together with any new samples. So nothing is repeated or skipped.

Where two strands meet, they share a group. It is still read only once if one process has both: every other strand runs
backwards, so they are in it together, and lanes that share a rank among 2, 4, 8... workers lie side by side.
"""

import base64
import functools
import zlib
from collections.abc import Callable, Sequence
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
    """Finds the samples of the last of an epoch's `deals`. Data that grows every day may leave it thousands."""

    def __init__(self, deals: Sequence[Deal], groups: Groups | None, key: Key) -> None:
        self.strands = deals[-1].strands
        self._quotas = deals[-1].quotas.tolist()
        self._stretches = _stretches(deals[-1])
        # By lane and strand: a number of draws, the line that the next ones come from, and their places in it.
        self._found: dict[tuple[int, int], tuple[int, Callable[[range], Run], range]] = {}
        self._levels = []
        for number, deal in enumerate(deals):
            own_key = (*key, "deal", number) if number else key
            left = Span(_left_over(deals[number - 1]) if number else ())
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
        found = self._found.get((lane, strand))
        if not found or not 0 <= done - found[0] < len(found[2]):
            start, stop, backwards = self._stretches[:, lane, strand].tolist()
            places = range(start, stop)[:: -1 if backwards else 1]
            found = self._found[lane, strand] = (done, *self._trace(places[done:]))
        before, line, places = found
        return line(places[done - before :])

    def _trace(self, places: range) -> tuple[Callable[[range], Run], range]:
        """Follow places back to the deal in which the first of them was fresh, as far as they stay together."""
        for shuffle, left, fresh, line in reversed(self._levels):
            if shuffle:
                place = shuffle(places[0])
                places = range(place, place + 1)
            if line and places[0] >= len(left):
                return line, _shifted(places, -len(left), range(len(fresh)))
            within, shift = left.around(places[0], 0, len(left))
            places = _shifted(places, shift, within)
        raise AssertionError("an epoch's first deal has all its places in its own line")


def _packed(numbers: Any) -> str:
    """Each snapshot saves and checks a position, which takes microseconds for each number in a list."""
    return base64.b64encode(zlib.compress(np.array(numbers, "<i8").tobytes(), 1)).decode()


def _unpacked(text: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i8").astype(np.int64)


@functools.cache
def _side_by_side(lanes: int) -> np.ndarray:
    """The lanes, from the line's start to its end."""
    return np.array(sorted(range(lanes), key=lambda lane: f"{lane:032b}"[::-1]))


def _stretches(deal: Deal) -> np.ndarray:
    """The start, the stop, and whether it runs backwards, by lane and strand. A lane's earlier strands are longer."""
    order = _side_by_side(len(deal.quotas))
    lengths = _by_strand(deal.quotas[order], deal.strands)
    stops = lengths.cumsum().reshape(lengths.shape)
    backwards = np.arange(lengths.size).reshape(lengths.shape) % 2
    return np.stack([stops - lengths, stops, backwards])[:, order.argsort()]


def _by_strand(counts: np.ndarray, strands: int) -> np.ndarray:
    return (counts[:, None] + np.arange(strands)[::-1]) // strands


def _shifted(places: range, shift: int, within: range) -> range:
    """`places` moved by `shift`, until they leave `within`."""
    end = within.stop if places.step > 0 else within.start - 1
    return range(places.start + shift, end, places.step)[: len(places)]


def _left_over(deal: Deal) -> np.ndarray:
    """The ranges of places that have not been drawn, in the line's order."""
    starts, stops, backwards = _stretches(deal)
    drawn = _by_strand(deal.drawn, deal.strands)
    ranges = np.stack([starts + drawn * (1 - backwards), stops - drawn * backwards], axis=-1)
    ranges = ranges[_side_by_side(len(drawn))].reshape(-1, 2)
    return ranges[ranges[:, 0] < ranges[:, 1]]
