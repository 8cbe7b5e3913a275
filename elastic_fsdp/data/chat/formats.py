"""Recognises data for fine-tuning by its columns, and turns a row into an example."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from elastic_fsdp.data.chat.messages import Conversation, conversation, parsed
from elastic_fsdp.errors import DataError

IGNORED = -100
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Completion:
    """Plain text, which goes through no template."""

    prompt: str
    completion: str


@dataclass(frozen=True, eq=False)
class Encoded:
    ids: np.ndarray  # int32
    trained: np.ndarray  # For each id, whether it is a target.


Example = Conversation | Completion | Encoded


@dataclass(frozen=True)
class Format:
    name: str  # The column by which it is known.
    columns: tuple[str, ...]  # Those of the data that it reads.

    def read(self, row: Row) -> Example:
        """Give it all of a JSON row, which may have optional columns that the first lacked. Errors name no place."""
        try:
            return _KINDS[self.name].read(row)
        except RecursionError:
            raise DataError("the row is nested too deeply; mend or remove it") from None


def recognise(columns: Iterable[str]) -> Format | None:
    present = set(columns)
    for name, kind in _KINDS.items():
        if name in present and (not kind.partners or present.intersection(kind.partners)):
            return Format(name, tuple(column for column in (name, *kind.partners, *kind.optional) if column in present))
    return None


def _value(row: Row, column: str) -> Any:
    if row.get(column) is None:
        problem = "a null in column" if column in row else "no column"
        raise DataError(f"the row has {problem} {column!r}; mend or remove it")
    return row[column]


def _list(row: Row, column: str) -> list[Any]:
    value = parsed(_value(row, column), f"column {column!r}")
    if not isinstance(value, list):
        raise DataError(f"column {column!r} holds {value!r:.60}; give a list of messages, each with role and content")
    return value


def _string(row: Row, column: str, *, optional: bool = False) -> str:
    value = row.get(column) if optional else _value(row, column)
    if not isinstance(value, str | None):
        raise DataError(f"column {column!r} holds {value!r:.60}, which is not text; give a string")
    return value or ""


def _with_system(row: Row, messages: list[Any], first_trained: int = 0) -> Conversation:
    """A `system` column stands in for a system message that the conversation lacks."""
    found = conversation(messages, row, first_trained)
    system = _string(row, "system", optional=True)
    if system and found.messages[0]["role"] not in ("system", "developer"):
        found.messages.insert(0, {"role": "system", "content": system})
        found.trained.insert(0, False)
    return found


def _completion(row: Row) -> Example:
    prompt, completion = _value(row, "prompt"), _value(row, "completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return Completion(prompt, completion)
    if not isinstance(prompt, list) or not isinstance(completion, list):
        raise DataError(
            f"'prompt' is {prompt!r:.40} and 'completion' is {completion!r:.40}; make both strings, or both lists of "
            "messages"
        )
    return _with_system(row, prompt + completion, len(prompt))


def _instruction(row: Row) -> Example:
    history = parsed(row.get("history"), "column 'history'") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError(f"column 'history' holds {history!r:.60}; give a list of [instruction, answer] pairs")
    parts = [_string(row, "instruction"), *(_string(row, column, optional=True) for column in ("input", "context"))]
    answer = _string(row, "response" if row.get("output") is None and "response" in row else "output")
    messages = [
        {"role": role, "content": content}
        for pair in [*history, ["\n\n".join(filter(None, parts)), answer]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _with_system(row, messages)


def _integers(row: Row, column: str, length: int | None = None) -> np.ndarray:
    value = _value(row, column)
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind == "f" and (np.abs(array) < 2**53).all() and (array % 1 == 0).all():  # As pandas writes them.
        array = array.astype(np.int64)
    if array.ndim != 1 or array.dtype.kind not in "iub" or not array.size:
        raise DataError(f"column {column!r} holds {value!r:.60}; give a list of whole numbers")
    if length not in (None, len(array)):
        raise DataError(f"column {column!r} has {len(array)} values and 'input_ids' {length}; give one for each id")
    return array


def _labelled(row: Row) -> Example:
    ids = _integers(row, "input_ids")
    if ids.min() < 0 or ids.max() > np.iinfo(np.int32).max:
        raise DataError(f"column 'input_ids' has {ids.min() if ids.min() < 0 else ids.max()}, which is no id; mend it")
    trained = np.ones(len(ids), bool)
    if "labels" in row:
        labels = _integers(row, "labels", len(ids))
        trained = labels != IGNORED
        if len(other := np.flatnonzero(trained & (labels != ids))):
            raise DataError(
                f"label {other[0] + 1} is {labels[other[0]]}, but its id is {ids[other[0]]}; make each label its own "
                f"id or {IGNORED}, and do not shift them, which training does"
            )
    else:
        for column in [column for column in _MASKS if column in row] or ["labels"]:
            trained &= _integers(row, column, len(ids)) != 0
    if row.get("attention_mask") is not None:
        kept = np.flatnonzero(_integers(row, "attention_mask", len(ids)))
        if not len(kept) or kept[-1] - kept[0] >= len(kept):
            raise DataError("'attention_mask' hides more than padding at the ends; remove the hidden ids, or the row")
        ids, trained = ids[kept], trained[kept]
    return Encoded(ids.astype(np.int32), trained)


class _Kind(NamedTuple):
    read: Callable[[Row], Example]
    partners: tuple[str, ...]  # Columns of which one must be there too.
    optional: tuple[str, ...]


_MASKS = ("completion_mask", "assistant_masks")  # What TRL stores in place of labels.
_EXTRAS = ("system", "tools", "functions", "chat_template_kwargs")
_KINDS = {  # The first that fits is taken.
    "input_ids": _Kind(_labelled, ("labels", *_MASKS), ("attention_mask",)),
    "messages": _Kind(lambda row: _with_system(row, _list(row, "messages")), (), _EXTRAS),
    "conversations": _Kind(lambda row: _with_system(row, _list(row, "conversations")), (), _EXTRAS),
    "prompt": _Kind(_completion, ("completion",), _EXTRAS),
    "instruction": _Kind(_instruction, ("output", "response"), ("input", "context", "history", *_EXTRAS)),
}
