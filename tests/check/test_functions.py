"""A check of a training function: sound ones pass, and state that a resume loses is named."""

import copy
import inspect
import time
from collections import deque
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from elastic_fsdp import ElasticTrainer, Job, Step
from elastic_fsdp.check.plain import PlainJob, PlainStep
from tests.check.test_findings import only_finding
from tests.check.test_no_false_alarm import Normed, float_mse, on_meta
from tests.support.engines import Net, adamw, config, mse, samples


@pytest.mark.parametrize(("real", "plain"), [(Job, PlainJob), (Step, PlainStep)])
def test_the_stand_ins_have_all_that_a_function_may_use(real, plain):
    def names(kind):
        return {name for name in [*vars(kind), *kind.__annotations__] if name[0] != "_" or name == "__iter__"}

    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert names(real) <= names(plain)
    for name in names(real):
        if inspect.isfunction(method := getattr(real, name, None)):
            assert parameters(method) == parameters(getattr(plain, name)), name


def inputs(rows):
    return torch.stack([row["x"] for row in rows])


def gan(job):
    """Two models that take turns, a frozen one, and all else that a loop may do without being at fault."""
    teacher = job.shard(on_meta().requires_grad_(False).eval(), name="teacher")
    generator = job.shard(lambda: Net(Normed), name="generator")
    critic = job.shard(nn.Sequential(nn.Linear(1, 5), nn.Tanh(), nn.Linear(5, 1)), name="critic")
    of_generator, of_critic = adamw(generator), adamw(critic)
    scheduler = torch.optim.lr_scheduler.StepLR(of_generator, 1, 0.8)
    average = {name: p.detach().clone() for name, p in generator.named_parameters()}
    seen, noise, began, waited, loss = {"steps": 0}, torch.Generator().manual_seed(1), time.time(), 0.0, None
    job.track(generator=of_generator, critic=of_critic, scheduler=scheduler, average=average, seen=seen, noise=noise)

    def evaluate():
        with torch.no_grad():
            job.log({"sample": generator.eval()(torch.ones(2, 5)).float().mean()})
        generator.train()
        job.evaluate(samples(30), partial(float_mse, generator), name="held")
        job.evaluate(samples(5), partial(float_mse, generator), name="raw", raw=True)

    for step in job.steps(samples(20), evaluate=evaluate):
        shift = torch.randn((), generator=noise).item()
        with torch.no_grad():
            for batch in step:
                job.log({"target": teacher(batch["x"]).float().mean()})
        for batch in step:
            fake = generator(batch["x"]).detach()
            step.backward(F.softplus(critic(fake).float()).mean() + F.softplus(-critic(batch["y"]).float()).mean())
        of_critic.step()
        for batch in step:
            fake = generator(batch["x"] + shift)
            loss = F.softplus(-critic(fake).float()).sum() + (fake - teacher(batch["x"])).float().square().sum()
            step.backward((loss, len(fake), {"positive": (fake > 0).sum()}))
        norm = step.clip_grad_norm(0.1, generator.parameters())
        of_generator.step()
        scheduler.step()
        of_generator.zero_grad()
        of_critic.zero_grad()
        for name, p in generator.named_parameters():
            average[name].lerp_(p.detach(), 0.1)
        seen["steps"] += 1
        waited += time.time() - began
        size = critic[0].weight.detach().full_tensor().norm()
        job.log({"norm": norm, "size": size, "epoch": step.epoch, "twice": 2 * step.metrics["loss/2"], "s": waited})
        outputs = job.collect(samples(7), lambda x: {"y": generator(x).float()}, collate=inputs)
        job.log({"median": outputs["y"].median()})
        job.log_text("note", f"after {job.step}")
    raise AssertionError("the code after the loop must not run")


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sound_function_passes(quick_check, precision):
    report = quick_check(gan, precision=precision, global_batch=19, micro_batch=4, weight_average=0.6)
    assert report.ok and "in a plain loop" in report.compared, str(report)
    assert any("running_mean" in finding for finding in report.findings)
    assert "from run to run, as a time does: the metric s." in str(report)
    assert "does not restore" not in str(report) and "could not be tried:" not in str(report), report


