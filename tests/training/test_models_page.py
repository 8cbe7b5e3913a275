"""The code in docs/models.md runs."""

import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from elastic_fsdp.checkpoint.state_dict import get_model_state
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def run_page(blocks, directory):
    os.chdir(directory)
    names, seen, moved = {}, None, []
    for block in blocks:
        exec(block, names)
        if names["recipe"] is not seen:
            seen = names["recipe"]
            engine = Stepper(seen, names["config"].model_copy(update={"loaders": 0}), "cpu", notify=print)
            engine.initialize()
            before = get_model_state(engine.model, full=True)["head.weight"].clone()
            engine.train_step(tuple, tuple)
            moved.append(not torch.equal(before, get_model_state(engine.model, full=True)["head.weight"]))
    return moved, before


@pytest.mark.skipif(torch.cuda.is_available(), reason="fully_shard without a mesh would take the GPU")
def test_every_recipe_on_the_page_trains_and_the_helpers_round_trip(tmp_path):
    blocks, names = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), {}
    exec(blocks[0], names)
    pretrained = names["Net"]().state_dict()
    (tmp_path / "pretrained").mkdir()
    save_file(pretrained, tmp_path / "pretrained" / "model.safetensors")
    for moved, last_start in run_ranks(2, run_page, blocks, tmp_path):
        assert moved == [True] * 4
        assert torch.equal(last_start, pretrained["head.weight"])
    assert (tmp_path / "saved" / ".metadata").exists()
