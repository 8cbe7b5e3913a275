"""A causal language model of transformers, built without its weights."""

import copy
import functools
import json
import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from elastic_fsdp.checkpoint.export.description import Origin
from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.data import pretrained, terms
from elastic_fsdp.errors import CheckpointError, ConfigError, RecipeError
from elastic_fsdp.paths import anchor
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.recipes import hf_documents, hf_loss
from elastic_fsdp.recipes.corpus import Splits
from elastic_fsdp.recipes.hf_lora import Lora
from elastic_fsdp.recipes.language import Batch, Schedule, decoder_flops, language_recipe
from elastic_fsdp.storage import redact
from elastic_fsdp.text import printable, size

_ADAPTER = "adapter_config.json"
_DEFAULT_SEQ_LEN = 512
_LONG = 4096  # Tokens in a sequence from which a dense mask is worth a warning.
_log = logging.getLogger("elastic_fsdp")


@dataclass(frozen=True)
class Blueprint:
    """All of a model but its weights. The driver reads it once, so workers ask the Hub for nothing else."""

    config: Any
    generation_config: Any = None
    origin: Origin = field(default_factory=Origin)  # Without weights there, they are random.
    flex_attention: bool = False
    lora: Lora | None = None
    turn_end: int | None = None  # A token at which generation must stop.
    balancing: float | None = None  # The coefficient of the balancing loss, in place of the config's.

    def build(self, balancing: float = 0.0) -> torch.nn.Module:
        model = self._base()
        if balancing and (self.balancing or terms.edition() > terms.FIRST_EDITION):
            model.balancing_coefficient = balancing
        return self.lora.wrap(model) if self.lora else model

    def _base(self) -> Any:
        options = {"attn_implementation": "flex_attention"} if self.flex_attention else {}
        # Trained in float32 whatever the files hold: small updates vanish in the rounding of 16-bit weights.
        dtype = self.lora.base_dtype if self.lora else torch.float32
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype, **options)
        if terms.edition() > terms.FIRST_EDITION:
            model.tie_weights()  # transformers 5.0 does not on the meta device.
        _keep_in_float32(model)
        if self.generation_config is not None:
            model.generation_config = copy.deepcopy(self.generation_config)
        if self.turn_end is not None:
            ends = model.generation_config.eos_token_id
            ends = [ends] if isinstance(ends, int) else ends or []
            if self.turn_end not in ends:
                model.generation_config.eos_token_id = [self.turn_end, *ends]
        if self.origin.weights:
            model.initial_weights = self.origin.weights
        model.export_origin = self.origin
        return model

    def check(self) -> None:
        if self.flex_attention:
            try:
                self._base()
            except ValueError:
                raise ConfigError(f"a {self.config.model_type} has no --flex-attention; leave it out") from None
        if self.lora:
            self.lora.check(self._base)

    def recipe(self, splits: Splits, schedule: Schedule, *, isolate: bool, lr: float, weight_decay: float) -> Recipe:
        balancing = hf_loss.balancing_coefficient(self._base(), self.balancing)
        isolate = splits.isolates(isolate, lambda: hf_documents.obstacle(self.config))
        if isolate and splits.seq_len >= _LONG and not self.flex_attention:
            _log.warning(
                "keeping documents apart takes a dense mask of %s in bf16 for each sequence and layer, and a slower "
                "kernel on GPUs; --flex-attention or --no-isolate-documents avoids both",
                size(2 * splits.seq_len**2),
            )
        return language_recipe(
            model=functools.partial(self.build, balancing),
            loss=hf_loss.loss,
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

    def seq_len(self, asked: int | None, default: int = _DEFAULT_SEQ_LEN) -> int:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit < 1:
            return asked or default
        if asked and asked > limit:
            raise ConfigError(f"--seq-len is {asked}, but the model has only {limit} positions; lower it")
        return asked or min(default, limit)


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
            _refuse_adapter(name)
            raise RecipeError(f"--model {name} has no config.json; give a folder that save_pretrained wrote")
    elif name.startswith(("/", ".", "~")) or name.endswith(".json") or os.path.exists(name):
        raise RecipeError(
            f"--model {name} is not a folder, nor a .json file; give a folder that save_pretrained wrote, or a Hub name"
        )
    try:
        config = pretrained.load("AutoConfig", name, "configuration", RecipeError)
    except RecipeError:
        with suppress(CheckpointError):
            _refuse_adapter(name)
        raise
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _sees_ahead(config):
        why = ", since with this config it sees the tokens that it must predict"
        raise RecipeError(
            f"--model {name} is a {config.model_type}, which is not a causal language model"
            f"{why if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else ''}; write a recipe for it"
        )
    if getattr(config, "quantization_config", None):
        raise RecipeError(f"--model {name} is quantized, and cannot be trained; give the unquantized model")
    generation_config = None
    if not is_file:
        with suppress(RecipeError):
            generation_config = pretrained.load("GenerationConfig", name, "generation config", RecipeError)
    origin = Origin(
        weights=None if from_scratch else name,
        tokenizer=(os.path.dirname(name) or ".") if is_file else name,
        dtype=str(config.dtype).removeprefix("torch.") if config.dtype and not from_scratch else None,
    )
    return Blueprint(config, generation_config, origin, flex_attention)


def _sees_ahead(config: Any) -> bool:
    """Whether the model can read the tokens that it must predict. BERT and its kin have a causal class that does."""
    kind, text = config.model_type, config.get_text_config()
    like_bert = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING or kind == "bert-generation"
    return bool(
        (like_bert and not getattr(config, "is_decoder", False))
        or getattr(config, "is_encoder_decoder", False)
        or getattr(text, "is_causal", None) is False
        or getattr(text, "use_bidirectional_attention", None) in (True, "all")
        or kind == "cpmant"
        or (kind == "xlnet" and config.attn_type == "bi")
        or (kind == "doge" and config.is_moe)  # Its router gives each token the scores of others.
    )


def _keep_in_float32(model: Any) -> None:
    """Widen what `from_pretrained` would, such as a router's bias. Nothing public lists those."""
    if patterns := getattr(model, "_keep_in_fp32_modules_strict", None):
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if tensor.is_floating_point() and any(re.search(each.replace("*", ".*"), name) for each in patterns):
                tensor.data = tensor.data.float()


def _refuse_adapter(name: str) -> None:
    """transformers would load the base with it, and train neither."""
    hub = HubModel.parse(name)
    path = hub.download(_ADAPTER) if hub else os.path.join(name, _ADAPTER)
    if not path or not os.path.isfile(path):
        return
    base, rank = "BASE", "RANK"
    with suppress(OSError, ValueError, KeyError, TypeError):
        settings = json.loads(Path(path).read_bytes())
        base, rank = settings["base_model_name_or_path"] or base, settings["r"]
    raise RecipeError(
        printable(
            f"--model {name} holds only an adapter. To train it further, give --model {base} --lora-rank {rank} "
            f"--init-from {name}, with the alpha and the targets of its {_ADAPTER}"
        )
    ) from None
