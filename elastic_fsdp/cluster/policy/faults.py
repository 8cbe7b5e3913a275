"""When to give up, and which nodes to leave out: pure functions of the faults so far."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

TRIES = 3
MEMORY = 1800.0
"""Seconds for which a fault counts against its node."""
VERDICT_DELAY = 5.0
"""A lost node first shows as a dead worker or a failed collective, so those are judged only after this long."""

Kind = Literal["exception", "hang", "crash", "collective"]
_MOST_TELLING_FIRST: tuple[Kind, ...] = ("exception", "hang", "crash", "collective")


@dataclass(frozen=True)
class Fault:
    kind: Kind
    summary: str
    details: str = ""
    node: str | None = None
    """The node of the rank that caused it, where that is known."""
    time: float = 0.0
    progress: int = 0
    """The highest step that the run had reached."""
    slots: frozenset[int] = frozenset()
    """The slots of the generation that it ended."""


def without_lost_node(faults: Sequence[Fault], slot: int, now: float) -> list[Fault]:
    """Forget the faults that the loss of `slot` explains."""
    return [
        fault
        for fault in faults
        if fault.kind == "exception" or slot not in fault.slots or now - fault.time > 12 * VERDICT_DELAY
    ]


def reason_to_give_up(faults: Sequence[Fault], progress: int, now: float) -> Fault | None:
    """The root cause, once TRIES faults have struck with no new step between them."""
    stuck = [fault for fault in faults if fault.progress == progress and _is_judged(fault, now)]
    if len(stuck) < TRIES:
        return None
    return min(reversed(stuck), key=lambda fault: _MOST_TELLING_FIRST.index(fault.kind))


def suspect_nodes(faults: Sequence[Fault], now: float) -> frozenset[str]:
    """Nodes with TRIES recent faults, or with so many at one step that the last try should go without them."""
    recent = [(fault.node, fault.progress) for fault in faults if fault.node and now - fault.time < MEMORY]
    often = {node for node, count in Counter(node for node, _ in recent).items() if count >= TRIES}
    return frozenset(often | {node for (node, _), count in Counter(recent).items() if count >= TRIES - 1})


def _is_judged(fault: Fault, now: float) -> bool:
    return fault.kind == "exception" or now - fault.time >= VERDICT_DELAY
