"""The `.mask` beside a pair that holds conversations: where in the `.bin` each run of trained tokens starts and stops.

It is nothing but those places, in rising order. A conversation's first token is never trained, so no run spans two.
"""

import re

import numpy as np

EXTENSION = ".mask"
EDGE: np.dtype = np.dtype("<u4")
PREPARED_NAME = re.compile(r"\d{6,}-\d{5,}\.mask")


def edges_of(trained: np.ndarray) -> np.ndarray:
    """Of one conversation, counted from its start."""
    return np.flatnonzero(np.diff(trained[1:], prepend=False, append=False)) + 1


def trained_of(edges: np.ndarray, tokens: int) -> np.ndarray:
    return np.repeat(np.arange(len(edges) + 1) % 2 == 1, np.diff(edges, prepend=0, append=tokens))


def kept_tokens(edges: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """For each range of tokens, how many there are up to and with its last trained one."""
    if not len(edges):
        return np.zeros_like(starts)
    last = edges[::2].searchsorted(stops) - 1
    return np.where((last >= 0) & (edges[::2][last] >= starts), np.minimum(edges[1::2][last], stops) - starts, 0)
