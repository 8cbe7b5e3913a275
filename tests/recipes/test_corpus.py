"""The flags that say what the built-in recipes train and evaluate on."""

import json
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from elastic_fsdp.data import Mixture, terms, tokens
from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.flags import parse
from elastic_fsdp.recipes import gpt, gpt_model
from tests.support.files import json_lines, parquet, put
from tests.support.in_process import fit, of_kind
from tests.support.token_files import write_megatron

TINY = "--layers 1 --width 8 --heads 2 --seq-len 4"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Each sample begins with a token of its own: from 0 in web, and from 100 in code."""
    monkeypatch.chdir(tmp_path)
    write_megatron(tmp_path / "web" / "a", [[[n] * 4] for n in range(41)])
    write_rows("code/a.jsonl", range(100, 160))


def write_rows(name, numbers):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps({"input_ids": [n, 0]}) + "\n" for n in numbers))


def parsed(flags):
    return parse(shlex.split(f"--run run --steps 1 {TINY} {flags}"))[0]


def firsts(dataset):
    samples = (dataset[index] for index in range(len(dataset)))
    return [int((sample["input_ids"] if isinstance(sample, dict) else sample)[0]) for sample in samples]


def trained_on(recipe, **settings):
    """The samples of a job's steps, and its events."""
    seen = []

    def loss(model, batch):
        seen.extend(batch["input_ids"][:, 0].tolist() if model.training else ())
        return recipe.loss(model, batch)

    return seen, fit("run", replace(recipe, loss=loss), global_batch=4, micro_batch=4, loaders=0, **settings)


def test_each_source_gives_a_holdout_and_goes_on_under_its_name():
    recipe = parsed("--data web=web code=code --weights web=3 code=1")
    assert {name: firsts(held) for name, held in recipe.eval_data().items()} == {
        "web": [38, 39],
        "code": [157, 158, 159],
    }
    before, events = trained_on(recipe, steps=6)
    assert Counter(number >= 100 for number in before) == {False: 18, True: 6}
    assert of_kind(events, "evaluation", "metrics")[-1].keys() == {"eval/code/loss", "eval/web/loss"}
    after, _ = trained_on(parsed("--data web=web"), steps=11, allow_changes=("data",))
    assert sorted(number for number in before + after if number < 100) == list(range(38))


def test_stages_and_evaluation_sets_come_from_flags_or_a_file():
    Path("run.yaml").write_text(
        "data:\n  web: web\n  code: code\nweights: {web: 1}\nstages:\n  2k: {web: 1, code: 3}\n"
        "eval_data: {a: web, b: code}\n"
    )
    stages = json.dumps({0: {"web": 1}, "2e3": {"web": 1, "code": 3}})
    flags = f"--data web=web code=code --stages '{stages}' --eval-data a=web b=code"
    for recipe in (parsed("--config run.yaml"), parsed(flags)):
        data = recipe.data()
        assert data.stages == Mixture(data.sources, [(0, {"web": 1}), (2000, {"web": 1, "code": 3})]).stages
        for sets in (data.sources, recipe.eval_data()):
            assert sorted(map(len, sets.values())) == [40, 60]


@pytest.mark.parametrize("path", ["lang=en", "lang=en/*.jsonl", "lang=*/a.jsonl", "./lang=en/a.jsonl"])
def test_a_path_may_hold_an_equals_sign(path):
    write_rows("lang=en/a.jsonl", [7])
    for recipe in (gpt(data=path, eval_data=Path(path)), parsed(f"--data code --data {path} --eval-data={path}")):
        assert firsts(recipe.data()) == firsts(recipe.eval_data()) == [7]
    assert firsts(parsed(f"--data en={path}").data().sources["en"]) == [7]


def test_token_files_are_known_by_any_of_their_names_and_strays_are_not():
    np.arange(9, dtype="uint16").tofile("bare.bin")
    np.save("array.npy", np.arange(9))
    assert [len(parsed(f"--data {path}").data()) for path in ("web", "web/a", "web/a.bin", "'web/*'")] == [38] * 4
    assert (
        firsts(parsed("--data bare.bin --token-dtype uint16").data())
        == firsts(gpt(data="array.npy", seq_len=4).data())
        == [0, 4]
    )
    Path("bare.bin").rename("code/stray.bin")
    Path("code/a.jsonl").rename("code/tokens.json")
    assert len(gpt(data="code").data()) == 57


def test_an_id_beyond_the_vocabulary_is_named_when_the_recipe_is_made():
    write_megatron(Path("wide/a"), [[[1, 2, 300, 4, 5]]])
    with pytest.raises(DataError, match=r"a\.bin.* 300"):
        parsed("--data wide")


