"""A folder is like the one that the model came from."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp import Recipe
from elastic_fsdp.checkpoint.export import folder
from elastic_fsdp.checkpoint.export.description import Origin, description_in
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.cli import main
from elastic_fsdp.errors import ConfigError
from tests.support import in_process
from tests.support.exports import TOKENS, changed, config_in, reloaded, run_of

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def weights_in(path):
    return {name: tensor for file in path.glob("*.safetensors") for name, tensor in load_file(file).items()}


def dtypes_in(path):
    return {name: tensor.dtype for name, tensor in weights_in(path).items()}


@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.parametrize("name", [pytest.param("gpt2", marks=pytest.mark.long), "mixtral", "mixed"])
def test_an_untrained_model_leaves_as_it_came(pretrained, tmp_path, monkeypatch, name, first_release):
    monkeypatch.setattr(folder, "SHARD_BYTES", 4000)
    model = reloaded(pretrained / name, dtype=torch.float32, use_cache=False, attn_implementation="eager")
    model.config.architectures = None
    run = run_of(tmp_path / "run", model, first_release=first_release)
    assert main(["export", run, str(tmp_path / "out"), "--dtype", "original"]) == 0
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(pretrained / name), rtol=0, atol=0)
    assert config_in(tmp_path / "out") == config_in(pretrained / name)
    assert config_in(tmp_path / "out", "generation_config.json")["use_cache"]
    assert reloaded(tmp_path / "out")(TOKENS).logits.equal(reloaded(pretrained / name)(TOKENS).logits)


def test_files_keep_the_modules_names_and_by_default_the_stored_dtype(pretrained, tmp_path):
    model = reloaded(pretrained / "mixed", dtype=torch.float32)
    run = run_of(tmp_path / "run", model)
    export(run, str(tmp_path / "out"))
    assert set(dtypes_in(tmp_path / "out").values()) == {torch.float32}
    export(run, str(tmp_path / "a.safetensors"), dtype="original")
    export(run, str(tmp_path / "a.pt"), dtype="original")
    expected = {name: each if "correction" in name else each.bfloat16() for name, each in model.state_dict().items()}
    for found in (load_file(tmp_path / "a.safetensors"), torch.load(tmp_path / "a.pt")["model"]):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.long
def test_the_original_is_remembered_through_init_from_and_resumes_once_it_has_gone(transformers, pretrained, tmp_path):
    origin = shutil.copytree(pretrained / "mixed", tmp_path / "origin")
    config = transformers.AutoConfig.from_pretrained(origin)
    config.name_or_path = ""
    recipe = Recipe(
        model=lambda: transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        data=lambda: TOKENS.repeat(8, 1),
        loss=lambda model, ids: model(input_ids=ids, labels=ids).loss,
    )

    def fit(run, **settings):
        in_process.fit(tmp_path / run, recipe, global_batch=2, loaders=0, **settings)

    fit("a", steps=1, init_from=str(origin), export=tmp_path / "first")
    assert (tmp_path / "first/tokenizer.json").exists()
    shutil.rmtree(origin)
    fit("a", steps=2)
    fit("b", steps=1, init_from=str(tmp_path / "a"), export=tmp_path / "second")
    for out in ("first", "second"):
        assert dtypes_in(tmp_path / out) == dtypes_in(pretrained / "mixed")
    assert dtypes_in(tmp_path / "second")[BIAS] == torch.float32
    with open_checkpoint(tmp_path / "b") as checkpoint:
        assert len(description_in(checkpoint)["original"]["dtypes"]) == 2  # Whatever the number of layers.


def test_without_files_the_dtype_is_the_configs_or_the_stored_one(transformers, pretrained, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(pretrained / "tied"))
    for number, (named, expected) in enumerate([(None, torch.float32), ("bfloat16", torch.bfloat16)]):
        model.export_origin = Origin(tokenizer=str(pretrained / "tied"), dtype=named)
        out = tmp_path / f"out{number}"
        assert export(run_of(tmp_path / str(number), model), str(out), dtype="original").notices == []
        assert set(dtypes_in(out).values()) == {expected}

    del model.export_origin
    model.name_or_path = str(tmp_path / "gone")
    done = export(run_of(tmp_path / "old", model, first_release=True), str(tmp_path / "out"), dtype="original")
    assert "gone does not tell its dtype" in done.notices[0]


@pytest.mark.parametrize("in_the_config", [False, True])
def test_the_chat_template_is_the_one_that_training_used(transformers, pretrained, tmp_path, in_the_config):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained / "tied")
    tokenizer.chat_template = {"default": "own", "tool_use": "tools", "rag": "documents"}
    tokenizer.save_pretrained(tmp_path / "tokenizer", save_jinja_files=not in_the_config)
    model = reloaded(pretrained / "tied")
    for name, expected in (("", tokenizer.chat_template), ("mine", {"default": "mine", "rag": "documents"})):
        model.export_origin = Origin(str(pretrained / "tied"), str(tmp_path / "tokenizer"), name or None)
        export(run_of(tmp_path / f"run{name}", model), str(tmp_path / f"out{name}"))
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / f"out{name}").chat_template == expected


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "added_tokens.json"])
def test_a_tokenizer_that_has_changed_since_the_run_began_is_taken_only_on_request(pretrained, tmp_path, name):
    origin, out = shutil.copytree(pretrained / "tied", tmp_path / "origin"), tmp_path / "out"
    run = run_of(tmp_path / "run", reloaded(origin))
    (origin / name).write_text("{}")
    with pytest.raises(ConfigError, match=rf"origin is not the one that the run began with \({name}\)"):
        export(run, str(out))
    assert not out.exists()
    export(run, str(out), tokenizer=str(origin))
    assert (out / name).read_text() == "{}"


def test_a_tokenizer_that_has_gone_is_not_replaced_by_the_models_own(pretrained, tmp_path):
    chosen = shutil.copytree(pretrained / "tied", tmp_path / "chosen")
    (chosen / "chat_template.jinja").write_text("chosen")
    model = reloaded(pretrained / "tied")
    model.export_origin = Origin(str(pretrained / "tied"), str(chosen))
    run = run_of(tmp_path / "run", model)
    chosen.rename(tmp_path / "moved")
    with pytest.raises(ConfigError, match="tied is not the one that the run began with"):
        export(run, str(tmp_path / "out"))
    [notice] = export(run_of(tmp_path / "unseen", model), str(tmp_path / "out")).notices
    assert f"no tokenizer was found at {chosen}, so it is that of" in notice


def test_a_model_with_vision_has_its_processor_and_no_path_of_the_trainers(transformers, pretrained, tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.AutoConfig.from_pretrained(pretrained / "tied", use_cache=False)
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=32), text_config=text
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(origin := tmp_path / "origin")
    for name in ("preprocessor_config.json", "processor_config.json", "training_args.bin"):
        (origin / name).write_text(json.dumps({"name": name}))
    assert str(pretrained) in (origin / "config.json").read_text()

    model = changed(transformers.LlavaForConditionalGeneration.from_pretrained(origin))
    export(run_of(tmp_path / "run", model), str(out := tmp_path / "out"), tokenizer=str(pretrained / "tied"))
    model.save_pretrained(tmp_path / "theirs")
    torch.testing.assert_close(weights_in(out), weights_in(tmp_path / "theirs"), rtol=0, atol=0)
    assert {"preprocessor_config.json", "processor_config.json", "tokenizer.json"} <= {
        path.name for path in out.iterdir()
    }
    assert not (out / "training_args.bin").exists()
    assert str(pretrained) not in (out / "config.json").read_text() and config_in(out)["text_config"]["use_cache"]


def test_files_of_the_hub_come_from_the_commit_that_was_loaded(transformers, peft, pretrained, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "cache/models--owner--tiny"

    def push(commit):
        snapshot = shutil.copytree(pretrained / "mixed", repository / "snapshots" / commit)
        (snapshot / "chat_template.jinja").write_text(commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    push("a" * 40)
    model = peft.get_peft_model(reloaded("owner/tiny", dtype=torch.float32), peft.LoraConfig(target_modules=["q_proj"]))
    run = run_of(tmp_path / "run", model)
    push("b" * 40)
    export(run, str(tmp_path / "merged"), dtype="original")
    export(run, str(tmp_path / "adapter"), adapter=True)
    assert (tmp_path / "merged/chat_template.jinja").read_text() == "a" * 40
    assert dtypes_in(tmp_path / "merged") == dtypes_in(pretrained / "mixed")
    config = config_in(tmp_path / "adapter", "adapter_config.json")
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/tiny", "a" * 40)
    done = export(run_of(tmp_path / "later", model), str(tmp_path / "guessed"))
    assert "had other commits too" in done.notices[-1]
