"""peft adapters: what a checkpoint must record about one, and the files of the adapter alone."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from elastic_fsdp.checkpoint.export.tensors import Weight, Weights
from elastic_fsdp.distributed.fqn import cleaner, unwrapped
from elastic_fsdp.errors import CheckpointError

PREFIX = "base_model.model."
_INNER = re.compile(r"\.(base_layer|token_adapter)(?=\.)")  # peft holds the layers that it adapts under these.

Adapter = dict[str, Any]


def describe_adapter(model: Any) -> Adapter | None:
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
    clean = cleaner(model)
    embeddings = _embeddings(model)
    return {
        "name": name,
        "config": text,
        "layers": layers,
        "embeddings": [clean(path) for path, module in model.named_modules() if module in embeddings],
        "trained": [  # Those of the base model.
            clean(path)
            for path, parameter in model.named_parameters()
            if parameter.requires_grad and not any(is_adapters(path, each) for each in configs)
        ],
    }


def _embeddings(model: Any) -> list[Any]:
    try:
        return [model.get_input_embeddings(), model.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return []


def is_adapters(name: str, adapter_name: str) -> bool:
    return f".{adapter_name}." in f"{name}."


def base_names(names: Iterable[str], adapter: Adapter) -> dict[str, str]:
    """For each tensor of the base model, the stored one that stands in its place."""
    found = {}
    for name in names:
        plain = name.replace(f".modules_to_save.{adapter['name']}.", ".")
        if ".original_module." not in name and not is_adapters(plain, adapter["name"]) and ".lora_" not in name:
            found[_INNER.sub("", plain).removeprefix(PREFIX)] = name
    return found


def adapter_weights(names: Collection[str], adapter: Adapter, *, resized: bool) -> Weights:
    """What peft's `save_pretrained` puts into adapter_model.safetensors, and any other weight that was trained."""
    mark = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter['name'])}(?=\.|$)")
    config = json.loads(adapter["config"])
    bias = config.get("bias", "none")
    # A checkpoint of the first release does not name them.
    paths = adapter.get("embeddings") or {
        match[0] for name in names if (match := re.match(r"(.*\.)?(embed_tokens|wte|embed_in|lm_head)(?=\.)", name))
    }
    adapted = {path for path in paths if f"{path}.base_layer.weight" in names}
    whole = tuple(
        f"{path}." for path in (paths if resized else () if config.get("trainable_token_indices") else adapted)
    )
    weights = {}
    for name in names:
        if name.startswith(f"prompt_encoder.{adapter['name']}."):
            raise CheckpointError("a prompt-learning adapter cannot be exported; export to a .pt file instead")
        is_bias = bias != "none" and name.endswith(".bias" if bias == "all" else ".base_layer.bias")
        if mark.search(name):
            weights[mark.sub("", name).replace("magnitude_vector.weight", "magnitude_vector")] = Weight(name)
        elif is_bias or name.startswith(whole) or name in adapter.get("trained", ()):
            weights[name] = Weight(name)
    return {PREFIX + name.removeprefix(PREFIX): weight for name, weight in weights.items()}
