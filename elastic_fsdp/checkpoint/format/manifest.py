"""What a checkpoint holds and where, put together from the receipts of all ranks."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np

from elastic_fsdp.checkpoint.format import boxes, chunks
from elastic_fsdp.checkpoint.format.boxes import Shape
from elastic_fsdp.checkpoint.format.spec import ITEM_SIZES, MAX_NESTING
from elastic_fsdp.errors import CheckpointError

if TYPE_CHECKING:
    import torch

Key = tuple[str | int, ...]
State = dict[Key, Any]

_BATCH_CHUNKS = 1 << 15


def dotted(key: Key) -> str:
    """The name under which stock DCP knows a key."""
    return ".".join(map(str, key))


def is_key(path: object) -> TypeGuard[Key]:
    return type(path) is tuple and 0 < len(path) <= MAX_NESTING and set(map(type, path)) <= {str, int}


def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Entry:
    """A tensor, or an opaque value, which has no shape and no dtype."""

    shape: Shape | None
    dtype: str | None
    series: list[chunks.ChunkSeries] = field(default_factory=list, repr=False, compare=False)
    frozen: bool = field(default=False, repr=False, compare=False)  # Its chunks are in the frozen weights' objects.

    @property
    def is_tensor(self) -> bool:
        return self.shape is not None

    @property
    def torch_dtype(self) -> "torch.dtype":
        import torch

        return getattr(torch, str(self.dtype))

    @property
    def nbytes(self) -> int:
        if self.shape is None:
            chunk = chunks.nth(self.series[0], 0, 0)
            return chunk.stop - chunk.start
        return math.prod(self.shape) * ITEM_SIZES[str(self.dtype)]

    def describe(self) -> str:
        return "a value" if self.shape is None else f"{self.dtype} {list(self.shape)}"


class StoredObject(NamedTuple):
    """An object whose index lies from byte `index_start` to its end, and has this checksum."""

    name: str
    size: int
    index_start: int
    checksum: str


@dataclass(frozen=True)
class Receipt:
    """What one rank has written."""

    rank: int
    catalogue: bytes  # From `catalogue()`. Ranks usually have the same one, which is then parsed once.
    stored: tuple[StoredObject, ...]
    # By number of dimensions: the chunks' tables, after two columns for the entry and the piece of it.
    tables: dict[int, np.ndarray]


class Frozen(NamedTuple):
    """The frozen weights that a checkpoint shares with others: a directory beside it, with a manifest of its own."""

    name: str
    checksum: str
    manifest: "Manifest | None" = None  # Until that has been read.


@dataclass(frozen=True)
class Manifest:
    """`stored`, `objects` and `nbytes` leave out the frozen weights."""

    info: dict[str, Any]
    entries: dict[Key, Entry] = field(repr=False)  # Every key. Tied keys share one entry.
    # For each key that names the same tensor as an earlier one, the first of them.
    ties: dict[Key, Key] = field(repr=False)
    stored: tuple[StoredObject, ...] = field(repr=False)
    metadata: tuple[int, str] | None = None  # Size and checksum of stock DCP's file, once that has been written.
    frozen: Frozen | None = None
    # Of the frozen entries, by first key. Only `assemble` gives them.
    fingerprints: dict[Key, str] = field(default_factory=dict, repr=False)

    @property
    def objects(self) -> dict[str, int]:
        return {stored.name: stored.size for stored in self.stored}

    @property
    def nbytes(self) -> int:
        return sum(stored.size for stored in self.stored)

    @property
    def frozen_keys(self) -> list[Key]:
        return [key for key, entry in self.entries.items() if entry.frozen and key not in self.ties]

    @property
    def frozen_stored(self) -> tuple[StoredObject, ...]:
        return self.frozen.manifest.stored if self.frozen and self.frozen.manifest else ()

    def with_frozen(self, frozen: Frozen) -> "Manifest":
        """Give the frozen entries their chunks. Raises KeyError for one that `frozen` lacks."""
        assert frozen.manifest
        own = {key: replace(frozen.manifest.entries[key], frozen=True) for key in self.frozen_keys}
        entries = {key: own.get(self.ties.get(key, key), entry) for key, entry in self.entries.items()}
        return replace(self, entries=entries, frozen=frozen)


def wrong_size(expected: Mapping[str, int], listed: Mapping[str, int]) -> str | None:
    """Describe the first object that a directory's listing lacks or shows with another size, if there is one."""
    for name, size in expected.items():
        if listed.get(name) != size:
            return f"{name} has {listed[name]} bytes, not {size}" if name in listed else f"{name} is missing"
    return None


def catalogue(entries: Iterable[tuple[Key, Entry, Key | None]], frozen: Mapping[Key, str] | None = None) -> bytes:
    """List a rank's state as JSON: each key, its entry, the key to which it is tied, and its fingerprint if frozen."""
    marks = frozen or {}
    return json.dumps([(key, entry.shape, entry.dtype, tie, marks.get(key)) for key, entry, tie in entries]).encode()


