"""Tells a dataset which epoch its samples are for, through the `set_epoch` that plain loops call."""

import copy
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
from torch.utils.data import ConcatDataset, StackDataset, Subset

from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError


class Epochs:
    """Takes a dataset that has seen no epoch through its epochs, forwards only."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self.dataset = dataset
        self._parts = list({id(part): part for part in _parts_with_epochs(dataset)}.values())
        self._seed = seed
        self._next = 0

    @property
    def matter(self) -> bool:
        return bool(self._parts)

    def on_a_copy(self) -> "Epochs":
        """The same, but leaving the dataset as it is, unless it holds something that cannot be copied."""
        try:
            # The copy of a mapped file would be all of it, in memory.
            with patch.object(np.memmap, "__deepcopy__", lambda array, _: array):
                return Epochs(copy.deepcopy(self.dataset), self._seed)
        except Exception:
            return Epochs(self.dataset, self._seed)

    def advance_to(self, epoch: int) -> None:
        # No epoch is left out, since a shuffle in place depends on all those before it.
        while self._next <= epoch:
            with seeded(self._seed, self._next, 0, "epoch"):
                for part in self._parts:
                    _set_epoch(part, self._next)
            self._next += 1


def _parts_with_epochs(dataset: Any) -> Iterator[Any]:
    """The outermost datasets that have `set_epoch`. torch's wrappers do not pass the call on."""
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from _parts_with_epochs(dataset.dataset)
    elif isinstance(dataset, ConcatDataset | StackDataset):
        for part in dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets:
            yield from _parts_with_epochs(part)


def _set_epoch(dataset: Any, epoch: int) -> None:
    before = len(dataset)
    dataset.set_epoch(epoch)
    if len(dataset) != before:
        raise DataError(
            f"{type(dataset).__name__}.set_epoch({epoch}) changed the number of samples from {before:,} to "
            f"{len(dataset):,}, but a run's place in the data needs epochs of one length. Give __len__ a fixed "
            "value, and let set_epoch choose which samples fill it"
        )
