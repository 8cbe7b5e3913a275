"""Cuts the stream into steps and micro-batches, and deals the micro-batches to the ranks."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from elastic_fsdp.data.order import Order, Position, groups_of
from elastic_fsdp.data.prefetch import Prefetcher
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import ElasticError

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class MicroBatch:
    index: int | None
    """Its number within the step, or None for a filler, whose samples are real but must count for nothing."""
    size: int
    batch: Any


@dataclass(frozen=True)
class StepBatches:
    """One rank's micro-batches of a step, one for each round. It can be iterated once."""

    count: int
    """Real micro-batches, over all ranks."""
    rounds: int
    samples: int
    """Real samples, over all ranks."""
    _batches: Iterator[MicroBatch]

    def __iter__(self) -> Iterator[MicroBatch]:
        return self._batches

    def __len__(self) -> int:
        return self.rounds


class _Task(NamedTuple):
    step: int
    index_in_step: int
    filler: bool
    offsets: Sequence[int]


class Loader:
    """One rank's part of the training stream. Its processes start at once, and fetch after a `seek`."""

    def __init__(
        self,
        dataset: Any,
        *,
        collate: Collate | None,
        seed: int,
        shuffle: bool,
        global_batch: int,
        micro_batch: int,
        rank: int,
        world: int,
        processes: int,
    ) -> None:
        order = Order(len(dataset), seed=seed, shuffle=shuffle, groups=groups_of(dataset))
        self._prefetcher = Prefetcher(functools.partial(_fetch, dataset, collate, order, seed, "data"), processes)
        self._deal = functools.partial(_deal, micro_batch=micro_batch, rank=rank, world=world)
        self._global_batch = global_batch
        self._count = -(-global_batch // micro_batch)
        self._rounds = -(-self._count // world)
        self._step, self._position = 0, Position()
        self._stream: Iterator[MicroBatch] | None = None

    @property
    def position(self) -> Position:
        """The position after the step that `next_step` last returned."""
        return self._position

    def seek(self, step: int, position: Position) -> None:
        """Go on from `position`, with `step` steps completed."""
        self._step, self._position = step, position
        self._stream = self._start()

    def next_step(self) -> StepBatches:
        # The stream is handed back only once the step has been read to its end, so one that was dropped
        # half-way cannot shift the next.
        stream, self._stream = self._stream or self._start(), None
        _, position = self._position.take(self._global_batch)
        self._step, self._position = self._step + 1, position

        def batches() -> Iterator[MicroBatch]:
            for left in reversed(range(self._rounds)):
                batch = next(stream)
                if not left and self._position is position and self._stream is None:
                    self._stream = stream
                yield batch

        return StepBatches(self._count, self._rounds, self._global_batch, batches())

    def close(self) -> None:
        self._prefetcher.close()

    def _start(self) -> Iterator[MicroBatch]:
        deal, size = self._deal, self._global_batch

        def tasks(first: int, position: Position) -> Iterator[_Task]:
            for step in count(first):
                offsets, position = position.take(size)
                yield from deal(step, offsets)

        return self._prefetcher.map(tasks(self._step, self._position))


def eval_batches(
    dataset: Any, *, collate: Collate | None, seed: int, micro_batch: int, rank: int, world: int, processes: int = 0
) -> StepBatches:
    """One ordered pass as a single step, with the same randomness every time. Its processes end with it."""
    length = len(dataset)
    fetch = functools.partial(_fetch, dataset, collate, Order(length, seed=seed, shuffle=False), seed, "eval data")

    def batches() -> Iterator[MicroBatch]:
        prefetcher = Prefetcher(fetch, processes)
        try:
            yield from prefetcher.map(_deal(0, range(length), micro_batch=micro_batch, rank=rank, world=world))
        finally:
            prefetcher.close()

    micro_batches = -(-length // micro_batch)
    return StepBatches(micro_batches, -(-micro_batches // world), length, batches())


def _deal(step: int, offsets: Sequence[int], *, micro_batch: int, rank: int, world: int) -> Iterable[_Task]:
    last = (len(offsets) - 1) // micro_batch
    for first in range(0, last + 1, world):
        # A filler repeats the step's last micro-batch, so that a rank never reads backwards in the stream.
        index = min(first + rank, last)
        yield _Task(step, index, first + rank > last, offsets[index * micro_batch : (index + 1) * micro_batch])


def _fetch(dataset: Any, collate: Collate | None, order: Order, seed: int, purpose: str, task: _Task) -> MicroBatch:
    indices = order.indices(task.offsets)
    try:
        with seeded(seed, task.step, task.index_in_step, purpose):
            # __getitems__ is torch's protocol for fetching several samples in one call.
            several = getattr(type(dataset), "__getitems__", None)
            samples = several(dataset, indices) if several else [dataset[index] for index in indices]
            batch = (collate or default_collate)(samples)
    except ElasticError:
        raise
    except Exception as error:
        more = " and more" if len(indices) > 16 else ""
        error.add_note(f"The micro-batch was made of samples {indices[:16]}{more} of the {purpose}.")
        raise
    return MicroBatch(None if task.filler else task.index_in_step, len(indices), batch)
