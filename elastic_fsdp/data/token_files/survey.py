"""A few evenly spaced reads of the tokens, which show most wrong files at once, and tell one corpus from another."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from elastic_fsdp.data.token_files.formats import TokenFile
from elastic_fsdp.errors import DataError

# Stored digests depend on these two.
_WINDOWS = 16
_WINDOW_TOKENS = 2048
_IMPLAUSIBLE_ID = 1 << 28  # Two ids of 16 bits that are read as one soon give more.
_HIGH_HALF = 16  # The upper 16 bits of an id stay below this, for up to a million ids.


class Survey(NamedTuple):
    digest: str
    largest: int  # Of the ids that were seen, with its file and place.
    file: TokenFile
    place: int


def survey(files: Sequence[TokenFile]) -> Survey:
    """None of `files` is empty."""
    windows = list(_windows(files))
    with ThreadPoolExecutor(_WINDOWS) as pool:
        read = list(pool.map(lambda window: window[0].read(*window[1:]), windows))
    sizes = [(file.tokens, file.index.sequences if file.index else 0) for file in files]
    digest = xxhash.xxh3_64(np.array(sizes, "<i8").tobytes())
    peaks = []
    for (file, start, _), tokens in zip(windows, read, strict=True):
        if file.bare:
            _check_dtype(file, start, tokens)
        file.check_ids(start, tokens, None)
        digest.update(tokens.astype("<i8").tobytes())
        peaks.append((int(tokens.max()), file, start + int(tokens.argmax())))
    return Survey(digest.hexdigest(), *max(peaks, key=lambda peak: peak[0]))


def _windows(files: Sequence[TokenFile]) -> Iterator[tuple[TokenFile, int, int]]:
    """Each read's file, start and stop. The first and the last token are in them, and so is all of small data."""
    edges = [0, *accumulate(file.tokens for file in files)]
    done = 0
    for window in range(_WINDOWS):
        place = max(0, edges[-1] - _WINDOW_TOKENS) * window // (_WINDOWS - 1)
        place, stop = max(place, done), min(place + _WINDOW_TOKENS, edges[-1])
        while place < stop:
            number = bisect_right(edges, place) - 1
            done = min(stop, edges[number + 1])
            yield files[number], place - edges[number], done - edges[number]
            place = done


def _check_dtype(file: TokenFile, start: int, tokens: np.ndarray) -> None:
    """Notice the ids of a bare file that are read as wider or narrower than they are."""
    if int(tokens.max()) >= _IMPLAUSIBLE_ID:
        raise file.wrong_id(start + int(tokens.argmax()), int(tokens.max()), None)
    for parts in (2, 4):  # That a wider id is read as.
        wide = tokens[-start % parts :]
        wide = wide[: len(wide) // parts * parts].reshape(-1, parts)
        upper = wide[:, 1:]
        if len(wide) >= 64 and 0 <= upper.min() <= upper.max() < _HIGH_HALF <= np.median(wide[:, 0]):
            raise DataError(
                f"{file.data} does not seem to hold {file.dtype}: read so, only one id in {parts} is above "
                f"{upper.max()}, as if wider ids were cut into parts; give the dtype that it was written with"
            )
