"""The stream of samples, which is the same at any world size, and datasets over files.

`build` calls a recipe's factories, under the job's `terms`. `order/` says which sample comes when. The `loader` gives a
rank its `shares` of each step, which `feeds` fetch in the processes of `prefetch`, while `read_ahead` fills each
dataset's `cache`. `fingerprint` notices other data, and `changes` says what a resume does about it.

`files/` reads rows, which `tokens` turns into sequences, or `chat/` into conversations, both by `regroup`.
`token_files/` reads tokens, and `stream/` data with no index.
"""

from typing import TYPE_CHECKING

from elastic_fsdp.lazy import lazy_imports

if TYPE_CHECKING:
    from elastic_fsdp.data.files.lines import JsonLinesDataset, TextDataset
    from elastic_fsdp.data.files.parquet import ParquetDataset
    from elastic_fsdp.data.mixture import Mixture
    from elastic_fsdp.data.stream.stream import Stream
    from elastic_fsdp.data.token_files.dataset import TokenDataset

__all__ = ["JsonLinesDataset", "Mixture", "ParquetDataset", "Stream", "TextDataset", "TokenDataset"]

# Imported on first use, so that parsing flags loads neither torch nor Arrow.
_HOMES = {
    "JsonLinesDataset": "files.lines",
    "Mixture": "mixture",
    "ParquetDataset": "files.parquet",
    "Stream": "stream.stream",
    "TextDataset": "files.lines",
    "TokenDataset": "token_files.dataset",
}
__getattr__, __dir__ = lazy_imports(__name__, _HOMES)
