"""Reads one epoch of one lane, and finds a place in it again.

An iterable's `state_dict` is not taken on trust. A bookmark holds one from a little before its place, with marks of the
samples since then. A resume loads that state and reads on to the place, and so sees whether the same samples come.
"""

import logging
import time
from collections import deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.data.stream import libraries
from elastic_fsdp.data.stream.isolation import private_copy
from elastic_fsdp.data.stream.marks import Marks, first_difference, first_inexact, mark
from elastic_fsdp.data.stream.place import Bookmark, dump_plain, load_plain
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.distributed.seeding import seed_host
from elastic_fsdp.errors import DataError

ANCHOR_EVERY = 32  # A resume reads between one and two times as many samples again.
_SUMMARY_EVERY = 31  # Summaries are slow. A prime, so that sources that take turns all get one.
_PROGRESS_SECONDS = 30  # Before a replay first tells how far it is, and then each time twice as long.
_log = logging.getLogger("elastic_fsdp")

END: Any = object()


@dataclass(frozen=True)
class LaneEpoch:
    stream: Stream
    lane: int
    lanes: int
    seed: int
    epoch: int = 0
    random_lane: int | None = None  # Another lane whose random numbers it draws, for a check.

    def __str__(self) -> str:
        return f"lane {self.lane} of {self.lanes}"

    def open(self) -> Any:
        open_lane = private_copy(self.stream.open_lane)
        self.seed_sample(-2)
        iterable: Any = open_lane(self.lane, self.lanes)
        indexed = hasattr(iterable, "__getitem__") and hasattr(iterable, "__len__")
        if isinstance(iterable, str | bytes | Mapping) or not (isinstance(iterable, Iterable) or indexed):
            raise DataError(
                f"the Stream's open_lane returned a {type(iterable).__name__}; "
                "return an iterable of samples, such as a generator or one split of a dataset"
            )
        if callable(getattr(iterable, "set_epoch", None)):
            iterable.set_epoch(self.epoch)
        return iterable

    def seed_sample(self, number: int) -> None:
        # Alike in all lanes up to the first sample, so that each can take its part of one shuffled list of shards.
        lane = self.lane if self.random_lane is None else self.random_lane
        seed_host(self.seed, self.epoch, number, f"lane {lane}" if number > 0 else "lanes")


