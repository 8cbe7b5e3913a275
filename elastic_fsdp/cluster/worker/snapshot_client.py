"""A worker's side of snapshots: the objects of a checkpoint, written to slots and read from them."""

import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from elastic_fsdp.checkpoint.io.writer import Staged, write
from elastic_fsdp.cluster.messages import FromSnapshot, SnapshotId
from elastic_fsdp.errors import ObjectMissing

# A worker never has more than PIECE * IN_FLIGHT bytes in Ray's object store, however large its shard.
_PIECE = 8 * 2**20
_IN_FLIGHT = 3
_INLINE = 64 * 2**10
_TIMEOUT = 60.0


class NoRoom(Exception):
    """A node has too little memory for snapshots."""


def send_snapshot(
    staged: Staged, snapshot: SnapshotId, rank: int, slots: dict[int, Any], local_world: int
) -> tuple[int, ...]:
    """Write a rank's part to `slots`, and return those that have all of it."""
    store = _SlotWriter(slots, snapshot, rank)
    # Every slot on a node is about to take its own rank's part and, on average, one replica.
    for problem in store.call("begin", staged.nbytes * local_world * len(slots)):
        if problem:
            raise NoRoom(problem)
    store.call("finish", pickle.dumps(write(staged, store)))
    return tuple(store.slots)


class _SlotWriter:
    def __init__(self, slots: dict[int, Any], snapshot: SnapshotId, rank: int) -> None:
        self.slots = dict(slots)
        self._snapshot = snapshot
        self._rank = rank
        self._in_flight = threading.Semaphore(_IN_FLIGHT)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call every slot. One that fails drops out, and the others go on."""
        slots = dict(self.slots)
        calls = {id_: getattr(slots[id_], method).remote(self._snapshot, self._rank, *arguments) for id_ in slots}
        answers = []
        for id_, call in calls.items():
            try:
                answers.append(ray.get(call, timeout=_TIMEOUT))
            except RayError:
                self.slots.pop(id_, None)
        return answers

    def put(self, name: str, parts: Sequence[bytes | memoryview]) -> None:
        views = [memoryview(part).cast("B") for part in parts]
        size = sum(map(len, views))
        start = 0
        for group in _pieces(views):
            with self._in_flight:
                piece = np.frombuffer(group[0] if len(group) == 1 else b"".join(group), np.uint8)
                self.call("write", name, size, start, piece if len(piece) <= _INLINE else ray.put(piece))
            start += len(piece)


def _pieces(views: list[memoryview]) -> Iterator[list[memoryview]]:
    """Regroup the bytes of `views` into lists of `_PIECE` bytes each."""
    group: list[memoryview] = []
    room = _PIECE
    for view in views:
        while len(view) > room:
            yield [*group, view[:room]]
            view = view[room:]
            group = []
            room = _PIECE
        group.append(view)
        room -= len(view)
    yield group


class SlotReader:
    """Reads each object from the first slot that answers, the rank's own slot before the others."""

    def __init__(self, source: FromSnapshot, slots: dict[int, Any], own: int) -> None:
        self._source = source
        self._slots = dict(slots)
        self._own = own
        self._in_flight = threading.Semaphore(_IN_FLIGHT)

    def read_into(self, name: str, start: int, out: memoryview) -> None:
        for offset in range(0, len(out), _PIECE):
            with self._in_flight:
                self._read_piece(name, start + offset, out[offset : offset + _PIECE])

    def _read_piece(self, name: str, start: int, out: memoryview) -> None:
        for id_ in sorted(self._source.objects[name], key=lambda id_: id_ != self._own):
            with suppress(RayError, KeyError):
                call = self._slots[id_].read.remote(self._source.id, name, start, start + len(out))
                out[:] = ray.get(call, timeout=_TIMEOUT).data
                return
            self._slots.pop(id_, None)
        raise ObjectMissing(f"no slot has {name} of the snapshot of step {self._source.id.step} any more")
