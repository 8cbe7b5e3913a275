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
_THINKING = re.compile(r"\n?(</?[^<>\s]*think[^<>\s]*>|<[^<>\s]+>thought|\[/?THINK\])", re.IGNORECASE)


class Anchor(NamedTuple):
    message: int
    call: int  # Or _CONTENT.


class Turn(NamedTuple):
    """Characters of the text. What the assistant says in one message, or in a part that a tool's result ends."""

    message: int
    start: int
    stop: int


class Unclear(DataError):
    def __init__(self, message: int) -> None:
        super().__init__(
            f"the chat template does not show where the assistant's message {message + 1} begins and ends; put "
            f"{{% generation %}} and {{% endgeneration %}} around the assistant's text in it, or {OTHER_TEMPLATE}"
        )


class _Lost(DataError):
    """A short conversation is printed in a way that says nothing about the real one."""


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
        self.answer = self._tagged({**ASSISTANT, "content": ""}, Anchor(1, _CONTENT))

    def turns(self) -> Iterator[Turn]:
        places = self._locate([anchor for index in range(len(self.messages)) for anchor in self._anchors(index)])
        self._refuse_dropped(places)
        known = sorted((place, anchor) for anchor, place in places.items() if place is not None)
        runs = [list(run) for _, run in groupby(known, lambda item: item[1].message)]
        for number, run in enumerate(runs):
            place, anchor = run[-1]
            if self.messages[anchor.message]["role"] != "assistant":
                continue
            asked = number and runs[number - 1][-1][1].message >= len(self.system)
            last = number + 1 == len(runs)
            try:
                start = self._start(*runs[number - 1][-1], anchor.message) if asked else self._opening()
                stop = self._stop(place, anchor, last)
            except DataError:  # Also where the template takes the whole conversation, but not a short one.
                raise Unclear(anchor.message) from None
            if start > run[0][0] or (not last and stop > runs[number + 1][0][0]):
                raise Unclear(anchor.message)
            yield Turn(anchor.message, start, stop)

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
                elif "tool_calls" in message:
                    self.template.warn("leaves out text that the assistant says along with a tool call")
                elif message["content"].strip() or index >= len(self.system):
                    raise DataError(
                        f"the chat template leaves out message {index + 1}, of the role {message['role']!r}; remove "
                        f"it or join it to another, or {OTHER_TEMPLATE}"
                    )

    def _render(self, messages: list[Message], prompt: bool = False, tools: int | None = 1) -> list[str]:
        """The text before, between and after the tags in these messages. One of the tools is enough for most uses."""
        some = self.conversation.tools and self.conversation.tools[:tools]
        arguments = json.dumps([self.system + messages, some, self.conversation.variables, prompt], default=str)
        return self.tags.split(self.template.recall(arguments))[::3]

    def _after(self, messages: list[Message], prompt: bool = False) -> str:
        """What follows the tag in these messages."""
        _, *rest = self._render(messages, prompt)
        if not rest:
            raise _Lost
        return "".join(rest)

    def _window(self, anchor: Anchor) -> list[Message]:
        """A short conversation that ends as the real one does at this anchor, which is its message's last."""
        first = anchor.message
        while first and self.messages[first]["role"] == "tool":
            first -= 1
        head, *results = map(_outline, self.messages[first : anchor.message + 1])
        if "tool_calls" in head:  # A template may print its text before the calls, or after their results.
            head.pop("content" if results or anchor.call != _CONTENT else "tool_calls", None)
        window = [head, *results]
        window[-1] = self._tagged(window[-1], Anchor(0, anchor.call))
        return {"user": [], "assistant": [USER]}.get(head["role"], [USER, ASSISTANT]) + window

    def _headers(self, window: list[Message]) -> tuple[str, str, str]:
        """What follows the window: in a prompt, before an answer's text, and in either as far as it is a header."""
        prompt = self._after(window, prompt=True)
        parts = self._render([*window, self.answer, USER])
        if len(parts) < 3:
            raise _Lost
        lead = "".join(parts[1:-1])
        # Without a generation prompt that the answer goes on from, all before the answer's text is its header.
        real = lead.startswith(prompt) and not self._after(window).startswith(prompt)
        header = prompt if real else lead.rstrip(" ")
        thinking = _THINKING.search(header)
        return prompt, lead, header[: thinking.start() + thinking[0].startswith("\n")] if thinking else header

    def _start(self, place: int, previous: Anchor, index: int) -> int:
        window = self._window(previous)
        prompt, _, header = self._headers(window)
        shared = _shared(header, self.text, place)
        if shared == len(header):
            return self._past_prefill(prompt, header, place + shared)
        answer = _outline(self.messages[index])  # A tool call may have a header of its own. Nothing else may differ.
        if all(_shared(header, self._after([*window, answer, *more]), 0) != shared for more in ([], [USER])):
            raise _Lost
        return place + shared

    def _past_prefill(self, prompt: str, header: str, place: int) -> int:
        """A prompt may go on after the header, to open a block of reasoning that some turns lack."""
        prefill = prompt[len(header) :] if prompt.startswith(header) else ""
        if prefill.endswith(">\n") and self.text.startswith(prefill + "\n", place):
            prefill += "\n"  # The two line ends of an empty block are one token, which cannot follow that prompt.
        return place + len(prefill) * self.text.startswith(prefill, place)

    def _opening(self) -> int:
        """The start of a turn that no user has asked for. Its header is taken to end as an answer's does."""
        prompt, lead, header = self._headers([self._tagged(USER, Anchor(0, _CONTENT))])
        before, *rest = self._render([self.answer, USER], tools=None)
        before = before.removesuffix(lead[len(header) :])
        if not rest or not self.text.startswith(before):
            raise _Lost
        return self._past_prefill(prompt, header, len(before))

    def _stop(self, place: int, anchor: Anchor, last: bool) -> int:
        final, earlier = (self._after([USER, self.answer, *more]) for more in ([], [USER]))
        unasked = self._unasked_prompt(final, earlier)
        if last:
            if not final.strip():
                self.template.warn("puts no token after the last answer, so that answer does not teach where to stop")
            return len(self.text.removesuffix(unasked))
        ending = self._after(self._window(anchor)).removesuffix(unasked)
        stop = place + (shared := _shared(ending, self.text, place))
        found = self.control.match(self.text, stop)
        if not found or final[: _shared(final, earlier, 0)].strip():
            return stop
        if not final.strip():  # No turn has an end of its own, so the model stops at the next role's token.
            return found.end()
        # The last turn ends with another token than earlier ones. A token right before the user's text is a header.
        if shared == len(ending) or earlier.removeprefix(found[0]).lstrip().startswith(USER["content"]):
            return stop
        return found.end() + self.text.startswith("\n", found.end())

    def _unasked_prompt(self, final: str, earlier: str) -> str:
        """Some templates always end with the assistant's header. `final` and `earlier` follow an answer's text."""
        question = [self._tagged(USER, Anchor(0, _CONTENT))]
        ending, rest = self._after(question), final[_shared(final, earlier, 0) :]
        if not rest.strip() or not ending.endswith(rest):
            return ""
        if not self._after([*question, ASSISTANT]).startswith(ending):
            return ""
        if not (closer := self.control.match(final)):
            raise _Lost
        return final[closer.end() :].lstrip("\n")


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
