"""Checkpoints that a new run can start from, whichever tool wrote them."""

from elastic_fsdp.checkpoint.importers.detect import open_source, open_together
from elastic_fsdp.checkpoint.importers.source import Source

__all__ = ["Source", "open_source", "open_together"]
