"""Arrow's arrays at any depth of nesting: what they hold in memory, and a hash of their values."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

_PIECE = 2 << 20  # Bytes of a dictionary's values that are written out at once.


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def number_type(kind: pa.DataType) -> type | None:
    """Return the type that models and losses take for numbers of this kind, or None if it is no number."""
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return np.float32
    if pa.types.is_integer(kind):
        return np.uint8 if pa.types.is_uint8(kind) else np.int64
    return np.bool_ if pa.types.is_boolean(kind) else None


def kind_of(kind: pa.DataType) -> str:
    """Name a type, with one name for all types that give the same samples."""
    if is_list(kind):
        return f"lists of {kind_of(kind.value_type)}"
    if pa.types.is_dictionary(kind):
        return kind_of(kind.value_type)
    if number_type(kind):
        return "floats" if number_type(kind) is np.float32 else "integers"
    return "structs" if pa.types.is_struct(kind) else re.sub("large_|_view", "", str(kind))


def has_extension(kind: pa.DataType) -> bool:
    return any(isinstance(part, pa.BaseExtensionType) for part in _parts(kind))


def plain(scalar: pa.Scalar) -> Any:
    """The value as JSON would have it. `as_py` alone gives a map as pairs, and a value of Arrow's JSON type as text."""
    kind = scalar.type
    if not scalar.is_valid or not any(isinstance(part, pa.BaseExtensionType | pa.MapType) for part in _parts(kind)):
        return scalar.as_py()
    if isinstance(kind, pa.BaseExtensionType):
        return json.loads(scalar.as_py()) if kind.extension_name == "arrow.json" else plain(scalar.value)
    if pa.types.is_map(kind):
        return {pair[0].as_py(): plain(pair[1]) for pair in scalar.values}
    if pa.types.is_struct(kind):
        return {field.name: plain(scalar[number]) for number, field in enumerate(kind)}
    return list(map(plain, scalar.values))


def take(values: pa.Array, rows: np.ndarray) -> pa.Array:
    """A copy of these rows, which keeps none of the others alive."""
    if len(rows) and any(map(_is_view, _parts(values.type))):  # Arrow has no `take` for them.
        return compact(pa.concat_arrays([values.slice(row, 1) for row in rows.tolist()]), views=True)
    return compact(values.take(rows)) if len(rows) else pa.nulls(0)


def compact(values: pa.Array, *, views: bool = False) -> pa.Array:
    """Drop what no row uses from the dictionaries of an array that is no slice, and if asked from its views."""
    kind = values.type
    if not any(pa.types.is_dictionary(part) or (views and _is_view(part)) for part in _parts(kind)):
        return values
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, compact(values.storage, views=views))
    if _is_view(kind):
        return values.cast(pa.large_binary()).cast(pa.binary_view()).view(kind)
    if pa.types.is_dictionary(kind):
        used = pc.unique(values.indices).drop_null()
        indices = pc.index_in(values.indices, used).cast(kind.index_type)
        return pa.DictionaryArray.from_arrays(indices, values.dictionary.take(used), ordered=kind.ordered)
    children = [compact(child, views=views) for child in _children(values)]
    return pa.Array.from_buffers(kind, len(values), values.buffers()[: kind.num_buffers], children=children)


def decoded_bytes(values: pa.Array) -> int:
    """About what an array that is no slice would take with its dictionaries written out."""
    if pa.types.is_dictionary(values.type):
        return int(_lengths(values).sum()) + 4 * len(values)
    return sum(map(decoded_bytes, _children(values))) if values.type.num_fields else values.get_total_buffer_size()


class ValueHash:
    """A hash of columns that does not depend on how they are cut into arrays. Stored runs hold its results."""

    def __init__(self) -> None:
        self._hashes: dict[str, Any] = defaultdict(xxhash.xxh3_64)  # One for each level of nesting.
        self._counts: Counter[str] = Counter()

    def hexdigest(self) -> str:
        return xxhash.xxh3_64_hexdigest(b"".join(self._hashes[name].digest() for name in sorted(self._hashes)))

    def update(self, name: str, values: pa.Array, *, in_struct: bool = False) -> None:
        kind = values.type
        if not in_struct:  # There nulls have always been allowed, and their places have never counted.
            if values.null_count:
                places = np.flatnonzero(values.is_null().to_numpy(zero_copy_only=False)) + self._counts[name]
                self._hashes[f"{name}/nulls"].update(places)
            self._counts[name] += len(values)
        if is_list(kind):
            self.update(f"{name}/lengths", pc.list_value_length(values), in_struct=in_struct)
            self.update(f"{name}/items", values.flatten(), in_struct=in_struct)
        elif dtype := number_type(kind):
            with np.errstate(invalid="ignore"):
                numbers = (values if in_struct else values.drop_null()).to_numpy(zero_copy_only=False)
                self._hashes[name].update(numbers.astype(dtype))
        elif kind_of(kind) in ("string", "binary"):
            for piece in _pieces(values):
                wide = piece.cast(pa.large_binary())
                _, offsets, data = wide.buffers()
                edges = np.frombuffer(offsets, np.int64, len(wide) + 1, 8 * wide.offset)
                self._hashes[f"{name}/lengths"].update(np.diff(edges))
                self._hashes[name].update(memoryview(data or b"")[edges[0] : edges[-1]])
        elif pa.types.is_struct(kind):
            for field, part in zip(kind, values.flatten(), strict=True):
                valid = take(part, np.flatnonzero(part.is_valid())) if part.null_count else part
                self.update(f"{name}/{field.name}", valid if len(valid) else part[:0], in_struct=True)


def _pieces(values: pa.Array) -> Iterator[pa.Array]:
    """Yield an array in at least one piece, with a dictionary written out a few MiB at a time."""
    if not pa.types.is_dictionary(values.type):
        yield values
        return
    cuts = (np.flatnonzero(np.diff(_lengths(values).cumsum() // _PIECE)) + 1).tolist()
    for start, stop in zip([0, *cuts], [*cuts, len(values)], strict=True):
        yield values[start:stop].dictionary_decode()


def _lengths(values: pa.DictionaryArray) -> np.ndarray:
    return pc.binary_length(values.dictionary).take(values.indices).fill_null(0).to_numpy().astype(np.int64)


def _is_view(kind: pa.DataType) -> bool:
    return pa.types.is_string_view(kind) or pa.types.is_binary_view(kind)


def _parts(kind: pa.DataType) -> Iterator[pa.DataType]:
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from _parts(kind.storage_type)
    else:
        for number in range(kind.num_fields):
            yield from _parts(kind.field(number).type)


def _children(values: pa.Array) -> list[pa.Array]:
    if isinstance(values, pa.ExtensionArray):
        return [values.storage]
    if pa.types.is_struct(values.type):
        return [values.field(number) for number in range(values.type.num_fields)]
    return [values.values]
