"""Which micro-batches of a step a rank runs, and which of its processes fetches each."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

from elastic_fsdp.config import Config
from elastic_fsdp.data.order.position import LanePlace, Position


@dataclass(frozen=True)
class MicroBatch:
    index: int | None  # Its number within the step, or None for a filler, whose samples must count for nothing.
    size: int
    batch: Any


class Fetched(NamedTuple):
    """A micro-batch, and how far the stream has come with it."""

    micro: MicroBatch
    order: dict[str, Any] | None = None  # The cursor's state, with a rank's last micro-batch of a step.
    lane: tuple[int, LanePlace] | None = None


class Task(NamedTuple):
    lane: int  # The micro-batch's number within the step.
    offsets: Sequence[int]
    filler: bool
    process: int
    repeats: bool  # It is a filler that takes the samples of the task before it, since others would have to be read.


class Step(NamedTuple):
    number: int
    tasks: list[Task]
    end: int  # The offset after it.


@dataclass(frozen=True)
class Share:
    config: Config
    rank: int
    world: int
    by_lane: bool = False  # A lane's data is its own, so each stays with few processes.
    may_split: bool = True  # Whether several processes may then take turns at one lane.

    @property
    def processes(self) -> int:
        return max(1, self.config.loaders)

    def steps(self, first: int, position: Position) -> Iterator[Step]:
        """Nothing is fetched ahead for steps after the run's last."""
        for number in range(first, self.config.steps) or count(first):
            offsets, position = position.take(self.config.global_batch)
            yield Step(number, self.tasks(number - first, offsets), position.offset)

    def tasks(self, nth_step: int, offsets: Sequence[int]) -> list[Task]:
        size = self.config.micro_batch
        last = (len(offsets) - 1) // size
        rounds = last // self.world + 1
        own = max(1, len(range(self.rank, last + 1, self.world)))
        tasks = []
        for number in range(rounds):
            # A filler stands for the step's last micro-batch, so that a rank never reads backwards in the stream.
            wanted = number * self.world + self.rank
            lane = min(wanted, last)
            process = (nth_step * rounds + number) % self.processes
            if self.by_lane:
                turn = min(number, own - 1)
                sharing = math.ceil((self.processes - turn) / own) if self.may_split and own < self.processes else 1
                process = turn % self.processes + own * (nth_step % sharing)
            repeats = self.by_lane and wanted > last and number > 0
            tasks.append(Task(lane, offsets[lane * size : (lane + 1) * size], wanted > last, process, repeats))
        return tasks
