"""Real jobs on a cluster of several nodes. Starting workers is slow, so each job goes through many things."""

import functools
import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage
from tests.support import in_process, workload
from tests.support.cluster import ROOT, cluster, job_processes
from tests.support.jobs import Job, wait_for
from tests.support.s3 import SECRET_KEY

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1200)]
ENDLESS = 10**6
SLOW = {"pause": 0.4}  # leaves the processors to whatever is booting


@pytest.fixture(scope="module")
def nodes():
    with cluster() as started:
        yield started


def resize(nodes, count):
    for node in list(nodes.nodes)[count:]:
        nodes.kill_node(node)
    while len(nodes.nodes) < count:
        nodes.add_node()


def assert_nothing_is_left(nodes):
    wait_for(lambda: not job_processes(), lambda: f"these to end: {job_processes()}", 60)
    wait_for(lambda: not nodes.placement_groups(), lambda: f"these to be removed: {nodes.placement_groups()}", 60)


def tool(*arguments, **environment):
    command = [sys.executable, "-m", "elastic_fsdp.cli", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def launches_before(job, resumed):
    return [event for event in job.events("launch") if event["time"] < resumed["time"]]


HELPER = """
from dataclasses import replace
from tests.support import workload

SCALE = 1.0

def loss(model, batch):
    return workload.loss(model, batch) * SCALE

def scaled(recipe):
    return replace(recipe, loss=loss)
"""


def test_a_job_follows_the_cluster_and_ends_with_the_weights_of_an_undisturbed_run(nodes, s3_server, tmp_path):
    resize(nodes, 2)  # they have no credentials
    oldest, other = nodes.nodes
    run, credentials = s3_server.new_bucket() + "/my run é", s3_server.environment
    tools = functools.partial(tool, **credentials)
    helper = tmp_path / "helper.py"
    helper.write_text(HELPER)
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    settings = {"run": run, "steps": ENDLESS, "workers": (2, 3), "environment": credentials | {"PYTHONPATH": path}}

    with ExitStack() as jobs:
        job = jobs.enter_context(Job(tmp_path / "a", nodes.address, SLOW | {"variant": "helper:scaled"}, **settings))
        assert job.wait_until_training(2)["source"] == "new"
        helper.write_text(HELPER.replace("1.0", "2.0"))  # Workers that boot from now on must not notice.
        assert "saved step" in tools("save", run, "--wait", "120")
        tools("profile", run, "--steps", "1", "--rank", "1")
        assert job.wait("profile")["rank"] == 1

        # A worker is killed.
        standby = job.until(job.standby, "a standby")
        survivor = job.pid_on(other)
        job.mark()
        os.kill(job.pid_on(oldest), signal.SIGKILL)
        resumed = job.wait_until_training(2)
        assert (resumed["source"], resumed["cause"]) == ("snapshot", "crash")
        assert re.match(rf"rank \d on node {oldest[:8]} .* died$", job.wait("fault")["message"])
        assert job.pid_on(other) == survivor
        assert job.pid_on(oldest) in standby["pids"]
        assert not launches_before(job, resumed)

        # A node joins.
        before = set(job.workers["pids"])
        job.mark()
        newcomer = nodes.add_node()
        resumed = job.wait_until_training(3)
        assert (resumed["source"], resumed["cause"], resumed["redone"]) == ("snapshot", "growth", 0)
        assert [event["nodes"] for event in job.events("launch", standby=False)] == [[newcomer]]
        assert before < set(job.workers["pids"])

        # It is given short notice.
        job.wait("launch", nodes=[newcomer], standby=True)
        job.mark()
        nodes.drain(newcomer, 10)
        resumed = job.wait_until_training(2)
        assert (resumed["cause"], resumed["redone"]) == ("node leaving", 0)
        assert set(job.workers["pids"]) == before
        assert not launches_before(job, resumed)
        assert not job.events("fault")

        # A worker is frozen.
        tools("scale", run, "1:2")
        assert job.wait("scale")["min_workers"] == 1
        job.until(job.standby, "a standby")
        job.mark()
        frozen = psutil.Process(job.pid_on(oldest))
        frozen.suspend()
        resumed = job.wait_until_training(2)
        assert (resumed["source"], resumed["cause"]) == ("snapshot", "hang")
        [fault] = job.events("fault")
        assert (fault["node"], "is frozen" in fault["message"]) == (oldest, True)
        assert job.pid_on(other) == survivor
        wait_for(lambda: not frozen.is_running(), "the frozen worker's end")

        # A node is lost.
        job.wait_for_replicas()
        job.mark()
        nodes.kill_node(oldest)
        resumed = job.wait_until_training(1)
        assert (resumed["source"], resumed["cause"]) == ("snapshot", "node lost")
        assert job.workers["pids"] == [survivor]
        assert not launches_before(job, resumed)

        # The job is submitted again.
        second = jobs.enter_context(Job(tmp_path / "b", nodes.address, SLOW, standby=False, **settings))
        assert job.finish() == 4, job.output
        nodes.add_node()
        step = job.events("step")[-1]["step"]
        assert second.wait_until_training(2)["message"] == f"resumed step {step}, saved by 1 worker, on 2"

        # With the minimum gone, the lost rank's shards are saved from their copy.
        second.wait_for_replicas()
        nodes.kill_node(other)
        assert "room for 1 of 2 workers" in second.wait("waiting")["message"]
        saved = second.wait("checkpoint")
        assert "from the snapshot" in saved["message"]
        assert saved["step"] > step
        assert job_processes()
    assert_nothing_is_left(nodes)  # although the driver was killed

    assert job.noise + second.noise == []
    assert SECRET_KEY not in job.output + second.output
    with mock.patch.dict(os.environ, credentials):
        assert workload.differing(run, workload.undisturbed(saved["step"])) == []
        storage = Storage(run)
        assert not any(SECRET_KEY.encode() in storage.get(name) for name in storage.list())


@pytest.mark.long
def test_a_hang_is_named_and_a_newer_driver_takes_over_from_a_frozen_one(nodes, tmp_path):
    resize(nodes, 2)
    run, trigger = str(tmp_path / "run"), tmp_path / "hang"
    recipe = SLOW | {"hang_if": str(trigger)}
    settings = {"run": run, "workers": 2, "snapshot_every": 0, "checkpoint_every": "2s", "keep": 2, "standby": False}

    in_process.fit(steps=2, **settings)  # The run begins and ends without Ray.
    with Job(tmp_path / "old", nodes.address, recipe, steps=ENDLESS, hang_timeout=4, **settings) as old:
        assert old.wait("resume")["step"] == 2
        old.until(lambda: len(old.events("checkpoint")) >= 3, "three timed saves")
        trigger.touch()
        fault = old.wait("fault")
        assert fault["message"].startswith("rank 1 ")
        assert "in after_step" in fault["message"]

        # The newest checkpoint is damaged, so the newer driver falls back on the one before.
        *_, good, newest = wait_for(lambda: len(found := RunLog(Storage(run)).commits) == 2 and found, "retention")
        next((tmp_path / "run" / newest.directory).glob("*.distcp")).unlink()
        old.process.send_signal(signal.SIGSTOP)  # and holds the whole cluster
        with Job(tmp_path / "new", nodes.address, steps=newest.step + 3, **settings) as new:
            assert new.finish() == 0, new.output
            old.process.send_signal(signal.SIGCONT)
            assert old.finish() == 4, old.output
            assert "took over" in old.output
            assert f"step {newest.step} is damaged" in new.output
            assert new.wait("resume")["step"] == good.step
    assert [commit.step for commit in RunLog(Storage(run)).damaged] == [newest.step]
    assert in_process.of_kind(in_process.fit(steps=newest.step + 5, **settings), "resume") == [newest.step + 3]
    assert workload.differing(run, workload.undisturbed(newest.step + 5)) == []


@pytest.mark.long
def test_a_bug_in_the_recipe_ends_the_job_with_its_traceback_and_the_work_saved(nodes, tmp_path):
    resize(nodes, 1)
    run = str(tmp_path / "run")
    with Job(tmp_path, nodes.address, SLOW | {"fail_at": 6}, run=run, steps=10, snapshot_every=2) as job:
        assert job.finish() == 1
        assert len(job.events("fault")) == 2
        assert "[rank 0] about to fail" in job.output
        assert job.output.count("Traceback") == job.output.count("raise ZeroDivisionError") == 1
        assert "elastic_fsdp/" not in job.output
    assert RunLog(Storage(run)).latest.step == 4


@pytest.mark.parametrize(
    ("workers", "bug"), [(1, {"fail_at": 1}), pytest.param(2, {"width": -1}, marks=pytest.mark.long)]
)
def test_a_first_step_that_fails_ends_the_job_after_one_boot(nodes, tmp_path, workers, bug):
    resize(nodes, workers)
    with Job(tmp_path, nodes.address, bug, run=str(tmp_path / "run"), steps=10, workers=workers) as job:
        assert job.finish() == 1
        assert sum(event["workers"] for event in job.events("launch")) == workers
        assert job.output.count("Traceback") == 1
        assert "--in-process" in job.output


@pytest.mark.long
def test_steps_without_a_finite_loss_are_rolled_back_and_their_data_left_out(nodes, tmp_path):
    resize(nodes, 1)
    run, batch = str(tmp_path / "run"), workload.SETTINGS["global_batch"]
    recipe = {"poisoned": (5 * batch, 11 * batch)}
    with Job(tmp_path, nodes.address, recipe, run=run, steps=14, shuffle=False, checkpoint_every=4, keep=1) as job:
        assert job.finish() == 0, job.output
        assert job.wait("rollback")["step"] == 4
        # Five steps' data is left out, which leaves one poisoned step to be skipped.
        assert [event["step"] for event in job.events("step", skipped=True)] == [6, 7, 8, 9, 10, 6]
    assert all(tensor.isfinite().all() for tensor in load_full(run)["model"].values())


@pytest.fixture
def one_large_node(nodes):
    resize(nodes, 0)
    nodes.add_node(cpus=2)
    yield nodes
    resize(nodes, 0)


@pytest.mark.long
def test_factories_may_call_collectives_on_a_node_with_two_workers(one_large_node, tmp_path):
    nodes = one_large_node
    run = str(tmp_path / "run")
    recipe = SLOW | {"variant": "tests.support.variants:downloading"}
    settings = {"run": run, "steps": ENDLESS, "workers": 2, "environment": {"DOWNLOADS": str(tmp_path)}}
    with Job(tmp_path, nodes.address, recipe, **settings) as job:
        job.wait_until_training(2)
        standby = job.until(job.standby, "a standby")
        job.mark()
        os.kill(job.workers["pids"][1], signal.SIGKILL)
        resumed = job.wait_until_training(2)
        assert (resumed["source"], resumed["cause"]) == ("snapshot", "crash")
        assert [event["message"][:6] for event in job.events("fault")] == ["rank 1"]
        assert job.workers["pids"] == standby["pids"]  # Ray Train ends a dead worker's whole group.

        job.mark()
        tool("scale", run, "1:1")
        resumed = job.wait_until_training(1)
        assert (resumed["source"], resumed["cause"]) == ("snapshot", "scale")
        assert resumed["step"] == job.events("step", workers=2, ever=True)[-1]["step"]
        assert job.workers["pids"] == standby["pids"][:1]
        assert (tmp_path / "data").read_text() == (tmp_path / "model").read_text() == "1"
        wait_for(lambda: len(job_processes("Slot")) == 1, "the other slot to be given back")

        tool("stop", run)
        assert job.finish() == 3
        step = job.events("step")[-1]["step"]
        assert f"with step {step} saved" in job.output
        assert not job.events("fault")
        assert job.noise == []
    assert_nothing_is_left(nodes)
    assert workload.differing(run, workload.undisturbed(step)) == []
