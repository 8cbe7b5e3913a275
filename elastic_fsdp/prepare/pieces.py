"""Cuts the input into pieces of work. They depend on the files alone, so every cluster writes the same output."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

from elastic_fsdp.data.files.data_file import PARQUET, TEXT, DataFile
from elastic_fsdp.data.files.line_file import is_array, is_plain_utf8
from elastic_fsdp.prepare.documents import Reading, Span, row_groups

PIECE_BYTES = 256 << 20  # Of text: a minute or two of one core, and about 60 million tokens.
_COMPRESSION_RATIO = 3  # A guess, which only decides how many compressed files share a piece.

Piece = list[Span]


class _Sized(NamedTuple):
    span: Span
    text_bytes: int


def cut(files: Sequence[DataFile], reading: Reading) -> list[Piece]:
    """Small files share a piece, and a large one is cut evenly into pieces of its own where it can be."""
    with ThreadPoolExecutor(32) as pool:
        spans = list(pool.map(lambda file: _spans(file, reading), files))
    pieces: list[Piece] = []
    room = 0
    for of_file in spans:
        for span, text_bytes in of_file:
            # By halves, so that pieces are `piece_bytes` on average, whatever the files' size.
            if not pieces or len(of_file) > 1 or text_bytes > 2 * room:
                pieces.append([])
                room = reading.piece_bytes
            pieces[-1].append(span)
            room = 0 if len(of_file) > 1 else room - text_bytes
    return pieces


def _spans(file: DataFile, reading: Reading) -> list[_Sized]:
    if reading.format == PARQUET:
        return list(_parquet_spans(file, reading))
    if not is_plain_utf8(file):
        return [_Sized(Span(file.name, 0, None, file.size), _COMPRESSION_RATIO * file.size)]
    if reading.format != TEXT and is_array(file):
        return [_Sized(Span(file.name, 0, None, file.size), file.size)]
    count = _count(file.size, reading)
    edges = [file.size * number // count for number in range(count + 1)]
    return [_Sized(Span(file.name, start, stop, stop - start), stop - start) for start, stop in pairwise(edges)]


def _parquet_spans(file: DataFile, reading: Reading) -> Iterator[_Sized]:
    groups = row_groups(file, reading)
    total = sum(group.text_bytes for group in groups)
    edges = _even_edges((group.text_bytes for group in groups), total / _count(total, reading))
    for start, stop in pairwise([*edges, len(groups)]):
        nbytes = sum(group.nbytes for group in groups[start:stop])
        yield _Sized(Span(file.name, start, stop, nbytes), sum(group.text_bytes for group in groups[start:stop]))


def _count(text_bytes: int, reading: Reading) -> int:
    return max(1, -(-text_bytes // reading.piece_bytes))


def _even_edges(sizes: Iterable[int], share: float) -> list[int]:
    """The items at which a new share begins. Each item belongs to the share in which its middle lies."""
    edges: dict[int, int] = {}
    before = 0
    for number, size in enumerate(sizes):
        edges.setdefault(int((before + size / 2) / max(share, 1)), number)
        before += size
    return list(edges.values()) or [0]
