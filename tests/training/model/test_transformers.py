"""Models of transformers and peft, filled shard by shard from what save_pretrained wrote."""

import json

import pytest
import torch

from elastic_fsdp.errors import CheckpointError
from tests.support.engines import Leg, assert_matches_plain, plain, recipe, run_legs

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def tiny(**changes):
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaConfig(**{"vocab_size": 31, "tie_word_embeddings": True, **sizes, **changes})


def on_meta(folder=None):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny(), dtype=torch.float32)
    model.initial_weights = folder
    return model


def whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def language(model):
    return recipe(
        model=model,
        data=lambda: list(torch.randint(31, (20, 6), generator=torch.Generator().manual_seed(0))),
        loss=lambda model, batch: model(input_ids=batch, labels=batch).loss,
        optimizer=lambda model: torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3, 0.9),
    )


def units(engine):
    return [name for name, module in engine.model.named_modules() if hasattr(module, "reshard")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    from safetensors.torch import save_file

    directory = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(3)
    model = transformers.LlamaForCausalLM(tiny()).bfloat16()
    model.save_pretrained(directory / "causal")
    model.model.save_pretrained(directory / "base")
    renamed = {name.replace("mlp", "ffn"): value for name, value in model.model.state_dict().items()}
    save_file({f"model.{name}": value for name, value in renamed.items()}, directory / "renamed.safetensors")
    return {path.stem: str(path) for path in directory.iterdir()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, folders):
    causal, few = folders["causal"], {"global_batch": 6}
    tuned, adapted = language(lambda: on_meta(causal)), language(lambda: lora(on_meta(causal)))
    cases = {
        "meta": [Leg(tuned, 1, few, after=units), Leg(tuned, 3, few | {"activation_checkpointing": True})],
        "base": [Leg(language(lambda: on_meta(folders["base"])), 0)],
        "renamed": [Leg(language(lambda: on_meta(folders["renamed"])), 0)],
        "scratch": [Leg(language(on_meta), 0)],
        "lora on meta": [Leg(adapted, 0), Leg(adapted, 3, few)],
        "lora": [Leg(language(lambda: lora(whole(causal))), stop, few) for stop in (1, 3)],
    }
    return run_legs(tmp_path_factory.mktemp("runs"), (2, 1), cases)


def test_a_llama_on_the_meta_device_trains_like_the_pretrained_one(runs, folders):
    assert_matches_plain(runs["meta"][-1], plain(language(lambda: whole(folders["causal"])), 3, global_batch=6))
    assert runs["meta"][0].observed[0] == ["model.layers.0", "model.layers.1"]
    assert runs["meta"][0].checkpoint.manifest.ties[("model", "lm_head.weight")]


def test_a_base_models_files_get_their_prefix(runs, folders):
    torch.testing.assert_close(runs["base"][0].full["model"], dict(whole(folders["causal"]).state_dict()))


def test_weights_under_other_names_never_start_as_noise(runs):
    assert runs["renamed"][0].refused(CheckpointError, "ffn", "mlp", "no known conversion")


def test_without_files_it_starts_as_transformers_would(runs):
    weights = runs["scratch"][0].full["model"]
    assert weights["model.layers.0.mlp.up_proj.weight"].std() == pytest.approx(0.02, rel=0.2)
    assert weights["model.norm.weight"].tolist() == [1] * 16


def test_lora_trains_only_its_adapters(runs, folders):
    case = language(lambda: lora(whole(folders["causal"])))
    assert_matches_plain(runs["lora"][-1], plain(case, 3, global_batch=6))
    state = runs["lora"][-1].full["optimizer"][0]["state"]
    assert len(state) == 8 and all("lora_" in name for name in state)


def test_lora_on_the_meta_device_starts_as_no_change(runs, folders):
    start = runs["lora on meta"][0].full["model"]
    assert all(value.any() != ("lora_B" in name) for name, value in start.items())
    case = language(lambda: lora(whole(folders["causal"])))
    assert_matches_plain(runs["lora on meta"][-1], plain(case, 3, weights=start, global_batch=6))


def test_the_checkpoint_holds_what_an_export_needs(runs, folders):
    key = ("export", "hf")
    facts, adapted = (runs[name][-1].checkpoint.read([key])[key] for name in ("meta", "lora"))
    assert json.loads(facts["config"])["hidden_size"] == 16 and json.loads(facts["config"])["use_cache"]
    assert facts["peft"] is None and len(adapted["peft"]["layers"]) == 4
    assert adapted["name_or_path"] == folders["causal"]
