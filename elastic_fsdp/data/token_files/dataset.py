"""Token files, cut into the samples of a language model."""

import logging
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import DTypeLike

from elastic_fsdp.data import terms
from elastic_fsdp.data.cache import GroupCache
from elastic_fsdp.data.chat.formats import Encoded
from elastic_fsdp.data.chat.samples import sample
from elastic_fsdp.data.files.data_file import DataFile, file_parts
from elastic_fsdp.data.files.discover import Paths, describe
from elastic_fsdp.data.groups import FilePart, Groups
from elastic_fsdp.data.token_files.conversations import ConversationReader, Layout, lay_out
from elastic_fsdp.data.token_files.description import Description
from elastic_fsdp.data.token_files.find import find_token_files
from elastic_fsdp.data.token_files.formats import TokenFile
from elastic_fsdp.data.token_files.samples import SampleReader
from elastic_fsdp.data.token_files.survey import Survey, survey
from elastic_fsdp.errors import DataError
from elastic_fsdp.paths import anchor
from elastic_fsdp.text import count, listing

# The order of stored runs depends on these two.
_BLOCKS = 1024  # Smaller data is cut into about so many, down to single samples.
_BLOCK_TOKENS = 1 << 16

_MEMORY = 64 << 20
_THREADS = 16
_MUCH_LEFT_OVER = 0.01
_log = logging.getLogger("elastic_fsdp")


class _Opened(NamedTuple):
    files: list[TokenFile]
    parts: tuple[FilePart, ...]
    description: Description | None
    survey: Survey
    layout: Layout | None  # Of chat data.


