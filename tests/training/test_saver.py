"""The pace of snapshots, on a clock that the test moves."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from elastic_fsdp.checkpoint.io.buffers import Buffer
from elastic_fsdp.training import control as control_module
from elastic_fsdp.training import saver as saver_module
from elastic_fsdp.training.control import Control, Permit
from elastic_fsdp.training.saver import Saver


@pytest.mark.parametrize(("copying", "behind_saves", "expected"), [(10, 0, 30), (1, 600, 601), (10, 5, 30)])
def test_the_rest_after_a_snapshot_follows_its_copying_and_not_a_wait_for_saves(
    monkeypatch, copying, behind_saves, expected
):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in (control_module, saver_module):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(saver_module, "global_rank", lambda: 0)
    engine = SimpleNamespace(
        step=1, sharded=SimpleNamespace(parameters={}), state=lambda: {("model", "weight"): torch.ones(4)}
    )
    keeper = SimpleNamespace(lend=Buffer.private, keep=lambda step, part, final: None)
    control = Control(lambda report: None)
    control.allow(Permit(room=True))
    with closing(Saver(engine, keeper, control, paced=True, on_cpu=False)) as saver:
        saver.snapshot({}, save=False, last=False)
        saver.wait_for_slot()
        control.allow(Permit(1, copying=True))
        clock.now += copying
        control.allow(Permit(1))
        clock.now += behind_saves
        control.allow(Permit(1, room=True))
        saver.vote()
        saver._borrowed.result()
        while not saver.vote().snapshot_due:
            clock.now += 1
    assert clock.now == expected
