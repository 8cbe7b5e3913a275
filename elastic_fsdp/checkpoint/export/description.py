"""What a checkpoint records about a transformers model, for its exports."""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import takewhile
from typing import Any

from elastic_fsdp.checkpoint.conversion import describe_layout
from elastic_fsdp.checkpoint.conversion.layout import record_rules, recorded_rules
from elastic_fsdp.checkpoint.export.original import Original, locate, survey, with_dtype
from elastic_fsdp.checkpoint.export.peft import describe_adapter
from elastic_fsdp.checkpoint.export.tokenizer import digests, first_tokenizer
from elastic_fsdp.checkpoint.format.spec import MANIFEST
from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.checkpoint.selection import Selection
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import Storage

# A checkpoint of the first release has only "config", "generation_config", "name_or_path" and "peft".
Description = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """Where a model came from. A location is a folder, or `owner/name@commit` on the Hub.

    A recipe that knows more than the model's config does sets this as the model's `export_origin`.
    """

    weights: str | None = None  # None for a model from scratch.
    tokenizer: str | None = None
    chat_template: str | None = None  # The one that training uses, where it is not the tokenizer's own.
    dtype: str | None = None  # What the config named before the model was built in another, such as "bfloat16".


def describe_export(model: Any) -> Description | None:
    """What `from_pretrained` needs beside the weights, if this is a transformers model. It reads no file."""
    if not hasattr(getattr(model, "config", None), "to_json_string") or not hasattr(model, "save_pretrained"):
        return None
    base = model.get_base_model() if hasattr(type(model), "get_base_model") else model
    generation = getattr(base, "generation_config", None)
    origin = getattr(model, "export_origin", None)
    files = vars(base).get("initial_weights") or vars(model).get("initial_weights")
    kinds = [kind for kind in type(base).__mro__ if kind.__module__.startswith("transformers.models.")]
    # Other tools know a subclass of LlamaForCausalLM, say, only by that name.
    kind = kinds[0] if kinds and not kinds[0].__name__.endswith("PreTrainedModel") else type(base)
    return {
        "config": base.config.to_json_string(),
        "generation_config": generation.to_json_string() if generation is not None else None,
        "architecture": kind.__name__,
        "name_or_path": str(getattr(model, "name_or_path", "")),
        "initial_weights": os.fspath(files) if isinstance(files, str | os.PathLike) else None,
        "origin": asdict(origin) if origin else None,
        "tied": sorted(getattr(base, "all_tied_weights_keys", None) or ()),
        "layout": describe_layout(model),
        "peft": describe_adapter(model),
    }


def description_in(checkpoint: Checkpoint) -> Description:
    """That of its only model. Empty for one that is not of transformers."""
    key = ("export", "hf")
    return checkpoint.read([key])[key] if key in checkpoint.manifest.entries else {}


def original_of(description: Description) -> Original:
    """What the run has noted, or else what can be found now."""
    if noted := description.get("original"):
        return Original(**noted)
    revision = json.loads(description["peft"]["config"]).get("revision") if description.get("peft") else None
    named, guessed = locate(description["name_or_path"], revision)
    if description.get("origin"):
        origin, guessed = Origin(**description["origin"]), False
    else:
        origin = Origin(locate(description.get("initial_weights") or "")[0] or named, named)
    original = with_dtype(survey(origin.weights)[0], origin.dtype)
    return replace(original, tokenizer=origin.tokenizer, doubts=original.doubts + ("commit",) * guessed)


def note_original(description: Description, init_from: str | None, names: Collection[str], *, trust: bool) -> None:
    """Complete a new run's description. `init_from` is given if it was loaded into the parameters of these `names`."""
    original = original_of(description)
    other, found = survey(locate(init_from or "")[0], trust=trust)
    # An adapter, or a small part of the model, leaves the original what it was.
    if init_from and 2 * sum("lora_" not in name for name in found) >= sum("lora_" not in name for name in names):
        if earlier := _description_at(init_from):
            first = original_of(earlier)
            weights = first.weights if earlier["peft"] and not earlier["peft"].get("trained") else other.weights
            other = replace(first, weights=weights, dtypes=first.dtypes or other.dtypes)
        owner = original if original.tokenizer else other
        original = replace(other, tokenizer=owner.tokenizer or other.weights, digests=owner.digests)
    if not original.digests:
        # What is on the Hub has a commit, and cannot change.
        places = takewhile(lambda place: not HubModel.parse(place), tokenizer_places(description, original))
        original = replace(original, digests=digests(first_tokenizer(places, original.weights)[1]))
    description["original"] = asdict(original)


def tokenizer_places(description: Description, original: Original) -> list[str]:
    """Where to look, in order. The last job's places differ from the first one's if a folder has been moved."""
    own = (description.get("origin") or {}).get("tokenizer") or original.tokenizer
    named = description.get("name_or_path") or ""
    return list(dict.fromkeys(filter(None, [own, named if os.path.isabs(named) else None, original.weights])))


def keep_originals(descriptions: Mapping[str, Description | None], checkpoint: Checkpoint) -> None:
    """Complete the descriptions of a run's models, by their names, with what it noted when it began."""
    for name, description in descriptions.items():
        key = ("export", "hf", name) if len(descriptions) > 1 else ("export", "hf")
        if description and key in checkpoint.manifest.entries:
            noted = checkpoint.read([key])[key]
            description["original"] = noted.get("original")
            record_rules(description, recorded_rules(noted))


def _description_at(source: str) -> Description:
    """That of a source which is one of our checkpoints, as in `CHECKPOINT#raw#MODEL`."""
    location, *choices = source.split("#")
    with suppress(ElasticError):
        if Storage(location).exists(MANIFEST):
            with open_checkpoint(location) as checkpoint:
                model = next((choice for choice in choices if choice != "raw"), None)
                return description_in(Selection(checkpoint, model, raw=True))
    return {}
