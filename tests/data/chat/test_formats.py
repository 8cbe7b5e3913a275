"""Rows as people store them give the same examples as clean ones, or an error with the fix."""

import datetime
import json

import pyarrow as pa
import pytest

from elastic_fsdp.data.chat.formats import Completion, recognise
from elastic_fsdp.errors import DataError
from tests.support.chat_templates import ROWS, SYSTEM, TOOLS, assistant, call, user

Q, A = user("Q"), assistant("A")
FUNCTION = {"name": "weather", "arguments": {"city": "Oslo"}}
CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": '{"rain": true}'}


def read(row):
    return recognise(row).read(row)


def share(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.mark.parametrize(
    ("columns", "read_columns"),
    [
        ("id messages tools prompt", "messages tools"),
        ("system conversations", "conversations system"),
        ("completion prompt", "prompt completion"),
        ("text output input instruction", "instruction output input"),
        ("instruction context response category", "instruction response context"),
        ("messages input_ids attention_mask labels", "input_ids labels attention_mask"),
        ("messages input_ids", "messages"),
        ("input_ids attention_mask", None),
        ("prompt chosen rejected", None),
        ("instruction text", None),
    ],
)
def test_data_is_recognised_by_its_columns(columns, read_columns):
    found = recognise(columns.split())
    assert (found and " ".join(found.columns)) == read_columns


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": json.dumps([Q, A])}, [Q, A]),
        ({"messages": [user([{"type": "text", "text": t, "image": None} for t in "ab"]), A]}, [user("ab"), A]),
        ({"messages": [{**Q, "name": None, "tool_calls": None}, {**A, "tool_calls": []}], "tools": ""}, [Q, A]),
        ({"messages": [SYSTEM, Q, A], "system": "Other."}, [SYSTEM, Q, A]),
        ({"messages": [Q, assistant(None, tool_calls=[FUNCTION]), RESULT]}, [Q, CALLING, RESULT]),
        ({"messages": [Q, assistant(None, function_call={**FUNCTION, "arguments": '{"city":"Oslo"}'})]}, [Q, CALLING]),
        ({"messages": [Q, CALLING, {"role": "function", "content": {"rain": True}}]}, [Q, CALLING, RESULT]),
        ({"conversations": share(("human", "Q"), ("GPT", "A")), "system": "Be brief."}, [SYSTEM, Q, A]),
        ({"conversations": [Q, A], "system": None}, [Q, A]),
        ({"conversations": share(("user", "Q"), ("chatgpt", "A"), ("human", "Q"), ("bing", "A"))}, [Q, A] * 2),
        (
            {
                "conversations": share(
                    ("human", "Q"), ("function_call", json.dumps(FUNCTION)), ("observation", '{"rain": true}')
                )
            },
            [Q, CALLING, RESULT],
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, [Q, A]),
        ({"instruction": "Q", "context": "C", "response": "A"}, [user("Q\n\nC"), A]),
        (
            {"instruction": "Q", "input": "I", "output": "A", "system": "Be brief.", "history": [["Q", "A"]]},
            [SYSTEM, Q, A, user("Q\n\nI"), A],
        ),
    ],
)
def test_each_form_gives_the_clean_messages(row, messages):
    found = read(row)
    assert found.messages == messages
    assert found.trained == [message["role"] == "assistant" for message in messages]


def test_a_weight_of_0_and_a_prompt_are_not_trained():
    assert read({"messages": [Q, {**A, "weight": 0}, Q, {**A, "weight": 1.0}]}).trained == [False] * 3 + [True]
    assert read({"prompt": [Q, A, Q], "completion": [A], "system": "S"}).trained == [False] * 4 + [True]
    assert read({"prompt": "a", "completion": "b"}) == Completion("a", "b")


@pytest.mark.parametrize("tools", [json.dumps(TOOLS), [json.dumps(TOOLS[0])], [TOOLS[0]["function"]]])
def test_tools_may_be_json_or_bare_functions(tools):
    assert read({"messages": [Q, A], "tools": tools}).tools == TOOLS
    assert read({"messages": [Q, A], "functions": tools}).tools == TOOLS


