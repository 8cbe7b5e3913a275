"""A slot's parts of snapshots, in memory that it owns and that outlives its workers.

A rank's frozen weights are a part of their own, which all its snapshots share. It stays while any of those does, and
goes along with a copy only if the other slot lacks it. So the driver keeps no account of it.
"""

import functools
import itertools
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from elastic_fsdp.checkpoint.format.manifest import Receipt
from elastic_fsdp.checkpoint.io.buffers import Buffer, Part
from elastic_fsdp.checkpoint.io.writer import InMemory, write
from elastic_fsdp.cluster.messages import Copied, Retain, Saved, SnapshotId, Upload
from elastic_fsdp.distributed.memory import usage
from elastic_fsdp.errors import ElasticError, ObjectMissing, StorageError, StorageUnavailable
from elastic_fsdp.storage import Storage, redact

MAX_MEMORY_FRACTION = 0.85  # Ray kills workers at 0.95.
_MAX_SLACK = 1.25  # A buffer is reused for a part that is this much smaller at most.

Fill = Callable[[memoryview], None]


class Loan(NamedTuple):
    """A buffer that another process of this user on this node can map."""

    number: int
    path: str


class _Memory:
    """A file in memory that has no name, takes no room in /dev/shm, and goes with the last process that maps it."""

    def __init__(self, number: int, size: int, *, for_worker: bool) -> None:
        self.number = number
        self.for_worker = for_worker
        self.users = 0  # Loans, parts, copies and uploads.
        self.generation = -sys.maxsize  # For frozen weights, that of the parts which name them.
        if sys.platform == "linux":
            self._file = open(os.memfd_create("snapshot"), "r+b")  # noqa: SIM115
            self.path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        else:
            self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
            self.path = self._file.name
        self._file.truncate(max(size, 1))
        self.buffer = Buffer.shared(self.path, touch=False)

    def fits(self, size: int) -> bool:
        return size <= len(self.buffer.memory) <= _MAX_SLACK * size + 2**20

    def close(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class Held:
    part: Part
    objects: InMemory
    memory: _Memory
    frozen: "Held | None" = None  # What `part.frozen` names.

    @property
    def receipts(self) -> tuple[Receipt, Receipt | None]:
        return self.objects.receipt, self.frozen.objects.receipt if self.frozen else None


class SnapshotStore:
    """Any thread may call it. The driver sees to it that no more is asked for than a slot should hold."""

    def __init__(self, run: str) -> None:
        self._storage = Storage(run)
        self._lock = threading.Lock()
        self._uploads: dict[threading.Event, str] = {}  # What cancels each, and its directory.
        self._numbers = itertools.count()
        self._memories: list[_Memory] = []
        self._loans: dict[int, _Memory] = {}  # By the worker's group.
        self._held: dict[tuple[SnapshotId, int], Held] = {}
        self._frozen: dict[str, Held] = {}  # By name.
        self._frozen_memories: list[_Memory] = []  # They do not take turns as the others do.
        self._frozen_loans: dict[int, _Memory] = {}  # By group. One stays lent while the worker's parts name it.
        self._retain = Retain(frozenset(), SnapshotId(-1, -1), buffers=1)

    def lend(self, group: int, nbytes: int, frozen: bool = False) -> Loan:
        with self._lock:
            loans = self._frozen_loans if frozen else self._loans
            _end(loans, group)
            memory = loans[group] = self._take_frozen(nbytes) if frozen else self._take(nbytes, for_worker=True)
            return Loan(memory.number, memory.path)

    def lend_here(self, group: int, nbytes: int, frozen: bool = False) -> Buffer:
        """For a worker in the slot's own process."""
        self.lend(group, nbytes, frozen)
        return (self._frozen_loans if frozen else self._loans)[group].buffer

    def end_loan(self, group: int) -> None:
        """Call this only once the worker can write to its buffers no more."""
        with self._lock:
            _end(self._loans, group)
            _end(self._frozen_loans, group)

    def keep_frozen(self, group: int, name: str, part: Part) -> None:
        """The loan for frozen weights has been filled. Compute its checksums."""
        self._add_frozen(name, part, self._frozen_loans[group])

    def keep(self, group: int, snapshot: SnapshotId, part: Part, neighbours: int) -> str | None:
        """Take a loan back as a part, and compute its checksums. Returns why another would not fit, if so."""
        with self._lock:
            memory = self._loans.pop(group)
            frozen = self._frozen[part.frozen] if part.frozen else None
            if frozen:
                frozen.memory.users += 1
            else:
                _end(self._frozen_loans, group)
        self._add(snapshot, part, memory, frozen)
        return self._lack_of_room(part.buffer_bytes, neighbours) if len(self._memories) < self._retain.buffers else None

    def copy(
        self,
        snapshot: SnapshotId,
        part: Part,
        fill: Fill,
        to_node: int = 1,
        frozen_part: Callable[[], tuple[Part, Fill]] | None = None,
    ) -> Copied:
        """Become a replica of another slot's part, whose buffer `fill` fetches. The node gets `to_node` such parts.

        `frozen_part` gives the same for its frozen weights. It is called only if they are not here yet.
        """
        with ExitStack() as undo:
            with self._lock:
                if frozen := self._frozen.get(part.frozen or ""):
                    frozen.memory.users += 1
                    undo.callback(self._let_go, frozen.memory)
            if part.frozen and frozen is None:
                assert frozen_part
                weights, fill_frozen = frozen_part()
                with self._lock:
                    memory = self._take_frozen(weights.buffer_bytes)
                undo.callback(self._let_go, memory)
                if problem := shortfall(weights.buffer_bytes * to_node):
                    return Copied(snapshot, part.rank, done=False, no_room=problem)
                fill_frozen(memoryview(memory.buffer.memory)[: weights.buffer_bytes])
                frozen = self._add_frozen(part.frozen, weights, memory)
            if problem := self._lack_of_room(part.buffer_bytes, to_node):
                return Copied(snapshot, part.rank, done=False, no_room=problem)
            with self._lock:
                memory = self._take(part.buffer_bytes, for_worker=False)
            undo.callback(self._let_go, memory)
            fill(memoryview(memory.buffer.memory)[: part.buffer_bytes])
            undo.pop_all()
        self._add(snapshot, part, memory, frozen)
        return Copied(snapshot, part.rank, done=True)

    def find(self, snapshot: SnapshotId, rank: int, frozen: bool = False) -> Held:
        held = self._held.get((snapshot, rank))
        if found := (held and held.frozen) if frozen else held:
            return found
        raise _missing(snapshot)

    def uploader(self, order: Upload) -> Callable[[], Saved]:
        """A function that uploads a part, which is held until it has been called."""
        with self._lock:
            try:
                held = self.find(order.snapshot, order.rank, order.frozen)
            except ObjectMissing:
                return lambda: Saved(order.directory, order.rank, None, _missing(order.snapshot))
            held.memory.users += 1
            self._uploads[cancel := threading.Event()] = order.directory
        return functools.partial(self._upload, held, order.directory, cancel)

    def cancel_uploads(self, directory: str | None = None) -> None:
        for cancel, into in self._uploads.copy().items():
            if directory in (into, None):
                cancel.set()

    def retain(self, order: Retain) -> None:
        with self._lock:
            self._retain = order
            self._free()

    def close(self) -> None:
        """Cancel the uploads, and free the memory."""
        self.cancel_uploads()
        self.retain(Retain(frozenset(), SnapshotId(sys.maxsize, 0), buffers=0))
        for memory in (*self._memories, *self._frozen_memories):
            memory.close()

    def _upload(self, held: Held, directory: str, cancel: threading.Event) -> Saved:
        rank = held.part.rank
        try:
            staged = held.part.in_buffer(held.memory.buffer)
            receipt = write(staged, self._storage.child(directory), cancel=cancel)
        except Exception as error:
            kind = StorageUnavailable if isinstance(error, ElasticError) and error.retryable else StorageError
            return Saved(directory, rank, None, kind(redact(str(error) or repr(error))))
        finally:
            del self._uploads[cancel]
            self._let_go(held.memory)
        return Saved(directory, rank, pickle.dumps(receipt))

    def _add(self, snapshot: SnapshotId, part: Part, memory: _Memory, frozen: Held | None) -> None:
        held = Held(part, InMemory(part.in_buffer(memory.buffer)), memory, frozen)
        with self._lock:
            if earlier := self._held.get((snapshot, part.rank)):
                _release(earlier)
            self._held[snapshot, part.rank] = held
            if frozen:
                frozen.memory.generation = snapshot.generation
            self._free()

    def _add_frozen(self, name: str, part: Part, memory: _Memory) -> Held:
        held = Held(part, InMemory(part.in_buffer(memory.buffer)), memory)
        with self._lock:
            self._frozen[name] = held
        return held

    def _let_go(self, memory: _Memory) -> None:
        with self._lock:
            memory.users -= 1
            self._free()

    def _free(self) -> None:
        order = self._retain
        for key in [key for key in self._held if key[0] <= order.decided and key[0] not in order.keep]:
            _release(self._held.pop(key))
        # A replica's frozen weights outlast it within their generation, since the next one will name them too.
        self._drop_frozen(before=order.decided.generation if order.buffers > 1 else sys.maxsize)
        unused = [memory for memory in self._memories if not memory.users]
        self._close(unused[: max(0, len(self._memories) - order.buffers)])

    def _take(self, nbytes: int, *, for_worker: bool) -> _Memory:
        unused = [memory for memory in self._memories if not memory.users]
        if fitting := [memory for memory in unused if memory.fits(nbytes)]:
            # A worker has its earlier buffers mapped and pinned.
            memory = max(fitting, key=lambda each: each.for_worker == for_worker)
            memory.for_worker = for_worker
        else:
            self._close(unused[:1])
            self._drop_frozen()
            memory = _Memory(next(self._numbers), nbytes, for_worker=for_worker)
            self._memories.append(memory)
        memory.users += 1
        return memory

    def _take_frozen(self, nbytes: int) -> _Memory:
        self._close([memory for memory in self._memories if not memory.users])  # They may be of the whole state's size.
        self._drop_frozen()
        memory = _Memory(next(self._numbers), nbytes, for_worker=False)
        memory.users += 1
        self._frozen_memories.append(memory)
        return memory

    def _drop_frozen(self, before: int = sys.maxsize) -> None:
        """Free the frozen weights that nothing uses, if they were last used before that generation."""
        for memory in [each for each in self._frozen_memories if not each.users and each.generation < before]:
            self._frozen = {name: held for name, held in self._frozen.items() if held.memory is not memory}
            self._frozen_memories.remove(memory)
            memory.close()

    def _close(self, memories: list[_Memory]) -> None:
        for memory in memories:
            self._memories.remove(memory)
            memory.close()

    def _lack_of_room(self, nbytes: int, at_once: int) -> str | None:
        """Pages are taken only as they are filled, so the node must have room for all that grow `at_once`."""
        with self._lock:
            reusable = max((len(memory.buffer.memory) for memory in self._memories if not memory.users), default=0)
        return shortfall((nbytes - reusable) * at_once) if nbytes > reusable else None


def _end(loans: dict[int, _Memory], group: int) -> None:
    if memory := loans.pop(group, None):
        memory.users -= 1


def _release(held: Held) -> None:
    for each in filter(None, (held, held.frozen)):
        each.memory.users -= 1


def _missing(snapshot: SnapshotId) -> ObjectMissing:
    return ObjectMissing(f"a slot lacks its part of the snapshot of step {snapshot.step}")


def shortfall(nbytes: int) -> str | None:
    """Why `nbytes` more do not fit, or None if they do."""
    used, total = usage()
    if used + nbytes <= MAX_MEMORY_FRACTION * total:
        return None
    return f"a node would need {nbytes / 2**30:.1f} GiB more, with {used / 2**30:.1f} of {total / 2**30:.1f} GiB in use"
