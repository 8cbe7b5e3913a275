"""How exported tensors are made of stored ones, and a safetensors file of them, a few tensors at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from elastic_fsdp.checkpoint.conversion import Group
from elastic_fsdp.checkpoint.export.output import Write
from elastic_fsdp.checkpoint.importers.safetensors_file import DTYPES
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.errors import CheckpointError

BATCH_BYTES = 128 * 2**20  # The most that is read at a time.
_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Weight:
    """The stored tensor called `name`, or what `merge` makes of it and `others`, which it gets by their names."""

    name: str
    others: tuple[str, ...] = ()
    merge: Callable[[Mapping[str, Tensor]], Tensor] | None = None


Weights = dict[str, Weight]  # By their names in the exported model.


@dataclass(frozen=True)
class Piece:
    """Tensors of a file that are made together. `weights` are what the `group` converts."""

    weights: Weights
    group: Group
    dtype: torch.dtype | None = None  # For those that are floating-point.

    @property
    def tensors(self) -> dict[str, Tensor]:
        """As the file has them, on the meta device."""
        return {name: cast(name, meta, self.dtype) for name, meta in self.group.tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(meta.nbytes for meta in self.tensors.values())


def stored_tensors(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The model's tensors, on the meta device."""
    return {
        str(key[1]): torch.empty(entry.shape or (), dtype=entry.torch_dtype, device="meta")
        for key, entry in checkpoint.manifest.entries.items()
        if key[0] == "model" and entry.is_tensor
    }


def unconverted(weights: Weights, stored: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype]) -> list[Piece]:
    """A piece for each weight, under its own name. `dtypes` go by the stored names."""
    return [
        Piece({name: weight}, Group((name,), {name: stored[weight.name]}, dict), dtypes.get(weight.name))
        for name, weight in weights.items()
    ]


def cast(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    converted = tensor.to(dtype)
    if not tensor.is_meta and converted.isinf().any() and (converted.isinf() & tensor.isfinite()).any():
        raise CheckpointError(f"{name} has values too large for {dtype}; export as bfloat16 or float32")
    return converted


def batches(pieces: Iterable[Piece], size: Callable[[Piece], int], limit: int) -> list[list[Piece]]:
    """The pieces, in order, in lists of at most `limit` bytes. A larger one stands alone."""
    found: list[list[Piece]] = [[]]
    total = 0
    for piece in pieces:
        if found[-1] and total + size(piece) > limit:
            found.append([])
            total = 0
        found[-1].append(piece)
        total += size(piece)
    return found


def write_safetensors(checkpoint: Checkpoint, pieces: Sequence[Piece], write: Write) -> None:
    """The safetensors library would want all of a file's tensors in memory at once."""
    # The widest first, so that every tensor is aligned.
    pieces = sorted(pieces, key=lambda piece: -max(meta.itemsize for meta in piece.tensors.values()))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, meta in (item for piece in pieces for item in piece.tensors.items()):
        if meta.dtype not in _CODES:
            raise CheckpointError(f"{name} is {meta.dtype}, which safetensors cannot hold; export to a .pt file")
        header[name] = {"dtype": _CODES[meta.dtype], "shape": meta.shape, "data_offsets": [end, end + meta.nbytes]}
        end += meta.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write(len(text).to_bytes(8, "little") + text)
    for batch in batches(pieces, lambda piece: sum(meta.nbytes for meta in piece.group.tensors.values()), BATCH_BYTES):
        _write_batch(checkpoint, batch, write)


def _write_batch(checkpoint: Checkpoint, pieces: list[Piece], write: Write) -> None:
    needed = {name for piece in pieces for weight in piece.weights.values() for name in (weight.name, *weight.others)}
    stored = {str(key[1]): tensor for key, tensor in checkpoint.read([("model", name) for name in needed]).items()}
    for piece in pieces:
        for tensor in _made(piece, stored):
            write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _made(piece: Piece, stored: Mapping[str, Tensor]) -> Iterator[Tensor]:
    """A merged weight is rounded only here."""
    merged = {name: each.merge(stored) if each.merge else stored[each.name] for name, each in piece.weights.items()}
    converted = piece.group.convert(merged)
    for name, meta in piece.tensors.items():
        yield cast(name, converted[name], meta.dtype)
