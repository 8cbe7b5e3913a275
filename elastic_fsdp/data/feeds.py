"""What a process runs to fetch its micro-batches: of data with an index, of a stream, or for an evaluation."""

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, groupby, islice
from typing import Any

import torch

from elastic_fsdp.data.epochs import Epochs
from elastic_fsdp.data.groups import Groups, groups_of
from elastic_fsdp.data.mixture import ALONE, sources_of
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.data.order.position import LanePlace, Position
from elastic_fsdp.data.read_ahead import STEPS_AHEAD, Pick, ReadAhead, in_order
from elastic_fsdp.data.shares import Fetched, MicroBatch, Share, Step, Task
from elastic_fsdp.data.stream.lane import Lane
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.data.terms import FIRST_EDITION
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError, ElasticError

Collate = Callable[[list[Any]], Any]
Feed = Generator[Fetched, None, None]
_EVAL_AHEAD = 16  # Micro-batches.


def indexed(
    data: Any, epochs: Mapping[str, Epochs], collate: Collate, share: Share, process: int, step: int, start: Position
) -> Feed:
    config = share.config
    assert start.order
    cursor = Cursor.from_state(data, config, start.order)
    sources = sources_of(data)
    planned: dict[str, Groups] = {}
    for name in sources:
        course = cursor.courses[name]
        if course.groups and course.groups.cache:
            if course.style.kind in ("lanes", "in order"):
                planned[name] = course.groups
            elif cursor.edition == FIRST_EDITION:
                styles = (course.style, *(deal.style for deal in course.deals))  # They may be of another `memory`.
                course.groups.cache.window = max(course.groups.window or 1, *(style.mixed for style in styles))
    read_ahead = ReadAhead(planned, shuffled=config.shuffle)

    def pick(step: Step) -> tuple[Step, list[list[Pick]], dict[str, Any] | None]:
        picks: list[list[Pick]] = []
        own = [task for task in step.tasks if task.process == process]
        for task in own:
            if task.repeats:
                picks.append(picks[-1][: len(task.offsets)])
            elif picks and task.offsets[0] < cursor.offset:  # It stands for the very micro-batch before it.
                picks.append(picks[-1])
            else:
                picks.append([(draw, draw.run()) for draw in cursor.draw(task.offsets)])
        cursor.move_to(step.end)
        return step._replace(tasks=own), picks, cursor.to_state() if step.tasks[-1].process == process else None

    steps = (picked for picked in map(pick, share.steps(step, start)) if picked[1])
    later = deque(islice(steps, STEPS_AHEAD if planned else 0))
    try:
        while True:
            later.extend(islice(steps, 1))
            now, picks, order = later.popleft()
            read_ahead.update(chain(*picks), *(chain(*lists) for _, lists, _ in later))
            for task, own in zip(now.tasks, picks, strict=True):
                places = [(draw.source, run.first) for draw, run in own]
                with _fetching(share, now.number, task, "data", places):
                    batch = _collated(collate, _samples(sources, epochs, own), sources, places)
                yield Fetched(_micro(task, batch), order if task is now.tasks[-1] else None)
    finally:
        for groups in planned.values():
            assert groups.cache
            groups.cache.close()


def streamed(stream: Stream, collate: Collate, share: Share, process: int, step: int, start: Position) -> Feed:
    config = share.config
    lanes: dict[int, Lane] = {}
    read_to: dict[int, int] = {}
    with ExitStack() as stack:
        for now in share.steps(step, start):
            own = [task for task in now.tasks if task.process == process]
            spare: list[Any] = []
            for task in own:
                size, place = len(task.offsets), None
                if task.repeats:
                    samples = spare[:size]
                else:
                    if task.lane not in lanes:
                        saved = start.lanes[task.lane]
                        allowed = "data" in config.allow_changes
                        lane = Lane(
                            stream, task.lane, config.micro_batches, config.seed, saved.state, allow_changes=allowed
                        )
                        lanes[task.lane], read_to[task.lane] = stack.enter_context(closing(lane)), saved.offset
                    lane = lanes[task.lane]
                    with _one_thread():
                        # All but the last of these are of steps that a rollback leaves out.
                        for _ in range(math.ceil((now.end - read_to[task.lane]) / config.global_batch)):
                            samples = lane.take(size)
                    read_to[task.lane] = now.end
                    place = (task.lane, LanePlace(now.end, lane.epoch, lane.state()))
                    if own[-1].repeats and task is own[-2]:
                        spare = copy.deepcopy(samples)  # collate may change them.
                with _fetching(share, now.number, task, "data", ()):
                    batch = collate(samples)
                yield Fetched(_micro(task, batch), lane=place)