def loop(job, loss=mse, after=lambda step, model: None):
    model = job.shard(Net())
    job.track(optimizer=(optimizer := adamw(model)))
    for step in job.steps(samples()):
        for batch in step:
            step.backward(loss(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        if after(step, model):
            break


def test_a_counter_that_changes_training_is_named(quick_check):
    def train(job):
        model, seen = job.shard(Net()), 0
        job.track(optimizer=(optimizer := adamw(model)))
        for step in job.steps(samples()):
            seen += 1  # noqa: SIM113
            for batch in step:
                step.backward(mse(model, batch) * seen)
            optimizer.step()
            optimizer.zero_grad()

    only_finding(quick_check(train), "At step 3, resumed on 3", "never tracked", "the variable seen of train()")


@pytest.mark.long
def test_state_that_has_no_effect_yet_is_named(quick_check):
    class Forgetful:
        saved = forgotten = 0

        def state_dict(self):
            return {"saved": self.saved}

        def load_state_dict(self, state):
            self.saved = state["saved"]

    def train(job):
        model = Net()
        average, replay, _printed, forgetful, best = copy.deepcopy(model), deque(maxlen=100), [], Forgetful(), 0.0
        job.track(optimizer=(optimizer := adamw(job.shard(model))), forgetful=forgetful)
        for number, step in enumerate(job.steps(samples())):  # noqa: B007
            for batch in step:
                step.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            for mean, p in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(p.detach().full_tensor(), 0.001)
            replay.append(batch["x"])
            _printed.append(step.metrics["loss"])
            forgetful.saved, forgetful.forgotten = forgetful.saved + 1, forgetful.forgotten + 1
            best = max(best, [1, 5, 2, 9][step.number - 1])

    report = quick_check(train)
    only_finding(report, "never tracked", "average.stem.weight", "replay", "forgetful.forgotten", "number of train()")
    assert "does not restore the variable best of train()" in report.notices[-1] and "_printed" not in str(report)


@pytest.mark.long
def test_a_mean_over_a_varying_number_of_items_in_a_loop_that_breaks(quick_check):
    def loss(model, batch):
        x = batch["x"].requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)  # It cannot be tried under no_grad.
        return (slope - x).square()[torch.arange(5) <= batch["id"][:, None] % 5].mean()

    report = quick_check(partial(loop, loss=loss, after=lambda step, model: step.number == 2))
    only_finding(report, "not over the samples")
    assert "It ran 2 steps" in report.compared and "after step 1, and in a plain loop" in report.compared
    assert "the code after the loop has run too" in report.left_out[0]


@pytest.mark.long
def test_an_update_that_depends_on_the_number_of_workers(quick_check):
    def decay(step, model):
        with torch.no_grad():
            model.head.weight.mul_(1 - 0.01 * dist.get_world_size())

    only_finding(quick_check(partial(loop, after=decay)), "At step 1", "head.weight", "number of workers")


@pytest.mark.long
def test_a_set_is_not_cut_where_the_code_counts_on_all_of_it(quick_check):
    def train(job):
        def after(step, model):
            outputs = job.collect(held_out, lambda batch: model(batch["x"]))
            job.log({"error": (outputs - torch.stack([row["y"] for row in held_out])).abs().mean()})

        held_out = samples(30)
        loop(job, after=after)

    report = quick_check(train, steps=2)
    assert report.ok and not report.left_out and "in a plain loop" in report.compared, str(report)


@pytest.mark.long
def test_a_counter_that_ends_the_run(quick_check):
    _steps = []  # So only its effect shows.
    report = quick_check(partial(loop, after=lambda step, model: _steps.append(1) or len(_steps) == 4))
    only_finding(report, "ended the run after step 4, but not in every training")


@pytest.mark.long
def test_a_variable_that_only_the_first_step_sets(quick_check):
    def train(job):
        model = job.shard(Net())
        for step in job.steps(samples()):
            if step.number == 1:
                scale = 2.0
            for batch in step:
                step.backward(mse(model, batch) * scale)
            model.zero_grad()

    only_finding(quick_check(train), "The resume on 3 workers failed", "UnboundLocalError", "before the loop")


@pytest.mark.long
def test_a_large_function_is_cut_down_and_never_learns_where_the_run_is(tmp_path):
    run = tmp_path / "run"

    def train(job):
        assert job.config.run != str(run)
        model = on_meta()
        model.blocks.extend(nn.Linear(2**20, 2**20, device="meta") for _ in range(10))
        job.track(optimizer=(optimizer := adamw(job.shard(model))))
        for step in job.steps(samples()):
            for batch in step:
                step.backward(mse(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            job.evaluate(samples(500), partial(mse, model))
        run.mkdir()

    report = ElasticTrainer(train, config(run=run, steps=2, device="cpu")).check()
    assert report.ok and "kept only its first 2" in str(report) and "the first 22 of its 500" in str(report), report
    assert not run.exists()
