"""Saving and loading sharded state. `state_dict`, `dcp` and `full` are the public API.

`format/` defines the bytes of one checkpoint, and `io/` writes and reads them and verifies their checksums. `run/`
keeps track of a run's checkpoints. `importers/` and `export/` handle the formats of other tools.

Names are imported on first use, so that the tools that read no tensors import no torch.
"""

from typing import TYPE_CHECKING

from elastic_fsdp.lazy import lazy_imports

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
__getattr__, __dir__ = lazy_imports(__name__, _HOMES)
