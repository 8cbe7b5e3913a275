"""The `torch.save` zip around a chunk's raw bytes, which is what stock DCP expects each item to be.

Only a short head has to come right before the bytes. The rest of the zip, its tail, may lie any distance
after them, so an object keeps all its tails at its end and a ranged read over many chunks skips them.
"""

import pickle
import struct
from functools import lru_cache

from elastic_fsdp.checkpoint.format import pickling
from elastic_fsdp.checkpoint.format.boxes import Shape, strides

HEAD = 48
"""Bytes from the start of a frame to the start of its data."""
ALIGNMENT = 16

_DATA, _PICKLE, _VERSION = b"a/data/0", b"a/data.pkl", b"a/version"
_PADDING = b"FB\x06\x00ZZZZZZ"  # The extra field with which torch itself aligns data.


def head(nbytes: int) -> bytes:
    return _local_header(_DATA, nbytes, _PADDING)


def tail(dtype: str, sizes: Shape, nbytes: int, distance: int) -> bytes:
    """The end of the frame of a contiguous tensor, for a place `distance` bytes after its head begins."""
    return _close([(_DATA, nbytes, 0)], _tensor_pickle(dtype, sizes, nbytes), distance)


def around_pickle(pickled: bytes) -> bytes:
    """A whole `torch.save` file for a value that holds no tensors."""
    return _close([], pickled, 0)


@lru_cache(maxsize=4096)
def _tensor_pickle(dtype: str, sizes: Shape, nbytes: int) -> bytes:
    kind = pickling.named("torch.storage", "UntypedStorage")
    words = [pickling.text("storage"), kind, pickling.text("0"), pickling.text("cpu"), pickling.integer(nbytes)]
    tensor = pickling.call(
        pickling.named("torch._utils", "_rebuild_tensor_v3"),
        pickling.tuple_of(words) + pickle.BINPERSID,
        pickling.integer(0),
        pickling.tuple_of(map(pickling.integer, sizes)),
        pickling.tuple_of(map(pickling.integer, strides(sizes))),
        pickle.NEWFALSE,
        pickling.call(pickling.named("collections", "OrderedDict")),
        pickling.named("torch", dtype),
    )
    return pickling.START + tensor + pickle.STOP


def _close(members: list[tuple[bytes, int, int]], pickled: bytes, distance: int) -> bytes:
    body = b""
    for name, content in ((_PICKLE, pickled), (_VERSION, b"3\n")):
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
