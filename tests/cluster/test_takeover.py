"""A new job lets the one that holds the run save first. Both train in-process."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.cluster.driver import takeover
from elastic_fsdp.errors import ConfigError, TakenOver
from elastic_fsdp.observe.event_writer import EventWriter, summary_name
from elastic_fsdp.observe.events import Event
from elastic_fsdp.storage import Storage
from tests.support import runs
from tests.support.cluster import ROOT
from tests.support.in_process import fit, of_kind


@pytest.fixture
def run(tmp_path):
    return str(tmp_path / "run")


@contextmanager
def training_elsewhere(run, events):
    config = {"run": run, "steps": 10**6, "in_process": True, "device": "cpu"}
    arguments = {"prelude": None, "events": str(events), "config": config, "recipe": {"pause": 0.1}}
    command = [sys.executable, "-m", "tests.support.workload", json.dumps(arguments)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as job:
        try:
            while not (events.exists() and '"kind": "step"' in events.read_text()):
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.05)
            yield job
        finally:
            job.kill()


def silent_driver(run, age=0.0):
    """The claim and the summary of a driver that was last heard `age` seconds ago."""
    log = runs.claim(run)
    events = EventWriter(log.storage, log.driver, log.summary.length)
    events(Event("start", time.time(), "", {"step": 0, "config": {}}))
    events.close(60)
    name = summary_name(events.name)
    log.storage.put(name, [json.dumps(json.loads(log.storage.get(name)) | {"time": time.time() - age}).encode()])
    return log


def is_waiting(event):
    return "Waiting for it to save" in event.message


def test_resubmitting_loses_no_steps(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(takeover, "SILENCE_SECONDS", 60.0)  # for a busy machine
    states = []

    def watch(event, trainer):
        if is_waiting(event):
            capsys.readouterr()
            main(["status", run, "--json"])
            states.append(json.loads(capsys.readouterr().out)["state"])
        if event.kind == "step":
            trainer.stop()

    with training_elsewhere(run, tmp_path / "events") as old:
        with pytest.raises(ConfigError):
            fit(run, steps=10**6, eval_every=1)
        assert not RunLog(Storage(run)).state.driver.stop_requested
        events = fit(run, on_event=watch, steps=10**6)
        message = old.communicate(timeout=60)[1]
    old_events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    last = max(event["step"] for event in old_events if event["kind"] == "step")
    assert (old.returncode, old_events[-1]["outcome"], states) == (4, "taken over", ["running"])
    assert f"stopped with step {last} saved" in message
    assert of_kind(events, "resume") == [last]


def test_the_plan_follows_the_checkpoint_that_the_predecessor_wrote(run):
    fit(run, steps=4, checkpoint_every=2)
    early, last = RunLog(Storage(run)).commits
    RunLog(Storage(run)).rewind(early)
    old = silent_driver(run)

    def finish(event, trainer):
        if is_waiting(event):
            old.rewind(last)
            old.release("finished")

    events = fit(run, on_event=finish, steps=4)
    assert "has already reached step 4" in events[-1].message
    assert RunLog(Storage(run)).state.driver.id == old.driver


@pytest.mark.parametrize(
    ("age", "limit", "message"),
    [(3600, None, None), (0, "SILENCE_SECONDS", "gives no sign of life"), (0, "SAVE_TIMEOUT", "has not ended within")],
)
def test_a_predecessor_that_does_not_end_is_fenced(run, monkeypatch, age, limit, message):
    old = silent_driver(run, age)
    if limit:
        monkeypatch.setattr(takeover, limit, 1.0)
    log, said = RunLog(Storage(run)), []
    takeover.let_predecessor_save(log, None, said.append, threading.Event())
    assert message in said[-1] if message else said == []
    monkeypatch.setattr(takeover, "SILENCE_SECONDS", 0.0)
    assert of_kind(fit(run, steps=1), "end", "outcome") == ["finished"]
    with pytest.raises(TakenOver):
        old.check()


def test_a_signal_ends_the_wait_and_leaves_the_run_to_the_predecessor(run):
    old = silent_driver(run)
    events = fit(run, on_event=lambda event, _: is_waiting(event) and signal.raise_signal(signal.SIGTERM), steps=1)
    old.check()
    assert old.stop_requested and of_kind(events, "start") == []
