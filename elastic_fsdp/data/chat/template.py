"""Turns examples into token ids, and says which of them are trained."""

import datetime
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from elastic_fsdp.data.chat.formats import Completion, Encoded, Example
from elastic_fsdp.data.chat.messages import Conversation
from elastic_fsdp.data.chat.rendering import OTHER_TEMPLATE, Template
from elastic_fsdp.data.chat.turns import find_turns
from elastic_fsdp.errors import DataError

__all__ = ["BadExample", "ChatEncoder", "Encoded"]


class BadExample(DataError):
    """The example at this index of those given to `encode` cannot be used. The caller knows its file and line."""

    def __init__(self, message: str, index: int) -> None:
        super().__init__(message)
        self.index = index

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return BadExample, (str(self), self.index)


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

    def on(self, date: str) -> "ChatEncoder":
        return ChatEncoder(self.tokenizer, self.template, date)

    def encode(self, examples: Sequence[Example]) -> list[Encoded]:
        encoded = []
        for index, example in enumerate(examples):
            try:
                if isinstance(example, Conversation):
                    example = self._conversation(example)
                elif isinstance(example, Completion):
                    example = self._completion(example)
            except DataError as error:
                raise BadExample(str(error), index) from None
            encoded.append(example)
        return encoded

    def _completion(self, example: Completion) -> Encoded:
        end = self.tokenizer.eos_token
        if end is None:
            raise DataError("the tokenizer has no end-of-text token to end a completion with; give one that has")
        text = example.prompt + example.completion + ("" if example.completion.endswith(end) else end)
        ids, prompt = (self._tokenize(part)["input_ids"] for part in (text, example.prompt))
        shared = next((at for at, pair in enumerate(zip(prompt, ids, strict=False)) if pair[0] != pair[1]), len(prompt))
        return Encoded(np.array(ids, np.int32), np.arange(len(ids)) >= shared)

    def _conversation(self, conversation: Conversation) -> Encoded:
        template = self._template(conversation.tools)
        text = template.render(conversation.messages, conversation.tools, conversation.variables)
        turns = find_turns(template, conversation, text, self._control)
        if conversation.tools and text == template.render(conversation.messages, [], conversation.variables):
            raise DataError(f"the chat template leaves out 'tools'; remove that column, or {OTHER_TEMPLATE}")
        encoded = self._tokenize(text, add_special_tokens=False, return_offsets_mapping=True)
        starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for turn in turns:
            if conversation.trained[turn.message]:
                trained[np.searchsorted(stops, turn.start, "right") : np.searchsorted(starts, turn.stop)] = True
        return Encoded(np.array(encoded["input_ids"], np.int32), trained)

    def _tokenize(self, text: str, **options: Any) -> Any:
        try:
            text.encode()
        except UnicodeError:  # JSON can spell half of a surrogate pair.
            raise DataError("the text is not valid Unicode; mend or remove the row") from None
        return self.tokenizer(text, return_attention_mask=False, verbose=False, **options)

    def _template(self, tools: Any) -> Template:
        if not self.template and not self.tokenizer.chat_template:
            raise DataError(
                "the row is a conversation, but the tokenizer has no chat template; give one with --chat-template (a "
                ".jinja file, or a model whose template to take)"
            )
        source = self.template or self.tokenizer.get_chat_template(None, tools)
        if source not in self._templates:
            self._templates[source] = Template(self.tokenizer, source, datetime.date.fromisoformat(self.date))
        return self._templates[source]

    @cached_property
    def _control(self) -> re.Pattern[str]:
        tokens = sorted(filter(str.strip, self.tokenizer.get_added_vocab()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, tokens)) or '(?!)'})")
