"""Lets the command make its recipe from the commits on the Hub with which the run began."""

from collections import UserDict
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from elastic_fsdp.config import Config


def commits_of_run(config: Config) -> AbstractContextManager[None]:
    """The run is read only if a name on the Hub is looked up in the block."""
    from elastic_fsdp.storage.hub import keeping_commits

    return keeping_commits(_Commits(config))


class _Commits(UserDict[str, Any]):
    def __init__(self, config: Config) -> None:
        self._config = config

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        from elastic_fsdp.length import progress

        return progress(self._config)[2].kept
