"""Prepared chat data gives the samples of the raw data, with all that `prepare` promises for text."""

import itertools
import json
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch

from elastic_fsdp import Config
from elastic_fsdp.data import TokenDataset
from elastic_fsdp.data.chat.packing import pack
from elastic_fsdp.data.token_files import conversations
from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.prepare import job
from elastic_fsdp.recipes import huggingface
from elastic_fsdp.storage import Storage
from tests.support.chat_models import TEMPLATE, chat, save_chat_model, write_rows
from tests.support.chat_templates import ROWS, assistant, source, tokenizer_for, user
from tests.support.cluster import offline_ray
from tests.support.engines import Leg, run_legs
from tests.support.preparing import command, contents, in_turn, prepare
from tests.support.recipes import train_on_ranks

pytest.importorskip("transformers")

SEQ_LEN = 40
WHOLE = {"piece_bytes": 1 << 30}
CHATS = [
    {"messages": [user("q" * (n * 7 % 45)), {**assistant(f"a{n}"), "weight": int(n % 11 > 0)}] * (1 + n % 3)}
    for n in range(60)
]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("raw") / "chat.jsonl", CHATS)


@pytest.fixture(scope="module")
def prepared(raw, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    assert prepare(raw, model, folder).pairs > 3
    return folder


def samples(dataset):
    return [{name: values.tolist() for name, values in dataset[n].items()} for n in range(len(dataset))]


def recipe(model, data, **options):
    return huggingface(model=model, data=str(data), **{"seq_len": SEQ_LEN, "holdout": 0, **options})


def unpacked(dataset):
    """Each conversation's inputs and targets, without padding."""
    found = []
    for sample in samples(dataset):
        starts = [n for n, position in enumerate(sample["position_ids"]) if position == 0]
        end = max(n for n, target in enumerate(sample["targets"]) if target >= 0) + 1
        found += [(sample["input_ids"][a:b], sample["targets"][a:b]) for a, b in itertools.pairwise([*starts, end])]
    return sorted(found)


@pytest.mark.parametrize("name", [pytest.param("chat.json", marks=pytest.mark.long), "chat.jsonl", "chat.parquet"])
def test_every_kind_of_file_gives_the_samples_and_the_counts_of_the_raw_data(model, raw, tmp_path, name):
    options = {"row_group_size": 7} if name.endswith("parquet") else {}
    summary = prepare(write_rows(tmp_path / name, CHATS, **options), model, tmp_path / "out")
    dataset, expected = TokenDataset(tmp_path / "out", SEQ_LEN, pack=False), recipe(model, raw).data()
    assert samples(dataset) == samples(expected)
    assert dataset.notice.partition(": ")[2] == expected.notice.partition(": ")[2]
    assert "cuts 0" not in dataset.notice and "leaves 0" not in dataset.notice and "6 have no answer" in dataset.notice
    whole = samples(TokenDataset(tmp_path / "out", 1000, pack=False))
    assert (summary.documents, summary.trained) == (60, sum(t >= 0 for sample in whole for t in sample["targets"]))


def test_tool_calls_and_the_other_formats_are_prepared_too(tmp_path):
    model = save_chat_model(tmp_path / "model", source("qwen2_5"))
    rows = [ROWS["tool"], {"prompt": "a", "completion": "b"}, {"instruction": "a", "output": "b"}]
    raw = write_rows(tmp_path / "a.jsonl", [*rows, {"input_ids": [5, 6, 7], "labels": [5, -100, 7]}])
    prepare(raw, model, tmp_path / "out")
    assert samples(TokenDataset(tmp_path / "out", 999, pack=False)) == samples(recipe(model, raw, seq_len=999).data())


@pytest.mark.parametrize("seq_len", [12, SEQ_LEN, 300])
def test_packing_keeps_each_conversation_whole_and_once_over_many_blocks(prepared, seq_len, monkeypatch):
    monkeypatch.setattr(conversations, "_BLOCK_TOKENS", 1)
    monkeypatch.setattr(conversations, "_BLOCK_SEQUENCES", 5)
    monkeypatch.setattr(conversations, "_FILES_AT_ONCE", 3)
    packed, alone = TokenDataset(prepared, seq_len), TokenDataset(prepared, seq_len, pack=False)
    assert unpacked(pickle.loads(pickle.dumps(packed))) == unpacked(alone)
    assert {len(sample["input_ids"]) for sample in samples(packed)} == {seq_len}
    assert sum(part.samples for part in packed.sample_groups.files) == len(packed) <= len(alone)
    assert packed.content_digest() != alone.content_digest()
    assert ".bin, conversation " in packed.origin(-1)


@pytest.mark.parametrize("capacity", [1, 7, 127, 128, 255, 40_000])
def test_sequences_are_counted_as_they_are_packed(capacity):
    random = np.random.default_rng(capacity)
    lengths = random.integers(0, random.integers(1, capacity + 2, (40, 1)), (40, 50))
    assert conversations.count_sequences(lengths, capacity).tolist() == [len(pack(row, capacity)) for row in lengths]


def test_a_recipe_packs_on_request_and_shows_a_conversation(model, prepared, caplog):
    assert len(recipe(model, prepared, pack=True).data()) < len(recipe(model, prepared).data())
    assert "-00000.bin, conversation 2, as the model sees it" in caplog.text and "trained | a1</s>" in caplog.text


@pytest.mark.long
def test_training_gives_the_losses_and_weights_of_the_raw_data(model, raw, tmp_path):
    prepare(raw, model, tmp_path / "out", **WHOLE)
    recipes = [recipe(model, data, pack=pack) for pack in (False, True) for data in (raw, tmp_path / "out")]
    config = Config(run="unused", steps=3, global_batch=4, micro_batch=2, loaders=0)
    results = train_on_ranks(1, *((each, config) for each in recipes))
    for expected, found in (results[:2], results[2:]):
        assert found["losses"] == expected["losses"]
        torch.testing.assert_close(found["weights"], expected["weights"], atol=0, rtol=0)


@pytest.mark.long
def test_an_epoch_over_many_blocks_is_the_same_on_two_and_then_three_ranks(model, prepared, tmp_path):
    packed = recipe(model, prepared, pack=True, holdout=1)
    settings = {"steps": 10, "global_batch": 6, "micro_batch": 2, "loaders": 1}
    assert len(packed.data()) < 60
    (expected,) = train_on_ranks(1, (packed, Config(run="unused", **settings)))
    legs = run_legs(tmp_path, (2, 3), {"packed": [Leg(packed, until, settings) for until in (4, 10)]})["packed"]
    assert [step.metrics["loss"] for leg in legs for step in leg.steps] == pytest.approx(expected["losses"], abs=1e-5)


@pytest.mark.long
def test_a_kill_before_any_write_gives_the_same_bytes_in_the_end(model, tmp_path, monkeypatch):
    raw = write_rows(tmp_path / "a.json", [*CHATS[:5], {"id": 1}, *CHATS[5:9]])
    own, put = job.from_pretrained(model), Storage.put
    monkeypatch.setattr(job, "from_pretrained", lambda _: own)
    options = {"skip_missing": True, "piece_bytes": 600}
    whole = prepare(raw, model, tmp_path / "whole", **options)
    assert whole.pairs > 1 and whole.missing == 1

    def dying(storage, name, parts):
        if next(countdown) == 0:
            raise Killed
        return put(storage, name, parts)

    for writes in itertools.count():
        output, countdown = tmp_path / str(writes), itertools.count(writes, -1)
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Storage, "put", dying)
            prepare(raw, model, output, **options)
            break
        prepare(raw, model, output, **options)
        assert contents(output) == contents(tmp_path / "whole")
    assert writes > 4 * whole.pairs


