"""Finding out why a generation failed, and keeping the account by which the driver gives up or avoids a node."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import ray
from ray.exceptions import RayError

from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.messages import Failed, GenerationEnded
from elastic_fsdp.cluster.policy import faults
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.cluster.policy.hangs import HangLimit, find_hang
from elastic_fsdp.config import Config
from elastic_fsdp.errors import TrainingFailed
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import duration

_STACK_TIMEOUT = 1.5
_PLACEMENT_TIMEOUT = 900.0


class Health:
    def __init__(self, config: Config, pool: SlotPool, bus: EventBus, step: int) -> None:
        self.progress = step
        """The highest step that the run has reached."""
        self.limit = HangLimit(config.hang_timeout)
        self._proven: set[str] = set()
        self._unplaced_since: float | None = None
        self._config, self._pool, self._bus = config, pool, bus
        self._faults: list[Fault] = []
        self._avoided: frozenset[str] = frozenset()

    def explain(self, generation: Generation, rank: int, report: Failed) -> Fault:
        if report.kind == "exception":
            summary = f"{self._name(generation, rank)} raised {report.summary}"
            return Fault("exception", summary, report.traceback, _node(generation, rank))
        # The others' errors are only symptoms where a worker has died.
        return self._blame(generation, generation.dead_worker(), report.summary)

    def explain_end(self, generation: Generation, ended: GenerationEnded) -> Fault:
        return self._blame(generation, min(ended.failures.items(), default=None), ended.error)

    def _blame(self, generation: Generation, dead: tuple[int, str] | None, symptom: str) -> Fault:
        if dead is None:
            started = len(generation.workers) == generation.size
            reason = symptom.strip().rpartition("\n")[2][:300]  # Ray's first line only says that training failed
            summary = "the workers lost touch with each other" if started else f"the workers did not start: {reason}"
            return Fault("collective", summary, symptom)
        rank, cause = dead
        cause = cause or "Its process was killed, crashed, or ran out of memory."
        return Fault("crash", f"{self._name(generation, rank)} died", cause, _node(generation, rank))

    def hang_of(self, generation: Generation, now: float) -> Fault | None:
        if len(generation.workers) < generation.size and now - generation.booted > self.limit.launching:
            fault = Fault("hang", f"the workers did not start within {duration(self.limit.launching)}")
            self.limit.relax_launch()
            return fault
        limit = self.limit.seconds
        if (hang := find_hang(generation.beats, limit, self.limit.starting)) is None:
            return None
        rank, more = hang.ranks[0], f" (and {len(hang.ranks) - 1} more)" if len(hang.ranks) > 1 else ""
        if hang.frozen:
            state, stack = "has not answered", self._stack_from_outside(generation, rank)
        else:
            beat = generation.beats[rank]
            state, stack = f"has not finished its {beat.activity}", beat.stack
            limit = limit if beat.activity == "step" else self.limit.starting
            self.limit.relax()
        summary = f"{self._name(generation, rank)}{more} {state} for {duration(limit)}"
        one_node = len({_node(generation, rank) for rank in hang.ranks}) == 1
        return Fault("hang", summary, stack.rstrip(), _node(generation, rank) if one_node else None)

    def record(self, fault: Fault, slots: Iterable[int], now: float, *, halts_training: bool) -> None:
        progress = self.progress if halts_training else -1
        recent = [old for old in self._faults if old.progress == self.progress or now - old.time < faults.MEMORY]
        self._faults = [*recent, replace(fault, time=now, progress=progress, slots=frozenset(slots))]

    def booted(self, generation: Generation) -> None:
        self._proven |= set(generation.nodes.values())
        self._unplaced_since = None

    def excuses(self, fault: Fault, now: float) -> bool:
        """Ray places one group at a time, so a node that falls silent in the middle of one holds up all others."""
        if "worker group startup timed out" not in fault.details:
            return False
        self._unplaced_since = self._unplaced_since or now
        return now - self._unplaced_since < _PLACEMENT_TIMEOUT

    def suspect_newcomers(self, fault: Fault, generation: Generation, now: float) -> None:
        """A boot that fails with no rank to blame is laid to the nodes that it added, which a firewall may cut off."""
        nodes = set(generation.nodes.values())
        if fault.node is None and nodes & self._proven:
            for node in nodes - self._proven:
                self.record(replace(fault, node=node), generation.nodes, now, halts_training=False)

    def slot_lost(self, slot: int, now: float) -> None:
        self._faults = faults.without_lost_node(self._faults, slot, now)

    def verdict(self, now: float) -> TrainingFailed | None:
        if (cause := faults.reason_to_give_up(self._faults, self.progress, now)) is None:
            return None
        heading = f"giving up after {faults.TRIES} tries that did not get past step {self.progress}"
        if cause.kind == "exception":
            return TrainingFailed(f"{heading}:\n{cause.details}")
        advice = "\nIf a step can really take that long, raise hang_timeout." if cause.kind == "hang" else ""
        return TrainingFailed(f"{heading}: {cause.summary}\n{cause.details}".rstrip() + advice)

    def avoid_bad_nodes(self, unusable: set[str], now: float) -> None:
        """Leave out the nodes on which workers keep failing, as long as the job can do without them."""
        suspects, places = faults.suspect_nodes(self._faults, now), self._pool.places.values()
        enough = sum(place.node not in suspects for place in places) >= self._config.world_sizes[0]
        avoided = frozenset(unusable) | (suspects if enough else frozenset())
        for node, host in {place.node: place.host for place in places}.items():
            if node in avoided - self._avoided - unusable:
                message = f"leaving out node {node[:8]} ({host}) for now, because workers keep failing on it"
                self._bus.emit("node", message, change="left out", node=node, host=host)
        self._avoided = avoided
        self._pool.avoid(avoided)

    def _name(self, generation: Generation, rank: int) -> str:
        node = _node(generation, rank)
        host = next((place.host for place in self._pool.places.values() if place.node == node), None)
        return f"rank {rank}" + (f" on node {node[:8]}" if node else "") + (f" ({host})" if host else "")

    def _stack_from_outside(self, generation: Generation, rank: int) -> str:
        handles = self._pool.handles()
        for slot, node in generation.nodes.items():
            if node == _node(generation, rank) and slot in handles:
                with suppress(RayError):
                    call = handles[slot].stack_of.remote(generation.workers[rank].pid, _STACK_TIMEOUT)
                    return ray.get(call, timeout=_STACK_TIMEOUT + 0.5)
                break
        return ""


def _node(generation: Generation, rank: int) -> str | None:
    return generation.workers[rank].node if rank in generation.workers else None
