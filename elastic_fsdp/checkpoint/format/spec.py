"""The file names, dtypes and limits of the format. It imports no NumPy, so that the quick tools can use it."""

import re

MANIFEST = "manifest.json"
METADATA = ".metadata"
OBJECT_NAME = re.compile(r"[0-9]{5,10}-[0-9]{4,10}(-[0-9a-f]{8})?\.distcp")
# The directory, beside a run's checkpoints, that holds frozen weights for several of them.
FROZEN_NAME = re.compile(r"frozen-[0-9]{8,19}-[0-9A-Za-z_-]{1,64}")

ITEM_SIZES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 1),
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32", "complex32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}
MAX_DIMENSIONS = 32
MAX_NESTING = 32  # Of a key, and of the info.
MAX_MANIFEST_BYTES = 64 << 20
MAX_OBJECT_BYTES = (1 << 32) - 1
