"""The plain loop's micro-batches. Only the order of the samples and the seeds are the product's."""

from contextlib import closing
from itertools import groupby
from typing import Any, NamedTuple

from torch.utils.data import default_collate

from elastic_fsdp.config import Config
from elastic_fsdp.data.epochs import parts_with_epochs
from elastic_fsdp.data.mixture import sources_of
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.data.stream.lane import Lane
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.distributed.seeding import seeded


class Batch(NamedTuple):
    size: int
    content: Any


class Samples:
    def __init__(self, data: Any, collate: Any, config: Config) -> None:
        self.collate = collate or default_collate
        self._config = config
        self._data = data
        self._epochs: dict[str, int] = {}

    def of_step(self, done: int) -> list[Batch]:
        """The micro-batches of the step that follows `done` steps."""
        batches = []
        size = self._config.global_batch
        for index, offsets in enumerate(self._split(range(done * size, (done + 1) * size))):
            with seeded(self._config.seed, done, index, "data"):
                streams = isinstance(self._data, Stream)
                samples = self._of_lane(index, done * len(offsets), len(offsets)) if streams else self.at(offsets)
                batches.append(Batch(len(offsets), self.collate(samples)))
        return batches

    def epoch_after(self, done: int) -> int:
        [source] = sources_of(self._data).values()
        return done * self._config.global_batch // len(source)

    def of_evaluation(self, data: Any, collate: Any = None) -> list[Batch]:
        batches = []
        for index, indices in enumerate(self._split(range(len(data)))):
            with seeded(self._config.seed, 0, index, "eval data"):
                batches.append(Batch(len(indices), (collate or self.collate)(_fetch(data, list(indices)))))
        return batches

    def at(self, offsets: range) -> Any:
        """The training samples at these places in the stream, or in a `Stream`'s first lane."""
        if isinstance(self._data, Stream):
            return self._of_lane(0, offsets.start, len(offsets))
        draws = Cursor(self._data, self._config).draw(offsets)
        parts = []
        # Source by source, which decides the random numbers that each sample gets.
        in_turn = sorted(range(len(draws)), key=lambda number: draws[number].source)
        for (name, epoch), numbers in groupby(in_turn, lambda number: (draws[number].source, draws[number].epoch)):
            source = sources_of(self._data)[name]
            if epoch != self._epochs.get(name):
                # What set_epoch draws must not shift the micro-batch's own random numbers.
                with seeded(self._config.seed, epoch, 0, "epoch"):
                    for dataset in parts_with_epochs(source):
                        dataset.set_epoch(epoch)
                self._epochs[name] = epoch
            parts.append(_fetch(source, [draws[number].run().first for number in numbers]))
        if len(parts) == 1:  # __getitems__ may return a whole batch in place of a list.
            return parts[0]
        samples = dict(zip(in_turn, (sample for part in parts for sample in part), strict=True))
        return [samples[number] for number in range(len(draws))]

    def _of_lane(self, number: int, before: int, count: int) -> list[Any]:
        with closing(Lane(self._data, number, self._config.micro_batches, self._config.seed, None)) as lane:
            return lane.take(before + count)[before:]

    def _split(self, places: range) -> list[range]:
        size = self._config.micro_batch
        return [places[start : start + size] for start in range(0, len(places), size)]


def _fetch(dataset: Any, indices: list[int]) -> Any:
    if hasattr(type(dataset), "__getitems__"):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]
