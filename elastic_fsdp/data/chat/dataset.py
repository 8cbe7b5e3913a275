"""Conversations in files, as the samples of a language model: dicts of `input_ids`, `targets` and `position_ids`."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, pairwise

import numpy as np
import torch
import xxhash

from elastic_fsdp.data import terms
from elastic_fsdp.data.chat import packing, preview
from elastic_fsdp.data.chat.formats import Encoded, Example
from elastic_fsdp.data.chat.messages import Conversation
from elastic_fsdp.data.chat.samples import sample, truncate
from elastic_fsdp.data.chat.source import Source
from elastic_fsdp.data.chat.template import ChatEncoder
from elastic_fsdp.data.files.row_groups import MEMORY
from elastic_fsdp.data.regroup import regroup
from elastic_fsdp.data.token_files.description import identify
from elastic_fsdp.data.tokens import Encoder
from elastic_fsdp.errors import DataError, ElasticError
from elastic_fsdp.text import count

# The samples of stored runs depend on these two.
_ORDINARY = 32 << 20  # Data of up to so many bytes is encoded whole at the start.
_SURVEY_ROWS = 500  # Of larger data, in each of the first, the middle and the last group.

_SLOW = 2 << 20  # Bytes that take some seconds.
_BATCH = 128  # Rows that are encoded at once.
_PREPARE = "python -m elastic_fsdp.prepare, and give its output as --data"
_log = logging.getLogger("elastic_fsdp")


class ExampleEncoder:
    """It loads the tokenizer only for an example that needs it."""

    def __init__(self, encoder: Encoder, date: str) -> None:
        self.encoder = encoder
        self.date = date
        self.chat: ChatEncoder | None = None
        self.used_template = False

    def __call__(self, examples: list[Example]) -> list[Encoded]:
        encoded = [each for each in examples if isinstance(each, Encoded)]
        if len(encoded) < len(examples):
            self.chat = self.chat or self.encoder.chat.on(self.date)
            self.used_template |= any(isinstance(each, Conversation) for each in examples)
            encoded = self.chat.encode(examples)
        if (highest := max(each.ids.max(initial=0) for each in encoded)) >= self.encoder.size:
            raise DataError(
                f"the row has the token id {highest}, but the model's ids go from 0 to {self.encoder.size - 1}; use "
                "the model's own tokenizer, or call resize_token_embeddings and save the model again"
            )
        return encoded


class ChatDataset:
    """A sample is one conversation, or with `pack` several whole ones of one group, padded to `seq_len`.

    A conversation that truncation leaves with no target is left out, except of large data that is not packed, which
    is not encoded beforehand: there it is an empty sample.

    The attribute `notice` is for the user, and `template` is the digest of the chat template, if any row needs one.
    """

    def __init__(
        self, name: str, source: Source, encode: ExampleEncoder, *, seq_len: int, pack: bool, memory: int = MEMORY
    ) -> None:
        self.packed = pack
        self.text_column = source.text_column
        self.date = encode.date
        self._source = replace(source, head=[])
        self._encode = encode
        self._seq_len = seq_len
        self._rows = source.rows(memory)
        self.sample_groups = groups = self._rows.sample_groups
        ranges = [range(*edges) for edges in pairwise(groups.edges)]
        tally = preview.Tally(len(self._rows))
        self._first: int | None = None  # A row that has a target.
        self._faults = 0  # Rows whose text stands in for their conversation.
        self._first_fault = ""
        self._members: list[tuple[np.ndarray, np.ndarray]] | None = None
        large = groups.nbytes > _ORDINARY and len(self._rows) > 3 * _SURVEY_ROWS
        if large and not pack:
            for number in sorted({0, len(ranges) // 2, len(ranges) - 1}):
                self._lengths(ranges[number][:: -(-len(ranges[number]) // _SURVEY_ROWS)], tally)
        else:
            if large:
                _log.warning(f"{name} is tokenized whole at each start, in one process; do that once with {_PREPARE}")
            elif groups.nbytes > _SLOW:
                _log.warning(f"{name}: checking and tokenizing {len(self._rows):,} conversations")
            self._members = [self._arrange(self._lengths(rows, tally)) for rows in ranges]
            self._firsts = groups.edges
            sizes = [len(edges) - 1 for _, edges in self._members]
            self.sample_groups = regroup(groups, sizes, self._rows_of, overlapping=False)
        if self._first is None:
            fix = "" if tally.cut else ". Give conversations in which the assistant speaks, or labels other than -100"
            raise DataError(f"{name} has nothing to train on: {tally.describe(seq_len)}{fix}")
        if pack:
            self.seq_len = seq_len
        self.notice: str = f"{name}: {tally.describe(seq_len, len(self) if pack else None)}"
        in_place = f"all of column {self.text_column!r} is trained in its place"
        if tally.seen < tally.total:
            effect = f"means that {in_place}" if self.text_column else "may show only when that is trained on"
            self.notice += f". A fault in another row {effect}; check all with {_PREPARE}"
        if self._faults:
            self.notice += (
                f"\nthe conversation is not valid in {count(self._faults, 'row')}, so {in_place}. The first is "
                f"{self._first_fault}"
            )
        chat = encode.chat
        self.template: str | None = chat.digest if chat and encode.used_template else None
        self.prints_date: bool = bool(chat and self.template and chat.prints_date)
        self.encoding: str | None = f"{identify(chat.tokenizer).digest} {self.template}" if chat else None

    def __len__(self) -> int:
        return self.sample_groups.length

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        index = range(len(self))[index]
        rows = [index]
        if self._members is not None:
            group = bisect_right(self.sample_groups.edges, index) - 1
            rows = self._rows_of(group, index - self.sample_groups.edges[group]).tolist()
        return sample([encoded for encoded, _ in self._encoded(rows)], self._seq_len, padded=self.packed)

    def content_digest(self) -> str:
        parts = self._rows.content_digest(), self.encoding, self._seq_len, self.packed
        return xxhash.xxh3_64_hexdigest(repr(parts).encode())

    def example(self) -> tuple[str, Encoded]:
        """A conversation to show, and where it is."""
        assert self._first is not None
        return self._rows.origin(self._first), truncate(self._one(self._first)[0], self._seq_len)

    def _encoded(self, indices: Sequence[int]) -> Iterator[tuple[Encoded, DataError | None]]:
        """Each row, with the fault for which its text has been taken in place of its conversation."""
        for first in range(0, len(indices), _BATCH):
            batch = indices[first : first + _BATCH]
            rows = [self._rows[index] for index in batch]
            try:
                encoded = self._encode(list(map(self._source.reader.read, rows)))
            except DataError:
                yield from map(self._one, batch)
            else:
                yield from ((each, None) for each in encoded)

    def _one(self, index: int) -> tuple[Encoded, DataError | None]:
        row = self._rows[index]
        try:
            return self._encode([self._source.reader.read(row)])[0], None
        except DataError as error:
            with suppress(DataError):
                if whole := self._source.whole(row):
                    return self._encode([whole])[0], error
            raise DataError(f"{self._rows.origin(index)}: {error}") from None

    def _lengths(self, rows: range, tally: preview.Tally) -> np.ndarray:
        """The tokens that truncation leaves of each row."""
        lengths = []
        for row, (encoded, fault) in zip(rows, self._encoded(rows), strict=True):
            lengths.append([len(truncate(encoded, limit).ids) for limit in (None, self._seq_len)])
            if fault:
                self._faults += 1
                self._first_fault = self._first_fault or f"{self._rows.origin(row)}: {fault}"
            elif lengths[-1][1] and self._first is None:
                self._first = row
        whole, kept = np.array(lengths).T
        tally.count(whole, kept)
        return kept

    def _arrange(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A group's rows in the order of their samples, and where each sample's begin."""
        samples = packing.arrange(lengths, self._seq_len, packed=self.packed)
        rows, edges = chain.from_iterable(samples), accumulate(map(len, samples), initial=0)
        return np.fromiter(rows, np.uint32), np.fromiter(edges, np.uint32)

    def _rows_of(self, group: int, number: int) -> np.ndarray:
        assert self._members is not None
        rows, edges = self._members[group]
        return self._firsts[group] + rows[edges[number] : edges[number + 1]].astype(np.int64)


def announce(dataset: ChatDataset, encoder: Encoder | None) -> None:
    """Tell the user of a job's chat data. With the `encoder`, show a conversation too."""
    _log.warning("%s", dataset.notice)
    if dataset.encoding and terms.kept("chat encoding", dataset.encoding) != dataset.encoding:
        _log.warning("the chat template or the tokenizer is not the one that the run began with")
    if encoder:
        place, encoded = dataset.example()
        _log.warning("%s, as the model sees it:\n%s", place, preview.show(encoded, _decoder(encoder)))


def _decoder(encoder: Encoder) -> Callable[[list[int]], str]:
    try:
        return partial(encoder.chat.tokenizer.decode, clean_up_tokenization_spaces=False)
    except ElasticError:  # Ids with labels need no tokenizer.
        return lambda ids: " ".join(map(str, ids))
