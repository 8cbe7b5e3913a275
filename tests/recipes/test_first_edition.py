"""A run on text with blank lines, or on ids with labels, that 420819b began goes on with its samples and its bits."""

import pytest
import torch

from elastic_fsdp import load_full
from elastic_fsdp.train import main
from tests.support.files import json_lines
from tests.support.recipes import SENTENCES
from tests.support.release import train_with_release

FLAGS = "--layers 1 --width 8 --heads 2 --seq-len 12 --global-batch 8 --warmup-steps 2 --decay-steps 7 --device cpu"
LABELLED = [{"input_ids": list(text.encode()), "labels": [-100] * 8 + list(text.encode())[8:]} for text in SENTENCES]
FILES = {"a.txt": "\n\n \n".join(SENTENCES), "a.jsonl": json_lines(LABELLED)}


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.parametrize("name", FILES)
def test_a_run_of_the_release_goes_on_with_its_bits(tmp_path, capsys, name):
    (tmp_path / name).write_text(FILES[name])
    run = str(tmp_path / "run")
    flags = [*FLAGS.split(), "--data", str(tmp_path / name), "--run", run, "--steps", "9", "--keep-every", "3"]
    train_with_release(tmp_path / "release", flags)
    branch = str(tmp_path / "branch")
    assert main([*flags, "--in-process", "--run", branch, "--branch-from", run, "--branch-step", "3"]) == 0
    said = capsys.readouterr()
    assert "hyperparameters" not in said.out + said.err
    torch.testing.assert_close(load_full(branch)["model"], load_full(run)["model"], rtol=0, atol=0)
