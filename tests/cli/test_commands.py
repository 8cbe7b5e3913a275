import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.attempts import list_attempts, new_directory
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.errors import TakenOver
from elastic_fsdp.storage import Storage
from tests.support import runs
from tests.support.s3 import SECRET_KEY

SHARD = "00000-0000.distcp"


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out + err

    return run


def run_with(location, *steps, **settings):
    log = runs.claim(location, **settings)
    for step in steps:
        runs.save(log, step, metrics={"loss": 1 / step, "eval/loss": abs(step - 20.0)})
    return log


def resumes_from(location):
    return RunLog(Storage(location)).resume_point().step


def test_ls_says_why_each_checkpoint_is_kept(location, cli):
    log = run_with(location, 10, 20, 30, 40, 50, keep=2, keep_every=30, keep_best="loss")
    log.mark_damaged(runs.save(log, 55, metrics={"loss": math.nan}), "a flipped bit")
    rows = cli("ls", location, "--json")["checkpoints"]
    assert {row["step"]: row["kept"] for row in rows} == {
        10: ["until the next commit"],
        20: ["best eval/loss"],
        30: ["for good"],
        40: ["recent"],
        50: ["latest"],
        55: ["damaged: a flipped bit"],
    }
    assert rows[-1]["metrics"] == {"loss": None} and load_full(rows[0]["uri"])["step"] == 10
    header, *lines = cli("ls", location).splitlines()
    assert header.split()[:4] == ["STEP", "AGE", "SIZE", "WORKERS"] and len(lines) == 6
    assert "loss=0.05 eval/loss=0" in lines[1] and lines[1].endswith(log.commits[1].directory)


def test_stored_text_cannot_drive_the_terminal(tmp_path, cli):
    runs.save(runs.claim(tmp_path), 1, metrics={"\x1b[2J[bold]": 1.0})
    assert "?[2J[bold]=1" in cli("ls", tmp_path)