class Reader:
    """Starts at the epoch's beginning, or at the anchor of `start`. It must be used inside `alone()`."""

    def __init__(self, source: LaneEpoch, start: Bookmark | None = None) -> None:
        start = start or Bookmark()
        self.source = source
        self.read = start.anchor if start.anchor_state else 0
        self._anchors = deque([(self.read, start.anchor_state)], maxlen=2)
        self._marks: Marks = {0: start.marks[0]} if self.read else {}
        outer, inner = load_plain(start.anchor_state) if start.anchor_state else (None, None)
        self.iterable: Any = source.open()
        if outer is not None:
            self.iterable.load_state_dict(outer)
        source.seed_sample(-1)
        self._iterator: Any = iter(self.iterable)
        if inner is not None:
            self._iterator.load_state_dict(inner)
        self._stateful = (_has_state(self.iterable), _has_state(self._iterator) and self._iterator is not self.iterable)
        self.why_replay = self._why_no_state()

    def next(self) -> Any:
        """The next sample, or `END`."""
        number = self.read
        if (sample := self._skip()) is END:
            return END
        self._marks[number] = mark(sample, with_summary=number % _SUMMARY_EVERY == 0)
        if self.read % ANCHOR_EVERY == 0:
            self._anchors.append((self.read, self._state()))
            oldest = self._anchors[0][0]
            self._marks = {number: each for number, each in self._marks.items() if number == 0 or number >= oldest}
        return sample

    def bookmark(self) -> Bookmark:
        return Bookmark(self.read, *self._anchors[0], dict(self._marks))

    def read_to(self, bookmark: Bookmark) -> str | None:
        """Read on to the bookmark's place, and say how the samples differ from those that it knows."""
        first, began = self.read, time.monotonic()
        report_at = began + _PROGRESS_SECONDS
        while self.read < bookmark.read:
            if (self._skip() if 0 < self.read < bookmark.anchor - 1 else self.next()) is END:
                return f"it ends after {self.read:,} samples, and had at least {bookmark.read:,}"
            if (now := time.monotonic()) > report_at:
                report_at = began + 2 * (now - began)
                left = (now - began) * (bookmark.read - self.read) / (self.read - first)
                message = f"{self.read:,} of {bookmark.read:,} samples, about {left:,.0f} s to go"
                _log.warning("The stream's %s is being read again: %s", self.source, message)
        return first_difference(bookmark.marks, self._marks)

    def close(self) -> None:
        # Only generators: another object's close() may end something that it shares.
        if isinstance(self._iterator, Generator):
            self._iterator.close()
        self.iterable = self._iterator = None

    def _skip(self) -> Any:
        self.source.seed_sample(self.read)
        sample = next(self._iterator, END)
        self.read += sample is not END
        return sample

    def _why_no_state(self) -> str | None:
        if not any(self._stateful):
            return f"its {type(self.iterable).__name__} has no state_dict and load_state_dict"
        if libraries.forgets_buffer(self.iterable):
            return "the state_dict of `datasets` leaves out the buffer of shuffle()"
        return None

    def _state(self) -> bytes | None:
        if self.why_replay:
            return None
        holders = zip((self.iterable, self._iterator), self._stateful, strict=True)
        states = tuple(holder.state_dict() if stateful else None for holder, stateful in holders)
        try:
            return dump_plain(states)
        except Exception as error:
            self.why_replay = f"its state_dict is not made of plain values, arrays and tensors ({error})"
            return None


def load(source: LaneEpoch, bookmark: Bookmark) -> Reader | str:
    """A reader at the bookmark, by way of the iterable's own state. Else the reason why that failed."""
    reader = None
    try:
        reader = Reader(source, bookmark)
        difference = reader.read_to(bookmark)
        # A slight difference is the state's fault, as with a lost generator for noise, unless it is the machine's.
        if not difference and (inexact := first_inexact(bookmark.marks, reader.bookmark().marks)):
            difference = inexact if _rounds_alike(source, bookmark) else None
        if not difference:
            return reader
        why = f"load_state_dict does not lead back to the same samples ({difference})"
    except (OSError, MemoryError):  # These say nothing about the state, and a replay could take hours.
        raise
    except Exception as error:
        why = f"its saved state fails to load ({type(error).__name__}: {error})"
    if reader:
        reader.close()
    return why


def resume(source: LaneEpoch, bookmark: Bookmark, allow_changes: bool) -> Reader:
    loaded = load(source, bookmark) if bookmark.anchor_state else None
    if isinstance(loaded, Reader):
        return loaded
    reader = Reader(source)
    if bookmark.anchor or (bookmark.read and reader.why_replay):
        why = loaded or reader.why_replay or "its state_dict could not be stored"
        # It names no lane, so that the driver shows it once for all.
        _log.warning(f"A lane of the stream replays {bookmark.read:,} samples to find its place, since {why}")
    if difference := reader.read_to(bookmark):
        changed = f"the stream has changed since its place was saved: in epoch {source.epoch} of {source}, {difference}"
        if not allow_changes:
            reader.close()
            raise DataError(
                f"{changed}. Put the data back as it was, or pass --allow-changes data to go on from the same place"
            )
        _log.warning("%s. It goes on from the same place, so samples may be repeated or skipped", changed)
    return reader


def _rounds_alike(source: LaneEpoch, bookmark: Bookmark) -> bool:
    """Whether this machine gives the epoch's first sample to the bit."""
    with closing(Reader(source)) as reader:
        reader.next()
        return not first_inexact(reader.bookmark().marks, bookmark.marks)


def _has_state(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))
