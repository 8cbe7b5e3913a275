"""What the datasets over files share: rows are read a group at a time, and a window of groups is kept."""

import logging
import operator
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from elastic_fsdp.data.order import Groups
from elastic_fsdp.errors import DataError

MEMORY = 256 << 20
Transform = Callable[[dict[str, Any]], Any]
_log = logging.getLogger("elastic_fsdp")


class GroupedDataset(ABC):
    """A map-style dataset of dicts. It pickles as its index, without the rows that it has read."""

    def __init__(
        self, name: str, sizes: Sequence[int], nbytes: Sequence[int], memory: int, transform: Transform | None
    ) -> None:
        if not sum(sizes):
            raise DataError(f"{name} holds no rows")
        # The window shapes the shuffle of stored runs, so this rule must not change.
        window = len(sizes) if sum(nbytes) <= memory else max(2, memory // max(nbytes))
        self.sample_groups = Groups(tuple(sizes), window)
        self._name, self._transform = name, transform
        self._starts = [0, *accumulate(sizes)]
        self._kept: OrderedDict[int, Any] = OrderedDict()
        self._rereads = 0

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        group, row = self._locate(index)
        sample = self._row(self._group(group), row)
        return self._transform(sample) if self._transform else sample

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": OrderedDict()}

    @abstractmethod
    def content_digest(self) -> str:
        """A hash of the rows that does not depend on where the files are, nor on their compression."""

    @abstractmethod
    def origin(self, index: int) -> str:
        """The file and the row in it that a sample comes from, for error messages."""

    @abstractmethod
    def _read(self, group: int) -> Any: ...

    @abstractmethod
    def _row(self, rows: Any, row: int) -> dict[str, Any]: ...

    def _locate(self, index: int) -> tuple[int, int]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is outside the {len(self)} rows of {self._name}")
        index %= len(self)
        group = bisect_right(self._starts, index) - 1
        return group, index - self._starts[group]

    def _group(self, group: int) -> Any:
        if group in self._kept:
            self._kept.move_to_end(group)
            self._rereads = max(0, self._rereads - 1)
            return self._kept[group]
        if len(self._kept) >= self.sample_groups.window:
            self._kept.popitem(last=False)
            self._rereads += 1
            if self._rereads == 2 * self.sample_groups.window + 50:
                _log.warning(
                    "%s is read a whole group of rows for almost every sample. Give the recipe the dataset "
                    "itself, with transform= in place of a wrapper or a Subset, or raise its memory=",
                    self._name,
                )
        self._kept[group] = self._read(group)
        return self._kept[group]


def column_list(columns: str | Sequence[str] | None) -> list[str] | None:
    if columns is not None and not columns:
        raise DataError("columns is empty; name at least one, or leave it out to read all")
    return None if columns is None else list(dict.fromkeys([columns] if isinstance(columns, str) else columns))


def missing_column(place: str, column: str, present: Sequence[str]) -> DataError:
    names = ", ".join(map(repr, present[:20])) or "none"
    return DataError(f"{place} has no column {column!r}; its columns are {names}")


def null_value(place: str, column: str) -> DataError:
    return DataError(f"{place} has a null in column {column!r}; remove or fill such rows, or leave the column out")
