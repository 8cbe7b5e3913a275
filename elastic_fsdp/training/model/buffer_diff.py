"""What a checkpoint says of a model's buffers, so that a resume can tell an edit from training at work."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elastic_fsdp.checkpoint.state import Key, Stored, layout_of
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import ResumeMismatch
from elastic_fsdp.text import listing
from elastic_fsdp.training.model import meta_init
from elastic_fsdp.training.model.sharding import ShardedModel

Sketches = dict[str, list[float]]  # By the buffer's name.

_SAMPLES = 16  # Sketches are stored: never change how they are made.
_TOLERANCE = 1e-5  # Two machines may round a power or a cosine differently.


def declare(sharded: ShardedModel, non_persistent: Mapping[Key, Tensor], seed: int) -> Sketches:
    """Sketch the non-persistent buffers as the recipe builds them. It is collective."""
    buffers = {str(key[1]): buffer for key, buffer in non_persistent.items()}
    on_meta = {id(buffer) for buffer in buffers.values()} & sharded.uninitialized
    if on_meta:
        others = [t for t in (*sharded.model.parameters(), *sharded.model.buffers()) if id(t) not in on_meta]
        with suppress(Exception):  # Their values may depend on weights that are not loaded yet.
            meta_init.initialize(sharded, others, seed)
            on_meta = set()
    own = {name: _sketch(buffer) for name, buffer in buffers.items() if id(buffer) not in on_meta}
    # Values that no seed fixes tell nothing of an edit. All ranks must come to the same verdict.
    first = [own]
    dist.broadcast_object_list(first, src=0)
    differing = {name for name, sketch in first[0].items() if not _close(sketch, own.get(name, []))}
    differing = differing.union(*all_gather_object(differing))
    return {name: sketch for name, sketch in first[0].items() if name not in differing}


def keep_from_checkpoint(
    loaded: Mapping[Key, Tensor], saved: Sketches, declared: Sketches, config: Config, notify: Callable[[str], None]
) -> tuple[list[Key], Sketches]:
    """Which of the `loaded` non-persistent buffers apply, and the sketches to save from here on.

    `saved` are the checkpoint's sketches, which older ones lack, and `declared` are the recipe's.
    """
    sketches = {str(key[1]): saved.get(str(key[1])) or _sketch(value) for key, value in loaded.items()}
    changed = [name for name, sketch in sketches.items() if name in declared and not _close(sketch, declared[name])]
    if changed and "model" in config.allow_changes:
        notify(f"the code's values now apply to the buffers {listing(changed)}, which differ from the checkpoint's")
        return [key for key in loaded if key[1] not in changed], declared
    if (edited := [name for name in changed if name in saved]) and "seed" not in config.allow_changes:
        raise ResumeMismatch(
            f"the model differs from the checkpoint's: the code now gives other values to the buffers "
            f"{listing(edited)}. Put the model back, or pass --allow-changes model to take the new values"
        )
    if changed:
        notify(
            f"the checkpoint's values still apply to the buffers {listing(changed)}, which differ from the code's. "
            "Unless training has moved them, the code has changed: pass --allow-changes model to take its values"
        )
    return list(loaded), {name: sketch for name, sketch in declared.items() if name not in changed}


def resized(state: Mapping[str, Any], built: Mapping[str, Any]) -> list[str]:
    """The buffers of a model's `state` that have another layout than in the state that it was `built` with."""
    buffers = {name: value for name, value in state.items() if type(value) is Tensor}
    return [name for name, buffer in buffers.items() if layout_of(buffer) != built.get(name)]


def resize(model: nn.Module, names: Collection[str], stored: Stored, device: torch.device) -> None:
    """Give the buffers that training has `resized` the layout that they were saved with."""
    clean = cleaner(model)
    modules = {clean(path): module for path, module in model.named_modules(remove_duplicate=False)} if names else {}
    for name in names:
        path, _, attribute = name.rpartition(".")
        layout = stored.entries.get(("model", name))
        if layout and path in modules and attribute != "_extra_state":
            with suppress(KeyError):  # The name is no longer a buffer's, which the comparison of the models reports.
                modules[path].register_buffer(attribute, torch.empty(layout[0], dtype=layout[1], device=device))


@torch.no_grad()
def _sketch(buffer: Tensor) -> list[float]:
    """A few of the values, and means of all of them, one of which magnifies the small ones."""
    flat = (torch.view_as_real(buffer) if buffer.is_complex() else buffer).to_dense().flatten().cpu().float()
    flat = flat.nan_to_num(0.0, 1e30, -1e30)
    if not flat.numel():
        return [0.0]
    samples = flat[torch.arange(_SAMPLES) * (flat.numel() - 1) // (_SAMPLES - 1)]
    sizes = flat.abs_()
    weighted = sizes * torch.linspace(0, 1, flat.numel(), dtype=torch.float32)
    return [*samples.tolist(), *(each.mean(dtype=torch.float64).item() for each in (sizes, weighted, sizes.sqrt()))]


def _close(first: list[float], second: list[float]) -> bool:
    if len(first) != len(second):
        return False
    # The cosine of a large angle is off by much more than its own last bits.
    samples = zip(first[:_SAMPLES], second[:_SAMPLES], strict=True)
    means = zip(first[_SAMPLES:], second[_SAMPLES:], strict=True)
    scale = max(map(abs, first))
    return all(math.isclose(a, b, abs_tol=0.02 * scale) for a, b in samples) and all(
        math.isclose(a, b, rel_tol=_TOLERANCE) for a, b in means
    )
