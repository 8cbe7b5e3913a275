"""Readers older than transformers 5 do not know `rope_parameters`, and would silently take their defaults."""

import copy
import json
from collections.abc import Mapping
from typing import Any


def older_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """The rotary settings of a config, if it has them in the older form."""
    found = {key: value for key, value in config.items() if {"rope", "rotary"} & set(key.split("_"))}
    return {} if "rope_parameters" in found else found


def in_older_form(config: Mapping[str, Any], original: Mapping[str, Any]) -> dict[str, Any] | None:
    """What to add to a config whose `original` had the older form. None if that is not known."""
    rope = dict(config.get("rope_parameters") or {})
    older = {key: value for key, value in older_rope(original).items() if key not in config}
    if not rope or not older:
        return {}
    if "rope_theta" in rope and "rope_theta" in older:
        usual = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        return usual | (
            {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" or len(rope) > 1 else {}
        )
    # Gemma 3, GPT-NeoX and others each have a form of their own. The original's holds unless the recipe has changed it.
    alone = {key: value for key, value in config.items() if key != "rope_parameters"}
    return older if all(_rope_of({**each, **older}) == rope for each in (alone, config)) else None


def _rope_of(config: dict[str, Any]) -> Any:
    try:
        from transformers import AutoConfig

        return json.loads(AutoConfig.for_model(**copy.deepcopy(config)).to_json_string())["rope_parameters"]
    except Exception:  # Each config validates in its own way.
        return None
