"""What is fetched and held does not grow faster than the work."""

import pickle
import random
import struct
import tracemalloc

import numpy as np
import pytest

from elastic_fsdp.data import TokenDataset, terms
from elastic_fsdp.data.cache import Need
from elastic_fsdp.data.files import data_file
from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.storage import Storage
from tests.support.proxy import proxied
from tests.support.token_files import all_samples, expected_samples, megatron_index, random_documents, write_megatron


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a data file."""
    sizes, read_into = [], DataFile.read_into

    def counted(file, start, out):
        sizes.append(len(out))
        read_into(file, start, out)

    monkeypatch.setattr(DataFile, "read_into", counted)
    monkeypatch.setattr(data_file, "_HASHED_WHOLE", 0)  # Files in a bucket are not hashed.
    return sizes


def write_sparse(prefix, documents, length):
    """Only the index's header and last sequence are written."""
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * documents * length)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1))
        file.seek(34 + 4 * documents - 4)
        file.write(struct.pack("<i", length))
        file.seek(34 + 12 * documents - 8)
        file.write(struct.pack("<q", 2 * (documents - 1) * length))
        file.truncate(42 + 20 * documents)


def test_a_trillion_tokens_open_with_a_few_reads_of_each_file(tmp_path, reads):
    for number in range(20):
        write_sparse(tmp_path / str(number), 50_000_000, 1000)
    TokenDataset(tmp_path / "0", 8192)  # Its imports are not to be measured.
    reads.clear()
    tracemalloc.start()
    dataset = TokenDataset(tmp_path, 8192)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(dataset) == 20 * (50_000_000_000 // 8192)
    assert sum(reads) < 2 << 20
    assert peak < 4 << 20
    assert len(pickle.dumps(dataset)) < 20_000


@pytest.mark.parametrize(("documents", "mean", "requests"), [(2000, 500, 1.1), (60_000, 5, 1.1), (1_200_000, 5, 4.5)])
def test_an_epoch_on_four_workers_fetches_the_files_about_once(tmp_path, reads, documents, mean, requests):
    seq_len = 64
    lengths = np.random.default_rng(0).geometric(1 / mean, documents)
    in_document = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    in_document.astype("uint16").tofile(tmp_path / "a.bin")
    (tmp_path / "a.idx").write_bytes(megatron_index(lengths, range(documents + 1), "uint16"))
    with terms.under(job := terms.Terms()):
        groups = TokenDataset(tmp_path, seq_len).sample_groups
    blocks = [range(groups.length)[start : start + groups.sizes] for start in range(0, groups.length, groups.sizes)]
    random.Random(0).shuffle(blocks)
    for worker in range(4):
        with terms.under(pickle.loads(pickle.dumps(job))):
            dataset = TokenDataset(tmp_path, seq_len)
        for block in blocks[worker::4]:
            need = Need(block, lambda count, block=block: np.array(block[:count]), False)
            dataset.sample_groups.cache.plan([need], keep_others=False)
            for sample in (dataset[block[0]], dataset[block[-1]]):
                assert (sample["position_ids"].numpy() == np.minimum(sample["input_ids"].numpy(), range(seq_len))).all()
    assert sum(reads) <= 1.3 * sum(file.stat().st_size for file in tmp_path.iterdir())
    assert len(reads) <= requests * len(blocks)


def test_a_list_of_files_costs_what_their_folder_does(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(data_file, "_HASHED_WHOLE", 1 << 20)
    for number in range(10):
        write_sparse(tmp_path / str(number), 30_000, 1000)
    by_folder = TokenDataset(tmp_path, 8192).sample_groups, sum(reads)
    reads.clear()
    assert (TokenDataset(sorted(tmp_path.glob("*.bin")), 8192).sample_groups, sum(reads)) == by_folder


def test_random_access_fetches_and_keeps_single_samples(tmp_path, reads):
    np.save(tmp_path / "a.npy", np.ones(1_000_000, "uint16"))
    dataset = TokenDataset(tmp_path, 100)
    reads.clear()
    for index in [*range(500), 499, 498, 0]:
        dataset[index]
    assert reads == [202] * 501


def test_a_worker_builds_the_dataset_with_no_request(tmp_path, bucket, s3_server, monkeypatch):
    documents = random_documents(30)
    write_megatron(tmp_path / "a", documents)
    for name in ("a.bin", "a.idx"):
        Storage(bucket).put(f"web/{name}", [(tmp_path / name).read_bytes()])
    with terms.under(job := terms.Terms()):
        TokenDataset(f"{bucket}/web", 64)
    with proxied(s3_server, monkeypatch) as proxy, terms.under(pickle.loads(pickle.dumps(job))):
        dataset = TokenDataset(f"{bucket}/web", 64)
        dataset.limit_ids(100)
        dataset.content_digest()
        assert not proxy.requests
        assert all_samples(dataset) == expected_samples(documents, 64)
        assert len(proxy.requests) == len(dataset)
