import json
import math
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from elastic_fsdp.checkpoint.run import records, replay
from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.errors import (
    CheckpointDamaged,
    CheckpointError,
    StorageError,
    StorageUnavailable,
    TakenOver,
)
from elastic_fsdp.storage import Storage

SHARD = "00000-0000.distcp"


def driver(location, **settings):
    log = RunLog(location if isinstance(location, Storage) else Storage(location))
    log.claim(settings)
    return log


def attempt(storage, step):
    directory = new_directory(step)
    for name in (SHARD, "manifest.json"):
        storage.put(f"{directory}/{name}", [b"bytes"])
    return {
        "step": step,
        "directory": directory,
        "checksum": "c",
        "world_size": 2,
        "nbytes": 5,
        "metrics": {},
    }


def save(log, step, **metrics):
    return log.commit(**attempt(log.storage, step) | {"metrics": metrics})


def stored_steps(location):
    return sorted({int(name.split("-")[1]) for name in Storage(location).list("checkpoints/")})


class LosesReplies(Storage):
    lose = False

    def create(self, name, data):
        created = super().create(name, data)
        if self.lose and records.record_number(name) is not None:
            self.lose = False
            raise StorageUnavailable("the reply was lost")
        return created


def test_another_reader_sees_the_commits_in_order(location):
    log = driver(location)
    commits = [save(log, 10, loss=2.5), save(log, 20, **{"eval/a b é": 1e-300})]
    reader = RunLog(Storage(location))
    assert reader.commits == commits == pickle.loads(pickle.dumps(commits))
    assert reader.resume_point() == reader.latest == commits[-1]
    assert sorted(Storage(location).list("log/0")) == [f"log/0000000{n}.json" for n in range(3)]


def test_metrics_that_are_not_finite_are_stored_as_standard_json(tmp_path):
    save(driver(tmp_path), 1, a=math.nan, b=-math.inf)
    json.loads((tmp_path / "log/00000001.json").read_text(), parse_constant=pytest.fail)
    metrics = RunLog(Storage(tmp_path)).latest.metrics
    assert math.isnan(metrics["a"]) and metrics["b"] == -math.inf


def test_reading_a_new_run_writes_nothing(location):
    assert RunLog(Storage(location)).resume_point() is None
    assert Storage(location).list() == {}


def test_an_old_driver_commits_and_deletes_nothing_after_a_new_claim(location):
    old = driver(location)
    first, second = save(old, 1), save(old, 2)
    pending = attempt(old.storage, 3)
    new = driver(location)
    actions = [
        lambda: old.commit(**pending),
        lambda: old.retire([first]),
        lambda: old.discard(pending["directory"]),
        lambda: old.mark_damaged(second, "no"),
        lambda: old.rewind(first),
        old.check,
    ]
    for action in actions:
        with pytest.raises(TakenOver, match=r"a newer driver on .* took over"):
            action()
    old.release("failed")
    new.check()
    assert new.commits == [first, second] and new.state.driven
    assert stored_steps(location) == [1, 2, 3]


def test_of_drivers_that_claim_at_once_exactly_one_is_left(location):
    with ThreadPoolExecutor(4) as pool:
        logs = list(pool.map(driver, [location] * 4))
        outcomes = [pool.submit(save, log, 1).exception() for log in logs]
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType", *["TakenOver"] * 3]


def test_a_call_whose_reply_was_lost_takes_effect_once(tmp_path):
    storage = LosesReplies(tmp_path)
    log = RunLog(storage)
    first, second = attempt(Storage(tmp_path / "elsewhere"), 1), attempt(Storage(tmp_path / "elsewhere"), 2)
    actions = [
        log.claim,
        lambda: log.commit(**first),
        lambda: log.commit(**second),
        lambda: log.rewind(log.commits[0]),
        lambda: log.release("finished"),
    ]
    for number, action in enumerate(actions):
        storage.lose = True
        with pytest.raises(StorageUnavailable):
            action()
        action()
        assert len(storage.list("log/0")) == number + 1


def test_discarding_an_attempt_whose_commit_went_through_keeps_it(tmp_path):
    log = driver(LosesReplies(tmp_path))
    pending = attempt(log.storage, 1)
    log.storage.lose = True
    with pytest.raises(StorageUnavailable):
        log.commit(**pending)
    log.discard(pending["directory"])
    assert log.latest.step == 1 and stored_steps(tmp_path) == [1]


def test_a_discarded_attempt_cannot_be_committed(tmp_path):
    log = driver(tmp_path)
    for discarding in (log, RunLog(Storage(tmp_path))):
        pending = attempt(log.storage, 1)
        discarding.discard(pending["directory"])
        save(log, 2)
        with pytest.raises(CheckpointError, match="discarded before it was committed"):
            log.commit(**pending)
    assert stored_steps(tmp_path) == [2]


def test_a_store_without_create_only_writes_is_refused(tmp_path):
    class Overwrites(Storage):
        def create(self, name, data):
            self.put(name, [data])
            return True

    with pytest.raises(StorageError, match="If-None-Match"):
        driver(Overwrites(tmp_path))
    assert Storage(tmp_path).list("log/0") == {}


