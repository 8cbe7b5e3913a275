"""The main job as users run it: `ray start --head`, `ray job submit`, and a bucket."""

import re
import subprocess
import sys
import textwrap
import time
from pydoc_data.topics import topics

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage
from tests.support.cluster import RAY, ray_head
from tests.support.jobs import wait_for

pytestmark = pytest.mark.ray
TRAIN = ["python", "-m", "elastic_fsdp.train"]


@pytest.fixture(scope="module")
def head(s3_server):
    """Yields a function that runs `ray job ...`. The node has the credentials, as a submitted driver needs."""
    with ray_head(s3_server.environment) as dashboard:

        def job(action, *arguments):
            command = [RAY, "job", action, f"--address={dashboard}", *arguments]
            done = subprocess.run(command, capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr

        yield job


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
