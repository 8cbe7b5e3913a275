"""Cuts the stream of samples into steps and micro-batches, and gives each rank its share."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from elastic_fsdp.config import Config
from elastic_fsdp.data.epochs import Epochs
from elastic_fsdp.data.order import Order, Position, groups_of
from elastic_fsdp.data.prefetch import Prefetcher
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError, ElasticError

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

    def __init__(self, dataset: Any, collate: Collate | None, config: Config, *, rank: int, world: int) -> None:
        self._collate = collate or default_collate
        self._config = config
        self._rank = rank
        self._world = world
        self._length = len(dataset)
        self._order = Order(self._length, seed=config.seed, shuffle=config.shuffle, groups=groups_of(dataset))
        self._epochs = Epochs(dataset, config.seed)
        self._fetch_task = functools.partial(self._fetch, dataset, self._order, "data", by_epoch=self._epochs.matter)
        self._prefetcher = self._fork() if config.loaders else None
        self._forks_have_fetched = False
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
        offsets, position = self.position.take(self._config.global_batch)
        self.position = position
        micro_batches = math.ceil(len(offsets) / self._config.micro_batch)
        rounds = math.ceil(micro_batches / self._world)

        def batches() -> Iterator[MicroBatch]:
            for number in range(1, rounds + 1):
                batch = next(stream)
                if number == rounds and self.position is position and self._stream is None:
                    self._stream = stream
                yield batch

        return StepBatches(micro_batches, len(offsets), batches())

    def eval_batches(self, dataset: Any) -> StepBatches:
        """Return one ordered pass over another dataset as a single step, with the same randomness every time."""
        if self._epochs.affect(dataset):  # It is then at the epoch of the last sample, as in a plain loop.
            self._epochs.advance_to(max(self.position.offset - 1, 0) // self._length)
        length = len(dataset)
        order = Order(length, seed=self._config.seed, shuffle=False)
        tasks = self._tasks_of_step(0, range(length))
        batches = (self._fetch(dataset, order, "eval data", task) for task in tasks)
        return StepBatches(math.ceil(length / self._config.micro_batch), length, batches)

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._epochs.reset()  # The dataset may be the caller's own, and serve another job.

    def _start_stream(self) -> Iterator[MicroBatch]:
        tasks = self._tasks_from(self._step, self.position)
        self._epochs.reset()  # The stream may begin before the epoch that an earlier one has reached.
        if self._prefetcher is None:
            return map(self._fetch_task, tasks)
        if self._epochs.matter and self._forks_have_fetched:
            self._prefetcher.close()
            self._prefetcher = self._fork()
        self._forks_have_fetched = True
        return self._prefetcher.map(tasks)

    def _fork(self) -> Prefetcher:
        return Prefetcher(self._fetch_task, self._config.loaders)

    def _tasks_from(self, first_step: int, position: Position) -> Iterator[_Task]:
        for step in count(first_step):
            offsets, position = position.take(self._config.global_batch)
            yield from self._tasks_of_step(step, offsets)

    def _tasks_of_step(self, step: int, offsets: Sequence[int]) -> Iterator[_Task]:
        size = self._config.micro_batch
        last = (len(offsets) - 1) // size
        for first in range(0, last + 1, self._world):
            # A filler repeats the step's last micro-batch, so that a rank never reads backwards in the stream.
            index = min(first + self._rank, last)
            yield _Task(step, index, first + self._rank > last, offsets[index * size : (index + 1) * size])

    def _fetch(self, dataset: Any, order: Order, purpose: str, task: _Task, *, by_epoch: bool = False) -> MicroBatch:
        indices = order.indices(task.offsets)
        try:
            with _one_thread(), seeded(self._config.seed, task.step, task.index_in_step, purpose):
                samples = self._samples_by_epoch(dataset, task.offsets) if by_epoch else _samples(dataset, indices)
                batch = self._collate(samples)
        except ElasticError:
            raise
        except Exception as error:
            more = " and more" if len(indices) > 16 else ""
            error.add_note(f"The micro-batch was made of samples {indices[:16]}{more} of the {purpose}.")
            raise
        return MicroBatch(None if task.filler else task.index_in_step, len(indices), batch)

    def _samples_by_epoch(self, dataset: Any, offsets: Sequence[int]) -> Any:
        parts = []
        for epoch, within in groupby(offsets, lambda offset: offset // self._length):
            self._epochs.advance_to(epoch)
            parts.append(_samples(dataset, self._order.indices(list(within))))
        if len(parts) == 1:
            return parts[0]
        if not all(isinstance(part, list | tuple) for part in parts):
            raise DataError(
                f"a micro-batch spans two epochs, but __getitems__ returns a {type(parts[0]).__name__}, which cannot "
                "be joined with another; return a list of samples, and stack them in Recipe.collate"
            )
        return [sample for part in parts for sample in part]


def _samples(dataset: Any, indices: list[int]) -> Any:
    # __getitems__ is torch's protocol for fetching several samples in one call.
    getitems = getattr(type(dataset), "__getitems__", None)
    return getitems(dataset, indices) if getitems else [dataset[index] for index in indices]


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute on one thread, as a prefetch process does. The number of threads can change the last bits of a sum."""
    with ExitStack() as stack:
        if torch.get_num_threads() > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
