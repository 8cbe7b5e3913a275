"""The average of the weights, resumed from 2 ranks on 3, beside torch's `AveragedModel` and an undisturbed twin."""

import copy
import math
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import default_collate

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.errors import ResumeMismatch
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.gpu_memory import Footprint
from tests.support import in_process
from tests.support.engines import Leg, Net, adamw, assert_identical, config, mse, plain, recipe, run_legs, samples
from tests.support.plain_job import PlainJob

DECAY = 0.7
ON = {"weight_average": DECAY}


def model():
    net = Net()
    net.blocks[1].linear.weight = net.blocks[0].linear.weight
    net.stem.requires_grad_(False)
    net.scale = nn.Parameter(torch.tensor(1.0))
    net.wide = nn.Parameter(torch.randn(101))  # Its shards end inside a vector of the CPU's.
    net.register_buffer("seen", torch.zeros(()))
    return net


def loss(net, batch):
    net.seen += 1
    return mse(net, batch) * net.scale + net.wide.square().mean()


class Torchs:
    def __init__(self, net):
        self.net, self.average = net, AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(DECAY))

    def after_step(self, step):
        self.average.update_parameters(self.net)


BASE = recipe(model=model, loss=loss, eval_data=lambda: samples(7))


def eventful(job):
    """Step 3 is skipped, and the stem is trained from step 5, but is frozen whenever a step ends."""
    net = job.shard(model())
    job.track(optimizer=(optimizer := adamw(net)))
    is_plain = isinstance(job, PlainJob)
    job.torchs, job.seen = Torchs(net) if is_plain else None, {}
    for step in job.steps(samples()):
        if is_plain and step.number == 3:
            continue
        net.stem.requires_grad_(step.number >= 5)
        for batch in step:
            step.backward(loss(net, batch) * (math.nan if step.number == 3 else 1))
        optimizer.step()
        optimizer.zero_grad()
        net.stem.requires_grad_(False)
        if is_plain:
            job.torchs.after_step(step.number)
            job.seen[step.number] = copy.deepcopy(job.torchs.average.module), copy.deepcopy(net)
        else:
            job.evaluate(samples(7), lambda batch: mse(net, batch))
            job.evaluate(samples(7), lambda batch: mse(net, batch), name="raw", raw=True)


COPYING = []  # What a snapshot that is still being copied must find.


@contextmanager
def slow_snapshots():
    begin_step = Engine.begin_step

    def begin(engine, poll, before_update):
        live = [local(value) for key, value in engine.state().items() if key[0] == "average" or "wide" in key]
        COPYING[:] = [(tensor, tensor.clone()) for tensor in live]

        def finish_copying():
            assert all(torch.equal(*pair) for pair in COPYING)
            COPYING.clear()

        return begin_step(engine, poll, finish_copying)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Engine, "begin_step", begin)
        yield


def evaluating_first(job):
    net = job.shard(model())
    job.track(optimizer=(optimizer := adamw(net)))

    def judged(batch):
        assert not COPYING
        return mse(net, batch)

    for step in job.steps(samples()):
        if step.number % 2:
            job.evaluate(samples(2), judged)
        for batch in step:
            step.backward(loss(net, batch))
        optimizer.step()
        optimizer.zero_grad()


def footprints(engine):
    settings = (engine.config, config())
    return [Footprint.of(engine.sharded, engine.optimizers, each).weights for each in settings], engine.evaluate()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    halves = replace(BASE, model=lambda: model().bfloat16(), loss=lambda net, _: net.wide.float().square().sum())
    cases = {
        "recipe": [Leg(BASE, 3, ON, after=footprints), Leg(BASE, 6, ON, after=footprints)],
        "twin": [Leg(BASE, 6, ON)],
        "without": [Leg(BASE, 3), Leg(BASE, 6)],
        "function": [Leg(eventful, 3, ON), Leg(eventful, 6, ON)],
        "switched on": [None, Leg(BASE, 5, ON, source="without")],
        "switched off": [None, Leg(BASE, 6, source="recipe")],
        "bf16": [Leg(halves, 1, {"weight_average": 0.999}), Leg(halves, 2, {"weight_average": 0.999})],
        "slow snapshots": [Leg(evaluating_first, 4, ON, around=slow_snapshots)],
    }
    return run_legs(tmp_path_factory.mktemp("average"), [2, 3], cases)


