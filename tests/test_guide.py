import re
import subprocess
import sys
from contextlib import chdir

import pytest
import torch

from tests.support.cluster import ROOT, offline_ray

GUIDE = (ROOT / "docs" / "guide.md").read_text()
[DIFF] = re.findall(r"```diff\n(.*?)```", GUIDE, re.DOTALL)
PLAIN, ELASTIC = ("\n".join(line[1:] for line in DIFF.splitlines() if line[:1] != other) for other in "+-")


def printed_loss(output):
    return float(re.search(r"\bloss (\S+)$", output, re.MULTILINE)[1])


@pytest.fixture
def plain_loss(capsys):
    with torch.random.fork_rng():
        exec(PLAIN, {})
    return printed_loss(capsys.readouterr().out)


def test_the_elastic_script_differs_in_eight_lines_and_prints_the_plain_ones_loss(plain_loss, tmp_path, capsys):
    assert len(re.findall(r"^-", DIFF, re.MULTILINE)) < len(re.findall(r"^\+", DIFF, re.MULTILINE)) <= 8
    with chdir(tmp_path):
        exec(ELASTIC.replace("workers=2", "in_process=True"), {})
    assert printed_loss(capsys.readouterr().out) == pytest.approx(plain_loss, rel=1e-4) and plain_loss < 0.01


@pytest.mark.ray
@pytest.mark.long
def test_the_elastic_script_runs_as_it_stands(plain_loss, tmp_path):
    (tmp_path / "own.py").write_text(ELASTIC)
    with offline_ray():
        done = subprocess.run([sys.executable, "own.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert printed_loss(done.stdout) == pytest.approx(plain_loss, rel=1e-4)


@pytest.mark.ray
@pytest.mark.long
def test_the_guides_program_trains_on_a_local_cluster(tmp_path):
    [program] = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
    (tmp_path / "first.py").write_text(program)
    with offline_ray():
        done = subprocess.run([sys.executable, "first.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    step, loss, checkpoint = done.stdout.splitlines()[-1].split()
    assert step == "100"
    assert float(loss) < 0.01
    assert checkpoint.startswith(str(tmp_path / "runs" / "first" / "checkpoints"))
    assert done.stderr == ""
