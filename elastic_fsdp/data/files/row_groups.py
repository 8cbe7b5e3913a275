"""What the datasets over files share: rows are read a group at a time, and a window of groups is kept."""

import operator
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from elastic_fsdp.data.cache import Chunk, GroupCache
from elastic_fsdp.data.files.data_file import file_parts
from elastic_fsdp.data.groups import Groups
from elastic_fsdp.errors import DataError

MEMORY = 256 << 20  # Bytes of rows that each process keeps, by default.
_THREADS = 4
Transform = Callable[[dict[str, Any]], Any]


class GroupedDataset(ABC):
    """A map-style dataset of dicts. It pickles as its index, without the rows that it has read."""

    def __init__(self, name: str, groups: Sequence[Any], memory: int, transform: Transform | None) -> None:
        """Each of `groups` has its number of `rows`, and the `nbytes` that they take in memory."""
        sizes = [group.rows for group in groups]
        nbytes = [group.nbytes for group in groups]
        if not sum(sizes):
            raise DataError(f"{name} holds no rows")
        # The window shapes the shuffle of stored runs, so this rule must not change.
        self._window = len(sizes) if sum(nbytes) <= memory else max(2, memory // max(nbytes))
        self._cache = GroupCache(name, self, memory=memory, row_bytes=sum(nbytes) / sum(sizes), threads=_THREADS)
        files = [(file, sum(group.rows for group in part)) for file, part in groupby(groups, lambda group: group.file)]
        self.sample_groups = Groups(
            length=sum(sizes),
            sizes=tuple(sizes),
            window=self._window,
            nbytes=sum(nbytes),
            files=file_parts(files),
            cache=self._cache,
        )
        self._name = name
        self._transform = transform
        self._starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        group, row = self._locate(index)
        sample = self._row(*self._cache.get(self._starts[group] + row))
        return self._transform(sample) if self._transform else sample

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def group_of(self, index: int) -> range:
        group, _ = self._locate(index)
        return range(*self._starts[group : group + 2])

    def read_group(self, rows: range) -> Iterable[Chunk]:
        missing = len(rows)
        for chunk in self._read(self._locate(rows.start)[0]):
            yield chunk if len(chunk) <= missing else chunk.take(np.arange(missing))
            if (missing := missing - len(chunk)) <= 0:
                return

    @abstractmethod
    def content_digest(self) -> str:
        """Return a hash of the rows that does not depend on where the files are, nor on their compression."""

    @abstractmethod
    def origin(self, index: int) -> str:
        """Return the file and the row in it that a sample comes from, for error messages."""

    @abstractmethod
    def _read(self, group: int) -> Iterable[Chunk]: ...

    @abstractmethod
    def _row(self, rows: Any, row: int) -> dict[str, Any]: ...

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the group of a sample, and its row within that."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is outside the {len(self)} rows of {self._name}")
        index %= len(self)
        group = bisect_right(self._starts, index) - 1
        return group, index - self._starts[group]

    @staticmethod
    def _missing_column(place: str, column: str, present: Sequence[str]) -> DataError:
        names = ", ".join(map(repr, present[:20])) or "none"
        return DataError(f"{place} has no column {column!r}; its columns are {names}")

    @staticmethod
    def _null_value(place: str, name: str) -> DataError:
        return DataError(f"{place} has a null in column {name!r}; remove or fill such rows, or leave the column out")


def column_list(columns: str | Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    if not columns:
        raise DataError("columns is empty; name at least one, or leave it out to read all")
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
