"""The files of a Hugging Face folder, as `save_pretrained` would write them for the model or for its adapter."""

import json
import os
import statistics
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from importlib.util import find_spec
from typing import Any, Literal

import torch

from elastic_fsdp.checkpoint.conversion import original_groups, rebuild
from elastic_fsdp.checkpoint.export.description import description_in, original_of, tokenizer_places
from elastic_fsdp.checkpoint.export.merge import merged_weights
from elastic_fsdp.checkpoint.export.older_config import in_both_forms, is_submodel
from elastic_fsdp.checkpoint.export.original import Original, read_config
from elastic_fsdp.checkpoint.export.output import Content
from elastic_fsdp.checkpoint.export.peft import adapter_weights, base_names
from elastic_fsdp.checkpoint.export.tensors import (
    Piece,
    Weight,
    Weights,
    batches,
    stored_tensors,
    unconverted,
    write_safetensors,
)
from elastic_fsdp.checkpoint.export.tokenizer import check_unchanged, first_tokenizer, with_template
from elastic_fsdp.checkpoint.format.manifest import dtype_name
from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.errors import ConfigError

SHARD_BYTES = 5 * 10**9  # The most in one file.
_LEFTOVERS = ("_name_or_path", "_attn_implementation", "attn_implementation", "gradient_checkpointing")

Dtype = torch.dtype | Literal["original"] | None
Files = dict[str, Content]  # The one by which loaders recognise a model comes last.


