import shutil

import pytest
import torch

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.attempts import list_attempts
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, ConfigError
from elastic_fsdp.recipes import gpt
from elastic_fsdp.storage import Storage
from tests.support.in_process import Killed, fit, kill_at, of_kind

SIZES = {"layers": 1, "width": 8, "heads": 2, "seq_len": 8, "dropout": 0.1, "holdout": 2, "warmup_steps": 1}
SETTINGS = {"global_batch": 4, "loaders": 0}


def decay(run, **settings):
    return fit(str(run), gpt(decay_from=3, decay_steps=6, **SIZES), **({"steps": 6} | SETTINGS | settings))


def state(run):
    full = load_full(str(run))
    return full["step"], full["model"], full["optimizer"][0]["state"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    fit(str(folder / "stable"), gpt(**SIZES), steps=5, keep_every=2, **SETTINGS)
    decay(folder / "whole")
    return folder


def test_a_branch_equals_a_run_that_had_its_schedule_from_the_start_and_needs_no_parent(runs, tmp_path):
    parent = shutil.copytree(runs / "stable", tmp_path / "stable")
    before = contents(parent)
    origin = {"branch_from": parent, "branch_step": 2}
    first = decay(tmp_path / "branch", on_event=kill_at("step", step=3), **origin)
    assert of_kind(first, "step") == [3] and contents(parent) == before
    assert any("decay_steps is None in the checkpoint and [3, 6] in the code" in event.message for event in first)
    shutil.rmtree(parent)
    decay(tmp_path / "branch", steps=4, **origin)
    last = decay(tmp_path / "branch")
    assert of_kind(last, "step") == [5, 6]
    torch.testing.assert_close(state(tmp_path / "branch"), state(runs / "whole"), rtol=0, atol=0)
    assert main(["verify", str(tmp_path / "branch")]) == 0


@pytest.mark.parametrize("last", ["00000-0000.distcp", "manifest.json", "branch.json"])
def test_the_same_command_goes_on_after_a_kill_while_branching(runs, tmp_path, monkeypatch, last):
    put = Storage.put

    def dying(self, name, parts):
        put(self, name, parts)
        if name == last:
            raise Killed

    with monkeypatch.context() as patched:
        patched.setattr(Storage, "put", dying)
        patched.setattr(RunLog, "release", lambda *_: None)
        decay(tmp_path, branch_from=runs / "stable", branch_step=2)
    assert RunLog(Storage(tmp_path)).latest is None and list_attempts(Storage(tmp_path))
    decay(tmp_path, branch_from=runs / "stable", branch_step=2)
    torch.testing.assert_close(state(tmp_path), state(runs / "whole"), rtol=0, atol=0)
    assert list_attempts(Storage(tmp_path)).keys() == RunLog(Storage(tmp_path)).state.entries.keys()


def test_within_one_store_nothing_is_uploaded(runs, bucket, monkeypatch):
    decay(f"{bucket}/a", steps=3, branch_from=runs / "stable", branch_step=2)
    put, names = Storage.put, []
    monkeypatch.setattr(Storage, "put", lambda self, name, parts: names.append(self.uri) or put(self, name, parts))
    decay(f"{bucket}/b", branch_from=f"{bucket}/a")
    assert {step for step in (3, 6) if any(f"step-{step:08}" in name for name in names)} == {6}
    torch.testing.assert_close(state(f"{bucket}/b"), state(runs / "whole"), rtol=0, atol=0)


def test_steps_after_the_decay_are_said_once_to_be_useless(runs, tmp_path):
    events = decay(tmp_path, steps=9, branch_from=runs / "whole")
    assert sum("nothing is learned" in event.message for event in events) == 1


def test_a_damaged_checkpoint_is_not_branched_off(runs, tmp_path):
    parent = shutil.copytree(runs / "stable", tmp_path / "stable")
    file = next(parent.glob("checkpoints/step-00000002*/*.distcp"))
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(CheckpointDamaged, match="step 2 is damaged"):
        decay(tmp_path / "branch", branch_from=parent, branch_step=2)
    assert RunLog(Storage(tmp_path / "branch")).latest is None


def test_a_branch_that_is_not_what_was_asked_for_is_refused(runs, tmp_path):
    parent = runs / "stable"
    with pytest.raises(CheckpointError, match="no checkpoint at step 3; it has steps 2, 4, 5"):
        decay(tmp_path, branch_from=parent, branch_step=3)
    with pytest.raises(ConfigError, match=r"begin at step 5 .* raise steps"):
        decay(tmp_path, branch_from=parent, steps=3)
    with pytest.raises(ConfigError, match="holds a run that is no branch"):
        decay(runs / "whole", branch_from=parent)
    decay(tmp_path, branch_from=parent, branch_step=2, steps=3)
    for other in ({"branch_from": parent, "branch_step": 4}, {"branch_from": runs / "whole"}):
        with pytest.raises(ConfigError, match=r"branched off step 2 of .*stable"):
            decay(tmp_path, **other)
