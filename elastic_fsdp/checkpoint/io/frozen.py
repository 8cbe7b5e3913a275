"""Where a checkpoint's frozen weights are: in a directory beside it, which several checkpoints share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from elastic_fsdp.errors import CheckpointDamaged, FrozenDamaged
from elastic_fsdp.storage import Readable, Storage


@dataclass(frozen=True)
class WithFrozen:
    """The store of a checkpoint's own objects, and that of its frozen weights."""

    own: Readable
    frozen: Readable


Stores = Readable | WithFrozen


def beside(directory: Storage, name: str) -> Storage:
    """The directory `name` beside that one, or else beside the one that it is a symbolic link to."""
    uri = directory.uri
    if directory.is_local and not os.path.exists(os.path.join(os.path.dirname(uri), name)):
        uri = os.path.realpath(uri)
    return directory.at(f"{uri.rpartition('/')[0]}/{name}")


def path_for_dcp(directory: Storage, name: str) -> str:
    """What stock DCP must join to `directory` to get beside it. In a bucket, `..` would be part of a key."""
    return f"../{name}" if directory.is_local else "/" + beside(directory, name).uri.partition("://")[2].lstrip("/")


@contextmanager
def in_frozen_weights() -> Iterator[None]:
    """Say of damage that it is in the frozen weights."""
    try:
        yield
    except CheckpointDamaged as error:
        raise FrozenDamaged(
            f"the frozen weights, which it shares with other checkpoints, are damaged: {error}"
        ) from None
