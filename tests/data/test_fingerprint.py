import dataclasses
import json
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

from elastic_fsdp.data import Mixture
from elastic_fsdp.data.build import build_evaluation, build_training
from elastic_fsdp.data.fingerprint import differences, fingerprint
from elastic_fsdp.errors import DataError


class Samples:
    def __init__(self, fetch):
        self.fetch = fetch

    def __len__(self):
        return 50

    def __getitem__(self, index):
        return self.fetch(index)


@dataclasses.dataclass
class Pair:
    text: str
    label: int


def compare(saved, current):
    stored = json.loads(json.dumps(fingerprint(saved), allow_nan=False))
    return differences(stored, fingerprint(current))


def table(seed):
    return torch.randn(100, 64, generator=torch.Generator().manual_seed(seed))


KINDS = {
    "floats": lambda v, i: table(v)[i],
    "far from zero": lambda v, i: table(v)[i] + 1000,
    "bfloat16": lambda v, i: table(v)[i].bfloat16(),
    "not finite": lambda v, i: torch.cat([table(v)[i], torch.tensor([torch.nan, torch.inf])]),
    "augmented": lambda v, i: table(v)[i] + 0.1 * torch.randn(64) + np.random.rand() * random.random(),
    "token ids": lambda v, i: {"input_ids": [i, v, 3]},
    "image": lambda v, i: (np.random.default_rng(100 * v + i).integers(0, 255, (8, 8, 3), np.uint8), 0),
    "dataclass": lambda v, i: Pair(f"text {v} {i}", 1),
    "opaque parts": lambda v, i: {"handle": object(), "set": {"a", "b"}, "y": np.int64(i + v)},
    "private generator": lambda v, i: (np.random.default_rng().random(4), time.time_ns(), i + v),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_data_passes_and_other_data_of_the_same_length_is_noticed(kind):
    def dataset(version):
        return Samples(lambda index: KINDS[kind](version, index))

    assert compare(dataset(1), dataset(1)) == []
    assert "has changed in" in compare(dataset(1), dataset(2))[0]


def test_another_length_is_named():
    assert compare(range(1000), range(1200)) == ["the data had 1,000 samples, and now has 1,200"]


def test_another_order_is_noticed():
    assert compare(list(table(0)), list(table(0).flip(0)))


def test_file_names_in_samples_may_move():
    def dataset(folder):
        return [{"path": f"{folder}/{index}.png", "label": index} for index in range(20)]

    assert compare(dataset("/mnt/my data"), dataset("s3://bucket/images")) == []


def test_rounding_on_another_machine_is_no_difference():
    assert compare(list(table(0)), list(table(0) + 1e-5 * table(1))) == []


def test_rare_augmentation_by_a_private_generator_is_no_difference(caplog):
    private, rows = random.Random(0), table(0)
    dataset = Samples(lambda index: rows[index].flip(0) if private.random() < 0.1 else rows[index])
    assert [compare(dataset, dataset) for _ in range(20)] == [[]] * 20
    assert "cannot be repeated to the bit" in caplog.text


def test_a_random_split_is_the_same_everywhere_and_leaves_the_generators_alone():
    def part(number):
        return list(build_training(lambda: random_split(range(30), [20, 10])[number], 0))

    train = part(0)
    torch.rand(3)
    state = torch.get_rng_state()
    assert sorted(train + part(1)) == list(range(30))
    fingerprint(Samples(lambda _: torch.rand(2)))
    assert torch.equal(torch.get_rng_state(), state)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Stream(), "only be iterated.*by its index"),
        ((index for index in range(3)), "only be iterated"),
        (DataLoader(TensorDataset(torch.ones(3))), "give its dataset"),
        ({"train": [1], "test": [2]}, "'train', 'test'; return one split"),
        ("data.parquet", "ParquetDataset"),
        (None, "NoneType; return something with __len__"),
        ([], "no samples"),
    ],
)
def test_what_cannot_be_read_by_index_is_refused(dataset, message):
    with pytest.raises(DataError, match=f"Recipe.data .*{message}"):
        build_training(lambda: dataset, 0)
    with pytest.raises(DataError, match=f"Recipe.eval_data's set 'a' .*{message}"):
        build_evaluation(lambda: {"a": dataset}, 0)
    with pytest.raises(DataError, match=f"source 'a' .*{message}"):
        build_training(lambda: Mixture({"a": dataset}, {"a": 1}), 0)
