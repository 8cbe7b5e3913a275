"""Which modules of a recipe's model train in training mode."""

import pytest
import torch
from torch import nn

from elastic_fsdp.data import terms
from elastic_fsdp.data.build import bind
from elastic_fsdp.training.model.factory import call_factory
from tests.support.engines import Net, recipe
from tests.support.in_process import fit

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return lambda: transformers.GPT2LMHeadModel.from_pretrained(folder)


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True))


def resting(factory, inside=""):
    model = call_factory(recipe(model=factory), 0)
    modes = {path: module.training for path, module in model.named_modules()}
    assert {path for path in modes if not modes[path]} == {path for path in modes if inside and inside in path}
    return model


def test_a_pretrained_model_trains_with_dropout_wherever_it_is(load, caplog):
    resting(load)
    assert not caplog.text
    model = resting(lambda: lora(load()))
    ids = torch.arange(8)[None]
    assert not torch.equal(model(ids).logits, model(ids).logits)
    assert "left base_model.model in evaluation mode" in caplog.text
    resting(lambda: nn.ModuleDict({"outer": nn.Sequential(load(), nn.Linear(1, 1))}))
    assert "left outer.0 in evaluation mode" in caplog.text


def test_a_teacher_stays_in_evaluation_mode(load, caplog):
    for teacher in (lambda: load().eval(), lambda: load().requires_grad_(False), lambda: lora(load().eval()).eval()):
        resting(lambda: nn.ModuleDict({"student": Net(), "teacher": teacher()}), "teacher")  # noqa: B023
    assert not caplog.text


@pytest.mark.parametrize("wrap", [lambda model: model, lora])
def test_a_part_that_the_recipe_has_put_into_evaluation_mode_stays_there(load, wrap, caplog):
    def build():
        model = load()
        model.transformer.h[0].attn.eval()
        return wrap(model)

    resting(build, "h.0.attn")
    assert ("transformer.h.0.attn stays in evaluation mode" in caplog.text) == (wrap is not lora)


def test_other_models_are_switched_only_as_a_whole(caplog):
    resting(lambda: Net().eval())
    resting(lambda: nn.ModuleDict({"net": Net(), "norm": nn.BatchNorm1d(2).eval()}), "norm")
    assert not caplog.text


def test_a_run_of_the_first_release_keeps_its_modes_with_a_notice(load, caplog):
    def built(factory):
        return call_factory(bind(recipe(model=factory), terms.Terms(terms.FIRST_EDITION)), 0)

    def with_a_chosen_part():
        (model := load()).transformer.eval()
        return model

    assert all(module.training for module in built(with_a_chosen_part).modules()) and not caplog.text
    assert not built(lambda: lora(load())).base_model.model.transformer.drop.training
    assert "left base_model.model in evaluation mode, without dropout, and a run that release" in caplog.text


@pytest.mark.parametrize("calls_train", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_function_is_told_when_it_trains_a_pretrained_model_in_evaluation_mode(load, tmp_path, calls_train):
    def train(job):
        model, teacher = job.shard(lora(load()), name="student"), job.shard(load(), name="teacher")
        job.track(optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for step in job.steps([torch.arange(4)] * 4):
            if calls_train:
                model.train()
            for batch in step:
                step.backward(model(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        assert model.base_model.model.training == calls_train and not teacher.training

    events = fit(str(tmp_path), train, steps=2, global_batch=1, micro_batch=1)
    said = [event for event in events if "a GPT2LMHeadModel is trained in evaluation mode" in event.message]
    assert len(said) == (not calls_train)
