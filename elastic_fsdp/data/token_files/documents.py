"""Where the documents of a `.bin` begin, from the parts of its `.idx` that are needed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.token_files.megatron import DTYPES, HEADER, LENGTH, MAGIC, OFFSET, VERSION
from elastic_fsdp.data.token_files.table import SortedTable, Unsorted
from elastic_fsdp.errors import DataError

_MIN_SLACK = 32  # Rows of a table that a read may take to spare on each side, or else a 16th of the tokens' bytes.
_SPREAD = 3  # Enough for lengths that deviate by one or two times their mean, as those of web pages do.

Read = Callable[[int, int], bytearray]  # So many bytes from a start.


@dataclass(frozen=True, slots=True)
class Index:
    file: DataFile
    dtype: np.dtype
    tokens: int
    sequences: int
    documents: int  # Rows in the table of documents, or 0 if each sequence is one.
    starts: np.ndarray | None = field(default=None, compare=False)  # Of all documents, if the index was read whole.

    def rows(self, read: Read, table: str, start: int, stop: int) -> np.ndarray:
        before, dtype = {"lengths": (0, LENGTH), "offsets": (4, OFFSET), "documents": (12, OFFSET)}[table]
        place = HEADER.size + before * self.sequences + start * dtype.itemsize
        return np.frombuffer(read(place, (stop - start) * dtype.itemsize), dtype).astype(np.int64)


def prepared_index(file: DataFile, data: DataFile, dtype: np.dtype) -> Index:
    """That of a pair whose sizes are those which its preparation has noted. It reads nothing."""
    return Index(file, dtype, data.size // dtype.itemsize, (file.size - HEADER.size - 8) // 20, 0)


def open_index(file: DataFile, data: DataFile, head: bytearray) -> Index:
    """Check the index against the size of its `data`. `head` is its start, or all of it, which is then kept."""
    if not MAGIC.startswith(head[: len(MAGIC)]):
        raise DataError(
            f"{file} is not an index in Megatron's format, which begins with MMIDIDX; write it with Megatron's "
            f"preprocess_data.py, or move it away and give the dtype of {data.name}"
        )
    if len(head) < HEADER.size:
        raise DataError(f"{file} is cut short: its {file.size} bytes end within the header; copy it again")
    _, version, code, sequences, documents = HEADER.unpack_from(head)
    if version != VERSION:
        raise DataError(f"{file} has version {version} of Megatron's format, and only {VERSION} is known")
    if code not in DTYPES or DTYPES[code].kind == "f":
        found = DTYPES.get(code, f"an unknown type (code {code})")
        raise DataError(f"{file} says that its data is of {found}, and token ids are integers; leave it out")
    expected = HEADER.size + 12 * sequences + 8 * documents
    if file.size not in (expected, expected + sequences):
        raise DataError(
            f"{file} is {'cut short' if file.size < expected else 'damaged'}: it has {file.size:,} bytes, and the "
            f"{sequences:,} sequences in its header take {expected:,}; copy or write it again"
        )
    dtype = DTYPES[code]
    # A writer that never ended a document leaves one row, and Megatron then takes each sequence for one.
    index = Index(file, dtype, data.size // dtype.itemsize, sequences, documents if documents > 1 else 0)
    whole = len(head) == file.size
    read: Read = (lambda start, size: head[start : start + size]) if whole else file.read
    end = 0
    if sequences:
        offset, length = (index.rows(read, table, sequences - 1, sequences) for table in ("offsets", "lengths"))
        end = offset.item() + length.item() * dtype.itemsize
    if end != data.size:
        fault = "is cut short, or is not the data of" if data.size < end else "disagrees with"
        raise DataError(
            f"{data} {fault} {file.name}: it has {data.size:,} bytes, and the index describes {end:,} of {dtype}; "
            "copy both again"
        )
    if not whole or not index.tokens:
        return index
    starts = Documents(index, memory=2, read=read).starts(0, index.tokens, slack=file.size)
    return replace(index, starts=starts.astype(np.min_scalar_type(index.tokens)))


class Documents:
    """Looks up an index. Threads may share it. `memory` is how many rows of a table it remembers."""

    def __init__(self, index: Index, *, memory: int, read: Read | None = None) -> None:
        self._index = index
        self._rows = partial(index.rows, read or index.file.read)
        nbytes, sequences, documents = index.tokens * index.dtype.itemsize, index.sequences, index.documents
        self._offsets = SortedTable(partial(self._rows, "offsets"), sequences, nbytes, spread=_SPREAD, memory=memory)
        spread = 0 if documents == sequences + 1 else _SPREAD  # Most often each sequence is a document.
        self._firsts = SortedTable(partial(self._rows, "documents"), documents, sequences, spread=spread, memory=memory)

    def starts(self, start: int, stop: int, slack: int | None = None) -> np.ndarray:
        """The tokens after `start` and before `stop` at which a document begins."""
        known = self._index.starts
        if known is None:
            starts = self._look_up(start, stop, slack)
            return starts[(starts > start) & (starts < stop)]
        bounds = np.array([start, stop - 1], known.dtype)  # Of another type, they would have all of `known` converted.
        return known[slice(*known.searchsorted(bounds, "right"))].astype(np.int64)

    def _look_up(self, start: int, stop: int, slack: int | None) -> np.ndarray:
        itemsize = self._index.dtype.itemsize
        slack = slack or max(_MIN_SLACK, (stop - start) * itemsize // (16 * OFFSET.itemsize))
        try:
            first, offsets = self._offsets.covering(start * itemsize, stop * itemsize, slack)
        except Unsorted as error:
            raise self._damaged(f"the offsets are out of order at or near sequence {error.row:,}") from None
        last = first + len(offsets) - 1
        wrong = (np.diff(offsets) != self._rows("lengths", first, last) * itemsize) | (offsets[:-1] % itemsize != 0)
        if wrong.any():
            raise self._damaged(f"sequence {first + wrong.argmax():,} does not end where the next begins")
        if self._index.documents and last > first + 1:
            try:
                _, firsts = self._firsts.covering(first, last, slack)
            except Unsorted as error:
                raise self._damaged(f"the documents are out of order at or near document {error.row:,}") from None
            offsets = offsets[firsts[1:-1] - first]
        return offsets // itemsize

    def _damaged(self, fault: str) -> DataError:
        return DataError(f"{self._index.file} is damaged: {fault}; copy or write it again")
