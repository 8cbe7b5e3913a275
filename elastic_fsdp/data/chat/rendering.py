"""A chat template's text for a conversation, which is given to it in the form that it understands."""

import datetime
import functools
import inspect
import json
import logging
import re
from collections.abc import Callable
from typing import Any

from elastic_fsdp.data.chat.messages import REASONING, Message
from elastic_fsdp.errors import DataError

OTHER_TEMPLATE = "give another template with --chat-template (a .jinja file, or a model whose template to take)"
USER: Message = {"role": "user", "content": "Question"}
ASSISTANT: Message = {"role": "assistant", "content": "Answer"}

_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "look_up", "arguments": {"city": "Uppsala"}}}
_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "Looks up.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Which."}}},
    },
}
_MARK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_log = logging.getLogger("elastic_fsdp")


class Template:
    """Templates are other people's code, so they run only in `apply_chat_template`, which has a sandbox."""

    def __init__(self, tokenizer: Any, source: str, date: datetime.date) -> None:
        self.tokenizer = tokenizer
        self.has_marks = bool(_MARK.search(_COMMENT.sub("", source)))
        self._warned: set[str] = set()
        arguments = inspect.signature(type(tokenizer).apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations"} - {"documents"}
        # A template's arguments can only be data, so the clock is replaced by a macro.
        self._dated = _with_date(source, date)
        self._changes: list[Callable[[Message], Message]] = [] if "developer" in source else [_developer_as_system]
        self._adopt([[], [_content_as_parts]], [USER, ASSISTANT], None, ASSISTANT["content"])
        call = {"role": "assistant", "tool_calls": [_CALL]}
        ways = [[], [_empty_content], [_arguments_as_text], [_empty_content, _arguments_as_text]]
        self._adopt(ways, [USER, call], [_TOOL], "Uppsala")
        thought = {"reasoning_content": "Lund"}
        self._keeps_field = any(
            self._prints([USER, one | thought], tools, "Lund") for one, tools in ((ASSISTANT, None), (call, [_TOOL]))
        )
        self._keeps_block = self._prints([USER, ASSISTANT | {"content": "<think>Lund</think>Answer"}], None, "Lund")
        self.recall = functools.lru_cache(maxsize=256)(self._render_json)

    def apply(self, messages: list[Message], tools: Any, variables: dict[str, Any], **options: Any) -> Any:
        if reserved := self._reserved.intersection(variables):
            raise DataError(
                f"'chat_template_kwargs' sets {min(reserved)!r}, which is no template's variable; remove it"
            )
        for change in self._changes:
            messages = [change(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._dated, **options, **variables
            )
        except Exception as error:  # A template can raise anything.
            reason = " ".join(str(error).split())[:300]
            raise DataError(
                f"the chat template fails on this conversation ({type(error).__name__}: {reason}); mend the row, or "
                f"{OTHER_TEMPLATE}"
            ) from None

    def render(self, messages: list[Message], tools: Any, variables: dict[str, Any], prompt: bool = False) -> str:
        return self.apply(messages, tools, variables, tokenize=False, add_generation_prompt=prompt)

    def never_prints_reasoning_of(self, message: Message) -> bool:
        """Many templates drop that of earlier turns, on purpose. Some drop the last turn's too."""
        if not self._keeps_field and any(message.get(key) for key in REASONING):
            return True
        return not self._keeps_block and message["role"] == "assistant" and "</think>" in message.get("content", "")

    def warn(self, fault: str) -> None:
        if fault not in self._warned:
            self._warned.add(fault)
            _log.warning("the chat template %s; if that is not meant, %s", fault, OTHER_TEMPLATE)

    def _render_json(self, arguments: str) -> str:
        return self.render(*json.loads(arguments))

    def _adopt(self, ways: list[list[Any]], messages: list[Message], tools: Any, expected: str) -> None:
        """Keep the first of these lists of changes with which the template prints `expected`."""
        before = self._changes
        for changes in ways:
            self._changes = changes + before
            if self._prints(messages, tools, expected):
                return
        self._changes = before

    def _prints(self, messages: list[Message], tools: Any, expected: str) -> bool:
        """Whether the text has it, and not within the `repr` of a dict."""
        try:
            text = self.render(messages, tools, {})
        except DataError:
            return False
        return expected in text and f"': '{expected}'}}" not in text


def _with_date(source: str, date: datetime.date) -> str:
    if "strftime_now" not in source:
        return source
    midnight = datetime.datetime.combine(date, datetime.time(), datetime.UTC)
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)) - {"%s"})
    text = "format" + "".join(f".replace({code!r}, {midnight.strftime(code)!r})" for code in codes)
    # The environment drops the line end after a block.
    return f"{{% macro strftime_now(format) %}}{{{{ {text} }}}}{{% endmacro %}}\n{source}"


def _developer_as_system(message: Message) -> Message:
    return {**message, "role": "system"} if message["role"] == "developer" else message


def _content_as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]} if "content" in message else message


def _empty_content(message: Message) -> Message:
    return {"content": "", **message}


def _arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
        for call in message["tool_calls"]
        for function in [call["function"]]
    ]
    return {**message, "tool_calls": calls}
