"""A causal language model of transformers, built without its weights."""

import copy
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from elastic_fsdp.data import pretrained
from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.paths import anchor
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.recipes import hf_documents
from elastic_fsdp.recipes.corpus import Splits
from elastic_fsdp.recipes.language import Batch, Schedule, decoder_flops, language_recipe, token_loss
from elastic_fsdp.storage import redact
from elastic_fsdp.text import size

_DEFAULT_SEQ_LEN = 512
_LONG = 4096  # Tokens in a sequence from which a dense mask is worth a warning.
_log = logging.getLogger("elastic_fsdp")


@dataclass(frozen=True)
class Blueprint:
    """All of a model but its weights. The driver reads it once, so workers ask the Hub for nothing else."""

    config: Any
    generation_config: Any = None
    weights: str | None = None  # Where they are. Without any, they are random.
    flex_attention: bool = False

    def build(self) -> torch.nn.Module:
        options = {"attn_implementation": "flex_attention"} if self.flex_attention else {}
        # Trained in float32 whatever the files hold: small updates vanish in the rounding of 16-bit weights.
        with torch.device("meta"):
            config = copy.deepcopy(self.config)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
        if self.generation_config is not None:
            model.generation_config = copy.deepcopy(self.generation_config)
        if self.weights:
            model.initial_weights = self.weights
        return model

    def recipe(self, splits: Splits, schedule: Schedule, *, isolate: bool, lr: float, weight_decay: float) -> Recipe:
        if self.flex_attention:
            try:
                self.build()
            except ValueError:
                raise ConfigError(f"a {self.config.model_type} has no --flex-attention; leave it out") from None
        isolate = isolate and splits.packs_documents and hf_documents.keeps_apart(self.config)
        if isolate and splits.seq_len >= _LONG and not self.flex_attention:
            _log.warning(
                "keeping documents apart takes a dense mask of %s in bf16 for each sequence and layer, and a slower "
                "kernel on GPUs; --flex-attention or --no-isolate-documents avoids both",
                size(2 * splits.seq_len**2),
            )
        return language_recipe(
            model=self.build,
            loss=loss,
            flops=self.flops(),
            data=splits.data,
            eval_data=splits.eval_data,
            isolate=isolate,
            lr=lr,
            weight_decay=weight_decay,
            schedule=schedule,
        )

    def flops(self) -> Callable[[Any, Batch], float] | None:
        """None but for a dense decoder, in which each token meets every weight and attends in every layer."""
        config = self.config
        heads = getattr(config, "num_attention_heads", None)
        experts = any("expert" in name and value for name, value in config.to_dict().items())
        if not heads or experts or set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
            return None
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        return functools.partial(decoder_flops, attention_width=config.num_hidden_layers * width)

    def seq_len(self, asked: int | None) -> int:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit < 1:
            return asked or _DEFAULT_SEQ_LEN
        if asked and asked > limit:
            raise ConfigError(f"--seq-len is {asked}, but the model has only {limit} positions; lower it")
        return asked or min(_DEFAULT_SEQ_LEN, limit)


def open_model(name: str, *, from_scratch: bool, flex_attention: bool) -> Blueprint:
    if "://" in name:
        raise ConfigError(
            f"--model is {redact(name)}, but must be a folder or a name on the Hub; name the model there, and "
            "give the URL of its weights as --init-from"
        )
    is_file = name.endswith(".json") and os.path.isfile(os.path.expanduser(name))
    if is_file:
        name = anchor(name)
        if not from_scratch:
            raise ConfigError(f"--model {name} has no weights; add --from-scratch, or give the model's folder")
    elif os.path.isdir(os.path.expanduser(name)):
        name = anchor(name)
        if not os.path.isfile(os.path.join(name, "config.json")):
            raise RecipeError(f"--model {name} has no config.json; give a folder that save_pretrained wrote")
    elif name.startswith(("/", ".", "~")) or name.endswith(".json") or os.path.exists(name):
        raise RecipeError(
            f"--model {name} is not a folder, nor a .json file; give a folder that save_pretrained wrote, or a Hub name"
        )
    config = pretrained.load("AutoConfig", name, "configuration", RecipeError)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _sees_ahead(config):
        raise RecipeError(
            f"--model {name} is a {config.model_type}, which is not a causal language model; write a recipe for it"
        )
    if getattr(config, "quantization_config", None):
        raise RecipeError(f"--model {name} is quantized, and cannot be trained; give the unquantized model")
    if is_file:
        config.name_or_path = os.path.dirname(name) or "."  # Where its tokenizer may be.
    try:
        generation_config = None if is_file else transformers.GenerationConfig.from_pretrained(name)
    except OSError:
        generation_config = None
    return Blueprint(config, generation_config, None if from_scratch else name, flex_attention)


def _sees_ahead(config: Any) -> bool:
    """Whether the model can read the tokens that it must predict. BERT and its kin have a causal class that does."""
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return masked or bool(getattr(config, "is_encoder_decoder", False))


def loss(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    return token_loss(hf_documents.forward(model, batch["input_ids"], batch.get("position_ids")), batch["targets"])


loss.calls_model_once = True  # type: ignore[attr-defined]
