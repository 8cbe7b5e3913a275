"""Tells a dataset which epoch its samples are for, through the `set_epoch` that plain loops call."""

import os
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from elastic_fsdp.data.dataset_state import holds, remember, unshare_numbers
from elastic_fsdp.data.mixture import sources_of
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError


class Epochs:
    """Takes a dataset that has seen no epoch through its epochs. Each fork takes its own copy through them."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._parts = parts_with_epochs(dataset)
        self._seed = seed
        self._next = 0
        self._pid = os.getpid()
        self._put_back: Callable[[], None] | None = None

    @property
    def matter(self) -> bool:
        return bool(self._parts)

    def affect(self, other: Any) -> bool:
        """Whether another dataset is built on the same object, as the two halves of a split are."""
        return self.matter and holds(other, self._parts)

    def advance_to(self, epoch: int) -> None:
        if self._next == 0 and os.getpid() != self._pid:
            unshare_numbers(self._parts)
        elif self._next == 0:
            self._put_back = self._put_back or remember(self._parts)
        # No epoch is left out, since a shuffle in place depends on all those before it.
        while self._next <= epoch:
            with seeded(self._seed, self._next, 0, "epoch"):
                for part in self._parts:
                    _set_epoch(part, self._next)
            self._next += 1

    def reset(self) -> None:
        """Put this process's dataset back as it was before its first epoch."""
        if self._put_back:
            self._put_back()
        self._put_back = None
        self._next = 0


def epochs_by_source(data: Any, seed: int) -> dict[str, Epochs]:
    owners: dict[int, str] = {}
    for name, dataset in sources_of(data).items():
        for part in parts_with_epochs(dataset):
            if owners.setdefault(id(part), name) != name:
                raise DataError(
                    f"the Mixture's sources {owners[id(part)]!r} and {name!r} are built on one {type(part).__name__}, "
                    "which has set_epoch, but each source has its own epochs; build one for each"
                )
    return {name: Epochs(dataset, seed) for name, dataset in sources_of(data).items()}


def parts_with_epochs(dataset: Any) -> list[Any]:
    """The outermost datasets that have `set_epoch`, each once. torch's wrappers do not pass the call on."""
    return list({id(part): part for part in _parts_with_epochs(dataset)}.values())


def _parts_with_epochs(dataset: Any) -> Iterator[Any]:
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
