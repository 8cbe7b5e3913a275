"""Folds a LoRA adapter into the base model's weights, one layer at a time and in float32."""

import copy
import json
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from elastic_fsdp.checkpoint.export.peft import PREFIX, Adapter, base_names, is_adapters
from elastic_fsdp.checkpoint.export.tensors import Weight, Weights
from elastic_fsdp.errors import CheckpointError

_ALONE = "export with --adapter"


def unmergeable(adapter: Adapter) -> str | None:
    """The kind of an adapter that cannot be merged."""
    config = json.loads(adapter["config"])
    if config["peft_type"] != "LORA":
        return str(config["peft_type"])
    return next((f"LoRA with {name}" for name in ("alora_invocation_tokens", "arrow_config") if config.get(name)), None)


def merged_weights(stored: Mapping[str, Tensor], adapter: Adapter, build: Callable[[], Any]) -> Weights:
    """The base model's weights, under its own names. `build` gives that model on the meta device, or None."""
    if kind := unmergeable(adapter):
        raise CheckpointError(f"only LoRA can be merged, and the adapter is {kind}; {_ALONE}")
    names = base_names(stored, adapter)
    merged = _plain(stored, adapter)

    def left_over() -> list[str]:
        used = {*names.values(), *(name for weight in merged.values() for name in weight.others)}
        return [name for name in stored if name not in used and ".original_module." not in name]

    if others := [name for name in left_over() if not is_adapters(name, adapter["name"])]:
        raise CheckpointError(f"only one adapter can be merged, and {others[0]} is another's; {_ALONE}")
    if rest := left_over():
        if not (find_spec("peft") and find_spec("transformers")):
            raise CheckpointError(f"merging {rest[0]} needs peft and transformers; install them, or {_ALONE}")
        if (model := build()) is None:
            raise CheckpointError(f"merging {rest[0]} needs a model whose class is one of transformers'; {_ALONE}")
        merged = _by_peft(model, stored, adapter)
    if rest := left_over():
        raise CheckpointError(f"this version of peft has no place for {rest[0]}; use the one that trained, or {_ALONE}")
    return {name: merged.get(source, Weight(source)) for name, source in names.items()}


def _precise(tensor: Tensor) -> Tensor:
    """A copy, since a stored tensor may be tied to another."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)


def _plain(stored: Mapping[str, Tensor], adapter: Adapter) -> dict[str, Weight]:
    """Plain LoRA on linear layers needs neither library."""
    merged = {}
    for layer, (scaling, transposed) in adapter["layers"].items():
        base = f"{layer}.base_layer.weight"
        down, up = (f"{layer}.lora_{side}.{adapter['name']}.weight" for side in "AB")
        if base in stored and stored[base].dim() == 2:
            merged[base] = Weight(base, (down, up), partial(_add_product, base, down, up, scaling, transposed))
    return merged


def _add_product(base: str, down: str, up: str, scale: float, transposed: bool, stored: Mapping[str, Tensor]) -> Tensor:
    weight = _precise(stored[base])
    left, right = stored[up].to(weight.dtype), stored[down].to(weight.dtype)
    return weight.addmm_(*((right.T, left.T) if transposed else (left, right)), alpha=scale)


def _by_peft(model: Any, stored: Collection[str], adapter: Adapter) -> dict[str, Weight]:
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer

    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            # Other initial values, such as PiSSA's, would be computed from the base weights.
            config = peft.LoraConfig.from_peft_type(**json.loads(adapter["config"]) | {"init_lora_weights": True})
            peft.inject_adapter_in_model(config, model, adapter["name"])
    except Exception as error:
        raise CheckpointError(f"peft cannot build the adapter again to merge it ({error}); {_ALONE}") from error
    prefix = PREFIX if any(name.startswith(PREFIX) for name in stored) else ""
    merged: dict[str, Weight] = {}
    for path, layer in model.named_modules():
        if not isinstance(layer, BaseTunerLayer):
            continue
        start = f"{prefix}{path}."
        names = [start + name for name in model.get_submodule(path).state_dict()]
        own = [name for name in names if not name.startswith(f"{start}base_layer.")]
        # Each of a module's targeted parameters, as in fused experts, has a layer of its own around the module.
        target = getattr(layer, "parameter_name", None)
        base = [name for name in names if name not in own and (not target or name.endswith(f".base_layer.{target}"))]
        if missing := [name for name in (*own, *base) if name not in stored]:
            raise CheckpointError(f"peft expects {missing[0]}, which the checkpoint does not have; {_ALONE}")
        for name in base:
            inputs = (*own, *base)
            merged.setdefault(name, Weight(name, inputs, partial(_merge_layer, layer, start, inputs, name)))
    return merged


def _merge_layer(layer: Any, start: str, inputs: Collection[str], wanted: str, stored: Mapping[str, Tensor]) -> Tensor:
    layer = copy.deepcopy(layer)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            state = {name.removeprefix(start): _precise(stored[name]) for name in inputs}
            layer.load_state_dict(state, strict=False, assign=True)
            layer.merge()
            return layer.state_dict()[wanted.removeprefix(start)]
    except (RuntimeError, ValueError, LookupError) as error:
        raise CheckpointError(f"peft cannot merge {wanted} ({error}); {_ALONE}") from error
