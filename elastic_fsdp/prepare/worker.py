"""Turns one piece into pairs of `.bin` and `.idx`, going on after the pairs that an earlier try has stored."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, fields
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from elastic_fsdp.data.chat.formats import Encoded
from elastic_fsdp.data.files.data_file import TEXT, DataFile
from elastic_fsdp.data.token_files import mask
from elastic_fsdp.data.token_files.megatron import index_bytes, smallest_dtype
from elastic_fsdp.errors import DataError
from elastic_fsdp.prepare.documents import Document, Reading, Span, read_documents, read_rows, with_line_number
from elastic_fsdp.prepare.receipts import Pair, Receipt, pair_name, read_receipt, write_receipt
from elastic_fsdp.prepare.tokenizer import SEGMENT, Segment, Tokenizer
from elastic_fsdp.storage import Storage

_INDEX_BYTES = 20  # For each document.
_MAX_BATCH_ROWS = 1024

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """What all pieces share."""

    output: str
    tokenizer: Tokenizer
    reading: Reading


class Task(NamedTuple):
    piece: int
    spans: list[tuple[DataFile, Span]]

    @property
    def nbytes(self) -> int:
        return sum(span.nbytes for _, span in self.spans)

    def __str__(self) -> str:
        first, last = self.spans[0][0], self.spans[-1][0]
        return f"piece {self.piece} ({first if first == last else f'{first} to {last.name}'})"


class Progress(NamedTuple):
    nbytes: int  # Of the input.
    tokens: int


class BadFile(DataError):
    """The input file of this name must be mended or removed."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return BadFile, (str(self), self.name)


def tokenize(job: Job, task: Task, threads: int = 1, report: Callable[[Progress], None] = lambda _: None) -> None:
    folder = Storage(job.output)
    receipt = read_receipt(folder, task.piece)
    if receipt.finished:
        return
    pending = _Pending(job)
    source = _Source(task, job.reading)

    def store() -> None:
        receipt.pairs.append(pending.store(folder, pair_name(task.piece, len(receipt.pairs))))

    try:
        add = _add_chat if job.reading.chat else _add_text
        for row_ended in add(job, source, threads, pending, receipt):
            receipt.rows += row_ended
            if row_ended and pending.nbytes >= 2 * job.reading.piece_bytes:
                store()
                write_receipt(folder, task.piece, receipt)
            elif not row_ended:
                stored = sum(pair.tokens for pair in receipt.pairs)
                report(Progress(min(source.fetched, task.nbytes), stored + pending.tokens))
    except DataError as error:
        raise source.blame(error) from None
    if pending.tokens:
        store()
    receipt.finished = True
    write_receipt(folder, task.piece, receipt)


def _add_text(job: Job, source: "_Source", threads: int, pending: "_Pending", receipt: Receipt) -> Iterator[bool]:
    """Yields True after each row that the receipt did not have, and False when it is time to report."""
    segments = _segments(islice(source.read(read_documents), receipt.rows, None), job.tokenizer)
    for batch in _encoded(segments, job.tokenizer, threads):
        for segment, ids in batch:
            if segment is None:
                receipt.missing += 1
                yield True
                continue
            pending.add(ids[segment.skip :] if segment.skip else ids)
            if segment.last:
                receipt.empty += not pending.end_document()
                yield True
        yield False


def _add_chat(job: Job, source: "_Source", threads: int, pending: "_Pending", receipt: Receipt) -> Iterator[bool]:
    """Like `_add_text`. A template runs in Python, so threads would not help."""
    chat = job.reading.chat
    assert chat
    for row in islice(source.read(read_rows), receipt.rows, None):
        if job.reading.skip_missing and chat.is_missing(row):
            receipt.missing += 1
        else:
            encoded, templated = chat.encode(row)
            pending.add_conversation(encoded)
            receipt.templated |= templated
        yield from (True, False)


