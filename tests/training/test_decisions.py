"""Plateau schedules and early stopping, through the workers' own loop, against a plain one."""

import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import LinearLR, ReduceLROnPlateau
from torch.utils.data import default_collate

from elastic_fsdp.checkpoint.full import read_full
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import Storage
from elastic_fsdp.training import loop
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.decisions import EarlyStop
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.program import run_program
from elastic_fsdp.training.reports import Evaluated, Stepped
from elastic_fsdp.training.save_policy import Votes
from tests.support.engines import adamw, config, mse, recipe, samples, save
from tests.support.ranks import run_ranks

STEPS = 12
BATCHES = {"global_batch": 4, "micro_batch": 2}
EVERY = {"eval_every": 2}
STOP = EVERY | {"early_stop": "loss", "patience": 3}


def linear():
    return torch.nn.Linear(5, 1)


def held_out():
    """Its loss rises as the training's falls."""
    return [sample | {"y": -5 * sample["y"]} for sample in samples(5)]


def plateau(optimizer, monitor=None, **options):
    scheduler = ReduceLROnPlateau(optimizer, **{"factor": 0.5, "patience": 1} | options)
    if monitor:
        scheduler.monitor = monitor
    return scheduler


def warm_up_and_plateau(optimizer):
    return [LinearLR(optimizer, 0.5, total_iters=3), plateau(optimizer)]


def with_schedule(scheduler=plateau, **fields):
    return recipe(**{"model": linear, "scheduler": scheduler, "eval_data": held_out} | fields)


