import multiprocessing
import random
import threading
import time
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from elastic_fsdp import Config, Recipe
from elastic_fsdp.data import changes
from elastic_fsdp.data.dataset_state import remember
from elastic_fsdp.data.fingerprint import fingerprint
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.errors import DataError, ResumeMismatch
from tests.support.in_process import fit, of_kind


class Stamped:
    """Its samples are the epoch, which it has only once it has been told."""

    def __init__(self, length=7):
        self.length = length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.epoch


class Batched(Stamped):
    def __getitems__(self, indices):
        return [self.epoch] * len(indices)


class Uncopyable(Stamped):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class ThroughAClosure(Stamped):
    epoch = 0

    def __init__(self):
        super().__init__()
        self.transform = lambda: self.epoch

    def __getitem__(self, index):
        return self.transform()


class Shared(Stamped):
    """As datasets are written for a DataLoader's persistent workers. Each fetch gives the other forks time."""

    def __init__(self):
        super().__init__()
        self.value, self.tensor = multiprocessing.Value("i", 0), torch.tensor(0).share_memory_()

    def set_epoch(self, epoch):
        self.value.value = epoch
        self.tensor.fill_(epoch)

    def __getitem__(self, index):
        time.sleep(0.002)
        return (self.value.value + self.tensor.item()) / 2


class Reshuffled:
    def __init__(self):
        self.items = list(range(7))

    def set_epoch(self, epoch):
        random.shuffle(self.items)
        self.shift = torch.randint(1000, ()).item()

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index] + self.shift


def loader(dataset, collate=list, *, rank=0, world=1, processes=0):
    config = Config(run="unused", steps=1, global_batch=10, micro_batch=4, loaders=processes, shuffle=False)
    return closing(Loader(dataset, collate, config, rank=rank, world=world))


def samples(loader, steps):
    batches = [micro for _ in range(steps) for micro in loader.next_step() if micro.index is not None]
    return [sample for micro in batches for sample in micro.batch]


DATASETS = {
    "plain": Stamped,
    "batched": Batched,
    "uncopyable": Uncopyable,
    "closure": ThroughAClosure,
    "shared": Shared,
    "subset": lambda: Subset(Stamped(20), range(3, 10)),
    "concat": lambda: ConcatDataset([Subset(Stamped(), [0, 1, 2]), Stamped(4)]),
    "stack": lambda: StackDataset(epoch=Batched(), other=range(7)),
}


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("name", DATASETS)
def test_each_sample_comes_from_its_own_epoch_also_after_seeking_back(name, processes):
    with loader(DATASETS[name](), processes=processes) as stream:
        found = samples(stream, 3)
        stream.seek(1, Position(10))
        found += samples(stream, 1)
    epochs = [sample["epoch"] if name == "stack" else sample for sample in found]
    assert epochs == [offset // 7 for offset in (*range(30), *range(10, 20))]


@pytest.mark.parametrize("processes", [0, 2])
def test_a_shuffle_in_place_is_the_same_on_every_rank_and_after_a_resume(processes):
    dataset = Reshuffled()
    with loader(dataset) as stream:
        expected = samples(stream, 5)
    assert len({tuple(expected[start : start + 7]) for start in range(0, 49, 7)}) == 7
    for rank, part in enumerate((expected[40:44], expected[44:48], expected[48:])):
        with loader(dataset, rank=rank, world=3, processes=processes) as stream:
            for step in (4, 0, 4):
                stream.seek(step, Position(10 * step))
                found = samples(stream, 1)
            assert found == part


def test_a_length_that_changes_is_refused():
    class Growing(Stamped):
        def set_epoch(self, epoch):
            self.epoch, self.length = epoch, 7 + epoch

    with loader(Subset(Growing(), range(7))) as stream, pytest.raises(DataError, match=r"set_epoch\(1\).*7 to 8"):
        samples(stream, 1)


@pytest.mark.parametrize("processes", [0, 2])
def test_collate_and_an_evaluation_on_the_same_object_see_the_epoch(processes):
    dataset = Stamped(20)
    with loader(Subset(dataset, range(10)), lambda batch: [dataset.epoch], processes=processes) as stream:
        for epoch in range(3):
            assert samples(stream, 1) == [epoch] * 3
            assert [micro.batch for micro in stream.eval_batches(Subset(dataset, [19]))] == [[epoch]]
    assert vars(dataset) == {"length": 20}


def test_what_a_dataset_holds_is_put_back_in_place_but_for_mapped_files(tmp_path):
    dataset = Stamped()
    dataset.tokens = np.memmap(tmp_path / "tokens.bin", mode="w+", shape=7)
    dataset.orders = orders = [{"buckets": [[0, 1, 2]]}, np.arange(9)[3:], torch.arange(3)]
    dataset.generators = (random.Random(0), np.random.default_rng(0), torch.Generator().manual_seed(0))

    def use():
        python, numpy, pytorch = dataset.generators
        orders[0]["buckets"][0].append(python.random())
        orders[1] += numpy.integers(1, 99)
        orders[2] += torch.randint(1, 99, (), generator=pytorch)
        dataset.tokens += 1
        return str(dataset.orders)

    put_back = remember([dataset])
    first = use()
    put_back()
    assert use() == first
    assert dataset.tokens[0] == 2


class StartsAtZero(Stamped):
    epoch = 0


def job(run, dataset, steps):
    recipe = Recipe(
        model=lambda: torch.nn.Linear(1, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        data=lambda: dataset,
        loss=lambda model, batch: (model(batch.float()[:, None]).sum(), len(batch), {"epoch": batch.sum()}),
    )
    return fit(run, recipe, steps=steps, global_batch=10)


@pytest.mark.parametrize("kind", [Stamped, StartsAtZero])
def test_a_run_trains_on_every_epoch_across_a_resume(tmp_path, kind):
    dataset = kind(10)
    events = job(tmp_path, dataset, 3) + job(tmp_path, dataset, 7)
    assert [metrics["epoch"] for metrics in of_kind(events, "step", "metrics")] == list(range(7))


def test_a_resume_does_not_begin_or_stop_calling_set_epoch_in_silence(tmp_path, monkeypatch):
    with monkeypatch.context() as older_release:
        older_release.setattr(changes, "describe", lambda data, *_: fingerprint(data) | {"edition": 2})
        job(tmp_path, [0] * 10, 1)
    for steps, told in ((2, True), (3, False)):
        assert any("never called" in event.message for event in job(tmp_path, StartsAtZero(10), steps)) == told
    with pytest.raises(ResumeMismatch, match="no longer has set_epoch"):
        job(tmp_path, [0] * 10, 4)