def test_the_tools_that_read_no_tensors_import_neither_torch_nor_ray(tmp_path):
    run_with(tmp_path, 10, 20).release("finished")
    script = """
import sys
from elastic_fsdp.cli import main
for command in (["ls"], ["stop"], ["gc"], ["repair"], ["rewind", "--step", "10"]):
    assert main([*command, sys.argv[1]]) == 0
assert not {"torch", "ray"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("command", [["ls"], ["stop"], ["verify"], ["gc"], ["repair"], ["rewind", "--step", "1"]])
def test_a_wrong_location_gives_one_line_and_is_not_created(tmp_path, cli, command):
    (line,) = cli(*command, tmp_path / "mistyped", status=1).splitlines()
    assert line.startswith(f"error: there is no run at {tmp_path}/mistyped") and not list(tmp_path.iterdir())


def test_a_missing_bucket_is_named(bucket, cli):
    message = cli("ls", f"{bucket}-mistyped/run", status=1)
    assert "the bucket does not exist" in message and SECRET_KEY not in message


def test_stop_reaches_the_driver_and_can_wait_for_it(tmp_path, cli):
    log = run_with(tmp_path, 10)
    assert "still saving, or it is dead" in cli("stop", tmp_path, "--wait", "0", status=1)
    log = runs.claim(tmp_path)

    def drive():
        while not log.stop_requested:
            time.sleep(0.01)
            log.check()
        runs.save(log, 11)
        log.release("stopped")

    threading.Thread(target=drive, daemon=True).start()
    assert "ended (stopped); the latest checkpoint is at step 11" in cli("stop", tmp_path, "--wait", "60")
    assert "no job is running" in cli("stop", tmp_path)


def test_rewind_loses_nothing_and_can_be_undone(location, cli):
    run_with(location, 10, 20, 30).release("finished")
    assert "rewind to --step 30" in cli("rewind", location, "--step", "10")
    log = runs.claim(location, keep=1)
    assert log.resume_point().step == 10
    again = runs.save(log, 20, {("model", "weight"): -runs.weights_at(20)})
    log.retire(log.commits[:-1])
    log.release("stopped")
    cli("gc", location)
    assert load_full(location, 20)["model"]["weight"].equal(-runs.weights_at(20))
    cli("rewind", location, "--step", "30")
    assert load_full(location)["model"]["weight"].equal(runs.weights_at(30))
    cli("rewind", location, "--step", again.directory)
    assert RunLog(Storage(location)).latest == again


def test_rewind_beside_a_running_job_needs_force_and_fences_it(tmp_path, cli):
    log = run_with(tmp_path, 10, 20)
    assert "add --force" in cli("rewind", tmp_path, "--step", "10", status=1)
    assert "it has steps 10, 20" in cli("rewind", tmp_path, "--step", "15", status=1)
    assert resumes_from(tmp_path) == 20
    cli("rewind", tmp_path, "--step", "10", "--force")
    with pytest.raises(TakenOver, match="fenced by a rewind"):
        runs.save(log, 30)
    assert resumes_from(tmp_path) == 10


def test_rewind_takes_a_damaged_checkpoint_back_only_once_its_files_are_right(tmp_path, cli):
    log = run_with(tmp_path, 10, 20)
    older, latest = log.commits
    runs.flip_a_bit(log.storage, latest)
    log.mark_damaged(latest, "a flipped bit")
    log.release("failed")
    assert "step 20 is damaged" in cli("rewind", tmp_path, "--step", "20", status=1)
    name = next(name for name in log.storage.list(latest.directory) if name.endswith(".distcp"))
    data, good = log.storage.get(name), runs.weights_at(20).numpy().tobytes()
    log.storage.put(name, [data.replace(good[:5] + bytes([good[5] ^ 1]), good[:6])])
    cli("rewind", tmp_path, "--step", "20")
    assert resumes_from(tmp_path) == 20
    shutil.rmtree(tmp_path / older.directory)
    assert "step 10 is damaged" in cli("rewind", tmp_path, "--step", "10", status=1)


def test_verify_names_each_damaged_part_and_changes_nothing(location, cli):
    log = run_with(location, 10, 20, 30)
    assert cli("verify", location).count(": ok") == 4
    first, second, third = log.commits
    runs.flip_a_bit(log.storage, first)
    log.storage.delete([name for name in log.storage.list(second.directory) if name.endswith(".distcp")])
    log.storage.delete(["log/00000001.json"])
    before = runs.contents(location)
    findings = {
        finding["name"]: finding["fault"] for finding in cli("verify", location, "--json", status=1)["findings"]
    }
    assert "log/00000001.json is missing" in findings["log"] and findings[third.directory] == ""
    assert ".distcp" in findings[first.directory] and ".distcp" in findings[second.directory]
    assert cli("verify", location, "--step", "30") == f"{third.directory}: ok\n"
    assert "DAMAGED" in cli("verify", f"{location}/{first.directory}", status=1)
    assert runs.contents(location) == before


def test_repair_is_the_way_back_that_the_error_names(tmp_path, cli):
    run_with(tmp_path, 10, 20)
    (tmp_path / "log/00000002.json").write_bytes(b"")
    assert f"`elastic-fsdp repair {tmp_path}`" in cli("ls", tmp_path, status=1)
    assert "00000002.json is empty" in cli("verify", tmp_path, status=1)
    assert "nothing lost\nthe next start resumes from step 20" in cli("repair", tmp_path)
    cli("verify", tmp_path)


def test_gc_removes_only_uncommitted_attempts(location, cli):
    log = run_with(location, 10, 20)
    log.mark_damaged(log.latest, "kept for inspection")
    abandoned = new_directory(30)
    theirs = ["notes.txt", f"checkpoints/mine/{SHARD}", f"{abandoned}/notes.txt", f"{abandoned}/copy/{SHARD}"]
    for name in theirs:
        log.storage.put(name, [b"theirs"])
    log.release("failed")
    keep = set(log.storage.list())
    log.storage.put(f"{abandoned}/{SHARD}", [b"12345"])
    before = runs.contents(location)
    assert cli("gc", location, "--dry-run", "--json")["removed"] == {abandoned: 5}
    assert runs.contents(location) == before
    assert cli("gc", location) == f"removed {abandoned} (5 B)\n"
    assert set(log.storage.list()) == keep | {"log/00000005.json"}
    assert cli("gc", location) == "nothing to remove\n"


def test_gc_spares_the_save_that_a_running_job_has_in_flight(tmp_path, cli):
    log = run_with(tmp_path, 10)
    of_earlier_driver = "checkpoints/step-00000099-20200101T000000_0123abcd"
    log.storage.put(f"{of_earlier_driver}/{SHARD}", [b"x"])
    overtaken = runs.published(log.storage, 15)
    runs.save(log, 20)
    in_flight = runs.published(log.storage, 30)
    report = cli("gc", tmp_path, "--json")
    assert report["removed"].keys() == {of_earlier_driver, overtaken["directory"]}
    assert report["spared"] == [in_flight["directory"]]
    log.commit(**in_flight)
    assert load_full(tmp_path)["step"] == 30


def test_gc_does_not_guess_between_two_checkpoints_of_one_step(tmp_path, cli):
    log = run_with(tmp_path, 10, 20)
    log.mark_damaged(damaged := log.latest, "cut short")
    good = [log.latest, runs.save(log, 20), runs.save(log, 30)]
    assert f"{damaged.directory} (damaged)" in cli("gc", tmp_path, "--remove", "20", status=1)
    cli("gc", tmp_path, "--remove", damaged.directory)
    log.check()
    assert (log.commits, log.damaged) == (good, [])


def test_a_checkpoint_that_a_repair_found_incomplete_can_be_put_back(tmp_path, cli):
    latest = run_with(tmp_path / "run", 10, 20).latest
    shard = next((tmp_path / "run" / latest.directory).glob("*.distcp"))
    shard.rename(tmp_path / "aside")
    storage = Storage(tmp_path / "run")
    storage.delete(["summary.json", *storage.list("log/")])
    assert f"as damaged: {shard.name} is missing" in cli("repair", storage.uri)
    assert cli("gc", storage.uri) == "nothing to remove\n"
    (tmp_path / "aside").rename(shard)
    assert "resumes from step 20" in cli("rewind", storage.uri, "--step", "20")


def test_an_error_cannot_drive_the_terminal(tmp_path, cli):
    assert "there is no run at" in (error := cli("ls", tmp_path / "\x1b[2J", status=1)) and "\x1b" not in error


def test_gc_removes_a_named_checkpoint_but_never_the_latest(tmp_path, cli):
    log = run_with(tmp_path, 10, 20, 30)
    log.mark_damaged(log.latest, "cut short")
    assert "latest checkpoint cannot be removed" in cli("gc", tmp_path, "--remove", "20", status=1)
    cli("gc", tmp_path, "--remove", "10", "--remove", "30")
    log.check()
    assert list(list_attempts(log.storage)) == [log.latest.directory] == list(log.state.entries)


def test_gc_aborts_this_runs_abandoned_uploads_and_no_others(bucket, s3_server, begin_upload, cli):
    run_with(f"{bucket}/run", 10).release("finished")
    client, name, shard = s3_server.client(), bucket.removeprefix("s3://"), f"{new_directory(20)}/{SHARD}"
    others = {f"run2/{shard}", "run/my-video.mp4"}
    for key in (f"run/{shard}", *others):
        begin_upload(key)
    assert cli("gc", f"{bucket}/run", "--json")["uploads"] == [shard]
    assert {upload["Key"] for upload in client.list_multipart_uploads(Bucket=name)["Uploads"]} == others


def test_gc_removes_the_temporary_files_of_a_killed_writer(tmp_path, cli):
    run_with(tmp_path, 10).release("failed")
    (tmp_path / (directory := new_directory(20))).mkdir()
    names = (f"{directory}/.{SHARD}", "log/.00000009.json", "log/.00000010.json")
    shard, old, fresh = (tmp_path / f"{name}.{'0' * 16}.partial" for name in names)
    for path in (shard, old, fresh):
        path.touch()
    os.utime(old, (0, 0))
    cli("gc", tmp_path)
    assert not shard.parent.exists() and not old.exists() and fresh.exists()


def test_a_run_copied_to_a_bucket_under_another_name_works_there(tmp_path, bucket, cli):
    run_with(tmp_path, 10, 20)
    copy = Storage(f"{bucket}/größere Läufe/run #1 [a]")
    for name, data in runs.contents(tmp_path).items():
        copy.put(name, [data])
    cli("verify", copy.uri)
    runs.save(runs.claim(copy), 30)
    assert load_full(copy.uri)["step"] == 30 and resumes_from(tmp_path) == 20
