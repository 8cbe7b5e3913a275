"""What a job has settled about its data. A dataset can ask for it while a recipe's factory is building it."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from elastic_fsdp.storage.hub import keeping_commits

T = TypeVar("T")

# A run keeps the edition that it began with, and with it its samples and their order. In edition 1, a micro-batch
# draws from a whole window of groups, the built-in recipes drop blank lines, and packed documents see each other.
FIRST_EDITION, LATEST_EDITION = 1, 2


@dataclass
class Terms:
    edition: int = LATEST_EDITION
    settled: dict[Hashable, Any] = field(default_factory=dict)  # The driver fills it, and the workers get a copy.
    kept: dict[str, Any] = field(default_factory=dict)  # JSON, which each checkpoint passes on to later jobs.
    fingerprint: Mapping[str, Any] | None = None  # Of the training data that the driver built.
    verified: bool = False  # Whether the data that this process has built has been compared with that.


_current: ContextVar[Terms | None] = ContextVar("terms", default=None)


@contextmanager
def under(terms: Terms) -> Iterator[None]:
    token = _current.set(terms)
    try:
        with keeping_commits(terms.kept):
            yield
    finally:
        _current.reset(token)


def edition() -> int:
    """That of the run whose data is being built. Outside a factory no run is known, and it is the latest."""
    return (_current.get() or Terms()).edition


def kept(key: str, value: T) -> T:
    """The value that the run has first given for `key`, in this job or an earlier one."""
    return (_current.get() or Terms()).kept.setdefault(key, value)


def once(key: Hashable, find: Callable[[], T]) -> T:
    """What `find` gave when the job first asked for `key`, which it did on the driver. The result must pickle.

    Outside a factory this only calls `find`: such a dataset reaches the workers as it is.
    """
    settled = (_current.get() or Terms()).settled
    if key not in settled:
        settled[key] = find()
    return settled[key]
