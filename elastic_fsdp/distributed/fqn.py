"""Fully qualified names of parameters that do not depend on how a model is wrapped."""

from collections.abc import Callable

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

from elastic_fsdp.errors import RecipeError

# The attributes under which torch.compile and checkpoint_wrapper hold the module that they wrap.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
# Other tools' checkpoints may also have those of the older FSDP and of Lightning Fabric.
_FOREIGN_WRAPPERS = (*WRAPPERS, "_fsdp_wrapped_module", "_forward_module")


def cleaner(model: nn.Module) -> Callable[[str], str]:
    """A function from a name within `model` to the name that it would have without wrappers."""
    ddp_paths = set()
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, FullyShardedDataParallel):
            raise RecipeError(
                f"{path or 'the model'} is wrapped in the older FullyShardedDataParallel class, which hides "
                "its parameters. Remove the wrapper: a Recipe's model is sharded for you, and in a loop of "
                "your own call torch.distributed.fsdp.fully_shard on each block and then on the model. "
                "Checkpoints of the wrapped model load through init_from."
            )
        if isinstance(module, DistributedDataParallel):
            ddp_paths.add(tuple(part for part in path.split(".") if part and part not in WRAPPERS))

    def clean(name: str) -> str:
        parts = tuple(part for part in name.split(".") if part not in WRAPPERS)
        # DDP holds its model under "module", which anywhere else is an ordinary name.
        return ".".join(part for i, part in enumerate(parts) if part != "module" or parts[:i] not in ddp_paths)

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


def unwrapped(name: str) -> str:
    """`name` without any known wrapper, for where there is no model to give to `cleaner`."""
    *path, last = name.split(".")
    return ".".join([*(part for part in path if part not in _FOREIGN_WRAPPERS), last])
