import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from elastic_fsdp import config_for, length
from elastic_fsdp.data import Mixture, Stream
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.flags import parse, parse_command
from elastic_fsdp.recipes import gpt
from tests.release.recipes import PROGRAMS
from tests.release.recording import FIXTURES
from tests.support import workload
from tests.support.in_process import fit

RECIPES = """
from elastic_fsdp import Recipe
def own(epochs: int = 1): return Recipe(model=lambda: epochs, optimizer=print, data=list, loss=print)
def scheduled(steps): return own()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("123456789\n" * 1000)
    Path("a.jsonl").write_text('{"text": "a"}\n')
    Path("recipes.py").write_text(RECIPES)
    Path("run.yaml").write_text("steps: 7")


def steps(flags):
    return parse(shlex.split(f"--run run --seq-len 10 --holdout 0 --global-batch 10 {flags}"))[1].steps


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data a.txt --epochs 0.07", 7),
        ("--data a.txt --epochs 2.501 --config run.yaml", 251),
        ("--tokens 101", 2),
        ("--tokens 2e9 --holdout 5", 2 * 10**7),
        ("--data a=a.txt b=a.txt --weights a=1 b=2 --holdout 5 --tokens 1.5T", 15 * 10**9),
    ],
)
def test_a_length_becomes_steps(flags, expected):
    assert steps(flags) == expected


def test_steps_count_with_the_batch_that_they_had_also_in_a_branch():
    recipe = workload.recipe()
    fit("run", recipe, steps=2, global_batch=20, loaders=0)
    fit("run", recipe, steps=3, global_batch=10, loaders=0)
    assert config_for(recipe, epochs=1, run="run", global_batch=50).steps == 3 + 99
    assert config_for(recipe, epochs=1, run="new", branch_from="run", branch_step=2, global_batch=40).steps == 2 + 124
    assert config_for(recipe, epochs=0.001, run="run").steps == 3


def test_samples_that_a_rollback_left_out_do_not_count():
    recipe = PROGRAMS["rolled-back"].recipe(None)  # Of 400 samples, in steps of 8. Those of step 28 were left out.
    settings = {"run": "new", "branch_from": FIXTURES / "rolled-back" / "run", "global_batch": 8}
    assert [config_for(recipe, epochs=1, branch_step=step, **settings).steps for step in (18, 40)] == [50, 50]


def test_a_running_job_with_another_batch_must_be_stopped_first(monkeypatch):
    recipe, found = workload.recipe(), []
    beats = count()
    sighting = length.sight

    def on_event(event, trainer):
        if event.kind == "step":
            found.append(config_for(recipe, epochs=1, run="run", global_batch=10).steps)
            with pytest.raises(ConfigError, match="elastic-fsdp stop") as refusal:
                config_for(recipe, epochs=1, run="run", global_batch=20)
            found.append(refusal.type)

    monkeypatch.setattr(length, "SILENCE_SECONDS", 0)
    monkeypatch.setattr(length, "sight", lambda *args: replace(sighting(*args), heartbeat=next(beats)))
    fit("run", recipe, on_event, steps=1, global_batch=10, loaders=0)
    assert found == [500, ConfigError]


def test_a_length_without_a_meaning_is_refused_with_the_fix():
    def refusal(data, **amount):
        with pytest.raises(ConfigError) as caught:
            config_for(replace(gpt(), data=lambda: data), run="run", **amount)
        return str(caught.value)

    short, long = (gpt(seq_len=n).data() for n in (4, 8))
    mixture = Mixture({"a": short, "b": long}, {"a": 1, "b": 1})
    assert "give tokens or steps" in refusal(mixture, epochs=1)
    assert "give steps" in refusal(Stream(lambda lane, lanes: [1]), epochs=1)
    for data in (mixture, gpt(data="a.jsonl").data(), [1]):
        assert "--pack" in refusal(data, tokens=1)
    for amount in ({}, {"epochs": 0}, {"epochs": 1, "tokens": 1}, {"epochs": 1, "steps": 1}):
        assert "one of epochs and tokens" in refusal([1], **amount)
    for text in ("1.5", "3X", "0", "1e999"):
        with pytest.raises(ConfigError, match="--tokens is"):
            steps(f"--tokens {text}")


def test_a_recipe_keeps_its_own_epochs_and_one_that_takes_steps_needs_them():
    recipe, config = parse(shlex.split("--run run --recipe recipes.py:own --epochs 3 --config run.yaml"))
    assert (recipe.model(), config.steps) == (3, 7)
    with pytest.raises(ConfigError, match="give --steps, not --epochs"):
        parse(shlex.split("--run run --recipe recipes.py:scheduled --epochs 3"))
    assert parse_command(shlex.split("--check --tokens 1B")).config.steps == 1000
