"""Which of a rank's bytes go into which object, and where."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from elastic_fsdp.checkpoint.format import boxes, chunks, dcp_frames
from elastic_fsdp.checkpoint.format.boxes import Shape
from elastic_fsdp.checkpoint.format.checksums import MAX_ITEMS
from elastic_fsdp.checkpoint.format.manifest import ITEM_SIZES, Key

LARGEST_CHUNK = 32 << 20
_SMALLEST_PACK = 4 << 20
_SMALLEST_QUIET_PACK = 256 << 10
_SMALL_TENSOR = 64 << 10


class Shard(NamedTuple):
    """What a rank writes of the entry with this number: a box of a tensor, or a value if there is no dtype."""

    entry: int
    nbytes: int
    dtype: str | None = None
    sizes: Shape = ()
    offsets: Shape = ()
    changing: bool = True
    """Whether training is known to change it."""
    family: str | int = ""
    """The first element of its key."""


class Piece(NamedTuple):
    """The `number`-th chunk of the shard at place `source`: `nbytes` of that shard's bytes from `skip` on."""

    source: int
    number: int
    skip: int
    nbytes: int
    sizes: Shape
    offsets: Shape


@dataclass(frozen=True)
class Pack:
    """An object but for its data and index. Each piece follows its head, and the tails follow them all."""

    pieces: list[Piece]
    heads: list[bytes]
    starts: list[int]
    tails: bytes


@dataclass(frozen=True)
class Layout:
    packs: list[Pack]
    tables: dict[int, np.ndarray]
    """As in a `Receipt`."""

    def __add__(self, other: "Layout") -> "Layout":
        tables = dict(self.tables)
        for ndim, table in other.tables.items():
            moved = table.copy()
            moved[:, 2 + chunks.OBJECT] += len(self.packs)
            tables[ndim] = np.concatenate([tables[ndim], moved]) if ndim in tables else moved
        return Layout(self.packs + other.packs, tables)


def is_optimizer_state(key: Key) -> bool:
    return len(key) >= 3 and key[-3] == "state"


def changing_keys(keys: Collection[Key]) -> set[Key]:
    """Optimizer state, and whatever is named after a parameter that has some: the weight, its average."""
    trained = {key[-2] for key in keys if is_optimizer_state(key)}
    return {key for key in keys if is_optimizer_state(key) or key[-1] in trained}


def lay_out(shards: Sequence[Shard], first_source: int = 0) -> Layout:
    """Pack the shards so that few objects hold them, and those that may be frozen share none with the rest."""
    total = 1 << sum(shard.nbytes for shard in shards).bit_length()
    coarse = min(max(total >> 5, _SMALLEST_PACK), LARGEST_CHUNK)
    # Where nothing tells which weights train, smaller objects keep the frozen ones apart by themselves.
    informed = {shard.family for shard in shards if shard.changing}
    fine = min(max(total >> 8, _SMALLEST_QUIET_PACK), LARGEST_CHUNK)

    groups: dict[tuple[object, int], list[Piece]] = {}
    for source, shard in enumerate(shards, first_source):
        if shard.changing:
            group: tuple[object, int] = (None, coarse)
        else:
            # Small tensors with no gradient are often statistics or adapters, which do change.
            small = shard.nbytes < _SMALL_TENSOR
            group = ((shard.family, small), coarse if small or shard.family in informed else fine)
        groups.setdefault(group, []).extend(_pieces(source, shard))

    packs: list[Pack] = []
    rows: dict[int, list[tuple[int, ...]]] = {}
    for (_, target), pieces in groups.items():
        for members in _bins(pieces, target):
            owners = [shards[piece.source - first_source] for piece in members]
            pack, stops = _pack(members, owners)
            for piece, shard, start, stop in zip(members, owners, pack.starts, stops, strict=True):
                row = (shard.entry, piece.number, len(packs), start, stop, *piece.sizes, *piece.offsets)
                rows.setdefault(len(piece.sizes), []).append(row)
            packs.append(pack)
    return Layout(packs, {ndim: np.array(table, np.int64) for ndim, table in rows.items()})


def _pieces(source: int, shard: Shard) -> Iterator[Piece]:
    if shard.dtype is None or shard.nbytes <= LARGEST_CHUNK:
        yield Piece(source, 0, 0, shard.nbytes, shard.sizes, shard.offsets)
        return
    itemsize, steps = ITEM_SIZES[shard.dtype], boxes.strides(shard.sizes)
    for number, (within, sizes) in enumerate(boxes.split(shard.sizes, steps, LARGEST_CHUNK // itemsize)):
        offsets = tuple(a + b for a, b in zip(shard.offsets, within, strict=True))
        skip = boxes.position(within, steps) * itemsize
        yield Piece(source, number, skip, math.prod(sizes) * itemsize, sizes, offsets)


def _bins(pieces: Iterable[Piece], target: int) -> Iterator[list[Piece]]:
    members: list[Piece] = []
    size = 0
    for piece in pieces:
        if 2 * piece.nbytes > target:
            yield [piece]
            continue
        if size + piece.nbytes > target or len(members) == MAX_ITEMS:
            yield members
            members, size = [], 0
        members.append(piece)
        size += piece.nbytes
    if members:
        yield members


def _pack(pieces: list[Piece], owners: Sequence[Shard]) -> tuple[Pack, list[int]]:
    heads, starts, cursor = [], [], 0
    for piece, shard in zip(pieces, owners, strict=True):
        heads.append(bytes(-cursor % dcp_frames.ALIGNMENT) + (dcp_frames.head(piece.nbytes) if shard.dtype else b""))
        starts.append(cursor + len(heads[-1]))
        cursor = starts[-1] + piece.nbytes
    tails, stops = [], []
    for piece, shard, start in zip(pieces, owners, starts, strict=True):
        if shard.dtype:
            tails.append(dcp_frames.tail(shard.dtype, piece.sizes, piece.nbytes, cursor - start + dcp_frames.HEAD))
            cursor += len(tails[-1])
        stops.append(cursor if shard.dtype else start + piece.nbytes)
    return Pack(pieces, heads, starts, b"".join(tails)), stops
