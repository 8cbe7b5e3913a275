"""How a dataset over files is laid out, which the order of its samples respects."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

from elastic_fsdp.data.cache import GroupCache


class FilePart(NamedTuple):
    """The samples of one file."""

    name: str  # Below the folder or the glob that was given, so it stays when the data moves or grows.
    samples: int
    version: str  # A few characters that change whenever the file is written again.


@dataclass(frozen=True, kw_only=True)
class Groups:
    """A dataset's `sample_groups`: runs of samples that are read together, such as Parquet's row groups."""

    length: int
    sizes: tuple[int, ...] | int  # One number where any range can be read, and this many samples are worth a request.
    window: int | None = None  # How many groups the order of edition 1 mixes. None for data that it never knew.
    nbytes: int = 0  # About what all samples would take in memory.
    files: tuple[FilePart, ...] = ()
    cache: GroupCache | None = field(default=None, compare=False)  # Its indices are the samples'.

    @property
    def all_fits(self) -> bool:
        return bool(self.cache and self.nbytes <= self.cache.memory)

    @cached_property
    def edges(self) -> Sequence[int]:
        """Where each group starts, and the last one ends. Only for groups with sizes of their own."""
        assert not isinstance(self.sizes, int)
        return array("q", accumulate(self.sizes, initial=0))

    def head(self, length: int) -> Self:
        """The groups of the first `length` samples."""

        def cut(sizes: Any) -> tuple[int, ...]:
            return tuple(min(stop, length) - min(start, length) for start, stop in pairwise([0, *accumulate(sizes)]))

        counts = cut(file.samples for file in self.files)
        files = tuple(file._replace(samples=samples) for file, samples in zip(self.files, counts, strict=True))
        sizes = self.sizes if isinstance(self.sizes, int) else cut(self.sizes)
        return replace(self, length=length, sizes=sizes, files=files)


def groups_of(dataset: Any) -> Groups | None:
    groups = getattr(dataset, "sample_groups", None)
    # A wrapper that forwards attributes may show the groups of a dataset of which it holds only a part.
    return groups if isinstance(groups, Groups) and groups.length == len(dataset) else None
