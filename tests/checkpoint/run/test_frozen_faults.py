"""Runs with frozen weights that are rolled back, killed or fenced, against runs that keep nothing apart."""

import shutil
from dataclasses import replace

import pytest
import torch
from torch import nn

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.attempts import is_frozen, list_attempts
from elastic_fsdp.checkpoint.run.frozen import FrozenStore
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.errors import CheckpointDamaged, TakenOver
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.frozen import choice
from tests.support import adapted, runs, workload
from tests.support.in_process import fit, of_kind

pytestmark = pytest.mark.long
SETTINGS = {"global_batch": 1, "micro_batch": 1, "shuffle": False, "checkpoint_every": 2, "keep": 2}


def whole(run, recipe, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "MIN_BYTES", 2**60)
        fit(run, recipe, **(SETTINGS | settings))
    return run


def assert_sound(run, expected):
    """Every checkpoint has the expected weights, and nothing else is stored."""
    log = RunLog(Storage(run))
    assert log.latest.frozen and log.latest.step == RunLog(Storage(expected)).latest.step
    for commit in log.commits:
        found, wanted = (load_full(each, commit.step)["model"] for each in (run, expected))
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert list_attempts(log.storage).keys() == log.state.in_use
    assert main(["verify", str(run)]) == 0


@pytest.mark.parametrize("first_bad", [1, 6])
def test_a_rollback_takes_back_a_change_to_them(tmp_path, first_bad):
    seen = []

    def halve_all_once(model, step):
        if step == first_bad + 1 and not seen:
            seen.append(step)
            for parameter in model.parameters():
                parameter.data.mul_(1 if parameter.requires_grad else 0.5)

    def recipe(after_step):
        return replace(adapted.recipe(after_step), data=lambda: workload.Counting((first_bad - 1, first_bad + 4)))

    settings = SETTINGS | {"steps": 12, "checkpoint_every": 1, "keep_every": 4}
    events = fit(tmp_path / "run", recipe(halve_all_once), **settings)
    assert seen and of_kind(events, "rollback", "bad_step") == [first_bad]
    assert_sound(tmp_path / "run", whole(tmp_path / "whole", recipe(None), **settings))


def test_a_rewind_to_other_ones_goes_on_with_those_and_retention_keeps_both(tmp_path):
    def merge(model, step):
        for parameter in model.parameters() if step == 3 else ():
            parameter.data.mul_(1 if parameter.requires_grad else 0.5)

    run, settings = tmp_path / "run", SETTINGS | {"keep_every": 2}
    fit(run, adapted.recipe(merge), steps=8, **settings)
    first, *_, last = RunLog(Storage(run)).commits
    assert last.frozen not in (None, first.frozen)
    halved = load_full(run)["model"]
    assert main(["rewind", str(run), "--step", "2"]) == 0
    fit(run, adapted.recipe(), steps=6, **settings)
    assert main(["gc", str(run), "--force"]) == 0
    assert {commit.frozen for commit in RunLog(Storage(run)).commits} == {first.frozen}
    assert_sound(run, whole(tmp_path / "whole", adapted.recipe(), steps=6, keep_every=2))
    torch.testing.assert_close(load_full(run, 8)["model"], halved, rtol=0, atol=0)


@pytest.mark.parametrize("intruder", ["a driver", "gc"])
def test_what_comes_between_their_upload_and_the_commit_costs_only_that_save(location, tmp_path, monkeypatch, intruder):
    publish = FrozenStore.publish

    def then_intrude(*arguments):
        monkeypatch.setattr(FrozenStore, "publish", publish)
        weights = publish(*arguments)
        runs.claim(location) if intruder == "a driver" else main(["gc", location, "--force"])
        return weights

    monkeypatch.setattr(FrozenStore, "publish", then_intrude)
    if intruder == "a driver":
        with pytest.raises(TakenOver):
            fit(location, adapted.recipe(), steps=8, **SETTINGS)
        assert any(map(is_frozen, list_attempts(Storage(location)))) and not RunLog(Storage(location)).commits
    fit(location, adapted.recipe(), steps=8, **SETTINGS)
    assert main(["gc", location]) == 0
    assert_sound(location, whole(tmp_path / "whole", adapted.recipe(), steps=8, keep_every=1))


def test_a_run_that_has_lost_them_goes_on_with_those_of_a_new_run(tmp_path):
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    fit(run, adapted.recipe(), steps=4, **SETTINGS)
    [lost] = RunLog(Storage(run)).state.frozen
    shutil.rmtree(run / lost)
    with pytest.raises(CheckpointDamaged, match="no good checkpoint"):
        fit(run, adapted.recipe(), steps=6, **SETTINGS)

    fit(scratch, adapted.recipe(), steps=1, **SETTINGS)
    shutil.copytree(scratch / RunLog(Storage(scratch)).latest.frozen.directory, run / lost)
    assert main(["rewind", str(run), "--step", "4"]) == 0
    fit(run, adapted.recipe(), steps=6, **SETTINGS)
    assert_sound(run, whole(tmp_path / "whole", adapted.recipe(), steps=6))


def test_a_frozen_teacher_beside_a_student_is_stored_once(tmp_path):
    def distil(job):
        student = job.shard(lambda: nn.Linear(256, 4), name="student")
        teacher = job.shard(
            lambda: nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 4)).requires_grad_(False), name="teacher"
        )
        optimizer = torch.optim.AdamW(student.parameters())
        job.track(optimizer=optimizer)
        for step in job.steps(list(torch.linspace(0, 1, 256 * 9).view(9, 256))):
            for batch in step:
                step.backward((student(batch) - teacher(batch)).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    run, settings = tmp_path / "run", SETTINGS | {"max_grad_norm": None}
    for steps in (2, 4):
        fit(run, distil, steps=steps, **settings)
    assert len(RunLog(Storage(run)).state.frozen) == 1
    assert_sound(run, whole(tmp_path / "whole", distil, steps=4, max_grad_norm=None))
