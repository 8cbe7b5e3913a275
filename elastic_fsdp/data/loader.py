"""One rank's micro-batches, step by step, and its place in the stream."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import default_collate

from elastic_fsdp.config import Config
from elastic_fsdp.data import feeds, fingerprint
from elastic_fsdp.data.epochs import epochs_by_source
from elastic_fsdp.data.groups import groups_of
from elastic_fsdp.data.mixture import Mixture, sources_of
from elastic_fsdp.data.order.carry_over import carry_over
from elastic_fsdp.data.order.course import Course
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.data.order.position import LanePlace, Position
from elastic_fsdp.data.prefetch import Prefetcher
from elastic_fsdp.data.shares import Fetched, MicroBatch, Share
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.errors import ResumeMismatch

_Start = tuple[int, int, Position]  # A process's number, and the step and the position from which it fetches.


@dataclass(frozen=True)
class StepBatches:
    """One rank's micro-batches of a step. Every rank has equally many. It can be iterated once."""

    count: int  # Real micro-batches, over all ranks.
    samples: int  # Real samples, over all ranks.
    _batches: Iterator[MicroBatch]

    def __iter__(self) -> Iterator[MicroBatch]:
        return self._batches


class Loader:
    """One rank's part of the training stream. Its processes start at once, and fetch after a `seek`."""

    def __init__(
        self,
        data: Any,
        collate: feeds.Collate | None,
        config: Config,
        *,
        rank: int,
        world: int,
        terms: Terms | None = None,
    ) -> None:
        self._data = data
        self._collate = collate or default_collate
        self._config = config
        self._share = Share(config, rank, world)
        self.terms = terms or Terms()
        self._streams = isinstance(data, Stream)
        self._epochs = {} if self._streams else epochs_by_source(data, config.seed)
        self._feed: feeds.Feed | None = None  # Each fork has its own.
        self._prefetcher = self._fork() if config.loaders else None
        self._forks_have_fetched = False
        self._step = 0
        self.left_out: Sequence[tuple[int, int]] = ()  # Ranges of offsets that each later `seek` adds to those skipped.
        self.position = self._completed(Position())  # After the step that `next_step` last returned.
        self._stream: Iterator[Fetched] | None = None
        if not config.loaders:  # As early as a fork is made: a recipe's extra may change its dataset from now on.
            self.verify()

    @property
    def lanes(self) -> list[int]:
        """The lanes of a `Stream` that this rank reads. One that has none of its own reads the last, for fillers."""
        count = self._config.micro_batches
        return list(range(self._share.rank, count, self._share.world) or [count - 1]) if self._streams else []

    @property
    def tells_epochs(self) -> bool:
        """Whether the data has `set_epoch`, through which the position can reach an evaluation."""
        return any(epochs.matter for epochs in self._epochs.values())

    def own_lanes(self) -> dict[int, LanePlace]:
        """Those that this rank saves."""
        return {
            lane: place for lane, place in self.position.lanes.items() if lane % self._share.world == self._share.rank
        }

    def resume(self, step: int, position: Position, saved: fingerprint.Print | None) -> None:
        """Go on from a stored position. `saved` is the fingerprint that was stored with it, if any."""
        if self._streams:
            refuse_other_lanes((position.order or {}).get("stream"), self._config)
        else:
            position = carry_over(position, self._data, self._config, saved, self.terms)
        self.seek(step, position)

    def seek(self, step: int, position: Position) -> None:
        """Go on from a position in this job's stream, with `step` steps completed."""
        self._step = step
        for start, stop in self.left_out:
            position = position.skip(start, stop)
        self.position = self._completed(position)
        self._stream = self._start_stream()

    def next_step(self) -> StepBatches:
        stream = self._stream or self._start_stream()
        # The stream is put back only once the step has been read to its end, so a step that was dropped
        # half-way cannot shift the next. It ends with the run's last step.
        self._stream = None
        self._step += 1
        offsets, self.position = self.position.take(self._config.global_batch)
        rounds = math.ceil(self._config.micro_batches / self._share.world)

        def batches(position: Position) -> Iterator[MicroBatch]:
            lanes = dict(position.lanes)
            for number in range(1, rounds + 1):
                fetched = next(stream)
                self.terms.verified = True
                lanes.update([fetched.lane] if fetched.lane else [])
                if number == rounds and self.position is position and self._stream is None:
                    self._stream = None if self._step == self._config.steps else stream
                    self.position = replace(position, order=fetched.order or position.order, lanes=lanes)
                yield fetched.micro

        return StepBatches(self._config.micro_batches, len(offsets), batches(self.position))

    def eval_batches(self, dataset: Any, collate: feeds.Collate | None = None) -> StepBatches:
        """Return one ordered pass over another dataset, as a single step."""
        for name, epochs in self._epochs.items():
            if epochs.affect(dataset):  # It is then at the epoch of the last sample, as in a plain loop.
                epochs.advance_to(max(self._course(name).epoch, 0))
        batches = feeds.evaluated(dataset, collate or self._collate, self._share)
        return StepBatches(math.ceil(len(dataset) / self._config.micro_batch), len(dataset), batches)

    def consumed(self) -> dict[str, dict[str, float]]:
        """The samples, epochs and tokens so far, by source. Nothing for one dataset whose tokens are not known."""
        if self._streams:  # Its lanes end their epochs at different steps.
            return {"data": {"samples": self.position.offset, "epochs": self.position.lanes[self.lanes[0]].epoch}}
        figures: dict[str, dict[str, float]] = {}
        for name, dataset in sources_of(self._data).items():
            length = getattr(dataset, "seq_len", None) if groups_of(dataset) else None
            if length or isinstance(self._data, Mixture):
                course = self._course(name)
                tokens = {"tokens": course.samples * length} if length else {}
                figures[name or "data"] = {"samples": course.samples, "epochs": course.epochs, **tokens}
        return figures

    def epoch_at(self, position: Position) -> int | None:
        """The passes over the data that are complete there. A mixture's sources and a stream's lanes have their own."""
        if self._streams or len(self._epochs) > 1:
            return None
        assert position.order
        return int(Course.from_state(position.order["courses"][next(iter(self._epochs))], None).epochs)

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()
        self._rewind()  # The dataset may be the caller's own, and serve another job.

    def _course(self, name: str) -> Course:
        assert self.position.order
        return Course.from_state(self.position.order["courses"][name], None)

    def _completed(self, position: Position) -> Position:
        """With the start of the order, or of a lane, wherever `position` has nothing later."""
        if self._streams:
            lanes = {lane: position.lanes.get(lane, LanePlace(position.offset, 0, None)) for lane in self.lanes}
            return replace(position, order={"stream": self._config.micro_batches}, lanes=lanes)
        order = position.order or Cursor(self._data, self._config, self.terms.edition).to_state()
        return replace(position, order=order, lanes={})

    def _rewind(self) -> None:
        if self._feed:
            self._feed.close()
        for epochs in self._epochs.values():
            epochs.reset()

    def _start_stream(self) -> Iterator[Fetched]:
        self._rewind()  # The stream may begin before the epoch that an earlier one has reached.
        start = (self._step, self.position)
        if self._prefetcher is None:
            self._feed = self._open_feed(0, *start)
            return self._feed
        if self._forks_have_fetched and self.tells_epochs:
            self._prefetcher.close()
            self._prefetcher = self._fork()
        self._forks_have_fetched = True

        def requests(step: int, position: Position) -> Iterator[tuple[int, _Start | None]]:
            started = set()
            for task in (task for each in self._share_at(position).steps(step, position) for task in each.tasks):
                yield task.process, None if task.process in started else (task.process, step, position)
                started.add(task.process)

        return self._prefetcher.map(requests(*start))

    def _fork(self) -> Prefetcher:
        return Prefetcher(self._fetch_next, self._config.loaders)

    def _fetch_next(self, start: _Start | None) -> Fetched:
        """What a fork runs."""
        if start:
            if self._feed:
                self._feed.close()
            self._feed = self._open_feed(*start)
        assert self._feed
        return next(self._feed)

    def _open_feed(self, process: int, step: int, position: Position) -> feeds.Feed:
        # Not in the worker before it forks: a dataset may open, on its first use, what each process needs its own of.
        if not process:
            self.verify()
        share = self._share_at(position)
        if self._streams:
            yield from feeds.streamed(self._data, self._collate, share, process, step, position)
        else:
            yield from feeds.indexed(self._data, self._epochs, self._collate, share, process, step, position)

    def verify(self) -> None:
        """Refuse data that is not what the job began with."""
        if self.terms.fingerprint and not self.terms.verified:
            fingerprint.verify(self._data, self._epochs, self._config, self.terms.fingerprint)
            self.terms.verified = True

    def _share_at(self, position: Position) -> Share:
        if self._streams:
            return replace(self._share, by_lane=True, may_split=False)
        courses: Mapping[str, Any] = (position.order or {})["courses"]
        return replace(self._share, by_lane=any(courses[name]["style"][0] == "lanes" for name in self._epochs))


def refuse_other_lanes(saved: int | None, config: Config) -> None:
    if saved not in (None, config.micro_batches):
        raise ResumeMismatch(
            f"the run's Stream has {saved} lanes, one for each micro-batch of a step, but global_batch "
            f"{config.global_batch} and micro_batch {config.micro_batch} give {config.micro_batches}. Each lane has a "
            "place of its own, so change the two only together, or start a new run with init_from"
        )
