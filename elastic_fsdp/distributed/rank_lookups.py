"""Comes between other people's code and the two places where it finds its rank."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch.distributed import distributed_c10d


@contextmanager
def intercept(variables: Collection[str], allow: Callable[[], bool]) -> Iterator[None]:
    """Call `allow` in any thread that reads the default group or one of these environment variables.

    If it returns False, that thread finds none. Blocks may nest, but must not overlap in two threads.
    """
    # Patching the classes also reaches code that has imported the functions by name. torch has no public hook, and
    # every use of the default group reads this property.
    get_item, default_group = type(os.environ).__getitem__, vars(distributed_c10d._World)["default_pg"]

    def read_variable(environment: Any, name: str) -> str:
        if name in variables and not allow():
            raise KeyError(name)
        return get_item(environment, name)

    def read_group(world: Any) -> Any:
        return default_group.__get__(world) if allow() else None

    with (
        patch.object(type(os.environ), "__getitem__", read_variable),
        patch.object(distributed_c10d._World, "default_pg", property(read_group, default_group.fset)),
    ):
        yield
