"""transformers 4 finds its own names in the config of an export, if it wrote the original."""

import json

import pytest

from elastic_fsdp.checkpoint.export.weights import export
from tests.support.exports import config_in, reloaded, run_of

LINEAR = {"rope_type": "linear", "factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
OLDER = {
    "llama": {"rope_theta": 10000.0, "rope_scaling": None},
    "gpt_neox": {"rotary_emb_base": 123, "rotary_pct": 0.5},
    "gemma3_text": {"rope_theta": 123.0, "rope_local_base_freq": 45.0, "rope_scaling": LINEAR},
    "phi3": {"rope_theta": 123.0, "rope_scaling": LONG},
    "qwen3_moe": {"rope_theta": 123.0, "num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 4},
}


def exported(transformers, tmp_path, kind, change=lambda config: None):
    settings = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
    settings |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 2}
    settings |= {"bos_token_id": 1, "model_type": kind, "transformers_version": "4.57.6"}
    settings |= {"num_hidden_layers": 6} if kind == "gemma3_text" else {}  # It has both types of layer.
    (origin := tmp_path / "origin").mkdir()
    (origin / "config.json").write_text(json.dumps(settings | OLDER[kind]))
    change(config := transformers.AutoConfig.from_pretrained(origin))
    model = transformers.AutoModelForCausalLM.from_config(config)
    done = export(run_of(tmp_path / "run", model), str(out := tmp_path / "out"))
    assert reloaded(out).config.rope_parameters == config.rope_parameters
    return config_in(out), any("older readers" in notice for notice in done.notices)


@pytest.mark.parametrize("kind", OLDER)
def test_settings_stay_where_older_readers_look_for_them(transformers, tmp_path, kind):
    config, warned = exported(transformers, tmp_path, kind)
    assert config.items() >= OLDER[kind].items() and not warned


def test_they_stay_when_an_export_is_trained_further(transformers, tmp_path):
    first, _ = exported(transformers, tmp_path, "qwen3_moe")
    export(run_of(tmp_path / "further", reloaded(tmp_path / "out")), str(tmp_path / "second"))
    assert config_in(tmp_path / "second") == first


def test_an_older_name_has_the_value_that_the_recipe_has_set(transformers, tmp_path):
    changes = {"num_experts": 2, "vocab_size": 9, "pad_token_id": 1}
    config, warned = exported(transformers, tmp_path, "qwen3_moe", lambda config: config.update(changes))
    assert config.items() >= (OLDER["qwen3_moe"] | changes).items() and not warned


def test_rotary_settings_that_the_recipe_has_changed_are_not_the_originals(transformers, tmp_path):
    config, warned = exported(transformers, tmp_path, "llama", lambda config: config.rope_parameters.update(LINEAR))
    assert "rope_scaling" not in config and warned
