"""The user's description of data that can only be iterated."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from elastic_fsdp.data.stream import libraries
from elastic_fsdp.errors import DataError


class Stream:
    """Training data that can only be iterated. Micro-batch `i` of every step comes from lane `i`, on any rank.

    Args:
        open_lane: Called as `open_lane(lane, lanes)` for each epoch of a lane. It returns an iterable over that lane's
            share of the samples. A resume uses its `state_dict` and `load_state_dict`, or else reads it again.
        shuffle: Each lane shuffles blocks of this many samples, anew in each epoch. A resume reads one block again,
            where a library's shuffle buffer would need the whole epoch so far.
    """

    def __init__(self, open_lane: Callable[[int, int], Iterable[Any]], *, shuffle: int = 1) -> None:
        if not _takes_two_arguments(open_lane):
            raise DataError(
                f"Stream needs a function of (lane, lanes), and got {getattr(open_lane, '__name__', type(open_lane))}; "
                "for example Stream(lambda lane, lanes: read(files[lane::lanes]))"
            )
        if type(shuffle) is not int or shuffle < 1:
            raise DataError(f"Stream's shuffle is {shuffle!r}; give the number of samples to mix, such as 10_000")
        self.open_lane = open_lane
        self.shuffle = shuffle


def as_stream(iterable: Any) -> Stream | None:
    """A stream of a bare iterable, where its library can cut it into lanes."""
    return Stream(partial(libraries.split, iterable)) if libraries.can_split(iterable) else None


def _takes_two_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind(0, 1)
    except TypeError:
        return False
    except ValueError:  # A built-in that shows no signature.
        pass
    return True
