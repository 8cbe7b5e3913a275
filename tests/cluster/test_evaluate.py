"""Evaluating a run's checkpoint, with no training."""

import json
import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path
from shutil import copytree

import pytest
import schedulefree
import torch
from torch.utils.data import Subset

from elastic_fsdp import Config, ElasticTrainer
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main as cli
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, ConfigError, ResumeMismatch, Stopped, StorageError
from elastic_fsdp.storage import Storage
from elastic_fsdp.train import main
from elastic_fsdp.training.optim.state import OptimizerState
from tests.cluster.test_takeover import training_elsewhere
from tests.support import runs, workload
from tests.support.cluster import offline_ray
from tests.support.in_process import fit, of_kind
from tests.support.s3 import ACCESS_KEY, SECRET_KEY

KEEP_ALL = {"steps": 6, "eval_every": 2, "checkpoint_every": 2}


def recipe(**fields):
    return replace(workload.recipe(), eval_data=lambda: Subset(workload.Counting(), range(13)), **fields)


def function(job, evaluates: bool = True):
    model = job.shard(workload.Model(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    seen = {"steps": 0}
    job.track(optimizer=optimizer, seen=seen)

    def evaluate():
        job.evaluate(Subset(workload.Counting(), range(13)), lambda batch: workload.loss(model, batch), name="held")
        job.log({"seen": seen["steps"], "of": job.config.steps})
        job.log_text("sample", f"at {job.step}\n" + "long " * 100)
        job.log_image("picture", torch.zeros(2, 2))

    for step in job.steps(workload.Counting(), evaluate=evaluate if evaluates else None):
        for batch in step:
            step.backward(workload.loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        seen["steps"] += 1
    print("the code after the loop")


def logged_in(events):
    return dict(zip(of_kind(events, "evaluation"), of_kind(events, "evaluation", "metrics"), strict=True))


def evaluate(run, program, step="latest", on_event=lambda event, trainer: None, **settings):
    config = Config(run=run, **({"steps": 6, "in_process": True, "device": "cpu"} | workload.SETTINGS | settings))
    trainer = ElasticTrainer(program, config, on_event=lambda event: on_event(event, trainer))
    return trainer.evaluate(step)


def untouched(run):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [Path(run), *Path(run).rglob("*")]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    return run, logged_in(fit(run, recipe(), keep_best="max:loss", **KEEP_ALL))


@pytest.fixture
def run(trained, tmp_path):
    return copytree(trained[0], tmp_path / "run")


def test_each_checkpoint_gives_the_logged_metrics_without_training_data_or_optimizer_state(trained, monkeypatch):
    run, logged = trained
    before = untouched(run)
    monkeypatch.setattr(OptimizerState, "read", lambda *_: pytest.fail("the optimizer's state was read"))
    program = recipe(data=lambda: pytest.fail("the training data was built"))
    worst = max(logged, key=lambda step: logged[step]["eval/loss"])
    for wanted, step in {"latest": 6, 4: 4, "best": worst}.items():
        result = evaluate(run, program, wanted)
        assert (result.step, result.metrics) == (step, logged[step])
        assert f"step-{step:08d}" in result.checkpoint
    assert evaluate(run, program, "best", keep_best="loss").step == min(logged, key=lambda n: logged[n]["eval/loss"])
    assert worst != 6 and untouched(run) == before


def test_a_function_is_evaluated_from_the_command_line(location, capsys):
    logged = logged_in(fit(location, function, **KEEP_ALL))
    before = runs.contents(location)
    capsys.readouterr()
    flags = ["--recipe", f"{__name__}:function", "--run", location, "--in-process", "--micro-batch", "2"]
    assert main([*flags, "--eval-only", "4"]) == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert json.loads(last)["metrics"] == logged[4] and logged[4]["eval/seen"] == 4
    assert lines[-4:-2] == ["  > at 4", "    " + "long " * 100]
    assert "'picture' is not stored" in lines[-2] and lines[-1].startswith("evaluated step 4: held/loss")
    assert "the code after the loop" not in lines

    assert main([*flags, "--eval-only", "--no-evaluates"]) == 2
    assert "job.steps has no evaluate=" in capsys.readouterr().err
    assert main([*flags, "--eval-only", "best"]) == 1
    assert "trained without keep_best" in capsys.readouterr().err
    assert main([*flags, "--eval-only", "--check"]) == 2
    assert runs.contents(location) == before


class Shifting(workload.Counting):
    epoch = 0

    def __len__(self):
        return 20

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index + self.epoch)


def sharing_its_epoch():
    data = Shifting()
    return replace(recipe(), data=lambda: data, eval_data=lambda: Subset(data, range(5)))


def with_two_weights():
    return recipe(optimizer=lambda model: schedulefree.AdamWScheduleFree(model.parameters(), lr=0.05), scheduler=None)


@pytest.mark.parametrize("make", [sharing_its_epoch, with_two_weights])
def test_training_state_that_reaches_the_evaluation_is_restored(tmp_path, make):
    logged = logged_in(fit(tmp_path, make(), **KEEP_ALL))
    assert evaluate(tmp_path, make(), 4).metrics == logged[4]


def test_a_recipes_own_evaluation_has_the_average_of_the_weights(tmp_path, capsys):
    def own(model, data, job):
        return {"largest": job.collect(data, lambda batch: model(batch["tokens"])).max()}

    logged = logged_in(fit(tmp_path, recipe(evaluate=own), steps=3, weight_average=0.9))
    assert evaluate(tmp_path, recipe(evaluate=own), weight_average=0.9).metrics == logged[3]
    assert "may change the metrics" not in capsys.readouterr().out
    assert evaluate(tmp_path, recipe(evaluate=own)).metrics != logged[3]
    assert "weight_average changes from 0.9 to None" in capsys.readouterr().out


def test_the_job_that_holds_the_run_is_left_alone_and_its_requests_are_not_taken(run, trained):
    holder = runs.claim(str(run))
    RunLog(Storage(run)).request_stop()
    before = untouched(run)
    assert evaluate(run, recipe()).metrics == trained[1][6]
    holder.check()
    assert untouched(run) == before


@pytest.mark.long
def test_a_job_trains_on_beside_an_evaluation(tmp_path):
    run = str(tmp_path / "run")
    with training_elsewhere(run, tmp_path / "events") as job:
        driver = RunLog(Storage(run)).state.driver.id
        for saves in (1, 2):
            assert cli(["save", run, "--wait", "240"]) == 0
            assert evaluate(run, recipe()).step == RunLog(Storage(run)).commits[saves - 1].step
        assert job.poll() is None and RunLog(Storage(run)).is_held_by(driver)


@pytest.mark.long
def test_credentials_that_can_only_read_are_enough(bucket, s3_server, tmp_path, monkeypatch):
    if not (s3_server.is_minio and "MinIO" in subprocess.getoutput("mc --version")):
        pytest.skip("minio and its client mc are not both on the PATH")
    logged = logged_in(fit(run := f"{bucket}/run", recipe(), steps=2))
    rights = {"Effect": "Allow", "Action": ["s3:GetObject", "s3:ListBucket"], "Resource": ["arn:aws:s3:::*"]}
    (tmp_path / "policy.json").write_text(json.dumps({"Version": "2012-10-17", "Statement": [rights]}))
    store = s3_server.endpoint.replace("://", f"://{ACCESS_KEY}:{SECRET_KEY}@")
    for command in (
        "user add store reader the-readers-password",
        "policy create store reading policy.json",
        "policy attach store reading --user reader",
    ):
        environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "MC_HOST_store": store}
        subprocess.run(["mc", "admin", *command.split()], env=environment, cwd=tmp_path, check=True)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-readers-password")
    with pytest.raises(StorageError):
        Storage(run).put("probe", [b""])
    assert evaluate(run, recipe()).metrics == logged[2]


def test_a_checkpoint_that_is_retired_meanwhile_is_named(run, capsys):
    def retire(event, trainer):
        if event.kind == "boot":
            log = runs.claim(str(run))
            log.retire(log.commits[:1])

    with pytest.raises(CheckpointError, match="retired step 2 while it was being read"):
        evaluate(run, recipe(), 2, retire)
    assert "damaged" not in capsys.readouterr().out


def test_damage_is_named_and_neither_marked_nor_passed_over(run):
    for shard in (run / RunLog(Storage(run)).latest.directory).glob("*.distcp"):
        shard.write_bytes(bytes(shard.stat().st_size))
    before = untouched(run)
    with pytest.raises(CheckpointDamaged, match="step 6 is damaged"):
        evaluate(run, recipe())
    assert untouched(run) == before


def test_what_cannot_be_evaluated_is_refused_before_a_worker_starts(trained, tmp_path):
    run, events = trained[0], []
    for error, words, location, program, step, settings in [
        (ConfigError, "no eval_data", run, workload.recipe(), 6, {}),
        (CheckpointError, "it has steps 2, 4, 6", run, recipe(), 3, {}),
        (CheckpointError, "has the metric eval/auc", run, recipe(), "best", {"keep_best": "auc"}),
        (CheckpointError, "there is no run", tmp_path / "none", recipe(), 6, {}),
        (ResumeMismatch, "seed was 0", run, recipe(), 6, {"seed": 1}),
        (ResumeMismatch, "blocks.1", run, recipe(model=lambda: workload.Model(16, 2)), 6, {}),
    ]:
        with pytest.raises(error, match=words):
            evaluate(location, program, step, lambda event, _: events.append(event), **settings)
    assert events == [] and not (tmp_path / "none").exists()


def test_metrics_that_differ_from_the_logged_ones_are_remarked_on(trained, capsys):
    evaluate(trained[0], recipe(), micro_batch=3)
    output = capsys.readouterr().out
    assert "micro_batch changes from 2 to 3" in output
    assert f"but was {trained[1][6]['eval/loss']:.6g} in training" in output


def test_an_evaluation_can_be_stopped(trained):
    with pytest.raises(Stopped, match="before the evaluation had ended"):
        evaluate(trained[0], recipe(), 6, lambda event, trainer: event.kind == "ready" and trainer.stop())


@pytest.mark.ray
@pytest.mark.long
def test_three_workers_give_the_logged_metrics_although_one_dies(trained, tmp_path):
    run, logged = trained
    (fuse := tmp_path / "fuse").touch()

    def loss(model, batch):
        if torch.distributed.get_rank() == 2 and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return workload.loss(model, batch)

    before, events = untouched(run), []
    settings = {"in_process": False, "workers": 3, "global_batch": 2}
    with offline_ray():
        result = evaluate(run, recipe(loss=loss), 4, lambda event, _: events.append(event), **settings)
    assert result.metrics == logged[4]
    assert of_kind(events, "boot", "workers") == [3, 3] and of_kind(events, "fault", "cause") == ["crash"]
    assert untouched(run) == before


@pytest.mark.ray
@pytest.mark.long
def test_a_function_gives_its_logged_metrics_and_text_on_two_workers(tmp_path):
    logged, events = logged_in(fit(tmp_path, function, **KEEP_ALL)), []
    with offline_ray():
        result = evaluate(tmp_path, function, 2, lambda event, _: events.append(event), in_process=False, workers=2)
    assert result.metrics == logged[2]
    assert of_kind(events, "text") == of_kind(events, "image") == [2]
