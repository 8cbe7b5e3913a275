"""`manifest.json`: writing it, and reading one that may be damaged or hostile."""

import json
import math
import re
from typing import Any

from elastic_fsdp.checkpoint.format import checksums, chunks, dcp_frames
from elastic_fsdp.checkpoint.format.manifest import (
    ITEM_SIZES,
    MAX_DIMENSIONS,
    Entry,
    Key,
    Manifest,
    StoredObject,
    dotted,
)
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError

VERSION = 1
LARGEST_MANIFEST = 64 << 20
DEEPEST_NESTING = 32
LARGEST_OBJECT = (1 << 32) - 1
OBJECT_NAME = re.compile(r"[0-9]{5,10}-[0-9]{4,10}(-[0-9a-f]{8})?\.distcp")

# Every version begins like this. The checksum is that of all the bytes after it.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{32})",')
_VERSION = re.compile(rb'"version":\s*(\d{1,9})\b')
# Of the values that JSON can spell in a few bytes, lists and dicts take the most memory.
_MAX_CONTAINERS = 1 << 22


def encode(manifest: Manifest) -> tuple[bytes, str]:
    """The file and its checksum."""
    numbers = {key: number for number, key in enumerate(manifest.entries)}
    document = {
        "format": "elastic-fsdp",
        "version": VERSION,
        "info": _plain(manifest.info, 1),
        "metadata": manifest.metadata,
        "objects": manifest.stored,
        "entries": [
            (key, numbers[manifest.ties[key]]) if key in manifest.ties else (key, entry.dtype, entry.shape, entry.runs)
            for key, entry in manifest.entries.items()
        ],
    }
    rest = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()[1:] + b"\n"
    checksum = checksums.checksum(rest)
    data = b'{"checksum":"%s",%s' % (checksum.encode(), rest)
    if _too_large(data):
        raise CheckpointError(
            f"the manifest would take {len(data):,} bytes, more than a reader accepts; save fewer tensors"
        )
    return data, checksum


def decode(data: bytes, where: str, expected: str | None = None) -> Manifest:
    """Raises `CheckpointDamaged` unless it is intact, and `CheckpointError` if a later version wrote it."""
    if _too_large(data):
        raise CheckpointDamaged(f"{where} is larger than a manifest may be")
    envelope, stated = _ENVELOPE.match(data), _VERSION.search(data, 0, 256)
    actual = checksums.checksum(memoryview(data)[envelope.end() :]) if envelope else None
    intact = envelope is not None and envelope[1].decode() == actual and expected in (None, actual)
    if stated and int(stated[1]) != VERSION:
        unknown = f"{where} has format version {int(stated[1])}, and this release reads version {VERSION}"
        if intact or expected is None:
            raise CheckpointError(f"{unknown}; upgrade elastic-fsdp")
        raise CheckpointDamaged(f"{unknown}; it is not the manifest that was committed")
    if not intact:
        raise CheckpointDamaged(f"{where} does not match its checksum")
    try:
        return _manifest(json.loads(data.decode()))
    except RecursionError:
        raise CheckpointDamaged(f"{where} is nested more than {DEEPEST_NESTING} levels deep") from None
    except (ValueError, TypeError, LookupError, CheckpointError) as error:
        raise CheckpointDamaged(f"{where} is malformed: {str(error)[:200]}") from None


def _too_large(data: bytes) -> bool:
    return len(data) > LARGEST_MANIFEST or data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS


def _plain(value: Any, depth: int) -> Any:
    """`value` as strict JSON, which has null for what is not finite."""
    if depth > DEEPEST_NESTING:
        raise CheckpointError(f"the info is nested more than {DEEPEST_NESTING} levels deep")
    if isinstance(value, dict):
        return {str(name): _plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if value is None or isinstance(value, str | int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    raise CheckpointError(f"the info holds a {type(value).__name__}, which JSON cannot; convert it first")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _integers(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {int}


def _manifest(document: dict[str, Any]) -> Manifest:
    _require((document["format"], document["version"]) == ("elastic-fsdp", VERSION), "unknown format")
    _require(type(document["info"]) is dict, "the info is not an object")
    size, checksum = document["metadata"]
    _require(type(size) is int and size > 0 and type(checksum) is str, "bad record of the DCP metadata")
    stored = tuple(map(_object, document["objects"]))
    _require(len({found.name for found in stored}) == len(stored), "an object is listed twice")

    records = document["entries"]
    keys = [_key(record[0]) for record in records]
    _require(len(set(map(dotted, keys))) == len(keys), "a key is listed twice")
    own = {key: _entry(key, record, len(stored)) for key, record in zip(keys, records, strict=True) if record[2:]}
    ties = {key: keys[record[1]] for key, record in zip(keys, records, strict=True) if key not in own}
    _require(all(first in own for first in ties.values()), "a key is tied to another tie")
    room = sum(found.index_start for found in stored)
    _require(sum(entry.nbytes for entry in own.values()) <= room, "the entries are larger than the objects")
    count = sum(run[0] for entry in own.values() for run in entry.runs)
    _require(count <= checksums.MAX_ITEMS * len(stored), "there are more chunks than the objects can hold")
    entries = {key: own[ties.get(key, key)] for key in keys}
    return Manifest(_plain(document["info"], 1), entries, ties, stored, (size, checksum))


def _object(record: Any) -> StoredObject:
    name, size, start, checksum = record
    _require(OBJECT_NAME.fullmatch(name), f"{name!r} is not the name of an object inside the checkpoint")
    _require(type(size) is int and type(start) is int and type(checksum) is str, f"bad record of {name}")
    _require(0 < start < size <= min(start + checksums.LARGEST_INDEX, LARGEST_OBJECT), f"bad size of {name}")
    return StoredObject(name, size, start, checksum)


def _key(path: Any) -> Key:
    _require(type(path) is list and 0 < len(path) <= DEEPEST_NESTING, "a key is empty or too deep")
    _require(set(map(type, path)) <= {str, int}, "a key holds more than names and numbers")
    return tuple(path)


def _entry(key: Key, record: Any, objects: int) -> Entry:
    _, dtype, shape, runs = record
    box: tuple[int, ...]
    if shape is None:
        good, box = dtype is None, ()
    else:
        good = dtype in ITEM_SIZES and _integers(shape) and len(shape) <= MAX_DIMENSIONS
        box = tuple(shape)
        good = good and min(box, default=0) >= 0 and math.prod(size or 1 for size in box) < 1 << 56
    good = good and type(runs) is list and all(_run_fits(run, box, objects) for run in runs)
    if not good or chunks.volume(runs, len(box)) != math.prod(box):
        raise ValueError(f"the dtype, shape and chunks of {dotted(key)!r} do not fit together")
    return Entry(None if shape is None else box, dtype, runs)


def _run_fits(run: Any, shape: tuple[int, ...], objects: int) -> bool:
    ndim = len(shape)
    if not _integers(run) or run[0] < 1 or len(run) != (4 + 2 * ndim if run[0] == 1 else 7 + 3 * ndim):
        return False
    # Each chunk has a place of its own, which bounds the work that a short run can ask for.
    if run[0] > 1 and not any(run[4 + 2 * ndim : 6 + 2 * ndim]):
        return False
    # All is linear in a run, so what holds at both ends holds between them.
    for number, start, stop, sizes, offsets in (chunks.nth(run, ndim, n) for n in {0, run[0] - 1}):
        if not (0 <= number < objects and 0 <= start < stop <= LARGEST_OBJECT) or start % dcp_frames.ALIGNMENT:
            return False
        for offset, size, whole in zip(offsets, sizes, shape, strict=True):
            if not 0 <= offset < offset + size <= whole:
                return False
    return True
