"""Every format gives the samples that its definition says."""

import pickle
import shutil
import struct

import numpy as np
import pytest
import torch

from elastic_fsdp.data import TokenDataset, terms
from elastic_fsdp.data.cache import Need
from elastic_fsdp.storage import Storage
from tests.support.token_files import (
    all_samples,
    as_lists,
    expected_samples,
    flat,
    megatron_index,
    random_documents,
    write_megatron,
)

DOCUMENTS = random_documents(60)
TOKENS = flat(DOCUMENTS)
UNDIVIDED = expected_samples([[TOKENS]], 16)


def test_a_small_example(tmp_path):
    write_megatron(tmp_path / "a", [[[10, 11, 12]], [[13], [14, 15]], [[16, 17, 18, 19]]])
    assert all_samples(TokenDataset(tmp_path, 4)) == [
        {"input_ids": [10, 11, 12, 13], "targets": [11, 12, 13, 14], "position_ids": [0, 1, 2, 0]},
        {"input_ids": [14, 15, 16, 17], "targets": [15, 16, 17, 18], "position_ids": [0, 1, 0, 1]},
    ]


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(
    ("dtype", "seq_len", "sequences", "multimodal"),
    [
        ("uint8", 1, (1, 1), False),
        ("int8", 7, (0, 3), False),
        ("int16", 255, (1, 9), True),
        ("uint16", 256, (1, 1), True),
        ("int32", 300, (0, 1), False),
        ("int64", 16, (2, 2), False),
    ],
)
def test_megatron_files(tmp_path, dtype, seq_len, sequences, multimodal):
    documents = random_documents(20 + 2 * seq_len, sequences=sequences, seed=seq_len)
    write_megatron(tmp_path / "a", documents, dtype, multimodal=multimodal)
    assert all_samples(TokenDataset(tmp_path, seq_len)) == expected_samples(documents, seq_len)


@pytest.mark.usefixtures("either_way")
def test_as_many_documents_as_sequences_need_not_be_one_each(tmp_path):
    documents = [[[1, 2], [3]]] * 200 + [[]] * 200
    write_megatron(tmp_path / "a", documents)
    assert all_samples(TokenDataset(tmp_path, 8)) == expected_samples(documents, 8)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize(("firsts", "positions"), [([0], [0, 1, 0, 1, 0, 1]), ([0, 1], [0, 1, 0, 1, 2, 3])])
def test_documents_that_were_never_ended(tmp_path, firsts, positions):
    np.arange(7, dtype="uint16").tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(megatron_index([2, 2, 3], firsts, "uint16"))
    assert TokenDataset(tmp_path, 6)[0]["position_ids"].tolist() == positions


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", ">i4", "<u4", "<i8", "<u8"])
def test_npy_and_bare_files(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.array(TOKENS, dtype))
    np.array(TOKENS, dtype).tofile(tmp_path / "bare.bin")
    assert all_samples(TokenDataset(tmp_path / "a.npy", 16)) == UNDIVIDED
    assert all_samples(TokenDataset(tmp_path, 16, dtype)) == 2 * UNDIVIDED


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_rows_of_an_npy_lie_end_to_end(tmp_path, version):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array(file, np.array(TOKENS[:700]).reshape(-1, 10), version)
    assert all_samples(TokenDataset(tmp_path, 16)) == UNDIVIDED[: 699 // 16]


@pytest.mark.parametrize("name", ["raw.npy", "train.tokens", "TRAIN.BIN"])
def test_a_bare_file_may_have_any_name(tmp_path, name):
    np.array(TOKENS, "uint16").tofile(tmp_path / name)
    assert all_samples(TokenDataset(tmp_path / name, 16, torch.uint16)) == UNDIVIDED


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "uint16"), (20240801, 7, "uint32")])
def test_the_header_of_llm_c_is_not_taken_for_tokens(tmp_path, magic, version, dtype):
    header = struct.pack("<3i", magic, version, len(TOKENS)).ljust(1024, b"\0")
    (tmp_path / "a.bin").write_bytes(header + np.array(TOKENS, dtype).tobytes())
    assert all_samples(TokenDataset(tmp_path, 16)) == all_samples(TokenDataset(tmp_path, 16, dtype)) == UNDIVIDED


