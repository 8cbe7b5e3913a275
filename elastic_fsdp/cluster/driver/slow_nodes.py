"""Naming the nodes that hold up every step, and choosing those that the job is faster without."""

import math
from collections import Counter
from collections.abc import Sequence

from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.policy.faults import SUSPECT_SECONDS
from elastic_fsdp.cluster.policy.stragglers import Stragglers, worth_leaving
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import duration

_LOOK_SECONDS = 1.0


class SlowNodes:
    def __init__(self, pool: SlotPool, bus: EventBus, micro_batches: int) -> None:
        self._pool = pool
        self._bus = bus
        self._micro_batches = micro_batches
        self._stragglers = Stragglers()
        self._named: dict[str, str] = {}  # The host of each.
        self._next_look = 0.0
        self._last_left = (-math.inf, math.inf)  # When nodes were last left out, and the step time before that.

    def poll(self, generation: Generation, now: float, step_seconds: float, sizes: Sequence[int]) -> frozenset[str]:
        """Look at a generation that trains. Returns the nodes to leave out."""
        if now < self._next_look:
            return frozenset()
        self._next_look = now + _LOOK_SECONDS
        work: dict[str, float] = {}
        for worker in generation.workers:
            own = worker.heartbeat.own_work if worker.heartbeat else 0.0
            work[worker.group.node] = max(own, work.get(worker.group.node, 0.0))
        self._stragglers.observe(now, generation.step, step_seconds, work)
        self._name()
        slow = self._stragglers.slow
        left_at, step_before = self._last_left
        # Work that belongs to a rank moves to the next node with it, so a gain must show before another node goes.
        if not slow or (now - left_at < SUSPECT_SECONDS and step_seconds > 0.95 * step_before):
            return frozenset()
        slots = Counter(self._pool.staying.values())
        leaving = worth_leaving(slow, slots, step_seconds, generation.size, sizes, self._micro_batches)
        if leaving:
            self._last_left = (now, step_seconds)
        return leaving

    def reset(self) -> None:
        self._stragglers.reset()
        self._name()

    def _name(self) -> None:
        slow = self._stragglers.slow
        for node in self._named.keys() - slow.keys():
            self._bus.emit("straggler", node=node, host=self._named.pop(node), ratio=1.0, slow=False)
        if new := slow.keys() - self._named.keys():
            self._named |= {at.node: at.host for at in self._pool.locations.values() if at.node in new}
            for node in sorted(new):
                host, found = self._named[node], slow[node]
                message = (
                    f"node {node[:8]} ({host}) is slow: its own work takes {found.ratio:.1f} times the others', "
                    f"which costs {duration(found.excess)} a step"
                )
                self._bus.emit("straggler", message, node=node, host=host, ratio=found.ratio, slow=True)
