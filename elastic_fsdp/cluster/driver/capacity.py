"""Following the cluster's nodes, telling the user about them, and pacing the requests for slots."""

import random
from collections.abc import Iterator, Mapping

from elastic_fsdp.cluster.driver.connection import Hardware
from elastic_fsdp.cluster.driver.slot_pool import Change, SlotPool
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import count, duration

_HOLD_TOO_FEW = (15.0, 30.0)
_HOLD_SURPLUS = 120.0
_PAUSE, _MAX_PAUSE = 5.0, 600.0
_REMINDER = 60.0
_QUIET = 10.0


class Capacity:
    def __init__(self, config: Config, hardware: Hardware, pool: SlotPool, bus: EventBus) -> None:
        self.ask_after = 0.0
        self.unusable: set[str] = set()
        """Nodes that cannot see the run's directory."""
        self._config, self._hardware, self._pool, self._bus = config, hardware, pool, bus
        # Not the global generator: two jobs seeded alike would give their slots back in step, for ever.
        self._random = random.SystemRandom()
        self._hold_too_few = self._random.uniform(*_HOLD_TOO_FEW)
        self._surplus_pause = 3 * _PAUSE
        self._hosts: dict[str, str] = {}
        self._remind_at: float | None = None

    @property
    def too_few(self) -> bool:
        return len(self._pool.staying) < self._config.world_sizes[0]

    @property
    def hold(self) -> float:
        return self._hold_too_few if self.too_few else _HOLD_SURPLUS

    def poll(self, now: float, *, trained: bool) -> Iterator[Change]:
        """Yield the slots that have been lost. Until the job has `trained`, an unfit node is the user's mistake."""
        for change in self._pool.poll(now):
            if problem := self._unfit(change):
                if not trained:
                    raise ConfigError(problem)
                self._bus.warn(problem)
                self.ask_after = now + _REMINDER
            if change.place is None:
                continue
            node = change.place.node
            if not change.place.sees_run:
                self.unusable.add(node)
            elif change.arrived and node not in self._hosts:
                self._hosts[node] = change.place.host
                self._tell("joined", node, "has joined" if trained else "")
            elif not change.arrived:
                if node in self._hosts and not change.out_of_memory:
                    self._tell("lost", node, "was lost")
                    del self._hosts[node]
                self._ask_again()
                yield change

    def note_drains(self, deadlines_ms: Mapping[str, int], now: float) -> bool:
        """True if one of our nodes has just been given notice."""
        news = self._pool.note_drains(deadlines_ms, now)
        for node, left in news.items():
            notice = f", with {duration(max(left, 0))} of notice" if left != float("inf") else ""
            self._tell("draining", node, f"is being drained{notice}")
            self._ask_again()
        return bool(news)

    def give_back(self, slots: frozenset[int], now: float) -> None:
        if self.too_few:
            self.ask_after, self._hold_too_few = now + _PAUSE, self._random.uniform(*_HOLD_TOO_FEW)
        else:
            self.ask_after, self._surplus_pause = (
                now + self._surplus_pause,
                min(2 * self._surplus_pause, _MAX_PAUSE),
            )
        self._pool.release(slots)

    def say_if_waiting(self, now: float, *, idle: bool, trained: bool) -> None:
        if not (idle and self.too_few):
            self._remind_at = None
        elif self._remind_at is None:
            self._remind_at = now + (0 if trained else _QUIET)
        elif now >= self._remind_at:
            self._remind_at = now + _REMINDER
            have, need = len(self._pool.staying), self._config.world_sizes[0]
            each = ", ".join(f"{amount:g} {name}" for name, amount in self._hardware.resources.items())
            where = "".join(f", label {name}={value}" for name, value in self._config.node_labels.items())
            message = (
                f"waiting for the cluster: it has room for {have} of {count(need, 'worker')} (each: {each}{where})"
            )
            self._bus.emit("waiting", message, have=have, need=need)

    def _ask_again(self) -> None:
        """What was surplus before may be needed now."""
        self.ask_after, self._surplus_pause = 0.0, 3 * _PAUSE

    def _unfit(self, change: Change) -> str | None:
        if change.cannot_start:
            cause = str(change.error).strip().splitlines()[-1]
            return (
                f"a node cannot start elastic_fsdp ({cause}); install the same version on every node, or send it "
                "along in the job's runtime_env"
            )
        if change.arrived and change.place and not change.place.sees_run:
            return (
                f"node {change.place.node[:8]} ({change.place.host}) does not share the directory {self._config.run} "
                "with the driver; give run a directory that every node mounts, or a URL such as s3://bucket/runs/a"
            )
        return None

    def _tell(self, change: str, node: str, predicate: str) -> None:
        host = self._hosts.get(node, "the driver's")
        message = f"node {node[:8]} ({host}) {predicate}" if predicate else ""
        self._bus.emit("node", message, change=change, node=node, host=host)
