"""The stream of samples, which is the same at any world size, and datasets over files.

`order` shuffles, `loader` cuts the stream into each rank's micro-batches, and `prefetch` fetches them ahead.
`fingerprint` notices other data on resume. `files/` reads rows, which `tokens` turns into sequences.
"""

from typing import TYPE_CHECKING

from elastic_fsdp.lazy import lazy_imports

if TYPE_CHECKING:
    from elastic_fsdp.data.files.lines import JsonLinesDataset, TextDataset
    from elastic_fsdp.data.files.parquet import ParquetDataset
    from elastic_fsdp.data.stream.stream import Stream
    from elastic_fsdp.data.token_files.dataset import TokenDataset

__all__ = ["JsonLinesDataset", "ParquetDataset", "Stream", "TextDataset", "TokenDataset"]

# Imported on first use, so that parsing flags loads neither torch nor Arrow.
_HOMES = {
    "JsonLinesDataset": "files.lines",
    "ParquetDataset": "files.parquet",
    "Stream": "stream.stream",
    "TextDataset": "files.lines",
    "TokenDataset": "token_files.dataset",
}
__getattr__, __dir__ = lazy_imports(__name__, _HOMES)
