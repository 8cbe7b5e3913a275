import pickle
from pathlib import Path

import pytest
from pydantic import ValidationError

from elastic_fsdp import Config


def config(**changes):
    return Config(**{"run": "s3://bucket/a", "steps": 10, **changes})


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"workers": 3}, (3,)),
        ({"workers": "2:4"}, (2, 3, 4)),
        ({"workers": [2, 4]}, (2, 3, 4)),
        ({"workers": (3, 17), "worker_multiple": 8}, (8, 16)),
        ({"workers": (1, 12), "worker_multiple": 2, "shard_size": 3}, (6, 12)),
    ],
)
def test_the_world_sizes_follow_from_the_settings(changes, sizes):
    assert config(**changes).world_sizes == sizes


@pytest.mark.parametrize(
    ("given", "every", "seconds"),
    [(50, 50, None), ("50", 50, None), ("90s", "90s", 90), ("1.5h", "1.5h", 5400)],
)
def test_checkpoints_go_by_steps_or_by_time(given, every, seconds):
    made = config(checkpoint_every=given)
    assert (made.checkpoint_every, made.checkpoint_seconds) == (every, seconds)


def test_local_paths_are_made_absolute_and_other_names_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old").mkdir()
    made = config(run=Path("runs/a"), init_from="old")
    assert (made.run, made.init_from) == (str(tmp_path / "runs/a"), str(tmp_path / "old"))
    made = config(run="s3://bucket/a/", init_from="owner/model")
    assert (made.run, made.init_from) == ("s3://bucket/a", "owner/model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stesp": 3}, "stesp"),
        ({"run": " "}, "is empty"),
        ({"global_batch": 0}, "greater than 0"),
        ({"seed": -1}, "greater than or equal to 0"),
        ({"max_grad_norm": float("nan")}, "finite"),
        ({"workers": "4:2"}, "write 2:4"),
        ({"workers": 0}, "at least 1 worker"),
        ({"workers": "2-8"}, "such as 2:8"),
        ({"workers": (2, 7), "worker_multiple": 8}, "widen workers"),
        ({"checkpoint_every": "0m"}, "above 0"),
        ({"checkpoint_every": "10 minutes"}, "such as 90s"),
        ({"keep_best": "best:loss"}, "max:accuracy"),
        ({"early_stop": "best:loss", "patience": 1, "eval_every": 1}, "max:accuracy"),
        ({"early_stop": "loss", "patience": 1}, "set both eval_every and patience"),
        ({"early_stop": "loss", "eval_every": 1}, "set both eval_every and patience"),
        ({"patience": 3}, "no effect without early_stop"),
        ({"init_optimizer": True}, "no effect without init_from"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(changes, message):
    with pytest.raises(ValidationError, match=message):
        config(**changes)


@pytest.mark.parametrize("name", ["run", "init_from"])
def test_a_password_in_a_url_is_refused_and_not_repeated(name):
    with pytest.raises(ValidationError, match="holds a password") as caught:
        config(**{name: "s3://key:hunter/2@bucket/a"})
    assert "hunter" not in str(caught.value)


def test_settings_are_frozen_and_survive_json_and_pickling():
    made = config(workers=(2, 8), allow_changes=["data"], resources={"CPU": 2}, checkpoint_every=5)
    assert Config.model_validate_json(made.model_dump_json()) == pickle.loads(pickle.dumps(made)) == made
    with pytest.raises(ValidationError, match="frozen"):
        made.steps = 11


def test_init_from_stays_relative_in_a_jobs_working_directory(tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources" / "working_dir_files" / "job" / "weights").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert Config(run="r", steps=1, init_from=copy.relative_to(tmp_path)).init_from == str(copy)
    monkeypatch.chdir(copy.parent)
    assert Config(run="r", steps=1, init_from="weights").init_from == "weights"
