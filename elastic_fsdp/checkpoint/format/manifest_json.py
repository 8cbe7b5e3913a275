"""`manifest.json`: writing it, and reading one that may be damaged or hostile."""

import json
import math
import re
from typing import Any

from elastic_fsdp.checkpoint.format import checksums, chunks, dcp_frames, spec
from elastic_fsdp.checkpoint.format.manifest import Entry, Frozen, Key, Manifest, StoredObject, dotted, is_key
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError

VERSION = 2  # Only frozen weights and the checkpoints that refer to them have it. Any other is of version 1.

# Every version begins like this. The checksum is that of all the bytes after it.
_ENVELOPE = re.compile(rb'\{"checksum":"([0-9a-f]{32})",')
_VERSION = re.compile(rb'"version":\s*(\d{1,9})\b')
# Of the values that JSON can spell in a few bytes, lists and dicts take the most memory.
_MAX_CONTAINERS = 1 << 22


def encode(manifest: Manifest) -> tuple[bytes, str]:
    """The file and its checksum."""
    numbers = {key: number for number, key in enumerate(manifest.entries)}
    ties = manifest.ties

    def record(key: Key, entry: Entry) -> tuple[object, ...]:
        if key in ties:
            return key, numbers[ties[key]]
        return (key,) if entry.frozen else (key, entry.dtype, entry.shape, entry.series)

    document = {
        "format": "elastic-fsdp",
        "version": 2 if manifest.frozen or manifest.metadata is None else 1,
        **({"frozen": manifest.frozen[:2]} if manifest.frozen else {}),
        "info": _strict_json(manifest.info, 1),
        "metadata": manifest.metadata,
        "objects": manifest.stored,
        "entries": [record(key, entry) for key, entry in manifest.entries.items()],
    }
    rest = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()[1:] + b"\n"
    checksum = checksums.checksum([rest])
    data = b'{"checksum":"%s",%s' % (checksum.encode(), rest)
    if _too_large(data):
        raise CheckpointError(
            f"the manifest would take {len(data):,} bytes, more than a reader accepts; save fewer tensors"
        )
    return data, checksum


def decode(data: bytes, where: str, expected: str | None = None) -> Manifest:
    """Parse a manifest. Raises `CheckpointDamaged` unless it is intact, or `CheckpointError` if it is too new.

    Frozen entries are blank until `with_frozen`.
    """
    if _too_large(data):
        raise CheckpointDamaged(f"{where} is larger than a manifest may be")
    envelope = _ENVELOPE.match(data)
    actual = checksums.checksum([memoryview(data)[envelope.end() :]]) if envelope else None
    intact = envelope is not None and envelope[1].decode() == actual and expected in (None, actual)
    stated = _VERSION.search(data, 0, 256)
    if stated and not 1 <= int(stated[1]) <= VERSION:
        unknown = f"{where} has format version {int(stated[1])}, and this release reads versions 1 to {VERSION}"
        if intact or expected is None:
            raise CheckpointError(f"{unknown}; upgrade elastic-fsdp")
        raise CheckpointDamaged(f"{unknown}; it is not the manifest that was committed")
    if not intact:
        raise CheckpointDamaged(f"{where} does not match its checksum")
    try:
        return _manifest(json.loads(data.decode()))
    except RecursionError:
        raise CheckpointDamaged(f"{where} is nested more than {spec.MAX_NESTING} levels deep") from None
    except (ValueError, TypeError, LookupError, CheckpointError) as error:
        raise CheckpointDamaged(f"{where} is malformed: {str(error)[:200]}") from None


def _too_large(data: bytes) -> bool:
    return len(data) > spec.MAX_MANIFEST_BYTES or data.count(b"[") + data.count(b"{") > _MAX_CONTAINERS


def _strict_json(value: Any, depth: int) -> Any:
    """`value` as strict JSON, which has null for what is not finite."""
    if depth > spec.MAX_NESTING:
        raise CheckpointError(f"the info is nested more than {spec.MAX_NESTING} levels deep")
    if isinstance(value, dict):
        return {str(name): _strict_json(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item, depth + 1) for item in value]
    if value is None or isinstance(value, str | int | float):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    raise CheckpointError(f"the info holds a {type(value).__name__}, which JSON cannot; convert it first")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _integers(value: Any) -> bool:
    return type(value) is list and set(map(type, value)) <= {int}


