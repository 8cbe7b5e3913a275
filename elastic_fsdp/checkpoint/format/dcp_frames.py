"""The `torch.save` zip around a chunk's raw bytes, which is what stock DCP expects each item to be.

Only a short head has to come right before the bytes. The rest of the zip, its tail, may lie any distance
after them, so an object keeps all its tails at its end and a ranged read over many chunks skips them.

The `op_` functions give the pickle opcodes that describe torch's objects, here and in `dcp_metadata`. Writing
them directly needs no torch.
"""

import pickle
import struct
from collections.abc import Iterable
from functools import lru_cache

from elastic_fsdp.checkpoint.format.boxes import Shape, contiguous_strides

HEAD_BYTES = 48  # From the start of a frame to the start of its data.
ALIGNMENT = 16
OP_START = pickle.PROTO + b"\x02"

_DATA = b"a/data/0"
_PADDING = b"FB\x06\x00ZZZZZZ"  # The extra field with which torch itself aligns data.


def head(nbytes: int) -> bytes:
    return _local_header(_DATA, nbytes, _PADDING)


def tail(dtype: str, sizes: Shape, nbytes: int, distance: int) -> bytes:
    """The end of the frame of a contiguous tensor, for a place `distance` bytes after its head begins."""
    return _zip_tail([(_DATA, nbytes, 0)], _tensor_pickle(dtype, sizes, nbytes), distance)


def around_pickle(pickled: bytes) -> bytes:
    """A whole `torch.save` file for a value that holds no tensors."""
    return _zip_tail([], pickled, 0)


def op_str(value: str) -> bytes:
    encoded = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def op_int(value: int) -> bytes:
    if -(2**31) <= value < 2**31:
        return pickle.BININT + struct.pack("<i", value)
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def op_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def op_tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def op_call(function: bytes, *arguments: bytes) -> bytes:
    return function + op_tuple(arguments) + pickle.REDUCE


@lru_cache(maxsize=4096)
def _tensor_pickle(dtype: str, sizes: Shape, nbytes: int) -> bytes:
    storage = [op_str("storage"), op_global("torch.storage", "UntypedStorage"), op_str("0"), op_str("cpu")]
    tensor = op_call(
        op_global("torch._utils", "_rebuild_tensor_v3"),
        op_tuple([*storage, op_int(nbytes)]) + pickle.BINPERSID,
        op_int(0),
        op_tuple(map(op_int, sizes)),
        op_tuple(map(op_int, contiguous_strides(sizes))),
        pickle.NEWFALSE,
        op_call(op_global("collections", "OrderedDict")),
        op_global("torch", dtype),
    )
    return OP_START + tensor + pickle.STOP


def _zip_tail(members: list[tuple[bytes, int, int]], pickled: bytes, distance: int) -> bytes:
    body = b""
    for name, content in ((b"a/data.pkl", pickled), (b"a/version", b"3\n")):
        members.append((name, len(content), distance + len(body)))
        body += _local_header(name, len(content)) + content
    directory = b"".join(
        struct.pack("<4s16xIIH12xI", b"PK\x01\x02", size, size, len(name), offset) + name
        for name, size, offset in members
    )
    count = len(members)
    end = struct.pack("<4s4xHHII2x", b"PK\x05\x06", count, count, len(directory), distance + len(body))
    return body + directory + end


def _local_header(name: bytes, size: int, extra: bytes = b"") -> bytes:
    # The CRC stays 0: torch does not check it, and it would cost a pass over the bytes.
    return struct.pack("<4s14xIIHH", b"PK\x03\x04", size, size, len(name), len(extra)) + name + extra
