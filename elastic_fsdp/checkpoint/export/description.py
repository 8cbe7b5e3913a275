"""What a checkpoint records about a transformers model, for its exports."""

from dataclasses import asdict, dataclass
from typing import Any

from elastic_fsdp.checkpoint.export.peft import describe_adapter


@dataclass(frozen=True)
class Origin:
    """Where a model came from. A location is a folder, or `owner/name@commit` on the Hub.

    A recipe that knows more than the model's config does sets this as the model's `export_origin`.
    """

    weights: str | None = None  # None for a model from scratch.
    tokenizer: str | None = None
    chat_template: str | None = None  # The one that training uses, where it is not the tokenizer's own.
    dtype: str | None = None  # What the config named before the model was built in another, such as "bfloat16".


def describe_export(model: Any) -> dict[str, Any] | None:
    """What `from_pretrained` needs beside the weights, if this is a transformers model."""
    if not hasattr(getattr(model, "config", None), "to_json_string") or not hasattr(model, "save_pretrained"):
        return None
    generation = getattr(model, "generation_config", None)
    origin = getattr(model, "export_origin", None)
    return {
        "config": model.config.to_json_string(),
        "generation_config": generation.to_json_string() if generation is not None else None,
        "name_or_path": str(getattr(model, "name_or_path", "")),
        "origin": asdict(origin) if origin else None,
        "peft": describe_adapter(model),
    }
