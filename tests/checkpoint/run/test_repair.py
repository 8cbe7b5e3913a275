import shutil

import pytest

from elastic_fsdp.checkpoint import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import record_name
from elastic_fsdp.checkpoint.run.repair import audit, repair
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, TakenOver
from elastic_fsdp.storage import Storage
from tests.support import runs

LENGTH = 6  # a claim, three commits, a retirement and a commit


def three_checkpoints(location):
    log = runs.claim(location)
    for step in (10, 20, 30):
        runs.save(log, step)
    log.retire(log.commits[:1])
    runs.save(log, 40, metrics={"loss": 1.5})
    return log


def harm(storage, number, how):
    name = record_name(number)
    if how == "deleted":
        storage.delete([name])
    else:
        storage.put(name, [storage.get(name).replace(b'"time":1', b'"time":2', 1)])


def assert_carries_on(location):
    log = runs.claim(location)
    assert [commit.step for commit in log.commits] == [20, 30, 40]
    assert log.latest.metrics == {"loss": 1.5}
    assert load_full(location)["model"]["weight"].equal(runs.weights_at(40))
    runs.save(log, 50)
    assert audit(log.storage) == []
    log.storage.delete(["summary.json"])
    assert RunLog(Storage(location)).commits == log.commits


@pytest.mark.parametrize("how", ["deleted", "changed"])
def test_the_loss_of_the_newest_record_is_noticed_and_repaired_exactly(location, how):
    driver = three_checkpoints(location)
    harm(driver.storage, LENGTH - 1, how)
    with pytest.raises(CheckpointError, match=r"log/00000005.json (is missing|does not match).*elastic-fsdp repair"):
        runs.claim(location)
    assert repair(driver.storage).exact
    driver.check()
    assert_carries_on(location)


@pytest.mark.parametrize("how", ["deleted", "changed"])
@pytest.mark.parametrize("number", range(LENGTH - 1))
def test_an_older_record_is_named_by_the_audit_but_blocks_nothing(tmp_path, number, how):
    storage = three_checkpoints(tmp_path).storage
    harm(storage, number, how)
    assert [fault.split()[0] for fault in audit(storage)] == [record_name(number)]
    assert RunLog(storage).latest.step == 40
    assert repair(storage).exact
    assert_carries_on(tmp_path)


@pytest.mark.parametrize(("number", "how"), [*((n, "deleted") for n in range(LENGTH - 1)), (LENGTH - 1, "changed")])
def test_without_a_summary_the_directories_make_up_for_a_lost_record(tmp_path, number, how):
    driver = three_checkpoints(tmp_path)
    harm(driver.storage, number, how)
    driver.storage.delete(["summary.json"])
    with pytest.raises(CheckpointError, match=record_name(number)):
        runs.claim(tmp_path)
    before = runs.contents(tmp_path)
    assert not repair(driver.storage).exact
    assert before.items() <= runs.contents(tmp_path).items()
    with pytest.raises(TakenOver):
        driver.check()
    assert_carries_on(tmp_path)


@pytest.mark.parametrize("summary", ["kept", "lost"])
def test_a_run_whose_whole_log_is_gone_does_not_start_again(tmp_path, summary):
    storage = three_checkpoints(tmp_path).storage
    half_written = runs.published(storage, 45)["directory"]
    storage.delete([name for name in storage.list(half_written) if name.endswith(".distcp")])
    shutil.rmtree(tmp_path / "log")
    storage.delete(["summary.json"] if summary == "lost" else [])
    with pytest.raises(CheckpointError, match=r"is damaged: .* missing"):
        runs.claim(tmp_path)
    assert len(repair(storage).recovered) == (4 if summary == "lost" else 0)
    RunLog(storage).discard(half_written)
    assert_carries_on(tmp_path)


@pytest.mark.parametrize("copied", [1, LENGTH - 1])
def test_a_copy_that_stopped_inside_the_log_does_not_pass_for_a_shorter_run(tmp_path, copied):
    storage = three_checkpoints(tmp_path).storage
    storage.delete(["summary.json", *map(record_name, range(copied, LENGTH))])
    with pytest.raises(CheckpointError, match=f"{record_name(copied)} seems to be missing"):
        runs.claim(tmp_path)
    repair(storage)
    assert_carries_on(tmp_path)


def test_a_damaged_summary_is_named_and_written_again(tmp_path):
    driver = three_checkpoints(tmp_path)
    (tmp_path / "summary.json").write_text("{")
    repaired = repair(driver.storage)
    assert repaired.faults == ["summary.json is damaged"] and repaired.exact
    driver.check()
    assert_carries_on(tmp_path)


def test_a_repair_that_finds_no_whole_checkpoint_does_not_allow_a_new_start(tmp_path):
    storage = three_checkpoints(tmp_path).storage
    storage.delete(name for name in storage.list() if not name.endswith(".distcp"))
    repair(storage)
    with pytest.raises(CheckpointDamaged, match="will not start again"):
        RunLog(storage).resume_point()


def test_a_record_from_another_run_is_noticed(tmp_path):
    storage = three_checkpoints(tmp_path / "a").storage
    other = three_checkpoints(tmp_path / "b")
    other.release("finished")
    storage.put(record_name(LENGTH), [other.storage.get(record_name(LENGTH))])
    with pytest.raises(CheckpointError, match=r"00000006.json does not follow"):
        RunLog(storage).refresh()
    repair(storage)
    assert_carries_on(tmp_path / "a")


def test_a_whole_log_is_left_alone(tmp_path):
    storage = three_checkpoints(tmp_path).storage
    before = runs.contents(tmp_path)
    assert repair(storage).faults == [] and runs.contents(tmp_path) == before
