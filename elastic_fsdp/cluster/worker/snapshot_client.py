"""A worker's side of snapshots: borrowing its slot's memory, and restoring from the slots."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import ray
import torch.distributed as dist
from ray.exceptions import RayError

from elastic_fsdp.checkpoint.format.manifest import Receipt, assemble_snapshot
from elastic_fsdp.checkpoint.io.buffers import Buffer, Part
from elastic_fsdp.checkpoint.io.frozen import WithFrozen
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.writer import InMemory
from elastic_fsdp.cluster.interfaces import SlotLost
from elastic_fsdp.cluster.messages import FromSnapshot, Holder, SnapshotId
from elastic_fsdp.cluster.worker import nccl
from elastic_fsdp.cluster.worker.peers import IN_FLIGHT, Peers, fetch
from elastic_fsdp.distributed.collectives import raise_on_all_ranks
from elastic_fsdp.distributed.mesh import global_rank, world_size
from elastic_fsdp.errors import CheckpointDamaged, ElasticError, ObjectMissing

T = TypeVar("T")


class SlotKeeper:
    """The `Keeper` of one rank of one generation."""

    def __init__(self, slot: Any, group: int, generation: int, local_world: int) -> None:
        self._slot = slot
        self._group = group
        self._generation = generation
        self._local_world = local_world
        self._mapped: WeakValueDictionary[int, Buffer] = WeakValueDictionary()  # The stager holds the last few.

    def lend(self, nbytes: int, frozen: bool = False) -> Buffer:
        loan = ray.get(self._slot.lend.remote(self._group, nbytes, frozen))
        return self._mapped.get(loan.number) or self._mapped.setdefault(
            loan.number, Buffer.shared(loan.path, touch=True)
        )

    def keep_frozen(self, name: str, part: Part) -> None:
        ray.get(self._slot.keep_frozen.remote(self._group, name, part))

    def keep(self, step: int, part: Part, *, final: bool = False) -> str | None:
        nccl.check()
        snapshot = SnapshotId(self._generation, step, final)
        return ray.get(self._slot.keep.remote(self._group, snapshot, part, self._local_world))


def open_snapshot(source: FromSnapshot, peers: Peers, node: str) -> Checkpoint:
    """It is collective: each rank fetches a few receipts, and the first assembles the manifest for all."""
    with raise_on_all_ranks():
        own = [(_receipts(source.id, rank, holders, peers), holders) for rank, holders in source.holders.items()]
    gathered: list[Any] | None = [None] * world_size() if global_rank() == 0 else None
    dist.gather_object(own, gathered)
    shared: list[Any] = [None]
    with raise_on_all_ranks():
        if gathered is not None:
            parts = [part for each in gathered for part in each]
            manifest = assemble_snapshot([receipts for receipts, _ in parts], source.id.step)
            shared = [(manifest, {receipts[0].rank: holders for receipts, holders in parts})]
    dist.broadcast_object_list(shared, src=0)
    manifest, holders = shared[0]
    readers = (SlotReader(source.id, holders, peers, node, frozen) for frozen in (False, True))
    return Checkpoint(WithFrozen(*readers), manifest)


def _receipts(
    snapshot: SnapshotId, rank: int, holders: tuple[Holder, ...], peers: Peers
) -> tuple[Receipt, Receipt | None]:
    try:
        return _from_any([holder.slot for holder in holders], lambda slot: peers.call(slot, "receipts", snapshot, rank))
    except ObjectMissing as error:
        raise CheckpointDamaged(str(error)) from None


def _from_any(slots: Sequence[int], ask: Callable[[int], T]) -> T:
    """Only a slot's own word that it lacks a part counts as damage. The driver knows which slots have gone."""
    error: ElasticError = ObjectMissing("no slot has its part any more")
    for slot in slots:
        try:
            return ask(slot)
        except ObjectMissing:
            pass
        except (RayError, SlotLost) as cause:
            error = SlotLost(f"a slot that holds the snapshot does not answer ({type(cause).__name__})")
    raise error


class SlotReader:
    """Maps the parts that a slot on this node has. Of the others it fetches the bytes that are asked for."""

    def __init__(
        self,
        snapshot: SnapshotId,
        holders: Mapping[int, tuple[Holder, ...]],
        peers: Peers,
        node: str,
        frozen: bool = False,
    ) -> None:
        self._snapshot = snapshot
        self._holders = holders
        self._peers = peers
        self._node = node
        self._frozen = frozen
        self._mapped: dict[int, InMemory | None] = {}
        self._failed: set[int] = set()
        self._mapping = threading.Lock()
        self._in_flight = threading.Semaphore(IN_FLIGHT)
        self._turn = global_rank()

    def read_into(self, name: str, start: int, out: memoryview) -> None:
        rank = int(name.partition("-")[0])
        if objects := self._map(rank):
            objects.read_into(name, start, out)
            return
        slots = [holder.slot for holder in self._holders[rank]]
        self._turn += 1  # The replicas share the work.
        first = self._turn % len(slots)
        slots = sorted(slots[first:] + slots[:first], key=self._failed.__contains__)
        with self._in_flight:
            _from_any(slots, lambda slot: self._fetch(slot, rank, name, start, out))

    def _fetch(self, slot: int, rank: int, name: str, start: int, out: memoryview) -> None:
        def request(low: int, high: int) -> Any:
            which = (self._snapshot, rank, self._frozen)
            return self._peers[slot].read_object.remote(*which, name, start + low, start + high)

        try:
            fetch(request, out, in_flight=1)
        except BaseException:
            self._failed.add(slot)
            raise

    def _map(self, rank: int) -> InMemory | None:
        with self._mapping:
            if rank not in self._mapped:
                self._mapped[rank] = None
                for slot in (holder.slot for holder in self._holders[rank] if holder.node == self._node):
                    with suppress(RayError, ElasticError, OSError):
                        part, path = self._peers.call(slot, "describe", self._snapshot, rank, self._frozen)
                        self._mapped[rank] = InMemory(part.in_buffer(Buffer.shared(path, touch=False)))
                        break
            return self._mapped[rank]
