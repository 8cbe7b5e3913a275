"""The main job as users run it: `ray start --head`, `ray job submit`, and a bucket."""

import os
import re
import subprocess
import sys
import textwrap
import time
from pydoc_data.topics import topics

import psutil
import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage
from tests.support.cluster import RAY, kill_all, offline_ray
from tests.support.jobs import wait_for
from tests.support.s3 import SECRET_KEY, free_port

pytestmark = pytest.mark.ray
TRAIN = ["python", "-m", "elastic_fsdp.train"]


@pytest.fixture(scope="module")
def head(s3_server):
    """Yields a function that runs `ray job ...`. The node has the credentials, as a submitted driver needs."""
    with offline_ray() as home:
        port = free_port()
        ports = [f"--port={free_port()}", f"--dashboard-port={port}", f"--dashboard-agent-listen-port={free_port()}"]
        command = [RAY, "start", "--head", "--block", "--num-cpus=3", "--disable-usage-stats", *ports]
        with (home / "start.txt").open("w") as log:
            node = subprocess.Popen(command, env=os.environ | s3_server.environment, stdout=log, stderr=log, cwd=home)

        def job(action, *arguments):
            address = f"--address=http://127.0.0.1:{port}"
            done = subprocess.run([RAY, "job", action, address, *arguments], capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr

        try:
            wait_for(lambda: "Ray runtime started" in (home / "start.txt").read_text(), "Ray to start")
            yield job
            logs = (path for path in (home / "ray" / "session_latest" / "logs").rglob("*") if path.is_file())
            assert [path for path in logs if SECRET_KEY.encode() in path.read_bytes()] == []
        finally:
            kill_all([*psutil.Process(node.pid).children(recursive=True), node])
            node.wait()


@pytest.mark.long
def test_the_built_in_recipe_learns_real_text_from_a_bucket(head, bucket):
    Storage(bucket).put("text/python.txt", ["\n".join(topics.values()).encode()])
    flags = ["--run", f"{bucket}/run", "--data", f"{bucket}/text", "--steps", "40", "--workers", "2", "--lr", "0.01"]
    flags += ["--layers", "1", "--width", "32", "--seq-len", "32", "--checkpoint-every", "10", "--keep", "2"]
    status, output = head("submit", "--", *TRAIN, *flags)

    assert status == 0, output
    first, *_, last = (float(loss) for loss in re.findall(r"step \d+/40 \| loss ([\d.]+) \| .* \| 2 workers", output))
    assert last < first - 1
    assert re.findall(r"saved step (\d+)", output) == ["10", "20", "30", "40"]
    assert "pid=" not in output
    assert [commit.step for commit in RunLog(Storage(f"{bucket}/run")).commits] == [30, 40]

    again = subprocess.run([sys.executable, *TRAIN[1:], *flags], capture_output=True, text=True)
    assert (again.returncode, "already reached step 40" in again.stdout) == (0, True)


def test_a_users_recipe_is_shipped_with_its_working_directory_and_saved_on_job_stop(head, tmp_path):
    project, run = tmp_path / "project", str(tmp_path / "run")
    project.mkdir()
    (project / "points.txt").write_text("\n".join(str(number / 50) for number in range(100)))
    (project / "layers.py").write_text("import torch\n\nclass Line(torch.nn.Linear):\n    pass\n")
    source = """
        import time
        import torch
        from elastic_fsdp import Recipe
        from layers import Line

        torch.backends.cudnn.deterministic = True

        def loss(model, x):
            assert torch.backends.cudnn.deterministic
            time.sleep(0.01)
            return (model(x) - 3 * x).square().mean()

        def line(lr: float = 0.01):
            return Recipe(
                model=lambda: Line(1, 1),
                optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=lr),
                data=lambda: torch.tensor([[float(text)] for text in open("points.txt")]),
                loss=loss,
            )
    """
    (project / "mine.py").write_text(textwrap.dedent(source))
    flags = ["--recipe", "mine.py:line", "--lr", "0.2", "--run", run, "--steps", "100000", "--no-standby"]
    head("submit", "--submission-id=mine", "--no-wait", f"--working-dir={project}", "--", *TRAIN, *flags)

    def steps_shown():
        time.sleep(5)  # Each call of `ray job` takes a core from the job for seconds.
        output = head("logs", "mine")[1]
        assert "error:" not in output and "Traceback" not in output, output
        return len(re.findall(r"step \d+/100000", output))

    wait_for(lambda: steps_shown() >= 2, "the job to train for a while")
    head("stop", "mine")

    state = load_full(run)
    assert state["model"]["weight"].item() == pytest.approx(3, abs=0.05)
    assert f"with step {state['step']} saved" in head("logs", "mine")[1]
    dcp_to_torch_save(f"{run}/{RunLog(Storage(run)).latest.directory}", tmp_path / "stock.pt")
    assert torch.equal(torch.load(tmp_path / "stock.pt")["model"]["weight"], state["model"]["weight"])
