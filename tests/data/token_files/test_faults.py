"""A wrong file is named before its samples reach a model."""

import gzip
import os
import pickle
from contextlib import suppress

import numpy as np
import pytest
import torch

from elastic_fsdp.data import TokenDataset
from elastic_fsdp.data.token_files import find
from elastic_fsdp.data.token_files.description import Description, TokenizerIdentity, write_description
from elastic_fsdp.errors import DataError
from elastic_fsdp.storage import Storage
from tests.support.token_files import all_samples, as_lists, expected_samples, random_documents, write_megatron

DOCUMENTS = random_documents(60)
GPT2 = TokenizerIdentity("gpt2", "aa", 50257, 50256)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234567\n"
IDS = np.random.default_rng(0).integers(50257, size=1000)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def overwrite(path, place, value, dtype):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(np.array(value, dtype).tobytes())


def prepared(folder, names=("a", "b"), tokenizer=GPT2, finished=True):
    for name in names:
        write_megatron(folder / name, DOCUMENTS)
    files = {file.name: file.stat().st_size for file in folder.iterdir()} if finished else None
    write_description(Storage(folder), Description(tokenizer=tokenizer, dtype="uint16", finished=finished, files=files))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("b.bin", lambda data: data[:-2], r"b\.bin is cut short"),
        ("b.bin", lambda data: b"", r"b\.bin is cut short"),
        ("b.bin", lambda data: data + b"\0", r"b\.bin disagrees with b\.idx"),
        ("b.bin", lambda data: POINTER, r"b\.bin is a Git LFS pointer"),
        ("b.idx", lambda data: POINTER, r"b\.idx is a Git LFS pointer"),
        ("b.idx", lambda data: data[:-1], r"b\.idx is cut short"),
        ("b.idx", lambda data: data[:20], r"b\.idx is cut short"),
        ("b.idx", lambda data: b"", r"b\.idx is cut short"),
        ("b.idx", lambda data: data + b"\0", r"b\.idx is damaged"),
        ("b.idx", lambda data: b"TNTIDX\0\0" + data, r"b\.idx is not an index in Megatron's format"),
        ("b.idx", lambda data: data[:9] + b"\2" + data[10:], r"b\.idx has version 2"),
        ("b.idx", lambda data: data[:17] + b"\7" + data[18:], r"b\.idx says that its data is of float32"),
        ("b.idx", lambda data: data[:17] + b"\x09" + data[18:], r"b\.idx says .* unknown type"),
        ("b.idx", lambda data: data[:18] + b"\xff" * 8 + data[26:], r"b\.idx is cut short"),
    ],
)
def test_a_broken_pair_is_named_at_once(tmp_path, name, change, message):
    write_megatron(tmp_path / "a", DOCUMENTS)
    write_megatron(tmp_path / "b", DOCUMENTS)
    edit(tmp_path / name, change)
    with pytest.raises(DataError, match=message):
        TokenDataset(tmp_path, 16)


@pytest.mark.parametrize(("lost", "message"), [("b.bin", r"b\.idx has no b\.bin"), ("b.idx", r"b\.bin has no b\.idx")])
@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_a_missing_partner(tmp_path, lost, message, dtype):
    write_megatron(tmp_path / "a", DOCUMENTS)
    write_megatron(tmp_path / "b", DOCUMENTS)
    (tmp_path / lost).unlink()
    for path in (tmp_path, [tmp_path / "a", tmp_path / "b"]):
        with pytest.raises(DataError, match=message):
            TokenDataset(path, 16, dtype)


