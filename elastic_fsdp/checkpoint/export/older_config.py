"""Keeps a config readable for the transformers 4 that wrote its original.

transformers 5 renames some settings as it reads them, such as `rope_theta` and Qwen3-MoE's `num_experts`. An older
reader does not know the new names, and would silently take its defaults.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

Settings = dict[str, Any]

_NOT_SETTINGS = ("transformers_version", "dtype", "torch_dtype", "_name_or_path")


def is_submodel(key: str, value: object) -> bool:
    return isinstance(value, dict) and (key.endswith("_config") or "model_type" in value)


def in_both_forms(config: Settings, original: Settings) -> Settings | None:
    """`config`, with its settings also as the `original` had them. None if they cannot be given in that form."""
    # An earlier export is of transformers 5, and has both forms.
    if not original or (str(original.get("transformers_version") or "") >= "5" and not _lacks(config, original)):
        return config
    try:
        loaded, read = _load(config), _settings(_load(original))
        if (
            read["model_type"] != config["model_type"]
        ):  # The causal model of a multimodal one may be only its text part.
            original, read = original.get("text_config") or {}, read.get("text_config") or {}
        if read.get("model_type") != config["model_type"]:
            return config
        merged = _merge(config, loaded, original, read)
        return merged if _settings(_load(merged)) == _settings(loaded) else None
    except Exception:  # transformers may be missing, and each of its configs validates in its own way.
        return None


def _lacks(config: Settings, original: Settings) -> bool:
    return any(
        key not in config or (is_submodel(key, value) and is_submodel(key, config[key]) and _lacks(config[key], value))
        for key, value in original.items()
        if key not in _NOT_SETTINGS
    )


def _merge(config: Settings, loaded: Any, original: Settings, read: Settings) -> Settings:
    """`read` is what transformers makes of the `original`. Where `config` differs from that, the recipe has its way."""
    merged = dict(config)
    for key, value in original.items():
        if key in _NOT_SETTINGS:
            continue
        if all(is_submodel(key, each.get(key)) for each in (config, original, read)):
            merged[key] = _merge(config[key], getattr(loaded, key, None), value, read[key])
        elif key in config or key in read:
            if key in config and config[key] == read.get(key):
                merged[key] = value
        elif {"rope", "rotary"} & set(key.split("_")):
            if config.get("rope_parameters") != read.get("rope_parameters"):
                raise ValueError("each family has an older form of its own")
            merged[key] = value
        else:  # The older name often lives on as an alias.
            merged[key] = getattr(loaded, key, value)
    return merged


def _load(config: Settings) -> Any:
    from transformers import AutoConfig

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _settings(loaded: Any) -> Settings:
    return json.loads(loaded.to_json_string())
