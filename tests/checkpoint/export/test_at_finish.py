"""`--export`, and `Config.export`."""

import os
import re
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp import Config, ElasticTrainer, Recipe, load_full
from elastic_fsdp.cli import main
from elastic_fsdp.errors import ConfigError, StorageError
from elastic_fsdp.flags import parse
from elastic_fsdp.storage import Storage
from tests.support import in_process, runs
from tests.support.exports import TOKENS, reloaded

RECIPE = Recipe(
    model=lambda: torch.nn.Linear(2, 1),
    optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
    data=lambda: torch.ones(8, 2),
    loss=lambda model, batch: model(batch).square().mean(),
)


def fit(tmp_path, program=RECIPE, **settings):
    """Returns what the job has said."""
    settings = {"steps": 2, "global_batch": 2, "loaders": 0, "export": tmp_path / "out"} | settings
    return "\n".join(event.message for event in in_process.fit(tmp_path / "run", program, **settings))


def holds_the_run(out, tmp_path, step=None):
    found, expected = load_file(out / "model.safetensors"), load_full(tmp_path / "run", step=step)["model"]
    return found.keys() == expected.keys() and all(found[name].equal(expected[name]) for name in found)


def test_the_same_command_is_safe_at_each_point_of_a_runs_life(tmp_path):
    out = tmp_path / "out"
    fit(tmp_path, steps=1000, on_event=lambda event, trainer: event.kind == "step" and trainer.stop())
    steps = load_full(tmp_path / "run")["step"] + 1
    assert not out.exists()

    def kill(event, trainer):
        if event.message.startswith("exporting"):
            raise in_process.Killed

    fit(tmp_path, steps=steps, on_event=kill)
    assert load_full(tmp_path / "run")["step"] == steps and not out.exists()
    assert f"exported step {steps} to {out}" in fit(tmp_path, steps=steps) and holds_the_run(out, tmp_path)
    assert f"{out} already holds step {steps}" in fit(tmp_path, steps=steps)

    before = runs.contents(tmp_path)
    with pytest.raises(ConfigError, match="give --export another name, or move it away"):
        fit(tmp_path, steps=steps + 1)
    assert runs.contents(tmp_path) == before
    assert "export changes" not in fit(tmp_path, steps=steps + 1, export=tmp_path / "longer")
    assert holds_the_run(tmp_path / "longer", tmp_path)

    with pytest.raises(ConfigError, match=r"has finished and is saved, but .*out exists with other contents"):
        fit(tmp_path, steps=steps + 1)
    assert (out / "model.safetensors").read_bytes() == before["out/model.safetensors"]


def test_an_early_stop_exports_and_an_evaluation_does_not(tmp_path):
    recipe = replace(RECIPE, eval_data=RECIPE.data, optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0))
    said = fit(tmp_path, recipe, steps=50, eval_every=1, early_stop="loss", patience=1)
    assert said.index("for the best one, add --keep-best loss") < said.index("training") < said.index("exported step 2")
    config = Config(run=tmp_path / "run", steps=50, in_process=True, device="cpu", export=tmp_path / "other")
    ElasticTrainer(recipe, config).evaluate()
    assert sorted(os.listdir(tmp_path)) == ["out", "run"]


def test_a_run_that_keeps_its_best_step_exports_that(tmp_path):
    rule = {"eval_every": 1, "keep_best": "max:loss", "keep": 1, "steps": 3}  # The loss falls.
    recipe = replace(RECIPE, eval_data=RECIPE.data)
    said = fit(tmp_path, recipe, **rule)
    assert "exporting step 1, the best by eval/loss" in said
    assert holds_the_run(tmp_path / "out", tmp_path, step=1) and not holds_the_run(tmp_path / "out", tmp_path)
    assert "already holds step 1" in fit(tmp_path, recipe, **rule)
    [command] = re.findall("`elastic-fsdp (.*)` writes the last step", said)
    assert main([str(tmp_path / "last") if word == "OUT" else word for word in shlex.split(command)]) == 0
    assert holds_the_run(tmp_path / "last", tmp_path)


