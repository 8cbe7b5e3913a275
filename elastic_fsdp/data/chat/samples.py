"""Encoded conversations as a sample. Stored runs depend on these rules."""

from collections.abc import Sequence

import numpy as np
import torch

from elastic_fsdp.data.chat.formats import IGNORED, Encoded


def truncate(encoded: Encoded, limit: int | None) -> Encoded:
    """Cut to `limit` tokens, and then to the last target. The first token is never one, since nothing precedes it."""
    trained = encoded.trained[:limit].copy()
    trained[:1] = False
    end = np.flatnonzero(trained).max(initial=-1) + 1
    return Encoded(encoded.ids[:end], trained[:end])


def sample(conversations: Sequence[Encoded], seq_len: int, *, padded: bool) -> dict[str, torch.Tensor]:
    """Truncate conversations and lay them end to end. The last token of each is no input, so none predicts the next."""
    parts = [truncate(each, seq_len) for each in conversations]
    inputs = np.concatenate([part.ids[:-1] for part in parts])
    targets = np.concatenate([np.where(part.trained, part.ids, IGNORED)[1:] for part in parts])
    lengths = [len(part.ids[1:]) for part in parts]
    padding = max(0, seq_len - len(inputs)) if padded else 0
    lengths[-1] += padding
    fields = {
        "input_ids": np.pad(inputs, (0, padding)),
        "targets": np.pad(targets, (0, padding), constant_values=IGNORED),
        "position_ids": np.concatenate([np.arange(length) for length in lengths]),
    }
    # Only a tokenizer with random ids can have outgrown the sequence.
    return {name: torch.from_numpy(values[:seq_len].astype(np.int64)) for name, values in fields.items()}
