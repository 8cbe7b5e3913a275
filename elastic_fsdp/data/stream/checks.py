"""What is checked of a stream before training: once on the driver, and briefly at each worker's start."""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from elastic_fsdp.data.stream import libraries
from elastic_fsdp.data.stream.isolation import alone
from elastic_fsdp.data.stream.lane import empty_lane
from elastic_fsdp.data.stream.marks import Marks, first_difference, mark
from elastic_fsdp.data.stream.place import Bookmark
from elastic_fsdp.data.stream.reader import ANCHOR_EVERY, END, LaneEpoch, Reader, load
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.errors import DataError

VERSION = 1
_DESCRIBED = 4  # Samples in a fingerprint.
_COMPARED = 24  # Samples of each lane that are compared.
_TRIAL_SAMPLES = 2500  # A trial resume comes after two of the usual batches and buffers,
_TRIAL_SECONDS = 2  # or after this long.
_LARGE_STATE = 1 << 20
_log = logging.getLogger("elastic_fsdp")


def describe(stream: Stream, lanes: int, seed: int) -> dict[str, Any]:
    """A small JSON description of the stream, from the start of its first lane."""
    with alone(), closing(Reader(LaneEpoch(stream, 0, lanes, seed))) as reader:
        return {
            "stream": VERSION,
            "lanes": lanes,
            "seed": seed,
            "shuffle": stream.shuffle,
            "shards": libraries.count_shards(reader.iterable),
            "samples": [[fixed, None, summary] for fixed, _, summary in _head(reader, _DESCRIBED).values()],
        }


def differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return a line for each way in which two fingerprints differ, of which at least one is a stream's."""
    if "stream" not in saved or "stream" not in current:
        return ["the data was a Stream, and now has an index" if "stream" in saved else "the data is now a Stream"]
    if saved["lanes"] != current["lanes"]:
        return [f"the stream had {saved['lanes']} lanes, and now has {current['lanes']}"]
    found = []
    if saved["shuffle"] != current["shuffle"]:
        found.append(f"the stream's shuffle was {saved['shuffle']:,}, and is now {current['shuffle']:,}")
    if saved["shards"] and current["shards"] and saved["shards"] != current["shards"]:
        found.append(f"the stream's first lane had {saved['shards']:,} shards, and now has {current['shards']:,}")
    comparable = (saved["stream"], saved["seed"]) == (current["stream"], current["seed"])
    before, now = (dict(enumerate(each["samples"])) for each in (saved, current))
    if comparable and (difference := first_difference(before, now)):
        found.append(f"in the stream's first lane, {difference}")
    return found


def vet(stream: Stream, lanes: int, seed: int) -> None:
    """Refuse a stream that cannot be repeated or is not split, and warn of what will be slow or uneven.

    It reads the first lane and the last, which is the one that goes short of shards.
    """
    source = LaneEpoch(stream, 0, lanes, seed)
    with alone(), ExitStack() as stack:

        def opened(source: LaneEpoch) -> Reader:
            return stack.enter_context(closing(Reader(source)))

        first = opened(source)
        if libraries.draws_shards_by_clock(first.iterable):
            raise DataError(
                "the stream's WebDataset has resampled=True, which draws its shards by the clock, so it could not be "
                "resumed. Leave that out, and give each lane its own shards, such as shards[lane::lanes]"
            )
        head = _head(first, _COMPARED)
        deadline = time.monotonic() + _TRIAL_SECONDS
        rest = _read_to(first, 2 * ANCHOR_EVERY) | _read_to(first, _TRIAL_SAMPLES, deadline)
        bookmark = first.bookmark()
        # The second time, another lane is read in between, as when the two share a process.
        again = opened(source)
        last = _open_last(replace(source, lane=lanes - 1))
        stack.callback(last.close)
        repeated: Marks = {}
        other: Marks = {}
        for _ in range(_COMPARED):
            repeated |= _head(again, 1)
            other |= _head(last, 1)
        if difference := first_difference(head, repeated) or first_difference(rest, _read_to(again, first.read)):
            raise DataError(
                f"the stream differs between two opens of {source} ({difference}), so it could not be resumed. Give "
                "every shuffle a seed (in WebDataset, shuffle(n, seed=...)) or use Stream(..., shuffle=n), draw other "
                "random numbers from the global generators, and keep no state outside open_lane"
            )
        if not any(summary for *_, summary in head.values()):
            _log.warning(
                "The stream's samples hold no numbers, arrays or text that can be compared, so nothing checks that "
                "a resume finds its place. Yield dicts, tuples or dataclasses of those"
            )
        if lanes > 1:
            _check_split(head, other, last.source)
            _check_shards(first, last)
        _check_resume(first, bookmark)


