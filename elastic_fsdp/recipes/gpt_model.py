"""The model and the default text of the built-in GPT."""

import contextlib
from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.recipes.language import Batch, token_loss

_LARGE = 50_000_000  # A model of more parameters is built on the meta device.


class Bytes:
    """The encoder whose tokens are the bytes of UTF-8."""

    size = 256
    end: int | None = ord("\n")

    @property
    def chat(self) -> NoReturn:
        raise ConfigError("the default GPT reads bytes, and has no chat template; give chat data a --model")

    def __call__(self, texts: list[str], *, documents: bool) -> Sequence[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        # A temperature for each head, whose shape also lets a resume notice another number of heads.
        self.sharpness = nn.Parameter(torch.ones(heads))
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)
        self.heads = heads

    def reset_parameters(self) -> None:
        nn.init.ones_(self.sharpness)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        q = q * self.sharpness[:, None, None]
        attended = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.down(F.gelu(self.up(self.mlp_norm(x)))))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, seq_len: int, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(Bytes.size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, Bytes.size, bias=False)
        self.head.weight = self.tokens.weight
        self.apply(self._init_weights)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None) -> torch.Tensor:
        """A position of 0 begins a document, which sees nothing before it. Without positions each row is one."""
        positions, mask = self.positions.weight[: input_ids.shape[1]], None
        if position_ids is not None:
            positions = F.embedding(position_ids, self.positions.weight)
            documents = (position_ids == 0).cumsum(1)
            mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
        x = self.dropout(self.tokens(input_ids) + positions)
        for block in self.blocks:
            x = block(x, mask)
        return self.head(self.norm(x))


def build(layers: int, width: int, heads: int, seq_len: int, dropout: float) -> GPT:
    """Build the model. A large one is left on the meta device, so that no worker ever holds all of it."""
    parameters = 12 * layers * width**2
    with torch.device("meta") if parameters > _LARGE else contextlib.nullcontext():
        return GPT(layers, width, heads, seq_len, dropout)


def loss(model: GPT, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = [batch[name] for name in ("input_ids", "position_ids") if name in batch]
    return token_loss(model(*inputs), batch["targets"])


def python_reference(seq_len: int) -> torch.Tensor:
    """Return the text behind Python's help(), as rows of `seq_len + 1` bytes."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise DataError("this Python comes without its documentation; give text to train on with --data") from None
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics))).encode()
    if len(text) <= seq_len:
        raise DataError(f"the default text has only {len(text):,} bytes; lower --seq-len, or give --data")
    rows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, seq_len + 1, seq_len)
    rows.seq_len = seq_len  # type: ignore[attr-defined]
    return rows
