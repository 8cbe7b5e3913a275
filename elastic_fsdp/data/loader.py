"""Cuts the stream of samples into steps and micro-batches, and gives each rank its share."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from elastic_fsdp.data.order import Order, Position, groups_of
from elastic_fsdp.data.prefetch import Prefetcher
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import ElasticError

Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class MicroBatch:
    index: int | None  # Its number within the step, or None for a filler, whose samples must count for nothing.
    size: int
    batch: Any


@dataclass(frozen=True)
class StepBatches:
    """One rank's micro-batches of a step. Every rank has equally many. It can be iterated once."""

    count: int  # Real micro-batches, over all ranks.
    samples: int  # Real samples, over all ranks.
    _batches: Iterator[MicroBatch]

    def __iter__(self) -> Iterator[MicroBatch]:
        return self._batches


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
        self._fetch = functools.partial(_fetch, dataset, collate, order, seed, "data")
        self._prefetcher = Prefetcher(self._fetch, processes) if processes else None
        self._tasks_of_step = functools.partial(_tasks_of_step, micro_batch=micro_batch, rank=rank, world=world)
        self._global_batch = global_batch
        self._count = math.ceil(global_batch / micro_batch)
        self._rounds = math.ceil(self._count / world)
        self._step = 0
        self.position = Position()  # After the step that `next_step` last returned.
        self._stream: Iterator[MicroBatch] | None = None

    def seek(self, step: int, position: Position) -> None:
        """Go on from `position`, with `step` steps completed."""
        self._step = step
        self.position = position
        self._stream = self._start_stream()

    def next_step(self) -> StepBatches:
        stream = self._stream or self._start_stream()
        # The stream is put back only once the step has been read to its end, so a step that was dropped
        # half-way cannot shift the next.
        self._stream = None
        self._step += 1
        _, position = self.position.take(self._global_batch)
        self.position = position

        def batches() -> Iterator[MicroBatch]:
            for number in range(1, self._rounds + 1):
                batch = next(stream)
                if number == self._rounds and self.position is position and self._stream is None:
                    self._stream = stream
                yield batch

        return StepBatches(self._count, self._global_batch, batches())

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def _start_stream(self) -> Iterator[MicroBatch]:
        tasks = self._tasks_from(self._step, self.position)
        return self._prefetcher.map(tasks) if self._prefetcher else (self._fetch(task) for task in tasks)

    def _tasks_from(self, first_step: int, position: Position) -> Iterator[_Task]:
        for step in count(first_step):
            offsets, position = position.take(self._global_batch)
            yield from self._tasks_of_step(step, offsets)


def eval_batches(
    dataset: Any, *, collate: Collate | None, seed: int, micro_batch: int, rank: int, world: int
) -> StepBatches:
    """Return one ordered pass as a single step, with the same randomness every time."""
    length = len(dataset)
    order = Order(length, seed=seed, shuffle=False)
    tasks = _tasks_of_step(0, range(length), micro_batch=micro_batch, rank=rank, world=world)
    batches = (_fetch(dataset, collate, order, seed, "eval data", task) for task in tasks)
    return StepBatches(math.ceil(length / micro_batch), length, batches)


def _tasks_of_step(step: int, offsets: Sequence[int], *, micro_batch: int, rank: int, world: int) -> Iterable[_Task]:
    last = (len(offsets) - 1) // micro_batch
    for first in range(0, last + 1, world):
        # A filler repeats the step's last micro-batch, so that a rank never reads backwards in the stream.
        index = min(first + rank, last)
        yield _Task(step, index, first + rank > last, offsets[index * micro_batch : (index + 1) * micro_batch])


def _fetch(dataset: Any, collate: Collate | None, order: Order, seed: int, purpose: str, task: _Task) -> MicroBatch:
    indices = order.indices(task.offsets)
    try:
        with _one_thread(), seeded(seed, task.step, task.index_in_step, purpose):
            # __getitems__ is torch's protocol for fetching several samples in one call.
            getitems = getattr(type(dataset), "__getitems__", None)
            samples = getitems(dataset, indices) if getitems else [dataset[index] for index in indices]
            batch = (collate or default_collate)(samples)
    except ElasticError:
        raise
    except Exception as error:
        more = " and more" if len(indices) > 16 else ""
        error.add_note(f"The micro-batch was made of samples {indices[:16]}{more} of the {purpose}.")
        raise
    return MicroBatch(None if task.filler else task.index_in_step, len(indices), batch)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute on one thread, as a prefetch process does. The number of threads can change the last bits of a sum."""
    with ExitStack() as stack:
        if torch.get_num_threads() > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
