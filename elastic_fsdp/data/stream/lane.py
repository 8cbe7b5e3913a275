"""One lane's endless run of samples."""

import hashlib
from dataclasses import replace
from typing import Any

from elastic_fsdp.data.stream.isolation import alone
from elastic_fsdp.data.stream.place import Place
from elastic_fsdp.data.stream.reader import END, LaneEpoch, Reader, resume
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.errors import DataError, ElasticError


class Lane:
    """Its samples depend on the lane, the seed and the place alone. It opens nothing before the first `take`.

    With `allow_changes`, a stream that is no longer the one of `state` goes on from the same place, with a notice.
    """

    def __init__(
        self, stream: Stream, lane: int, lanes: int, seed: int, state: bytes | None, *, allow_changes: bool = False
    ) -> None:
        self._place = Place.decode(state) if state else Place()
        self._source = LaneEpoch(stream, lane, lanes, seed, self._place.epoch)
        self._allow_changes = allow_changes
        self._reader: Reader | None = None
        self._block: list[Any] = []  # What is left of it, with the next sample last.
        self._start, self._taken = self._place.block, self._place.taken
        self._failure: BaseException | None = None

    @property
    def samples(self) -> int:
        """Taken so far, in all epochs."""
        return self._place.samples

    @property
    def epoch(self) -> int:
        """That of the last sample taken, from 0."""
        return self._place.epoch

    def take(self, count: int) -> list[Any]:
        if self._failure:  # A generator that has raised looks like one that has ended.
            raise self._failure
        try:
            with alone():
                reader = self._reader or self._resume()
                samples = [self._next() for _ in range(count)]
        except BaseException as error:
            if not isinstance(error, ElasticError):
                read = f"after {self._reader.read:,} samples of" if self._reader else "on opening"
                error.add_note(f"It was raised by the stream's {self._source}, {read} epoch {self._source.epoch}.")
            self._failure = error
            raise
        reader = self._reader or reader
        start, taken = (self._start, self._taken) if self._block else (reader.bookmark(), 0)
        self._place = Place(self.samples + count, self._source.epoch, start, taken)
        return samples

    def state(self) -> bytes:
        """The place after the last sample taken."""
        return self._place.encode()

    def close(self) -> None:
        if self._reader:
            with alone():
                self._reader.close()
        self._reader, self._block = None, []
        self._source = replace(self._source, epoch=self._place.epoch)

    def _resume(self) -> Reader:
        self._reader = resume(self._source, self._place.block, self._allow_changes)
        if self._place.taken:
            self._read_block(self._reader)
            self._taken = self._place.taken
            del self._block[-self._taken :]
        return self._reader

    def _next(self) -> Any:
        assert self._reader
        if not self._block:
            self._read_block(self._reader)
        if not self._block and self._reader.read:
            self._reader.close()
            self._source = replace(self._source, epoch=self._source.epoch + 1)
            self._reader = Reader(self._source)
            self._read_block(self._reader)
        if not self._block:
            raise empty_lane(self._source)
        self._taken += 1
        return self._block.pop()

    def _read_block(self, reader: Reader) -> None:
        size = self._source.stream.shuffle
        block: list[Any] = []
        if size > 1:
            self._start = reader.bookmark()
        while len(block) < size and (sample := reader.next()) is not END:
            block.append(sample)
        if size > 1:
            block = [block[index] for index in _permutation(self._source, self._start.read, len(block))]
        self._block, self._taken = block, 0


def empty_lane(source: LaneEpoch) -> DataError:
    if source.epoch:
        return DataError(
            f"the stream's {source} has no samples in epoch {source.epoch}; open_lane must start afresh at each call, "
            "so create the generator or open the file inside it, and give every lane some data in every epoch"
        )
    return DataError(
        f"the stream's {source} has no samples. There is a lane for each micro-batch of a step, and each needs data: "
        f"check the paths and filters, write at least {source.lanes} shards, or raise micro_batch"
    )


def _permutation(source: LaneEpoch, start: int, size: int) -> list[int]:
    """By sorting random keys, which no library's version can change."""
    keys = hashlib.shake_128(f"block/{source.seed}/{source.lane}/{source.epoch}/{start}".encode()).digest(8 * size)
    return sorted(range(size), key=lambda index: keys[8 * index : 8 * index + 8])
