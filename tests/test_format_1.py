"""A run as the first release stored it. Every later release must open it, so never regenerate the fixture.

It is `tests.support.workload`, trained to step 4 on two workers and then to step 8 on three. `expected.safetensors`
holds the weights and optimizer state that one undisturbed worker had at step 8.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elastic_fsdp import Config, load_full
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.engine import Engine
from tests.support import workload
from tests.support.ranks import run_ranks

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
RUN = str(FIXTURE / "run")
EXPECTED = load_file(FIXTURE / "expected.safetensors")


def assert_whole(model, optimizer):
    found = {f"model.{name}": tensor for name, tensor in model.items()}
    for name, fields in optimizer["state"].items():
        found |= {f"optimizer.0.state.{name}.{field}": tensor for field, tensor in fields.items()}
    torch.testing.assert_close(found, EXPECTED, rtol=0, atol=0)


def test_it_loads_whole():
    state = load_full(RUN)
    assert (state["step"], load_full(RUN, step=4)["step"]) == (8, 4)
    assert_whole(state["model"], state["optimizer"][0])
    assert state["optimizer"][0]["param_groups"][0]["lr"] == pytest.approx(3e-3 * 0.9995**8)


def test_stock_dcp_reads_it(tmp_path):
    dcp_to_torch_save(f"{RUN}/{RunLog(Storage(RUN)).latest.directory}", tmp_path / "stock.pt")
    state = torch.load(tmp_path / "stock.pt")
    assert_whole(state["model"], state["optimizer"][0])


def test_training_resumes_from_it_and_arrives_where_it_did():
    def resume():
        commit = RunLog(Storage(RUN)).commits[0]
        engine = Engine(workload.recipe(), Config(run=RUN, steps=8, **workload.SETTINGS), "cpu", notify=print)
        engine.restore(Checkpoint.open(Storage(RUN).child(commit.directory), commit.checksum))
        while engine.step < 8:
            engine.train_step(tuple, lambda: None)
        return engine.state()["model", "blocks.0.1.weight"].full_tensor().detach()

    # Up to rounding, since this may be another processor or another torch.
    torch.testing.assert_close(run_ranks(3, resume)[0], EXPECTED["model.blocks.0.1.weight"], rtol=0, atol=1e-5)


def test_the_tools_read_it(tmp_path, capsys):
    assert main(["verify", RUN]) == 0
    assert main(["report", RUN, "--output", str(tmp_path / "report.html")]) == 0
    capsys.readouterr()
    assert main(["status", RUN, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"]) == ("finished", 8)
