import random
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset

from elastic_fsdp import Config, Recipe
from elastic_fsdp.data.epochs import Epochs
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order import Position
from elastic_fsdp.errors import DataError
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


def loader(dataset, *, rank=0, world=1, processes=0):
    config = Config(run="unused", steps=1, global_batch=10, micro_batch=4, loaders=processes, shuffle=False)
    return closing(Loader(dataset, list, config, rank=rank, world=world))


def samples(loader, steps):
    batches = [micro for _ in range(steps) for micro in loader.next_step() if micro.index is not None]
    return [sample for micro in batches for sample in micro.batch]


DATASETS = {
    "plain": Stamped,
    "batched": Batched,
    "uncopyable": Uncopyable,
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


def test_a_mapped_file_is_not_copied_into_memory(tmp_path):
    dataset = Stamped()
    dataset.tokens = np.memmap(tmp_path / "tokens.bin", mode="w+", shape=7)
    copied = Epochs(dataset, 0).on_a_copy().dataset
    assert copied is not dataset and copied.tokens is dataset.tokens


class StartsAtZero(Stamped):
    epoch = 0


@pytest.mark.parametrize("kind", [Stamped, StartsAtZero])
def test_a_run_trains_on_every_epoch_across_a_resume(tmp_path, kind):
    dataset = kind(10)
    recipe = Recipe(
        model=lambda: torch.nn.Linear(1, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        data=lambda: dataset,
        loss=lambda model, batch: (model(batch.float()[:, None]).sum(), len(batch), {"epoch": batch.sum()}),
    )
    events = [event for steps in (3, 7) for event in fit(tmp_path, recipe, steps=steps, global_batch=10)]
    assert [metrics["epoch"] for metrics in of_kind(events, "step", "metrics")] == list(range(7))
