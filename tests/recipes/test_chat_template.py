"""--chat-template, and where the trained model stops."""

import pytest

from elastic_fsdp.data.pretrained import chat_template
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.recipes import huggingface
from tests.support.chat_models import TEMPLATE, chat, save_chat_model, write_rows

transformers = pytest.importorskip("transformers")
LINES = TEMPLATE.replace("{% if", "\n{% if")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("base"), None)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_as_an_editor_saves_it_or_another_model_gives_the_template(tmp_path, encoding, newline):
    (tmp_path / "a.jinja").write_text(LINES, encoding, newline=newline)
    assert chat_template(str(tmp_path / "a.jinja")) == LINES == chat_template(save_chat_model(tmp_path / "chat", LINES))


def test_what_is_no_template_is_refused(base, tmp_path):
    for name, data in {"empty.jinja": b"", "wide.jinja": TEMPLATE.encode("utf-16"), "a.json": b'["messages"]'}.items():
        (tmp_path / name).write_bytes(data)
    for given, words in {
        "absent.jinja": "is not a local file",
        TEMPLATE: "is not a local file",
        base: "has no chat template",
        tmp_path / "empty.jinja": "never uses `messages`",
        tmp_path / "wide.jinja": "in UTF-8",
        tmp_path / "a.json": "the folder of this file",
    }.items():
        with pytest.raises(ConfigError, match=words):
            chat_template(str(given))


@pytest.mark.parametrize("end", ["<|system|>", "<|system|>\n", "END"])
def test_a_base_model_that_is_taught_to_chat_stops_at_the_end_of_its_turn(base, tmp_path, caplog, end):
    (tmp_path / "a.jinja").write_text(template := TEMPLATE.replace("</s>", f"{{{{ {end!r} }}}}"))
    data = write_rows(tmp_path / "a.jsonl", [chat("Which?", "This.")])
    recipe = huggingface(model=base, chat_template=tmp_path / "a.jinja", data=data)
    model, tokenizer = recipe.model(), transformers.AutoTokenizer.from_pretrained(base)
    targets = recipe.data()[0]["targets"]
    assert tokenizer.decode(targets[targets >= 0]).strip() == f"This.{end}".strip()
    assert model.export_origin.chat_template == template
    stops = 2 if end == "END" else [tokenizer.convert_tokens_to_ids("<|system|>"), 2]
    assert model.generation_config.eos_token_id == stops
    assert ("will not stop there" in caplog.text) == (end == "END")
