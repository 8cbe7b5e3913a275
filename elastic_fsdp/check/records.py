"""What the workers leave for the comparison. Each rank writes its own shards, so recording needs no collective."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.fqn import cleaner, parameters
from elastic_fsdp.training.batches import tensors_in

PARAMETER = "parameter"
BUFFER = "buffer"
UNSAVED_BUFFER = "non-persistent buffer"
EXTRA = "saved tensor"
GRADIENT = "gradient of"

Variables = dict[tuple[str, str], dict[str, float]]  # By a variable's name and function, a number for each part of it.


class Name(NamedTuple):
    kind: str
    path: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.path}"


class _Piece(NamedTuple):
    tensor: Tensor
    dim: int  # Along which it was cut.
    replica: int  # The pieces of one replica make a whole tensor, in the order of their ranks.


@dataclass
class Trace:
    """One group's training: its numbers by step, and where its tensors lie."""

    directory: Path
    world: int
    exact: bool = False
    metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)
    batches: dict[int, set[int]] = field(default_factory=dict)  # The digests of the micro-batches.
    walks: dict[int, list[dict[str, float]]] = field(default_factory=dict)  # The metrics of each.
    variables: dict[int, Variables] = field(default_factory=dict)
    last: int = 0  # The last step that was completed.
    stopped: bool = False  # Whether the code has ended the run with it.

    def model(self, number: int) -> "Record":
        """One model, as it was once it had its initial values."""
        return Record(self.directory, self.world, f"model-{number}")

    def state(self, step: int) -> "Record":
        return Record(self.directory, self.world, f"state-{step}")

    def before_walk(self, step: int, number: int) -> "Record":
        """Of all walks but a step's first, which has the number 0."""
        return Record(self.directory, self.world, f"before-{step}-{number}")

    def after_walk(self, step: int, number: int) -> "Record":
        """The buffers, and the walk's own gradients."""
        return Record(self.directory, self.world, f"after-{step}-{number}")


class Recorder:
    """Writes one rank's tensors. One that has not changed is written as the label under which it was last."""

    def __init__(self, directory: Path, rank: int) -> None:
        self._directory = directory
        self._rank = rank
        self._written: dict[Name, tuple[int, str]] = {}
        directory.mkdir(exist_ok=True)

    def write(self, record: "Record", tensors: Mapping[Name, Tensor]) -> None:
        label = record.label
        pieces: dict[Name, _Piece | str] = {}
        for name, tensor in tensors.items():
            if piece := self._piece(tensor):
                content = digest(piece.tensor)
                if self._written.get(name, (None,))[0] == content:
                    pieces[name] = self._written[name][1]
                else:
                    pieces[name] = piece
                    self._written[name] = (content, label)
        torch.save(pieces, self._directory / f"{label}-{self._rank}")

    def _piece(self, tensor: Tensor) -> _Piece | None:
        if not isinstance(tensor, DTensor):
            return _Piece(dense(tensor), 0, self._rank)
        if any(placement.is_partial() for placement in tensor.placements):
            return None
        last = tensor.placements[-1]
        if isinstance(last, Shard):
            return _Piece(dense(tensor), last.dim, self._rank // tensor.device_mesh.size(-1))
        return _Piece(dense(tensor), 0, self._rank)


class Record:
    """The tensors that a group wrote under one label. The files are mapped, so only what is read takes memory."""

    def __init__(self, directory: Path, world: int, label: str) -> None:
        self._directory = directory
        self._world = world
        self.label = label

    def __iter__(self) -> Iterator[Name]:
        return iter(self._file(self.label, 0))

    def replicas(self, name: Name) -> Iterator[Tensor | None]:
        """Each copy that the workers have: one of a sharded tensor, each rank's of a buffer, or else one None."""
        groups: dict[int, list[_Piece]] = {}
        for rank in range(self._world):
            if (piece := self._file(self.label, rank).get(name)) is not None:
                piece = self._file(piece, rank)[name] if isinstance(piece, str) else piece
                groups.setdefault(piece.replica, []).append(piece)
        if not groups:
            yield None
        for pieces in groups.values():
            filled = [piece.tensor for piece in pieces if piece.tensor.numel()] or [pieces[0].tensor]
            yield torch.cat(filled, pieces[0].dim) if len(filled) > 1 else filled[0]

    def get(self, name: Name) -> Tensor | None:
        return next(self.replicas(name))

    def _file(self, label: str, rank: int) -> dict[Name, Any]:
        return _map(self._directory / f"{label}-{rank}")


@lru_cache(maxsize=32)
def _map(path: Path) -> dict[Name, Any]:
    return torch.load(path, "cpu", weights_only=False, mmap=True)


def live_tensors(model: nn.Module, extras: Mapping[str, Any]) -> dict[Name, Tensor]:
    found: dict[Name, Tensor] = {Name(PARAMETER, path): tensor for path, tensor in parameters(model).items()}
    clean = cleaner(model)
    for path, buffer in model.named_buffers():
        owner, _, attribute = path.rpartition(".")
        # The public way to tell, state_dict(), would run the user's hooks.
        unsaved = attribute in model.get_submodule(owner)._non_persistent_buffers_set
        found[Name(UNSAVED_BUFFER if unsaved else BUFFER, clean(path))] = buffer
    for name, extra in extras.items():
        if hasattr(extra, "state_dict"):
            found.update(_tensors_by_path(extra.state_dict(), name))
    return found


def _tensors_by_path(value: Any, path: str) -> Iterator[tuple[Name, Tensor]]:
    if isinstance(value, Tensor):
        yield Name(EXTRA, path), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_by_path(item, f"{path}.{key}")


def dense(tensor: Tensor) -> Tensor:
    """The values that this rank holds, as an ordinary dense tensor. Where they are one, it shares their memory."""
    tensor = local(tensor).detach()
    if type(tensor) is not Tensor or tensor.is_quantized:
        tensor = tensor.dequantize()
    return tensor.to_dense().as_subclass(Tensor)


def digest(value: Any) -> int:
    """A hash of the tensors in `value`."""
    hasher = xxhash.xxh3_64()
    for tensor in tensors_in(value):
        if not tensor.is_nested:
            hasher.update(f"{tensor.shape}{tensor.dtype}".encode())
            if tensor.numel():
                flat = dense(tensor).cpu().resolve_conj().contiguous().view(-1)
                hasher.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return hasher.intdigest()
