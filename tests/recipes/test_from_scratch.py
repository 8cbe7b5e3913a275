import json
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from elastic_fsdp import Config, load_full
from elastic_fsdp.cli import main
from elastic_fsdp.errors import ConfigError, DataError, RecipeError, ResumeMismatch
from elastic_fsdp.flags import parse
from elastic_fsdp.recipes import gpt, huggingface, llama
from tests.support.in_process import fit, of_kind
from tests.support.recipes import SENTENCES, save_tiny_llama, save_tokens, train_on_ranks

transformers = pytest.importorskip("transformers")
SIZES = {"layers": 1, "width": 16, "heads": 2, "seq_len": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokens(model, tmp_path_factory):
    return save_tokens(tmp_path_factory.mktemp("tokens"), model, SENTENCES * 4)


@pytest.fixture(scope="module")
def other(model, tmp_path_factory):
    """A tokenizer of the same size, in which two words have changed places."""
    file = shutil.copytree(model, tmp_path_factory.mktemp("other") / "model") / "tokenizer.json"
    stored = json.loads(file.read_text())
    words = stored["model"]["vocab"]
    words["cat"], words["dog"] = words["dog"], words["cat"]
    file.write_text(json.dumps(stored))
    return file.parent


def test_a_llama_learns_from_a_token_folder_and_is_exported_with_its_tokenizer(tokens, tmp_path):
    flags = f"--recipe llama --data {tokens} --layers 1 --width 24 --heads 2 --kv-heads 1 --seq-len 16 --tie-embeddings"
    recipe, _ = parse(shlex.split(f"--run unused --steps 1 {flags} --lr 2e-2 --warmup-steps 1"))
    events = fit(str(tmp_path / "run"), recipe, steps=15, global_batch=4, micro_batch=4, loaders=0)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert (exported.config.vocab_size, exported.generation_config.eos_token_id) == (len(tokenizer), 1)
    assert [
        exported.model.layers[0].mlp.up_proj.out_features,
        exported.model.layers[0].self_attn.k_proj.out_features,
    ] == [64, 12]
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    assert of_kind(events, "step", "metrics")[0]["loss"] == pytest.approx(math.log(len(tokenizer)), abs=0.1)
    ids = tokenizer(SENTENCES[0], return_tensors="pt").input_ids
    assert exported(ids, labels=ids).loss < 0.7 * math.log(len(tokenizer))


def test_a_resume_on_ids_of_another_tokenizer_is_refused_although_the_data_may_change(tokens, other, tmp_path):
    fit(tmp_path / "run", llama(data=tokens, **SIZES), steps=1, loaders=0)
    recipe = llama(data=save_tokens(tmp_path / "new", other), **SIZES)
    with pytest.raises(DataError, match=f"has trained on ids of the tokenizer .* made by {other}"):
        fit(tmp_path / "run", recipe, steps=2, loaders=0, allow_changes=("data",))


def test_a_resume_with_other_heads_is_refused_although_every_shape_fits(tokens, tmp_path):
    fit(str(tmp_path), llama(data=tokens, **SIZES), steps=1, global_batch=2, loaders=0)
    with pytest.raises(ResumeMismatch, match="num_attention_heads is 2 in the checkpoint and 4"):
        fit(str(tmp_path), llama(data=tokens, **(SIZES | {"heads": 4})), steps=2, global_batch=2, loaders=0)


@pytest.fixture
def untrained(tokens, tmp_path):
    """Configurations of two families, each with a recipe that leaves its initial weights as they are."""
    shared = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    shared |= {"initializer_range": 0.1, "bos_token_id": None, "eos_token_id": None}
    configs = [
        transformers.GPT2Config(n_positions=64, **shared),
        transformers.MixtralConfig(intermediate_size=32, num_key_value_heads=2, pad_token_id=0, **shared),
    ]
    recipes = []
    for config in configs:
        config.to_json_file(file := tmp_path / f"{config.model_type}.json")
        recipes.append(huggingface(model=file, from_scratch=True, data=tokens, seq_len=16, lr=0))
    return list(zip(configs, recipes, strict=True))


def test_random_weights_are_drawn_as_transformers_would(untrained, tmp_path):
    for config, recipe in untrained:
        assert all(parameter.is_meta for parameter in recipe.model().parameters())
        fit(run := str(tmp_path / config.model_type), recipe, steps=1, global_batch=2, loaders=0)
        weights = load_full(run)["model"]
        torch.manual_seed(0)
        for name, stock in transformers.AutoModelForCausalLM.from_config(config).state_dict().items():
            assert weights[name].std().item() == pytest.approx(stock.std().item(), rel=0.2), name
            assert torch.equal(*(each == each.round() for each in (weights[name], stock))), name


@pytest.mark.long
def test_random_weights_are_the_same_at_any_world_size(untrained):
    config = Config(run="unused", steps=1, global_batch=4, micro_batch=2, loaders=0)
    runs = [(recipe, config) for _, recipe in untrained]
    torch.testing.assert_close(train_on_ranks(1, *runs), train_on_ranks(2, *runs), rtol=0, atol=0)


def test_from_scratch_the_weights_are_left_alone_and_the_defaults_are_others(model, tokens):
    recipe = huggingface(model=model, from_scratch=True, data=tokens)
    group = recipe.optimizer(torch.nn.Linear(1, 1)).param_groups[0]
    assert not hasattr(recipe.model(), "initial_weights") and (group["lr"], group["weight_decay"]) == (3e-4, 0.1)


def test_text_gets_the_tokenizer_of_a_flag_or_of_the_token_files_beside_it(model, tokens, other, tmp_path):
    text = tmp_path / "a.txt"
    text.write_text("cat dog")
    cat, dog = transformers.AutoTokenizer.from_pretrained(model)("cat dog").input_ids
    config = shutil.copy(Path(model, "config.json"), tmp_path)
    for make, options in ((llama, SIZES), (huggingface, {"model": config, "from_scratch": True})):
        assert make(data=tokens, eval_data=text, **options).eval_data()[0].tolist() == [cat, dog]
        assert make(data=text, tokenizer=other, **options).data()[0].tolist() == [dog, cat]
    with pytest.raises(ConfigError, match="give --tokenizer, or for token ids --vocab-size"):
        llama(data=text)
    np.save(tmp_path / "ids.npy", np.arange(9))
    with pytest.raises(RecipeError, match=r"the tokenizer of .*absent cannot be loaded"):
        huggingface(model=model, tokenizer=tmp_path / "absent", data=tmp_path / "ids.npy", seq_len=4)
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        llama(data=text, vocab_size=9)


def test_tokens_that_do_not_fit_the_model_are_named(model, tokens, other, tmp_path, caplog):
    others = save_tokens(tmp_path / "others", other)
    with pytest.raises(DataError, match=f"made by the tokenizer {other}.* the model's is {model}"):
        huggingface(model=model, data=others)
    with pytest.raises(DataError, match=f"made by the tokenizer {model}.* the model's is {other}"):
        llama(data=tokens, tokenizer=other)
    with pytest.raises(DataError, match=f"in several ways: {tokens} by .*; {others} by"):
        llama(data=tokens, eval_data=others)
    with pytest.raises(DataError, match=r"the default GPT reads bytes; .* --recipe llama"):
        gpt(data=tokens)
    with pytest.raises(DataError, match="the model has only 5 embeddings"):
        llama(data=tokens, vocab_size=5)
    shutil.copy(Path(model, "config.json"), tmp_path)
    huggingface(model=tmp_path, data=others)
    assert "cannot be compared with the model's" in caplog.text
