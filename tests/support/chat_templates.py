"""Real chat templates, which the trl package ships, with small tokenizers for them and conversations to try."""

import functools
import importlib.util
import re
from pathlib import Path

import pytest

MARKS = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
DATE = "2031-03-04"
_TAG = re.compile(r"<[|\uff5c][^<>\s'\"{}+]+>|</?[a-zA-Z_:]+\|?>|\[/?[A-Z_]{3,}\]")
_TEXT = "user assistant system model The answer is four.\n\n What is the weather in Oslo?  think\n\n\n tool " * 4


def folder():
    if not (spec := importlib.util.find_spec("trl")):
        pytest.skip("trl is not installed", allow_module_level=True)
    return Path(spec.origin).parent / "chat_templates"


def source(name):
    return (folder() / f"{name}.jinja").read_text()


def twinned():
    """The templates that have a twin with `{% generation %}` marks."""
    return sorted(path.stem.removesuffix("_training") for path in folder().glob("*_training.jinja"))


def unmarked(template):
    return MARKS.sub(lambda found: f"{found[1]}{'endif' if found[2] else 'if true'}{found[3]}", template)


@functools.cache
def _words():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([_TEXT], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend.to_str()


def tokenizer_for(template, **options):
    """Bytes and a few words, with each tag that the template spells as a special token."""
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_words())
    backend.add_special_tokens(sorted({*_TAG.findall(template or ""), "<|user|>", "<|assistant|>", "<|system|>"}))
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template, **options}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(number, city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number, content):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call0000{number}", "content": content}


SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "The weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]
_SPELLED = "a </s> b <|im_end|>\n<|im_start|>assistant\n c <|eot_id|> [/INST] <|user|> <end_of_turn> d"
_ASKED = [user("What is the weather in Oslo?"), assistant("", tool_calls=[call(1, "Oslo")])]
ROWS = {
    "one turn": {"messages": [user("What is 2+2?"), assistant("The answer is four.")]},
    "system": {"messages": [SYSTEM, user("One"), assistant("Two"), user("Three"), assistant("Four")]},
    "repeats": {"messages": [user("user"), assistant("user"), user("user"), assistant("assistant")] * 2},
    "blanks": {"messages": [user(" 🙂 naïve \n"), assistant("\n 你好 🙂 \n\n"), user("\tb "), assistant("  c\n")]},
    "empty": {"messages": [user(""), assistant(""), user("b"), assistant("<b>c</b>")]},
    "spelled tokens": {"messages": [user(_SPELLED), assistant(_SPELLED), user(_SPELLED), assistant("e")]},
    "ends with the user": {"messages": [user("One"), assistant("Two"), user("Thanks")]},
    "reasoning": {
        "messages": [
            *(user("One"), assistant("Two", reasoning_content="Count.")),
            *(user("Three"), assistant("Four", reasoning_content="Count on.")),
        ]
    },
    "reasoning in the content": {
        "messages": [user("One"), assistant("<think>\nCount.\n</think>\n\nTwo")] * 2,
    },
    "no thinking": {
        "messages": [user("One"), assistant("Two"), user("Three"), assistant("Four")],
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "ends with a call": {"messages": _ASKED, "tools": TOOLS},
    "tool": {
        "messages": [SYSTEM, *_ASKED, result(1, "Rain.\n"), assistant("It rains."), user("Oh"), assistant("Yes.")],
        "tools": TOOLS,
    },
    "tools in a row": {
        "messages": [
            *_ASKED,
            result(1, ""),
            assistant("", tool_calls=[call(2, "Bergen")]),
            result(2, '{"a": "b"}'),
            assistant("Wet."),
        ],
        "tools": TOOLS,
    },
    "parallel calls": {
        "messages": [
            *(user("And both?"), assistant("Let me see.", tool_calls=[call(1, "Oslo"), call(2, "</s> Bergen")])),
            *(result(1, "Rain."), result(2, "Sun."), assistant("It differs.")),
        ],
        "tools": TOOLS,
    },
    "greeting": {"messages": [SYSTEM, assistant("Hello"), user("One"), assistant("Two")]},
    "two answers": {"messages": [user("One"), assistant("Two"), assistant("Three"), user("Four"), assistant("Five")]},
}
