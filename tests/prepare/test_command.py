"""The command on Ray Data."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from elastic_fsdp.prepare.__main__ import main
from elastic_fsdp.prepare.on_ray import MAX_TRIES, choose_threads
from elastic_fsdp.storage import Storage
from tests.support.cluster import cluster, job_processes, kill_all, offline_ray
from tests.support.corpus import texts, write_jsonl
from tests.support.preparing import command, contents, prepare
from tests.support.s3 import SECRET_KEY

PIECE_BYTES = 100_000


def wait_for(condition, process):
    while not (found := condition()):
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)
    return found


def start(arguments, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(arguments, env=os.environ | environment, **pipes)


def busy_workers():
    return job_processes("Map(")


@pytest.mark.ray
@pytest.mark.long
def test_three_nodes_give_the_bytes_of_one_process_though_a_driver_a_worker_and_a_node_die(model, s3_server, tmp_path):
    raw = write_jsonl(tmp_path / "a.jsonl", texts(2000) * 12)
    expected = prepare(raw, model, tmp_path / "alone", piece_bytes=PIECE_BYTES)
    bucket, client = s3_server.new_bucket(), s3_server.client()
    client.put_object(Bucket=bucket[5:], Key="raw/a.jsonl", Body=raw.read_bytes())
    arguments = command(f"{bucket}/raw", model, f"{bucket}/tokens", piece_bytes=PIECE_BYTES)

    def stored():
        return client.list_objects_v2(Bucket=bucket[5:], Prefix="tokens/_prepare/0")["KeyCount"]

    with cluster() as ray:  # Only the driver has the bucket's keys.
        nodes = [ray.add_node() for _ in range(3)]
        with start(arguments, RAY_ADDRESS=ray.address, **s3_server.environment) as first:
            wait_for(lambda: stored() >= 3, first)
            first.kill()
        before = stored()
        with start(arguments, RAY_ADDRESS=ray.address, **s3_server.environment) as second:
            assert "of them finished before" in second.stdout.readline()
            wait_for(lambda: stored() >= before + 6, second)
            kill_all(wait_for(busy_workers, second)[:1])
            ray.kill_node(nodes[0])
            assert stored() < expected.pairs
            lines = second.communicate()[0].splitlines()
        assert second.returncode == 0, lines
        logs = [path for path in Path(os.environ["RAY_TMPDIR"]).glob("ray/session_2*/logs/**/*") if path.is_file()]
        assert any("ray-data" in path.name for path in logs)
        assert not [path for path in logs if SECRET_KEY.encode() in path.read_bytes()]
    assert all(" pieces | " in line for line in lines[:-1]), lines
    assert lines[-2].startswith("100% of ")
    assert lines[-1] == str(expected).replace(expected.output, f"{bucket}/tokens")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3_server.environment.items():
            patch.setenv(name, value)
        assert contents(f"{bucket}/tokens") == contents(tmp_path / "alone")


@pytest.mark.ray
def test_on_a_local_ray_a_bad_line_is_named_without_a_traceback_and_the_rerun_finishes(model, tmp_path):
    raw = write_jsonl(tmp_path / "a.jsonl", [*texts(100), None])
    with offline_ray():
        done = subprocess.run(command(raw, model, tmp_path / "out"), capture_output=True, text=True)
        again = subprocess.run(command(raw, model, tmp_path / "out", "--skip-missing"), capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        f"error: {raw}, line 101 has a null in column 'text'; mend it, or leave such rows out with --skip-missing",
        "The same command then goes on, and keeps the pieces before that file.",
    ]
    assert (again.returncode, again.stderr) == (0, "")
    assert again.stdout.endswith("left out 0 empty and 1 missing rows\n")
    prepare(raw, model, tmp_path / "alone", skip_missing=True)
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


@pytest.mark.ray
@pytest.mark.long
def test_a_piece_whose_workers_keep_dying_is_named(model, tmp_path):
    raw = write_jsonl(tmp_path / "a.jsonl", texts(2000) * 60)
    with offline_ray(), start(command(raw, model, tmp_path / "out", piece_bytes=1 << 30)) as process:
        while process.poll() is None:
            for worker in busy_workers():
                with suppress(psutil.Error):
                    if any("tokenizers" in part.path for part in worker.memory_maps()):
                        worker.kill()
            time.sleep(0.05)
        output = process.stdout.read()
    assert output.splitlines()[-1].startswith(f"error: {MAX_TRIES} workers in a row died on piece 0 ({raw})")
    assert not Storage(tmp_path / "out").list("0")


@pytest.mark.parametrize(
    ("sizes", "cpus", "threads"),
    [
        ([1] * 10_000, [0, 64, 64], 1),
        ([1], [64], 8),
        ([1] * 3, [2], 2),
        ([1] * 4, [16], 4),
        ([1000] + [1] * 100, [16], 8),
        ([1], [2, 64], 2),
        ([1], [0], 1),
    ],
)
def test_few_pieces_get_more_threads_but_fit_on_every_node(sizes, cpus, threads):
    assert choose_threads(sizes, cpus) == threads


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data a", "--model and --output must be given"),
        ("--data a b --model m --output o", "'b' is not a flag of this command; quote a glob"),
        ("--data a --model m --output /tmp/runtime_resources/working_dir_files/x/o", "a temporary copy"),
    ],
)
def test_a_wrong_flag_is_named(flags, message, capsys):
    assert main(flags.split()) == 2
    assert message in capsys.readouterr().err
