"""Fully qualified names of parameters that do not depend on how a model is wrapped."""

import re
from collections.abc import Callable

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from elastic_fsdp.errors import RecipeError

# The attributes under which torch.compile and checkpoint_wrapper hold the module that they wrap.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def cleaner(model: nn.Module) -> Callable[[str], str]:
    """A function from a name within `model` to the name that it would have without wrappers."""
    replicated = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, FullyShardedDataParallel):
            raise RecipeError(
                f"{path or 'the model'} is wrapped in the older FullyShardedDataParallel class, which hides "
                "its parameters. Remove the wrapper: a Recipe's model is sharded for you, and in a loop of "
                "your own call torch.distributed.fsdp.fully_shard on each block and then on the model. "
                "Checkpoints of the wrapped model load through init_from."
            )
        if isinstance(module, DistributedDataParallel):
            replicated.add(tuple(part for part in path.split(".") if part and part not in WRAPPERS))

    def clean(name: str) -> str:
        parts = tuple(part for part in name.split(".") if part not in WRAPPERS)
        return ".".join(p for i, p in enumerate(parts) if p != "module" or parts[:i] not in replicated)

    return clean


def parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The sharded parameters by clean name. A tied one appears once, under its first name."""
    reshard(model)
    clean = cleaner(model)
    return {clean(name): parameter for name, parameter in model.named_parameters()}


def reshard(model: nn.Module) -> None:
    """Put the shards back: after a forward pass with no backward pass, a root still shows whole parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")


def unwrapped(name: str) -> str:
    """`name` without what torch.compile, FSDP, activation checkpointing and Fabric put into it."""
    return _WRAPPERS.sub("", name)
