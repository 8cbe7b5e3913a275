"""Opening and seeking in 10,000 sparse token files, which are links to one pair."""

import os
import random
import resource
import time
from contextlib import closing

import numpy as np
import psutil

from elastic_fsdp import Config
from elastic_fsdp.data import TokenDataset
from elastic_fsdp.data.fingerprint import describe
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.data.terms import LATEST_EDITION
from elastic_fsdp.data.token_files.megatron import index_bytes
from tests.support.ranks import run_ranks

FILES = 10_000
CONFIG = Config(run="unused", steps=1, global_batch=1024, micro_batch=2)
WORLD = 128


def measure(folder):
    starts = []
    for tokens in (10**12, 10**13):
        _write(folder / str(tokens), tokens // FILES)
        ((seconds, nbytes, seeks),) = run_ranks(1, _open, folder / str(tokens))
        print(
            f"{tokens:.0e} tokens in {FILES:,} files: opened and fingerprinted in {seconds:.1f} s and "
            f"{nbytes / 2**20:.0f} MiB; the slowest of {len(seeks)} seeks, with its step read, took {max(seeks):.2f} s"
        )
        starts.append(seconds)
        yield seconds < 10 and nbytes < 200 * 2**20 and max(seeks) < 1
    yield starts[1] < 1.25 * starts[0]


def _write(folder, tokens):
    folder.mkdir(parents=True)
    ends = np.random.default_rng(0).lognormal(6.5, 1, tokens // 500).astype(np.int64).clip(1).cumsum()
    (folder / "00000.idx").write_bytes(index_bytes(np.diff([0, *ends[ends < tokens], tokens]), np.uint16))
    with open(folder / "00000.bin", "wb") as file:
        file.truncate(2 * tokens)
    for number in range(1, FILES):
        for extension in ("bin", "idx"):
            os.link(folder / f"00000.{extension}", folder / f"{number:05}.{extension}")


def _open(folder):
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    data = TokenDataset(folder, 8192)
    describe(data, CONFIG, LATEST_EDITION)
    seconds, nbytes = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    seeks = []
    with closing(Loader(data, None, CONFIG, rank=5, world=WORLD)) as loader:
        for step in random.Random(0).sample(range(3 * len(data) // CONFIG.global_batch), 20):
            began = time.perf_counter()
            loader.seek(step, Position(step * CONFIG.global_batch))
            list(loader.next_step())
            seeks.append(time.perf_counter() - began)
    return seconds, nbytes, seeks