def test_the_next_driver_finishes_an_interrupted_retirement(tmp_path, monkeypatch):
    log = driver(tmp_path)
    first, _ = save(log, 1), save(log, 2)
    monkeypatch.setattr(log.storage, "delete", lambda names: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        log.retire([first])
    successor = driver(tmp_path)
    assert [commit.step for commit in successor.commits] == [2] and stored_steps(tmp_path) == [1, 2]
    successor.retire([])
    successor.release("finished")
    assert stored_steps(tmp_path) == [2] and RunLog(Storage(tmp_path)).state.undeleted == []


def test_retiring_leaves_the_last_good_checkpoint_damaged_ones_and_other_peoples_files(tmp_path):
    log = driver(tmp_path)
    commits = [save(log, step) for step in (1, 2, 3)]
    (tmp_path / commits[0].directory / "notes.txt").write_text("mine")
    RunLog(Storage(tmp_path)).mark_damaged(commits[2], "a flipped bit")
    log.retire(commits)
    assert log.commits == [commits[1]] and log.damaged == [commits[2]]
    assert list(log.storage.list(commits[0].directory)) == [f"{commits[0].directory}/notes.txt"]
    assert len(log.storage.list("checkpoints/")) == 5


def test_a_later_commit_may_repeat_or_precede_the_step_of_a_damaged_one(tmp_path):
    log = driver(tmp_path)
    log.mark_damaged(save(log, 20), "cut short")
    later = [save(log, 15), save(log, 20)]
    assert RunLog(Storage(tmp_path)).commits == later


def test_a_run_with_no_good_checkpoint_left_does_not_start_again(tmp_path):
    log = driver(tmp_path)
    log.mark_damaged(save(log, 20), "a flipped bit\x1b[2J")
    with pytest.raises(CheckpointDamaged, match=r"(?s)will not start again.*step-00000020.*a flipped bit \[2J"):
        driver(tmp_path).resume_point()


def test_a_stop_request_binds_only_the_current_driver(location):
    assert not RunLog(Storage(location)).request_stop()
    first = driver(location)
    assert RunLog(Storage(location)).request_stop()
    first.check()
    assert first.stop_requested and save(first, 1)
    second = driver(location)
    second.check()
    assert not second.stop_requested
    second.release("finished")
    assert not RunLog(Storage(location)).request_stop()


def test_a_drivers_own_rewind_sets_later_checkpoints_aside_and_keeps_its_claim(tmp_path):
    log = driver(tmp_path)
    first, second, third = (save(log, step) for step in (1, 2, 3))
    assert log.rewind(first) == [second, third]
    again = save(log, 2)
    assert log.commits == [first, again] and stored_steps(tmp_path) == [1, 2, 3]


def test_keep_every_pins_a_commit(tmp_path):
    log = driver(tmp_path, keep_every=10)
    assert [save(log, step).pinned for step in (5, 10)] == [False, True]


def test_a_moved_run_carries_on(tmp_path):
    commit = save(driver(tmp_path / "old"), 1)
    assert not any(b"old" in path.read_bytes() for path in (tmp_path / "old").rglob("*.json"))
    moved = shutil.move(tmp_path / "old", tmp_path / "größere Läufe" / "run 1")
    assert driver(moved).resume_point() == commit


@pytest.mark.parametrize("directory", ["../other", "/etc", "checkpoints/step-00000001-a/..", "checkpoints", "log"])
def test_only_an_attempts_name_can_be_committed_or_discarded(tmp_path, directory):
    log = driver(tmp_path)
    with pytest.raises(CheckpointError, match="not the name of an attempt"):
        log.discard(directory)
    with pytest.raises(CheckpointError, match="not the name of an attempt"):
        log.commit(**attempt(log.storage, 1) | {"directory": directory})


def test_a_record_that_could_not_be_read_back_is_not_written(tmp_path):
    log = driver(tmp_path)
    with pytest.raises(CheckpointError, match="cannot log a commit"):
        log.commit(**attempt(log.storage, 1) | {"nbytes": -1})
    assert RunLog(Storage(tmp_path)).summary.length == 1


def test_opening_a_long_log_reads_only_its_end(tmp_path, monkeypatch):
    log = driver(tmp_path)
    # Only the names of the old records matter, which is the point.
    for number in range(1, 100_000, 100):
        Path(tmp_path, records.record_name(number)).touch()
    log.summary.length = 100_000
    commit = save(log, 7)
    storage, requests = Storage(tmp_path), []
    for method in ("get", "list"):
        original = getattr(storage, method)
        monkeypatch.setattr(storage, method, lambda *a, f=original, **k: requests.append(f(*a, **k)) or requests[-1])
    assert RunLog(storage).latest == commit
    assert len(requests) == 3 and requests[-1] == {}


@pytest.mark.parametrize("summary", ["missing", "damaged", "stale"])
def test_the_records_stand_in_for_the_summary(location, summary):
    log = driver(location)
    stale = log.storage.get(replay.SUMMARY)
    commits = [save(log, step) for step in (1, 2, 3)]
    log.retire(commits[:1])
    if summary == "missing":
        log.storage.delete([replay.SUMMARY])
    else:
        log.storage.put(replay.SUMMARY, [stale if summary == "stale" else stale[:-9]])
    assert RunLog(Storage(location)).summary == log.summary
