"""The slot actor. It reserves one worker's resources, and keeps snapshots where a worker's death cannot reach."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import ray

from elastic_fsdp.cluster.interfaces import SlotLocation
from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.distributed.memory import usage

_CONFIRMATION_TIMEOUT = 30.0
_SHARING_TIMEOUT = 3.0
_PARALLEL_UPLOADS = 8
MAX_MEMORY_FRACTION = 0.85  # Ray kills workers at 0.95.


@dataclass
class _Part:
    """One rank's part of a snapshot. It is whole once it has its receipt."""

    objects: dict[str, np.ndarray] = field(default_factory=dict)
    receipt: bytes | None = None


class Slot:
    def __init__(self) -> None:
        self._snapshots: dict[SnapshotId, dict[int, _Part]] = {}
        self._decided = SnapshotId(-1, -1)
        self._dropped = asyncio.Condition()

    async def locate(self, marker: str | None) -> SlotLocation:
        """Where this slot is. `marker` is a file that the driver wrote into a local run directory."""
        deadline = time.monotonic() + _SHARING_TIMEOUT  # NFS shows new files late
        while marker and not os.path.exists(marker) and time.monotonic() < deadline:
            await asyncio.sleep(0.2)
        context = ray.get_runtime_context()
        gpu = next(iter(context.get_accelerator_ids().get("GPU", [])), None)
        return SlotLocation(context.get_node_id(), socket.gethostname(), gpu, not marker or os.path.exists(marker))

    async def wait(self, seconds: float) -> None:
        """Return after `seconds`. The driver keeps one call pending, which fails as soon as the slot dies."""
        await asyncio.sleep(seconds)

    async def stack_of(self, pid: int, timeout: float) -> str:
        """The Python stacks of a process that no longer answers, or "" where they cannot be had."""
        spy = shutil.which("py-spy", path=f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ.get('PATH', '')}")
        if spy is None:
            return ""
        command = [spy, "dump", "--nonblocking", "--pid", str(pid)]
        try:
            done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=timeout)
        except subprocess.TimeoutExpired:
            return ""
        return done.stdout

    async def begin(self, snapshot: SnapshotId, rank: int, node_bytes: int) -> str | None:
        """Make room for a rank's part. Returns the reason if this node cannot spare `node_bytes` more."""
        async with self._dropped:
            # Two snapshots at most: the confirmed one and the next.
            has_room = self._dropped.wait_for(lambda: len(self._snapshots.keys() - {snapshot}) < 2)
            await asyncio.wait_for(has_room, _CONFIRMATION_TIMEOUT)
        if snapshot <= self._decided:
            raise LookupError(f"the driver has given up snapshot {snapshot}")
        if problem := shortfall(node_bytes):
            return problem
        self._snapshots.setdefault(snapshot, {})[rank] = _Part()
        return None

    async def write(self, snapshot: SnapshotId, rank: int, name: str, size: int, start: int, data: np.ndarray) -> None:
        objects = self._snapshots[snapshot][rank].objects
        if name not in objects:
            objects[name] = np.empty(size, np.uint8)
        # Copied out of Ray's object store, where it would die with the worker that sent it.
        objects[name][start : start + len(data)] = data

    async def finish(self, snapshot: SnapshotId, rank: int, receipt: bytes) -> None:
        self._snapshots[snapshot][rank].receipt = receipt

    async def retain(self, keep: Collection[SnapshotId], decided: SnapshotId) -> None:
        """Free every snapshot up to `decided` but those in `keep`."""
        async with self._dropped:
            self._decided = max(self._decided, decided)
            self._snapshots = {id_: parts for id_, parts in self._snapshots.items() if id_ in keep or id_ > decided}
            self._dropped.notify_all()

    async def receipt(self, snapshot: SnapshotId, rank: int) -> bytes | None:
        return self._snapshots[snapshot][rank].receipt

    async def read(self, snapshot: SnapshotId, name: str, start: int, stop: int) -> np.ndarray:
        [part] = (part for part in self._snapshots[snapshot].values() if name in part.objects)
        return part.objects[name][start:stop]

    async def upload(self, snapshot: SnapshotId, rank: int, uri: str, environment: dict[str, str]) -> bytes | None:
        """Write a rank's part into a checkpoint directory, and return its receipt."""
        part = self._snapshots[snapshot][rank]
        os.environ.update(environment)
        await asyncio.to_thread(_upload, part.objects, uri)
        return part.receipt


def shortfall(nbytes: int) -> str | None:
    """Why `nbytes` more do not fit, or None if they do."""
    used, total = usage()
    if used + nbytes <= MAX_MEMORY_FRACTION * total:
        return None
    return f"a node would need {nbytes / 2**30:.1f} GiB more, with {used / 2**30:.1f} of {total / 2**30:.1f} GiB in use"


def _upload(objects: dict[str, np.ndarray], uri: str) -> None:
    from elastic_fsdp.storage import Storage

    storage = Storage(uri)
    with ThreadPoolExecutor(_PARALLEL_UPLOADS) as pool:
        list(pool.map(lambda name: storage.put(name, [objects[name].data]), objects))