def _head(reader: Reader, count: int) -> Marks:
    marks: Marks = {}
    while len(marks) < count and (sample := reader.next()) is not END:
        marks[reader.read - 1] = mark(sample, with_summary=True)
    if not reader.read:
        raise empty_lane(reader.source)
    return marks


def _read_to(reader: Reader, count: int, deadline: float = math.inf) -> Marks:
    """The marks of all samples on the way, since shards in a random order may agree at any one place."""
    marks: Marks = {}
    while reader.read < count and time.monotonic() < deadline and reader.next() is not END:
        marks[reader.read - 1] = reader.bookmark().marks[reader.read - 1]
    return marks


def _open_last(source: LaneEpoch) -> Reader:
    try:
        return Reader(source)
    except IndexError as error:  # What both libraries raise for an empty list of shards.
        raise empty_lane(source) from error


def _check_split(first: Marks, last: Marks, source: LaneEpoch) -> None:
    # Samples that are all alike, as far as summaries show, prove nothing.
    if not any(first_difference({0: first[0]}, {0: each}) for each in first.values()):
        return
    advice = (
        "open_lane(lane, lanes) must return only that lane's share, such as files[lane::lanes]. "
        "A library's own split by rank or by worker has no effect in a lane"
    )
    if first_difference(first, last) is None:
        raise DataError(
            f"lanes 0 and {source.lane} of the stream give the same samples, so each would be trained on "
            f"{source.lanes} times. {advice}"
        )
    with closing(Reader(replace(source, random_lane=0))) as reader:
        if first_difference(first, _head(reader, _COMPARED)) is None:
            _log.warning(
                f"Lanes 0 and {source.lane} of the stream differ only in their random numbers. Unless the samples are "
                f"drawn at random, each is trained on {source.lanes} times: {advice}"
            )


def _check_shards(first: Reader, last: Reader) -> None:
    lanes = first.source.lanes
    most, fewest = (libraries.count_shards(reader.iterable) for reader in (first, last))
    if shards := libraries.shards_read_by_all(first.iterable):
        _log.warning(
            f"The stream's {shards:,} shards are not divided among its {lanes} lanes, so each lane reads all the data "
            f"and keeps one sample in {lanes}. Make the number of shards a multiple of {lanes} (dataset.reshard() may "
            "help), or give each lane whole shards with dataset.shard(lanes, lane)"
        )
    elif most and fewest and most != fewest:
        _log.warning(
            f"The stream's shards do not divide among its {lanes} lanes: the first has {most:,}, and the last "
            f"{fewest:,}. All lanes are read at one pace, so the shorter ones repeat their samples sooner. "
            f"Make the number of shards a multiple of {lanes}"
        )


def _check_resume(reader: Reader, bookmark: Bookmark) -> None:
    why = reader.why_replay
    if bookmark.anchor_state and not why:
        loaded = load(reader.source, bookmark)
        if isinstance(loaded, str):
            why = loaded
        else:
            loaded.close()
    if why:
        buffered = libraries.forgets_buffer(reader.iterable)
        fix = "shuffle with Stream(..., shuffle=n) instead" if buffered else "return an iterable that has exact ones"
        _log.warning(
            f"Each resume and resize will replay the stream, since {why}. The samples stay exact, but every lane "
            f"reads its epoch again up to its place, which takes longer as the run goes on. To avoid that, {fix}"
        )
    elif bookmark.anchor_state and len(bookmark.anchor_state) > _LARGE_STATE:
        _log.warning(
            f"A lane's state_dict takes {len(bookmark.anchor_state) >> 20} MiB, and is copied with every micro-batch. "
            "Keep positions in it, and no samples; Stream(..., shuffle=n) shuffles without any"
        )
