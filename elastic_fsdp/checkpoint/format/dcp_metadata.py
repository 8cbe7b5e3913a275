"""`.metadata`, the pickle from which stock DCP learns what a directory holds. Nothing here ever reads it.

It has five Python objects for each chunk, and a large job has millions of chunks. So the pickle is put
together from byte templates with numpy, which also keeps it the same under every version of torch.
That names DCP's private `_StorageInfo`; the tests that load with stock DCP notice if it changes.
"""

import itertools
import pickle
import struct
from collections.abc import Iterator

import numpy as np

from elastic_fsdp.checkpoint.format import chunks
from elastic_fsdp.checkpoint.format.dcp_frames import HEAD_BYTES, OP_START, op_call, op_global, op_int, op_str, op_tuple
from elastic_fsdp.checkpoint.format.manifest import Entry, Key, Manifest, dotted

_MODULE = "torch.distributed.checkpoint.metadata"
_CLASSES = ("Metadata", "MetadataIndex", "TensorProperties", "_MEM_FORMAT_ENCODING")
_KINDS = ("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata")
_FIELDS = ("fqn", "index", "offset", "offsets", "sizes", "length", "relative_path", "size", "chunks")
_CONSTANTS = {
    **{name: op_global(_MODULE, name) for name in _CLASSES + _KINDS},
    **{name: op_str(name) for name in (*_FIELDS, "properties")},
    "_StorageInfo": op_global("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    "Size": op_global("torch", "Size"),
    "strided": op_call(op_global("torch.serialization", "_get_layout"), op_str("torch.strided")),
}
_GET = {name: pickle.BINGET + bytes([number]) for number, name in enumerate(_CONSTANTS)}
_BATCH_CHUNKS = 1 << 15
BYTES_PER_CHUNK = 128  # Roughly.

# Bytes that all records share, and columns with one little-endian number for each record.
Template = list[bytes | np.ndarray]


def dcp_metadata(manifest: Manifest, frozen_path: str = "") -> list[bytes | memoryview]:
    """`frozen_path` is what leads stock DCP from the checkpoint's directory to that of its frozen weights."""
    objects = [*manifest.objects, *(f"{frozen_path}/{stored.name}" for stored in manifest.frozen_stored)]
    # Constants, object names and keys are each spelled once, and fetched from the pickle's memo after that.
    strings = [*objects, *map(dotted, manifest.entries)]
    memo = itertools.chain(_CONSTANTS.values(), map(op_str, strings))
    preamble = b"".join(
        value + pickle.LONG_BINPUT + struct.pack("<I", number) + pickle.POP for number, value in enumerate(memo)
    )
    first_key = len(_CONSTANTS) + len(objects)
    entries = dict(enumerate(manifest.entries.values(), first_key))
    described: dict[int, memoryview] = {}
    places: list[bytes | memoryview] = []
    for batch in _batches(entries):
        lists, place = _chunk_records(batch, len(manifest.stored))
        described.update(lists)
        places += [pickle.MARK, place, pickle.SETITEMS]

    parts: list[bytes | memoryview] = [OP_START, preamble, _new("Metadata"), pickle.EMPTY_DICT, pickle.MARK]
    parts += [op_str("state_dict_metadata"), pickle.EMPTY_DICT, pickle.MARK]
    for number, entry in entries.items():
        parts += [_memo_get(number), *_describe(entry, described[number])]
    paths = b"".join(
        _memo_get(number) + op_tuple(op_str(step) if isinstance(step, str) else op_int(step) for step in key)
        for number, key in enumerate(nesting(manifest).values(), first_key)
    )
    parts += [pickle.SETITEMS, op_str("planner_data"), pickle.EMPTY_DICT, pickle.MARK, paths, pickle.SETITEMS]
    parts += [op_str("storage_data"), pickle.EMPTY_DICT, *places]
    parts += [op_str("storage_meta"), pickle.NONE, op_str("version"), op_str("1.0.0")]
    return [*parts, pickle.SETITEMS + pickle.BUILD + pickle.STOP]


def nesting(manifest: Manifest) -> dict[str, Key]:
    """The path of each name in the nested state that DCP builds, such that flattening it gives the names back.

    A number in a path makes a list. DCP fills a list's holes with None, and takes a list of nothing but values
    for one value, so in those cases the numbers become the keys of a dict.
    """
    children: dict[tuple[str, ...], set[str | int]] = {}
    may_be_list: set[tuple[str, ...]] = set()
    spelled = {key: tuple(map(str, key)) for key in manifest.entries}
    for key, words in spelled.items():
        for depth in range(1, len(key)):
            children.setdefault(words[:depth], set()).add(key[depth])
            if depth < len(key) - 1 or manifest.entries[key].is_tensor:
                may_be_list.add(words[:depth])
    if any(words in children for words in spelled.values()):  # No nesting has both a value and children at one place.
        return {dotted(key): (dotted(key),) for key in spelled}
    lists = {parent for parent in may_be_list if children[parent] == set(range(len(children[parent])))}
    return {
        dotted(key): tuple(key[depth] if words[:depth] in lists else word for depth, word in enumerate(words))
        for key, words in spelled.items()
    }


def _batches(entries: dict[int, Entry]) -> Iterator[dict[int, Entry]]:
    """Entries of one kind, whose records therefore have one length."""
    waiting: dict[int, tuple[dict[int, Entry], int]] = {}
    for number, entry in entries.items():
        kind = -1 if entry.shape is None else len(entry.shape)
        batch, count = waiting.pop(kind, ({}, 0))
        batch[number] = entry
        count += chunks.count(entry.series)
        if count >= _BATCH_CHUNKS:
            yield batch
        else:
            waiting[kind] = batch, count
    yield from (batch for batch, _ in waiting.values())


def _chunk_records(batch: dict[int, Entry], own_objects: int) -> tuple[dict[int, memoryview], memoryview]:
    """Each entry's list of chunks, and the items of `storage_data` for them all."""
    shape = next(iter(batch.values())).shape
    ndim = len(shape or ())
    table = chunks.expand([series for entry in batch.values() for series in entry.series], ndim)
    counts = [chunks.count(entry.series) for entry in batch.values()]
    table[:, chunks.OBJECT] += np.repeat([own_objects * entry.frozen for entry in batch.values()], counts)
    sizes = _torch_sizes(table[:, chunks.SIZES : chunks.SIZES + ndim])
    offsets = _torch_sizes(table[:, chunks.SIZES + ndim :])

    listed = _render(_instance("ChunkStorageMetadata", offsets=offsets, sizes=sizes), len(table))
    width = len(listed) // max(len(table), 1)
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    lists = {number: listed[low * width : high * width] for number, (low, high) in zip(batch, bounds, strict=True)}

    start = table[:, chunks.START] - (0 if shape is None else HEAD_BYTES)
    key = _instance(
        "MetadataIndex",
        fqn=_memo_gets(np.repeat(list(batch), counts)),
        index=[pickle.NONE],
        offset=[pickle.NONE] if shape is None else offsets,
    )
    place = _instance(
        "_StorageInfo",
        relative_path=_memo_gets(table[:, chunks.OBJECT] + len(_CONSTANTS)),
        offset=_integers(start),
        length=_integers(table[:, chunks.STOP] - start),
    )
    return lists, _render(key + place, len(table))


def _describe(entry: Entry, listed: memoryview) -> list[bytes | memoryview]:
    if entry.shape is None:
        return [_new("BytesStorageMetadata")]
    contiguous = op_call(_GET["_MEM_FORMAT_ENCODING"], op_int(0))
    state = (op_global("torch", str(entry.dtype)), _GET["strided"], pickle.NEWFALSE, contiguous, pickle.NEWFALSE)
    opening = (
        *(_new("TensorStorageMetadata"), pickle.EMPTY_DICT, pickle.MARK),
        *(_GET["properties"], _new("TensorProperties"), op_tuple(state), pickle.BUILD),
        *(_GET["size"], op_call(_GET["Size"], op_tuple(map(op_int, entry.shape)))),
        *(_GET["chunks"], pickle.EMPTY_LIST, pickle.MARK),
    )
    return [b"".join(opening), listed, pickle.APPENDS + pickle.SETITEMS + pickle.BUILD]


def _new(kind: str) -> bytes:
    return _GET[kind] + pickle.EMPTY_TUPLE + pickle.NEWOBJ


def _memo_get(number: int) -> bytes:
    return pickle.LONG_BINGET + struct.pack("<I", number)


def _memo_gets(numbers: np.ndarray) -> Template:
    return [pickle.LONG_BINGET, numbers.astype("<u4")]


def _integers(column: np.ndarray) -> Template:
    largest = column.max(initial=0)
    if largest < 2**16:
        return [pickle.BININT2, column.astype("<u2")]
    if largest < 2**31:
        return [pickle.BININT, column.astype("<i4")]
    return [pickle.LONG1 + b"\x08", column.astype("<i8")]


def _torch_sizes(columns: np.ndarray) -> Template:
    numbers = [part for column in columns.T for part in _integers(column)]
    return [_GET["Size"] + pickle.MARK, *numbers, pickle.TUPLE + pickle.TUPLE1 + pickle.REDUCE]


def _instance(kind: str, **fields: Template) -> Template:
    state = [part for name, value in fields.items() for part in (_GET[name], *value)]
    return [_new(kind) + pickle.EMPTY_DICT + pickle.MARK, *state, pickle.SETITEMS + pickle.BUILD]


def _render(template: Template, count: int) -> memoryview:
    blanks = [part if isinstance(part, bytes) else bytes(part.itemsize) for part in template]
    records = np.tile(np.frombuffer(b"".join(blanks), np.uint8), (count, 1))
    for part, start in zip(template, itertools.accumulate(map(len, blanks), initial=0), strict=False):
        if not isinstance(part, bytes):
            records[:, start : start + part.itemsize].view(part.dtype)[:, 0] = part
    return records.reshape(-1).data
