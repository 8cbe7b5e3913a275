"""The built-in recipes. Each is a typed function, whose parameters are flags of the train command.

`gpt_*` trains a small GPT on bytes, `hf_*` fine-tunes a Hugging Face model, and `language` holds what they share.
"""

from elastic_fsdp.recipes.gpt_recipe import gpt
from elastic_fsdp.recipes.hf_recipe import huggingface

__all__ = ["gpt", "huggingface"]
