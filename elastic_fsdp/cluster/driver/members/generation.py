"""The driver's record of one generation: the workers that train together, each with a rank."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.driver.members.worker_pool import Worker, groups_of
from elastic_fsdp.cluster.driver.state.snapshot_tracker import Snapshot
from elastic_fsdp.cluster.messages import Heartbeat
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.cluster.policy.view import GenerationView, Phase
from elastic_fsdp.training.control import Permit


@dataclass(eq=False)
class Generation:
    id: int
    workers: list[Worker]  # By rank.
    source: Snapshot | Commit | None
    began: float
    rendezvous: ExitStack
    phase: Phase = Phase.RESTORING
    restored: bool = False
    took_last_snapshot: bool = False
    step: int = 0
    permit: Permit | None = None  # The last that was sent.
    halting_urgently: bool = False
    save_ordered: bool = False
    halted: set[int] = field(default_factory=set)
    # Once it has ended:
    ended_at: float = 0.0
    time_to_leave: float = 0.0
    inside: dict[int, Worker] = field(default_factory=dict)  # By slot, the workers that have neither left nor gone.
    symptom: Fault | None = None  # A failed collective, while its cause may yet show.

    def __post_init__(self) -> None:
        if self.source:
            self.step = self.source.step if isinstance(self.source, Commit) else self.source.id.step
        self.first_step = self.step
        self.rank_at = {worker.slot: rank for rank, worker in enumerate(self.workers)}
        self.slots = frozenset(self.rank_at)
        self.groups = groups_of(self.workers)
        self.used = self.slots | {group.owner for group in self.groups}

    @property
    def size(self) -> int:
        return len(self.workers)

    @property
    def view(self) -> GenerationView:
        return GenerationView(self.id, self.slots, self.phase, self.halting_urgently, self.save_ordered)

    @property
    def heartbeats(self) -> dict[int, Heartbeat]:
        return {rank: worker.heartbeat for rank, worker in enumerate(self.workers) if worker.heartbeat}

    def rank_of(self, slot: int, group: int | None) -> int | None:
        rank = self.rank_at.get(slot)
        return rank if rank is not None and self.workers[rank].group.id == group else None

    def member(self, slot: int, group: int | None) -> Worker | None:
        rank = self.rank_of(slot, group)
        return None if rank is None else self.workers[rank]
