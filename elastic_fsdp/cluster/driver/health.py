"""Finding out why a generation failed, and keeping the account by which the driver gives up or avoids a node."""

from collections.abc import Iterable
from dataclasses import replace

from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.interfaces import WorkerLauncher
from elastic_fsdp.cluster.messages import Failed, GenerationEnded
from elastic_fsdp.cluster.policy import faults
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.cluster.policy.hangs import HangLimit, find_hang
from elastic_fsdp.config import Config
from elastic_fsdp.errors import TrainingFailed
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import duration

_PLACEMENT_TIMEOUT = 900.0


class Health:
    def __init__(self, config: Config, pool: SlotPool, launcher: WorkerLauncher, bus: EventBus, step: int) -> None:
        self.progress = step  # The highest step that the run has reached.
        self.limit = HangLimit(config.hang_timeout)
        self._min_workers = config.world_sizes[0]
        self._pool = pool
        self._launcher = launcher
        self._bus = bus
        self._faults: list[Fault] = []
        self._booted_nodes: set[str] = set()
        self._unplaced_since: float | None = None

    def explain(self, generation: Generation, rank: int, report: Failed) -> Fault:
        if report.kind == "exception":
            summary = f"{self._name(generation, rank)} raised {report.summary}"
            return Fault("exception", summary, report.traceback, generation.node_of(rank), signature=report.signature)
        # The others' errors are only symptoms where a worker has died.
        return self._blame(generation, self._launcher.first_dead(generation.id), report.summary)

    def explain_end(self, generation: Generation, ended: GenerationEnded) -> Fault:
        return self._blame(generation, min(ended.failures.items(), default=None), ended.error)

    def _blame(self, generation: Generation, dead: tuple[int, str] | None, symptom: str) -> Fault:
        if dead is not None:
            rank, cause = dead
            cause = cause or "Its process was killed, crashed, or ran out of memory."
            return Fault("crash", f"{self._name(generation, rank)} died", cause, generation.node_of(rank))
        if len(generation.workers) == generation.size:
            return Fault("collective", "the workers lost touch with each other", symptom)
        reason = symptom.strip().rpartition("\n")[2][:300]  # Ray's first line only says that training failed.
        return Fault("collective", f"the workers did not start: {reason}", symptom)

    def fault_of(self, generation: Generation, now: float) -> Fault | None:
        """A hang, or an error whose repetitions need no more waiting for."""
        raised = generation.raised
        if not raised:
            return self._hang_of(generation, now)
        complete = len(raised) >= max(generation.size, 2) or now - raised[0].time > faults.REPEAT_SECONDS
        return faults.joined(raised, generation.size) if complete else None

    def _hang_of(self, generation: Generation, now: float) -> Fault | None:
        if len(generation.workers) < generation.size and now - generation.boot_began > self.limit.launching:
            fault = Fault("hang", f"the workers did not start within {duration(self.limit.launching)}")
            self.limit.relax_launch()
            return fault
        limit = self.limit.seconds
        hang = find_hang(generation.heartbeats, limit, self.limit.starting)
        if hang is None:
            return None
        rank = hang.ranks[0]
        if hang.frozen:
            state = "has not answered"
            stack = self._stack_from_outside(generation, rank)
        else:
            heartbeat = generation.heartbeats[rank]
            state = f"has not finished its {heartbeat.activity}"
            stack = heartbeat.stack
            limit = limit if heartbeat.activity == "step" else self.limit.starting
            self.limit.relax()
        others = f" (and {len(hang.ranks) - 1} more)" if len(hang.ranks) > 1 else ""
        summary = f"{self._name(generation, rank)}{others} {state} for {duration(limit)}"
        one_node = len({generation.node_of(rank) for rank in hang.ranks}) == 1
        return Fault("hang", summary, stack.rstrip(), generation.node_of(rank) if one_node else None)

    def record(self, fault: Fault, slots: Iterable[int], now: float, *, halts_training: bool) -> None:
        """Count a fault against its node and, if it `halts_training`, towards giving up."""
        self._faults = [
            old for old in self._faults if old.progress == self.progress or now - old.time < faults.SUSPECT_SECONDS
        ]
        progress = self.progress if halts_training else -1
        self._faults.append(replace(fault, time=now, progress=progress, slots=frozenset(slots)))

    def booted(self, generation: Generation) -> None:
        self._booted_nodes.update(generation.nodes.values())
        self._unplaced_since = None

    def excuses_placement_timeout(self, now: float) -> bool:
        """True for a while. Ray places one group at a time, so a node that falls silent in one holds up all others."""
        self._unplaced_since = self._unplaced_since or now
        return now - self._unplaced_since < _PLACEMENT_TIMEOUT

    def suspect_new_nodes(self, fault: Fault, generation: Generation, now: float) -> None:
        """Lay a failed boot with no rank to blame to the nodes that it added, which a firewall may cut off."""
        nodes = set(generation.nodes.values())
        if fault.node is None and nodes & self._booted_nodes:
            for node in nodes - self._booted_nodes:
                self.record(replace(fault, node=node), generation.nodes, now, halts_training=False)

    def slot_lost(self, slot: int, now: float) -> None:
        self._faults = faults.without_lost_node(self._faults, slot, now)

    def awaited_slots(self) -> frozenset[int]:
        last_heard = self._pool.last_heard
        return frozenset(slot for fault in self._faults for slot in faults.awaited_slots(fault, last_heard))

    def reason_to_give_up(self) -> TrainingFailed | None:
        nodes = [location.node for location in self._pool.locations.values()]
        suspects = {fault.node for fault in self._faults if fault.node}
        dispensable = {node for node in suspects if len(nodes) - nodes.count(node) >= self._min_workers}
        if error := faults.repeating_error(self._faults, self.progress, dispensable):
            return TrainingFailed(
                f"giving up, since the same error keeps the run from getting past step {self.progress}. With "
                f"--in-process (in_process in Config) a debugger can stop at it:\n{error.details}"
            )
        cause = faults.reason_to_give_up(self._faults, self.progress, self._pool.last_heard)
        if cause is None:
            return None
        heading = f"giving up after {faults.MAX_TRIES} tries that did not get past step {self.progress}"
        if cause.kind == "exception":
            return TrainingFailed(f"{heading}:\n{cause.details}")
        advice = "\nIf a step can really take that long, raise hang_timeout." if cause.kind == "hang" else ""
        return TrainingFailed(f"{heading}: {cause.summary}\n{cause.details}".rstrip() + advice)

    def avoid_bad_nodes(self, unusable: set[str], now: float) -> None:
        """Leave out the nodes on which workers keep failing, as long as the job can do without them."""
        suspects = faults.suspect_nodes(self._faults, now)
        locations = self._pool.locations.values()
        if sum(location.node not in suspects for location in locations) < self._min_workers:
            suspects = frozenset()
        for node, host in {location.node: location.host for location in locations}.items():
            if node in suspects and node not in self._pool.avoided and node not in unusable:
                message = f"leaving out node {node[:8]} ({host}) for now, because workers keep failing on it"
                self._bus.emit("node", message, change="left out", node=node, host=host)
        self._pool.avoid(suspects | unusable)

    def _name(self, generation: Generation, rank: int) -> str:
        node = generation.node_of(rank)
        host = next((location.host for location in self._pool.locations.values() if location.node == node), None)
        return f"rank {rank}" + (f" on node {node[:8]}" if node else "") + (f" ({host})" if host else "")

    def _stack_from_outside(self, generation: Generation, rank: int) -> str:
        for slot, node in generation.nodes.items():
            if node == generation.node_of(rank) and slot in self._pool.slots:
                return self._pool.provider.stack_of(slot, generation.workers[rank].pid)
        return ""
