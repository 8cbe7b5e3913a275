"""State that a model keeps in buffers and attributes, and changes as it runs."""

import itertools
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn

from elastic_fsdp.errors import ResumeMismatch
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.restore import check_resume
from tests.support.engines import Block, Leg, Net, assert_matches_plain, config, plain, recipe, resumed, samples
from tests.support.oracle import (
    ONE_MICRO_BATCH,
    Case,
    assert_exact,
    assert_plain_and_exact,
    assert_told,
    run_cases,
)

RECOMPUTED = ONE_MICRO_BATCH | {"activation_checkpointing": True}


def stateful(setup, update, **fields):
    """A recipe whose blocks run `setup(self)` when built, and pass their input through `update(self, x)`."""

    class Stateful(Block):
        def __init__(self):
            super().__init__()
            setup(self)

        def forward(self, x):
            changed = update(self, x)
            return super().forward(x if changed is None else changed)

    sgd = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.05)}
    return recipe(model=lambda: Net(Stateful), **sgd | fields)


def buffers(persistent=True, **values):
    return lambda self: [self.register_buffer(name, value.clone(), persistent) for name, value in values.items()]


def attributes(**factories):
    return lambda self: [setattr(self, name, make()) for name, make in factories.items()]


def after_step(function):
    class Extra:
        def __init__(self, model):
            self.after_step = lambda step: [function(block, step) for block in model.blocks]

    return lambda model: {"extra": Extra(model)}


def route(self, x):
    chosen = (x.detach() + self.offset).argmax(1)
    self.load += torch.bincount(chosen, minlength=7)
    return x * (1 + F.one_hot(chosen, 7))


def balance(reduce):
    def update(block, step):
        load = reduce(block.load)
        block.routed.copy_(load.sum())
        block.offset += 0.1 * (load.mean() - load).sign()
        block.load.zero_()

    routed = buffers(offset=torch.zeros(7), load=torch.zeros(7), routed=torch.zeros(()))
    return stateful(routed, route, extras=after_step(update), eval_data=samples)


