"""Loaders and engines in real processes, reading from S3. Each function yields whether its targets are met."""

import functools
import os
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import torch.distributed as dist

from elastic_fsdp import Config, ParquetDataset
from elastic_fsdp.data import Mixture, TokenDataset
from elastic_fsdp.data.build import bind, build_datasets
from elastic_fsdp.data.fingerprint import describe
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.recipes import gpt
from elastic_fsdp.storage import Storage
from tests.support.corpora import ids_of, write_parquet, write_tokens
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

WORKERS = 4
SEQ_LEN = 2048
CONFIG = Config(run="unused", steps=1, global_batch=32, micro_batch=4)
GPU_PACE = 100_000  # Tokens a second for each worker, about that of a model of 0.5B parameters on an H100.
# Each has its files, the samples in a file, how one is written, and how the folder is read.
SETS = {
    "tokens": (8, 8192, {"seq_len": SEQ_LEN}, lambda url: TokenDataset(url, SEQ_LEN)),
    "short documents": (2, 4096, {"seq_len": SEQ_LEN, "document": 50}, lambda url: TokenDataset(url, SEQ_LEN)),
    "parquet": (8, 16384, {"row_bytes": 2 * SEQ_LEN, "group_rows": 2048}, ParquetDataset),
    "parquet in 10 row groups": (2, 40960, {"row_bytes": 2 * SEQ_LEN, "group_rows": 8192}, ParquetDataset),
    "parquet within memory": (4, 8192, {"row_bytes": 2 * SEQ_LEN, "group_rows": 1024}, ParquetDataset),
}


class Corpora:
    def __init__(self, bucket, proxy):
        self.bucket, self.proxy = bucket, proxy
        self.url = functools.cache(self._write)

    def factory(self, name):
        if name == "mixture":
            sources = {each: self.factory(each) for each in ("tokens", "short documents", "parquet")}
            weights = dict(zip(sources, (0.75, 0.05, 0.2), strict=True))
            return lambda: Mixture({each: factory() for each, factory in sources.items()}, weights)
        return functools.partial(SETS[name][3], self.url(name))

    def job(self, name, world, function, *arguments, config=CONFIG):
        """Do as the driver does, then call `function(recipe, config, *arguments)` on each rank."""
        recipe, terms = replace(gpt(), data=self.factory(name), eval_data=None, collate=ids_of), Terms()
        self.proxy.requests.clear()
        with patch.dict(os.environ, AWS_ENDPOINT_URL=self.proxy.endpoint):
            terms.fingerprint = describe(build_datasets(bind(recipe, terms), 0).train, config, terms.edition)
            self.at_start = self.proxy.downloaded
            self.proxy.requests.clear()
            return run_ranks(world, function, bind(recipe, terms), config, *arguments, timeout=900)

    def _write(self, name):
        files, each, shape, _ = SETS[name]
        url, write = f"{self.bucket}/{name}", write_tokens if "seq_len" in shape else write_parquet
        for file in range(files):
            write(url, f"{file:03}", range(file * each, (file + 1) * each), **shape)
        return url


def fetched(corpora):
    for name, (files, each, shape, _) in SETS.items():
        ranks = corpora.job(name, WORKERS, _load, files * each // CONFIG.global_batch, 0)
        once = sorted(number for ids, *_ in ranks for number in ids) == list(range(files * each))
        size = sum(Storage(corpora.url(name)).list().values())
        ratio, requests = corpora.proxy.downloaded / size, len(corpora.proxy.requests)
        print(
            f"{name}, {size / 2**20:.0f} MiB: an epoch fetches {ratio:.2f} times that in {requests:,} requests, and "
            f"the driver's fingerprint {corpora.at_start / size:.2f}; each sample once: {once}"
        )
        yield once and ratio <= (1.3 if "seq_len" in shape else 2)


def speed(corpora):
    for name in ("tokens", "short documents"):
        ((ids, first, _, seconds),) = corpora.job(name, 1, _load, 250, 0)
        rate = len(ids) * SEQ_LEN / (first + seconds)
        print(f"{name}, one loader: {rate:,.0f} tokens a second, with {first:.2f} s for the first step")
        yield rate >= 500_000


def waiting(corpora):
    pause = CONFIG.micro_batch * SEQ_LEN / GPU_PACE
    jobs = [
        (f"{name}, {GPU_PACE:,} tokens a second", name, _load, 200, pause) for name in ("tokens", "parquet", "mixture")
    ]
    for title, name, function, *arguments in [*jobs, ("tokens, the built-in GPT", "tokens", _train, 60)]:
        ranks = corpora.job(name, WORKERS, function, *arguments)
        share, first = max(waited / seconds for *_, waited, seconds in ranks), max(rank[1] for rank in ranks)
        print(f"{title}: the worst of {WORKERS} workers waits {share:.2%}, after {first:.2f} s for the first step")
        yield share < 0.02


def _load(recipe, config, steps, pause):
    """Sleeps for each micro-batch, as while a GPU computes. Returns the ids, and the first step's and later seconds."""
    data, config = build_datasets(recipe, config.seed), config.model_copy(update={"steps": steps})
    place = {"rank": dist.get_rank(), "world": dist.get_world_size()}
    ids, waits, ends = [], [], []
    with closing(Loader(data.train, recipe.collate, config, **place, terms=data.terms)) as loader:
        for _ in range(steps):
            waits.append(0.0)
            since = time.perf_counter()
            for micro in loader.next_step():
                waits[-1] += time.perf_counter() - since
                ids += micro.batch
                time.sleep(pause)
                since = time.perf_counter()
            ends.append(time.perf_counter())
    return ids, waits[0], sum(waits[1:]), ends[-1] - ends[0]


def _train(recipe, config, steps):
    model = gpt(seq_len=SEQ_LEN, layers=1, width=16, heads=1)

    def loss(module, batch):
        return model.loss(module, {name: batch[name] % 256 for name in ("input_ids", "targets")})

    with closing(
        Stepper(replace(recipe, model=model.model, collate=None, loss=loss), config, "cpu", notify=print)
    ) as engine:
        engine.initialize()
        first = engine.train_step(tuple, lambda: None).data_wait
        began = time.perf_counter()
        waited = sum(engine.train_step(tuple, lambda: None).data_wait for _ in range(steps))
        return None, first, waited, time.perf_counter() - began
