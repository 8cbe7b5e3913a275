"""The first stored run whose checkpoints share frozen weights. Every later release must open it: never regenerate it.

It is `tests.support.adapted` of width 16 with one layer. Step 1 has version 1, and steps 2 and 3 share their frozen
weights. `expected.safetensors` holds step 3 of the same training with no sharing.
"""

import io
import os
import subprocess
import sys
import zipfile
from shutil import copytree

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.frozen import choice
from tests.release.recording import FIXTURES, model_and_optimizer
from tests.support import adapted, runs
from tests.support.cluster import ROOT
from tests.support.in_process import fit

RUN = FIXTURES.with_name("format-2") / "run"
EXPECTED = load_file(RUN.with_name("expected.safetensors"))


def test_it_loads_whole_and_goes_on_with_the_frozen_weights_that_it_has(tmp_path, monkeypatch):
    torch.testing.assert_close(model_and_optimizer(load_full(RUN)), EXPECTED, rtol=0, atol=0)
    assert main(["verify", str(RUN)]) == 0
    monkeypatch.setattr(choice, "MIN_BYTES", 0)
    fit(run := str(copytree(RUN, tmp_path / "run")), adapted.recipe(width=16, layers=1), steps=4, keep=4)
    first, *later = (commit.frozen for commit in RunLog(Storage(run)).commits)
    assert (first, len(later), len(set(later))) == (None, 3, 1)


ASK_EACH_TOOL = """
import sys
from elastic_fsdp.cli import main
run, checkpoint = sys.argv[1:]
for command in (["ls"], ["gc", "--force"], ["rewind", "--step", "1"], ["repair"], ["verify"]):
    assert main([command[0], run, *command[1:]]) == 1
assert main(["verify", checkpoint]) == 1
"""


def test_420819b_asks_for_an_upgrade_and_changes_nothing(tmp_path):
    archive = subprocess.run(
        ["git", "archive", "--format=zip", "420819b", "elastic_fsdp"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks commit 420819b")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(tmp_path)
    run = copytree(RUN, tmp_path / "run")
    command = [sys.executable, "-c", ASK_EACH_TOOL, run, run / RunLog(Storage(run)).latest.directory]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("upgrade elastic-fsdp")) == (0, 6), done.stderr
    assert runs.contents(run) == runs.contents(RUN)
