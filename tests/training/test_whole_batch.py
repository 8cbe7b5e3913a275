"""A loss over the whole batch, resumed from 2 ranks on 3, beside an undisturbed twin on 1 and a plain loop."""

import math
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.whole_batch import join
from examples import clip
from tests.support.clip import plain_clip, plain_whole
from tests.support.engines import (
    Leg,
    assert_identical,
    assert_matches_plain,
    config,
    older_fsdp,
    recipe,
    run_legs,
    samples,
)


class Encoder(nn.Module):
    def __init__(self, layer=lambda: nn.Dropout(0.3)):
        super().__init__()
        self.stem = nn.Linear(5, 7)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(7, 7), nn.Tanh(), layer()) for _ in range(3))
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.mixing = nn.Parameter(torch.eye(7))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("centre", torch.zeros(7))

    def forward(self, x):
        self.seen += len(x)
        return self.blocks[1](self.blocks[0](self.stem(x)))


def views(model, batch):
    x = batch.pop("x")  # The second run must find it again.
    noisy = x + 0.1 * torch.randn_like(x)
    return *model(torch.cat([x, noisy])).chunk(2), batch["id"] % 3, [f"sample {each}" for each in batch["id"]]


def contrast(model, whole):
    first, second, labels, names = whole
    assert [int(name.split()[1]) % 3 for name in names] == labels.tolist()
    logits = model.scale * (first @ model.mixing @ second.T).float()
    return F.cross_entropy(logits, F.normalize((labels[:, None] == labels).float(), p=1))


def with_block(model, whole):
    first, second, *rest = whole
    return contrast(model, (model.blocks[2](first), second * model.blocks[0][0].bias, *rest))


def centred(model, whole):
    first, *rest = whole
    loss = contrast(model, (first - model.centre.clone(), *rest))
    model.centre = 0.9 * model.centre + 0.1 * first.detach().mean(0)
    return loss


def clamped(model, whole):
    model.scale.data.clamp_(max=1.5)
    return contrast(model, whole)


def frozen_towers():
    model = Encoder().requires_grad_(False)
    model.scale.requires_grad_(True)
    model.mixing.requires_grad_(True)
    return model


def hooked():
    model = Encoder()
    model.stem.weight.register_hook(lambda gradient: gradient * 0.5)
    return model


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


BASE = recipe(model=Encoder, embed=views, loss=contrast, optimizer=sgd)
LIKE_PLAIN = {
    "dropout, labels and parameters of the loss": (BASE, {"max_grad_norm": 0.5}),
    "blocks in the loss": (replace(BASE, loss=with_block), {"activation_checkpointing": True}),
    "a buffer that the loss moves": (replace(BASE, loss=centred), {}),
    "a parameter that the loss clamps": (replace(BASE, loss=clamped), {}),
    "frozen towers": (replace(BASE, model=frozen_towers), {}),
    "hooks": (replace(BASE, model=hooked), {}),
    "one micro-batch": (BASE, {"micro_batch": 9}),
}
ONLY_EXACT = {
    "bf16": (replace(BASE, loss=with_block), {"precision": "bf16"}),
    "batch norm": (replace(BASE, model=lambda: Encoder(lambda: nn.BatchNorm1d(7))), {}),
    "scale among the outputs": (
        replace(
            BASE,
            embed=lambda model, batch: {"views": views(model, batch), "scale": model.scale},
            loss=lambda model, whole: contrast(Given(whole["scale"], model.mixing), whole["views"]),
        ),
        {"max_grad_norm": 0.5},
    ),
}
TWINS = LIKE_PLAIN | ONLY_EXACT | {"clip": (clip.train, {})}


class Given:
    def __init__(self, scale, mixing):
        self.scale, self.mixing = scale, mixing