def test_a_rerun_keeps_the_date_and_refuses_another_template(model, tmp_path):
    template, output = tmp_path / "dated.jinja", tmp_path / "out"
    template.write_text("{{ strftime_now('%Y') }}" + TEMPLATE)
    write_rows(tmp_path / "in/a.jsonl", [chat("Q", "A")])
    prepare(tmp_path / "in", model, output, chat_template=str(template))
    described = json.loads((output / "tokens.json").read_text())
    described["settings"]["date"] = "1999-01-02"
    (output / "tokens.json").write_text(json.dumps(described))
    write_rows(tmp_path / "in/b.jsonl", [chat("Q", "A")])
    before = contents(output)
    with pytest.raises(ConfigError, match=r"was prepared with the chat template '\w+', not '\w+'"):
        prepare(tmp_path / "in", model, output)
    assert contents(output) == before
    prepare(tmp_path / "in", model, output, chat_template=str(template))
    dataset = recipe(model, output, chat_template=str(template)).data()
    assert tokenizer_for(TEMPLATE).decode(dataset[1]["input_ids"]) == "1999<|user|>Q</s><|assistant|>A"
    with pytest.raises(DataError, match="give the same --chat-template as to prepare"):
        recipe(model, output)


@pytest.mark.parametrize(
    ("name", "place"), [("a.jsonl", "line 51"), ("a.parquet", "row 51"), ("a.json", r"line \d+ \(byte [\d,]+\)")]
)
@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"messages": [{"role": "wizard", "content": "Q"}]}, "message 1 has the unknown role 'wizard'"),
        ({"messages": None}, "the row has a null in column 'messages'.*--skip-missing"),
    ],
)
def test_a_bad_row_in_a_later_piece_is_named(model, tmp_path, name, place, row, fault):
    options = {"row_group_size": 7} if name.endswith("parquet") else {}
    raw = write_rows(tmp_path / name, [*CHATS[:50], row, *CHATS[50:]], **options)
    with pytest.raises(DataError, match=f"{name}, {place}: {fault}"):
        prepare(raw, model, tmp_path / "out")


