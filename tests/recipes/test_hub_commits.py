"""A run stays with the commit that a name on the Hub stood for when it began."""

import json
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from elastic_fsdp import Config, ElasticTrainer, load_full
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.cli import main as command
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes import huggingface
from elastic_fsdp.train import main
from tests.support.chat_models import TEMPLATE, chat, save_chat_model, write_rows
from tests.support.cluster import cluster
from tests.support.hub import NAME, TOKEN, client_of, serving
from tests.support.in_process import fit

transformers = pytest.importorskip("transformers")
constants = pytest.importorskip("huggingface_hub.constants")


@pytest.fixture
def hub(tmp_path):
    with serving() as hub, client_of(hub.endpoint, tmp_path / "home"):
        hub.first = hub.push(save_chat_model(tmp_path / "first"))
        yield hub


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "a.jsonl", [chat(f"question {n}", f"answer {n}") for n in range(8)])


def move_on(hub, folder, **config):
    save_chat_model(folder, "Now: " + TEMPLATE)
    old = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(old | {"rms_norm_eps": 0.5} | config))
    hub.push(folder)


def commits(run):
    with open_checkpoint(run) as checkpoint:
        return [value for key, value in checkpoint.manifest.info["data"]["kept"].items() if NAME in key]


def files_with_token(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_a_resume_and_an_export_use_the_first_commit_after_the_model_has_moved_on(hub, data, tmp_path, monkeypatch):
    run, whole = str(tmp_path / "run"), str(tmp_path / "whole")
    names = {"model": NAME, "tokenizer": f"{NAME}@main", "chat_template": NAME, "data": data, "lr": 0.01}
    fit(whole, huggingface(**names), steps=3)
    fit(run, huggingface(**names), steps=1)
    move_on(hub, tmp_path / "second")

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another machine"))
    events = fit(run, huggingface(**names), steps=2)
    assert any(f"stays with {NAME}@{hub.first}" in event.message for event in events)
    assert command(["export", run, str(tmp_path / "out")]) == 0
    assert [each for each in hub.downloads if "safetensors" in each[1]] == [(hub.first, "model.safetensors")]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rms_norm_eps != 0.5

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    fit(run, huggingface(**names), steps=3)
    torch.testing.assert_close(load_full(run)["model"], load_full(whole)["model"], atol=0, rtol=0)
    assert not hub.requests and not files_with_token(tmp_path / "run", tmp_path / "out")


@pytest.mark.long
def test_the_command_does_not_even_read_the_newer_commit(hub, data, tmp_path, capsys):
    flags = ["--in-process", "--device", "cpu", "--global-batch", "2", "--model", NAME, "--data", data]
    assert main([*flags, "--run", str(tmp_path / "run"), "--steps", "1"]) == 0
    move_on(hub, tmp_path / "second", model_type="unknown")
    assert main([*flags, "--run", str(tmp_path / "run"), "--steps", "2"]) == 0
    assert main([*flags, "--run", str(tmp_path / "b"), "--branch-from", str(tmp_path / "run"), "--steps", "3"]) == 0
    assert main([*flags, "--run", str(tmp_path / "b"), "--eval-data", data, "--eval-only"]) == 0
    assert {commit for commit, _ in hub.downloads} == {hub.first} and commits(str(tmp_path / "b")) == [hub.first]
    assert main([*flags, "--run", str(tmp_path / "new"), "--steps", "2"]) != 0
    capsys.readouterr()
    assert main([*flags, "--run", str(tmp_path / "c"), "--branch-from", str(tmp_path / "absent"), "--steps", "2"]) != 0
    assert "error: there is no run at" in capsys.readouterr().err


@pytest.mark.parametrize(
    "how", ["init_from", *(pytest.param(how, marks=pytest.mark.long) for how in ("initial_weights", "own data"))]
)
def test_a_recipe_of_ones_own_keeps_its_commit_too(hub, data, tmp_path, how):
    local = huggingface(model=tmp_path / "first", from_scratch=True, data=data, lr=0)

    def model():
        built = local.model()
        built.initial_weights = NAME
        return built

    own_data = replace(huggingface(model=NAME, data=data, lr=0), data=local.data) if how == "own data" else local
    recipe = replace(local, model=model) if how == "initial_weights" else own_data
    fit(run := str(tmp_path / "run"), recipe, steps=1, init_from=NAME if how == "init_from" else None)
    assert commits(run) == [hub.first]
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "first")
    torch.testing.assert_close(load_full(run)["model"], dict(stock.state_dict()))


def test_with_the_hub_out_of_reach_the_cached_tokenizer_is_used_at_once(hub, data, caplog, monkeypatch):
    expected = huggingface(model=NAME, data=data).data()[0]
    assert "cannot be reached" not in caplog.text
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waits for the Hub"))
    torch.testing.assert_close(huggingface(model=NAME, data=data).data()[0], expected)
    assert f"the Hub cannot be reached, so the tokenizer of {NAME} comes from its cache" in caplog.text


@pytest.mark.long
def test_the_check_passes_on_a_gated_model(hub, data, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))  # For the check's own processes.
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    assert main(["--check", "--device", "cpu", "--global-batch", "4", "--model", NAME, "--data", data]) == 0


def test_what_the_hub_cannot_give_is_refused_with_the_fix(hub, data, tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base", "r": 4}')
    hub.push(tmp_path / "adapter", "adapter")
    with pytest.raises(RecipeError, match=r"only an adapter.*--model owner/base --lora-rank 4"):
        huggingface(model=f"{NAME}@adapter", data=data)
    with pytest.raises(RecipeError, match=r"--tokenizer owner/other: .*check the name"):
        huggingface(model=NAME, tokenizer="owner/other", data=data)


@pytest.mark.ray
@pytest.mark.long
def test_nodes_get_the_drivers_login_and_download_once(data, tmp_path, capfd, monkeypatch):
    import ray

    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    with cluster() as nodes, serving() as hub:
        for number, cpus in enumerate((2, 1)):
            nodes.add_node(cpus, env_vars={"HF_HOME": str(tmp_path / f"node {number}")})
        first = hub.push(save_chat_model(tmp_path / "first"))
        monkeypatch.setenv("RAY_ADDRESS", nodes.address)
        with client_of(hub.endpoint, tmp_path / "driver"):
            recipe = huggingface(model=NAME, data=data, lora_rank=2)
            move_on(hub, tmp_path / "second")
            config = Config(run=str(tmp_path / "run"), steps=2, global_batch=3, micro_batch=1, workers=3, device="cpu")
            ElasticTrainer(recipe, config).fit()
        ray.shutdown()
        assert not files_with_token(tmp_path / "run", Path(os.environ["RAY_TMPDIR"]), *tmp_path.glob("node *"))
    assert Counter(each for each in hub.downloads if "safetensors" in each[1]) == {(first, "model.safetensors"): 2}
    assert commits(config.run) == [first] and TOKEN not in "".join(capfd.readouterr())