def function(job, *, warm_up=False, in_body=False, counts=False):
    model = job.shard(linear())
    optimizer = adamw(model)
    *others, scheduler = warm_up_and_plateau(optimizer) if warm_up else [plateau(optimizer)]
    seen = {"evaluations": 0}
    job.track(optimizer=optimizer, **dict(zip(["warm_up"], others, strict=False)), scheduler=scheduler, seen=seen)

    def evaluate():
        scheduler.step(job.evaluate(held_out(), functools.partial(mse, model))["loss"])
        seen["evaluations"] += counts

    for step in job.steps(samples(), evaluate=None if in_body else evaluate):
        for batch in step:
            step.backward(mse(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        for other in others:
            other.step()
        if in_body and step.number % 2 == 0:
            evaluate()


def plain(scheduler=plateau, patience=math.inf, *, on_training=False):
    """Returns the weights, and the rate of each step."""
    settings, data = config(**BATCHES), samples()
    torch.manual_seed(settings.seed)
    model = linear()
    optimizer = adamw(model)
    built = scheduler(optimizer)
    *others, by_metric = built if isinstance(built, list) else [built]
    order, size = Cursor(data, settings), settings.global_batch
    rates, best, waited = [], math.inf, 0
    for step in range(1, STEPS + 1):
        draws = order.draw(range((step - 1) * size, step * size))
        loss = mse(model, default_collate([data[each.run().first] for each in draws]))
        loss.backward()
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        optimizer.zero_grad()
        for other in others:
            other.step()
        if on_training:
            by_metric.step(loss.item())
        elif step % 2 == 0:
            value = mse(model, default_collate(held_out())).item()
            by_metric.step(value)
            best, waited = (value, 0) if value < best else (best, waited + 1)
            if waited >= patience:
                break
    return model.state_dict(), rates


ON_TRAINING = functools.partial(plateau, monitor="train/loss")
# By name: the program, its settings, and the arguments of its plain loop.
CASES = {
    "plateau": (with_schedule(), EVERY, {}),
    "list": (with_schedule(warm_up_and_plateau), EVERY, {"scheduler": warm_up_and_plateau}),
    "training metric": (with_schedule(ON_TRAINING, eval_data=None), {}, {"on_training": True}),
    "named set": (
        with_schedule(lambda o: plateau(o, "far/loss"), eval_data=lambda: {"near": samples(3), "far": held_out()}),
        EVERY,
        {},
    ),
    "early stop": (with_schedule(), STOP, {"patience": 3}),
    "function": (function, EVERY, {}),
    "function with two": (functools.partial(function, warm_up=True), EVERY, {"scheduler": warm_up_and_plateau}),
    "in the loop's body": (functools.partial(function, in_body=True), {}, {}),
    "function that stops": (function, STOP, {"patience": 3}),
}
REFUSED = {
    "no eval_every": (with_schedule(), {}, "set eval_every"),
    "no set's name": (with_schedule(eval_data=lambda: {"far": held_out()}), EVERY, "as in far/loss"),
    "no such monitor": (with_schedule(lambda o: plateau(o, "auc")), EVERY, "eval/auc, but has been given eval/loss"),
    "no such metric": (function, STOP | {"early_stop": "max:auc"}, "of step 2 has given loss"),
}


@dataclass
class Outcome:
    directory: str
    rates: dict = field(default_factory=dict)
    evaluated: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    error: str = ""

    @property
    def weights(self):
        return read_full(Checkpoint.open(Storage(self.directory)))["model"]


def train(program, settings, source, directory):
    outcome = Outcome(str(directory))

    def hear(report):
        if isinstance(report, Stepped):
            outcome.rates[report.step] = report.metrics["lr"]
        elif isinstance(report, Evaluated):
            outcome.evaluated.append(report.step)

    def steps(engine):
        engine.restore(Checkpoint.open(Storage(str(source)))) if source else engine.initialize()
        idle = dict.fromkeys(("before_update", "measure", "wait_for_slot"), lambda: None)
        saver = SimpleNamespace(vote=Votes, last_save=0, snapshot=lambda *_, **__: save(engine, directory), **idle)
        yield from loop.steps(engine, engine.config, control, saver)

    control = Control(hear)
    settings = config(run=str(directory), workers=dist.get_world_size(), **{"steps": STEPS} | BATCHES | settings)
    engine = Engine(settings, torch.device("cpu"), notify=outcome.notices.append)
    try:
        run_program(program, engine, Host(steps, resumes=bool(source), control=control))
    except ElasticError as error:
        outcome.error = str(error)
    return outcome


def launch(world, directory, legs):
    """Each leg has a program, settings and the name of the leg that it resumes."""

    def on_rank():
        return {
            name: train(program, settings, source and directory / source, directory / name)
            for name, (program, settings, source) in legs.items()
        }

    return run_ranks(world, on_rank)[0]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case ends at step 7 on two workers, between two evaluations, and is extended on one."""
    directory = tmp_path_factory.mktemp("runs")
    cases = {name: case[:2] for name, case in CASES.items()}
    cut = {f"{name}, cut": (program, settings | {"steps": 7}, None) for name, (program, settings) in cases.items()}
    legs = {name: (*case, None) for name, case in cases.items()}
    legs |= {f"{name}, extended": (*case, f"{name}, cut") for name, case in cases.items()}
    legs |= {name: (*case[:2], None) for name, case in REFUSED.items()}
    changed = EVERY | {"steps": STEPS + 1, "allow_changes": ["hyperparameters"]}
    legs |= {
        "more steps": (with_schedule(), STOP | {"steps": 99}, "early stop"),
        "more patience": (with_schedule(), STOP | {"patience": 4}, "early stop"),
        "unchanged": (with_schedule(), changed, "plateau"),
        "other factor": (with_schedule(lambda o: plateau(o, factor=0.1)), changed, "plateau"),
        "other rate": (with_schedule(optimizer=functools.partial(adamw, lr=0.03)), changed, "plateau"),
        "counts": (functools.partial(function, counts=True), EVERY | {"steps": 3}, None),
    }
    return launch(2, directory, cut) | launch(1, directory, legs)


@pytest.mark.parametrize("name", CASES)
def test_the_decisions_are_a_plain_loops(runs, name):
    weights, rates = plain(**CASES[name][2])
    assert min(rates) < 0.01 / 1.9 or len(rates) < STEPS, "the case decides nothing"
    assert runs[name].error == ""
    assert list(runs[name].rates.values()) == pytest.approx(rates)
    torch.testing.assert_close(runs[name].weights, dict(weights), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_run_that_is_extended_on_another_size_has_the_bits_of_an_undisturbed_one(runs, name):
    cut, extended = runs[f"{name}, cut"], runs[f"{name}, extended"]
    assert cut.error == extended.error == "" and extended.rates
    assert (7 in cut.evaluated) == bool(CASES[name][1])
    assert cut.rates | extended.rates == runs[name].rates
    torch.testing.assert_close(extended.weights, runs[name].weights, atol=0, rtol=0)
    assert not any("one evaluation more" in notice for notice in cut.notices)


def test_after_an_early_stop_only_more_patience_trains_further(runs):
    stopped, longer, patient = runs["early stop"], runs["more steps"], runs["more patience"]
    assert not longer.rates and not longer.evaluated and not longer.error
    for outcome in (stopped, longer):
        assert any(f"of step {max(stopped.rates) - 6}, in 3 evaluations" in notice for notice in outcome.notices)
    weights, rates = plain(patience=4)
    assert len(stopped.rates) < max(patient.rates) == len(rates) < STEPS
    torch.testing.assert_close(patient.weights, dict(weights), atol=1e-5, rtol=1e-5)


def test_a_changed_plateau_goes_on_from_the_rate_reached_unless_that_was_changed(runs):
    assert runs["other factor"].rates == runs["unchanged"].rates != {STEPS + 1: 0.01}
    assert runs["other rate"].rates == {STEPS + 1: 0.03}


def test_other_state_that_the_last_evaluation_changes_is_named(runs):
    assert any("has changed seen" in notice for notice in runs["counts"].notices)


@pytest.mark.parametrize("name", REFUSED)
def test_a_metric_that_never_comes_is_refused(runs, name):
    assert REFUSED[name][2] in runs[name].error


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, math.nan, -math.inf]), max_size=12), st.integers(1, 4), st.booleans())
def test_it_stops_that_many_evaluations_after_the_first_best_wherever_it_resumes(values, patience, highest):
    settings = config(early_stop="max:" * highest + "eval/x", patience=patience, eval_every=1)
    record = {}
    for step, value in enumerate(values, 1):
        rule = EarlyStop(settings, lambda _: None)
        rule.load(record)
        rule.observe(step, {"x": value})
        finite = list(filter(math.isfinite, values[:step]))
        best_step = values.index((max if highest else min)(finite)) + 1 if finite else 0
        assert rule.over == (step - best_step >= patience)
        record = rule.state()
    other = EarlyStop(config(early_stop="y", patience=1, eval_every=1), lambda _: None)
    other.load(record)
    assert not other.over
