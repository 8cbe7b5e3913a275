"""A run on text with blank lines that 420819b began goes on with its samples and its bits."""

import io
import os
import subprocess
import sys
import zipfile

import pytest
import torch

from elastic_fsdp import load_full
from elastic_fsdp.train import main
from tests.support.cluster import ROOT, offline_ray
from tests.support.recipes import SENTENCES

FLAGS = "--layers 1 --width 8 --heads 2 --seq-len 12 --global-batch 8 --warmup-steps 2 --decay-steps 7 --device cpu"


@pytest.mark.ray
@pytest.mark.long
def test_text_with_blank_lines(tmp_path, capsys):
    archive = subprocess.run(
        ["git", "archive", "--format=zip", "420819b", "elastic_fsdp"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks commit 420819b")
    zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(tmp_path / "release")
    (tmp_path / "a.txt").write_text("\n\n \n".join(SENTENCES))
    run = str(tmp_path / "run")
    flags = [*FLAGS.split(), "--data", str(tmp_path / "a.txt"), "--run", run, "--steps", "9", "--keep-every", "3"]
    with offline_ray():
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "release")}
        command = [sys.executable, "-m", "elastic_fsdp.train", *flags, "--no-standby"]
        subprocess.run(command, cwd=tmp_path / "release", env=environment, check=True)
    branch = str(tmp_path / "branch")
    assert main([*flags, "--in-process", "--run", branch, "--branch-from", run, "--branch-step", "3"]) == 0
    said = capsys.readouterr()
    assert "hyperparameters" not in said.out + said.err
    torch.testing.assert_close(load_full(branch)["model"], load_full(run)["model"], rtol=0, atol=0)
