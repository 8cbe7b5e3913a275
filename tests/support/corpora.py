"""Files whose samples tell their own numbers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elastic_fsdp.data.token_files.megatron import index_bytes
from elastic_fsdp.storage import Storage

BASE = 1 << 14


def write_tokens(folder, name, ids, seq_len, document=500):
    """One sample for each of `ids`, which its first two tokens spell. Documents have `document` tokens on average."""
    rng, ids = np.random.default_rng(ids[0]), np.asarray(ids)
    tokens = rng.integers(BASE, size=len(ids) * seq_len + 1, dtype=np.uint16)
    tokens[:-1:seq_len], tokens[1::seq_len] = divmod(ids, BASE)
    ends = rng.lognormal(np.log(document) - 0.5, 1, 2 * len(tokens) // document + 1).astype(np.int64).clip(1).cumsum()
    lengths = np.diff([0, *ends[ends < len(tokens)], len(tokens)])
    Storage(folder).put(f"{name}.bin", [tokens.tobytes()])
    Storage(folder).put(f"{name}.idx", [index_bytes(lengths, np.uint16)])


def write_parquet(folder, name, ids, row_bytes, group_rows):
    rng, sink = np.random.default_rng(ids[0]), pa.BufferOutputStream()
    table = pa.table({"id": ids, "bytes": [rng.bytes(row_bytes) for _ in ids]})
    pq.write_table(table, sink, row_group_size=group_rows, use_dictionary=False, write_statistics=False)
    Storage(folder).put(f"{name}.parquet", [sink.getvalue().to_pybytes()])


def id_of(sample):
    return int(sample["id"] if "id" in sample else sample["input_ids"][0] * BASE + sample["input_ids"][1])


def ids_of(samples):
    return [id_of(sample) for sample in samples]