def test_every_way_to_name_the_files(tmp_path, location):
    other = random_documents(40, seed=1)
    write_megatron(tmp_path / "a_text.document", DOCUMENTS)
    write_megatron(tmp_path / "b", other, "int32")
    for name in ("a_text.document.bin", "a_text.document.idx", "b.bin", "b.idx"):
        Storage(location).put(f"web/{name}", [(tmp_path / name).read_bytes()])
    for name in ("README.md", "added_tokens.json", "tokens.json", "meta.pkl"):
        Storage(location).put(f"web/{name}", [b"{}"])
    a, b = expected_samples(DOCUMENTS, 200), expected_samples(other, 200)
    for path in ("", "/web", "/web/", "/web/*", "/web/*.bin", "/*/*.idx"):
        assert all_samples(TokenDataset(location + path, 200)) == a + b, path
    for extension in ("", ".bin", ".idx"):
        assert all_samples(TokenDataset(f"{location}/web/a_text.document{extension}", 200)) == a
    assert all_samples(TokenDataset([f"{location}/web/b", f"{location}/web/a*"], 200)) == b + a


@pytest.mark.usefixtures("either_way")
def test_a_planned_block_may_span_files(tmp_path):
    files = [random_documents(count, seed=count) for count in (30, 4, 50)]
    for number, documents in enumerate(files):
        write_megatron(tmp_path / str(number), documents)
    expected = [sample for documents in files for sample in expected_samples(documents, 8)]
    dataset = TokenDataset(tmp_path, 8)
    block = range(3, len(dataset) - 2)
    dataset.sample_groups.cache.plan([Need(block, lambda count: np.array(block[:count]), False)], keep_others=False)
    dataset[3]
    shutil.rmtree(tmp_path)
    assert [as_lists(dataset[index]) for index in block] == expected[3:-2]


def test_indices_origins_and_copies(tmp_path):
    write_megatron(tmp_path / "a", DOCUMENTS)
    write_megatron(tmp_path / "b", DOCUMENTS)
    dataset = TokenDataset(tmp_path, 16)
    expected = expected_samples(DOCUMENTS, 16)
    dataset[np.int64(0)]["input_ids"].zero_()
    assert [as_lists(sample) for sample in dataset] == 2 * expected
    assert as_lists(dataset[-1]) == expected[-1]
    assert dataset.origin(len(expected) + 2) == f"{tmp_path}/b.bin, tokens 32 to 48"
    assert [part[:2] for part in dataset.sample_groups.files] == [("a.bin", len(expected)), ("b.bin", len(expected))]
    assert all_samples(pickle.loads(pickle.dumps(dataset))) == 2 * expected


def test_the_digest_follows_the_content_and_not_the_place(tmp_path):
    def digest(name, documents, dtype="uint16"):
        write_megatron(tmp_path / name, documents, dtype)
        return TokenDataset(tmp_path / name, 16).content_digest()

    large = random_documents(300, longest=1000)
    assert digest("a", large) == digest("moved/b", large, "int32")
    assert digest("c", [*large, [[1]]]) != digest("d", [*large, [[2]]])
    assert digest("e", [*large[:-1], [large[-1][0], [1]]]) != digest("f", [*large[:-1], [[*large[-1][0], 1]]])


def test_a_worker_keeps_the_files_of_the_driver(tmp_path):
    write_megatron(tmp_path / "b", DOCUMENTS)
    with terms.under(job := terms.Terms()):
        TokenDataset(tmp_path, 16)
    write_megatron(tmp_path / "a", random_documents(9, seed=1))
    with terms.under(pickle.loads(pickle.dumps(job))):
        assert all_samples(TokenDataset(tmp_path, 16)) == expected_samples(DOCUMENTS, 16)


def test_what_is_left_out_is_said(tmp_path, caplog):
    for name, length in {"long": 150, "short": 100, "void": 0}.items():
        write_megatron(tmp_path / name, [[[1] * length]] * bool(length))
    assert len(TokenDataset(tmp_path, 100)) == 1
    assert "left out 2 files too short for a sample, which takes 101 tokens: short.bin, void.bin" in caplog.text
    assert "149 of 250 tokens (60%) are left over" in caplog.text
    caplog.clear()
    TokenDataset(tmp_path / "long", 149)
    assert not caplog.text


def test_the_shuffles_that_megatron_leaves_are_not_taken_for_tokens(tmp_path, caplog):
    write_megatron(tmp_path / "web/a", DOCUMENTS)
    (tmp_path / "web/a/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(tmp_path / "web/a/cache/GPTDataset_indices/0f-GPTDataset-train-shuffle_index.npy", np.arange(50))
    np.save(tmp_path / "web/a_train_indexmap_50ns_16sl_1234s_doc_idx.npy", np.arange(50))
    expected = expected_samples(DOCUMENTS, 16)
    assert all_samples(TokenDataset(tmp_path / "web/a", 16)) == expected
    assert "left out" not in caplog.text
    assert all_samples(TokenDataset(tmp_path / "web", 16)) == expected
    assert "left out arrays beside the .bin and .idx pairs: a/cache/" in caplog.text
    np.save(tmp_path / "more.npy", np.arange(50))
    assert len(TokenDataset(tmp_path, 16)) == len(expected) + 3
