"""The built-in recipes. Each is a typed function, whose parameters are flags of the train command.

`gpt_*` trains a small GPT on bytes, and `hf_*` and `llama_recipe` a model of transformers. They share `corpus`, which
opens their data, and `language`. `lightning` makes a recipe of a LightningModule.
"""

from elastic_fsdp.recipes.gpt_recipe import gpt
from elastic_fsdp.recipes.hf_recipe import huggingface
from elastic_fsdp.recipes.lightning.recipe import from_lightning
from elastic_fsdp.recipes.llama_recipe import llama

__all__ = ["from_lightning", "gpt", "huggingface", "llama"]
