"""Turns examples into token ids, and says which of them are trained."""

import datetime
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from elastic_fsdp.data.chat.formats import Completion, Encoded, Example
from elastic_fsdp.data.chat.messages import Conversation
from elastic_fsdp.data.chat.rendering import OTHER_TEMPLATE, Template
from elastic_fsdp.data.chat.turns import Unclear, find_turns
from elastic_fsdp.errors import DataError

MAX_CHARACTERS = 8_000_000  # Of one example. A tokenizer takes about a hundred bytes for each.
_BATCH_CHARACTERS = 1 << 19


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, of which the assistant's are trained, with the end of each turn.

    Args:
        tokenizer: One of transformers.
        template: Jinja source, in place of the tokenizer's own.
        date: What a template gets as today's date, as YYYY-MM-DD. By default the day on which this is made.
    """

    def __init__(self, tokenizer: Any, template: str | None = None, date: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self.date = date or datetime.date.today().isoformat()
        self._templates: dict[str, Template] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return ChatEncoder, (self.tokenizer, self.template, self.date)

    @property
    def has_template(self) -> bool:
        return bool(self.template or self.tokenizer.chat_template)

    @property
    def prints_date(self) -> bool:
        return "strftime_now" in str(self.template or self.tokenizer.chat_template)

    @property
    def digest(self) -> str:
        """Of the template, or of the tokenizer's several. It leaves out the date and the vocabulary."""
        source = json.dumps(self.template or self.tokenizer.chat_template, sort_keys=True)
        return hashlib.blake2b(source.encode(), digest_size=8).hexdigest()

    def on(self, date: str) -> "ChatEncoder":
        return ChatEncoder(self.tokenizer, self.template, date)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        """The tokenizer works on many conversations at once, on all cores. An error does not say which is at fault."""
        texts = [self._render(each) for each in examples if isinstance(each, Conversation)]
        tokenized = zip(texts, chain.from_iterable(map(self._with_offsets, _batches(texts))), strict=True)
        encoded = []
        for example in examples:
            if isinstance(example, Conversation):
                text, (ids, offsets) = next(tokenized)
                example = self._conversation(example, text, ids, offsets)
            elif isinstance(example, Completion):
                example = self._completion(example)
            encoded.append(example)
        return encoded

    def _completion(self, example: Completion) -> Encoded:
        end = self.tokenizer.eos_token
        if end is None:
            raise DataError("the tokenizer has no end-of-text token to end a completion with; give one that has")
        text = example.prompt + example.completion + ("" if example.completion.endswith(end) else end)
        ids, prompt = self._tokenize([text, example.prompt])["input_ids"]
        shared = next((at for at, pair in enumerate(zip(prompt, ids, strict=False)) if pair[0] != pair[1]), len(prompt))
        return Encoded(np.array(ids, np.int32), np.arange(len(ids)) >= shared)

    def _render(self, conversation: Conversation) -> str:
        template = self._template(conversation.tools)
        text = template.render(conversation.messages, conversation.tools, conversation.variables)
        if conversation.tools and not _prints_tools(template, conversation, text):
            raise DataError(f"the chat template leaves out 'tools'; remove that column, or {OTHER_TEMPLATE}")
        if any(map(template.never_prints_reasoning_of, conversation.messages)):
            template.warn("leaves out the reasoning that the messages have")
        return text

    def _with_offsets(self, texts: list[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        encoded = self._tokenize(texts, add_special_tokens=False, return_offsets_mapping=True)
        for ids, offsets in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            yield np.array(ids, np.int32), np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2)

    def _conversation(self, conversation: Conversation, text: str, ids: np.ndarray, offsets: np.ndarray) -> Encoded:
        template = self._template(conversation.tools)
        trained = self._mask(template, conversation, text, offsets)
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            given = conversation.messages, conversation.tools, conversation.variables
            return self._sanitized(Encoded(ids, trained), template.apply(*given, return_dict=False))
        return Encoded(ids, trained)

    def _mask(self, template: Template, conversation: Conversation, text: str, offsets: np.ndarray) -> np.ndarray:
        """A template's marks can only narrow a turn, since some take in its header, and some leave out its end."""
        starts, stops = offsets.T
        marked = np.ones(len(offsets), bool)
        if template.has_marks:
            given = conversation.messages, conversation.tools, conversation.variables
            marked = np.array(template.apply(*given, return_assistant_tokens_mask=True)["assistant_masks"], bool)
        try:
            turns = find_turns(template, conversation, text, self._control)
        except Unclear:
            whole = conversation.trained == [message["role"] == "assistant" for message in conversation.messages]
            ends = stops[marked & ~np.append(marked[1:], False)]
            closed = (self._last_control.search(text[max(0, end - 100) : end]) for end in ends)
            if template.has_marks and whole and len(ends) and all(closed):
                return marked
            raise
        trained = np.zeros(len(offsets), bool)
        for turn in turns:
            first, stop = np.searchsorted(stops, turn.start, "right"), np.searchsorted(starts, turn.stop)
            if conversation.trained[turn.message] and len(inside := first + np.flatnonzero(marked[first:stop])):
                trained[inside] = True
                trained[inside[-1] + 1 : stop] = bool(text[stops[inside[-1]] : turn.stop].strip())
        return trained

    def _sanitized(self, plain: Encoded, ids: list[int]) -> Encoded:
        """Carry the mask over to `ids`, in which the control tokens that the content spells are ordinary text."""
        trained: list[bool] = []
        for token, flag in zip(plain.ids.tolist(), plain.trained.tolist(), strict=True):
            at, width = len(trained), 1
            if ids[at : at + 1] != [token]:
                spelled = self.tokenizer.decode([token])
                width = next((n for n in range(1, 200) if self.tokenizer.decode(ids[at : at + n]) == spelled), len(ids))
            trained += [flag] * width
        if len(trained) != len(ids):
            raise DataError("the content spells a control token, after which no mask can be found; remove that token")
        return Encoded(np.array(ids, np.int32), np.array(trained, bool))

    def _tokenize(self, texts: list[str], **options: Any) -> Any:
        if (length := max(map(len, texts))) > MAX_CHARACTERS:
            raise DataError(f"the text has {length:,} characters, past the limit of {MAX_CHARACTERS:,}; shorten it")
        try:
            "".join(texts).encode()
        except UnicodeError:  # JSON can spell half of a surrogate pair.
            raise DataError("the text is not valid Unicode; mend or remove the row") from None
        return self.tokenizer(texts, return_attention_mask=False, verbose=False, **options)

    def _template(self, tools: Any) -> Template:
        if not self.has_template:
            raise DataError(
                "the row is a conversation, but the tokenizer has no chat template; give one with --chat-template (a "
                ".jinja file, or a model whose template to take)"
            )
        if not getattr(self.tokenizer, "is_fast", False):
            raise DataError(
                f"the tokenizer, a {type(self.tokenizer).__name__}, does not say where its tokens lie in a text, so a "
                "conversation cannot be masked; give one with a tokenizer.json, or the columns input_ids and labels"
            )
        try:
            source = self.template or self.tokenizer.get_chat_template(None, tools)
        except ValueError:
            raise DataError(f"the tokenizer has several chat templates and no default; {OTHER_TEMPLATE}") from None
        if source not in self._templates:
            self._templates[source] = Template(self.tokenizer, source, datetime.date.fromisoformat(self.date))
        return self._templates[source]

    @cached_property
    def _control(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})")

    @cached_property
    def _last_control(self) -> re.Pattern[str]:
        return re.compile(rf"{self._control.pattern}\s*\Z")


def _batches(texts: list[str]) -> Iterator[list[str]]:
    first = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += len(text)
        if characters >= _BATCH_CHARACTERS or stop == len(texts):
            yield texts[first:stop]
            first, characters = stop, 0


def _prints_tools(template: Template, conversation: Conversation, text: str) -> bool:
    try:
        return template.render(conversation.messages, None, conversation.variables) != text
    except DataError:  # It cannot do without them.
        return True