@pytest.mark.long
def test_a_failed_export_names_a_command_that_works(tmp_path):
    out = tmp_path / "a folder" / "out"
    with pytest.raises(StorageError, match="the run has finished and is saved") as caught:
        fit(tmp_path, export=out, on_event=lambda event, _: event.kind == "end" and out.parent.write_text("in the way"))
    out.parent.unlink()
    assert main(shlex.split(re.findall("`elastic-fsdp (.*)`", str(caught.value))[0])) == 0
    assert holds_the_run(out, tmp_path)


@pytest.mark.long
def test_a_place_that_cannot_be_written_is_refused_before_training(tmp_path, bucket):
    (tmp_path / "file").touch()
    Storage(bucket).put("taken/notes.txt", [b"mine"])
    for out, message in (
        (tmp_path / "file", "exists"),
        (tmp_path / "file/out", "cannot write"),
        (f"{bucket}/taken", "exists"),
        (f"{bucket}-missing/out", "bucket does not exist"),
        (tmp_path, "would hold the run itself"),
    ):
        with pytest.raises((ValueError, StorageError), match=message):
            fit(tmp_path, export=out)
    assert os.listdir(tmp_path) == ["file"]


@pytest.mark.long
def test_several_models_are_refused_before_the_first_step(tmp_path):
    def train(job):
        models = [job.shard(torch.nn.Linear(2, 1), name=name) for name in ("actor", "critic")]
        optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.1)
        job.track(optimizer=optimizer)
        for step in job.steps(torch.ones(8, 2)):
            for batch in step:
                step.backward(sum(model(batch).mean() for model in models))
            optimizer.step()
            optimizer.zero_grad()

    with pytest.raises(ConfigError, match=r"the folder of --export holds one.*--model actor"):
        fit(tmp_path, train)
    assert not Storage(tmp_path / "run").list("checkpoints/")
    fit(tmp_path, train, export=tmp_path / "both.safetensors")
    assert "critic.bias" in load_file(tmp_path / "both.safetensors")


@pytest.mark.long
def test_a_lora_run_gives_the_merged_model_and_the_command_for_its_adapter(peft, pretrained, tmp_path):
    def recipe(config):
        return replace(
            RECIPE,
            model=lambda: peft.get_peft_model(reloaded(pretrained / "tied"), config),
            data=lambda: TOKENS.repeat(8, 1),
            loss=lambda model, ids: model(input_ids=ids, labels=ids).loss,
        )

    with pytest.raises(ConfigError, match="--export merges only LoRA, and the adapter is IA3"):
        fit(tmp_path, recipe(peft.IA3Config()))
    said = fit(tmp_path, recipe(peft.LoraConfig(use_dora=True)))
    [command] = re.findall("`elastic-fsdp (.*)` writes it alone", said)
    assert main([str(tmp_path / "adapter") if word == "OUT" else word for word in shlex.split(command)]) == 0
    logits = reloaded(tmp_path / "out")(TOKENS).logits
    torch.testing.assert_close(peft.AutoPeftModel.from_pretrained(tmp_path / "adapter")(TOKENS).logits, logits)
    assert not logits.allclose(reloaded(pretrained / "tied")(TOKENS).logits)


def with_a_flag_of_its_own(export: bool = False):
    return replace(RECIPE, data=lambda: export)


def test_a_recipes_own_flag_of_that_name_stays_its_own():
    recipe, config = parse(shlex.split(f"--run /runs/a --steps 1 --recipe {__file__}:with_a_flag_of_its_own --export"))
    assert recipe.data() is True and config.export is None


def test_a_place_inside_a_jobs_temporary_directory_is_refused(tmp_path, monkeypatch):
    (copy := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(copy)
    with pytest.raises(ConfigError, match="--export out is inside the job's working directory"):
        parse(["--run", "/runs/a", "--steps", "1", "--export", "out"])
