"""A conversation as people store it, checked and brought into the form that transformers documents."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from elastic_fsdp.errors import DataError

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
REASONING = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # Content is a string, which only a message with tool calls may lack.
    trained: list[bool]  # For each message.
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # For the template.


def conversation(stored: Sequence[Any], row: Mapping[str, Any], first_trained: int = 0) -> Conversation:
    """The `stored` messages, with the tools and the template's variables that their `row` has."""
    # Arrow gives each struct the fields of all others, as nulls. Elsewhere a null argument is meant.
    padded = any(isinstance(one, dict) and one.get("tool_calls", ()) is None and _role(one) == "user" for one in stored)
    messages, trained = [], []
    for index, one in enumerate(stored):
        try:
            message, weight = _message(one, padded)
        except DataError as error:
            raise DataError(f"message {index + 1} {error}") from None
        messages.append(message)
        trained.append(message["role"] == "assistant" and weight and index >= first_trained)
    if not any(message["role"] == "assistant" for message in messages[first_trained:]):
        where = "completion" if first_trained else "conversation"
        raise DataError(f"the {where} has no message of the assistant, so nothing to learn; add one, or remove the row")
    tools = _tools(row, "tools", padded) or _tools(row, "functions", padded)  # The second is OpenAI's older name.
    return Conversation(messages, trained, tools, _variables(row.get("chat_template_kwargs")))


def parsed(value: Any, what: str) -> Any:
    """Nested columns are often stored as JSON in a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{what} holds {value!r:.60}, which is not JSON ({error}); mend or remove the row") from None


def _role(stored: Message) -> str | None:
    name = stored.get("role") or stored.get("from")
    return ROLES.get(name.strip().lower()) if isinstance(name, str) else None


def _message(stored: Any, padded: bool) -> tuple[Message, bool]:
    if not isinstance(stored, dict):
        raise DataError(f'is {stored!r:.60}; write it as {{"role": ..., "content": ...}}')
    role = _role(stored)
    message = {key: value for key, value in stored.items() if value is not None}
    name = message.pop("role", message.pop("from", None))
    if role is None:
        found = f"no role, only {sorted(message)!r:.80}" if name is None else f"the unknown role {name!r:.40}"
        raise DataError(f"has {found}; give it one of system, user, assistant and tool")
    content = message.pop("content", message.pop("value", None))
    calls = parsed(message.pop("tool_calls", message.pop("function_call", None)), "has tool_calls that")
    if name.strip().lower() == "function_call":
        calls, content = parsed(content, "is a function_call that"), None
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise DataError(f"has the weight {weight!r:.40}; give 1 to train on it, or 0 not to")
    for key in REASONING:
        if not isinstance(message.get(key, ""), str):
            raise DataError(f"has {key} {message[key]!r:.60}, which is not text; give a string")
    if message.get("tool_responses"):
        raise DataError("holds tool_responses; give each as a message of the role tool, after this one")
    message["role"] = role
    if calls:
        if role != "assistant":
            raise DataError(f"has tool calls and the role {name!r}; only the assistant can call tools")
        message["tool_calls"] = [_call(call, padded) for call in (calls if isinstance(calls, list) else [calls])]
    if content is not None:
        message["content"] = _text(content, role, padded)
    elif not calls:
        raise DataError("has no content; give it a string, or remove the message")
    return message, bool(weight)


def _text(content: Any, role: str, padded: bool) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(isinstance(part, dict) and "type" in part for part in content):
        kinds = [part["type"] for part in content if not isinstance(part.get("text"), str)]
        if not kinds:
            return "".join(part["text"] for part in content)
        if role != "tool" or any(str(kind).startswith(("image", "audio", "video", "input_")) for kind in kinds):
            raise DataError(f"has a part of type {kinds[0]!r:.40}, but only text can be trained on; remove that part")
    if role == "tool":
        return json.dumps(_without_nulls(content) if padded else content, ensure_ascii=False, default=str)
    raise DataError(f"has the content {content!r:.60}; give a string, or a list of parts of type text")


def _call(stored: Any, padded: bool) -> dict[str, Any]:
    function = (stored.get("function") or stored) if isinstance(stored, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise DataError(
            f'has the tool call {stored!r:.60}; write it as {{"function": {{"name": ..., "arguments": ...}}}}'
        )
    given = function.get("arguments")
    given = function.get("parameters") if given is None else given
    arguments = parsed(_without_nulls(given) if padded else given, f"calls {function['name']!r:.40}, and 'arguments'")
    if not isinstance(arguments, dict | None):
        raise DataError(f"calls {function['name']!r:.40} with {arguments!r:.60}; give the arguments as an object")
    try:
        json.dumps(arguments)
    except TypeError as error:  # Arrow takes some strings for dates, which a template would print as "<datetime>".
        raise DataError(
            f"calls {function['name']!r:.40} with no JSON ({error}); store the arguments as a string"
        ) from None
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}
    return call if stored.get("id") is None else {"id": stored["id"], **call}


def _tools(row: Mapping[str, Any], column: str, padded: bool) -> list[dict[str, Any]] | None:
    stored = row.get(column)
    tools = parsed(stored, f"column {column!r}")
    if not tools:
        return None
    schemas = []
    for given in tools if isinstance(tools, list) else [tools]:
        tool = parsed(given, f"column {column!r}")
        if not isinstance(tool, dict):
            raise DataError(f"column {column!r} holds {tool!r:.60}; give a list of JSON schemas, one for each tool")
        if not isinstance(stored, str) and not isinstance(given, str):
            tool = _without_nulls(tool, keep=() if padded else ("default", "const"))
        schemas.append(tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool})
    return schemas


def _variables(stored: Any) -> dict[str, Any]:
    variables = parsed(stored, "column 'chat_template_kwargs'") or {}
    if not isinstance(variables, dict):
        raise DataError(f"column 'chat_template_kwargs' holds {variables!r:.60}; give an object of names and values")
    return {key: value for key, value in variables.items() if value is not None}


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value
