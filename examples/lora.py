r"""Wrap a Hugging Face model in a peft adapter of your own. For plain LoRA and DoRA, --model has flags.

    python -m elastic_fsdp.train --recipe examples/lora.py:lora --run runs/lora --steps 100 \
        --model HuggingFaceTB/SmolLM2-135M-Instruct --data corpus.txt --seq-len 128
"""

import dataclasses

from peft import LoraConfig, get_peft_model

from elastic_fsdp import Recipe
from elastic_fsdp.recipes import huggingface


def lora(
    model: str, data: str, rank: int = 8, dropout: float = 0.05, lr: float = 3e-4, seq_len: int | None = None
) -> Recipe:
    """Train a low-rank adapter beside each linear layer, and leave the model itself frozen.

    Args:
        model: A name on the Hub, or a folder that save_pretrained wrote.
        data: Text, JSON Lines or Parquet.
        rank: The adapters' rank.
        dropout: Dropout on the adapters' inputs.
        lr: AdamW's learning rate.
        seq_len: Tokens in a sequence.
    """
    full = huggingface(model=model, data=data, lr=lr, seq_len=seq_len)

    def build():
        adapter = LoraConfig(
            task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules="all-linear"
        )
        # Still on the meta device: each worker reads only its own part of the pretrained weights.
        return get_peft_model(full.model(), adapter)

    return dataclasses.replace(full, model=build)
