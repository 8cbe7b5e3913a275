"""Where a file's tokens lie and which type they have, from its header or its index."""

import io
import struct
from dataclasses import dataclass
from math import prod
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.token_files import megatron
from elastic_fsdp.data.token_files.documents import Index, open_index
from elastic_fsdp.errors import DataError

_HEAD = 512  # Bytes that hold any header of an array of integers, and a Git LFS pointer.
_LLMC_HEADER = 1024  # 256 int32: the magic, a version, the number of tokens, and zeros.
_LLMC_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write; save the ids with numpy.save",
    b"\x1f\x8b\x08": "compressed with gzip, so no part of it can be read alone; unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd, so no part of it can be read alone; unpack it",
    b"PAR1": "Parquet; tokenize it with `python -m elastic_fsdp.prepare`, or use ParquetDataset",
    megatron.MAGIC: "an index, not tokens; give it the name of its .bin, with .idx",
}


class UnknownDtype(DataError):
    """A file does not say the type of its ids, and none was given."""


@dataclass(frozen=True, slots=True)
class TokenFile:
    data: DataFile
    dtype: np.dtype
    tokens: int
    offset: int = 0  # Bytes before the first token.
    index: Index | None = None
    bare: bool = False  # Only the user says what its type is.
    mask: DataFile | None = None  # Of chat data.

    def samples(self, seq_len: int) -> int:
        return max(0, self.tokens - 1) // seq_len

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(self.data.read(self.offset + start * size, (stop - start) * size), self.dtype)

    def check_ids(self, start: int, tokens: np.ndarray, limit: int | None) -> None:
        """Refuse negative ids, and those from `limit` on. `tokens` are the file's from `start` on."""
        largest = np.iinfo(np.int64).max if limit is None else limit - 1
        if int(tokens.min()) < 0 or int(tokens.max()) > largest:
            place = int(((tokens < 0) | (tokens > largest)).argmax())
            raise self.wrong_id(start + place, int(tokens[place]), limit)

    def wrong_id(self, place: int, value: int, limit: int | None) -> DataError:
        allowed = "ids are not negative" if value < 0 else "no vocabulary is that large"
        fix = "the file is damaged, or does not hold token ids"
        if limit is not None:
            allowed = f"the model's ids go from 0 to {limit - 1:,}"
            fix = "tokenize the data with the model's own tokenizer" if value > 0 else fix
        dtype = f"check that its dtype is {self.dtype}, or else " if self.bare else ""
        return DataError(f"{self.data} has the token id {value} at token {place:,}, but {allowed}; {dtype}{fix}")


def open_indexed(data: DataFile, index_file: DataFile, *, whole: bool) -> TokenFile:
    """A `.bin` with Megatron's index, which is read `whole` or else only at its ends."""
    head = index_file.read(0, None if whole else _HEAD)
    _refuse_pointer(index_file, head)
    try:
        index = open_index(index_file, data, head)
    except DataError:
        _refuse_pointer(data, data.read(0, _HEAD))
        raise
    return TokenFile(data, index.dtype, index.tokens, index=index)


def open_alone(data: DataFile, dtype: np.dtype | None) -> TokenFile:
    """A file with no index. Its content decides, since some `.npy` are bare, and some `.bin` have a header."""
    head = bytes(data.read(0, _HEAD))
    _refuse_pointer(data, head)
    if head.startswith(npy.MAGIC_PREFIX):
        return _open_npy(data, head)
    if stored := _LLMC_DTYPES.get(head[:8]):
        return _checked(TokenFile(data, np.dtype(stored), int.from_bytes(head[8:12], "little"), _LLMC_HEADER))
    for magic, kind in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise DataError(f"{data} is {kind}")
    if data.format:
        raise DataError(f"{data} is {data.format}, not token ids; tokenize it with `python -m elastic_fsdp.prepare`")
    if dtype is None:
        lacks = "no header of NumPy's" if data.extension == "npy" else "no .idx beside it"
        raise UnknownDtype(
            f'{data} has {lacks}; restore that, or if the file is bare token ids, give their dtype, such as "uint16"'
        )
    if data.size % dtype.itemsize:
        raise DataError(
            f"{data} has {data.size:,} bytes, which is no whole number of {dtype}; it is cut short, or the dtype "
            "is another"
        )
    return TokenFile(data, dtype, data.size // dtype.itemsize, bare=True)


def _open_npy(data: DataFile, head: bytes) -> TokenFile:
    stream = io.BytesIO(head)
    try:
        first_version = npy.read_magic(stream) == (1, 0)
        shape, by_column, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(stream)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise DataError(f"{data} is cut short or damaged within its header; copy or write it again") from None
    if dtype.kind not in "iu":
        raise DataError(f"{data} holds {dtype!s:.60}, and token ids are integers; save one flat array of them")
    if len(shape) not in (1, 2) or min(shape) < 0 or (by_column and len(shape) == 2 and min(shape) > 1):
        order = " in Fortran's order" * by_column
        raise DataError(f"{data} has the shape {shape}{order}; save the tokens as array.reshape(-1)")
    return _checked(TokenFile(data, dtype, prod(shape), stream.tell()))


def _checked(file: TokenFile) -> TokenFile:
    expected = file.offset + file.tokens * file.dtype.itemsize
    if file.data.size != expected:
        raise DataError(
            f"{file.data} is {'cut short' if file.data.size < expected else 'longer than its header says'}: it has "
            f"{file.data.size:,} bytes, and the {file.tokens:,} tokens in its header take {expected:,}; copy or "
            "write it again"
        )
    return file


def _refuse_pointer(file: DataFile, head: bytes | bytearray) -> None:
    if head.startswith(_LFS_POINTER):
        raise DataError(f"{file} is a Git LFS pointer, not the data; run `git lfs pull`") from None
