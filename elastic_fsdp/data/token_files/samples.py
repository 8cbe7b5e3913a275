"""Reads runs of consecutive samples from token files, for the cache."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from elastic_fsdp.data.token_files.documents import Documents
from elastic_fsdp.data.token_files.formats import TokenFile

_CHUNK_TOKENS = 1 << 20
_REMEMBERED_ROWS = 1 << 16  # Of all the indexes, at about 130 bytes each.


@dataclass(frozen=True)
class Samples:
    tokens: np.ndarray  # A row of `seq_len + 1` for each sample.
    positions: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.tokens.nbytes + self.positions.nbytes

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, rows: np.ndarray, /) -> "Samples":
        return Samples(self.tokens[rows], self.positions[rows])


class SampleReader:
    def __init__(self, files: Sequence[TokenFile], seq_len: int) -> None:
        self.seq_len = seq_len
        self.limit: int | None = None  # The first id that is refused.
        self._files = files
        self._starts = [0, *accumulate(file.samples(seq_len) for file in files)]
        self._documents: dict[int, Documents] = {}
        self._position_type = np.min_scalar_type(seq_len)
        widest = max(file.dtype.itemsize for file in files)
        self.sample_bytes = (seq_len + 1) * widest + seq_len * self._position_type.itemsize

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_documents": {}}

    def locate(self, index: int) -> tuple[int, int]:
        """The number of a sample's file, and its own within that."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def group_of(self, index: int) -> range:
        return range(index, index + 1)

    def read_group(self, rows: range) -> Iterator[Samples]:
        index = rows.start
        while index < rows.stop:
            number, first = self.locate(index)
            stop = min(rows.stop, self._starts[number + 1], index + max(1, _CHUNK_TOKENS // self.seq_len))
            yield self._read(number, first * self.seq_len, (first + stop - index) * self.seq_len)
            index = stop

    def _read(self, number: int, start: int, stop: int) -> Samples:
        """The samples of a file whose inputs are its tokens from `start` to `stop`."""
        file = self._files[number]
        tokens = file.read(start, stop + 1)
        file.check_ids(start, tokens, self.limit)
        begins = np.zeros(stop - start, self._position_type)  # Where in its sample each token's document begins.
        if file.index:
            if number not in self._documents:
                memory = max(2, min(1024, _REMEMBERED_ROWS // (2 * len(self._files))))
                self._documents[number] = Documents(file.index, memory=memory)
            places = self._documents[number].starts(start, stop) - start
            begins[places] = places % self.seq_len
        begins = np.maximum.accumulate(begins.reshape(-1, self.seq_len), axis=1)
        positions = np.arange(self.seq_len, dtype=self._position_type) - begins
        return Samples(sliding_window_view(tokens, self.seq_len + 1)[:: self.seq_len].copy(), positions)
