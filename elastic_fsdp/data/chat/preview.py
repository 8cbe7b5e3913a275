"""What a job says about its chat data when it starts: one sample, and what truncation takes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from elastic_fsdp.data.chat.formats import Encoded

_MAX_PARTS = 9
_MAX_CHARACTERS = 400  # Of each part.


@dataclass
class Tally:
    total: int
    seen: int = 0
    cut: int = 0  # Those that lose trained tokens.
    cut_off: int = 0  # Those of them that lose all.
    unanswered: int = 0  # Those that never had any.

    @property
    def usable(self) -> int:
        return self.seen - self.cut_off - self.unanswered

    def count(self, whole: np.ndarray, kept: np.ndarray) -> None:
        """Add conversations, by their tokens up to the last trained one, before and after truncation."""
        self.seen += len(whole)
        self.cut += int(np.count_nonzero(kept < whole))
        self.cut_off += int(np.count_nonzero((whole > 0) & (kept == 0)))
        self.unanswered += int(np.count_nonzero(whole == 0))

    def describe(self, seq_len: int, sequences: int | None = None) -> str:
        whole = self.seen == self.total
        scope = f"{self.total:,}" if whole else f"a sample of {self.seen:,} of the {self.total:,}"
        text = (
            f"of {scope} conversations, truncation to {seq_len} tokens cuts {self.cut:,}, and leaves {self.cut_off:,} "
            "of those with no answer"
        )
        if self.unanswered:
            text += f"; {self.unanswered:,} have no answer at any length"
        if 0 < self.usable < self.seen:
            text += f". Those with no answer {'are left out' if whole else 'add nothing to the loss'}"
        if self.cut:
            text += ". Raise --seq-len to keep more"
        return text if sequences is None else f"{text}. They are packed into {sequences:,} sequences"


def show(encoded: Encoded, decode: Callable[[list[int]], str]) -> str:
    """A line for each stretch of tokens. The marks are in a margin, where no text can pass for one."""
    ids, trained = encoded.ids, encoded.trained
    edges = [0, *(np.flatnonzero(trained[1:] != trained[:-1]) + 1).tolist(), len(ids)]
    parts = list(pairwise(edges))
    lines = [
        f"  {'trained' if trained[start] else '       '} | {_one_line(decode(ids[start:stop].tolist()))}"
        for start, stop in parts[:_MAX_PARTS]
    ]
    if len(parts) > _MAX_PARTS:
        lines.append(f"  and {len(ids) - edges[_MAX_PARTS]:,} more tokens")
    return "\n".join(lines)


def _one_line(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:
        kept = _MAX_CHARACTERS // 2
        text = f"{text[:kept]} [{len(text) - 2 * kept:,} more characters] {text[-kept:]}"
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
