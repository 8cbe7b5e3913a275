"""The driver's slots: asking for them, and watching them arrive, drain and die."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.cluster.interfaces import SlotLocation, SlotLost, SlotProvider
from elastic_fsdp.cluster.policy.view import SlotView

_MAX_SILENCE = 30.0  # A node that drops off without closing its sockets counts as lost after this long.
_SHORT_STAY = 300.0  # A node that is lost sooner than this after it joined has flapped.
_FLAP_MEMORY = 1800.0


@dataclass
class SlotRecord:
    location: SlotLocation | None = None  # None while it is pending.
    arrived: float = 0.0


@dataclass(frozen=True)
class SlotEvent:
    """A slot has arrived, or, with an error, been lost."""

    slot: int
    location: SlotLocation | None
    error: SlotLost | None = None


class SlotPool:
    def __init__(self, provider: SlotProvider) -> None:
        self.provider = provider
        self.slots: dict[int, SlotRecord] = {}
        self.last_heard: dict[int, float] = {}
        self.avoided: frozenset[str] = frozenset()
        self._deadlines: dict[str, float] = {}
        self._flapped_at: dict[str, float] = {}
        self._ids = itertools.count()

    @property
    def locations(self) -> dict[int, SlotLocation]:
        return {slot: record.location for slot, record in self.slots.items() if record.location}

    @property
    def staying(self) -> dict[int, str]:
        """The node of each slot that has arrived and need not be left."""
        return {slot: where.node for slot, where in self.locations.items() if self._deadline(where.node) is None}

    def handles(self) -> dict[int, Any]:
        return {slot: self.provider.handle(slot) for slot in self.locations}

    def views(self) -> Iterator[SlotView]:
        for slot, record in self.slots.items():
            if record.location is None:
                yield SlotView(slot)
            else:
                yield SlotView(slot, record.location.node, record.arrived, self._deadline(record.location.node))

    def flaps(self, now: float) -> int:
        return sum(now - when < _FLAP_MEMORY for when in self._flapped_at.values())

    def ask(self, count: int) -> None:
        for slot in itertools.islice(self._ids, count):
            self.provider.request(slot, self.avoided)
            self.slots[slot] = SlotRecord()

    def release(self, slots: Iterable[int]) -> None:
        for slot in list(slots):
            del self.slots[slot]
            self.last_heard.pop(slot, None)
            self.provider.release(slot)

    def avoid(self, nodes: frozenset[str]) -> None:
        """Leave `nodes`, and ask for no slot there."""
        if nodes != self.avoided:
            self.avoided = nodes
            self.release(self.slots.keys() - self.locations.keys())  # Pending slots are asked for anew.

    def note_drains(self, seconds_left: Mapping[str, float], now: float) -> dict[str, float]:
        """Take in drain notices. Returns those that are about our nodes, and are news."""
        # The snapshots die with the driver, so its node counts too.
        ours = {self.provider.driver_node, *(location.node for location in self.locations.values())}
        notices = {node: left for node, left in seconds_left.items() if node in ours}
        known = {node: deadline for node, deadline in self._deadlines.items() if node in ours}
        self._deadlines = known | {node: now + left for node, left in notices.items()}
        return {node: left for node, left in notices.items() if node not in known}

    def poll(self, now: float) -> Iterator[SlotEvent]:
        answers = self.provider.poll()
        for slot, record in list(self.slots.items()):
            answer = answers.get(slot)
            if isinstance(answer, SlotLost):
                yield self._lose(slot, answer, now)
            elif answer:
                self.last_heard[slot] = now
                if record.location is None:
                    record.location = answer
                    record.arrived = now
                    yield SlotEvent(slot, answer)
            elif record.location and now - self.last_heard[slot] > _MAX_SILENCE:
                yield self._lose(slot, SlotLost("its node has fallen silent"), now)

    def _deadline(self, node: str) -> float | None:
        return self._deadlines.get(node, math.inf if node in self.avoided else None)

    def _lose(self, slot: int, error: SlotLost, now: float) -> SlotEvent:
        record = self.slots[slot]
        self.release([slot])
        if record.location and now - record.arrived < _SHORT_STAY:
            self._flapped_at[record.location.node] = now
        return SlotEvent(slot, record.location, error)
