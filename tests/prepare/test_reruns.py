import gzip
import itertools
import json
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic_fsdp.data import TokenDataset
from elastic_fsdp.data.files import data_file
from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.prepare import documents, job
from elastic_fsdp.prepare.tokenizer import Tokenizer, load_tokenizer
from elastic_fsdp.storage import Storage
from tests.support.corpus import own_ids, save_tokenizer, stored_documents, texts, write_jsonl
from tests.support.preparing import PIECE_BYTES, contents, in_turn, prepare

TEXTS = texts(90)


class Killed(BaseException):
    pass


def first_pieces(count):
    def run(job, tasks):
        in_turn(job, tasks[:count])
        raise Killed

    return run


def never(job, tasks):
    raise AssertionError(f"{tasks[0]} was begun")


def written(output):
    return {name: stat for name, stat in Storage(output).stats().items() if name.endswith((".bin", ".idx"))}


@pytest.fixture
def data(tmp_path):
    for name, rows in {"a": TEXTS[:30], "c": TEXTS[30:60], "e": TEXTS[60:]}.items():
        write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": row, "title": row[:5]} for row in rows])
    return tmp_path / "in"


def test_a_kill_before_any_write_leaves_a_refused_folder_and_the_rerun_gives_the_same_bytes(
    model, tmp_path, monkeypatch
):
    rows = [*TEXTS[:20], "", None, *TEXTS[20:60]]
    write_jsonl(tmp_path / "in/a.jsonl", TEXTS[60:80])
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "b", rows).read_bytes()))
    loaded, put = load_tokenizer(model), Storage.put
    monkeypatch.setattr(job, "from_pretrained", lambda _: None)
    monkeypatch.setattr(job, "load_tokenizer", lambda *_: loaded)
    whole = prepare(tmp_path / "in", model, tmp_path / "whole", skip_missing=True)
    assert (tmp_path / "whole/000002-00001.bin").exists()

    def dying(storage, name, parts):
        if next(countdown) == 0:
            raise Killed
        return put(storage, name, parts)

    for writes in itertools.count():
        output, countdown = tmp_path / str(writes), itertools.count(writes, -1)
        with monkeypatch.context() as patch:
            patch.setattr(Storage, "put", dying)
            try:
                prepare(tmp_path / "in", model, output, skip_missing=True)
                break
            except Killed:
                pass
        with pytest.raises(DataError):
            TokenDataset(output, 8)
        again = prepare(tmp_path / "in", model, output, skip_missing=True)
        assert contents(output) == contents(tmp_path / "whole")
        assert vars(again) == vars(whole) | {"output": str(output)}
    assert writes > 3 * whole.pairs


