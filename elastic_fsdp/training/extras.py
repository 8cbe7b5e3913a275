"""The recipe's extras: objects that are saved with the model and told of each step."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from elastic_fsdp.checkpoint.format.values import map_items
from elastic_fsdp.checkpoint.state import Key, Stored
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.passes.explain import explaining_deepcopy

# An extra's state is stored as an "outline", in which a dict with this key stands for a tensor with its own entry.
_REFERENCE = "__tensor_entry__"
_MAX_INLINE_ELEMENTS = 1024  # A larger tensor gets its own entry.


def build_extras(factory: Callable[[Any], Mapping[str, Any]] | None, model: nn.Module, seed: int) -> dict[str, Any]:
    """Run `Recipe.extras`. Call it only once the weights have the values that an extra may copy."""
    seed_all(seed, 0, 0, "extras")
    with explaining_deepcopy(
        "Recipe.extras copies the model, which FSDP does not allow. Copy its tensors instead: "
        "{name: p.detach().clone() for name, p in model.named_parameters()}"
    ):
        extras = factory(model) if factory else {}
    if not isinstance(extras, Mapping) or not all(isinstance(name, str) for name in extras):
        raise RecipeError(f"Recipe.extras must return a dict of named objects, but returned {extras!r:.80}")
    for name, extra in extras.items():
        saves, loads, steps = (hasattr(extra, m) for m in ("state_dict", "load_state_dict", "after_step"))
        if saves != loads or not (saves or steps):
            raise RecipeError(
                f"the extra {name!r}, a {type(extra).__name__}, needs both state_dict and load_state_dict, or "
                "after_step, or all three"
            )
    return dict(extras)


def extras_state(extras: Mapping[str, Any]) -> dict[Key, Any]:
    """The extras' entries. It is collective, because state that differs by rank is refused."""
    state: dict[Key, Any] = {}
    own: dict[str, int] = {}
    for name, extra in extras.items():
        if hasattr(extra, "state_dict"):
            live = extra.state_dict()
            own.update(digests(live, name))
            state["extras", name, "outline"] = _outline(live, name, state)
    if own:
        everyone = all_gather_object(own)
        paths = {path for theirs in everyone for path in theirs}
        if differing := sorted(path for path in paths if len({theirs.get(path) for theirs in everyone}) > 1):
            raise RecipeError(
                f"the state of an extra or a tracked object differs from worker to worker: {listing(differing)}. "
                "One copy is saved, and the number of workers may change. Keep per-parameter state as DTensors, such "
                "as p.detach().clone() rather than p.to_local(), and all-reduce anything else once a step"
            )
    return state


def read_extras(stored: Stored, sharded: ShardedModel) -> dict[str, Any]:
    """Each stored extra's state, with its DTensors on the mesh and the device of the parameters."""
    mesh = sharded.mesh
    shard_device = next(iter(sharded.parameters.values())).device
    outlines = stored.read([key for key in stored.entries if key[0] == "extras" and key[2] == "outline"])
    targets: dict[Key, Tensor] = {}

    def rebuild(value: Any, name: str) -> Any:
        if not isinstance(value, dict) or _REFERENCE not in value:
            return map_items(value, lambda item: rebuild(item, name))
        key = ("extras", name, "tensors", value[_REFERENCE])
        shape, dtype = stored.entries[key] or ((), torch.float32)
        if value["sharded"] is False:
            targets[key] = torch.empty(shape, dtype=dtype, device="cpu" if value["host"] else sharded.device)
        else:
            last = Replicate() if value["sharded"] is None else Shard(value["sharded"])
            placements = [*[Replicate()] * (mesh.ndim - 1), last]
            targets[key] = dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements).to(shard_device)
        return targets[key]

    states = {str(key[1]): rebuild(outline, str(key[1])) for key, outline in outlines.items()}
    stored.read_into(targets)
    return states


def _outline(live: Any, name: str, state: dict[Key, Any]) -> Any:
    """`live` with references in place of its DTensors and large tensors, which go into `state`."""
    first = len(state)

    def take(value: Any) -> Any:
        # What stays in the outline comes back on the CPU.
        own_entry = isinstance(value, Tensor) and (value.numel() > _MAX_INLINE_ELEMENTS or not value.is_cpu)
        if not (own_entry or isinstance(value, DTensor)):
            return map_items(value, take)
        sharded: int | bool | None = False  # For a DTensor, the sharded dimension, or None if it is replicated.
        if isinstance(value, DTensor):
            if any(placement.is_partial() for placement in value.placements):
                raise RecipeError(f"the state of {name!r} holds a DTensor that is not reduced yet; call full_tensor()")
            sharded = getattr(value.placements[-1], "dim", None)
        number = len(state) - first
        # A second object, so that a reference to a parameter is not taken for a tie within the model.
        state["extras", name, "tensors", number] = value.detach()
        return {_REFERENCE: number, "sharded": sharded, "host": value.is_cpu}

    return take(live)


def digests(value: Any, path: str) -> Iterator[tuple[str, int]]:
    """The path and hash of each part of `value` that must be the same on all ranks."""
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from digests(item, f"{path}.{key}")
    elif isinstance(value, list | tuple) and any(isinstance(item, Tensor | Mapping | list | tuple) for item in value):
        for number, item in enumerate(value):
            yield from digests(item, f"{path}[{number}]")
    elif isinstance(value, Tensor) and not isinstance(value, DTensor):
        flat = value.detach().to_dense().cpu().contiguous().view(-1)
        yield path, xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data if flat.numel() else b"")
    else:
        if isinstance(value, DTensor):
            value = (value.shape, value.dtype)
        elif isinstance(value, set | frozenset):
            value = sorted(map(repr, value))
        elif type(value).__repr__ is object.__repr__:
            value = type(value)  # Its text would show an address. The save itself refuses it, with the reason.
        yield path, xxhash.xxh3_64_intdigest(repr(value).encode())