def test_an_id_that_the_files_cannot_hold_is_refused(model, tmp_path):
    raw = write_rows(tmp_path / "a.jsonl", [{"input_ids": [5, 70_000], "labels": [5, 70_000]}])
    with pytest.raises(DataError, match="line 1: the row has the token id 70000"):
        prepare(raw, model, tmp_path / "out")


def test_a_text_column_is_taken_where_it_is_named_or_nothing_else_works(model, raw, tmp_path, capsys):
    base = save_chat_model(tmp_path / "base", None)
    both = write_rows(tmp_path / "a.jsonl", [{"instruction": "Q", "output": "A", "text": "Q and A"}])
    assert prepare(both, model, tmp_path / "chat").trained == 2
    assert prepare(both, base, tmp_path / "text").trained is None
    assert "taking all of column 'text' as text" in capsys.readouterr().out
    assert prepare(both, model, tmp_path / "named", column="text").trained is None
    assert prepare(both, model, tmp_path / "named").trained is None
    assert "the output was begun that way" in capsys.readouterr().out
    with pytest.raises(ConfigError, match="rows read as chat data, not text"):
        prepare(both, model, tmp_path / "chat", column="text")
    with pytest.raises(ConfigError, match="--chat-template has no effect"):
        prepare(both, model, tmp_path / "other", column="text", chat_template=model)
    with pytest.raises(DataError, match=r"chat\.jsonl, line 1: .* no chat template; give one with --chat-template"):
        prepare(raw, base, tmp_path / "other")
    assert not (tmp_path / "other/tokens.json").exists()
    with pytest.raises(DataError, match=r"chat holds chat data, but .*named/000000-00000\.bin does not"):
        TokenDataset([tmp_path / "chat", tmp_path / "named"], 2)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mask: mask.unlink(), r"000001-00000\.mask"),
        (lambda mask: mask.write_bytes(mask.read_bytes()[:-8]), r"000001-00000\.mask is cut short"),
        (lambda mask: mask.write_bytes(bytes(mask.stat().st_size)), r"000001-00000\.mask is damaged"),
    ],
)
@pytest.mark.parametrize("path", ["", "*.bin", "000001-00000"])
def test_a_missing_or_damaged_mask_is_named(prepared, tmp_path, damage, message, path):
    folder = shutil.copytree(prepared, tmp_path / "copy")
    damage(folder / "000001-00000.mask")
    with pytest.raises(DataError, match=message):
        TokenDataset(folder / path, SEQ_LEN)


def test_a_lost_mask_is_made_again_and_masks_without_their_description_are_refused(prepared, raw, model, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "copy")
    (folder / "000001-00000.mask").unlink()
    prepare(raw, model, folder)
    assert contents(folder) == contents(prepared)
    assert json.loads((folder / "tokens.json").read_text())["version"] == 2
    with pytest.raises(DataError, match=r"nothing to train on: .* Raise --seq-len"):
        TokenDataset(folder, 2)
    (folder / "tokens.json").unlink()
    with pytest.raises(DataError, match=r"is the mask of prepared chat data, but no tokens\.json"):
        TokenDataset(folder, SEQ_LEN)


@pytest.mark.long
def test_a_worker_imports_no_torch(model, tmp_path):
    def in_another_process(job, tasks):
        program = (
            "import pickle, sys; from elastic_fsdp.prepare.on_ray import tokenize\n"
            "tokenize(*pickle.load(sys.stdin.buffer)); assert 'torch' not in sys.modules"
        )
        subprocess.run([sys.executable, "-c", program], input=pickle.dumps((job, *tasks)), check=True)

    raw = write_rows(tmp_path / "a.parquet", CHATS)
    prepare(raw, model, tmp_path / "there", run=in_another_process, **WHOLE)
    prepare(raw, model, tmp_path / "here", run=in_turn, **WHOLE)
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


@pytest.mark.ray
@pytest.mark.long
def test_the_command_writes_the_same_bytes_to_a_bucket(raw, model, prepared, bucket):
    with offline_ray():
        done = subprocess.run(command(raw, model, f"{bucket}/out"), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "holds 60 conversations" in done.stdout
    assert contents(f"{bucket}/out") == contents(prepared)
    assert samples(TokenDataset(f"{bucket}/out", SEQ_LEN)) == samples(TokenDataset(prepared, SEQ_LEN))
