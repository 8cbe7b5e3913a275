"""The stream of samples, which is the same at any world size, and datasets over files.

`order` shuffles, `loader` cuts the stream into each rank's micro-batches, and `prefetch` fetches them ahead.
`fingerprint` notices other data on resume. `files/` reads rows, which `tokens` turns into sequences.
"""

from elastic_fsdp.data.files.lines import JsonLinesDataset, TextDataset
from elastic_fsdp.data.files.parquet import ParquetDataset

__all__ = ["JsonLinesDataset", "ParquetDataset", "TextDataset"]
