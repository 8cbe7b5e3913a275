"""peft adapters: what a checkpoint must record about one, and how its weights leave in an export."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.distributed.fqn import unwrapped
from elastic_fsdp.errors import CheckpointError

_PREFIX = "base_model.model."


@dataclass(frozen=True)
class Weight:
    """An exported tensor: the stored one called `name`, plus `scaling * up @ down` where LoRA is merged into it."""

    name: str
    down: str = ""
    up: str = ""
    scaling: float = 0.0
    transposed: bool = False


Weights = dict[str, Weight]  # By their exported names.


def describe_adapter(model: Any) -> dict[str, Any] | None:
    """Plain data about a peft model's active adapter, for the checkpoint; None for any other model."""
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict) or not configs:
        return None
    # A model that got its adapter from transformers' add_adapter does not name the active one here.
    active = getattr(model, "active_adapter", None)
    name = active if isinstance(active, str) and active in configs else next(iter(configs))
    layers = {
        unwrapped(f"{path}.")[:-1]: [float(layer.scaling[name]), bool(getattr(layer, "fan_in_fan_out", False))]
        for path, layer in model.named_modules()
        # A variant, such as DoRA, adds something other than the product of the two matrices.
        if name in getattr(layer, "lora_A", ()) and name not in getattr(layer, "lora_variant", ())
    }
    settings = configs[name].to_dict() | {"inference_mode": True}
    text = json.dumps(settings, indent=2, default=lambda value: sorted(value) if isinstance(value, set) else None)
    return {"name": name, "config": text, "layers": layers}


def adapter_weights(names: Iterable[str], adapter: dict[str, Any]) -> Weights:
    """The adapter's own weights, under the names that peft gives them in adapter_model.safetensors."""
    mark = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter['name'])}(?=\.|$)")
    bias = json.loads(adapter["config"]).get("bias", "none")
    weights = {}
    for name in names:
        if name.startswith(f"prompt_encoder.{adapter['name']}."):
            raise CheckpointError("a prompt-learning adapter cannot be exported; export to a .pt file instead")
        if mark.search(name):
            weights[mark.sub("", name).replace("magnitude_vector.weight", "magnitude_vector")] = Weight(name)
        elif bias != "none" and name.endswith(".bias" if bias == "all" else ".base_layer.bias"):
            weights[name] = Weight(name)
    return {_PREFIX + name.removeprefix(_PREFIX): weight for name, weight in weights.items()}


def merged_weights(shapes: dict[str, tuple[int, ...]], adapter: dict[str, Any]) -> Weights:
    """The base model's weights with the adapter folded in, under the base model's names."""
    weights = {}
    folded = set()
    trained_copy = f".modules_to_save.{adapter['name']}."
    for name, shape in shapes.items():
        layer = name.removesuffix(".base_layer.weight")
        weight = Weight(name)
        if layer in adapter["layers"] and len(shape) == 2:
            down, up = (f"{layer}.lora_{side}.{adapter['name']}.weight" for side in "AB")
            weight = Weight(name, down, up, *adapter["layers"][layer])
            folded |= {down, up}
        if ".original_module." not in name:
            weights[name.replace(".base_layer.", ".").replace(trained_copy, ".").removeprefix(_PREFIX)] = weight
    weights = {name: weight for name, weight in weights.items() if weight.name not in folded}
    for name in weights:
        if adapter["name"] in name.split(".") or ".lora_" in name:
            raise CheckpointError(
                f"only one plain LoRA on linear layers can be merged, and {name} is something else; "
                "export with --adapter, and let peft merge it"
            )
    return weights
