"""The driver's `SlotProvider` in one process: its slot is always there, and keeps no snapshots."""

import socket
from collections.abc import Collection, Iterable, Sequence

from elastic_fsdp.cluster.interfaces import SlotLocation
from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.training.reports import Saved


class LocalSlots:
    driver_node = "local"

    def __init__(self) -> None:
        self._location = SlotLocation(self.driver_node, socket.gethostname(), gpu=None, sees_run=True)
        self._slots: set[int] = set()

    def request(self, slot: int, avoid: frozenset[str]) -> None:
        self._slots.add(slot)

    def release(self, slot: int) -> None:
        self._slots.remove(slot)

    def poll(self) -> dict[int, SlotLocation]:
        return dict.fromkeys(self._slots, self._location)

    def drains(self) -> dict[str, float]:
        return {}

    def handle(self, slot: int) -> None:
        return None

    def retain(self, keep: Collection[SnapshotId], decided: SnapshotId) -> None:
        pass

    def receipts(self, snapshot: SnapshotId, slot_of_rank: Sequence[int]) -> list[bytes]:
        raise NotImplementedError

    def upload(self, slot: int, snapshot: SnapshotId, rank: int, directory: str) -> None:
        raise NotImplementedError

    def finished_uploads(self) -> Iterable[tuple[int, Saved]]:
        return ()

    def stack_of(self, slot: int, pid: int) -> str:
        return ""