def _manifest(document: dict[str, Any]) -> Manifest:
    _require(document["format"] == "elastic-fsdp" and document["version"] in (1, 2), "unknown format")
    is_first = document["version"] == 1
    frozen = None if is_first or "frozen" not in document else _frozen(document["frozen"])
    _require(type(document["info"]) is dict, "the info is not an object")
    metadata = None if not is_first and document["metadata"] is None else _metadata(document["metadata"])
    stored = tuple(map(_object, document["objects"]))
    _require(len({found.name for found in stored}) == len(stored), "an object is listed twice")

    records = document["entries"]
    keys = [tuple(record[0]) for record in records if type(record[0]) is list]
    _require(len(keys) == len(records) and all(map(is_key, keys)), "a key is not a short list of names and numbers")
    _require(len(set(map(dotted, keys))) == len(keys), "a key is listed twice")
    own = {key: _entry(key, record, len(stored)) for key, record in zip(keys, records, strict=True) if record[2:]}
    ties = {key: keys[record[1]] for key, record in zip(keys, records, strict=True) if len(record) == 2}
    _require(ties.keys().isdisjoint(ties.values()), "a key is tied to another tie")
    _require(frozen or len(own) + len(ties) == len(keys), "an entry is only a key")
    room = sum(found.index_start for found in stored)
    _require(sum(entry.nbytes for entry in own.values()) <= room, "the entries are larger than the objects")
    count = sum(chunks.count(entry.series) for entry in own.values())
    _require(count <= checksums.MAX_ITEMS * len(stored), "there are more chunks than the objects can hold")
    blank = Entry(None, None, frozen=True)
    entries = {key: own.get(ties.get(key, key), blank) for key in keys}
    return Manifest(_strict_json(document["info"], 1), entries, ties, stored, metadata, frozen)


def _metadata(record: Any) -> tuple[int, str]:
    size, checksum = record
    _require(type(size) is int and size > 0 and type(checksum) is str, "bad record of the DCP metadata")
    return size, checksum


def _frozen(record: Any) -> Frozen:
    name, checksum = record
    _require(spec.FROZEN_NAME.fullmatch(name), f"{name!r} is not the name of frozen weights beside the checkpoint")
    _require(type(checksum) is str, f"bad record of {name}")
    return Frozen(name, checksum)


def _object(record: Any) -> StoredObject:
    name, size, start, checksum = record
    _require(spec.OBJECT_NAME.fullmatch(name), f"{name!r} is not the name of an object inside the checkpoint")
    _require(type(size) is int and type(start) is int and type(checksum) is str, f"bad record of {name}")
    _require(0 < start < size <= min(start + checksums.MAX_INDEX_BYTES, spec.MAX_OBJECT_BYTES), f"bad size of {name}")
    return StoredObject(name, size, start, checksum)


def _entry(key: Key, record: Any, objects: int) -> Entry:
    _, dtype, shape, all_series = record
    problem = f"the dtype, shape and chunks of {dotted(key)!r} do not fit together"
    if shape is None:
        _require(dtype is None, problem)
    else:
        _require(dtype in spec.ITEM_SIZES and _integers(shape) and len(shape) <= spec.MAX_DIMENSIONS, problem)
        _require(min(shape, default=0) >= 0 and math.prod(size or 1 for size in shape) < 1 << 56, problem)
    box = tuple(shape or ())
    _require(type(all_series) is list and all(_series_fits(series, box, objects) for series in all_series), problem)
    _require(chunks.numel(all_series, len(box)) == math.prod(box), problem)
    return Entry(None if shape is None else box, dtype, all_series)


def _series_fits(series: Any, shape: tuple[int, ...], objects: int) -> bool:
    ndim = len(shape)
    if not _integers(series) or series[0] < 1 or len(series) != (4 + 2 * ndim if series[0] == 1 else 7 + 3 * ndim):
        return False
    # Each chunk has a place of its own, which bounds the work that a short series can ask for.
    if series[0] > 1 and not any(series[4 + 2 * ndim : 6 + 2 * ndim]):
        return False
    # All is linear in a series, so what holds at both ends holds between them.
    for number, start, stop, sizes, offsets in (chunks.nth(series, ndim, n) for n in {0, series[0] - 1}):
        if not (0 <= number < objects and 0 <= start < stop <= spec.MAX_OBJECT_BYTES) or start % dcp_frames.ALIGNMENT:
            return False
        for offset, size, whole in zip(offsets, sizes, shape, strict=True):
            if not 0 <= offset < offset + size <= whole:
                return False
    return True