def test_a_rerun_skips_finished_pieces_and_then_has_nothing_to_do(data, model, location):
    with pytest.raises(Killed):
        prepare(data, model, location, run=first_pieces(3))
    before, begun = written(location), []
    summary = prepare(data, model, location, run=lambda job, tasks: in_turn(job, begun.extend(tasks) or tasks))
    assert [task.piece for task in begun] == list(range(3, summary.pairs))
    assert before.items() < written(location).items()
    assert prepare(data, model, location, run=never) == summary


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.txt.gz"])
def test_a_compressed_file_goes_on_after_its_last_stored_pair(model, tmp_path, monkeypatch, name):
    content = write_jsonl(tmp_path / "plain", TEXTS[:60] * 2).read_bytes()
    (tmp_path / name).write_bytes(gzip.compress(content))
    prepare(tmp_path / name, model, tmp_path / "whole")
    put, encode, encoded = Storage.put, Tokenizer.encode, []

    def dying(storage, name, parts):
        if name == "000000-00002.idx":
            raise Killed
        return put(storage, name, parts)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Storage, "put", dying)
        prepare(tmp_path / name, model, tmp_path / "out")
    monkeypatch.setattr(Tokenizer, "encode", lambda self, batch: encoded.extend(batch) or encode(self, batch))
    prepare(tmp_path / name, model, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert len("".join(encoded).encode()) < len(content) - 2 * PIECE_BYTES


def test_an_output_that_was_lost_or_cut_short_is_made_again(data, model, tmp_path):
    prepare(data, model, tmp_path / "out")
    whole = contents(tmp_path / "out")
    (tmp_path / "out/000001-00000.idx").unlink()
    (tmp_path / "out/000003-00000.bin").write_bytes(b"xx")
    (tmp_path / "out/.000004-00000.bin.0123456789abcdef.partial").write_bytes(b"xx")
    prepare(data, model, tmp_path / "out")
    assert contents(tmp_path / "out") == whole
    assert not list((tmp_path / "out").glob(".*"))


def test_added_files_only_add_outputs_and_the_earlier_state_stays_open_meanwhile(data, model, tmp_path):
    output, more = tmp_path / "out", texts(40, seed=1)
    prepare(data, model, output)
    before, samples = written(output), len(TokenDataset(output, 8))
    write_jsonl(data / "b.jsonl", more[:30])
    with pytest.raises(Killed):
        prepare(data, model, output, run=first_pieces(1))
    assert len(written(output)) > len(before)
    assert len(TokenDataset(output, 8)) == samples
    write_jsonl(data / "0.jsonl", more[30:])
    prepare(data, model, output)
    assert before.items() < written(output).items()
    assert stored_documents(output) == own_ids(model, TEXTS + more)
    assert len(TokenDataset(output, 8)) > samples


def test_input_and_tokenizer_may_move(data, model, tmp_path):
    summary = prepare(data, model, tmp_path / "out")
    moved = shutil.copytree(data, tmp_path / "moved", copy_function=shutil.copy)
    assert prepare(moved, str(shutil.copytree(model, tmp_path / "m")), tmp_path / "out", run=never) == summary


@pytest.mark.parametrize("finished", [True, False])
def test_another_tokenizer_column_or_input_is_refused_by_name_and_nothing_is_lost(data, models, tmp_path, finished):
    model, output = models["gpt"], tmp_path / "out"
    if finished:
        prepare(data, model, output)
    else:
        with pytest.raises(Killed):
            prepare(data, model, output, run=first_pieces(1))
    before = Storage(output).stats()
    with pytest.raises(ConfigError, match=rf"prepared with the tokenizer {model} .*, not {models['t5']} "):
        prepare(data, models["t5"], output)
    with pytest.raises(ConfigError, match="with the end token 2, not 1"):
        prepare(data, save_tokenizer(tmp_path / "m", eos_token="<s>"), output)
    with pytest.raises(ConfigError, match="with the column 'text', not 'title'"):
        prepare(data, model, output, column="title")
    (data / "a.jsonl").write_bytes((data / "a.jsonl").read_bytes().replace(b"ka", b"ak", 1))
    with pytest.raises(DataError, match=r"a\.jsonl has changed"):
        prepare(data, model, output)
    (data / "a.jsonl").unlink()
    with pytest.raises(DataError, match=r"a\.jsonl is gone"):
        prepare(data, model, output)
    assert Storage(output).stats() == before


def test_an_object_that_was_rewritten_at_the_same_size_is_refused(model, bucket):
    Storage(bucket).put("raw/a.jsonl", [b'{"text": "one"}\n'])
    prepare(f"{bucket}/raw", model, f"{bucket}/tokens")
    Storage(bucket).put("raw/a.jsonl", [b'{"text": "two"}\n'])
    with pytest.raises(DataError, match=r"a\.jsonl has changed"):
        prepare(f"{bucket}/raw", model, f"{bucket}/tokens")


def test_a_file_that_changes_during_the_run_is_named_and_then_read_anew(data, model, tmp_path):
    def run(job, tasks):
        in_turn(job, tasks[:1])
        write_jsonl(data / "a.jsonl", TEXTS[:3])
        in_turn(job, tasks[1:])

    with pytest.raises(DataError, match=r"a\.jsonl changed while it was read"):
        prepare(data, model, tmp_path / "out", run=run)
    prepare(data, model, tmp_path / "out")
    assert stored_documents(tmp_path / "out") == own_ids(model, TEXTS[:3] + TEXTS[30:])


@pytest.mark.parametrize("mend", [lambda path: write_jsonl(path, TEXTS[:2]), lambda path: path.unlink()])
def test_the_file_that_stopped_a_run_may_be_mended_and_earlier_pieces_are_kept(data, model, tmp_path, mend):
    def run(job, tasks):  # A later piece is done too, as on a cluster.
        in_turn(job, [tasks[-1], *tasks])

    bad = write_jsonl(data / "c.jsonl", [*TEXTS[30:60], 7])
    with pytest.raises(DataError, match=r"c\.jsonl, line 31: column 'text' holds 7, which is not text"):
        prepare(data, model, tmp_path / "out", run=run)
    first = written(tmp_path / "out")["000000-00000.bin"]
    mend(bad)
    prepare(data, model, tmp_path / "out")
    prepare(data, model, tmp_path / "fresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")
    assert written(tmp_path / "out")["000000-00000.bin"] == first


def test_a_first_try_that_stored_nothing_binds_to_nothing(data, models, tmp_path):
    with pytest.raises(DataError, match="holds no text"):
        prepare(data, models["t5"], tmp_path / "out", column="txt", skip_missing=True)
    prepare(data, models["gpt"], tmp_path / "out")
    assert stored_documents(tmp_path / "out") == own_ids(models["gpt"], TEXTS)
    assert json.loads((tmp_path / "out/tokens.json").read_text())["tokenizer"]["name"] == models["gpt"]


@pytest.mark.parametrize("name", ["notes.txt", "000000-00000.bin", "tokens.json", "deep/er"])
def test_a_folder_that_holds_other_things_is_left_alone(data, model, tmp_path, name):
    Storage(tmp_path / "out").put(name, [b"{}"])
    with pytest.raises(ConfigError, match=f"cannot go on from: {name}; give a new or an empty folder"):
        prepare(data, model, tmp_path / "out")
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_an_output_within_the_input_is_refused(data, model):
    with pytest.raises(ConfigError, match="would be taken for input"):
        prepare(data, model, data / "tokens")


def test_an_output_that_the_nodes_do_not_share_is_not_called_finished(data, model, tmp_path):
    with pytest.raises(DataError, match="give an --output that all nodes share"):
        prepare(data, model, tmp_path / "out", run=lambda job, tasks: None)
    with pytest.raises(DataError):
        TokenDataset(tmp_path / "out", 8)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"text": null}', " has a null in column 'text'; .* --skip-missing"),
        (b'{"body": "x"}', " has no column 'text'; .* --skip-missing"),
        (b'{"text": [1, 2]}', r": column 'text' holds \[1, 2\], which is not text"),
        (b'{"text": "\\ud800"}', ": column 'text' is not valid Unicode"),
        (b'{"text": "caf\xe9"}', " is not UTF-8"),
        (b'{"text": "cut', " is not valid JSON"),
    ],
)
def test_a_bad_line_in_a_later_piece_is_named_by_its_number_in_the_file(model, tmp_path, line, problem):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS[:50])
    path.write_bytes(path.read_bytes() + b"\n" + line + b"\n")
    with pytest.raises(DataError, match=f"{path}, line 52{problem}"):
        prepare(path, model, tmp_path / "out")


def test_far_into_a_file_a_bad_line_is_named_by_a_byte_to_count_from(model, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_RECOUNT", 100)
    path = write_jsonl(tmp_path / "a.jsonl", [*TEXTS[:50], None])
    with pytest.raises(DataError) as raised:
        prepare(path, model, tmp_path / "out")
    line, byte = map(int, re.search(r"line (\d+) has a null.*counted from byte (\d+)", str(raised.value)).groups())
    assert path.read_bytes()[byte:].splitlines()[line - 1] == b'{"text": null}'


def test_what_a_footer_or_a_first_row_shows_is_refused_before_any_work(data, model, tmp_path):
    pq.write_table(pa.table({"text": [*TEXTS[:20], None]}), tmp_path / "a.parquet", row_group_size=8)
    with pytest.raises(DataError, match=r"a\.parquet, row 21 has a null in column 'text'"):
        prepare(tmp_path / "a.parquet", model, tmp_path / "out", run=never)
    with pytest.raises(DataError, match="has no column 'txt'; choose one of 'text', 'title' with --column"):
        prepare(data, model, tmp_path / "out", column="txt", run=never)
    write_jsonl(data / "z.jsonl", [{"content": "another source"}])
    with pytest.raises(DataError, match=r"z\.jsonl, line 1 has no column 'text'"):
        prepare(data, model, tmp_path / "out", run=never)
    assert not (tmp_path / "out").exists()


def test_after_a_stop_at_a_null_skip_missing_goes_on_and_counts_what_it_leaves_out(models, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["", *TEXTS[:50], None, {"id": 1}, "", *TEXTS[50:]])
    with pytest.raises(DataError, match="line 52 has a null"):
        prepare(path, models["llama"], tmp_path / "out")
    before = written(tmp_path / "out")
    summary = prepare(path, models["llama"], tmp_path / "out", skip_missing=True)
    assert before and before.items() < written(tmp_path / "out").items()
    assert stored_documents(tmp_path / "out") == own_ids(models["llama"], TEXTS)
    assert str(summary).endswith("left out 2 empty and 2 missing rows")


def test_the_only_column_is_the_text_but_not_that_of_a_first_row_without_text(model, tmp_path):
    prepare(write_jsonl(tmp_path / "a.jsonl", [{"body": "one"}]), model, tmp_path / "a")
    assert stored_documents(tmp_path / "a") == own_ids(model, ["one"])
    path = write_jsonl(tmp_path / "b.jsonl", [{"id": "a"}, {"id": "b", "text": "two"}])
    prepare(path, model, tmp_path / "b", skip_missing=True)
    assert stored_documents(tmp_path / "b") == own_ids(model, ["two"])


def test_a_lost_receipt_takes_no_finished_file_from_readers(data, model, tmp_path):
    prepare(data, model, tmp_path / "out")
    whole = contents(tmp_path / "out")
    (tmp_path / "out/_prepare/000001.json").unlink()
    with pytest.raises(Killed):
        prepare(data, model, tmp_path / "out", run=first_pieces(0))
    assert contents(tmp_path / "out") == whole


def test_large_local_input_may_move_to_a_bucket(data, model, tmp_path, monkeypatch):
    monkeypatch.setattr(data_file, "_HASHED_WHOLE", 0)
    summary = prepare(data, model, tmp_path / "out")
    moved = f"memory://{tmp_path.name}/raw"
    for name in Storage(data).list():
        Storage(moved).put(name, [Storage(data).get(name)])
    assert prepare(moved, model, tmp_path / "out", run=never) == summary
