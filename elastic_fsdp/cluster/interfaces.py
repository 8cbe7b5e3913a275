"""What the driver needs of a cluster. `actors/` and `in_process/` provide it, and the tests simulate it."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal, Protocol

from elastic_fsdp.cluster.messages import Envelope, Heartbeat, Order, SnapshotId
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.training.reports import Saved


class SlotLost(ElasticError):
    """A slot has died, or does not answer."""

    retryable = True


class SlotCannotStart(SlotLost):
    """The slot's node cannot run this package."""


class SlotOutOfMemory(SlotLost):
    """Ray killed the slot, because its node ran out of memory."""


class LauncherLost(ElasticError):
    """The launcher has died, at the hands of a newer driver or of Ray's memory monitor."""


@dataclass(frozen=True)
class Hardware:
    device_type: Literal["cpu", "cuda"]
    resources: dict[str, float]  # What each slot reserves.

    @property
    def threads(self) -> int:
        return max(1, int(self.resources["CPU"]))


@dataclass(frozen=True)
class SlotLocation:
    node: str
    host: str
    gpu: str | None
    sees_run: bool  # False on a node that does not share the run's local directory.


class SlotProvider(Protocol):
    """Slots, by the ids that the driver gives them. Each reserves one worker's resources, and keeps snapshots."""

    driver_node: str

    def request(self, slot: int, avoid: frozenset[str]) -> None:
        """Ask for a slot on any node but those in `avoid`. Raises SlotLost if the cluster takes no request now."""

    def release(self, slot: int) -> None: ...

    def poll(self) -> Mapping[int, SlotLocation | SlotLost]:
        """The slots that have answered or died since the last call. One that has a node answers every few seconds."""

    def drains(self) -> Mapping[str, float]:
        """The seconds that each draining node has left, which are infinite where it has no deadline."""

    def handle(self, slot: int) -> Any:
        """What a worker needs to reach the slot."""

    def retain(self, keep: Collection[SnapshotId], decided: SnapshotId) -> None:
        """Have all slots free every snapshot up to `decided` but those in `keep`."""

    def receipts(self, snapshot: SnapshotId, slot_of_rank: Sequence[int]) -> list[bytes]:
        """Fetch each rank's pickled receipt. Raises SlotLost, or ObjectMissing if a slot lacks its part."""

    def upload(self, slot: int, snapshot: SnapshotId, rank: int, directory: str) -> None:
        """Have a slot begin to write a rank's part into a directory of the run."""

    def finished_uploads(self) -> Iterable[tuple[int, Saved]]:
        """The rank and the result of each upload that has ended since the last call."""

    def stack_of(self, slot: int, pid: int) -> str:
        """The Python stacks of a process on the slot's node, or "" where they cannot be had."""


class WorkerLauncher(Protocol):
    """Starts and ends generations, and carries their messages. `order` and `collect` may raise LauncherLost."""

    def open(self) -> None: ...

    def close(self) -> None:
        """End every generation. The launcher can then be opened again."""

    def boot(self, generation: int, nodes: Mapping[int, str]) -> None:
        """Start a worker for each slot in `nodes`, on that slot's node."""

    def order(self, generation: int, order: Order) -> None:
        """Send an order to every rank. Each gets the orders in sequence, but not at the same moment."""

    def collect(self, timeout: float) -> tuple[list[Envelope], Mapping[int, dict[int, Heartbeat]]]:
        """Wait up to `timeout` for messages. Returns them, and the last heartbeats by generation and rank."""

    def first_dead(self, generation: int) -> tuple[int, str] | None:
        """The rank whose process died first, and the cause where that is known."""

    def end(self, generation: int) -> None:
        """Kill the workers, without waiting for any. Those that have yet to start exit when they do."""


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    slots: SlotProvider
    launcher: WorkerLauncher
    clock: Callable[[], float] = time.monotonic
    # Not the global generator: two jobs seeded alike would give their slots back in step, for ever.
    random: Random = field(default_factory=Random)
