"""The plain loop's micro-batches. Only the order of the samples and the seeds are the product's."""

from itertools import groupby
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from elastic_fsdp.config import Config
from elastic_fsdp.data.epochs import parts_with_epochs
from elastic_fsdp.data.fingerprint import build_dataset
from elastic_fsdp.data.order import Order, groups_of
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.recipe import Recipe


class Batch(NamedTuple):
    size: int
    content: Any


class Samples:
    def __init__(self, recipe: Recipe, config: Config) -> None:
        self.collate = recipe.collate or default_collate
        self._config = config
        self._data = build_dataset(recipe.data, config.seed, "data")
        self._eval_data = build_dataset(recipe.eval_data, config.seed, "eval_data") if recipe.eval_data else ()
        self._order = Order(len(self._data), seed=config.seed, shuffle=config.shuffle, groups=groups_of(self._data))
        self._epoch: int | None = None

    def of_step(self, done: int) -> list[Batch]:
        """The micro-batches of the step that follows `done` steps."""
        batches = []
        size = self._config.global_batch
        for index, offsets in enumerate(self._split(range(done * size, (done + 1) * size))):
            with seeded(self._config.seed, done, index, "data"):
                batches.append(Batch(len(offsets), self.collate(self.at(offsets))))
        return batches

    def of_evaluation(self) -> list[Batch]:
        batches = []
        for index, indices in enumerate(self._split(range(len(self._eval_data)))):
            with seeded(self._config.seed, 0, index, "eval data"):
                batches.append(Batch(len(indices), self.collate(_fetch(self._eval_data, list(indices)))))
        return batches

    def at(self, offsets: range) -> Any:
        """The training samples at these places in the stream."""
        parts = []
        for epoch, part in groupby(offsets, lambda offset: offset // len(self._data)):
            if epoch != self._epoch:
                # What set_epoch draws must not shift the micro-batch's own random numbers.
                with seeded(self._config.seed, epoch, 0, "epoch"):
                    for dataset in parts_with_epochs(self._data):
                        dataset.set_epoch(epoch)
                self._epoch = epoch
            parts.append(_fetch(self._data, self._order.indices(list(part))))
        # __getitems__ may return a whole batch in place of a list.
        return parts[0] if len(parts) == 1 else [sample for part in parts for sample in part]

    def _split(self, places: range) -> list[range]:
        size = self._config.micro_batch
        return [places[start : start + size] for start in range(0, len(places), size)]


def _fetch(dataset: Any, indices: list[int]) -> Any:
    if hasattr(type(dataset), "__getitems__"):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
