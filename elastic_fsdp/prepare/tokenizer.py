"""A model's tokenizer in a form that workers use without transformers, and on documents of any length."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from elastic_fsdp.data.pretrained import find_tokenizer, randomness
from elastic_fsdp.data.token_files.description import TokenizerIdentity, identify
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.storage import redact

# A tokenizer takes about a hundred bytes for each character of its input, so a long document goes in segments.
SEGMENT = 1 << 17  # Characters. A segment has between one and two times as many.
_CONTEXT = 1 << 10  # Characters on each side of a cut that the tokenizer is shown.
_TRIES = 64
_WORD_END = re.compile(r"(?<=\w)(?!\w)")
_PROBE = "The 3 quick foxes,\n\n  naïve and 你好."


class Segment(NamedTuple):
    text: str
    skip: int  # Tokens at its start that belong to the segment before it, and are only there for context.
    last: bool  # Whether it ends its document.


@dataclass(frozen=True)
class Tokenizer:
    identity: TokenizerIdentity
    definition: str = field(repr=False)  # As in tokenizer.json.
    split_special_tokens: bool
    before: list[int]  # The special tokens that the tokenizer puts around a text.
    after: list[int]
    end: int

    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids without special tokens. Other threads run meanwhile."""
        backend = _backend(self.definition, self.split_special_tokens)
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def segments(self, document: Iterable[str]) -> Iterator[Segment]:
        """Cut the text that arrives in these chunks at places where that changes no id."""
        text, skip = "", 0
        for chunk in document:
            text += chunk
            start = 0
            while len(text) - start > 2 * SEGMENT:
                cut, context, tokens = self._find_cut(text, start + SEGMENT)
                yield Segment(text[start:cut], skip, last=False)
                start, skip = cut - context, tokens
            text = text[start:]
        yield Segment(text, skip, last=True)

    def _find_cut(self, text: str, first: int) -> tuple[int, int, int]:
        """A place whose tokens do not depend on what follows, with the characters and the tokens of its context."""
        word_ends = (found.start() for found in _WORD_END.finditer(text, first, first + SEGMENT - _CONTEXT))
        for cut in chain(islice(word_ends, _TRIES), range(first, first + _TRIES)):
            alone, followed = self.encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
            if followed[: len(alone)] == alone:
                return cut, _CONTEXT, len(alone)
        return first, 0, 0


@functools.lru_cache(maxsize=1)
def _backend(definition: str, split_special_tokens: bool) -> Any:
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(definition)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = split_special_tokens
    return backend


def load_tokenizer(name: str, own: Any = None) -> Tokenizer:
    """Load it, unless transformers' `own` is given, and make sure that the workers' form gives the same ids."""
    own = from_pretrained(name) if own is None else own
    if own.eos_token_id is None:
        raise ConfigError(
            f"the tokenizer of --model {name} has no end-of-text token, which must end each document. Choose one and "
            f"give FOLDER as --model: AutoTokenizer.from_pretrained({name!r}, eos_token=TOKEN).save_pretrained(FOLDER)"
        )
    unsupported = ConfigError(
        f"the tokenizer of --model {name}, a {type(own).__name__}, runs Python code of its own; give one that its "
        "tokenizer.json defines in full, or write token files yourself"
    )
    try:
        definition = own.backend_tokenizer.to_str()
    except Exception:  # The library raises no narrower type for a step that is written in Python.
        raise unsupported from None
    probe = f"{_PROBE}{own.eos_token} {_PROBE}"
    whole = own(probe, return_special_tokens_mask=True, verbose=False)
    ids, added = whole["input_ids"], whole["special_tokens_mask"]
    first, stop = added.index(0), len(added) - added[::-1].index(0)
    tokenizer = Tokenizer(
        identify(own), definition, bool(own.split_special_tokens), ids[:first], ids[stop:], own.eos_token_id
    )
    if tokenizer.encode([probe]) != [ids[first:stop]]:
        raise unsupported
    return tokenizer


def from_pretrained(name: str) -> Any:
    if "://" in name:
        raise ConfigError(f"--model is {redact(name)}, but must be a folder or a name on the Hub; download it first")
    name = os.path.expanduser(name)
    if not os.path.isdir(name) and (name.startswith(("/", ".")) or os.path.exists(name)):
        raise ConfigError(f"--model {name} is not a folder; give one that save_pretrained wrote, or a Hub name")
    own = find_tokenizer(name, ConfigError)
    if own is None:
        raise ConfigError(f"--model {name} has no tokenizer; save one there with save_pretrained")
    if fault := randomness(own):
        raise ConfigError(f"the tokenizer of --model {name} {fault}")
    return own
