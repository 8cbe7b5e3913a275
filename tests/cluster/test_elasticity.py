"""Real jobs on a cluster of several nodes. Starting workers is slow, so each job goes through many things."""

import os
import signal
import subprocess
import sys

import pytest

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage
from tests.support import in_process, workload
from tests.support.cluster import cluster, job_processes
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


def test_a_job_follows_the_cluster_and_ends_with_the_weights_of_an_undisturbed_run(nodes, s3_server, tmp_path):
    resize(nodes, 2)  # they have no credentials
    run = s3_server.new_bucket() + "/my run é"
    settings = {"run": run, "steps": ENDLESS, "workers": (2, 3), "environment": s3_server.environment}

    with Job(tmp_path / "first", nodes.address, SLOW, hang_timeout=8, **settings) as job:
        assert job.wait_until_training(2)["source"] == "new"

        job.until(job.standby, "a standby")
        job.mark()
        os.kill(job.workers["pids"][0], signal.SIGKILL)
        resumed = job.wait_until_training(2)
        assert (resumed["source"], resumed["cause"]) == ("snapshot", "crash")
        assert "rank 0" in job.wait("fault")["message"]
        assert "raylet" not in job.output
        assert not job.events("boot", standby=False)

        job.mark()
        newcomer = nodes.add_node()
        resumed = job.wait_until_training(3)
        assert (resumed["source"], resumed["cause"], resumed["redone"]) == ("snapshot", "growth", 0)

        job.mark()
        nodes.drain(newcomer, 12)
        resumed = job.wait_until_training(2)
        assert (resumed["cause"], resumed["redone"]) == ("node leaving", 0)

        # With the minimum gone, the lost rank's shards are saved from their copy.
        job.until(lambda: job.events("snapshot")[-1]["step"] > resumed["step"] + 1, "a new snapshot")
        job.mark()
        nodes.kill_node(job.workers["nodes"][0])
        assert "room for 1 of 2 workers" in job.wait("waiting")["message"]
        saved = job.wait("checkpoint")
        assert "from the snapshot" in saved["message"]
        assert saved["step"] > resumed["step"]

        assert job_processes()
        job.process.kill()
        wait_for(lambda: not job_processes(), lambda: f"these to end: {job_processes()}")

    resize(nodes, 3)
    with Job(tmp_path / "second", nodes.address, SLOW, standby=False, **settings) as second:
        assert second.wait_until_training(3)["message"] == f"resumed step {saved['step']}, saved by 2 workers, on 3"
        subprocess.run(
            [sys.executable, "-m", "elastic_fsdp.cli", "stop", run], env=os.environ | s3_server.environment, check=True
        )
        assert second.finish() == 3
        step = second.events("step")[-1]["step"]
        assert f"with step {step} saved" in second.output

    assert SECRET_KEY not in job.output + second.output
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.environment.items():
            patch.setenv(name, value)
        assert workload.differing(run, workload.undisturbed(step)) == []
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
        assert len(job.events("boot")) == 1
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
