"""The built-in recipes. Each is a typed function, whose parameters are flags of the train command.

`gpt_*` trains a small GPT on bytes, and `hf_*` and `llama_recipe` a model of transformers. They share `corpus`, which
opens their data, and `language`. `lightning` makes a recipe of a LightningModule.
"""

from typing import TYPE_CHECKING

from elastic_fsdp.lazy import lazy_imports
from elastic_fsdp.recipes.gpt_recipe import gpt
from elastic_fsdp.recipes.hf_recipe import huggingface
from elastic_fsdp.recipes.llama_recipe import llama

if TYPE_CHECKING:
    from elastic_fsdp.recipes.lightning.recipe import from_lightning

__all__ = ["from_lightning", "gpt", "huggingface", "llama"]

# It loads torch, which --help and a mistyped flag should not wait for.
__getattr__, __dir__ = lazy_imports(__name__, {"from_lightning": "lightning.recipe"})