def evaluated(dataset: Any, collate: Collate, share: Share) -> Iterator[MicroBatch]:
    """One ordered pass as a single step, with the same randomness every time."""
    tasks = share.tasks(0, range(len(dataset)))
    groups = groups_of(dataset)
    for number, task in enumerate(tasks):
        if groups and groups.cache:
            coming = (each.offsets for each in tasks[number : number + _EVAL_AHEAD])
            groups.cache.plan(list(in_order(groups, *coming)), keep_others=groups.all_fits)
        places = [(ALONE, index) for index in task.offsets]
        with _fetching(share, 0, task, "eval data", places):
            batch = _collated(collate, _fetch(dataset, list(task.offsets)), sources_of(dataset), places)
        yield _micro(task, batch)
    if groups and groups.cache:
        groups.cache.plan([], keep_others=groups.all_fits)


def _micro(task: Task, batch: Any) -> MicroBatch:
    return MicroBatch(None if task.filler else task.lane, len(task.offsets), batch)


@contextmanager
def _fetching(share: Share, step: int, task: Task, purpose: str, places: Sequence[tuple[str, int]]) -> Iterator[None]:
    try:
        with _one_thread(), seeded(share.config.seed, step, task.lane, purpose):
            yield
    except ElasticError:
        raise
    except Exception as error:
        shown = ", ".join(f"{name}[{index}]" if name else str(index) for name, index in places[:16])
        which = f"samples [{shown}]{' and more' if len(places) > 16 else ''}" if places else f"lane {task.lane}"
        error.add_note(f"The micro-batch was made of {which} of the {purpose}.")
        raise


def _samples(sources: Mapping[str, Any], epochs: Mapping[str, Epochs], picks: list[Pick]) -> Any:
    """Fetch from each source in one call, or where `set_epoch` matters, in one for each epoch."""

    def part_of(number: int) -> tuple[str, int]:
        draw = picks[number][0]
        return draw.source, draw.epoch if epochs[draw.source].matter else 0

    parts = [(part, list(numbers)) for part, numbers in groupby(sorted(range(len(picks)), key=part_of), part_of)]
    samples: dict[int, Any] = {}
    for (name, epoch), numbers in parts:
        if epochs[name].matter:
            epochs[name].advance_to(epoch)
        fetched = _fetch(sources[name], [picks[number][1].first for number in numbers])
        if len(parts) == 1 and len(sources) == 1:
            return fetched
        if not isinstance(fetched, list | tuple):
            raise DataError(
                f"a micro-batch spans two {'sources' if name else 'epochs'}, but __getitems__ returns a "
                f"{type(fetched).__name__}, which cannot be joined with another; return a list of samples, and stack "
                "them in collate="
            )
        samples.update(zip(numbers, fetched, strict=True))
    return [samples[number] for number in range(len(picks))]


def _fetch(dataset: Any, indices: list[int]) -> Any:
    # __getitems__ is torch's protocol for fetching several samples in one call.
    getitems = getattr(type(dataset), "__getitems__", None)
    return getitems(dataset, indices) if getitems else [dataset[index] for index in indices]


def _collated(collate: Collate, samples: Any, sources: Mapping[str, Any], places: Sequence[tuple[str, int]]) -> Any:
    """Where `collate` fails on a value that a file lacks, name the row."""
    try:
        return collate(samples)
    except (TypeError, AttributeError, ValueError, RuntimeError) as error:
        for sample, (name, index) in zip(samples if isinstance(samples, list) else (), places, strict=False):
            absent = [key for key, value in sample.items() if _has_none(value)] if isinstance(sample, dict) else []
            if absent and "None" in str(error) and hasattr(type(sources[name]), "origin"):
                raise DataError(
                    f"{sources[name].origin(index)} has no value in column {absent[0]!r}, and None cannot be put into "
                    "a batch. Leave that column out with columns=, fill it in with transform=, or give a collate="
                ) from error
        raise


def _has_none(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return value is None or any(map(_has_none, parts))


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute on one thread, as a prefetch process does. The number of threads can change the last bits of a sum."""
    with ExitStack() as stack:
        if torch.get_num_threads() > 1:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield
