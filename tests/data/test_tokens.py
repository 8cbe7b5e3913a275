import gzip
import json
import tempfile
from pathlib import Path
from threading import current_thread

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp import Config
from elastic_fsdp.data import JsonLinesDataset, tokens
from elastic_fsdp.data.groups import groups_of
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.tokens import Head, open_tokens
from elastic_fsdp.errors import DataError
from elastic_fsdp.recipes.gpt_model import Bytes


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, seq_len=4, column=None, pack=False, **options):
    return open_tokens(str(path), Bytes(), seq_len=seq_len, column=column, pack=pack, **options)


def texts(dataset):
    return [bytes(sample.tolist()) for sample in dataset]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_long_rows_are_truncated_and_counted_aloud(tmp_path, caplog, name):
    path = write(tmp_path / name, [{"id": None, "text": text} for text in ("ab", "abcd", "abcdefgh", "")])
    assert texts(read(path)) == [b"ab\n", b"abcd\n", b"abcd", b""]
    assert "1 of 4 rows are longer than 4 tokens" in caplog.text
    assert texts(read(path, pack=True)) == [b"ab\nab", b"bcd\na", b"abcde", b"efgh\n"]
    assert len(caplog.messages) == 1


def test_in_large_data_the_count_says_how_far_it_reaches(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tokens, "_SURVEY_TOKENS", 100)
    read(write(tmp_path / "a.jsonl", [{"text": "abcde"}] * 300))
    assert "256 of the first 256 rows" in caplog.text


@settings(max_examples=40)
@given(st.lists(st.text("abé", min_size=1, max_size=70), min_size=1, max_size=20), st.integers(1, 9))
def test_packing_predicts_every_token_of_a_text_once(lines, seq_len):
    whole = "".join(line + "\n" for line in lines).encode()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.txt").write_bytes(whole)
        expected = [whole[start : start + seq_len + 1] for start in range(0, len(whole) - 1, seq_len)]
        assert texts(read(folder, seq_len)) == expected


def test_the_head_of_large_packed_text_is_still_read_by_group(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"line {number:04}\n" for number in range(600)))
    dataset = read(tmp_path, seq_len=10, memory=16 * 730)
    head = Head(dataset, 585)
    assert groups_of(head).sizes == (*[10] * 58, 5, 0)
    assert texts(head) == texts(dataset)[:585]
    assert texts(dataset)[18:21] == [b"line 0018\nl", b"line 0019\n", b"line 0020\nl"]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_token_ids_are_taken_as_they_are(tmp_path, name):
    path = write(tmp_path / name, [{"input_ids": [1, 2, 3], "mask": [1, 1, 1]}, {"input_ids": [], "mask": []}])
    assert [sample.tolist() for sample in read(path)] == [[1, 2, 3], []]
    assert read(path, column="mask")[0].tolist() == [1, 1, 1]


def test_files_without_an_extension_are_told_by_their_content(tmp_path):
    write(tmp_path / "a.parquet", [{"body": "abc"}]).rename(tmp_path / "one")
    (tmp_path / "two").write_bytes(gzip.compress(b'{"body": "abc"}'))
    (tmp_path / "three").write_text("abc")
    assert [texts(read(tmp_path / name)) for name in ("one", "two", "three")] == [[b"abc\n"]] * 3


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("a.parquet", [{"input_ids": [1]}, {"input_ids": [256]}], "a.parquet, row 2: .* token id 256"),
        ("a.jsonl", [{"input_ids": [1]}, {"input_ids": [-100]}], "a.jsonl, line 2: .* token id -100"),
        ("a.jsonl", [{"input_ids": [0.5]}], "line 1: .* neither text nor a list of token ids"),
        ("a.jsonl", [{"messages": [{"role": "user"}]}], "line 1: column 'messages' .* neither text"),
        ("a.jsonl", [{"text": "\ud83d"}], "line 1: .* not valid Unicode"),
        ("a.jsonl", [{"text": ""}], "empty in every row"),
        ("a.parquet", [{"title": "a", "body": "b"}], "'title', 'body' with --column"),
        ("a.csv", [{}], "csv files cannot be read"),
    ],
)
def test_what_is_not_text_or_tokens_is_named(tmp_path, name, rows, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path / name, rows))


def test_a_folder_of_several_formats_is_refused(tmp_path):
    for name in ("a.parquet", "a.jsonl"):
        write(tmp_path / name, [{"text": "a"}])
    with pytest.raises(DataError, match=r"JSON Lines \(a.jsonl\) and Parquet \(a.parquet\); choose one"):
        read(tmp_path)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_row_without_text_is_named(tmp_path, name, pack):
    with pytest.raises(DataError, match=rf"{name}, (row|line) 2: column 'text' has no value"):
        read(write(tmp_path / name, [{"text": "a"}, {"text": None}]), pack=pack)


def test_packed_data_knows_the_samples_of_each_file(tmp_path):
    for name, rows in (("a", 9), ("b", 1), ("c", 30)):
        write(tmp_path / f"{name}.jsonl", [{"text": name * 3 if rows > 1 else ""}] * rows)
    dataset = read(tmp_path, pack=True, memory=4096)
    assert [file[:2] for file in groups_of(dataset).files] == [("a.jsonl", 9), ("b.jsonl", 0), ("c.jsonl", 30)]
    head = Head(dataset, 12)
    assert ([file.samples for file in groups_of(head).files], head.seq_len) == ([9, 0, 3], 4)


@pytest.mark.parametrize("shuffle", [True, False])
def test_packed_rows_are_read_ahead_and_once_an_epoch(tmp_path, monkeypatch, caplog, shuffle):
    path = write(tmp_path / "a.jsonl", [{"text": f"{number:04}" * (1 + number % 9)} for number in range(3000)])
    dataset = read(path, seq_len=32, pack=True, memory=64 << 10)
    expected = sorted(texts(dataset))
    groups_of(dataset).cache.close()
    read_group, reads = JsonLinesDataset.read_group, []
    monkeypatch.setattr(
        JsonLinesDataset, "read_group", lambda *args: reads.append(current_thread()) or read_group(*args)
    )
    config = Config(run="unused", steps=1, global_batch=8, micro_batch=2, loaders=0, shuffle=shuffle)
    loader = Loader(dataset, texts, config, rank=0, world=1)
    seen = [text for _ in range(len(dataset) // 8 + 1) for micro in loader.next_step() for text in micro.batch]
    loader.close()
    assert sorted(seen[: len(dataset)]) == expected and not caplog.text
    assert len(reads) < 1.5 * len(groups_of(dataset).sizes) and reads.count(current_thread()) < 0.1 * len(reads)


def test_packing_a_large_corpus_points_to_prepare(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tokens, "_LARGE", 100)
    read(write(tmp_path / "a.jsonl", [{"text": "abc"}] * 10), pack=True)
    assert "python -m elastic_fsdp.prepare" in caplog.text


def test_a_first_row_without_its_text_does_not_choose_the_column_in_silence(tmp_path, caplog):
    assert texts(read(write(tmp_path / "a.jsonl", [{"id": "a"}, {"id": "b", "text": "c"}]))) == [b"a\n", b"b\n"]
    assert "training on 'id', the only column of the first row, although later rows have 'text'" in caplog.text
