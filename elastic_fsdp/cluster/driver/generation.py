"""The driver's record of one generation: a group of workers of a fixed size."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.messages import CheckIn, FromSnapshot, Heartbeat
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.cluster.policy.view import Phase


@dataclass
class Generation:
    id: int
    nodes: dict[int, str]  # The node of each of its slots.
    boot_began: float
    booted_as_spare: bool  # Another generation was running when its boot began.
    phase: Phase = Phase.BOOTING
    workers: dict[int, CheckIn] = field(default_factory=dict)
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)
    source: FromSnapshot | Commit | None = None
    start_index: int | None = None  # Its place in the order of starting, once it has started.
    step: int = 0
    halting_urgently: bool = False
    save_ordered: bool = False
    snapshots_fit: bool = True
    raised: list[Fault] = field(default_factory=list)  # Errors in the job's first step, while they may yet repeat.
    _reported: dict[type, set[int]] = field(default_factory=lambda: defaultdict(set))

    @property
    def size(self) -> int:
        return len(self.nodes)

    def node_of(self, rank: int) -> str | None:
        return self.workers[rank].node if rank in self.workers else None

    def all_reported(self, message: object, rank: int) -> bool:
        """Count a message that each rank sends once. True for the one that completes the set."""
        ranks = self._reported[type(message)]
        new = rank not in ranks
        ranks.add(rank)
        return new and len(ranks) == self.size

    def slot_of_rank(self) -> tuple[int, ...]:
        return match_slots({rank: worker.node for rank, worker in self.workers.items()}, self.nodes)


def match_slots(workers: Mapping[int, str], nodes: Mapping[int, str]) -> tuple[int, ...]:
    """Each rank's slot, from the node of each rank and of each slot.

    Ray regroups the ranks, and counts local ranks by address, which several nodes may share.
    """
    slots_on = defaultdict(list)
    for slot, node in sorted(nodes.items(), reverse=True):
        slots_on[node].append(slot)
    return tuple(slots_on[node].pop() for _, node in sorted(workers.items()))
