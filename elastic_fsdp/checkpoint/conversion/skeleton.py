"""The models of transformers inside any model, as they were before FSDP, peft and other wrappers got to them."""

import sys
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from elastic_fsdp.distributed.fqn import WRAPPERS, cleaner

_INNER = (*WRAPPERS, "base_layer", "original_module", "token_adapter")  # The last three are peft's.


def skeletons(model: nn.Module) -> dict[str, Any]:
    """The outermost models of transformers, by the prefix of their tensors' names. They share the live tensors.

    transformers chooses its conversions by the classes and paths of modules, and wrappers change both.
    """
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return {}
    clean = cleaner(model)
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        prefix = clean(f"{path}.") if path else ""
        if isinstance(module, modeling.PreTrainedModel) and not prefix.startswith(tuple(found)):
            found[prefix] = _unwrapped(module)
    return found


def _unwrapped(module: Any) -> Any:
    if hasattr(type(module), "get_base_model"):
        return _unwrapped(module.get_base_model())
    if inner := [module._modules[name] for name in _INNER if module._modules.get(name) is not None]:
        return _unwrapped(inner[0])
    bare = object.__new__(next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule)))
    children = {name: None if child is None else _unwrapped(child) for name, child in module._modules.items()}
    vars(bare).update(vars(module), _modules=children)
    return bare
