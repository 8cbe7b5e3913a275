"""The oldest stored run. Every later release must open it, so never regenerate the fixture.

It is `tests.support.workload`, trained to step 4 on two workers and then to step 8 on three. `expected.safetensors`
holds the weights and optimizer state that one undisturbed worker had at step 8.
"""

from shutil import copytree

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp import Config, load_full
from tests.release.internals import resume_without_ray, tool
from tests.release.recording import FIXTURES, model_and_optimizer
from tests.support import workload

RUN = FIXTURES.with_name("format-1") / "run"
EXPECTED = load_file(RUN.with_name("expected.safetensors"))


def test_it_loads_whole():
    state = load_full(RUN)
    assert (state["step"], load_full(RUN, step=4)["step"]) == (8, 4)
    torch.testing.assert_close(model_and_optimizer(state), EXPECTED, rtol=0, atol=0)
    assert state["optimizer"][0]["param_groups"][0]["lr"] == pytest.approx(3e-3 * 0.9995**8)


def test_training_resumes_from_it_and_arrives_where_it_did(tmp_path):
    run = copytree(RUN, tmp_path / "run")
    assert tool("rewind", run, "--step", 4) == 0
    metrics, tensors = resume_without_ray(workload.recipe(), Config(run=run, steps=8, workers=3, **workload.SETTINGS))
    assert len(metrics) == 4
    # Up to rounding, since this may be another processor or another torch.
    name = "model.blocks.0.1.weight"
    torch.testing.assert_close(tensors[name], EXPECTED[name], rtol=0, atol=1e-5)
