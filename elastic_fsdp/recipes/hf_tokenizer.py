"""The tokenizer of a model of transformers, and whether token files were made by it."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from elastic_fsdp.data.chat.formats import recognise
from elastic_fsdp.data.chat.template import ChatEncoder
from elastic_fsdp.data.pretrained import find_tokenizer, randomness
from elastic_fsdp.data.token_files.description import TokenizerIdentity, identify
from elastic_fsdp.errors import ConfigError, DataError, RecipeError
from elastic_fsdp.paths import anchor

_log = logging.getLogger("elastic_fsdp")


class Tokenizer:
    """A tokenizer as an encoder. It loads on first use, since token ids need none.

    Args:
        size: The model's number of embeddings.
        expected: What it must turn out to be.
    """

    def __init__(self, name: str, size: int = 0, expected: TokenizerIdentity | None = None) -> None:
        self.name = anchor(name) if os.path.exists(os.path.expanduser(name)) else name
        self.size = size
        self.expected = expected
        self.template: str | None = None  # Jinja source, in place of its own chat template.

    def __call__(self, texts: list[str], *, documents: bool) -> Sequence[np.ndarray]:
        encoded = self.loaded(texts, add_special_tokens=documents, return_attention_mask=False, verbose=False)
        rows = [np.array(ids, np.int32) for ids in encoded["input_ids"]]
        highest = max(row.max(initial=0) for row in rows)
        if highest >= self.size:
            raise RecipeError(
                f"the tokenizer of {self.name} gives the id {highest}, but the model has only {self.size} "
                "embeddings; raise its vocab_size, or call resize_token_embeddings and save the model again"
            )
        return rows

    @property
    def end(self) -> int | None:
        return self.loaded.eos_token_id

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template or self.loaded.chat_template)

    @cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.loaded, self.template)

    def turn_end(self) -> int | None:
        """The token with which the chat template ends an answer, at which generation must stop."""
        messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
        form = recognise(["messages"])
        assert form
        [encoded] = self.chat.encode([form.read({"messages": messages})])
        answer = encoded.ids[encoded.trained].tolist()
        last = next((token for token in reversed(answer) if self.loaded.decode([token]).strip()), None)
        if last in self.loaded.added_tokens_decoder:
            return last
        _log.warning(
            "the chat template ends an answer with %r, which is no special token of this tokenizer, so the trained "
            "model will not stop there; give a --chat-template that ends answers with its eos_token",
            self.loaded.decode(answer).rpartition("Answer")[2],
        )
        return None

    @cached_property
    def loaded(self) -> Any:
        if not self.name:
            raise ConfigError("the data has text, which needs a tokenizer; name one with --tokenizer")
        tokenizer = find_tokenizer(self.name, RecipeError)
        if tokenizer is None:
            raise RecipeError(f"{self.name} has no tokenizer; name one with --tokenizer, or give token ids as data")
        if self.expected and (found := identify(tokenizer)).digest != self.expected.digest:
            raise DataError(
                f"the token files were made by the tokenizer {self.expected}, but the model's is {found}; prepare "
                "them again with the model's, or for a model from scratch name theirs with --tokenizer"
            )
        if fault := randomness(tokenizer):
            _log.warning("a run on text cannot be repeated or resumed exactly: the tokenizer %s %s", self.name, fault)
        return tokenizer


def _of_token_files(identity: TokenizerIdentity, size: int) -> Tokenizer:
    """The tokenizer that token files name. It is loaded only for text beside them."""
    if identity.size > size:
        raise DataError(
            f"the token files were made by the tokenizer {identity}, but the model has only {size:,} embeddings; "
            "raise its vocab_size, or prepare them again with the model's tokenizer"
        )
    return Tokenizer(identity.name, size, identity)


def choose(given: str | None, model: str, size: int, files: TokenizerIdentity | None, *, trained: bool) -> Tokenizer:
    """The `given` tokenizer, or else the model's own, or else that of the token `files`."""
    tokenizer = Tokenizer(given or model, size, files)
    if files is None and not given:
        return tokenizer
    try:
        _ = tokenizer.loaded
    except RecipeError as error:
        if given or files is None:
            raise
        if trained:
            _log.warning("the token files are by %s, which cannot be compared with the model's: %s", files, error)
        return _of_token_files(files, size)
    return tokenizer


def without_model(given: str | None, size: int | None, files: TokenizerIdentity | None) -> tuple[Tokenizer, int | None]:
    """The `given` tokenizer or that of the token `files`, for a model that is made to fit it, and its end of text."""
    if given:
        tokenizer = Tokenizer(given, expected=files)
        identity = identify(tokenizer.loaded)
        if size and size < identity.size:
            raise ConfigError(f"--vocab-size {size} is too small for the tokenizer {identity}; leave it out")
        tokenizer.size = size or identity.size
        return tokenizer, identity.end
    if files:
        return _of_token_files(files, size or files.size), files.end
    if size is None:
        raise ConfigError("the data names no tokenizer; give --tokenizer, or for token ids --vocab-size")
    return Tokenizer("", size), None
