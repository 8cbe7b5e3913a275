"""A run that ends before `steps` is finished, for `fit` and for the tools. tests/simulation adds a cluster's faults."""

import functools
import json
import os
import shutil
import signal

import pytest
import torch

from elastic_fsdp import Config, ElasticTrainer, Recipe, load_full
from elastic_fsdp.cli import main
from elastic_fsdp.errors import ConfigError
from tests.support.cluster import cluster
from tests.support.in_process import fit, kill_at, of_kind
from tests.support.jobs import Job

ONE_BY_ONE = {"global_batch": 1, "micro_batch": 1, "shuffle": False, "max_grad_norm": None}
STOP = ONE_BY_ONE | {"steps": 50, "eval_every": 2, "early_stop": "loss", "patience": 4}


def loss(model, target):
    return (model(torch.ones(1)) - target).square().mean()


def recipe(poisoned=()):
    """Training moves away from the evaluation's target, so the first evaluation is the best."""
    return Recipe(
        model=lambda: torch.nn.Linear(1, 1),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01),
        scheduler=functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=1),
        data=lambda: [torch.tensor(float("nan") if step in poisoned else 5.0) for step in range(1, 99)],
        eval_data=lambda: [torch.tensor(-5.0)],
        loss=loss,
    )


def function(job, leave):
    model = job.shard(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    job.track(optimizer=optimizer)
    for step in job.steps([torch.tensor(5.0)], evaluate=lambda: job.log({"step": job.step})):
        if leave == "break before a step" and step.number == 5:
            break
        for batch in step:
            step.backward(loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        if step.number == 4 and leave == "stop":
            job.stop()
        if step.number == 4 and leave == "break":
            break
    with torch.no_grad():
        model.bias.fill_(7)


def killed_once_after_its_loop(_):
    def train(job):
        function(job, "break before a step")
        if job.rank == 1 and not os.path.exists(mark := f"{job.config.run}.killed"):
            os.mkdir(mark)
            os.kill(os.getpid(), signal.SIGKILL)

    return train


def result_of(run, program, **settings):
    return ElasticTrainer(program, Config(run=run, in_process=True, device="cpu", **settings)).fit()


def assert_same_weights(one, other):
    torch.testing.assert_close(load_full(one)["model"], load_full(other)["model"], rtol=0, atol=0)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    return run, result_of(run, recipe(), **STOP, keep=1, keep_best="loss")


def test_the_tools_and_the_same_command_take_an_early_stop_for_the_end(stopped, tmp_path, capsys):
    run, result = stopped
    assert result.step == 10 and "eval/loss" in result.metrics
    assert result_of(run, recipe(), **STOP) == result
    assert "has already ended early, at step 10; raise patience" in capsys.readouterr().out

    main(["status", str(run)])
    assert "finished" in (shown := capsys.readouterr().out) and "ended early, at step 10" in shown
    main(["ls", str(run), "--json"])
    listed = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [(each["step"], each["ended_early"]) for each in listed] == [(2, False), (10, True)]
    main(["report", str(run), "--output", str(tmp_path / "page.html")])
    assert "ended early, at step 10" in (tmp_path / "page.html").read_text()


def test_more_steps_change_nothing_and_more_patience_goes_on(stopped, tmp_path):
    run = shutil.copytree(stopped[0], tmp_path / "run")
    longer = result_of(run, recipe(), **STOP | {"steps": 60})
    assert (longer.step, longer.metrics) == (10, stopped[1].metrics)
    assert_same_weights(run, stopped[0])
    assert of_kind(fit(run, recipe(), **STOP | {"patience": 5}), "step") == [11, 12]
    assert of_kind(fit(run, recipe(), **ONE_BY_ONE, steps=13, eval_every=2), "step") == [13]


def test_a_rebuilt_log_knows_of_the_end(stopped, tmp_path):
    run = shutil.copytree(stopped[0], tmp_path / "run")
    shutil.rmtree(run / "log")
    main(["repair", str(run)])
    assert not of_kind(fit(run, recipe(), **STOP), "start")


def test_a_kill_changes_no_decision(stopped, tmp_path):
    fit(tmp_path, recipe(), kill_at("checkpoint", step=3), **STOP, checkpoint_every=3)
    events = fit(tmp_path, recipe(), **STOP)
    assert of_kind(events, "resume") in ([3], [6], [9]) and of_kind(events, "end") == [10]
    assert_same_weights(tmp_path, stopped[0])


def test_a_rollback_takes_back_the_evaluations_of_the_steps_that_it_undoes(stopped, tmp_path):
    events = fit(tmp_path, recipe(poisoned=range(6, 11)), **STOP, checkpoint_every=5)
    assert of_kind(events, "rollback") == [5] and of_kind(events, "end") == [10]
    assert_same_weights(tmp_path, stopped[0])


@pytest.mark.parametrize("leave", ["stop", "break", "break before a step"])
def test_a_loop_that_is_left_finishes_the_run_with_what_follows_it(tmp_path, leave):
    program = functools.partial(function, leave=leave)
    settings = ONE_BY_ONE | {"steps": 6, "eval_every": 2, "checkpoint_every": 2}
    events = fit(tmp_path, program, **settings)
    assert of_kind(events, "evaluation") == [2, 4] and events[-1].message.startswith("finished early, at step 4")
    assert load_full(tmp_path)["model"]["bias"] == 7
    assert not of_kind(fit(tmp_path, program, **settings), "start")

    # With more steps, the function is asked again.
    result = result_of(tmp_path, program, **settings | {"steps": 7})
    assert result.step == result.metrics["eval/step"] == (4 if leave == "break before a step" else 7)


def test_an_early_stop_that_lacks_its_sets_name_is_refused_before_training(tmp_path):
    named = Recipe(**vars(recipe()) | {"eval_data": lambda: {"web": [torch.tensor(1.0)]}})
    with pytest.raises(ConfigError, match=r"early_stop is 'loss'.* as in web/loss"):
        result_of(tmp_path, named, **STOP)


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_cluster_finishes_a_run_whose_worker_is_killed_between_the_loop_and_the_last_save(tmp_path):
    run = str(tmp_path / "run")
    program = {"variant": "tests.cluster.test_early_end:killed_once_after_its_loop"}
    settings = {"steps": 50, "global_batch": 2, "workers": 2, "standby": False, "loaders": 0, "eval_every": 2}
    with cluster() as nodes:
        nodes.add_node(cpus=2)
        with Job(tmp_path, nodes.address, program, run=run, **ONE_BY_ONE | settings, checkpoint_every=4) as job:
            assert job.finish(900) == 0, job.output
    assert len(job.events("resume")) == 2
    assert job.events("end", outcome="finished", step=4)
    assert load_full(run)["model"]["bias"] == 7
