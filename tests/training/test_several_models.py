"""A run of several models, as `load_full`, `export` and `init_from` serve it."""

import functools
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from elastic_fsdp import Config, load_full
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.checkpoint.importers import check_source, models_at, open_source
from elastic_fsdp.cli import main
from elastic_fsdp.errors import CheckpointError, ConfigError
from elastic_fsdp.storage import Storage
from tests.support.engines import Leg, Net, adamw, mse, recipe, run_legs, samples

transformers = pytest.importorskip("transformers")


def pair(job, names=("first", "second"), frozen=()):
    models = [job.shard(Net().requires_grad_(name not in frozen), name=name) for name in names]
    optimizers = [adamw(model) for name, model in zip(names, models, strict=True) if name not in frozen]
    job.track(**{f"optimizer{number}": optimizer for number, optimizer in enumerate(optimizers)})
    for step in job.steps(samples()):
        for batch in step:
            step.backward(sum(mse(model, batch) for model in models))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def llama(width):
    sizes = {"vocab_size": 11, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(hidden_size=width, tie_word_embeddings=True, **sizes))


def distil(job):
    teacher = job.shard(llama(16).requires_grad_(False), name="teacher")
    student = job.shard(llama(8), name="student")
    job.track(optimizer=(optimizer := adamw(student)))
    for step in job.steps(torch.randint(11, (20, 4))):
        for ids in step:
            step.backward((student(ids).logits - teacher(ids).logits).square().mean())
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("several")

    def start(program, source, **settings):
        return [Leg(program, 0, {"init_from": f"{directory}/0/{source}", **settings})]

    def named(*names, frozen=()):
        return functools.partial(pair, names=names, frozen=frozen)

    cases = {
        "pair": [Leg(pair, 2)],
        "unnamed": [Leg(named(None, None), 2)],
        "distilled": [Leg(distil, 2, {"weight_average": 0.5})],
        "one of them": start(recipe(), "pair#second", init_optimizer=True),
        "by name": start(named("second"), "pair", init_optimizer=True),
        "both": start(pair, "pair", init_optimizer=True),
        "beside another": start(named("teacher", "student", frozen=["teacher"]), "pair#second", init_optimizer=True),
        "no choice": start(recipe(), "pair"),
        "by number": start(named(None), "unnamed"),
    }
    return {name: legs[0] for name, legs in run_legs(directory, [2], cases).items()}


def part(tensors, name):
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


def same(ours, theirs):
    assert ours
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_load_full_gives_one_model_with_its_optimizer(runs):
    whole, second = load_full(runs["pair"].directory), load_full(runs["pair"].directory, model="second")
    same(second["model"], part(whole["model"], "second"))
    [optimizer] = second["optimizer"]
    same(optimizer["state"], part(whole["optimizer"][1]["state"], "second"))
    assert optimizer["param_groups"][0]["params"] == list(dict(Net().named_parameters())) and second["step"] == 2
    assert list(load_full(runs["pair"].directory, model="first.head")["model"]) == ["weight", "bias"]
    with pytest.raises(CheckpointError, match=r"no model or module named 'third'; it has the models first.* second"):
        load_full(runs["pair"].directory, model="third")


def test_a_student_is_exported_alone_with_its_config(runs, tmp_path):
    run = runs["distilled"].directory
    assert not main(["export", run, str(tmp_path / "student"), "--model", "student"])
    student = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "student")
    same(dict(student.state_dict()), part(load_full(run)["model"], "student"))
    assert "lm_head.weight" not in load_file(tmp_path / "student" / "model.safetensors")

    assert not main(["export", run, str(tmp_path / "raw.safetensors"), "--model", "student", "--raw"])
    raw = load_file(tmp_path / "raw.safetensors")
    same(raw, part(runs["distilled"].full["model"], "student"))
    assert not torch.equal(raw["lm_head.weight"], student.lm_head.weight)


def test_without_a_choice_a_file_holds_all_and_a_folder_is_refused(runs, tmp_path):
    done = export(runs["pair"].directory, str(tmp_path / "all.safetensors"))
    same(load_file(done.path), runs["pair"].full["model"])
    assert "--model exports one alone" in done.notices[0]
    with pytest.raises(ConfigError, match=r"teacher.* student, and a folder holds one.*--model"):
        export(runs["distilled"].directory, str(tmp_path / "folder"))
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize(("case", "name"), [("one of them", None), ("by name", None), ("beside another", "student")])
def test_a_run_starts_from_one_model_of_another(runs, case, name):
    ours, theirs = load_full(runs[case].checkpoint.store.uri, model=name), runs["pair"].full
    same(ours["model"], part(theirs["model"], "second"))
    same(ours["optimizer"][0]["state"], part(theirs["optimizer"][1]["state"], "second"))
    assert runs[case].said("filled the model student, and not teacher") == bool(name)


def test_a_run_with_the_same_models_takes_each(runs):
    ours, theirs = runs["both"].full, runs["pair"].full
    same(ours["model"], theirs["model"])
    same([each["state"] for each in ours["optimizer"]], [each["state"] for each in theirs["optimizer"]])


def test_a_source_that_leaves_the_choice_open_is_refused(runs):
    assert runs["no choice"].refused(ConfigError, "has the models first", "pair#first")
    assert runs["by number"].refused(ConfigError, "unnamed#0")
    with pytest.raises(CheckpointError, match=r"choose one, as in .*pair#first"):
        open_source(runs["pair"].directory, list(Net().state_dict()))  # As for a module's initial_weights.
    with pytest.raises(CheckpointError, match="no model or module named 'third'"):
        check_source(f"{runs['pair'].directory}#third", trust=False)


def test_a_model_is_chosen_in_any_storage(runs, location):
    source, target = runs["pair"].checkpoint.store, Storage(location)
    for name in source.list():
        target.put(name, [source.get(name)])
    assert models_at(target.uri) == ["first", "second"] and models_at(f"{target.uri}#second") == []
    found = open_source(f"{target.uri}#second").read([("model", "head.bias")])
    assert torch.equal(found["model", "head.bias"], runs["pair"].full["model"]["second.head.bias"])


def test_a_hash_in_a_path_stays_part_of_it(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(runs["pair"].directory, "try#2")
    shutil.copytree(runs["distilled"].directory, "try")
    assert ("model", "first.head.bias") in open_source("try#2").entries
    assert ("model", "head.bias") in open_source("try#2#first").entries
    assert open_source("try#student#raw").uri == f"{tmp_path}/try#raw#student"
    assert Config(run="b", steps=1, init_from="try#student").init_from == f"{tmp_path}/try#student"
    save_file({"weight": torch.ones(1)}, "a.safetensors")
    with pytest.raises(CheckpointError, match="only in a run"):
        open_source("a.safetensors#student")
