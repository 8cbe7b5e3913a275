"""The driver's record of one generation."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError
from ray.util import remove_placement_group

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.messages import Beat, CheckIn, FromSnapshot
from elastic_fsdp.cluster.policy.scaling import Phase


@dataclass
class Generation:
    id: int
    nodes: dict[int, str]
    """The node of each of its slots."""
    booted: float
    phase: Phase = Phase.BOOTING
    placement_group: Any = None
    workers: dict[int, CheckIn] = field(default_factory=dict)
    beats: dict[int, Beat] = field(default_factory=dict)
    source: FromSnapshot | Commit | None = None
    turn: int | None = None
    """Its place in the order of starting, once it has started."""
    step: int = 0
    hurried: bool = False
    save_ordered: bool = False
    snapshots_fit: bool = True
    _reported: dict[type, set[int]] = field(default_factory=lambda: defaultdict(set))

    @property
    def size(self) -> int:
        return len(self.nodes)

    def all_reported(self, message: object, rank: int) -> bool:
        """Count a message that each rank sends once. True for the one that completes the set."""
        ranks = self._reported[type(message)]
        new = rank not in ranks
        ranks.add(rank)
        return new and len(ranks) == self.size

    def seats(self) -> tuple[int, ...]:
        return assign_seats({rank: worker.node for rank, worker in self.workers.items()}, self.nodes)

    def dead_worker(self) -> tuple[int, str] | None:
        """The rank whose process died first, with Ray's word on why."""
        # Every actor has this method, and a Train worker has no public one that does nothing.
        calls = {worker.actor.__ray_ready__.remote(): rank for rank, worker in sorted(self.workers.items())}
        causes = {}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=1.0)[0] if calls else ():
            try:
                ray.get(call)
            except RayError as error:
                explained = isinstance(error, ActorDiedError | ray.exceptions.OutOfMemoryError)
                causes[calls[call]] = str(error) if explained else ""
        return first_casualty(causes)

    def kill(self) -> None:
        for worker in self.workers.values():
            ray.kill(worker.actor)
        # This also ends the workers that have yet to check in, and lets the autoscaler take the nodes back.
        if self.placement_group is not None:
            with suppress(RayError, TimeoutError):
                remove_placement_group(self.placement_group)


def first_casualty(causes: Mapping[int, str]) -> tuple[int, str] | None:
    """Ray Train kills the other workers once one has died, and their nodes are not to blame.

    A cause is empty where the connection broke just now, so such a worker is likely to be one of those.
    """
    own = [(rank, cause) for rank, cause in causes.items() if "`ray.kill`" not in cause and "INTENDED_" not in cause]
    return min(own, key=lambda death: (not death[1], death[0]), default=None)


def assign_seats(workers: Mapping[int, str], nodes: Mapping[int, str]) -> tuple[int, ...]:
    """Each rank's slot, from the node of each rank and of each slot.

    Ray regroups the ranks, and counts local ranks by address, which several nodes may share.
    """
    slots_on = defaultdict(list)
    for slot, node in sorted(nodes.items(), reverse=True):
        slots_on[node].append(slot)
    return tuple(slots_on[node].pop() for _, node in sorted(workers.items()))
