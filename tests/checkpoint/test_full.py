import shutil

import pytest
import torch

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError
from tests.support import foreign, runs


def test_it_gives_the_model_and_the_optimizer_by_name(location):
    model, optimizer = foreign.trained()
    runs.save(runs.claim(location), 2, runs.model_state(model, optimizer) | {("buffers", "table"): torch.ones(1)})
    full = load_full(location)
    assert full.keys() == {"model", "optimizer", "step"} and full["step"] == 2
    assert list(full["model"]) == list(model.state_dict())
    torch.testing.assert_close(full["model"], model.state_dict(), rtol=0, atol=0)
    (saved,) = full["optimizer"]
    moments = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    torch.testing.assert_close(saved["state"], moments, rtol=0, atol=0)
    assert saved["param_groups"][0]["params"] == list(moments)


def test_an_optimizer_that_never_stepped_has_empty_state(tmp_path):
    model = foreign.make_model()
    runs.save(runs.claim(tmp_path), 0, runs.model_state(model, foreign.make_optimizer(model)))
    assert load_full(tmp_path, 0)["optimizer"][0]["state"] == {}


def test_a_step_or_a_directory_chooses_the_checkpoint(tmp_path):
    log = runs.claim(tmp_path)
    with pytest.raises(CheckpointError, match="no checkpoint yet"):
        load_full(tmp_path)
    first, _ = runs.save(log, 10), runs.save(log, 20)
    assert [load_full(tmp_path, step)["step"] for step in (None, 10)] == [20, 10]
    assert load_full(tmp_path / first.directory)["model"]["weight"].equal(runs.weights_at(10))
    with pytest.raises(CheckpointError, match="no checkpoint at step 15; it has steps 10, 20"):
        load_full(tmp_path, 15)
    with pytest.raises(CheckpointError, match="is one checkpoint, at step 10"):
        load_full(tmp_path / first.directory, 20)
    with pytest.raises(CheckpointError, match="there is no run at"):
        load_full(tmp_path / "mistyped")


def test_damage_is_an_error_and_not_an_older_step(tmp_path):
    log = runs.claim(tmp_path)
    runs.save(log, 10)
    runs.flip_a_bit(log.storage, runs.save(log, 20))
    with pytest.raises(CheckpointDamaged, match=r"step 20 is damaged.*elastic-fsdp verify"):
        load_full(tmp_path)


def test_a_checkpoint_deleted_by_hand_blocks_neither_resuming_nor_retention(tmp_path):
    log = runs.claim(tmp_path)
    first, second = runs.save(log, 10), runs.save(log, 20)
    shutil.rmtree(tmp_path / first.directory)
    log = runs.claim(tmp_path)
    assert log.resume_point() == second and load_full(tmp_path)["step"] == 20
    log.retire([first])
    assert log.commits == [second]


def test_a_checkpoint_retired_during_the_read_is_not_called_damaged(tmp_path):
    log = runs.claim(tmp_path)
    first = runs.save(log, 10)
    with pytest.raises(CheckpointError, match="retired step 10 while"), open_checkpoint(tmp_path) as checkpoint:
        runs.save(log, 20)
        log.retire([first])
        checkpoint.read([("model", "weight")])
