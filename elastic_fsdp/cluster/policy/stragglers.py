"""Finding the nodes that hold up every step, and deciding whether the job is faster without them."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

SECONDS = 60.0  # A node becomes slow, or recovers, after this time
STEPS = 10  # and this many steps.
SLOW_RATIO = 1.3  # Of its own work to the typical node's.
SLOW_SHARE = 0.1  # Of a step, that its excess must be.
RECOVERED_RATIO = 1.15
RECOVERED_SHARE = 0.05
MIN_SPEEDUP = 1.1  # That pays for a restart.
_SETBACK = 3  # A second that speaks against a change undoes this many that spoke for it.
_MAX_GAP = 5.0  # Seconds that one observation can stand for.
_SMOOTHING_SECONDS = 10.0


@dataclass(frozen=True)
class Slowness:
    ratio: float  # The node's own work over the typical other node's.
    excess: float  # The difference, in seconds a step.


@dataclass
class _Watched:
    """A node that is slow or may be. `seconds` and `steps` count towards the opposite of its present state."""

    slowness: Slowness
    seconds: float = 0.0
    steps: float = 0.0


class Stragglers:
    """`slow` holds the nodes whose own work has stayed well above the others', with their recent figures."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.slow: dict[str, Slowness] = {}
        self._watched: dict[str, _Watched] = {}
        self._last: tuple[float, int] | None = None

    def observe(self, now: float, step: int, step_seconds: float, work: Mapping[str, float]) -> None:
        """`work` has the own work of each node's slowest rank, or 0 where that is not known yet."""
        seconds, steps = self._advance(now, step)
        self._watched = {node: watched for node, watched in self._watched.items() if node in work}
        slow = {node for node in self.slow if node in work}
        for node, found in self._compare(work).items():
            if node in slow:
                changing = found.ratio < RECOVERED_RATIO or found.excess < RECOVERED_SHARE * step_seconds
            else:
                changing = found.ratio >= SLOW_RATIO and found.excess >= SLOW_SHARE * step_seconds
            watched = self._watched.get(node)
            if watched is None:
                if changing:
                    self._watched[node] = _Watched(found)
                continue
            weight = 1 if changing else -_SETBACK
            # The limits keep a long wait for one of the two from outweighing what has been seen since.
            watched.seconds = min(max(0.0, watched.seconds + weight * seconds), SECONDS)
            watched.steps = min(max(0.0, watched.steps + weight * steps), STEPS)
            watched.slowness = _blend(watched.slowness, found, seconds / _SMOOTHING_SECONDS)
            if watched.seconds >= SECONDS and watched.steps >= STEPS:
                slow ^= {node}
                watched.seconds = watched.steps = 0.0
            if node not in slow and not watched.seconds:
                del self._watched[node]
        self.slow = {node: watched.slowness for node, watched in self._watched.items() if node in slow}

    def _advance(self, now: float, step: int) -> tuple[float, float]:
        """The seconds and steps that an observation stands for."""
        then, step_then = self._last or (now, step)
        self._last = (now, step)
        seconds = max(0.0, now - then)
        return min(seconds, _MAX_GAP), max(0, step - step_then) * _MAX_GAP / max(seconds, _MAX_GAP)

    def _compare(self, work: Mapping[str, float]) -> dict[str, Slowness]:
        """Each node that is watched or may have to be, against the lower median of the others."""
        known = sorted(seconds for seconds in work.values() if seconds > 0)
        if len(known) < 2:
            return {}
        middle = (len(known) - 2) // 2
        lower, upper = known[middle], known[middle + 1]
        found = {}
        for node, own in work.items():
            if own / lower >= SLOW_RATIO or (own > 0 and node in self._watched):
                typical = lower if own > lower else upper
                found[node] = Slowness(own / typical, own - typical)
        return found


def worth_leaving(
    slow: Mapping[str, Slowness],
    slots_by_node: Mapping[str, int],
    step_seconds: float,
    size: int,
    sizes: Sequence[int],
    micro_batches: int,
) -> frozenset[str]:
    """The slow nodes without which the job is predicted to be at least MIN_SPEEDUP times as fast.

    `slots_by_node` counts all usable slots, which may be more than the present `size`.
    """
    if not slow:
        return frozenset()
    worst = max(slow.values(), key=lambda slowness: slowness.excess)
    unhindered = max(step_seconds - worst.excess, step_seconds / worst.ratio)
    allowed = sorted(sizes)

    def predict(slots: int, excess: float) -> float:
        fitting = bisect_right(allowed, slots)
        if not fitting:
            return math.inf
        rounds = math.ceil(micro_batches / allowed[fitting - 1]) / math.ceil(micro_batches / size)
        return (unhindered + max(0.0, excess)) * rounds

    # The slowest node that stays sets the pace, so only the slowest few are worth trying.
    nodes = sorted((node for node in slow if slots_by_node.get(node)), key=lambda node: (-slow[node].excess, node))
    excesses = [*(slow[node].excess for node in nodes), 0.0]
    slots = sum(slots_by_node.values())
    best = min(step_seconds, predict(slots, excesses[0]))
    leaving = 0
    for number, node in enumerate(nodes, 1):
        slots -= slots_by_node[node]
        predicted = predict(slots, excesses[number])
        if 0 < predicted * MIN_SPEEDUP <= best:
            best, leaving = predicted, number
    return frozenset(nodes[:leaving])


def _blend(old: Slowness, new: Slowness, weight: float) -> Slowness:
    return Slowness(old.ratio + weight * (new.ratio - old.ratio), old.excess + weight * (new.excess - old.excess))
