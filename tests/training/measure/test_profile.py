import gzip
import json
import tempfile

import torch
import torch.distributed as dist

from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.measure.profile import StepProfiler
from tests.support import engines
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper


def profiler_in(folder, rank=0):
    done, failed = [], []
    profiler = StepProfiler(Storage(folder), rank, torch.device("cpu"), lambda *told: done.append(told), failed.append)
    return profiler, done, failed


def names_in(uri):
    with gzip.open(uri) as trace:
        return {event.get("name") for event in json.load(trace)["traceEvents"]}


def steps_in(uri):
    return sorted(name for name in names_in(uri) if name and name.startswith("step "))


def one_step(profiler, step):
    profiler.before_step(step)
    torch.ones(2).sum()
    profiler.after_step()


def train(folder, profiled):
    rank = dist.get_rank()
    engine = Stepper(engines.recipe(), engines.config(workers=2), "cpu", notify=print)
    engine.initialize()
    profiler, done, failed = profiler_in(folder, rank)
    finishing = []
    for step in range(1, 6):
        if profiled and rank == 1 and step == 2:
            profiler.request(2)
        profiler.before_step(step)
        engine.train_step(tuple, lambda: None)
        finishing.append(profiler.finishing)
        profiler.after_step()
    profiler.close()
    return [local(p).tolist() for p in engine.model.parameters()], finishing, done, failed


def test_one_rank_records_the_steps_asked_for_and_the_weights_stay_the_same(tmp_path):
    ranks = run_ranks(2, lambda: (train(tmp_path, False), train(tmp_path, True)))
    assert all(plain[0] == profiled[0] for plain, profiled in ranks)
    uri = f"{tmp_path}/profiles/step-00000002-rank-1.json.gz"
    assert ranks[0][1][1:] == ([False] * 5, [], [])
    assert ranks[1][1][1:] == ([False, False, True, False, False], [(2, uri)], [])
    assert steps_in(uri) == ["step 2", "step 3"] and "aten::addmm" in names_in(uri)


def test_closing_stores_a_trace_in_progress_and_answers_a_request_that_waits(tmp_path):
    profiler, done, failed = profiler_in(tmp_path)
    profiler.request(10)
    one_step(profiler, 7)
    profiler.before_step(8)
    profiler.request(1)
    profiler.close()
    [(first, uri)] = done
    assert (first, steps_in(uri)) == (7, ["step 7", "step 8"])
    assert failed == ["rank 0 has no profile: training was interrupted before it began"]


def test_failures_are_reported_and_the_next_request_works(tmp_path, monkeypatch):
    profiler, done, failed = profiler_in(tmp_path)
    with torch.profiler.profile() as users:
        profiler.request(1)
        one_step(profiler, 1)
    assert "a profiler of its own" in failed.pop() and "aten::sum" in {event.name for event in users.events()}

    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
        profiler.request(1)
        one_step(profiler, 2)
    assert "missing" in failed.pop()

    (tmp_path / "profiles").touch()
    profiler.request(1)
    one_step(profiler, 3)
    profiler.close()
    assert "profiles" in failed.pop() and not done

    (tmp_path / "profiles").unlink()
    profiler.request(1)
    one_step(profiler, 4)
    profiler.close()
    assert [first for first, _ in done] == [4] and not failed
