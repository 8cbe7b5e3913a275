"""Runs that start from a converted layout, or from a folder of Trainer's with its optimizer."""

from functools import partial

import peft
import pytest
import torch

from elastic_fsdp.errors import CheckpointError
from tests.support.engines import Leg, recipe, run_legs
from tests.support.families import rewritten, scrambled, tiny
from tests.support.trainer import rows, save_with_trainer

mixtral = partial(tiny, "mixtral")


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))


def lora_on_meta(folder):
    with torch.device("meta"):
        model = mixtral()
    model.initial_weights = folder
    return lora(model)


def started(model, source, **settings):
    program = recipe(
        model=model,
        data=rows,
        loss=lambda model, batch: model(**batch).loss,
        optimizer=lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]),
    )
    return [Leg(program, 0, {"init_from": str(source), **settings})]


def packed(tensors):
    """As compressed-tensors stores experts."""
    experts = {name for name in tensors if ".experts." in name}
    return {f"{name}_packed": tensors.pop(name).int() for name in experts} | tensors


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("converted")
    base = scrambled(mixtral())
    base.save_pretrained(directory / "base")
    tiny("qwen3_moe").save_pretrained(directory / "packed")
    rewritten(directory / "packed", packed)
    saved = {"trainer": save_with_trainer(mixtral(), directory / "trainer")}
    saved["adapter"] = save_with_trainer(lora(base), directory / "adapter")
    cases = {
        "trainer": started(mixtral, saved["trainer"].folder, init_optimizer=True),
        "adapter": started(partial(lora_on_meta, directory / "base"), saved["adapter"].folder, init_optimizer=True),
        "packed": started(partial(tiny, "qwen3_moe"), directory / "packed"),
    }
    return saved, {name: legs[0] for name, legs in run_legs(directory, (2,), cases).items()}


@pytest.mark.parametrize("case", ["trainer", "adapter"])
def test_a_run_starts_with_trainers_weights_and_moments(runs, case):
    saved, full = runs[0][case], runs[1][case].full
    torch.testing.assert_close(full["model"], dict(saved.weights), rtol=0, atol=0)
    state = full["optimizer"][0]["state"]
    torch.testing.assert_close({name: each["exp_avg"] for name, each in state.items()}, saved.moments, rtol=0, atol=0)
    assert all(each["step"] == 2 for each in state.values())
    assert runs[1][case].said("Trainer's two groups")


def test_packed_experts_are_refused_and_not_left_as_noise(runs):
    assert runs[1]["packed"].refused(CheckpointError, "weight_packed", "quantized")
