"""One dataset's way through its epochs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from elastic_fsdp.data.groups import Groups
from elastic_fsdp.data.order.deal import Deal, Dealt, Lanes
from elastic_fsdp.data.order.line import Ranges, Run, Style


class Draw(NamedTuple):
    """A sample of one dataset. Finding its index costs far more than counting it."""

    source: str
    epoch: int
    dealt: Dealt
    lane: int
    number: int  # Among the lane's draws of this deal.

    def run(self) -> Run:
        run = self.dealt.run(self.lane, self.number)
        assert run
        return run


@dataclass
class Course:
    salt: str  # It keeps the shuffles of a mixture's sources apart.
    length: int
    style: Style  # Of the deals to come.
    samples: int = 0  # Drawn, over all epochs.
    epoch: int = -1
    deals: list[Deal] = field(default_factory=list)  # The epoch's.
    groups: Groups | None = None

    def __post_init__(self) -> None:
        self.left = int((self.deals[-1].quotas - self.deals[-1].drawn).sum()) if self.deals else 0  # Of the epoch.
        self._dealt: Dealt | None = None
        self._earlier: list[dict[str, Any]] | None = None  # The states of the deals that no longer change.

    @property
    def epochs(self) -> float:
        return self.epoch + 1 - self.left / self.length

    def count(self, offset: int, lanes: Lanes) -> tuple[int, int]:
        """Draw a sample for this offset of the stream. Returns the lane that it comes from, and its number there."""
        if not self.left:
            self._begin_epoch(offset, lanes)
        deal = self.deals[-1]
        lane = lanes.of(offset) if len(deal.quotas) > 1 else 0
        if deal.drawn[lane] == deal.quotas[lane]:
            lane = self._refill(lane)
            deal = self.deals[-1]
        number = int(deal.drawn[lane])
        deal.drawn[lane] = number + 1
        self.left -= 1
        self.samples += 1
        return lane, number

    def draw(self, name: str, offset: int, lanes: Lanes, seed: int) -> Draw:
        lane, number = self.count(offset, lanes)
        if self._dealt is None:
            self._dealt = Dealt(self.deals, self.groups, (seed, self.epoch, *([self.salt] if self.salt else [])))
        return Draw(name, self.epoch, self._dealt, lane, number)

    def count_all(self, start: int, stop: int, lanes: Lanes) -> None:
        """Draw for every offset from `start` up to `stop`, at once. Only for a dataset that has the stream alone."""
        self.samples += stop - start
        if stop - start > self.left:
            whole_epochs = (stop - start - self.left - 1) // self.length
            start += self.left + whole_epochs * self.length
            self.epoch += whole_epochs
            self._begin_epoch(start, lanes)
        if stop > start:
            drawn = self.deals[-1].drawn
            drawn += lanes.counts(start, stop) if len(drawn) > 1 else stop - start
            self.left -= stop - start

    def deal(self, fresh: Ranges, offset: int, lanes: Lanes) -> None:
        """Deal what is left of the epoch, and `fresh`, as the offsets from `offset` on would take them."""
        self.left += sum(stop - start for start, stop in fresh)
        by_lanes = self.style.kind == "lanes"
        self._add(fresh, lanes.counts(offset, offset + self.left) if by_lanes else np.array([self.left]))

    def to_state(self) -> dict[str, Any]:
        numbers = {"salt": self.salt, "length": self.length, "samples": self.samples, "epoch": self.epoch}
        self._earlier = self._earlier or [deal.to_state() for deal in self.deals[:-1]]
        deals = [*self._earlier, *(deal.to_state() for deal in self.deals[-1:])]
        return numbers | {"style": list(self.style), "deals": deals}

    @classmethod
    def from_state(cls, state: dict[str, Any], groups: Groups | None) -> Self:
        parts: dict[str, Any] = {"style": Style(*state["style"]), "deals": list(map(Deal.from_state, state["deals"]))}
        return cls(**state | parts, groups=groups)

    def _begin_epoch(self, offset: int, lanes: Lanes) -> None:
        self.epoch += 1
        self.deals = []
        self.left = 0
        self.deal(((0, self.length),), offset, lanes)

    def _add(self, fresh: Ranges, quotas: np.ndarray) -> None:
        self.deals.append(Deal(self.style, fresh, quotas, np.zeros_like(quotas)))
        self._dealt = self._earlier = None

    def _refill(self, lane: int) -> int:
        """The lane to draw from, for one that has run out. In a mixture, a source may favour some lanes."""
        deal = self.deals[-1]
        sizes = self.groups.sizes if self.groups else 1
        group_size = self.style.block or (sizes if isinstance(sizes, int) else self.length // len(sizes))
        # A deal has each strand read a group again, and it takes some draws to know the lanes' paces.
        if len(deal.quotas) * deal.strands * group_size < self.left <= 8 * int(deal.drawn.sum()):
            paces = np.append(0, deal.drawn + 1).cumsum().tolist()
            self._add((), np.diff([pace * self.left // paces[-1] for pace in paces]))
            deal = self.deals[-1]
        open_lanes = np.flatnonzero(deal.drawn < deal.quotas)
        return int(open_lanes[open_lanes.searchsorted(lane) % len(open_lanes)])
