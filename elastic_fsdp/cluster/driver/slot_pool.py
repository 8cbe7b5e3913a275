"""The driver's slots: asking for them, and watching them arrive, drain and die."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, OutOfMemoryError, RayError, RuntimeEnvSetupError

from elastic_fsdp.cluster.actors.actor_options import NODE_LABEL, actor_options
from elastic_fsdp.cluster.actors.slot import Place, Slot
from elastic_fsdp.cluster.policy.scaling import SlotView

_PING = 2.0
_SILENCE = 30.0
"""A node that drops off without closing its sockets counts as lost after this long."""
_SHORT_STAY = 300.0
_FLAP_MEMORY = 1800.0


def draining_nodes() -> dict[str, int] | None:
    """Each draining node's deadline in milliseconds since 1970, or 0. None where this Ray cannot tell."""
    try:
        # Private, because nothing public shows a drain outside a running Train worker. A test guards it.
        from ray._private.state import state

        return dict(state.get_draining_nodes())
    except (ImportError, AttributeError, TypeError):
        return None


@dataclass
class Held:
    id: int
    handle: Any
    call: Any
    """The pending `place` or `ping`."""
    avoiding: frozenset[str]
    since: float
    heard: float
    place: Place | None = None


@dataclass(frozen=True)
class Change:
    slot: int
    arrived: bool
    place: Place | None
    error: RayError | None = None

    @property
    def cannot_start(self) -> bool:
        failed = isinstance(self.error, ActorDiedError) and self.error.actor_init_failed
        return failed or isinstance(self.error, RuntimeEnvSetupError)

    @property
    def out_of_memory(self) -> bool:
        return isinstance(self.error, OutOfMemoryError)


class SlotPool:
    def __init__(
        self, driver: str, resources: Mapping[str, float], labels: Mapping[str, str], marker: str | None
    ) -> None:
        self.driver = driver
        self.slots: dict[int, Held] = {}
        self._deadlines: dict[str, float] = {}
        self._avoided: frozenset[str] = frozenset()
        self._short_stays: dict[str, float] = {}
        self._ids = itertools.count()
        self._labels, self._marker = dict(labels), marker
        custom = dict(resources)
        self._class: Any = ray.remote(Slot)
        self._options = {
            "num_cpus": custom.pop("CPU"),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
            "resources": custom,
        }

    @property
    def places(self) -> dict[int, Place]:
        return {id_: held.place for id_, held in self.slots.items() if held.place}

    @property
    def staying(self) -> dict[int, str]:
        """The node of each slot that is ready and need not be left."""
        return {view.id: view.node for view in self.views() if view.node and view.deadline is None}

    def handles(self) -> dict[int, Any]:
        return {id_: held.handle for id_, held in self.slots.items() if held.place}

    def views(self) -> tuple[SlotView, ...]:
        deadlines = dict.fromkeys(self._avoided, math.inf) | self._deadlines
        return tuple(
            SlotView(id_, held.place.node, held.since, deadlines.get(held.place.node)) if held.place else SlotView(id_)
            for id_, held in self.slots.items()
        )

    def flaps(self, now: float) -> int:
        return sum(now - when < _FLAP_MEMORY for when in self._short_stays.values())

    def ask(self, count: int, now: float) -> None:
        avoid = {NODE_LABEL: f"!in({','.join(sorted(self._avoided))})"} if self._avoided else {}
        for id_ in itertools.islice(self._ids, count):
            options = self._options | actor_options(self.driver, f"slot-{id_}")
            handle = self._class.options(**options, label_selector=avoid | self._labels).remote()
            self.slots[id_] = Held(id_, handle, handle.place.remote(self._marker), self._avoided, now, now)

    def release(self, slots: Iterable[int]) -> None:
        for id_ in slots:
            ray.kill(self.slots.pop(id_).handle)

    def avoid(self, nodes: frozenset[str]) -> None:
        """Leave `nodes`, and ask for no slot there."""
        self._avoided = nodes
        self.release([id_ for id_, held in self.slots.items() if not held.place and held.avoiding != nodes])

    def note_drains(self, deadlines_ms: Mapping[str, int], now: float) -> dict[str, float]:
        """Take in drain notices. Returns, for each of our nodes that is news, the seconds it has left."""
        # The snapshots die with the driver, so its node counts too.
        ours, news = {ray.get_runtime_context().get_node_id(), *(place.node for place in self.places.values())}, {}
        self._deadlines = {node: deadline for node, deadline in self._deadlines.items() if node in ours}
        for node in ours & deadlines_ms.keys():
            left = deadlines_ms[node] / 1000 - time.time() if deadlines_ms[node] else math.inf
            if node not in self._deadlines:
                news[node] = left
            self._deadlines[node] = now + left
        return news

    def poll(self, now: float) -> Iterator[Change]:
        calls = {held.call: held for held in self.slots.values()}
        done = set(ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]) if calls else set()
        for call, held in calls.items():
            if call not in done:
                if held.place and now - held.heard > _SILENCE:
                    yield self._lose(held, now)
                continue
            try:
                answer = ray.get(call)
            except RayError as error:
                yield self._lose(held, now, error)
                continue
            held.call, held.heard = held.handle.ping.remote(_PING), now
            if held.place is None:
                held.place, held.since = answer, now
                yield Change(held.id, True, held.place)

    def _lose(self, held: Held, now: float, error: RayError | None = None) -> Change:
        self.release([held.id])
        if held.place and now - held.since < _SHORT_STAY:
            self._short_stays[held.place.node] = now
        return Change(held.id, False, held.place, error)
