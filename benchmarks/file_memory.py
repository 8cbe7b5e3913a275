"""The peak memory of reading files that are far larger in memory than on disk, against the dataset's `memory`.

`python -m benchmarks.file_memory [CASE ...]` needs Linux and 1.5 GB of disk. Each figure is from a new process.
"""

import json
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elastic_fsdp.config import Config
from elastic_fsdp.data import JsonLinesDataset, ParquetDataset
from elastic_fsdp.data.files.row_groups import MEMORY
from elastic_fsdp.data.loader import Loader

rng = np.random.default_rng(0)


def parquet(path, group, groups, **options):
    table = pa.table({"x": group})
    with pq.ParquetWriter(path, table.schema, store_schema=False, **options) as writer:
        for _ in range(groups):
            writer.write_table(table)


def dictionary(path):
    words = [rng.bytes(2000).hex() for _ in range(100)]
    parquet(path, pa.DictionaryArray.from_arrays(rng.integers(0, 100, 50_000, np.int32), words), 10)


def prefixes(path):
    texts = [f"{'x' * 4000}{number:08}" for number in range(8000)]
    parquet(path, texts, 32, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")


def text(path):
    parquet(path, [rng.bytes(2000).hex() for _ in range(32_768)], 8)


def emoji(path):
    with path.open("w", encoding="utf-8") as file:
        for _ in range(150_000):
            print(json.dumps({"x": "😀" + rng.bytes(1000).hex()}, ensure_ascii=False), file=file)


CASES = {case.__name__: case for case in (dictionary, prefixes, text, emoji)}


def by_index(dataset):
    for index in range(0, len(dataset), 100):
        dataset[index]


def by_loader(dataset):
    config = Config(run="unused", steps=len(dataset) // 256, global_batch=256, micro_batch=64, loaders=0)
    loader = Loader(dataset, len, config, rank=0, world=1)
    for _ in range(config.steps):
        list(loader.next_step())
    loader.close()


def digest(dataset):
    dataset.content_digest()


def peak_of(path, read):
    def status(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    pa.array([0]).to_numpy()  # It imports pandas, where that is installed.
    before = status("VmRSS")
    read((JsonLinesDataset if path.name == "emoji" else ParquetDataset)(path))
    return status("VmHWM") - before


def main():
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            CASES[name](path := Path(folder, name))
            for read in (digest, by_index, by_loader):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    peak = pool.submit(peak_of, path, read).result()
                print(f"{name:12}{read.__name__:12}{peak >> 20:5} MiB, {peak / MEMORY:.2f} of memory", flush=True)


if __name__ == "__main__":
    main()
