"""Runs that start from a converted layout, or from a folder of Trainer's with its optimizer."""

from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from elastic_fsdp.cli import main
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.recipes import from_lightning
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


def classifier_on_meta(folder):
    with torch.device("meta"):
        model = tiny("roberta", "AutoModelForSequenceClassification")
    model.initial_weights = folder
    return model


def started(model, source, **settings):
    program = recipe(
        model=model,
        data=rows,
        loss=lambda model, batch: model(**batch).loss,
        optimizer=lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad]),
    )
    return [Leg(program, 0, {"init_from": source and str(source), **settings})]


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
    tiny("roberta", "AutoModelForMaskedLM").save_pretrained(directory / "masked")
    saved = {"base": directory / "base", "trainer": save_with_trainer(mixtral(), directory / "trainer")}
    saved["adapter"] = save_with_trainer(lora(base), directory / "adapter")
    cases = {
        "base": started(mixtral, saved["base"]),
        "trainer": started(mixtral, saved["trainer"].folder, init_optimizer=True),
        "adapter": started(partial(lora_on_meta, directory / "base"), saved["adapter"].folder, init_optimizer=True),
        "new head": started(partial(classifier_on_meta, directory / "masked"), None),
        "packed": started(partial(tiny, "qwen3_moe"), directory / "packed"),
    }
    return saved, {name: legs[0] for name, legs in run_legs(directory, (2,), cases).items()}


def test_a_run_starts_with_from_pretraineds_weights_and_exports_the_same_files(runs, tmp_path):
    folder, outcome = runs[0]["base"], runs[1]["base"]
    expected = transformers.MixtralForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(outcome.full["model"], dict(expected), rtol=0, atol=0)
    assert main(["export", outcome.directory, str(tmp_path / "out")]) == 0
    files = [load_file(each / "model.safetensors") for each in (tmp_path / "out", folder)]
    torch.testing.assert_close(*files, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["trainer", "adapter"])
def test_a_run_starts_with_trainers_weights_and_moments(runs, case):
    saved, full = runs[0][case], runs[1][case].full
    torch.testing.assert_close(full["model"], dict(saved.weights), rtol=0, atol=0)
    state = full["optimizer"][0]["state"]
    torch.testing.assert_close({name: each["exp_avg"] for name, each in state.items()}, saved.moments, rtol=0, atol=0)
    assert all(each["step"] == 2 for each in state.values())
    assert runs[1][case].said("Trainer's two groups")


def test_an_adapter_and_its_base_do_not_seem_to_lack_each_other(runs):
    assert runs[1]["adapter"].said("took 21 tensors", "base") and runs[1]["adapter"].said("took 8 tensors")
    assert not runs[1]["adapter"].said("missing there")


def test_packed_experts_are_refused_and_not_left_as_noise(runs):
    assert runs[1]["packed"].refused(CheckpointError, "weight_packed", "quantized")


def test_a_new_head_is_listed_though_the_old_one_has_its_shape(runs):
    assert runs[1]["new head"].said("missing there", "classifier.dense.weight")


def in_lightning():
    import lightning

    class Tuner(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = mixtral()

        def training_step(self, batch, number):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    return Tuner()


@pytest.mark.long
def test_a_model_in_a_lightning_module_is_converted(tmp_path):
    (model := scrambled(mixtral())).save_pretrained(tmp_path / "base")
    leg = Leg(from_lightning(in_lightning, rows), 1, {"init_from": str(tmp_path / "base")})
    (outcome,) = run_legs(tmp_path, (2,), {"tuner": [leg]})["tuner"]
    torch.testing.assert_close(outcome.full["model"], dict(model.state_dict(prefix="model.")), rtol=0, atol=0)
