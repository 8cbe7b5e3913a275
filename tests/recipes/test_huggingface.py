import importlib.util
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from elastic_fsdp.cli import main
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.flags import parse
from elastic_fsdp.recipes import hf_tokenizer, huggingface, language
from tests.support.corpus import save_tokenizer, texts
from tests.support.engines import Leg, assert_identical, resumed, run_legs
from tests.support.recipes import SENTENCES, save_tiny_llama, train_on_ranks

transformers = pytest.importorskip("transformers")
LORA = f"{Path(__file__).parents[2]}/examples/lora.py:lora"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "train.jsonl"
    path.write_text("".join(json.dumps({"text": sentence}) + "\n" for sentence in SENTENCES * 3))
    return str(path)


@pytest.fixture(scope="module")
def stock(llama):
    return transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)


@pytest.fixture(scope="module")
def results(llama, data):
    """All runs in one launch, because each process takes seconds to import transformers."""
    flags = {"full": "--lr 2e-2 --warmup-steps 2", "frozen": "--lr 0 --steps 2"}
    if importlib.util.find_spec("peft"):
        flags["lora"] = f"--recipe {LORA} --lr 3e-2 --rank 2"
    common = ["--run", "unused", "--steps", "10", "--global-batch", "8", "--model", llama, "--data", data]
    runs = [parse([*common, *extra.split()]) for extra in flags.values()]
    return dict(zip(flags, train_on_ranks(2, *runs), strict=True))


def test_it_starts_from_the_loss_that_transformers_reports_and_lowers_it(results, llama, stock):
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(llama), 0, 0
    for sentence in SENTENCES[-4:]:
        ids = tokenizer(sentence + " </s>", return_tensors="pt").input_ids
        total, count = total + stock(ids, labels=ids).loss.item() * (ids.numel() - 1), count + ids.numel() - 1
    assert results["full"]["before"]["loss"] == pytest.approx(total / count, abs=1e-5)
    assert results["full"]["after"]["loss"] < 0.7 * total / count


def test_at_rate_zero_the_weights_stay_the_pretrained_ones(results, stock):
    torch.testing.assert_close(results["frozen"]["weights"], stock.state_dict(), rtol=0, atol=0)


def test_a_resized_fine_tuning_is_exported_for_transformers(llama, data, stock, tmp_path):
    def legs(*flags):
        recipe, _ = parse(["--run", "unused", "--steps", "10", "--model", llama, "--data", data, *flags])
        return resumed(recipe, stops=(5, 10))

    cases = {"tuned": legs("--lr", "2e-2", "--warmup-steps", "2"), "unchanged": legs("--lr", "0")}
    ids = transformers.AutoTokenizer.from_pretrained(llama)(SENTENCES[-1], return_tensors="pt").input_ids
    outputs = {}
    for name, outcomes in run_legs(tmp_path, [2, 1], cases).items():
        assert main(["export", outcomes[-1].directory, str(tmp_path / name)]) == 0
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)
        outputs[name] = exported(ids, labels=ids)
    assert torch.equal(outputs["unchanged"].logits, stock(ids).logits)
    assert outputs["tuned"].loss < 0.8 * outputs["unchanged"].loss


def test_the_lora_example_starts_as_the_pretrained_model_and_trains_only_its_adapters(results, stock):
    pytest.importorskip("peft")
    lora = results["lora"]
    assert lora["before"]["loss"] == pytest.approx(results["full"]["before"]["loss"], abs=1e-6)
    assert lora["after"]["loss"] < lora["before"]["loss"] - 0.1
    base = {
        name.removeprefix("base_model.model.").replace(".base_layer", ""): value
        for name, value in lora["weights"].items()
        if "lora_" not in name
    }
    torch.testing.assert_close(base, stock.state_dict(), rtol=0, atol=0)


def test_the_model_is_built_without_its_weights(llama, data):
    model = huggingface(model=llama, data=data).model()
    assert {(parameter.device.type, parameter.dtype) for parameter in model.parameters()} == {("meta", torch.float32)}


def test_running_text_gets_no_end_of_document(llama, tmp_path):
    (tmp_path / "a.txt").write_text("the cat\n\nsees the dog\n")
    (sample,) = huggingface(model=llama, data=tmp_path).data()
    assert transformers.AutoTokenizer.from_pretrained(llama).decode(sample) == "the cat sees the dog"


def test_what_cannot_be_trained_is_refused_by_name(llama, data, tmp_path):
    def refusal(model, **options):
        with pytest.raises(ElasticError) as caught:
            huggingface(model=model, data=data, **options)
        return str(caught.value)

    assert "only 32 positions" in refusal(llama, seq_len=64)
    assert "is not a folder" in refusal(tmp_path / "absent")
    assert "no config.json" in refusal(tmp_path)
    assert "--init-from" in refusal("s3://bucket/model")
    shutil.copy(f"{llama}/config.json", tmp_path)
    assert "tokenizer" in refusal(tmp_path)
    assert "--from-scratch" in refusal(tmp_path / "config.json")
    transformers.BertConfig().save_pretrained(tmp_path)
    assert "bert, which is not a causal language model" in refusal(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("at_once", [1, 7 * 50, 2**26])
def test_the_loss_in_chunks_has_the_bits_of_one_cross_entropy(monkeypatch, dtype, at_once):
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", at_once)
    generator = torch.Generator().manual_seed(0)
    logits = (5 * torch.randn(3, 100, 50, generator=generator)).to(dtype).requires_grad_()
    targets = torch.randint(50, (3, 100), generator=generator)
    targets[1, 40:] = -100
    total, tokens = language.token_loss(logits, targets)
    whole = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    assert torch.equal(total, whole) and tokens == 240
    assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in (total, whole)))


def test_an_untied_embedding_and_head_are_units_and_that_changes_no_bit(llama, data, tmp_path):
    def units(engine):
        return [name for name, module in engine.model.named_modules() if hasattr(module, "reshard")]

    def untied():
        config = transformers.AutoConfig.from_pretrained(llama, tie_word_embeddings=False)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    tied = huggingface(model=llama, data=data, lr=0.01)
    recipes = {
        "tied": tied,
        "untied": replace(tied, model=untied),
        "own loss": replace(tied, model=untied, loss=lambda model, batch: tied.loss(model, batch)),
    }
    cases = {name: [Leg(recipe, 2, {"precision": "bf16"}, after=units)] for name, recipe in recipes.items()}
    runs = {name: legs[0] for name, legs in run_legs(tmp_path, [2], cases).items()}
    layers = ["model.layers.0", "model.layers.1"]
    assert runs["untied"].observed[0] == ["model.embed_tokens", *layers, "lm_head"]
    assert runs["tied"].observed[0] == runs["own loss"].observed[0] == layers
    assert_identical(runs["untied"], runs["own loss"])


@pytest.mark.parametrize("dropout", [None, 0.0, 0.5])
def test_a_tokenizer_whose_ids_are_random_gets_a_warning(tmp_path, caplog, dropout):
    encode = hf_tokenizer.Tokenizer(save_tokenizer(tmp_path, dropout=dropout), 400)
    first, second = ([row.tolist() for row in encode(texts(50), documents=True)] for _ in range(2))
    assert (first != second) == ("cannot be repeated or resumed exactly" in caplog.text) == bool(dropout)
