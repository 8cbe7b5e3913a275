"""Runs the model's factory without the GPU, and without more copies of the model than a node can hold."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.collectives import all_gather_object, raise_on_all_ranks
from elastic_fsdp.distributed.memory import usage
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.model.modes import built_for_training
from elastic_fsdp.training.model.sharding import PreparedModel, prepare

_EMPTY = (torch.empty, torch.empty_like, torch.Tensor.new_empty)
_MAX_REUSED_BYTES = 32 * 2**20  # More come straight from the system, as zeros.


# These two pass through the user's code, which must not be able to catch them by accident.
class TooLarge(BaseException):
    """The factory has made more parameters than it was allowed."""


class NeedsCuda(BaseException):
    """The factory uses the GPU, which this process does not have yet."""


class _ZeroWhatIsEmpty(TorchFunctionMode):
    """A buffer from `torch.empty` would differ in each process, which a resume would take for an edit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        on_host = func in _EMPTY and type(result) is torch.Tensor and result.is_cpu and result.layout == torch.strided
        if on_host and result.nbytes <= _MAX_REUSED_BYTES:
            result.untyped_storage().fill_(0)
        return result


def seed_for_models(seed: int) -> None:
    seed_all(seed, 0, 0, "model")
    # This is torch.manual_seed, less the seeds that it would queue for GPUs that are not ours.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def call_factory(recipe: Recipe, seed: int) -> nn.Module:
    """The recipe's model, built under `seed`, in training mode."""
    seed_for_models(seed)
    return built_for_training(lambda: construct(recipe.model, "Recipe.model"))


def construct(factory: Callable[[], Any], name: str) -> nn.Module:
    with _ZeroWhatIsEmpty():
        model = factory()
    if not isinstance(model, nn.Module):
        raise RecipeError(f"{name} must return a torch.nn.Module, but returned a {type(model).__name__}")
    return without_ddp(model)


def without_ddp(model: nn.Module) -> nn.Module:
    model = model.module if isinstance(model, DistributedDataParallel) else model
    _undo_replicate(model)
    return model


def build_model(
    call: Callable[[], nn.Module],
    config: Config,
    local_rank: int,
    local_world: int,
    notify: Callable[[str], None],
    *,
    ready: PreparedModel | None = None,
) -> PreparedModel:
    """Build the model on every rank and keep only the rank's rows, taking turns if memory is short.

    Each `call` must build the same. A rank whose model is `ready` only keeps in step with the others.
    """
    # One limit stops all ranks at the same line of the factory.
    limit = min(all_gather_object(memory_share(local_world)))
    prepared = ready
    with raise_on_all_ranks(), suppress(TooLarge):
        if prepared is None:
            with parameter_limit(limit):
                model = call()
            prepared = prepare(model, config)
    if all(all_gather_object(prepared is not None)):
        return cast(PreparedModel, prepared)

    gc.collect()  # The half-built model may be held by cycles.
    notify(
        "a node cannot hold one whole model for each of its workers, so they take turns to build it; "
        "build it on the meta device to start sooner"
    )
    for turn in range(max(all_gather_object(local_world))):
        with raise_on_all_ranks():
            if turn == local_rank and prepared is None:
                with _no_collectives():
                    model = call()
                prepared = prepare(model, config)
    return cast(PreparedModel, prepared)


def memory_share(local_world: int) -> float:
    """The bytes of parameters that each of a node's workers may build at the same time."""
    # A factory that loads a file holds the weights twice.
    return available_memory() // (2 * local_world) if local_world > 1 else math.inf


def available_memory() -> int:
    """Bytes that this node can still give, within the container's limit."""
    used, total = usage()
    return total - used


@contextmanager
def parameter_limit(limit: float) -> Iterator[None]:
    """Raise `TooLarge` once modules have registered more than `limit` bytes of parameters in host memory."""
    sizes: dict[tuple[int, str], int] = {}
    total = 0

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal total
        size = parameter.nbytes if type(parameter) is nn.Parameter and parameter.is_cpu else 0
        total += size - sizes.get((id(module), name), 0)  # It may replace an earlier one.
        sizes[id(module), name] = size
        if total > limit:
            raise TooLarge

    with register_module_parameter_registration_hook(count):
        yield


@contextmanager
def without_cuda() -> Iterator[None]:
    """Raise `NeedsCuda` instead of creating a CUDA context."""
    # torch has no public switch for this, and every first use of CUDA goes through this function.
    with patch.object(torch.cuda, "_lazy_init", side_effect=NeedsCuda):
        yield


class _RefuseCollectives(TorchDispatchMode):
    error: RecipeError | None = None  # The first refusal.

    def refuse(self, what: str) -> None:
        self.error = self.error or RecipeError(
            f"the model's factory called a collective ({what}) while the node's workers were taking turns to build "
            "the model, so the others could never have joined it. They take turns because the node cannot "
            "hold one whole model for each. Build the model on the meta device, or move the collective to "
            "a load_state_dict hook, to Recipe.extras, or after job.shard"
        )
        raise self.error

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            self.refuse(func.__name__.partition(".")[0].strip("_"))
        return func(*args, **(kwargs or {}))


@contextmanager
def _no_collectives() -> Iterator[None]:
    """Raise a RecipeError instead of waiting for other ranks."""
    with (
        _RefuseCollectives() as mode,
        # These two wait for the other ranks too, and no dispatcher sees that.
        patch.object(dist.distributed_c10d, "_new_process_group_helper", lambda *_, **__: mode.refuse("new_group")),
        patch.object(dist, "monitored_barrier", lambda *_, **__: mode.refuse("monitored_barrier")),
    ):
        try:
            yield
        except Exception:
            if not mode.error:
                raise
    if mode.error:  # The factory may have caught it, or turned it into another error.
        raise mode.error


def _undo_replicate(model: nn.Module) -> None:
    # `replicate` would average the root's gradients behind our back. It is private in torch and has no inverse,
    # but until the first forward pass it is only two hooks, a registry entry and a subclass.
    from torch.distributed._composable import _get_registry, replicate

    registry = _get_registry(model) or {}
    if "replicate" not in registry or not type(model).__name__.startswith("DDP"):
        return
    state = replicate.state(model)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", None) is state]:
            del hooks[key]
    del registry["replicate"]
    model.__class__ = type(model).__bases__[1]
