"""Reading the checkpoints that a new run can start from, whichever tool wrote them.

`detect` picks the reader of a format, which lists `lazy_tensors`. `source` presents them under the model's names.
"""

from elastic_fsdp.checkpoint.importers.detect import check_source, models_at, open_source, open_together
from elastic_fsdp.checkpoint.importers.source import Source

__all__ = ["Source", "check_source", "models_at", "open_source", "open_together"]