def assemble(receipts: Iterable[Receipt], info: dict[str, Any]) -> Manifest:
    """Join the receipts of all ranks. Raises unless they cover all that is not frozen exactly once."""
    ordered = sorted(receipts, key=lambda receipt: receipt.rank)
    if not ordered or len({receipt.rank for receipt in ordered}) < len(ordered):
        raise CheckpointError("a checkpoint needs one receipt from each rank")
    entries, ties, fingerprints, numbers = _merge_catalogues(ordered)
    keys = list(entries)
    groups: dict[int, list[int]] = {}
    for number, (key, entry) in enumerate(entries.items()):
        if key not in ties and not entry.frozen:
            groups.setdefault(len(entry.shape or ()), []).append(number)
    for ndim, members in groups.items():
        place = np.zeros(len(keys), np.int64)
        place[members] = np.arange(len(members))
        table = _join_tables(ordered, {text: place[found] for text, found in numbers.items()}, ndim)
        _fill_series([(keys[number], entries[keys[number]]) for number in members], table, ndim)
    entries.update({alias: entries[first] for alias, first in ties.items()})
    stored = tuple(stored for receipt in ordered for stored in receipt.stored)
    return Manifest(info, entries, ties, stored, fingerprints=fingerprints)


def assemble_snapshot(receipts: Sequence[tuple[Receipt, Receipt | None]], step: int) -> Manifest:
    """From each rank's receipt, and that of its frozen weights if it keeps any apart."""
    manifest = assemble([own for own, _ in receipts], {"step": step, "world_size": len(receipts)})
    frozen = [frozen for _, frozen in receipts if frozen]
    return manifest.with_frozen(Frozen("", "", assemble(frozen, {}))) if frozen else manifest


def _merge_catalogues(
    receipts: Sequence[Receipt],
) -> tuple[dict[Key, Entry], dict[Key, Key], dict[Key, str], dict[bytes, list[int]]]:
    """The entries, ties and fingerprints of all ranks, and for each catalogue the numbers of its keys among them."""
    seen: dict[Key, tuple[int, Entry, Key | None, int]] = {}
    fingerprints: dict[Key, str] = {}
    numbers: dict[bytes, list[int]] = {}
    for receipt in receipts:
        if receipt.catalogue in numbers:
            continue
        numbers[receipt.catalogue] = []
        for path, shape, dtype, tied, fingerprint in json.loads(receipt.catalogue):
            tie = tied and tuple(tied)
            entry = Entry(None if shape is None else tuple(shape), dtype, frozen=fingerprint is not None)
            if fingerprint is not None:
                fingerprints[tuple(path)] = fingerprint
            number, first, first_tie, rank = seen.setdefault(tuple(path), (len(seen), entry, tie, receipt.rank))
            if (entry, tie) != (first, first_tie):
                what = (first.describe(), entry.describe()) if entry != first else ("tied one way", "another")
                raise CheckpointError(
                    f"{dotted(path)} is {what[0]} on rank {rank} but {what[1]} on rank {receipt.rank}; "
                    "make it the same on all ranks, or a DTensor"
                )
            numbers[receipt.catalogue].append(number)
    entries = {key: entry for key, (_, entry, _, _) in seen.items()}
    return entries, {key: tie for key, (_, _, tie, _) in seen.items() if tie}, fingerprints, numbers


def _join_tables(receipts: Sequence[Receipt], numbers: dict[bytes, np.ndarray], ndim: int) -> np.ndarray:
    """All ranks' tables for `ndim` dimensions as one, with entries and objects numbered across the ranks."""
    length = sum(len(receipt.tables.get(ndim, ())) for receipt in receipts)
    joined = np.empty((length, 2 + chunks.SIZES + 2 * ndim), np.int64)
    row = objects = 0
    for receipt in receipts:
        if (table := receipt.tables.get(ndim)) is not None:
            part = joined[row : row + len(table)]
            part[:] = table
            part[:, 0] = numbers[receipt.catalogue][table[:, 0]]
            part[:, 2 + chunks.OBJECT] += objects
            row += len(table)
        objects += len(receipt.stored)
    return joined


def _fill_series(members: Sequence[tuple[Key, Entry]], joined: np.ndarray, ndim: int) -> None:
    shapes = np.array([entry.shape or () for _, entry in members], np.int64).reshape(len(members), ndim)
    for first, last, rows in _batches(joined, len(members)):
        # In this order the chunks of successive ranks follow each other, also on a mesh of two dimensions.
        rows = rows[np.lexsort((*rows[:, 2 + chunks.SIZES + ndim :].T, rows[:, 1], rows[:, 0]))]
        owners = rows[:, 0] - first
        sizes, offsets = np.hsplit(rows[:, 2 + chunks.SIZES :], 2)
        wrong = boxes.not_tiled(owners, offsets, sizes, shapes[first:last])
        if len(wrong):
            key, entry = members[first + wrong[0]]
            raise CheckpointError(
                f"the ranks' parts of {dotted(key)} ({entry.describe()}) leave a gap or overlap; "
                "every rank must save the same keys, and a plain tensor or value must exist on rank 0"
            )
        if len(rows):
            for owner, series in chunks.compress(owners, rows[:, 2:], ndim):
                members[first + owner][1].series.append(series)


def _batches(joined: np.ndarray, count: int) -> Iterator[tuple[int, int, np.ndarray]]:
    """The rows of a few tensors at a time, so that sorting them stays in the cache and linear overall."""
    owners = joined[:, 0].astype(np.min_scalar_type(count))
    order = np.argsort(owners, kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(owners, minlength=count))])
    first = 0
    while first < count:
        last = max(first + 1, int(np.searchsorted(bounds, bounds[first] + _BATCH_CHUNKS, "right")) - 1)
        yield first, last, joined[order[bounds[first] : bounds[last]]]
        first = last
