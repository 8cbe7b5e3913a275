"""Safetensors files. The library maps whole local files, so the header is read here to fetch ranges from any store."""

import json
import math
from functools import partial

import torch

from elastic_fsdp.checkpoint.format.boxes import contiguous_strides
from elastic_fsdp.checkpoint.importers.lazy_tensors import Items, LazyTensor, Region, View
from elastic_fsdp.checkpoint.importers.torch_file import guess_file_type
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER_BYTES


def safetensors_items(region: Region) -> Items:
    start = region.read(limit=64)
    if not is_safetensors(start):
        raise CheckpointError(f"{region.name} is {guess_file_type(start)}, not a safetensors file")
    length = int.from_bytes(start[:8], "little")
    header = region.part(8, length).read()
    items: Items = {}
    try:
        for name, fields in json.loads(header).items():
            if name == "__metadata__":
                continue
            if fields["dtype"] not in DTYPES:
                raise CheckpointError(f"{name} in {region.name} has the unsupported dtype {fields['dtype']}")
            dtype = DTYPES[fields["dtype"]]
            shape = tuple(fields["shape"])
            first, end = fields["data_offsets"]
            if not all(type(n) is int and n >= 0 for n in (*shape, first, end)):
                raise ValueError(f"the shape or offsets of {name} are not whole numbers")
            if math.prod(shape) * dtype.itemsize != end - first:
                raise ValueError(f"the shape of {name} does not match its bytes")
            data = region.part(8 + length + first, end - first)
            view = View(shape, dtype, contiguous_strides(shape), 0, partial(data.part, 0, data.size))
            items[(name,)] = LazyTensor.whole(view)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointDamaged(f"the header of {region.name} is damaged: {error}") from error
    return items
