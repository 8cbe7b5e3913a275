"""What the datasets over files share: an index of their groups of rows, which a job makes once, and the cache."""

import operator
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from elastic_fsdp.data import terms
from elastic_fsdp.data.cache import Chunk, GroupCache
from elastic_fsdp.data.files.data_file import DataFile, file_parts
from elastic_fsdp.data.groups import Groups
from elastic_fsdp.errors import DataError

MEMORY = 256 << 20  # Bytes of rows that each process keeps, by default.
_SMALL_GROUP = 8 << 20
Transform = Callable[[dict[str, Any]], Any]
T = TypeVar("T")


class FileIndex(NamedTuple):
    """One file's groups. It travels to every worker, so it has a few numbers for each."""

    rows: Sequence[int]
    places: Any  # What the dataset needs to read them.
    # A group's weight is what the first release took for its bytes. It shapes stored runs, so it must not change.
    weight: int
    max_weight: int
    nbytes: int  # About what the rows really take in memory.
    version: str


class GroupedDataset(ABC):
    """A map-style dataset of dicts. It pickles as its index, without the rows that it has read."""

    def __init__(
        self,
        name: str,
        files: Sequence[DataFile],
        indexes: Sequence[FileIndex],
        memory: int,
        transform: Transform | None,
    ) -> None:
        sizes = tuple(rows for index in indexes for rows in index.rows)
        if not sizes:
            raise DataError(f"{name} holds no rows")
        self._name = name
        self._transform = transform
        self._files = list(zip(files, indexes, strict=True))
        self._first_groups = [0, *accumulate(len(index.rows) for index in indexes)]
        self._starts = array("q", [0, *accumulate(sizes)])
        # The window shapes the shuffle of stored runs, so this rule must not change.
        fits = sum(index.weight for index in indexes) <= memory
        self._window = len(sizes) if fits else max(2, memory // max(index.max_weight for index in indexes))
        nbytes = sum(index.nbytes for index in indexes)
        # Small groups wait for requests, while each reader of a large one takes tens of MiB beside the rows.
        threads = 4 if nbytes <= _SMALL_GROUP * len(sizes) else 2
        self._cache = GroupCache(name, self, memory=memory, row_bytes=nbytes / len(self), threads=threads)
        parts = file_parts(((file, sum(index.rows)) for file, index in self._files), [i.version for i in indexes])
        self.sample_groups = Groups(
            length=len(self), sizes=sizes, window=self._window, nbytes=nbytes, files=parts, cache=self._cache
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        chunk, row = self._cache.get(self._checked(index))
        try:
            sample = self._row(chunk, row)
        except (ValueError, OverflowError) as error:  # Text that is not UTF-8, say, or a date after the year 9999.
            raise DataError(
                f"{self.origin(index)} has a value that cannot be read ({error}); mend it, or leave its column out"
            ) from None
        return self._transform(sample) if self._transform else sample

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"

    def group_of(self, index: int) -> range:
        group = bisect_right(self._starts, index) - 1
        return range(self._starts[group], self._starts[group + 1])

    def read_group(self, rows: range) -> Iterator[Chunk]:
        file, index, group, _ = self._locate(rows.start)
        missing = len(rows)
        for chunk in self._read(file, index, group, missing):
            if missing > 0:
                yield chunk if len(chunk) <= missing else chunk.take(np.arange(missing))
            missing -= len(chunk)
            # Arrow's allocator keeps what each thread has freed, which would double the memory.
            pa.default_memory_pool().release_unused()
        if missing > 0:
            raise file.changed()

    def rows_with_null(self) -> range:
        """Return the first rows in which the index suggests that the first column lacks a value. It reads nothing."""
        return range(0)

    @abstractmethod
    def content_digest(self) -> str:
        """Return a hash of the rows that does not depend on where the files are, nor on their compression."""

    @abstractmethod
    def origin(self, index: int) -> str:
        """Return the file and the row in it that a sample comes from, for error messages."""

    @abstractmethod
    def _read(self, file: DataFile, index: FileIndex, group: int, rows: int) -> Iterable[Chunk]:
        """Read at least the first `rows` of one of a file's groups."""

    @abstractmethod
    def _row(self, chunk: Any, row: int) -> dict[str, Any]: ...

    def _checked(self, index: int) -> int:
        index, length = operator.index(index), self._starts[-1]
        if not -length <= index < length:
            raise IndexError(f"index {index} is outside the {length} rows of {self._name}")
        return index % length

    def _locate(self, index: int) -> tuple[DataFile, FileIndex, int, int]:
        """Return the file of a sample, the file's index, the group within the file, and the row within the group."""
        index = self._checked(index)
        group = bisect_right(self._starts, index) - 1
        file = bisect_right(self._first_groups, group) - 1
        return *self._files[file], group - self._first_groups[file], index - self._starts[group]


def index_once(files: Sequence[DataFile], how: Hashable, build: Callable[[], T]) -> T:
    """What `build` gave on the driver for these versions of the files, where a recipe's factory is running."""
    return terms.once(("index", xxhash.xxh3_128_hexdigest(ascii(files).encode()), how), build)


def missing_column(name: str, column: str, present: Sequence[str]) -> DataError:
    names = ", ".join(map(repr, present[:20])) or "none"
    return DataError(f"{name} has no column {column!r}; its columns are {names}")


def column_list(columns: str | Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    if not columns:
        raise DataError("columns is empty; name at least one, or leave it out to read all")
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))
