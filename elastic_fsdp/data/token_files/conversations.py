"""Token files with a mask, as samples of whole conversations.

A file is cut into blocks of equally many conversations, and packed within each. Opening only counts each block's
samples, so what is kept does not grow with the conversations. Which ones share a sample is worked out when it is read.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xxhash

from elastic_fsdp.data.chat.formats import Encoded
from elastic_fsdp.data.chat.packing import arrange, inputs_of
from elastic_fsdp.data.chat.preview import Tally
from elastic_fsdp.data.files.many import map_files
from elastic_fsdp.data.token_files.formats import TokenFile
from elastic_fsdp.data.token_files.mask import EDGE, kept_tokens, trained_of
from elastic_fsdp.errors import DataError

# The samples of stored runs depend on these two. A block has about as many tokens as the larger gives.
_BLOCK_TOKENS = 1 << 18
_BLOCK_SEQUENCES = 64

_FILES_AT_ONCE = 16
_OVERHEAD = 300  # Bytes of the objects around a conversation's arrays.
_RANGES = ("conversations", "tokens", "edges")
_BLOCK = np.dtype([("file", "i4"), ("samples", "i4"), *((name, "u4", 2) for name in _RANGES)])


@dataclass(frozen=True)
class Layout:
    blocks: np.ndarray  # Those that have samples.
    tally: Tally
    digest: str  # Of all lengths and masks.


class _Scanned(NamedTuple):
    blocks: np.ndarray
    inputs: np.ndarray  # Of each conversation, in a row for each block.
    tally: Tally
    digest: bytes


def lay_out(files: Sequence[TokenFile], seq_len: int, packed: bool) -> Layout:
    """Reads 4 bytes for each conversation and 8 for each answer, and no token."""
    blocks, total, digest = [], Tally(0), xxhash.xxh3_64()
    for first in range(0, len(files), _FILES_AT_ONCE):
        numbers = range(first, min(first + _FILES_AT_ONCE, len(files)))
        scans = map_files(lambda number: _scan(files[number], number, seq_len), numbers, _FILES_AT_ONCE)
        found = np.concatenate([scan.blocks for scan in scans])
        if packed:
            width = max(scan.inputs.shape[1] for scan in scans)
            inputs = [np.pad(scan.inputs, ((0, 0), (0, width - scan.inputs.shape[1]))) for scan in scans]
            found["samples"] = count_sequences(np.concatenate(inputs), seq_len)
        blocks.append(found[found["samples"] > 0])
        for scan in scans:
            total = replace(total, **{name: getattr(total, name) + count for name, count in vars(scan.tally).items()})
            digest.update(scan.digest)
    return Layout(np.concatenate(blocks), total, digest.hexdigest())


def count_sequences(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """`len(pack(row, capacity))` for each row. Packing all rows in step takes a fraction of the time."""
    kind = np.min_scalar_type(2 * capacity + 1)  # Unsigned, so a room that is too small wraps around to a large rest.
    rows, used = np.arange(len(lengths)), 0
    most = min(lengths.shape[1], 2 * int(lengths.sum(axis=1, dtype=np.int64).max()) // capacity + 1)
    rooms = np.full((len(lengths), most), capacity, kind)
    for sizes in np.sort(lengths.astype(kind), axis=1).T[::-1]:
        if not sizes.any():
            break
        best = (rooms[:, : used + 1] - sizes[:, None]).argmin(axis=1)
        rooms[rows, best] -= sizes
        used = max(used, int(best.max()) + 1)
    return np.count_nonzero(rooms < capacity, axis=1)


def _scan(file: TokenFile, number: int, seq_len: int) -> _Scanned:
    assert file.index and file.mask
    lengths = file.index.rows(file.index.file.read, "lengths", 0, file.index.sequences)
    bounds = np.concatenate([[0], lengths.cumsum()])
    if lengths.min() < 1 or bounds[-1] != file.tokens:
        raise DataError(f"{file.index.file} is damaged: its lengths are not those of {file.data.name}; copy it again")
    edges = _edges(file, 0, file.mask.size // EDGE.itemsize)
    before = edges.searchsorted(bounds, "right")
    if (np.diff(edges, prepend=0) < 1).any() or before[-1] != len(edges) or (before % 2).any():
        raise DataError(f"{file.mask} is damaged, or is not the mask of {file.data.name}; copy it again")
    starts, stops = bounds[:-1], bounds[1:]
    whole, kept = (kept_tokens(edges, starts, limits) for limits in (stops, np.minimum(stops, starts + seq_len)))
    tally = Tally(len(lengths))
    tally.count(whole, kept)

    size = min(len(lengths), -(-max(_BLOCK_TOKENS, _BLOCK_SEQUENCES * seq_len) * len(lengths) // file.tokens))
    inputs = np.pad(inputs_of(kept).astype(np.min_scalar_type(seq_len)), (0, -len(kept) % size))
    inputs = inputs.reshape(-1, size)
    blocks = np.zeros(len(inputs), _BLOCK)
    blocks["file"], blocks["samples"] = number, np.count_nonzero(inputs, axis=1)
    blocks["conversations"] = members = np.minimum(size * (np.arange(len(inputs))[:, None] + [0, 1]), len(lengths))
    blocks["tokens"], blocks["edges"] = bounds[members], before[members]
    digest = b"".join(xxhash.xxh3_64_digest(table.astype(EDGE).tobytes()) for table in (lengths, edges))
    return _Scanned(blocks, inputs, tally, digest)


def _edges(file: TokenFile, start: int, stop: int) -> np.ndarray:
    assert file.mask
    stored = file.mask.read(start * EDGE.itemsize, (stop - start) * EDGE.itemsize) if stop > start else b""
    return np.frombuffer(stored, EDGE).astype(np.int64)


@dataclass(frozen=True)
class Conversations:
    """Consecutive samples, each as its conversations by their numbers in the file."""

    samples: list[dict[int, Encoded]]

    @property
    def nbytes(self) -> int:
        return sum(one.ids.nbytes + one.trained.nbytes + _OVERHEAD for each in self.samples for one in each.values())

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, rows: np.ndarray, /) -> "Conversations":
        return Conversations([self.samples[row] for row in rows])


class ConversationReader:
    def __init__(self, files: Sequence[TokenFile], blocks: np.ndarray, seq_len: int, packed: bool) -> None:
        self.limit: int | None = None  # The first id that is refused.
        self._files, self._blocks, self._seq_len, self._packed = files, blocks, seq_len, packed
        self._starts = np.concatenate([[0], blocks["samples"].cumsum(dtype=np.int64)])
        tokens, conversations = (int(np.diff(blocks[name]).sum()) for name in ("tokens", "conversations"))
        self.sample_bytes = min(5 * tokens // len(self), 5 * seq_len) + _OVERHEAD * conversations // len(self)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def file_of(self, index: int) -> TokenFile:
        return self._files[self._blocks["file"][self._block_of(index)]]

    def group_of(self, index: int) -> range:
        number = self._block_of(index)
        return range(*self._starts[number : number + 2].tolist())

    def read_group(self, rows: range) -> Iterator[Conversations]:
        file, block = self.file_of(rows.start), self._blocks[self._block_of(rows.start)]
        (first, last), (start, stop), edge_range = (block[name].tolist() for name in _RANGES)
        assert file.index
        lengths = file.index.rows(file.index.file.read, "lengths", first, last)
        edges = _edges(file, *edge_range) - start
        tokens, trained = file.read(start, stop), trained_of(edges, stop - start)
        file.check_ids(start, tokens, self.limit)
        starts = lengths.cumsum() - lengths
        kept = kept_tokens(edges, starts, starts + np.minimum(lengths, self._seq_len))
        samples = arrange(kept, self._seq_len, packed=self._packed)

        def conversation(row: int) -> Encoded:
            part = slice(starts[row], starts[row] + kept[row])
            return Encoded(tokens[part].astype(np.int32), trained[part].copy())

        yield Conversations([{first + row: conversation(row) for row in sample} for sample in samples[: len(rows)]])

    def _block_of(self, index: int) -> int:
        return int(self._starts.searchsorted(index, "right")) - 1
