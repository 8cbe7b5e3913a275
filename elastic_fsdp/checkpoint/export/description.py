"""What a checkpoint records about a transformers model, for its exports."""

from typing import Any

from elastic_fsdp.checkpoint.export.peft import describe_adapter


def describe_export(model: Any) -> dict[str, Any] | None:
    """What `from_pretrained` needs beside the weights, if this is a transformers model."""
    if not hasattr(getattr(model, "config", None), "to_json_string") or not hasattr(model, "save_pretrained"):
        return None
    generation = getattr(model, "generation_config", None)
    return {
        "config": model.config.to_json_string(),
        "generation_config": generation.to_json_string() if generation is not None else None,
        "name_or_path": str(getattr(model, "name_or_path", "")),
        "peft": describe_adapter(model),
    }
