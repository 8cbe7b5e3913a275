"""Whole jobs, whose data changes between them or under them."""

import json
import os
import signal
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch

from elastic_fsdp import Config, ElasticTrainer, ParquetDataset, Recipe
from elastic_fsdp.data import Mixture, TokenDataset
from elastic_fsdp.errors import ConfigError, DataError, ResumeMismatch
from tests.support.cluster import offline_ray
from tests.support.corpora import ids_of, write_parquet, write_tokens
from tests.support.in_process import fit, of_kind


class Run:
    """Trains 12 samples a step, and notes their ids."""

    def __init__(self, folder):
        self.folder, self.data, self.seen = folder / "run", folder / "data", []

    def recipe(self, data, collate=ids_of, **fields):
        def loss(model, ids):
            self.seen += ids * model.training
            return model(torch.tensor(ids).float()[:, None] / 1000).mean()

        model = {"model": lambda: torch.nn.Linear(1, 1), "optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.01)}
        return Recipe(**model, data=data, collate=collate, loss=loss, **fields)

    def fit(self, data, steps, collate=ids_of, **settings):
        self.events = fit(self.folder, self.recipe(data, collate), steps=steps, **settings)
        return "\n".join(event.message for event in self.events)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


KINDS = {
    "tokens": (lambda *where: write_tokens(*where, seq_len=8), lambda folder: TokenDataset(folder, 8)),
    "small rows": (lambda *where: write_parquet(*where, 10, 8), ParquetDataset),
    "large rows": (lambda *where: write_parquet(*where, 500, 8), lambda folder: ParquetDataset(folder, memory=30_000)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_added_files_join_with_no_sample_repeated_or_skipped_also_after_a_move(run, kind):
    write, read = KINDS[kind]
    write(run.data, "b", range(48))
    write(run.data, "d", range(48, 96))
    run.fit(lambda: read(run.data), 3)
    write(run.data, "c", range(96, 144))
    with pytest.raises(ResumeMismatch, match=r"(?s)had 96 samples.*added: c\..*--allow-changes data"):
        run.fit(lambda: read(run.data), 6)
    said = run.fit(lambda: read(run.data), 6, allow_changes=["data"])
    assert "adds 48 samples to the rest of its epoch; none is repeated or skipped" in said
    moved = run.data.rename(run.data.with_name("elsewhere"))
    write(moved, "a/sub", range(144, 192))
    run.fit(lambda: read(moved), 9, allow_changes=["data"])
    run.fit(lambda: read(moved), 13, global_batch=24, micro_batch=3)
    run.fit(lambda: read(moved), 28)
    assert sorted(run.seen[:192]) == sorted(run.seen[192:]) == list(range(192))


def test_data_that_changes_in_another_way_goes_on_with_a_warning(run):
    for name, first in (("a", 0), ("b", 48)):
        write_parquet(run.data, name, range(first, first + 48), 10, 8)
    run.fit(lambda: ParquetDataset(run.data), 3)
    (run.data / "a.parquet").unlink()
    write_parquet(run.data, "c", range(96, 200), 10, 8)
    said = run.fit(lambda: ParquetDataset(run.data), 4, allow_changes=["data"])
    assert "gone: 1 file" in said
    assert "may repeat or skip samples" in said


def test_more_samples_of_the_same_files_do_not_pass_for_growth(run):
    write_tokens(run.data, "a", range(48), seq_len=8)
    run.fit(lambda: TokenDataset(run.data, 8), 1)
    assert "may repeat or skip samples" in run.fit(lambda: TokenDataset(run.data, 4), 2, allow_changes=["data"])


def test_a_source_that_has_grown_while_it_was_dropped_repeats_nothing(run):
    write, read = KINDS["large rows"]
    write(run.data, "b", range(48))
    run.fit(lambda: Mixture({"web": read(run.data)}, {"web": 1}), 2)
    run.fit(lambda: Mixture({"chat": [{"id": -1}]}, {"chat": 1}), 3, allow_changes=["data"])
    write(run.data, "a", range(48, 96))
    said = run.fit(lambda: Mixture({"web": read(run.data)}, {"web": 1}), 9, allow_changes=["data"])
    assert "'web' adds 48 samples" in said
    assert sorted(run.seen) == [-1] * 12 + list(range(96))


def test_a_dataset_of_ones_own_may_grow_at_its_end(run):
    run.fit(lambda: range(60), 2, list)
    assert "taking the first 60 for the old ones" in run.fit(lambda: range(96), 8, list, allow_changes=["data"])
    assert sorted(run.seen) == list(range(96))
    assert "no longer the first 96" in run.fit(lambda: range(-4, 96), 9, list, allow_changes=["data"])


def test_large_files_that_were_written_again_between_two_jobs_are_named(run):
    write, read = KINDS["large rows"]
    for name, first in (("a", 0), ("b", 48), ("c", 96), ("d", 144)):
        write(run.data, name, range(first, first + 48))
    run.fit(lambda: read(run.data), 1)
    write(run.data, "b", range(95, 47, -1))
    assert "written again since the checkpoint: b.parquet" in run.fit(lambda: read(run.data), 2)


def test_so_are_token_files(run):
    write_tokens(run.data, "a", range(4000), seq_len=512)
    run.fit(lambda: TokenDataset(run.data, 512), 1)
    with (run.data / "a.bin").open("r+b") as file:
        file.seek(100_000)
        file.write(b"\1\0")
    assert "written again since the checkpoint: a.bin" in run.fit(lambda: TokenDataset(run.data, 512), 2)


def test_a_mixture_is_reweighted_only_on_request_and_logs_each_source(run):
    write_tokens(run.data, "web", range(40), seq_len=8)

    def mixture(**weights):
        sources = {"web": TokenDataset(run.data, 8), "chat": [{"id": 100 + number} for number in range(9)]}
        return lambda: Mixture(sources, weights)

    run.fit(mixture(web=3, chat=1), 2)
    assert "changed data" not in run.fit(mixture(chat=0.25, web=0.75), 3)
    with pytest.raises(ResumeMismatch, match=r"weights were chat=0.25 web=0.75, and are chat=0.5 web=0.5"):
        run.fit(mixture(web=1, chat=1), 5)
    said = run.fit(mixture(web=1, chat=1), 5, allow_changes=["data"])
    assert "data up to step 5: chat 21 samples (2.33 epochs), web 312 tokens (0.975 epochs)" in said
    assert of_kind(run.events, "data", "sources")[-1]["web"] == {"samples": 39, "epochs": 0.975, "tokens": 312}
    counts = Counter(run.seen)
    assert sorted(count for number, count in counts.items() if number < 100) == [1] * 39
    assert sorted(count for number, count in counts.items() if number >= 100) == [2] * 6 + [3] * 3


def test_each_named_set_is_evaluated(run):
    recipe = run.recipe(lambda: range(24), list, eval_data=lambda: {"low": [0] * 5, "high": [1000] * 3})
    (metrics,) = of_kind(fit(run.folder, recipe, steps=1, keep_best="high/loss"), "evaluation", "metrics")
    (alone,) = of_kind(fit(run.data, replace(recipe, eval_data=lambda: [1000] * 3), steps=1), "evaluation", "metrics")
    assert metrics.keys() == {"eval/low/loss", "eval/high/loss"}
    assert metrics["eval/high/loss"] == alone["eval/loss"] != metrics["eval/low/loss"]
    with pytest.raises(ConfigError, match="as in low/loss"):
        fit(run.folder, recipe, steps=2, keep_best="loss")


@pytest.mark.parametrize(("later", "message"), [(range(61), "had 60 samples"), (range(1, 61), "has changed in 12")])
def test_a_worker_that_builds_other_data_than_the_driver_ends_the_job(run, later, message):
    built = iter([range(60), later])
    with pytest.raises(DataError, match=f"other data than the job began with: .*{message}"):
        run.fit(lambda: next(built), 1, list)
    assert not run.seen


def test_so_does_one_that_finds_other_weights(run):
    weights = iter([1, 2])
    with pytest.raises(DataError, match="other data than the job began with: the mixture's weights"):
        run.fit(lambda: Mixture({"a": [1], "b": [2]}, {"a": 1, "b": next(weights)}), 1, list)


def test_an_extra_that_changes_the_dataset_is_no_change_of_data(run):
    def recipe():
        numbers = [0] * 12

        class Curriculum:
            def after_step(self, step):
                self.load_state_dict({"level": step})

            def state_dict(self):
                return {"level": numbers[0]}

            def load_state_dict(self, state):
                numbers[:] = [state["level"]] * 12

        return run.recipe(lambda: numbers, list, extras=lambda *_: {"curriculum": Curriculum()})

    for steps in (2, 3):
        fit(run.folder, recipe(), steps=steps, loaders=0)
    assert run.seen == [0] * 12 + [1] * 12 + [2] * 12


def test_the_driver_keeps_no_copy_of_the_data(run):
    built, alive = [], []

    def data():
        numbers = torch.arange(24)
        built.append(weakref.ref(numbers))
        return numbers

    def collate(samples):
        alive.append([each() is not None for each in built])
        return [int(sample) for sample in samples]

    run.fit(data, 1, collate, loaders=0)
    assert alive[-1] == [False, True]


def test_a_field_that_describes_the_process_is_only_remarked_on(run):
    hosts = iter(["head", "node"])
    said = run.fit(lambda: [{"id": number, "host": host} for host in [next(hosts)] for number in range(60)], 1)
    assert "sample['host'] is the same in all samples compared, but has another value on a worker" in said
    assert len(run.seen) == 12


@pytest.mark.ray
@pytest.mark.long
def test_on_ray_a_file_that_is_added_under_a_job_stays_out_and_one_that_is_written_again_is_named(run, tmp_path):
    data, log = run.data, tmp_path / "seen.jsonl"
    write, read = KINDS["large rows"]
    write(data, "b", range(240))

    def collate(samples):
        return torch.tensor(ids_of(samples))

    def loss(model, ids):
        with log.open("a") as file:
            print(json.dumps(ids.tolist()), file=file)
        return model(ids.float()[:, None] / 1000).mean()

    events = []

    def disturb(event):
        events.append(event)
        if event.kind == "step" and event.data["first"]:
            if len(of_kind(events, "resume")) == 1:
                write(data, "a", range(240, 300))
                os.kill(of_kind(events, "ready", "pids")[-1][0], signal.SIGKILL)
            else:
                write(data, "b", range(239, -1, -1))

    recipe = replace(Run(tmp_path).recipe(lambda: read(data)), collate=collate, loss=loss)
    config = Config(run=run.folder, steps=10**6, global_batch=12, micro_batch=12, device="cpu", standby=False)
    with offline_ray(), pytest.raises(DataError, match=r"b\.parquet .*(changed|written)"):
        ElasticTrainer(recipe, config, on_event=disturb).fit()
    assert len(of_kind(events, "resume")) == 2
    assert any("a.parquet" in event.message for event in events if event.kind == "notice")
    assert max(number for line in log.read_text().splitlines() for number in json.loads(line)) < 240
