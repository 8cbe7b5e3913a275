"""Small streams, and ways to read them."""

from contextlib import closing

from elastic_fsdp.data import Stream
from elastic_fsdp.data.stream.lane import Lane


class Counter:
    """An iterable with an exact state."""

    def __init__(self, items):
        self.items = items
        self.at = 0

    def __iter__(self):
        while self.at < len(self.items):
            self.at += 1
            yield self.items[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def numbers(kind, length, **options):
    """Each lane has `length` numbers, which leave its index as their remainder."""
    return Stream(lambda lane, lanes: kind(range(lane, length * lanes, lanes)), **options)


def take(stream, count, *, lane=0, lanes=2, seed=0):
    with closing(Lane(stream, lane, lanes, seed, None)) as opened:
        return opened.take(count)


def resumed(stream, count, *, lane=0, lanes=2):
    """A new lane, from the state of one that gave `count` samples."""
    with closing(Lane(stream, lane, lanes, 0, None)) as opened:
        opened.take(count)
        return Lane(stream, lane, lanes, 0, opened.state())