class TokenDataset:
    """Files of token ids, as dicts of `input_ids`, `targets` and `position_ids`: int64 tensors of `seq_len` each.

    Sample `i` of a file has its tokens from `i * seq_len` on, and the targets are one token later. Positions start at
    0, and again with each document that an index shows. The attribute `tokenizer` has the `name`, `digest`, `size` and
    `end` token of the tokenizer that prepared the files, or is None if that is not known.

    Of prepared chat data (the attribute `chat`), a sample is whole conversations, each cut to `seq_len` tokens and with
    positions from 0. Targets that are not trained are -100. The attribute `notice` says what the cut has taken.

    Args:
        path: A file, a folder, a glob, or the name of a .bin and .idx without the extension, local or a URL such as
            s3://bucket/tokens; or a list of those.
        seq_len: The tokens in a sample.
        dtype: The type of the ids in files with no index or header, such as "uint16".
        pack: Whether a sample of chat data has as many conversations as fit, or else one, and no padding.
    """

    def __init__(self, path: Paths, seq_len: int, dtype: DTypeLike | None = None, *, pack: bool = True) -> None:
        if isinstance(seq_len, bool) or not isinstance(seq_len, int | np.integer) or seq_len < 1:
            raise DataError(f"seq_len is {seq_len!r}; give the number of tokens in a sample, such as 2048")
        self.seq_len = int(seq_len)
        paths = [path] if isinstance(path, str | os.PathLike) else list(path)
        named = [each if isinstance(each, DataFile) else os.fspath(each) for each in paths]
        stored = None if dtype is None else _integer_type(dtype)
        self._name = describe(paths)
        key = "token files", *(anchor(each) if isinstance(each, str) else each for each in named), str(stored), seq_len
        self.packed = pack
        self._files, parts, description, self._survey, self._layout = terms.once(
            (*key, pack), lambda: self._open(named, stored)
        )
        self.tokenizer = description.tokenizer if description else None
        self.template = description.template if description else None
        self.encoding = self.template and f"{self.tokenizer and self.tokenizer.digest} {self.template}"
        self.chat = self._layout is not None
        self.notice = ""
        self._reader: SampleReader | ConversationReader
        sizes: int | tuple[int, ...]
        if self._layout:
            self._reader = ConversationReader(self._files, self._layout.blocks, self.seq_len, pack)
            sizes = tuple(self._layout.blocks["samples"].tolist())
            self.notice = f"{self._name}: {self._layout.tally.describe(self.seq_len, len(self) if pack else None)}"
        else:
            self._reader = SampleReader(self._files, self.seq_len)
            sizes = max(1, min(len(self) // _BLOCKS, _BLOCK_TOKENS // self.seq_len))
        sample_bytes = self._reader.sample_bytes
        self._cache = GroupCache(self._name, self._reader, memory=_MEMORY, row_bytes=sample_bytes, threads=_THREADS)
        self.sample_groups = Groups(
            length=len(self), sizes=sizes, nbytes=len(self) * sample_bytes, files=parts, cache=self._cache
        )

    def __len__(self) -> int:
        return len(self._reader)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.chat:
            return sample(list(self._conversations(index).values()), self.seq_len, padded=self.packed)
        samples, row = self._cache.get(self._checked(index))
        tokens = samples.tokens[row]
        fields = {"input_ids": tokens[:-1], "targets": tokens[1:], "position_ids": samples.positions[row]}
        return {name: torch.from_numpy(values.astype(np.int64)) for name, values in fields.items()}

    def __repr__(self) -> str:
        return f"TokenDataset({self._name!r}, seq_len={self.seq_len})"

    def limit_ids(self, size: int) -> None:
        """Refuse ids of `size` or more, the model's vocabulary: at once among a sample, and then whenever read."""
        if (seen := self._survey).largest >= size:
            raise seen.file.wrong_id(seen.place, seen.largest, size)
        if size != self._reader.limit:
            self._reader.limit = size
            self._cache.close()

    def origin(self, index: int) -> str:
        """Return the file and the tokens in it that a sample comes from, for error messages."""
        if isinstance(self._reader, ConversationReader):
            numbers = listing(f"{number + 1:,}" for number in self._conversations(index))
            return f"{self._reader.file_of(self._checked(index)).data}, conversation {numbers}"
        number, place = self._reader.locate(self._checked(index))
        return f"{self._files[number].data}, tokens {place * self.seq_len:,} to {(place + 1) * self.seq_len:,}"

    def content_digest(self) -> str:
        """Return a hash of each file's numbers of tokens and sequences, and of 32,768 tokens from 16 places."""
        if self._layout:
            parts = self._survey.digest, self._layout.digest, self.seq_len, self.packed
            return xxhash.xxh3_64_hexdigest(ascii(parts).encode())
        return self._survey.digest

    def example(self) -> tuple[str, Encoded]:
        """Return where the first conversation of chat data is, and its `ids` and `trained` flags."""
        if not isinstance(self._reader, ConversationReader):
            raise DataError(f"{self._name} is not chat data, so it has no conversation to show")
        number, conversation = next(iter(self._conversations(0).items()))
        return f"{self._reader.file_of(0).data}, conversation {number + 1:,}", conversation

    def _conversations(self, index: int) -> dict[int, Encoded]:
        chunk, row = self._cache.get(self._checked(index))
        return chunk.samples[row]

    def _open(self, paths: Sequence[str | DataFile], dtype: np.dtype | None) -> _Opened:
        found, description = find_token_files(paths, dtype)
        if not found:
            raise DataError("the list of paths is empty; give a file, a folder or a glob")
        layout = lay_out(found, self.seq_len, self.packed) if found[0].mask else None
        if layout:
            if not len(layout.blocks):
                raise DataError(f"{self._name} has nothing to train on: {layout.tally.describe(self.seq_len)}")
            files = found
            counts = np.bincount(layout.blocks["file"], layout.blocks["samples"], len(files)).astype(int).tolist()
        else:
            files = self._long_enough(found)
            counts = [file.samples(self.seq_len) for file in files]
        stored = ((file.data, file.index and file.index.file, file.mask) for file in files)
        versions = ["".join(each.version for each in of_file if each) for of_file in stored]
        parts = file_parts(zip((file.data for file in files), counts, strict=True), versions)
        return _Opened(files, parts, description, survey(files), layout)

    def _long_enough(self, found: list[TokenFile]) -> list[TokenFile]:
        files = [file for file in found if file.samples(self.seq_len)]
        if not files:
            raise DataError(
                f"{self._name} is too short for a sample, which takes {self.seq_len + 1:,} tokens of one file: its "
                f"longest file has {max(file.tokens for file in found):,}; lower seq_len"
            )
        if short := [file.data.name for file in found if not file.samples(self.seq_len)]:
            _log.warning(
                f"{self._name}: left out {count(len(short), 'file')} too short for a sample, which takes "
                f"{self.seq_len + 1:,} tokens: {listing(short, 3)}"
            )
        total = sum(file.tokens for file in found)
        left_over = total - sum(file.samples(self.seq_len) * self.seq_len + 1 for file in files)
        if left_over > _MUCH_LEFT_OVER * total:
            _log.warning(
                f"{self._name}: {left_over:,} of {total:,} tokens ({left_over / total:.0%}) are left over at the ends "
                "of the files, since a sample never spans two; write larger files, or lower seq_len"
            )
        return files

    def _checked(self, index: int) -> int:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is outside the {len(self)} samples of {self._name}")
        return index % len(self)


def _integer_type(dtype: Any) -> np.dtype:
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.kind not in "iu":
        raise DataError(f'dtype is {dtype!r}; give the type of the ids in the files, such as "uint16" or "int32"')
    return found