@pytest.mark.parametrize(
    ("place", "value", "dtype", "message"),
    [
        (34 + 4 * 500, 11, "<i4", "sequence 500 does not end where the next begins"),
        (34 + 4000 + 8 * 500, 10_002, "<i8", "sequence 499 does not end where the next begins"),
        (34 + 4000 + 8 * 500, 7, "<i8", "offsets are out of order"),
        (34 + 12_000 + 8 * 250, 5000, "<i8", "documents are out of order"),
    ],
)
def test_an_index_that_is_wrong_inside(tmp_path, monkeypatch, place, value, dtype, message):
    documents = [[[1] * 10, [2] * 10]] * 500
    write_megatron(tmp_path / "a", documents)
    overwrite(tmp_path / "a.idx", place, value, dtype)
    with pytest.raises(DataError, match=rf"a\.idx is damaged: .*{message}"):
        TokenDataset(tmp_path, 64)
    monkeypatch.setattr(find, "_keeps_indexes", lambda files: False)
    dataset = TokenDataset(tmp_path, 64)
    with pytest.raises(DataError, match=rf"a\.idx is damaged: .*{message}"):
        dataset[4999 // 64]
    for index, expected in enumerate(expected_samples(documents, 64)):
        with suppress(DataError):
            assert as_lists(dataset[index]) == expected


@pytest.mark.parametrize(
    ("array", "change", "message"),
    [
        (IDS, lambda data: data[:-8], "is cut short: it has 8,120 bytes"),
        (IDS, lambda data: data[:50], "within its header"),
        (IDS, lambda data: data.replace(b"}", b"("), "within its header"),
        (IDS, lambda data: data * 2, "longer than its header says"),
        (IDS, lambda data: POINTER, "Git LFS pointer"),
        (IDS, gzip.compress, "compressed with gzip"),
        (IDS / 2, bytes, "holds float64"),
        (np.array([[1], [2, 3]], object), bytes, "holds object"),
        (IDS.reshape(10, 10, 10), bytes, r"shape \(10, 10, 10\)"),
        (IDS.reshape(10, 100).T, bytes, "Fortran's order"),
        (-IDS, bytes, rf"id {-IDS[0]} at token 0, but ids are not negative"),
        (np.full(99, 2**63, "u8"), bytes, "no vocabulary is that large"),
    ],
)
def test_a_wrong_npy(tmp_path, array, change, message):
    np.save(tmp_path / "a.npy", array)
    edit(tmp_path / "a.npy", change)
    with pytest.raises(DataError, match=rf"a\.npy .*{message}"):
        TokenDataset(tmp_path, 16)


@pytest.mark.parametrize(
    ("written", "given", "message"),
    [
        ("uint16", None, "give their dtype"),
        ("uint16", "uint32", "check that its dtype is uint32"),
        ("uint16", "int16", "check that its dtype is int16"),
        ("uint32", "uint16", "does not seem to hold uint16"),
        ("int64", "int32", "does not seem to hold int32"),
        ("int64", "uint16", "does not seem to hold uint16"),
        ("uint16", "int64", "no whole number of int64"),
        ("uint16", "float32", "dtype is 'float32'"),
        ("uint16", "unit16", "dtype is 'unit16'"),
    ],
)
def test_a_wrong_dtype_for_a_bare_file(tmp_path, written, given, message):
    IDS[:-2].astype(written).tofile(tmp_path / "a.bin")
    with pytest.raises(DataError, match=message):
        TokenDataset(tmp_path, 16, given)


def test_wrong_arguments_and_paths(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.jsonl").write_text('{"text": "a"}\n' * 100)
    torch.save(torch.arange(1000), tmp_path / "text/ids.pt")
    for arguments, message in [
        ((tmp_path, 16, "int32"), "holds uint16 by its index, not int32"),
        ((tmp_path, 0), "seq_len is 0"),
        ((tmp_path, "uint16"), "seq_len is 'uint16'"),
        ((tmp_path, 10_000), "too short for a sample"),
        ((tmp_path / "b", 16), "no data was found at .*/b;"),
        (([], 16), "list of paths is empty"),
        ((tmp_path / "text", 16), r"text holds no token files.*elastic_fsdp\.prepare"),
        ((tmp_path / "text/a.jsonl", 16, "uint16"), "is JSON Lines, not token ids"),
        ((tmp_path / "text/ids.pt", 16, "uint16"), "as torch.save"),
    ]:
        with pytest.raises(DataError, match=message):
            TokenDataset(*arguments)


def test_an_id_beyond_the_vocabulary(tmp_path):
    tokens = np.arange(1_000_000, dtype="int32") % 1000
    tokens[[5000, 9000]] = 1000, -1
    np.save(tmp_path / "a.npy", tokens)
    dataset = TokenDataset(tmp_path, 100)
    with pytest.raises(DataError, match=r"a\.npy has the token id 999 at token 999, .* from 0 to 998"):
        dataset.limit_ids(999)
    with pytest.raises(DataError, match="id -1 at token 9,000"):
        dataset[90]
    assert dataset[49]["targets"][-1] == 1000
    dataset.limit_ids(1000)
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert copy[48]["targets"][-1] == 900
        with pytest.raises(DataError, match=r"a\.npy has the token id 1000 at token 5,000, .* from 0 to 999"):
            copy[49]


@pytest.mark.parametrize("name", ["a.bin", "a.idx"])
def test_a_file_that_is_written_again_under_a_job(tmp_path, monkeypatch, name):
    monkeypatch.setattr(find, "_keeps_indexes", lambda files: False)
    write_megatron(tmp_path / "a", DOCUMENTS)
    dataset = TokenDataset(tmp_path, 16)
    edit(tmp_path / name, lambda data: data[::-1])
    os.utime(tmp_path / name, (1, 1))
    with pytest.raises(DataError, match=f"{name} has changed"):
        dataset[0]


def test_the_tokenizer_is_known_however_the_files_are_named(tmp_path):
    prepared(tmp_path / "web")
    prepared(tmp_path / "code", tokenizer=TokenizerIdentity("a copy of gpt2", "aa", 50257, 50256))
    write_megatron(tmp_path / "foreign/a", DOCUMENTS)
    for path in ("web", "web/a", "web/*.bin", "web/b.idx", ""):
        assert TokenDataset(tmp_path / path, 16).tokenizer.digest == "aa"
    assert TokenDataset(tmp_path / "foreign", 16).tokenizer is None


def test_two_tokenizers(tmp_path):
    prepared(tmp_path / "a")
    prepared(tmp_path / "b", tokenizer=TokenizerIdentity("llama", "bb", 32000, 2))
    for path in (tmp_path, [tmp_path / "a", tmp_path / "b/*.bin"]):
        with pytest.raises(DataError, match=r"/a was tokenized with gpt2 .* but .*/b with llama"):
            TokenDataset(path, 16)


@pytest.mark.parametrize("names", [(), ("a",)])
def test_a_preparation_that_has_not_finished(tmp_path, names):
    prepared(tmp_path / "code")
    prepared(tmp_path / "web", names, finished=False)
    for path in (tmp_path, tmp_path / "web"):
        with pytest.raises(DataError, match=r"web has not finished.* same .* command again"):
            TokenDataset(path, 16)


@pytest.mark.usefixtures("either_way")
def test_prepared_files_must_have_the_sizes_that_were_noted(tmp_path):
    prepared(tmp_path)
    assert all_samples(TokenDataset(tmp_path, 16)) == 2 * expected_samples(DOCUMENTS, 16)
    write_megatron(tmp_path / "b", DOCUMENTS[1:])
    with pytest.raises(DataError, match=r"b\.bin is not the file that was prepared"):
        TokenDataset(tmp_path, 16)
    edit(tmp_path / "b.bin", lambda data: data[:-2])
    with pytest.raises(DataError, match=r"b\.bin is cut short"):
        TokenDataset(tmp_path, 16)


def test_only_the_files_that_a_preparation_lists_are_read(tmp_path, caplog):
    prepared(tmp_path)
    (tmp_path / "c.bin").write_bytes(b"its index is still to come")
    assert all_samples(TokenDataset(tmp_path, 16)) == 2 * expected_samples(DOCUMENTS, 16)
    assert "does not list: c.bin" in caplog.text
    (tmp_path / "b.bin").unlink()
    (tmp_path / "b.idx").unlink()
    with pytest.raises(DataError, match=r"b\.(bin|idx) is missing, though tokens\.json lists it"):
        TokenDataset(tmp_path, 16)
