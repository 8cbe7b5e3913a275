"""The metadata of large worlds. Layouts, receipts and manifests are real; no tensor bytes exist."""

import math
import time

import numpy as np
import torch

from benchmarks.checkpoints.measuring import figure, table
from benchmarks.checkpoints.states import describe, with_adamw
from benchmarks.checkpoints.transfer import remove
from elastic_fsdp.checkpoint.format import checksums, chunks
from elastic_fsdp.checkpoint.format.manifest import Entry, Receipt, StoredObject, assemble, catalogue
from elastic_fsdp.checkpoint.format.packing import Shard, lay_out
from elastic_fsdp.checkpoint.format.spec import MANIFEST, METADATA
from elastic_fsdp.checkpoint.io.read_plan import ReadPlan
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.writer import publish
from elastic_fsdp.storage import Storage

# Some have fewer rows than there are ranks, and some do not divide evenly, so the ranks' layouts differ.
_LAYER = [(8192, 4096), (1024, 4096), (1024, 4096), (4096, 8192), (14336, 4096), (14336, 4096), (4096, 14336)]
_LAYER += [(4096,), (4096,)]
SHAPES = with_adamw({("model", str(n)): shape for n, shape in enumerate([(50257, 4096), *_LAYER * 111])})


def measure(options):
    rows = []
    for world in (8, 64, 512, 4096):
        storage = Storage(f"{options.scratch}/scale")
        receipts = _receipts(world)
        count = sum(len(table) for receipt in receipts for table in receipt.tables.values())
        _, laying = _timed(lay_out, _shards(world // 2, world))
        manifest, assembling = _timed(assemble, receipts, {})
        del receipts
        checksum, publishing = _timed(publish, manifest, storage)
        checkpoint, opening = _timed(Checkpoint.open, storage, checksum)
        needs, planning = _timed(_plan_load, checkpoint.manifest, world // 3, world * 3 // 4)
        indexes = sum(stored.size - stored.index_start for stored in needs)
        everyone = sum(stored.size - stored.index_start for stored in manifest.stored)
        sizes = (storage.size(MANIFEST), storage.size(METADATA))
        rows.append(
            [
                *(f"{world:,}", f"{count:,}", *(figure(size / 2**20) for size in sizes)),
                *map(figure, (assembling + publishing, laying, opening + planning)),
                f"{figure(indexes / 2**20)} of {figure(everyone / 2**20)}",
            ]
        )
        remove(storage.uri)
    header = ["Ranks", "Chunks", "Manifest, MiB", "`.metadata`, MiB", "Commit, s"]
    header += ["Plan a save, s", "Open and plan a load, s", "Checksums read, MiB"]
    table(f"Scale: {describe(SHAPES)}; one rank's load on three quarters of the ranks", header, rows)


def _timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def _rows(total, rank, world):
    step = -(-total // world)
    return rank * step, max(0, min(step, total - rank * step))


def _shards(rank, world):
    shards = []
    for number, shape in enumerate(SHAPES.values()):
        first, rows = _rows(shape[0], rank, world)
        if rows:
            sizes, offsets = (rows, *shape[1:]), (first, *(0 for _ in shape[1:]))
            shards.append(Shard(number, 4 * math.prod(sizes), "float32", sizes, offsets))
    return shards


def _receipts(world):
    """Ranks with shards of the same sizes have the same layout but for the offsets, so it is made once."""
    names = catalogue((key, Entry(shape, "float32"), None) for key, shape in SHAPES.items())
    totals = [shape[0] for shape in SHAPES.values()]
    steps, made, receipts = -(-np.array(totals) // world), {}, []
    for rank in range(world):
        kind = tuple(_rows(total, rank, world)[1] for total in sorted(set(totals)))
        if kind not in made:
            layout = lay_out(_shards(rank, world))
            made[kind] = rank, layout, [_sizes(pack) for pack in layout.packs]
        first, layout, sizes = made[kind]
        tables = {ndim: table.copy() for ndim, table in layout.tables.items()}
        for ndim, moved in tables.items():
            moved[:, 2 + chunks.SIZES + ndim] += (rank - first) * steps[moved[:, 0]]
        stored = (StoredObject(f"{rank:05d}-{n:04d}.distcp", *pair, "f" * 32) for n, pair in enumerate(sizes))
        receipts.append(Receipt(rank, names, tuple(stored), tables))
    return receipts


def _sizes(pack):
    start = pack.starts[-1] + pack.pieces[-1].nbytes + len(pack.tails)
    blocks = sum(math.ceil(piece.nbytes / checksums.block_size(piece.nbytes)) for piece in pack.pieces)
    return start + 16 + 12 * len(pack.pieces) + 8 * blocks, start


def _plan_load(manifest, rank, world):
    load = ReadPlan(manifest)
    for key, shape in SHAPES.items():
        first, rows = _rows(shape[0], rank, world)
        target = torch.empty(rows, *shape[1:], device="meta")
        load.add_box(key[-1], manifest.entries[key], (first, *(0 for _ in shape[1:])), target)
    return load.ranges
