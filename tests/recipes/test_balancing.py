"""The loss of mixtures of experts and of other families that change it, against transformers' own."""

from dataclasses import replace

import pytest
import torch

from elastic_fsdp.data import terms
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.recipes import hf_loss, huggingface, language
from elastic_fsdp.recipes.hf_model import Blueprint
from tests.support.chat_models import write_rows
from tests.support.engines import Leg, assert_identical, assert_matches_plain, older_fsdp, plain, run_legs
from tests.support.families import scrambled, tiny, tiny_config

transformers = pytest.importorskip("transformers")

ASKS = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
ROWS = [torch.randint(3, 60, (n,), generator=torch.Generator().manual_seed(n)) for n in (9, 2, 5, 7, 3, 8, 4)]
MIXTURES = "qwen2_moe qwen3_moe olmoe gpt_oss granitemoe phimoe jamba ernie4_5_moe minimax_m2 flex_olmo"


def theirs(model, batch):
    """As a plain loop would call transformers on a micro-batch."""
    targets = batch["targets"]
    mask = (targets != -100).long()
    return model(batch["input_ids"], attention_mask=mask, labels=targets, shift_labels=targets, use_cache=False)


def built(family, **changes):
    torch.manual_seed(0)
    model = scrambled(tiny(family, **changes)).train()
    model.balancing_coefficient = hf_loss.balancing_coefficient(model, None)
    return model


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mixtral", ASKS),
        ("gemma2", {"final_logit_softcapping": 0.1, "attn_logit_softcapping": 0.1}),
        *(pytest.param(family, ASKS, marks=pytest.mark.long) for family in MIXTURES.split()),
        pytest.param("jetmoe", {"output_router_logits": True, "aux_loss_coef": 0.3}, marks=pytest.mark.long),
        pytest.param("cohere", {"logit_scale": 0.1}, marks=pytest.mark.long),
        pytest.param("granite", {"logits_scaling": 7.0}, marks=pytest.mark.long),
        pytest.param("deepseek_v3", {}, marks=pytest.mark.long),
        pytest.param("gemma3", {}, marks=pytest.mark.long),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_transformers(family, changes):
    model, batch = built(family, **changes), language.collate(ROWS[:3], isolate=True)
    with torch.random.fork_rng():  # Some routers jitter.
        total, tokens, *metrics = hf_loss.loss(model, batch)
    expected = theirs(model, batch)
    losses = total / tokens, expected.loss
    torch.testing.assert_close(*losses, atol=1e-5, rtol=1e-5)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = (torch.autograd.grad(loss, trained, materialize_grads=True) for loss in losses)
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)
    if "output_router_logits" in changes:
        torch.testing.assert_close(metrics[0]["aux_loss"] / tokens, expected.aux_loss)


def test_packed_documents_stay_apart_and_evaluation_only_shows_the_balancing_loss():
    model, apart = built("mixtral", **ASKS), language.collate(ROWS[:3], isolate=True)
    real = apart["targets"] != -100
    packed = {name: value[real][None] for name, value in apart.items()}
    packed["position_ids"] = real.nonzero()[None, :, 1]
    torch.testing.assert_close(hf_loss.loss(model, packed), hf_loss.loss(model, apart))

    total, tokens, metrics = hf_loss.loss(model.eval(), apart)
    expected = theirs(model, apart)
    torch.testing.assert_close(metrics["aux_loss"] / tokens, expected.aux_loss)
    torch.testing.assert_close(total / tokens, expected.loss - 0.3 * expected.aux_loss)
    nothing = apart | {"targets": torch.full_like(apart["targets"], -100)}
    assert hf_loss.loss(model.train(), nothing)[:2] == (0, 0)


def test_the_config_decides_unless_the_flag_does_and_what_differs_is_said(caplog):
    with torch.device("meta"):
        off, dense, z = tiny("mixtral"), tiny("llama"), tiny("llama", z_loss_coefficient=0.1)
    assert [hf_loss.balancing_coefficient(off, asked) for asked in (0.5, 0)] == [0.5, 0]
    assert hf_loss.balancing_coefficient(dense, None) == 0 and not caplog.text
    assert hf_loss.balancing_coefficient(off, None) == 0 and "--router-aux-loss-coef 0.001 adds it" in caplog.text
    assert hf_loss.balancing_coefficient(z, None) == 0 and "leaves out the z-loss" in caplog.text
    with pytest.raises(ConfigError, match="no balancing loss for a llama"):
        hf_loss.balancing_coefficient(dense, 0.1)


def test_a_run_of_the_first_release_keeps_its_loss():
    blueprint = Blueprint(tiny_config("mixtral", **ASKS))
    assert blueprint.build(0.3).balancing_coefficient == 0.3
    with terms.under(terms.Terms(terms.FIRST_EDITION)):
        assert not hasattr(blueprint.build(0.3), "balancing_coefficient")
        assert replace(blueprint, balancing=0.3).build(0.3).balancing_coefficient == 0.3


@pytest.mark.long
@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_it_trains_alike_at_any_size_though_most_experts_get_no_token(tmp_path, lora):
    folder = str(tmp_path / "model")
    built("mixtral", **ASKS, num_local_experts=32).save_pretrained(folder)
    data = write_rows(tmp_path / "a.jsonl", [{"input_ids": row.tolist()} for row in ROWS])
    recipe = replace(
        huggingface(model=folder, data=data, warmup_steps=0, **lora),
        optimizer=lambda model: torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3),
    )
    few = {"global_batch": 7}
    cases = {
        "resized": [Leg(recipe, stop, few) for stop in (1, 3)],
        "recomputed": [Leg(recipe, 3, few | {"activation_checkpointing": True})],
        "older": [None, Leg(recipe, 3, few, around=older_fsdp)],
    }
    runs = {name: legs[-1] for name, legs in run_legs(tmp_path, [2, 3], cases).items()}
    assert runs["resized"].exact and runs["resized"].steps[0].metrics["aux_loss"] > 1
    assert_identical(runs["resized"], runs["recomputed"])
    assert_identical(runs["resized"], runs["older"])

    def loss(model, batch):
        tokens = (batch["targets"] != -100).sum()
        return theirs(model, batch).loss * tokens, tokens

    if not lora:
        stock = replace(recipe, model=lambda: transformers.AutoModelForCausalLM.from_pretrained(folder), loss=loss)
        assert_matches_plain(runs["resized"], plain(stock, 3, **few))