def averaged(outcome):
    assert outcome.checkpoint
    return load_full(outcome.directory)["model"]


def judged(net):
    return pytest.approx(mse(net, default_collate(samples(7))).item(), rel=1e-5)


def test_it_is_torchs_average_and_is_what_a_recipe_evaluates(outcomes):
    torchs = plain(replace(BASE, extras=lambda net: {"torchs": Torchs(net)})).extras["torchs"].average.module
    last = outcomes["recipe"][-1]
    torch.testing.assert_close(averaged(last), dict(torchs.state_dict()), atol=1e-5, rtol=1e-5)
    assert last.observed[0][1]["loss"] == pytest.approx(loss(torchs, default_collate(samples(7))).item(), rel=1e-5)
    assert not torch.allclose(averaged(last)["wide"], last.full["model"]["wide"], atol=1e-3)


def test_it_has_the_same_bits_at_any_world_size_and_changes_none_of_trainings(outcomes):
    torch.testing.assert_close(averaged(outcomes["recipe"][-1]), averaged(outcomes["twin"][-1]), atol=0, rtol=0)
    assert_identical(outcomes["recipe"][-1], outcomes["without"][-1])
    assert_identical(outcomes["switched off"][-1], outcomes["without"][-1])


def test_it_passes_over_skipped_steps_and_follows_layers_that_are_unfrozen(outcomes):
    job, [early, late] = PlainJob(eventful, config()), outcomes["function"]
    ours = averaged(late)
    torch.testing.assert_close(ours, dict(job.torchs.average.module.state_dict()), atol=1e-5, rtol=1e-5)
    assert ("average", "stem.weight") not in early.checkpoint.manifest.entries
    assert ours["blocks.0.linear.weight"] is ours["blocks.1.linear.weight"]
    job.seen[3] = job.seen[2]
    assert early.evaluations | late.evaluations == {
        step: {"eval/loss": judged(average), "eval/raw/loss": judged(raw)} for step, (average, raw) in job.seen.items()
    }


def test_switched_on_at_a_resume_it_begins_with_the_next_step(outcomes):
    fourth, fifth = (plain(BASE, steps).weights["wide"] for steps in (4, 5))
    torch.testing.assert_close(averaged(outcomes["switched on"][-1])["wide"], fourth.lerp(fifth, 1 - DECAY))


def test_it_keeps_the_small_changes_of_16_bit_weights(outcomes):
    first, second = (each.full["model"]["wide"].float() for each in outcomes["bf16"])
    assert not torch.equal(first, second)
    assert torch.equal(averaged(outcomes["bf16"][-1])["wide"], first.lerp(second, 1 - 0.999))


def test_nothing_is_written_while_a_snapshot_is_being_copied(outcomes):
    assert len(outcomes["slow snapshots"][0].steps) == 4, outcomes["slow snapshots"][0].crash


def test_the_estimate_of_a_gpus_memory_counts_it(outcomes):
    with_it, without = outcomes["recipe"][0].observed[0][0]
    assert with_it - without == 4 * sum(p.numel() for p in model().parameters() if p.requires_grad)


def test_a_run_exports_it_starts_others_from_it_and_does_not_lose_it_by_a_forgotten_flag(tmp_path):
    run = tmp_path / "run"
    in_process.fit(run, BASE, steps=3, **ON)
    average, raw = load_full(run)["model"]["wide"], load_full(run, raw=True)["model"]["wide"]
    assert not torch.equal(average, raw)
    for number, (expected, is_raw) in enumerate([(average, False), (raw, True)]):
        done = export(str(run), str(tmp_path / f"{number}.safetensors"), raw=is_raw)
        assert torch.equal(load_file(done.path)["wide"], expected) and bool(done.notices) != is_raw
        still = replace(BASE, optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.0))
        in_process.fit(tmp_path / str(number), still, steps=1, init_from=str(run) + "#raw" * is_raw)
        assert torch.equal(load_full(tmp_path / str(number))["model"]["wide"], expected)

    with pytest.raises(ResumeMismatch, match=r"(?s)average would be lost.*--allow-changes hyperparameters"):
        in_process.fit(run, BASE, steps=4)
    in_process.fit(run, BASE, steps=4, allow_changes=["hyperparameters"])
    assert torch.equal(load_full(run)["model"]["wide"], load_full(run, raw=True)["model"]["wide"])