def watched(job):
    """No micro-batch's activations outlive it, and a walk without gradients gives the same batch."""
    model = job.shard(Encoder(nn.Identity))
    job.track(optimizer=(optimizer := sgd(model)))
    saved = []

    def embed(batch):
        assert not any(each() for each in saved)
        output = model(batch["x"]).exp()
        if output.requires_grad:
            saved.append(weakref.ref(output))  # Its own backward pass needs it.
        return output * 1, batch["id"]

    for step in job.steps(samples()):
        with torch.no_grad():
            [(before, _)] = step.whole(embed)
        for outputs, ids in step.whole(embed):
            assert torch.equal(outputs, before) and ids.tolist() == list(range(9 * job.step, 9 * step.number))
            job.log({"rows": len(ids)})
            step.backward(outputs.var(0).sum() * (math.nan if step.number == 2 else 1))
        optimizer.step()
        optimizer.zero_grad()
    assert saved


def counted(job):
    from torchmetrics import SumMetric

    model, in_embed, in_loss = job.shard(Encoder()), SumMetric(), SumMetric()

    def embed(batch):
        in_embed.update(len(batch["x"]))
        return model(batch["x"])

    for step in job.steps(samples()):
        for outputs in step.whole(embed):
            in_loss.update(len(outputs))
            step.backward(outputs.var())
        job.log({"in embed": in_embed.compute(), "in loss": in_loss.compute()})


def evaluated(engine):
    return engine.evaluate()


def restless(model, batch):
    return model(batch["x"]) * (2 if torch.is_grad_enabled() else 1)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {}
    for name, (program, settings) in TWINS.items():
        cases[name] = [
            Leg(program, 2, settings),
            Leg(program, 4, settings, after=evaluated if name == "clip" else None),
        ]
        cases[f"{name} twin"] = [None, None, Leg(program, 4, settings, after=evaluated if name == "clip" else None)]
    in_block = replace(BASE, loss=with_block)
    cases["older FSDP"] = [None, Leg(in_block, 4, around=older_fsdp)]
    cases["hybrid"] = [Leg(in_block, 4, {"shard_size": 1})]
    cases["watched"] = [None, Leg(watched, 3, {"shuffle": False})]
    cases["restless"] = [Leg(replace(BASE, embed=restless, loss=lambda _, whole: whole.var()), 1)]
    cases["ragged"] = [Leg(replace(BASE, embed=lambda model, batch: model(batch["x"]).T), 1)]
    cases["evaluated"] = [
        None,
        Leg(replace(BASE, embed=ids_only, loss=pairs, eval_data=lambda: samples(47)), 0, after=evaluated),
    ]
    legs = run_legs(tmp_path_factory.mktemp("whole"), [2, 3, 1], cases)
    return {name: each[-1] for name, each in legs.items()}


def ids_only(model, batch):
    return batch["id"]


def pairs(model, ids):
    return (ids[:, None] - ids).abs().sum().float(), len(ids), {"rows": len(ids) ** 2, "ids": ids.sum()}


@pytest.mark.parametrize("name", TWINS)
def test_a_resized_run_has_the_bits_of_an_undisturbed_one(outcomes, name):
    assert_identical(outcomes[name], outcomes[f"{name} twin"])
    assert [each.metrics for each in outcomes[name].steps] == [e.metrics for e in outcomes[f"{name} twin"].steps[2:]]
    assert outcomes[name].exact and not outcomes[name].said("other outputs")


@pytest.mark.parametrize("name", LIKE_PLAIN)
def test_it_trains_as_a_plain_loop_over_the_whole_batch(outcomes, name):
    program, settings = LIKE_PLAIN[name]
    plain = plain_whole(program, config(steps=4, **settings))
    assert_matches_plain(outcomes[name], plain)
    assert [each.metrics["loss"] for each in outcomes[name].steps] == pytest.approx(plain.losses[2:], rel=1e-5)
    assert [each.metrics["grad_norm"] for each in outcomes[name].steps] == pytest.approx(plain.norms[2:], rel=1e-5)