def test_the_nulls_that_arrow_adds_are_dropped_and_a_null_argument_in_json_is_kept():
    other = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"type": "integer", "default": 1}}}}
    adding = assistant("", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}])
    rows = [
        {**ROWS["tool"], "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [Q, adding], "tools": [{"type": "function", "function": other}], "chat_template_kwargs": {"a": 1}},
    ]
    through_arrow = pa.Table.from_pylist(rows).to_pylist()
    assert through_arrow != rows
    assert list(map(read, through_arrow)) == list(map(read, rows))
    (kept,) = read({"messages": [Q, assistant("", tool_calls=[call(1, None)])]}).messages[1]["tool_calls"]
    assert kept["function"]["arguments"] == {"city": None}


@pytest.mark.parametrize(
    ("more", "ids", "trained"),
    [
        ({"labels": [-100, -100, 7, 0]}, [5, 6, 7, 0], [0, 0, 1, 1]),
        ({"labels": [-100.0, 6.0, 7.0, 0.0]}, [5, 6, 7, 0], [0, 1, 1, 1]),
        ({"labels": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}, [5, 6, 7], [1, 1, 1]),
        ({"labels": [-100, -100, 7, 0], "attention_mask": [0, 1, 1, 1]}, [6, 7, 0], [0, 1, 1]),
        ({"completion_mask": [0, 1, 1, 1], "assistant_masks": [0, 0, 1, 0]}, [5, 6, 7, 0], [0, 0, 1, 0]),
    ],
)
def test_labels_become_a_mask_and_padding_goes(more, ids, trained):
    found = read({"input_ids": [5, 6, 7, 0], **more})
    assert (found.ids.tolist(), found.trained.tolist()) == (ids, trained)


def calling(**function):
    return {"messages": [Q, assistant(None, tool_calls=[{"function": function}])]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": None}, "a null in column 'messages'"),
        ({"messages": "Hello"}, "'Hello', which is not JSON"),
        ({"messages": "[" * 100_000}, "not JSON"),
        ({"messages": {"role": ["user"]}}, "give a list of messages"),
        ({"messages": []}, "no message of the assistant"),
        ({"messages": [Q]}, "no message of the assistant"),
        ({"messages": ["Q", "A"]}, "message 1 is 'Q'"),
        ({"messages": [Q, {"role": "wizard", "content": "A"}]}, "message 2 has the unknown role 'wizard'; give it one"),
        ({"messages": [{"speaker": "user", "text": "Q"}]}, r"no role, only \['speaker', 'text'\]"),
        ({"messages": [Q, assistant(None)]}, "message 2 has no content"),
        ({"messages": [Q, assistant(4)]}, "has the content 4"),
        ({"messages": [user([{"type": "image_url", "image_url": "a.png"}]), A]}, "a part of type 'image_url'"),
        ({"messages": [Q, {**A, "weight": 0.5}]}, "the weight 0.5"),
        ({"messages": [Q, {**A, "thinking": ["a"]}]}, "has thinking"),
        ({"messages": [{**Q, "tool_calls": [FUNCTION]}, A]}, "only the assistant"),
        ({"messages": [Q, {**A, "tool_responses": [{"response": 1}]}]}, "a message of the role tool"),
        (calling(arguments={}), "has the tool call"),
        (calling(name="f", arguments="{'a': 1}"), "calls 'f'.*not JSON"),
        (calling(name="f", arguments=[1]), "as an object"),
        (calling(name="f", arguments={"day": datetime.date(2020, 1, 2)}), "store the arguments as a string"),
        ({"messages": [Q, A], "tools": [3]}, "a list of JSON schemas"),
        ({"messages": [Q, A], "chat_template_kwargs": [1]}, "an object of names"),
        ({"prompt": "Q", "completion": [A]}, "both strings, or both lists"),
        ({"prompt": [Q, A], "completion": [Q]}, "the completion has no message of the assistant"),
        ({"instruction": "Q", "output": 4}, "'output' holds 4"),
        ({"instruction": "Q", "output": "A", "history": ["a"]}, "pairs"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "label 1 is 6, but its id is 5.*do not shift"),
        ({"input_ids": [5, 6], "labels": [5]}, "one for each id"),
        ({"input_ids": [5, 6.5], "labels": [5, 6]}, "a list of whole numbers"),
        ({"input_ids": [5, 6], "labels": 1}, "a list of whole numbers"),
        ({"input_ids": [[5], [6, 7]], "labels": [5]}, "a list of whole numbers"),
        ({"input_ids": [5, 2**32], "labels": [5, -100]}, "no id"),
        ({"input_ids": [5, 6, 7], "labels": [5, 6, 7], "attention_mask": [1, 0, 1]}, "more than padding"),
    ],
)
def test_a_malformed_row_is_refused_with_the_cause(row, message):
    with pytest.raises(DataError, match=message):
        read(row)