class _Pending:
    """The documents of the next pair."""

    def __init__(self, job: Job) -> None:
        self._tokenizer = job.tokenizer
        self._running_text = job.reading.format == TEXT
        self._dtype = smallest_dtype(job.tokenizer.identity.size)
        self._tokens = array(self._dtype.char)
        self._ends = array("q", [0])
        self._edges = array("q") if job.reading.chat else None  # Of the mask.

    @property
    def tokens(self) -> int:
        return len(self._tokens)

    @property
    def nbytes(self) -> int:
        return self.tokens * self._dtype.itemsize + len(self._ends) * _INDEX_BYTES

    def add(self, ids: list[int]) -> None:
        if ids and self.tokens == self._ends[-1]:
            self._tokens.fromlist(self._tokenizer.before)
        self._tokens.fromlist(ids)

    def add_conversation(self, encoded: Encoded) -> None:
        assert self._edges is not None
        self._edges.fromlist((mask.edges_of(encoded.trained) + self.tokens).tolist())
        self._tokens.fromlist(encoded.ids.tolist())
        self._ends.append(self.tokens)

    def end_document(self) -> bool:
        """Returns False, and keeps nothing, if its text gave no tokens."""
        if self.tokens == self._ends[-1]:
            return False
        first = self._ends[-1] + len(self._tokenizer.before)
        self._tokens.fromlist(self._tokenizer.after)
        if self._tokens[-1] != self._tokenizer.end:
            self._tokens.append(self._tokenizer.end)
        if self._running_text:  # It has no other way to set documents apart than to spell the token out.
            marks = np.flatnonzero(np.frombuffer(self._tokens, self._dtype)[first:-1] == self._tokenizer.end)
            self._ends.fromlist((marks + first + 1).tolist())
        self._ends.append(self.tokens)
        return True

    def store(self, folder: Storage, name: str) -> Pair:
        index = index_bytes(np.diff(self._ends), self._dtype)
        pair = Pair(len(self._ends) - 1, self.tokens, self.tokens * self._dtype.itemsize, len(index))
        folder.put(f"{name}.bin", [memoryview(self._tokens).cast("B")])
        folder.put(f"{name}.idx", [index])
        if self._edges is not None:
            edges, self._edges = np.array(self._edges, mask.EDGE), array("q")
            folder.put(name + mask.EXTENSION, [edges.tobytes()])
            pair = pair._replace(mask_bytes=edges.nbytes, trained=int((edges[1::2] - edges[::2]).sum()))
        self._tokens, self._ends = array(self._dtype.char), array("q", [0])
        return pair


@dataclass(frozen=True)
class _Watched(DataFile):
    on_read: Callable[[int], None] = field(kw_only=True, compare=False)

    def read_into(self, start: int, out: memoryview) -> None:
        super().read_into(start, out)
        self.on_read(out.nbytes)


class _Source:
    """A task's documents, and how far reading them has come."""

    def __init__(self, task: Task, reading: Reading) -> None:
        self.fetched = 0
        self._spans = task.spans
        self._reading = reading
        self._current = task.spans[0]

    def read(self, read: Callable[[DataFile, Span, Reading], Iterator[T]]) -> Iterator[T]:
        for file, span in self._spans:
            self._current = file, span
            watched = _Watched(*(getattr(file, item.name) for item in fields(file)), on_read=self._count)
            yield from read(watched, span, self._reading)

    def blame(self, error: DataError) -> BadFile:
        file, span = self._current
        if str(error) == str(file.changed()):  # Its advice is for training.
            message = f"{file} changed while it was read, or differs between the nodes; keep it the same on all"
            return BadFile(message, file.name)
        return BadFile(str(with_line_number(error, file, span, self._reading)), file.name)

    def _count(self, nbytes: int) -> None:
        self.fetched += nbytes


def _segments(documents: Iterable[Document | None], tokenizer: Tokenizer) -> Iterator[Segment | None]:
    for document in documents:
        yield from [None] if document is None else tokenizer.segments(document)


def _encoded(
    segments: Iterable[Segment | None], tokenizer: Tokenizer, threads: int
) -> Iterator[Iterator[tuple[Segment | None, list[int]]]]:
    """Batches of the segments with their ids, in order. Reading and storing overlap with the threads' work."""
    ahead: deque[tuple[list[Segment | None], Future[list[list[int]]]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for batch in _batches(segments):
            ahead.append((batch, pool.submit(tokenizer.encode, [segment.text if segment else "" for segment in batch])))
            if len(ahead) > 2 * threads:
                batch, ids = ahead.popleft()
                yield zip(batch, ids.result(), strict=True)
        for batch, ids in ahead:
            yield zip(batch, ids.result(), strict=True)


def _batches(segments: Iterable[Segment | None]) -> Iterator[list[Segment | None]]:
    batch: list[Segment | None] = []
    characters = 0
    for segment in segments:
        batch.append(segment)
        characters += len(segment.text) if segment else 0
        if characters >= SEGMENT or len(batch) == _MAX_BATCH_ROWS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
