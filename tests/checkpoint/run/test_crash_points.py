"""The commit protocol, interrupted just before and just after each of its storage calls."""

import itertools
import os
import random
from contextlib import suppress

import pytest

from elastic_fsdp.checkpoint.full import load_full
from elastic_fsdp.checkpoint.run.attempts import list_attempts
from elastic_fsdp.checkpoint.run.gc import collect, find_garbage
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.repair import audit
from elastic_fsdp.checkpoint.run.retention import expired
from elastic_fsdp.errors import CheckpointError, TakenOver
from elastic_fsdp.storage import Storage
from elastic_fsdp.storage.local import LocalBackend
from tests.support import runs


class Crash(BaseException):
    pass


class Interruption:
    """Runs `action` at the `point`th edge of a storage call. After a crash, every later call crashes too."""

    def __init__(self, monkeypatch):
        self.arm(None, None)
        # No machine loses power here, and syncing would take most of the time.
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)
        for name in ("put", "create", "get", "stat", "scan", "uploads"):
            monkeypatch.setattr(LocalBackend, name, self._wrapped(getattr(LocalBackend, name)))
        delete = self._wrapped(LocalBackend.delete)
        monkeypatch.setattr(LocalBackend, "delete", lambda me, root, names: [delete(me, root, [n]) for n in names])

    def arm(self, point, action):
        self.left, self.action, self.happened, self.dead = point, action, False, False

    def _edge(self):
        if self.dead:
            raise Crash
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.left, self.happened = None, True
                self.action()

    def _wrapped(self, method):
        def call(*arguments):
            self._edge()
            try:
                return method(*arguments)
            finally:
                # After a read, nothing has changed that the edge before the next call would not show.
                if method.__name__ in ("put", "create", "delete"):
                    self._edge()

        return call

    def crash(self):
        self.dead = True
        raise Crash


@pytest.fixture
def interruption(monkeypatch):
    return Interruption(monkeypatch)


def train(log, saves, acknowledged):
    """What a driver does, one failed save included."""
    log.claim()
    start = commit.step if (commit := log.resume_point()) else 0
    for step in range(start + 1, start + 1 + saves):
        if step == 2:
            log.discard(runs.published(log.storage, step)["directory"])
        acknowledged.append(runs.save(log, step))
        log.retire(expired(log.commits, keep=1))


def clean(run, force=False):
    log = RunLog(Storage(run))
    collect(log, find_garbage(log, force=force))


def check(run, acknowledged):
    """No acknowledged commit is lost, and every live checkpoint holds what was saved."""
    log = RunLog(Storage(run))
    if acknowledged:
        assert log.resume_point().step >= max(commit.step for commit in acknowledged)
    for commit in log.commits:
        assert load_full(run, commit.step)["model"]["weight"].equal(runs.weights_at(commit.step))
    assert audit(log.storage) == []
    return log


def each_point(tmp_path, interruption):
    for point in itertools.count():
        yield point, tmp_path / str(point)
        if not interruption.reached:
            assert point > 50
            return


def interrupted(interruption, point, action, job):
    interruption.arm(point, action)
    try:
        job()
    finally:
        interruption.reached = interruption.happened
        interruption.arm(None, None)


def test_a_crash_anywhere_leaves_the_last_commit_and_a_successor_tidies_up(tmp_path, interruption):
    def job(run, acknowledged):
        log = RunLog(Storage(run))
        train(log, 2, acknowledged)
        runs.published(log.storage, 3)
        log.release("stopped")
        clean(run)

    for point, run in each_point(tmp_path, interruption):
        acknowledged = []
        with suppress(Crash):
            interrupted(interruption, point, interruption.crash, lambda: job(run, acknowledged))  # noqa: B023
        check(run, acknowledged)
        successor = RunLog(Storage(run))
        train(successor, 1, acknowledged)
        successor.release("finished")
        clean(run)
        assert list(list_attempts(Storage(run))) == [check(run, acknowledged).latest.directory]


def test_a_driver_frozen_anywhere_does_no_harm_when_it_wakes_after_a_takeover(tmp_path, interruption):
    for point, run in each_point(tmp_path, interruption):
        take_over_at(point, run, interruption)


def take_over_at(point, run, interruption):
    frozen, other, acknowledged, seen = RunLog(Storage(run)), RunLog(Storage(run)), [], {}

    def take_over():
        seen["claimed"] = RunLog(Storage(run)).summary.length > 0
        train(other, random.Random(point).choice([0, 0, 1, 2]), acknowledged)
        seen["log"] = other.summary.model_copy(deep=True)

    with suppress(TakenOver):
        interrupted(interruption, point, take_over, lambda: train(frozen, 2, acknowledged))
    log = check(run, acknowledged)
    if seen:
        fenced = frozen if seen["claimed"] else other
        with pytest.raises(TakenOver):
            runs.save(fenced, 99)
        assert not seen["claimed"] or log.summary == seen["log"]


def test_a_forced_gc_at_any_moment_costs_a_save_at_most(tmp_path, interruption):
    for point, run in each_point(tmp_path, interruption):
        log, acknowledged = RunLog(Storage(run)), []
        try:
            interrupted(interruption, point, lambda: clean(run, True), lambda: train(log, 2, acknowledged))  # noqa: B023
        except CheckpointError as error:
            assert "discarded before it was committed" in str(error)
        check(run, acknowledged)
        assert runs.save(log, 5) == check(run, acknowledged).latest
