"""Files that are larger than memory, read by several ranks and processes."""

import os
from contextlib import ExitStack, closing

import pytest
import torch

from elastic_fsdp import ParquetDataset
from elastic_fsdp.config import Config
from elastic_fsdp.data import JsonLinesDataset, Mixture, TokenDataset
from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.errors import DataError
from tests.support.corpora import ids_of, write_parquet, write_tokens

COUNT = 4200  # Samples of each dataset.
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for part in range(3):
        write_tokens(folder / "tokens", str(part), range(1400 * part, 1400 * part + 1400), seq_len=64)
        write_parquet(folder / "rows", str(part), range(COUNT + 1400 * part, COUNT + 1400 * part + 1400), 2000, 50)
    return folder


def opened(folder, kind):
    sources = {"tokens": TokenDataset(folder / "tokens", 64), "rows": ParquetDataset(folder / "rows", memory=2 << 20)}
    return sources.get(kind) or Mixture(sources, {"tokens": 1, "rows": 1})


def walk(datasets, steps, *, start=0, collate=ids_of, **settings):
    """Each step's real micro-batches, with one rank for each dataset."""
    config = Config(
        run="unused", steps=start + steps, **{"global_batch": 70, "micro_batch": 8, "loaders": 0} | settings
    )
    with ExitStack() as stack:
        loaders = [Loader(data, collate, config, rank=rank, world=len(datasets)) for rank, data in enumerate(datasets)]
        for loader in loaders:
            stack.enter_context(closing(loader)).seek(start, Position(start * config.global_batch))
        found = []
        for _ in range(steps):
            dealt = [micro for row in zip(*(loader.next_step() for loader in loaders), strict=True) for micro in row]
            assert all(len(micro.batch) == micro.size for micro in dealt)
            found.append([micro.batch for micro in dealt if micro.index is not None])
    return found


@pytest.mark.parametrize("kind", ["tokens", "rows", "mixture"])
@pytest.mark.parametrize("shuffle", [True, False])
def test_steps_are_the_same_with_any_ranks_and_processes_and_after_a_seek(folder, kind, shuffle):
    expected = walk([opened(folder, kind)], 63, shuffle=shuffle)[57:]
    for world, loaders in [(1, 2), (2, 0), (4, 3), (10, 0)]:
        datasets = [opened(folder, kind) for _ in range(world)]
        assert walk(datasets, 6, start=57, shuffle=shuffle, loaders=loaders) == expected


@pytest.mark.parametrize(
    ("kind", "world", "settings"),
    [
        ("tokens", 4, {}),
        ("tokens", 4, {"shuffle": False}),
        ("rows", 4, {}),
        ("rows", 2, {"loaders": 2}),
        ("rows", 8, {}),
        ("mixture", 3, {}),
    ],
)
def test_an_epoch_has_each_sample_once_and_fetches_each_byte_about_once(
    folder, tmp_path, monkeypatch, kind, world, settings
):
    datasets, read_into = [opened(folder, kind) for _ in range(world)], DataFile.read_into
    counter = os.open(tmp_path / "fetched", os.O_CREAT | os.O_WRONLY | os.O_APPEND)  # Forks write to it too.

    def counted(file, start, out):
        os.write(counter, b"%d\n" % memoryview(out).nbytes)
        return read_into(file, start, out)

    monkeypatch.setattr(DataFile, "read_into", counted)
    steps = walk(datasets, COUNT // 70 * (2 if kind == "mixture" else 1), **settings)
    os.close(counter)
    expected = {"tokens": range(COUNT), "rows": range(COUNT, 2 * COUNT), "mixture": range(2 * COUNT)}[kind]
    assert sorted(number for step in steps for batch in step for number in batch) == list(expected)
    size = sum(file.stat().st_size for file in folder.glob("*/*" if kind == "mixture" else f"{kind}/*"))
    assert (
        0.9
        < sum(map(int, (tmp_path / "fetched").read_text().split())) / size
        < (1.3 if kind == "tokens" or world in (2, 4) else 1.6)
    )


def test_one_worker_evaluates_token_files_with_one_read_of_each_sample(folder, monkeypatch):
    data, read = opened(folder, "tokens"), []
    cache = data.sample_groups.cache
    monkeypatch.setattr(
        cache._reader, "read_group", lambda rows, real=cache._reader.read_group: read.extend(rows) or real(rows)
    )
    for _ in range(2):
        list(
            Loader([0], len, Config(run="unused", steps=1, micro_batch=3, loaders=0), rank=0, world=1).eval_batches(
                data
            )
        )
    assert sorted(read) == list(range(COUNT))


def test_an_old_run_keeps_room_for_its_window_when_memory_is_lowered(folder):
    config, terms = Config(run="unused", steps=9, loaders=0), Terms(edition=1)
    before, after = (ParquetDataset(folder / "rows", memory=memory) for memory in (2 << 20, 1 << 19))
    with closing(Loader(before, ids_of, config, rank=0, world=1, terms=terms)) as loader:
        list(loader.next_step())
        position = loader.position
    with closing(Loader(after, ids_of, config, rank=0, world=1, terms=terms)) as loader:
        loader.resume(1, position, None)
        list(loader.next_step())
    assert after.sample_groups.cache.window == before.sample_groups.window > after.sample_groups.window


def test_an_evaluation_reads_files_in_order(folder):
    config = Config(run="unused", steps=1, micro_batch=32, loaders=0)
    for kind, first in (("tokens", 0), ("rows", COUNT)):
        ranks = [
            Loader([0], ids_of, config, rank=rank, world=5).eval_batches(opened(folder, kind)) for rank in range(5)
        ]
        dealt = [micro for row in zip(*ranks, strict=True) for micro in row if micro.index is not None]
        assert [number for micro in dealt for number in micro.batch] == list(range(first, first + COUNT))


def test_each_source_of_a_mixture_is_told_its_own_epochs():
    class Stamped(list):
        def set_epoch(self, epoch):
            self[:] = [(self[0][0], epoch)] * len(self)

    data = Mixture({"a": Stamped([("a", -1)] * 3), "b": Stamped([("b", -1)] * 50)}, {"a": 1, "b": 1})
    samples = [sample for step in walk([data], 2, collate=list, loaders=2) for batch in step for sample in batch]
    assert samples[::2] == [("a", number // 3) for number in range(70)]
    assert samples[1::2] == [("b", number // 50) for number in range(70)]
    halves = {"a": torch.utils.data.Subset(data.sources["b"], [0]), "b": data.sources["b"]}
    with pytest.raises(DataError, match="'a' and 'b' are built on one Stamped"):
        walk([Mixture(halves, {"a": 1, "b": 1})], 1)


@pytest.mark.parametrize("lines", [['{"x": 1}', '{"x": 2, "y": 1}'], ['{"x": 1, "y": 1}', '{"x": 2, "y": null}']])
def test_a_missing_value_that_reaches_collate_is_named(tmp_path, lines):
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    line = 2 if "null" in lines[1] else 1
    with pytest.raises(DataError, match=f"a.jsonl, line {line} has no value in column 'y'.*columns="):
        walk([JsonLinesDataset(tmp_path)], 1, collate=None, shuffle=False)
