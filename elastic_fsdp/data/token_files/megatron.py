"""The layout of Megatron's `.idx`, which says where the sequences and documents of a `.bin` of tokens begin.

After the header come each sequence's length, each sequence's offset in bytes, and each document's first sequence
followed by the number of sequences. A multimodal index ends with one more byte for each sequence.
"""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from elastic_fsdp.errors import DataError

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type's code, the sequences, and the documents plus one.
LENGTH: np.dtype = np.dtype("<i4")
OFFSET: np.dtype = np.dtype("<i8")
DTYPES = dict(enumerate(map(np.dtype, ["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"]), start=1))
MAX_LENGTH = np.iinfo(LENGTH).max  # Tokens in one sequence.


def smallest_dtype(vocabulary_size: int) -> np.dtype:
    """The smallest type that Megatron reads and that holds the ids from 0 to `vocabulary_size - 1`."""
    return next(np.dtype(kind) for kind in ("u1", "<u2", "<i4", "<i8") if vocabulary_size - 1 <= np.iinfo(kind).max)


def index_bytes(lengths: Sequence[int] | np.ndarray, dtype: DTypeLike) -> bytes:
    """The index of documents of these lengths, which lie end to end in the `.bin`. Each is one sequence."""
    dtype = np.dtype(dtype)
    code = {kind: code for code, kind in DTYPES.items()}[dtype]
    counts = np.asarray(lengths, OFFSET)
    if (longest := counts.max(initial=0)) > MAX_LENGTH:
        raise DataError(f"a document has {longest:,} tokens, and an index holds at most {MAX_LENGTH:,}; split it")
    offsets = (counts.cumsum() - counts) * dtype.itemsize
    tables = counts.astype(LENGTH), offsets.astype(OFFSET), np.arange(len(counts) + 1, dtype=OFFSET)
    return HEADER.pack(MAGIC, VERSION, code, len(counts), len(counts) + 1) + b"".join(map(np.ndarray.tobytes, tables))