class Model:
    """The model in a checkpoint. What the user should know about its files gathers in `notices`."""

    def __init__(self, checkpoint: Checkpoint, dtype: Dtype) -> None:
        self.notices: list[str] = []
        self.stored = stored_tensors(checkpoint)
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._hf = description_in(checkpoint)
        self._peft = self._hf.get("peft")
        self._base = base_names(self.stored, self._peft) if self._peft else {name: name for name in self.stored}

    @cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        """By stored name, those that the export is asked for. An adapter's own tensors have no original."""
        if self._dtype != "original":
            return dict.fromkeys(self.stored, self._dtype) if self._dtype else {}
        original = self._original
        if not original.dtypes:
            if original.weights:
                self.notices.append(f"{original.weights} does not tell its dtype; --dtype converts the stored one")
            return {}
        if "dtypes" in original.doubts:
            self.notices.append(f"the weights of {original.weights} were not at hand, so the dtype is its config's")
        find = original.dtype_finder()
        tensors = {name: self.stored[source] for name, source in self._base.items()}
        groups, _ = original_groups(self._hf["config"], self._hf.get("layout"), tensors)
        found = {
            name: dtype for group in groups if (dtype := find([*group.tensors, *group.names])) for name in group.names
        }
        return {self._base[name]: dtype for name, dtype in found.items()}

    def safetensors(self, weights: Weights | None = None) -> Content:
        """A file with the modules' names. By default it has all that is stored."""
        weights = {name: Weight(name) for name in self.stored} if weights is None else weights
        return partial(write_safetensors, self._checkpoint, unconverted(weights, self.stored, self.dtypes))

    def folder(self, tokenizer: str | None) -> Files:
        if not self._hf:  # Only transformers knows what to do with several files.
            return self._tokenizer(tokenizer) | {"model.safetensors": self.safetensors()}
        weights = {name: Weight(name) for name in self.stored}
        if self._peft:
            weights = merged_weights(self.stored, self._peft, self._build)
        config = json.loads(self._hf["config"])
        self._drop_tied(weights, config)
        tensors = {name: self.stored[weight.name] for name, weight in weights.items()}
        groups, notices = original_groups(self._hf["config"], self._hf.get("layout"), tensors)
        self.notices += notices
        pieces = [
            Piece({name: weights[name] for name in group.names}, group, self.dtypes.get(weights[group.names[0]].name))
            for group in groups
        ]
        files = self._shards(pieces) | self._tokenizer(tokenizer)
        if generation := self._hf.get("generation_config"):
            settings = {key: value for key, value in json.loads(generation).items() if key != "compile_config"}
            files["generation_config.json"] = _json(settings | ({"use_cache": True} if "use_cache" in settings else {}))
        return files | {"config.json": _json(self._served(config, pieces))}

    def adapter(self, tokenizer: str | None) -> Files:
        if not self._peft:
            raise ConfigError("the run did not train a peft adapter; leave out --adapter")
        config = json.loads(self._peft["config"])
        if config.get("task_type") is None and self._architecture:
            config["auto_mapping"] = {"base_model_class": self._architecture, "parent_library": "transformers"}
        base = self._original.weights
        if base and (hub := HubModel.parse(base)):
            config |= {"base_model_name_or_path": hub.name, "revision": hub.revision}
        elif base and ("://" not in base and (read_config(base) or not os.path.exists(base))):
            config |= {"base_model_name_or_path": base, "revision": None}
        else:
            came = f"came from {base}" if base else "were not loaded from files"
            self.notices.append(
                f"the base weights {came}, so peft cannot find them by itself; the adapter fits no others"
            )
        ties = self._checkpoint.manifest.ties
        # A tied head shares the embeddings' trainable tokens, and peft saves them once.
        shared = {name for name in self.stored if ".trainable_tokens_delta." in name and ("model", name) in ties}
        weights = adapter_weights(
            [name for name in self.stored if name not in shared], self._peft, resized=self._resized
        )
        files = {"adapter_model.safetensors": self.safetensors(weights)} | self._tokenizer(tokenizer)
        return files | {"adapter_config.json": _json(config)}

    @property
    def has_adapter(self) -> bool:
        return bool(self._peft)

    @cached_property
    def _original(self) -> Original:
        return original_of(self._hf) if self._hf else Original()

    @cached_property
    def _architecture(self) -> str | None:
        if name := self._hf.get("architecture"):
            return str(name)
        model = rebuild(self._hf["config"], None, self._base) if find_spec("transformers") else None
        return None if model is None else type(model).__name__

    def _build(self) -> Any:
        return rebuild(self._hf["config"], self._hf.get("architecture"), self._base)

    @property
    def _resized(self) -> bool:
        size = _of_text(json.loads(self._hf["config"]), "vocab_size")
        return _of_text(self._original.config, "vocab_size") not in (None, size)

    def _drop_tied(self, weights: Weights, config: dict[str, Any]) -> None:
        """Leave out what transformers ties again. Any other tied name is written as a copy."""
        tied = self._hf.get("tied", ["lm_head.weight"] if config.get("tie_word_embeddings") else [])
        ties = self._checkpoint.manifest.ties
        made_of = {
            name: frozenset(ties.get(("model", part), ("model", part)) for part in (weight.name, *weight.others))
            for name, weight in weights.items()
        }
        copies = [name for name in tied if name in weights]
        firsts = {parts for name, parts in made_of.items() if name not in copies}
        if all(made_of[name] in firsts for name in copies):
            for name in copies:
                del weights[name]
        else:  # An adapter or the recipe has untied them, and transformers must not tie them again.
            for part in _parts(config):
                part |= {"tie_word_embeddings": False} if part is config or "tie_word_embeddings" in part else {}

    def _shards(self, pieces: list[Piece]) -> Files:
        shards = batches(pieces, lambda piece: piece.nbytes, SHARD_BYTES)
        if len(shards) == 1:
            return {"model.safetensors": partial(write_safetensors, self._checkpoint, pieces)}
        named = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": each for number, each in enumerate(shards, 1)}
        index = {
            "metadata": {"total_size": sum(piece.nbytes for piece in pieces)},
            "weight_map": {name: file for file, shard in named.items() for piece in shard for name in piece.tensors},
        }
        files: Files = {file: partial(write_safetensors, self._checkpoint, shard) for file, shard in named.items()}
        return files | {"model.safetensors.index.json": _json(index)}

    def _served(self, config: dict[str, Any], pieces: list[Piece]) -> dict[str, Any]:
        """The config without what was set for training."""
        floats = [meta.dtype for piece in pieces for meta in piece.tensors.values() if meta.is_floating_point()]
        if (both := in_both_forms(config, self._original.config)) is None:
            self.notices.append("config.json is only in the form of transformers 5, which older readers may misread")
        config = both or config
        for part in _parts(config):
            for key in _LEFTOVERS:
                part.pop(key, None)
            if part is config or {"dtype", "torch_dtype"} & part.keys():
                part.pop("torch_dtype", None)
                part["dtype"] = dtype_name(statistics.mode(floats or [torch.float32]))
            for key, value in (
                ("use_cache", True),
                ("output_router_logits", _of_text(self._original.config, "output_router_logits")),
            ):
                if key in part and value is not None:
                    part[key] = value
        return config | ({"architectures": [self._architecture]} if self._architecture else {})

    def _tokenizer(self, given: str | None) -> Files:
        origin, original = self._hf.get("origin") or {}, self._original
        places = [given] if given else tokenizer_places(self._hf, original)
        place, files = first_tokenizer(places, original.weights, required=bool(given))
        if place and original.digests and not given:
            check_unchanged(place, files, original.digests)
        if place and place != places[0]:
            self.notices.append(f"no tokenizer was found at {places[0]}, so it is that of {place}; see --tokenizer")
        if self._hf and not files:
            where = f"at {places[0]}" if places else "where the model came from"
            self.notices.append(f"no tokenizer was found {where}; give one with --tokenizer")
        elif self._hf and self._resized and not given and not origin:
            self.notices.append("the embeddings were resized, but the tokenizer is the original's; see --tokenizer")
        if "commit" in original.doubts:
            self.notices.append(f"took the model to be {original.tokenizer}, but the Hub's cache had other commits too")
        if origin.get("chat_template"):
            files = with_template(files, origin["chat_template"])
        return {name: _bytes(data) for name, data in files.items()}


def _parts(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, and those of its submodels."""
    yield config
    for key, part in config.items():
        if is_submodel(key, part):
            yield from _parts(part)


def _of_text(config: dict[str, Any], name: str) -> Any:
    """A setting, which in a multimodal model is that of its text part."""
    return (config | (config.get("text_config") or {})).get(name)


def _bytes(data: bytes) -> Content:
    return lambda write: write(data)


def _json(value: Mapping[str, Any]) -> Content:
    return _bytes((json.dumps(value, indent=2) + "\n").encode())
