"""The same few reads of each of thousands of files."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def map_files(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """An ordered map that turns to threads once it has had to wait, as for a bucket or a network file system.

    On a local disk they would only fight for the interpreter, which takes more than twice as long.
    """
    results: list[R] = []
    began, worked = time.monotonic(), time.thread_time()
    while len(results) < len(items) and time.monotonic() - began < 2 * (time.thread_time() - worked) + 0.01:
        results.append(function(items[len(results)]))
    with ThreadPoolExecutor(threads) as pool:
        return [*results, *pool.map(function, items[len(results) :])]
