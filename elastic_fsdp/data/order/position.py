"""A run's place in its stream of samples, as a checkpoint holds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from elastic_fsdp.errors import CheckpointError

VERSION = 2  # Version 1 has no `order`, and is of the first edition.


class LanePlace(NamedTuple):
    """Where one lane of a `Stream` stands."""

    offset: int  # At which the step ends that it was last read for.
    epoch: int
    state: bytes | None  # None at its start.


@dataclass(frozen=True)
class Position:
    """How far a run has come in the stream."""

    offset: int = 0
    skipped: tuple[tuple[int, int], ...] = ()  # Sorted, disjoint (start, stop) ranges of offsets to leave out.
    # A cursor's state at this offset or an earlier one, or for a Stream {"stream": its number of lanes}.
    order: Mapping[str, Any] | None = field(default=None, compare=False)
    lanes: Mapping[int, LanePlace] = field(default_factory=dict)  # This rank's. Each is stored under a key of its own.

    def take(self, count: int) -> tuple[list[int], Self]:
        """Return the offsets of the next `count` samples, and the position after them."""
        offsets: list[int] = []
        offset = self.offset
        for start, stop in self.skipped:
            if stop <= offset:
                continue
            if start - offset >= count - len(offsets):
                break
            offsets.extend(range(offset, start))
            offset = stop
        end = offset + count - len(offsets)
        return [*offsets, *range(offset, end)], replace(self, offset=end)

    def skip(self, start: int, stop: int) -> Self:
        """Return this position, with the offsets from `start` up to `stop` left out from now on."""
        if start >= stop:
            return self
        merged: list[tuple[int, int]] = []
        for low, high in sorted([*self.skipped, (start, stop)]):
            if merged and low <= merged[-1][1]:
                merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
            else:
                merged.append((low, high))
        return replace(self, skipped=tuple(merged))

    def to_state(self) -> dict[str, Any]:
        skipped = [list(each) for each in self.skipped]
        return {"version": VERSION, "offset": self.offset, "skipped": skipped, "order": self.order}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        if state.get("version") not in range(1, VERSION + 1):
            raise CheckpointError(
                f"the run's samples are in order version {state.get('version')!r}, and this release knows "
                f"only versions up to {VERSION}; upgrade elastic-fsdp"
            )
        return cls(state["offset"], tuple((start, stop) for start, stop in state["skipped"]), state.get("order"))
