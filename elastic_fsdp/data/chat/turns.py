"""Finds the assistant's turns in a conversation's text, whatever the template.

The conversation is rendered once more, with a tag after each message's content and each tool call's name. That gives
*anchors*: places in the real text that no content can imitate. A turn starts where the generation prompt would end
after the anchor before it, and stops where the text would end after its own last anchor. Those two come from renderings
of a few messages, so the work is linear, and the template may rewrite earlier turns as it likes.
"""

import json
import os
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from elastic_fsdp.data.chat.messages import REASONING, Conversation, Message
from elastic_fsdp.data.chat.rendering import ASSISTANT, OTHER_TEMPLATE, USER, Template
from elastic_fsdp.errors import DataError

_CONTENT = -1
_UNIT = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]|\w+|.", re.DOTALL)  # `<think>` shares nothing with `<tool>`.


class Anchor(NamedTuple):
    message: int
    call: int  # Or _CONTENT.


class Turn(NamedTuple):
    """Characters of the text. What the assistant says in one message, or in a part that a tool's result ends."""

    message: int
    start: int
    stop: int
    limit: int  # The next message's anchor.


class Unclear(DataError):
    def __init__(self, message: int) -> None:
        super().__init__(
            f"the chat template does not show where the assistant's message {message + 1} begins and ends; put "
            f"{{% generation %}} and {{% endgeneration %}} around the assistant's text in it, or {OTHER_TEMPLATE}"
        )


def find_turns(template: Template, conversation: Conversation, text: str, control: re.Pattern[str]) -> list[Turn]:
    """`text` is the conversation's, and `control` matches the tokenizer's added tokens."""
    return list(_Search(template, conversation, text, control).turns())


class _Search:
    def __init__(self, template: Template, conversation: Conversation, text: str, control: re.Pattern[str]) -> None:
        self.template, self.conversation, self.text, self.control = template, conversation, text, control
        self.messages = conversation.messages
        self.tag = "zqj"
        while self.tag in text:
            self.tag += f"{len(self.tag)}{self.tag}"
        self.tags = re.compile(rf"{self.tag}(\d+)x(\d+)z")
        self.system = [message for message in self.messages[:1] if message["role"] in ("system", "developer")]
        self.windows: dict[str, str] = {}

    def turns(self) -> Iterator[Turn]:
        places = self._locate([anchor for index in range(len(self.messages)) for anchor in self._anchors(index)])
        self._refuse_dropped(places)
        known = sorted((place, anchor) for anchor, place in places.items() if place is not None)
        runs = [list(run) for _, run in groupby(known, lambda item: item[1].message)]
        for number, run in enumerate(runs):
            place, anchor = run[-1]
            if self.messages[anchor.message]["role"] != "assistant":
                continue
            start = self._start(anchor.message, *runs[number - 1][-1]) if number else None
            start = self._opening(anchor.message) if start is None else start
            last = number + 1 == len(runs)
            limit = len(self.text) if last else runs[number + 1][0][0]
            stop = limit if last else self._stop(place, anchor)
            if stop > limit or start > stop:
                raise Unclear(anchor.message)
            yield Turn(anchor.message, start, stop, limit)

    def _anchors(self, index: int) -> list[Anchor]:
        message = self.messages[index]
        calls = [Anchor(index, call) for call in range(len(message.get("tool_calls", ())))]
        return calls if calls and not message.get("content", "").strip() else [Anchor(index, _CONTENT), *calls]

    def _tagged(self, message: Message, anchor: Anchor) -> Message:
        tag = f"{self.tag}{anchor.message}x{anchor.call + 1}z"
        if anchor.call == _CONTENT:  # Before trailing blanks, which the template may trim.
            kept = message["content"].rstrip()
            return {**message, "content": kept + tag + message["content"][len(kept) :]}
        calls = list(message["tool_calls"])
        function = calls[anchor.call]["function"]
        calls[anchor.call] = {**calls[anchor.call], "function": {**function, "name": function["name"] + tag}}
        return {**message, "tool_calls": calls}

    def _untagged(self, tagged: str) -> tuple[str, dict[Anchor, int | None]]:
        places: dict[Anchor, int | None] = {}
        removed = 0
        for found in self.tags.finditer(tagged):
            places.setdefault(Anchor(int(found[1]), int(found[2]) - 1), found.start() - removed)
            removed += len(found[0])
        return self.tags.sub("", tagged), places

    def _locate(self, anchors: list[Anchor]) -> dict[Anchor, int | None]:
        """Leaves out those that the template drops. One that is printed but cannot be placed gets None."""
        messages = list(self.messages)
        for anchor in anchors:
            messages[anchor.message] = self._tagged(messages[anchor.message], anchor)
        text, places = self._untagged(
            self.template.render(messages, self.conversation.tools, self.conversation.variables)
        )
        if text == self.text:
            return places
        if len(anchors) > 1:  # The template looks at some content, so that a tag changes what it prints.
            return self._locate(anchors[: len(anchors) // 2]) | self._locate(anchors[len(anchors) // 2 :])
        for anchor, place in places.items():
            if self.text.endswith(text[place:]):
                places[anchor] = len(self.text) - len(text[place:])
            elif not self.text.startswith(text[:place]):
                places[anchor] = None
        return places

    def _refuse_dropped(self, places: dict[Anchor, int | None]) -> None:
        for index, message in enumerate(self.messages):
            for anchor in self._anchors(index):
                if anchor in places:
                    if places[anchor] is None and index >= len(self.system):
                        raise Unclear(index)
                elif anchor.call != _CONTENT:
                    raise DataError(
                        f"the chat template leaves out tool call {anchor.call + 1} of message {index + 1}; remove it, "
                        f"or {OTHER_TEMPLATE}"
                    )
                elif "tool_calls" not in message and (message["content"].strip() or index >= len(self.system)):
                    raise DataError(
                        f"the chat template leaves out message {index + 1}, of the role {message['role']!r}; remove "
                        f"it or join it to another, or {OTHER_TEMPLATE}"
                    )

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        tools = self.conversation.tools and self.conversation.tools[:1]
        return self.template.recall(json.dumps([self.system + messages, tools, self.conversation.variables, prompt]))

    def _window(self, anchor: Anchor) -> list[Message]:
        """A short conversation that ends as the real one does at this anchor's message."""
        first = anchor.message
        while first and self.messages[first]["role"] == "tool":
            first -= 1
        window = [_outline(message) for message in self.messages[first : anchor.message + 1]]
        window[-1] = self._tagged(window[-1], Anchor(0, anchor.call))
        return {"user": [], "assistant": [USER]}.get(window[0]["role"], [USER, ASSISTANT, USER]) + window

    def _after(self, messages: list[Message], index: int, prompt: bool = False) -> str:
        """What follows the one tag in these messages."""
        _, *rest = self.tags.split(self._render(messages, prompt))
        if not rest:
            raise Unclear(index)
        return "".join(rest[2::3])

    def _opening(self, index: int) -> int:
        """The start of a turn that no user has asked for."""
        tagged = self._tagged({**ASSISTANT, "content": ""}, Anchor(0, _CONTENT))
        before, *rest = self.tags.split(self._render([tagged, USER]))
        if not rest or not self.text.startswith(before.rstrip()):
            raise Unclear(index)
        return _shared(before, self.text, 0)

    def _start(self, index: int, place: int, previous: Anchor) -> int | None:
        if previous.message < len(self.system):
            return None
        window = self._window(previous)
        prompt = self._after(window, index, prompt=True)
        shared = _shared(prompt, self.text, place)
        if shared < len(prompt):  # It may open a block of reasoning that this turn lacks, but nothing else may differ.
            answer = _outline(self.messages[index])
            usual = (self._after([*window, answer, *more], index) for more in ([], [USER]))
            if all(_shared(prompt, text, 0) != shared for text in usual):
                raise Unclear(index)
        return place + shared

    def _stop(self, place: int, anchor: Anchor) -> int:
        ending = self._after(self._window(anchor), anchor.message)
        stop = place + (shared := _shared(ending, self.text, place))
        plain = [USER, self._tagged(ASSISTANT, Anchor(0, _CONTENT))]
        last, earlier = self._after(plain, anchor.message), self._after([*plain, USER], anchor.message)
        # The last turn may end with another token than earlier ones, or the next role's token be what ends a turn.
        unclosed = not last[: _shared(last, earlier, 0)].strip() and (shared < len(ending) or not last.strip())
        if unclosed and (found := self.control.match(self.text, stop)):
            return found.end() + (bool(last.strip()) and self.text.startswith("\n", found.end()))
        return stop


def _outline(message: Message) -> Message:
    """The message with a word for its text, so that most conversations need the same few renderings."""
    outline = {**message, **{key: "Thought" for key in REASONING if message.get(key)}}
    if kept := message.get("content", "").rstrip():
        outline["content"] = "Text" + message["content"][len(kept) :]
    return outline


def _shared(expected: str, text: str, place: int) -> int:
    """How many characters of `expected` the text has at this place, in whole words and tags."""
    if text.startswith(expected, place):
        return len(expected)
    same = len(os.path.commonprefix([expected, text[place : place + len(expected)]]))  # noqa: RUF071
    return next(unit.start() for unit in _UNIT.finditer(expected) if unit.end() > same)
