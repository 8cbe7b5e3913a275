import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.data.files.discover import JSON_LINES, find_files
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.prepare import documents, tokenizer
from elastic_fsdp.prepare.documents import Reading, read_documents
from elastic_fsdp.prepare.pieces import cut
from elastic_fsdp.prepare.worker import tokenize
from tests.support.corpus import own_ids, save_tokenizer, stored_documents, texts, write_jsonl
from tests.support.preparing import PIECE_BYTES, contents, prepare

KINDS = ["gpt", "llama", "t5"]
TEXTS = texts(120)


@pytest.mark.parametrize("kind", KINDS)
def test_documents_have_the_tokenizers_own_ids_in_input_order(models, kind, tmp_path):
    rows = [*TEXTS, "it has ended</s>", "a </s> within", " ", "\n"]
    write_jsonl(tmp_path / "in/b.jsonl", rows[5:])
    write_jsonl(tmp_path / "in/a/9.jsonl", rows[:5])
    summary = prepare(tmp_path / "in", models[kind], tmp_path / "out")
    expected = own_ids(models[kind], rows)
    assert stored_documents(tmp_path / "out") == expected
    assert (summary.documents, summary.tokens) == (len(rows), sum(map(len, expected)))
    assert summary.pairs == len(list((tmp_path / "out").glob("*.bin"))) > 5


def _parquet(path, rows):
    pq.write_table(pa.table({"id": range(len(rows)), "text": rows}), path, row_group_size=7)


def _saved_as(encode):
    return lambda path, rows: path.write_bytes(encode(write_jsonl(path, rows).read_text()))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.parquet", _parquet),
        ("part-00000", _parquet),
        ("part-00000", write_jsonl),
        ("a.jsonl.gz", _saved_as(lambda text: gzip.compress(text.encode()))),
        ("a.jsonl.zst", _saved_as(lambda text: pa.compress(text.encode(), "zstd", asbytes=True))),
        ("a.jsonl", _saved_as(lambda text: text.encode("utf-16"))),
        ("a.jsonl", _saved_as(lambda text: text.replace("\n", "\r\n\r\n").rstrip().encode("utf-8-sig"))),
    ],
)
def test_a_large_file_of_any_form_becomes_outputs_of_bounded_size(model, tmp_path, name, write):
    write(tmp_path / name, TEXTS)
    prepare(tmp_path / name, model, tmp_path / "out")
    assert stored_documents(tmp_path / "out") == own_ids(model, TEXTS)
    sizes = [path.stat().st_size for path in (tmp_path / "out").glob("*.bin")]
    assert len(sizes) > 2
    assert max(sizes) < 2.2 * PIECE_BYTES


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(st.text("aé日", max_size=9), st.sampled_from(["\n", "\r\n", "\r", "\n\n"])), min_size=1),
    piece_bytes=st.integers(1, 50),
)
def test_each_line_is_in_one_piece_wherever_the_cuts_fall(tmp_path_factory, rows, piece_bytes):
    path = tmp_path_factory.getbasetemp() / "cuts.jsonl"
    path.write_bytes("".join(json.dumps({"text": text}, ensure_ascii=False) + end for text, end in rows).encode())
    [file] = find_files(path)
    reading = Reading(JSON_LINES, "text", False, piece_bytes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "_SCAN", 3)
        read = [text for [span] in cut([file], reading) for [text] in read_documents(file, span, reading)]
    assert read == [text for text, _ in rows]


def test_small_files_share_an_output(model, tmp_path):
    for number, text in enumerate(TEXTS):
        write_jsonl(tmp_path / f"in/{number:03}.jsonl", [text])
    summary = prepare(tmp_path / "in", model, tmp_path / "out")
    assert stored_documents(tmp_path / "out") == own_ids(model, TEXTS)
    total = sum(path.stat().st_size for path in (tmp_path / "in").iterdir())
    assert summary.pairs == pytest.approx(total / PIECE_BYTES, abs=1)


def test_the_number_of_threads_changes_no_byte(model, tmp_path, monkeypatch):
    monkeypatch.setattr("elastic_fsdp.prepare.worker.SEGMENT", 100)
    data = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    prepare(data, model, tmp_path / "one")
    prepare(data, model, tmp_path / "four", run=lambda job, tasks: [tokenize(job, task, 4) for task in tasks[::-1]])
    assert contents(tmp_path / "one") == contents(tmp_path / "four")


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_file_is_one_document_whose_ids_do_not_depend_on_its_segments(models, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "SEGMENT", 300)
    monkeypatch.setattr(tokenizer, "_CONTEXT", 60)
    books = ["".join(TEXTS) + "\n", "\n\nA title\n\n\nand 日本" + "、日本日本" * 400 + "\n"]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text(books[0])
    (tmp_path / "in/b.txt").write_text(books[1].rstrip(), newline="\r\n")
    prepare(tmp_path / "in", models[kind], tmp_path / "out", piece_bytes=1 << 20)
    assert stored_documents(tmp_path / "out") == own_ids(models[kind], books)
    assert max(len(segment.text) for segment in tokenizer.load_tokenizer(models[kind]).segments(books)) <= 600


