"""A peft adapter's parts that begin as a function of the base model's weights, and its settings across a resume."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from elastic_fsdp.checkpoint.export.peft import describe_adapter
from elastic_fsdp.checkpoint.state import Stored
from elastic_fsdp.distributed.dtensor import gathered

_SCALING = ("r", "lora_alpha", "use_rslora", "alpha_pattern")


def other_scaling(model: nn.Module, stored: Stored) -> list[str]:
    """Another alpha changes what a trained adapter does, but none of its shapes."""
    key, own = ("export", "hf"), describe_adapter(model)
    saved = stored.read([key])[key].get("peft") if own and key in stored.entries else None
    if not (own and saved):
        return []
    before, now = json.loads(saved["config"]), json.loads(own["config"])
    changed = [name for name in _SCALING if name in before and name in now and before[name] != now[name]]
    return [f"the adapter's {name} is {before[name]} in the checkpoint and {now[name]} now" for name in changed]


def derived_tensors(model: nn.Module) -> Iterator[tuple[Tensor, Callable[[], Tensor]]]:
    """DoRA's magnitudes and the copies of `modules_to_save`, each with what gives its whole initial value.

    Call those once the model's other tensors have their values. They are collective.
    """
    module: Any
    for module in model.modules():
        own = dict(module.named_children())
        if "original_module" in own and "modules_to_save" in own:
            originals = _tensors(own["original_module"])
            for copy in own["modules_to_save"].children():
                for name, tensor in _tensors(copy).items():
                    yield tensor, partial(gathered, originals[name])
        for adapter, dora in own.get("lora_magnitude_vector", nn.ModuleDict()).named_children():
            yield dora.weight, partial(_magnitude, module, adapter)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _magnitude(layer: Any, adapter: str) -> Tensor:
    dora = layer.lora_magnitude_vector[adapter]
    weight = gathered(layer.get_base_layer().weight).to(dora.weight.dtype)
    if adapter in layer.lora_A:
        down, up = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    else:
        down, up = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
    change = gathered(up).flatten(1) @ gathered(down).flatten(1)
    change = change.view_as(weight) if weight.dim() > 2 else change
    return dora.get_weight_norm(weight=weight, lora_weight=change, scaling=layer.scaling[adapter])