@pytest.mark.parametrize("name", ["older FSDP", "hybrid"])
def test_other_ways_to_sum_the_gradients_agree(outcomes, name):
    assert_matches_plain(outcomes[name], plain_whole(replace(BASE, loss=with_block), config(steps=4)))


def test_the_clip_example_equals_its_plain_loop_in_training_and_evaluation(outcomes):
    plain = plain_clip(config(steps=4))
    assert_matches_plain(outcomes["clip"], plain)
    held_out, model = clip.Captioned(range(20_000, 20_150)), plain.model.eval()
    batches = [default_collate([held_out[index] for index in range(at, at + 10)]) for at in range(0, 150, 10)]
    loss = sum(model.loss(model(batch))[0].item() for batch in batches) / 150
    assert outcomes["clip"].observed == outcomes["clip twin"].observed * 3
    assert outcomes["clip"].observed[0]["loss"] == pytest.approx(loss, rel=1e-5)


def test_bf16_is_close_to_float32(outcomes):
    assert_matches_plain(outcomes["bf16"], plain_whole(replace(BASE, loss=with_block), config(steps=4)), 0.03)


def test_a_number_among_the_outputs_gets_its_gradient_once(outcomes):
    assert_matches_plain(outcomes["scale among the outputs"], plain_whole(BASE, config(steps=4, max_grad_norm=0.5)))


def test_statistics_and_counters_move_once(outcomes):
    ours = outcomes["batch norm"].full["model"]
    plain = plain_whole(ONLY_EXACT["batch norm"][0], config(steps=4)).weights
    assert ours["blocks.0.2.num_batches_tracked"] == 4 and ours["seen"] == 4 * 2 * 9
    torch.testing.assert_close(ours["stem.weight"], plain["stem.weight"], atol=1e-5, rtol=1e-4)


@pytest.mark.long  # Each rank imports torchmetrics.
@pytest.mark.parametrize("world", [1, 2])
def test_torchmetrics_count_each_sample_once(tmp_path, world):
    [outcome] = run_legs(tmp_path, [world], {"counted": [Leg(counted, 1)]})["counted"]
    assert outcome.checkpoint
    [step] = outcome.steps
    assert step.metrics["in embed"] == step.metrics["in loss"] == 9


def test_the_batch_is_in_order_and_a_loss_that_is_not_finite_skips_its_step(outcomes):
    outcome = outcomes["watched"]
    assert all(weight.isfinite().all() for weight in outcome.full["model"].values())
    assert [(each.skipped, each.metrics["rows"]) for each in outcome.steps] == [(False, 9), (True, 9), (False, 9)]


def test_evaluation_takes_each_sample_once_in_batches_of_a_steps_micro_batches(outcomes):
    # Four batches of 10 and one of 7.
    expected = {"loss": (4 * 330 + 112) / 47, "ids": 23.0, "rows": (4 * 100 + 49) / 47}
    assert outcomes["evaluated"].observed == [expected] * 3


def test_mistakes_in_embed_are_named(outcomes):
    assert outcomes["restless"].said("embed gives other outputs", "global generators")
    assert outcomes["ragged"].refused(RecipeError, "rows of shape [2]", "rows of shape [1]", "padded")


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        ([(torch.ones(4, 3),), (torch.ones(2, 3),)], r"embed\(batch\)\[0\] has the shape \[4, 3\] .* of 2"),
        ([{"a": 1.0}, {"a": 1.0}], r"\['a'\] is a float"),
        ([{"a": None}, {"b": None}], r"a dict of \['a'\] for one"),
        ([torch.tensor(2), torch.tensor(1)], r"has the shape \[\]"),
    ],
)
def test_outputs_that_have_no_row_for_each_sample_are_refused(outputs, words):
    with pytest.raises(RecipeError, match=words):
        join(outputs, [2, 1])