def test_a_new_run_keeps_blank_lines_and_encodes_its_text_once(monkeypatch):
    Path("a.txt").write_text("one\n\n \ntwo\n")
    encode, calls = gpt_model.Bytes.__call__, []
    monkeypatch.setattr(
        gpt_model.Bytes, "__call__", lambda *args, **options: calls.append(1) or encode(*args, **options)
    )
    recipe = gpt(data="a.txt", eval_data="a.txt")
    with terms.under(terms.Terms()):
        data, evaluation = recipe.data(), recipe.eval_data()
    assert len(calls) == 1
    assert bytes(data[0].tolist()) == bytes(evaluation[0].tolist()) == b"one\n\n \ntwo\n"
    with terms.under(terms.Terms(terms.FIRST_EDITION)):
        assert bytes(recipe.data()[0].tolist()) == bytes(recipe.eval_data()[0].tolist()) == b"one\ntwo\n"


@pytest.mark.parametrize(("data", "start"), [("code", 100), ("web", 0)])
def test_when_the_data_grows_the_holdout_moves_to_its_end_and_nothing_is_repeated(data, start):
    before, _ = trained_on(parsed(f"--data {data} --holdout 2"), steps=5)
    write_rows("code/b.jsonl", range(160, 166))
    write_megatron(Path("web/b"), [[[n] * 4] for n in range(40, 67)])
    after, _ = trained_on(parsed(f"--data {data} --holdout 2"), steps=16, allow_changes=("data",))
    assert sorted(before + after) == list(range(start, start + 64))


def test_files_that_are_added_before_the_holdout_leave_it_as_it_is():
    before, _ = trained_on(parsed("--data code"), steps=5)
    write_rows("code/0.jsonl", range(43))
    after, events = trained_on(parsed("--data code"), steps=25, allow_changes=["data"])
    assert any("evaluations may not compare" in event.message for event in events)
    assert sorted(before + after) == [*range(43), *range(100, 157)]


def test_a_bin_file_of_text_is_read_as_text_and_one_of_ids_asks_for_its_type():
    Path("text.bin").write_text("abcdefghi\n")
    np.arange(300, 900, dtype=np.uint16).tofile("ids.bin")
    assert firsts(gpt(data="text.bin", seq_len=4).data()) == list(b"aei")
    with pytest.raises(DataError, match="--token-dtype"):
        gpt(data="ids.bin", seq_len=4)


def test_text_is_still_the_data_of_a_folder_that_also_holds_its_tokens_or_an_index(caplog):
    Path("code/a.jsonl.idx").write_bytes(bytes(80_000))
    assert firsts(parsed("--data code").data())[0] == 100
    write_megatron(Path("code/a_text_document"), [[[n] * 4] for n in range(200)])
    assert firsts(parsed("--data code").data())[0] == 100
    assert "a_text_document.bin" in caplog.text
    assert firsts(parsed("--data 'code/*.bin'").data())[0] == 0


def test_notes_and_megatrons_cache_beside_a_pair_are_not_the_data():
    put("web", {"a/cache/GPTDataset_indices/0f-description.txt": "{}", "stats.json": "{}"})
    np.save("web/a/cache/GPTDataset_indices/0f-shuffle_index.npy", np.arange(50))
    assert firsts(parsed("--data web").data()) == firsts(parsed("--data web/a").data()) == list(range(38))


def test_the_type_of_bare_files_is_not_forced_on_other_sources():
    np.arange(9, dtype="uint8").tofile("bare.bin")
    data = parsed("--data web=web/*.bin bare=bare.bin --weights web=1 bare=1 --token-dtype uint8").data()
    assert {name: firsts(source)[:2] for name, source in data.sources.items()} == {"web": [0, 1], "bare": [0, 4]}


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"b.jsonl": json_lines([{"text": "x"}] * 700 + [{"title": "y"}])}, r"b\.jsonl, line 701"),
        ({"b.jsonl": json_lines([{"text": "x"}] * 700 + [{"text": None}])}, r"b\.jsonl, line 701"),
        ({"b.parquet": parquet({"text": ["x"] * 700 + [None]}, row_group_size=100)}, r"b\.parquet, row 701"),
        ({"a.parquet": parquet({"text": ["x"] * 700}), "b.parquet": parquet({"y": [1]})}, r"b\.parquet, row 1"),
    ],
    ids=["no key", "null", "null in Parquet", "no column"],
)
def test_a_row_without_its_text_is_named_before_training(files, place, monkeypatch):
    monkeypatch.setattr(tokens, "_SURVEY_ROWS", 10)
    with pytest.raises(DataError, match=f"{place}: column 'text' has no value"):
        gpt(data=put("rows", files))


def test_stages_ask_for_json():
    with pytest.raises(ConfigError, match="--stages is '8M'; give JSON"):
        parsed("--data web=web --stages 8M")


def test_one_named_source_has_epochs():
    flags = f"--run run {TINY} --data code=code --holdout 0 --global-batch 4 --epochs 2"
    assert parse(shlex.split(flags))[1].steps == 30
