"""`save`, `scale` and `profile`, against a real committer."""

import io
import itertools
import subprocess
import sys
import threading
import time
import zipfile
from multiprocessing.pool import ThreadPool

import pytest

from elastic_fsdp import Config
from elastic_fsdp.checkpoint.run import records
from elastic_fsdp.checkpoint.run.log import RunLog, append
from elastic_fsdp.checkpoint.run.requests import ProfileRequest, SaveRequest, ScaleRequest, Terms, profile_name
from elastic_fsdp.cli import main
from elastic_fsdp.cluster.driver.state.committer import Committer
from elastic_fsdp.storage import Storage
from tests.support import runs
from tests.support.cluster import ROOT


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        return "".join(capsys.readouterr())

    return run


def claim(location, room=None, **settings):
    return runs.claim(location, **Terms.of(Config(run=location, steps=100, **settings), room).as_settings())


def test_the_driver_gets_each_request_once_and_a_later_driver_none(location, cli):
    log = claim(location)
    cli("save", location)
    cli("scale", location, "2:8")
    runs.save(log, 1)  # A writer that loses its number reads the requests on its way.
    thread = ThreadPool(1)
    committer = Committer(log, Config(run=location, steps=100), {}, print, thread)
    cli("scale", location, "3")
    append(log.storage, *unknown_request(location), None, [])
    cli("profile", location, "--steps", "2", "--rank", "1")
    committer.poll(0.0)
    thread.apply(lambda: None)  # It does its jobs in order.
    assert committer.take_requests() == [
        SaveRequest(),
        ScaleRequest(workers=(2, 8)),
        ScaleRequest(workers=(3, 3)),
        ProfileRequest(steps=2, rank=1),
    ]
    assert committer.take_requests() == []

    cli("save", location)
    later = claim(location)
    later.check()
    assert not later.requests and not later.request(log.driver, SaveRequest())
    committer.close("taken over", 60)


def unknown_request(location):
    return RunLog(Storage(location)).summary, records.Retirement(directories=[], request={"kind": "dance"})


def test_requests_leave_the_state_as_it_was(tmp_path, cli):
    log = claim(tmp_path)
    before = log.state.model_copy(deep=True)
    cli("save", tmp_path)
    cli("profile", tmp_path)
    assert RunLog(log.storage).state == before


def test_wait_returns_with_the_checkpoint_or_the_trace_or_the_jobs_end(tmp_path, cli):
    log = claim(tmp_path)
    runs.save(log, 1)
    log.storage.put(profile_name(1, 0), [b"an earlier trace"])

    def drive():
        answers = [
            lambda: runs.save(log, 2),
            lambda: [log.storage.put(profile_name(3, rank), [b"trace"]) for rank in (10, 0)],
            lambda: None,
            lambda: log.release("failed"),
        ]
        for answer in answers:
            while not log.requests:
                time.sleep(0.01)
                log.check()
            log.requests.popleft()
            answer()

    threading.Thread(target=drive, daemon=True).start()
    assert f"saved step 2: {tmp_path}/checkpoints/step-00000002" in cli("save", tmp_path, "--wait", 60)
    printed = cli("profile", tmp_path, "--wait", 60).splitlines()
    assert printed[-1] == f"{tmp_path}/profiles/step-00000003-rank-0.json.gz"
    assert "The request stands" in cli("save", tmp_path, "--wait", 0, status=1)
    assert "has ended (failed) with no new checkpoint" in cli("save", tmp_path, "--wait", 60, status=1)


@pytest.mark.parametrize(
    ("settings", "command", "message"),
    [
        ({}, ["scale", "many"], "give a number such as 4"),
        ({}, ["scale", "8:2"], "write 2:8"),
        ({}, ["scale", "0:2"], "at least 1 worker"),
        ({}, ["scale", "1:99999999999"], "at most 65536"),
        ({"workers": 6, "worker_multiple": 3, "shard_size": 2}, ["scale", "7:11"], "include a multiple of 6"),
        ({"workers": 2, "shard_size": 2, "exact": True}, ["scale", "2:4"], "exact set"),
        ({"room": 3, "workers": 2, "worker_multiple": 2}, ["scale", "3:8"], "need 4 workers"),
        ({"room": 1}, ["profile", "--rank", "1"], "has 1 worker"),
        ({}, ["profile", "--steps", "0"], "1 or more"),
    ],
)
def test_what_the_job_cannot_do_is_refused_before_anything_is_written(tmp_path, cli, settings, command, message):
    claim(tmp_path, **settings)
    before = runs.contents(tmp_path)
    assert message in cli(command[0], tmp_path, *command[1:], status=2)
    assert runs.contents(tmp_path) == before


def test_a_job_that_has_ended_or_died_or_takes_no_requests_is_not_asked(tmp_path, cli, monkeypatch):
    claim(tmp_path / "ended").release("stopped")
    runs.claim(tmp_path / "older")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now - 3600)  # noqa: B008
        claim(tmp_path / "dead")
    before = runs.contents(tmp_path)
    messages = {"ended": "no job is running", "older": "runs a release", "dead": "is dead"}
    for (name, message), command in itertools.product(messages.items(), (["save"], ["scale", "1"], ["profile"])):
        assert message in cli(command[0], tmp_path / name, *command[1:], status=1)
    assert runs.contents(tmp_path) == before


def test_release_420819b_reads_past_requests_and_obeys_a_successor(tmp_path, cli):
    archive = subprocess.run(
        ["git", "archive", "--format=zip", "420819b", "elastic_fsdp"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks commit 420819b")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(tmp_path)
    run = tmp_path / "run"
    log = claim(run)
    cli("scale", run, "1:2")
    RunLog(log.storage).request_hand_over(log.driver)
    (run / "summary.json").unlink()  # so that it reads every record
    script = """
from elastic_fsdp.checkpoint.log import RunLog
from elastic_fsdp.storage import Storage
log = RunLog(Storage("run"))
assert log.summary.length == 3 and log.state.driver.stop_requested
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