def test_a_long_row_goes_in_segments_and_keeps_its_ids(models, tmp_path):
    rows = [" ".join(texts(2000)), "x" * 300_000]
    assert len(rows[0]) > 2 * tokenizer.SEGMENT
    prepare(write_jsonl(tmp_path / "a.jsonl", rows), models["llama"], tmp_path / "out", piece_bytes=1 << 20)
    assert stored_documents(tmp_path / "out") == own_ids(models["llama"], rows)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_text_file_larger_than_a_piece_becomes_documents_of_whole_lines(model, tmp_path, pack):
    from tokenizers import Tokenizer
    from tokenizers.decoders import ByteLevel

    book = "".join(TEXTS) + "\n"
    (tmp_path / "a.txt").write_bytes(pack(book.encode()))
    prepare(tmp_path / "a.txt", model, tmp_path / "out")
    stored = stored_documents(tmp_path / "out")
    backend = Tokenizer.from_file(f"{model}/tokenizer.json")
    parts = [ByteLevel().decode(list(map(backend.id_to_token, ids[:-1]))) for ids in stored]
    assert "".join(parts) == book
    assert all(part.endswith("\n") and len(part.encode()) < 1.2 * PIECE_BYTES for part in parts)
    assert stored == own_ids(model, parts)


def test_an_end_of_text_token_in_plain_text_ends_a_document(model, tmp_path):
    (tmp_path / "a.txt").write_text("one</s>two\n</s>three\n")
    prepare(tmp_path / "a.txt", model, tmp_path / "out")
    assert stored_documents(tmp_path / "out") == own_ids(model, ["one", "two\n", "three\n"])


def test_special_tokens_in_the_text_are_split_where_the_tokenizer_says_so(tmp_path):
    model = save_tokenizer(tmp_path / "model", split_special_tokens=True)
    prepare(write_jsonl(tmp_path / "a.jsonl", ["a </s> b"]), model, tmp_path / "out")
    [ids] = stored_documents(tmp_path / "out")
    assert [ids] == own_ids(model, ["a </s> b"])
    assert ids.count(2) == 1


@pytest.mark.parametrize(("size", "dtype"), [(256, "uint8"), (257, "uint16"), (65_536, "uint16"), (65_537, "int32")])
def test_the_type_is_the_smallest_that_holds_the_vocabulary(tmp_path, size, dtype):
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}, "w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0").save_pretrained(tmp_path / "model")
    summary = prepare(write_jsonl(tmp_path / "a.jsonl", [f"w5 w{size - 1}"]), str(tmp_path / "model"), tmp_path / "out")
    assert summary.dtype == json.loads((tmp_path / "out/tokens.json").read_text())["dtype"] == dtype
    assert stored_documents(tmp_path / "out") == [[5, size - 1, 0]]


def test_a_tokenizer_without_an_end_of_text_token_is_refused_with_a_fix_that_works(tmp_path):
    from transformers import AutoTokenizer

    data, model = write_jsonl(tmp_path / "a.jsonl", TEXTS[:2]), save_tokenizer(tmp_path / "model", eos_token=None)
    with pytest.raises(ConfigError, match="has no end-of-text token") as raised:
        prepare(data, model, tmp_path / "out")
    fix = str(raised.value).rpartition(": ")[2]
    eval(fix, {"AutoTokenizer": AutoTokenizer, "TOKEN": "<|end|>", "FOLDER": tmp_path / "mended"})
    prepare(data, str(tmp_path / "mended"), tmp_path / "out")
    assert stored_documents(tmp_path / "out") == own_ids(tmp_path / "mended", TEXTS[:2])


def test_a_tokenizer_in_python_or_none_at_all_is_refused(tmp_path):
    from transformers import ByT5Tokenizer

    ByT5Tokenizer().save_pretrained(tmp_path / "python")
    with pytest.raises(ConfigError, match="a ByT5Tokenizer, runs Python code of its own"):
        tokenizer.load_tokenizer(str(tmp_path / "python"))
    with pytest.raises(ConfigError, match="is not a folder"):
        tokenizer.load_tokenizer(str(tmp_path / "absent"))


def test_a_tokenizer_with_dropout_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"has a dropout of 0\.5, so its ids are random"):
        tokenizer.load_tokenizer(save_tokenizer(tmp_path, dropout=0.5))


def test_workers_import_neither_torch_nor_transformers():
    program = "import sys, elastic_fsdp.prepare.on_ray; print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
