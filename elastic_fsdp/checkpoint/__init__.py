"""Saving and loading sharded state. `state_dict`, `dcp` and `full` are the public API.

`format/` defines the bytes of one checkpoint, and `io/` writes and reads them and verifies their checksums. `run/`
keeps track of a run's checkpoints. `importers/` and `export/` handle the formats of other tools.

Names are imported on first use, so that the tools that read no tensors import no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic_fsdp.checkpoint.dcp import ShardReader, ShardWriter
    from elastic_fsdp.checkpoint.full import load_full
    from elastic_fsdp.checkpoint.state_dict import (
        get_model_state,
        get_optimizer_state,
        load_state,
        set_model_state,
        set_optimizer_state,
    )

__all__ = [
    "ShardReader",
    "ShardWriter",
    "get_model_state",
    "get_optimizer_state",
    "load_full",
    "load_state",
    "set_model_state",
    "set_optimizer_state",
]

_HOMES = dict.fromkeys(__all__, "state_dict") | {"ShardReader": "dcp", "ShardWriter": "dcp", "load_full": "full"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
