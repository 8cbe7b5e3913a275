import math

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipes import hf_loss, hf_model
from elastic_fsdp.training.measure import flops
from elastic_fsdp.training.measure.flops import FlopMeter, peak_flops
from elastic_fsdp.training.passes.loss_divisor import divisor_of

SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 50}


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(flops, "compiled_graphs", lambda: 0)


def step(meter, loss, *batches, index=0):
    for batch in batches:
        with meter.micro_batch(MicroBatch(index, 1, batch)):
            loss(batch).backward()
    return meter.end_step()


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10G", 70),
        ("NVIDIA L40S", 362),
        ("NVIDIA L4", 121),
        ("NVIDIA RTX A4000", math.nan),
    ],
)
def test_a_gpu_is_known_by_whole_words_of_its_name(name, tflops):
    assert peak_flops(name) == pytest.approx(tflops * 1e12, nan_ok=True)


def test_the_count_follows_the_batches_size_and_leaves_out_fillers_frozen_weights_and_recomputing():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8).requires_grad_(False), nn.Tanh())
    meter, one_product = FlopMeter(None, may_count=True), 2 * 8 * 8

    def loss(batch):
        return checkpoint(model, batch, use_reentrant=False).sum()

    assert math.isnan(step(meter, loss, torch.ones(1, 8)))
    assert step(meter, loss, torch.ones(2, 8), torch.ones(5, 8)) == 7 * 4 * one_product
    assert step(meter, loss, torch.ones(2, 8), index=None) == 0


@pytest.mark.parametrize(("may_count", "graphs"), [(False, 0), (True, 1)])
def test_nothing_is_counted_where_that_could_change_the_training(monkeypatch, may_count, graphs):
    monkeypatch.setattr(flops, "compiled_graphs", lambda: graphs)
    meter, model = FlopMeter(None, may_count=may_count), nn.Linear(8, 1)
    assert all(math.isnan(step(meter, model, torch.ones(8))) for _ in range(3))


def test_a_recipe_must_state_a_number():
    with pytest.raises(RecipeError, match=r"Recipe\.flops must return a number, but returned a NoneType"):
        step(FlopMeter(lambda batch: None, may_count=True), nn.Linear(8, 1), torch.ones(8))


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**SMALL, num_key_value_heads=2, head_dim=16),
        transformers.Qwen2Config(**SMALL, num_key_value_heads=4, tie_word_embeddings=True),
        transformers.GPT2Config(**SMALL),
    ],
    ids=lambda config: config.model_type,
)
def test_the_formula_for_a_decoder_gives_what_torch_counts(config):
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    batch = dict.fromkeys(("input_ids", "targets"), torch.ones(2, 24, dtype=torch.int64))
    meter = FlopMeter(None, may_count=True)
    meter.end_step()
    counted = step(meter, lambda batch: hf_loss.loss(model, batch)[0], batch)
    assert hf_model.Blueprint(config).flops()(model, batch) == pytest.approx(counted, rel=0.001)


@pytest.mark.parametrize("config", [transformers.MixtralConfig(), transformers.MambaConfig()], ids=["experts", "mamba"])
def test_other_models_get_no_formula(config):
    assert hf_model.Blueprint(config).flops() is None


def test_a_loss_that_is_divided_by_a_number_can_be_looked_at_while_it_is_counted():
    meter, layer, divisors = FlopMeter(None, may_count=True), nn.Linear(2, 2), []

    def loss(batch):
        divisors.append(divisor_of(mean := layer(batch).sum() / 3))
        return mean

    assert [step(meter, loss, torch.ones(3, 2)) > 0 for _ in range(2)] == [False, True]
    assert divisors == [3, 3]