def all_reduced(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def count_rows(self, x):
    self.rows = self.rows + len(x)
    self.signs.data.index_add_(0, (x.detach()[:, 0] > 0).long(), torch.ones(len(x)))


def remember(self, x):
    self.memory = torch.cat([self.memory, x.detach()[:, :2]])


def recent(self, x):
    self.memory = torch.cat([self.memory, x.detach()])[-11:]
    return x - self.memory.mean(0)


def centre(self, x):
    self.centre += 0.3 * (x.detach().mean(0) - self.centre)
    return x - self.centre


def warm_up(self, x):
    self.calls += 1
    return x * min(1.0, self.calls / 20)


def jitter(self, x):
    return x + 0.1 * torch.randn(x.shape, generator=self.generator)


class Ramp:
    def __init__(self):
        self.time = 0.0

    def __call__(self, x):
        self.time += 0.1
        return x * self.time


def stash(self, x):
    self.last_input, self.last_size = x.detach(), x.detach().norm().item()
    return x / (1 + self.last_size)


def cache(self, x):
    if self.table is None:
        self.table = torch.arange(7).cos()
    return x * self.table


def scale_from_data(self, x):
    if self.scale is None:
        self.scale = x.detach().abs().mean()
    return x / self.scale


def hook_lazily(self, x):
    if not self.hooked:
        self.linear.register_forward_hook(lambda module, inputs, output: 0.5 * output)
        self.hooked = True


def recur(self, x):
    self.hidden = x.mean(0) + (0 if self.hidden is None else 0.5 * self.hidden.detach())
    return x + self.hidden


def centre_through_data(self, x):
    self.centre.data.lerp_(x.detach().mean(0), 0.3)
    return x - self.centre


class Statistics:
    def __init__(self):
        self.mean, self.generator, self.decay = np.zeros(7, "float32"), np.random.RandomState(0), lambda: 0.5

    def __call__(self, x):
        self.mean *= self.decay() * self.generator.rand()
        self.mean += x.detach().mean(0).numpy()
        return x - torch.tensor(self.mean)


def ramp_lazily(self, x):
    self.ramp = self.ramp or Ramp()
    return self.ramp(x)


def collect(self, x):
    self.sign = int(x[0, 0] > -0.6)
    self.features["input"] = x.detach()
    self.penalties.clear()
    self.penalties.append(x.tanh().mean())
    return x * (1 - 0.1 * self.sign) + self.penalties[0]


def sampling(model):
    return {"sampling": SimpleNamespace(after_step=torch.no_grad()(lambda step: model(torch.ones(1, 5))))}


def with_room(self):
    buffers(False, table=torch.zeros(7))(self)
    self.filled = 0


def fill_table(self, x):
    if self.filled < 7:
        self.table[:], self.filled = torch.arange(7).cos(), 7
    return x * self.table


def with_workspace(self):
    torch.full((700,), float(os.getpid()))  # What the next allocation finds.
    self.register_buffer("workspace", torch.empty(700), persistent=False)


def mask_lazily(self, x):
    if not self.hooked:
        self.linear.weight.register_hook(lambda gradient: gradient.tril())
        self.hooked = True


def hook_at_step_two(block, step):
    if step == 2:
        block.linear.weight.register_hook(torch.zeros_like)


def cached_rates(base):
    def update(self, x):
        if self.rates is None:
            self.rates = self.base ** -(torch.arange(7) / 7)
        return x * self.rates

    return stateful(attributes(base=lambda: base, rates=lambda: None), update)


def with_norm(self):
    self.norm = nn.BatchNorm1d(7)


def with_spectral_norm(self):
    self.extra = nn.utils.parametrizations.spectral_norm(nn.Linear(7, 7))


def with_observer(self):
    self.observer = torch.ao.quantization.default_fused_per_channel_wt_fake_quant()


def with_metric():
    model = Net()
    model.error = torchmetrics.MeanAbsoluteError()
    model.peak = torchmetrics.MaxMetric()
    return model


def measured(model, batch):
    output = model(batch["x"])
    by_hand = (output - batch["y"]).abs().mean()
    return F.mse_loss(output, batch["y"]), 1, {"metric": model.error(output, batch["y"]), "by hand": by_hand}


def reset_metrics(engine):
    engine.model.error.reset()
    return engine.model.error.sum_abs_error.item(), engine.model.error.total.item(), engine.model.peak.max_value.item()


def rotary(base, device="cpu"):
    def setup(self):
        self.register_buffer("rates", base ** -(torch.arange(7) / 7), persistent=False)

    built = stateful(setup, lambda self, x: x * self.rates)

    def model():
        with torch.device(device):
            return built.model()

    return recipe(model=model)


def rates(engine):
    return engine.model.blocks[0].rates[-1].item()


COUNTS = buffers(rows=torch.tensor(0), signs=torch.zeros(2))
GROWING = stateful(buffers(memory=torch.empty(0)), remember, eval_data=samples)
RECENT = stateful(buffers(memory=torch.empty(0, 7)), recent)
CENTRED = stateful(buffers(centre=torch.zeros(7)), centre)
WARMING = stateful(attributes(calls=int), warm_up)
NORMED = stateful(with_norm, lambda self, x: self.norm(x))
RECURRENT = stateful(attributes(hidden=lambda: None), recur)
OBSERVED = stateful(with_observer, lambda self, x: self.observer(x.T).T)
HELPED = stateful(attributes(helper=Statistics), lambda self, x: self.helper(x))
AS_PLAIN = {
    "counts that an extra all-reduces": Case(balance(all_reduced)),
    "counts that an extra takes as they are": Case(balance(lambda load: load)),
    "counts, recomputed": Case(balance(all_reduced), {"activation_checkpointing": True}),
    "counts by assignment and through data": Case(stateful(COUNTS, count_rows)),
    "a buffer that grows": Case(GROWING),
    "a buffer that changes shape": Case(RECENT, ONE_MICRO_BATCH),
    "buffers that are resized in place": Case(OBSERVED, ONE_MICRO_BATCH),
    "an attribute that counts": Case(WARMING, ONE_MICRO_BATCH),
    "a generator, recomputed": Case(stateful(attributes(generator=torch.Generator), jitter), RECOMPUTED),
    "a helper object": Case(stateful(attributes(ramp=Ramp), lambda self, x: self.ramp(x)), ONE_MICRO_BATCH),
    "an attribute that an extra sets": Case(
        stateful(
            attributes(heat=lambda: 1.0),
            lambda self, x: x * self.heat,
            extras=after_step(lambda block, step: setattr(block, "heat", 0.8**step)),
        )
    ),
    "scratch attributes": Case(stateful(attributes(), stash)),
    "a cache": Case(stateful(attributes(table=lambda: None), cache)),
    "hooks that are installed lazily": Case(stateful(attributes(hooked=bool), hook_lazily)),
    "a hook on a parameter, installed lazily": Case(stateful(attributes(hooked=bool), mask_lazily)),
    "a hidden state": Case(RECURRENT, ONE_MICRO_BATCH),
    "an attribute that is changed through data": Case(
        stateful(attributes(centre=lambda: torch.zeros(7)), centre_through_data), ONE_MICRO_BATCH
    ),
    "a helper with arrays and functions, recomputed": Case(HELPED, RECOMPUTED),
    "scratch numbers and containers": Case(
        stateful(attributes(features=dict, penalties=list), collect, extras=sampling)
    ),
    "a table with a length": Case(stateful(with_room, fill_table), {}, ("blocks.0.table", "first one is kept")),
    "a buffer with no values": Case(stateful(with_workspace, lambda self, x: x)),
    "batch norm, recomputed": Case(NORMED, RECOMPUTED),
    "spectral norm, recomputed": Case(stateful(with_spectral_norm, lambda self, x: self.extra(x)), RECOMPUTED),
    "an attribute that counts, recomputed": Case(WARMING, RECOMPUTED),
}
FIRST_MICRO_BATCH = {
    "batch norm": Case(NORMED, {"global_batch": 8}, ("once a step", "blocks.0.norm.running_mean")),
    "a quantization observer": Case(OBSERVED, {}, ("blocks.0.observer", "first one is kept")),
    "a moving average": Case(CENTRED, {}, ("blocks.0.centre", "first one is kept")),
}
NOT_EXACT = {
    "a carried number": (WARMING, "carries blocks.0.calls"),
    "a hidden state in several micro-batches": (RECURRENT, "carries blocks.0.hidden"),
    "scratch that an extra acts on": (
        stateful(attributes(), stash, extras=after_step(lambda block, step: block.last_size)),
        "the loop reads blocks.0.last_size",
    ),
    "a carried buffer of changing shape": (RECENT, "carries blocks.0.memory"),
    "a scale from the first data": (stateful(attributes(scale=lambda: None), scale_from_data), "set blocks.0.scale"),
    "a copy of counts, all-reduced": (balance(lambda load: all_reduced(load.clone())), "blocks.0.load"),
}
UNSAVEABLE = stateful(attributes(seen=list), lambda self, x: self.seen.append(itertools.count()))
ALLOWED = {"allow_changes": ("model",)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    others = {name: [Leg(case, 3), Leg(case, 4), Leg(case, 5)] for name, (case, _) in NOT_EXACT.items()}
    others |= {
        "metric": [None, None, Leg(recipe(model=with_metric, loss=measured), 3, ONE_MICRO_BATCH, reset_metrics)],
        "evaluated": [Leg(GROWING, 1, after=lambda engine: engine.evaluate())],
        "lazy helper": [Leg(stateful(attributes(ramp=lambda: None), ramp_lazily), 3, ONE_MICRO_BATCH)],
        "carried in evaluation": [Leg(replace(WARMING, eval_data=samples), 2, ONE_MICRO_BATCH, Engine.evaluate)],
        "late hook": resumed(recipe(extras=after_step(hook_at_step_two)), (2, 3)),
        "late module": resumed(recipe(extras=after_step(lambda block, _: block.add_module("a", nn.ReLU()))), (1, 2)),
        "cached": [Leg(cached_rates(1e4), 2), None, Leg(cached_rates(2e4), 3, after=rates)],
        "unsaveable": [Leg(UNSAVEABLE, 3, ONE_MICRO_BATCH)],
    }
    for device in ("cpu", "meta"):
        others |= {
            device: [Leg(rotary(1e4, device), 1), None, Leg(rotary(1e4 + 1e-3, device), 2, after=rates)],
            f"{device}, edited": [None, Leg(rotary(2e4, device), 2, source=device)],
            f"{device}, allowed": [None, Leg(rotary(2e4, device), 2, ALLOWED, rates, source=device)],
        }
    return run_cases(tmp_path_factory.mktemp("runs"), AS_PLAIN | FIRST_MICRO_BATCH, others)


@pytest.mark.parametrize("name", AS_PLAIN)
def test_it_trains_as_a_plain_loop_does_and_to_the_bit_at_any_size(runs, name):
    assert_plain_and_exact(runs, name, AS_PLAIN[name])


def test_counts_hold_every_sample_of_the_step_at_any_size(runs):
    assert [leg.full["model"]["blocks.0.routed"] for leg in runs["counts that an extra all-reduces"]] == [9, 9, 9]


def test_recomputing_moves_batch_norm_once(runs):
    assert runs["batch norm, recomputed"][-1].full["model"]["blocks.0.norm.num_batches_tracked"] == 6


def test_an_evaluation_appends_nothing(runs):
    assert_matches_plain(runs["evaluated"][0], plain(GROWING, 1))


def test_the_driver_expects_a_buffer_to_have_grown(runs):
    assert check_resume(GROWING, config(), runs["a buffer that grows"][0].checkpoint) == []


@pytest.mark.parametrize("name", FIRST_MICRO_BATCH)
def test_a_change_that_cannot_be_summed_is_the_first_micro_batchs_and_says_so(runs, name):
    assert_exact(runs, name, FIRST_MICRO_BATCH[name])


@pytest.mark.parametrize("name", NOT_EXACT)
def test_state_that_differs_by_worker_is_named_and_the_run_is_never_exact_again(runs, name):
    for leg in runs[name]:
        assert_told(leg, ("exact cannot hold", NOT_EXACT[name][1]))
        assert not leg.exact


def test_carried_state_that_cannot_be_saved_is_named(runs):
    assert_told(runs["unsaveable"][0], ("exact cannot hold", "blocks.0.seen", "resume does not bring back"))


def test_state_that_a_resume_or_an_evaluation_disturbs_is_named(runs):
    assert_told(runs["lazy helper"][0], ("exact cannot hold", "blocks.0.ramp", "only after the model is built"))
    assert_told(runs["carried in evaluation"][0], ("exact cannot hold", "carries blocks.0.calls"))
    for name in ("late hook", "late module"):
        assert [leg.said("exact cannot hold", "hooks or modules") for leg in runs[name]] == [False, True]


def test_a_cache_is_filled_again_after_an_edit(runs):
    assert runs["cached"][-1].observed == pytest.approx([2e4 ** (-6 / 7)])


def test_a_metric_in_the_model_keeps_its_defaults(runs):
    [outcome] = runs["metric"]
    assert outcome.checkpoint and outcome.observed == [(0, 0, -torch.inf)]
    assert [step.metrics["metric"] for step in outcome.steps] == pytest.approx(
        [step.metrics["by hand"] for step in outcome.steps]
    )


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_edited_table_is_a_changed_model_and_a_rounded_one_is_not(runs, device):
    assert_told(runs[device][1], ())
    assert runs[device][1].observed == [(1e4 ** -(torch.arange(7) / 7))[-1].item()]
    assert runs[f"{device}, edited"][0].refused(ResumeMismatch, "blocks.0.rates", "--allow-changes model")
    [allowed] = runs[f"{device}, allowed"]
    assert allowed.observed == pytest.approx([2e4 ** (-6 / 7)] * 3) and allowed.said("now apply", "blocks.0.rates")
