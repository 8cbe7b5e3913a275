"""Training functions as people write them, resized twice, beside an undisturbed twin and a plain loop."""

import collections
import contextlib
import copy
import functools
import math
import random

import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, LinearLR, SequentialLR, StepLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from examples import distill, gan
from tests.support.engines import Block, Leg, Net, adamw, assert_identical, assert_matches_plain, config, mse, samples
from tests.support.engines import recipe as make_recipe
from tests.support.oracle import STOPS, Case, assert_exact, assert_told, run_cases
from tests.support.plain_job import PlainJob


def basics(job, build=Net, optimizer=adamw):
    model = job.shard(build())
    job.track(optimizer=(made := optimizer(model)))
    return model, made


def update(step, model, optimizer, loss=mse):
    for batch in step:
        step.backward(loss(model, batch))
    optimizer.step()
    optimizer.zero_grad()


def simplest(job, **options):
    model, optimizer = basics(job, **options)
    for step in job.steps(samples()):
        update(step, model, optimizer)


def clipped(job):
    model, optimizer = basics(job, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    for step in job.steps(samples()):
        optimizer.zero_grad(set_to_none=False)
        for batch in step:
            step.backward(mse(model, batch))
        if job.rank == 0:
            torch.zeros(1).add_(1)  # It changes no gradient, so this rank need not ask the others for the norm.
        if step.number % 3 == 1:
            model.head.weight.grad.data.mul_(3)
        if step.number % 3 == 2:
            step.clip_grad_norm(0.05, list(model.stem.parameters()))
        if step.clip_grad_norm(0.5) < 1e9:
            optimizer.step()


def scheduled(job):
    model, optimizer = basics(job)
    phases = SequentialLR(optimizer, [LinearLR(optimizer, 0.1, total_iters=2), CosineAnnealingLR(optimizer, 4)], [2])
    job.track(phases=phases)
    for step in job.steps(samples()):
        update(step, model, optimizer)
        phases.step()


def scheduled_twice_and_seldom(job):
    model, optimizer = basics(job)
    first, second = StepLR(optimizer, 1, 0.5), ExponentialLR(optimizer, 0.9)
    job.track(first=first, second=second)
    for step in job.steps(samples()):
        update(step, model, optimizer)
        second.step()
        if step.number % 2 == 0:
            first.step()


def warmed_up_from_zero(job):
    model, optimizer = basics(job)
    job.track(scheduler=(scheduler := LambdaLR(optimizer, lambda count: min(count / 4, 1))))
    for step in job.steps(samples()):
        update(step, model, optimizer)
        scheduler.step()


def rate_by_hand(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        optimizer.param_groups[0]["lr"] *= 0.8
        update(step, model, optimizer)


def own_state(job):
    model, optimizer = basics(job)
    counts, scale, generator = {"seen": 0}, torch.ones(()), torch.Generator().manual_seed(3)
    job.track(counts=counts, scale=scale, generator=generator)
    for step in job.steps(samples()):
        counts["seen"] += 1
        scale *= 0.9
        shift = torch.rand((), generator=generator) + random.random() + torch.rand(())
        for batch in step:
            step.backward(F.mse_loss(model(batch["x"]) * scale, batch["y"] * counts["seen"] + shift))
        optimizer.step()
        optimizer.zero_grad()


def state_in_containers(job):
    model, optimizer = basics(job)
    losses, recent, numbers, shift = [], collections.deque(maxlen=2), np.random.default_rng(0), torch.zeros(())
    one = torch.ones(())
    state = {"losses": losses, "inner": {"shift": shift, "dice": (dice := random.Random(0))}, "scale": one}
    job.track(state=state, recent=recent, numbers=numbers)
    for step in job.steps(samples()):
        recent.append(numbers.random() + dice.random())
        shift += sum(recent) + sum(losses)
        state["scale"] = state["scale"] * 0.9 * one
        update(step, lambda x, shift=shift: model(x) * state["scale"] + shift / 50, optimizer)
        losses.append(step.metrics["loss"])


def changing_its_batches(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        for _ in range(2):
            update(step, model, optimizer, lambda model, batch: F.mse_loss(model(batch["x"].div_(2)), batch.pop("y")))
        total = model.stem.bias.detach().abs().max()
        assert f"{total:.3f}" == f"{total.item():.3f}"


def with_a_target(job):
    online = Net()
    target = job.shard(copy.deepcopy(online).requires_grad_(False), name="target")
    job.shard(online, name="online")
    job.track(optimizer=(optimizer := adamw(online)))
    for step in job.steps(samples()):
        update(step, online, optimizer, lambda model, batch: mse(model, batch) + mse(model, taught(target, batch)))
        get_ema_multi_avg_fn(0.7)(list(target.parameters()), list(online.parameters()), None)


def taught(teacher, batch):
    return {"x": batch["x"], "y": teacher(batch["x"]).detach()}


def chained(job):
    encoder, decoder = job.shard(lambda: nn.Sequential(nn.Linear(5, 5), nn.Dropout(0.2))), job.shard(Net)
    job.track(optimizer=(optimizer := torch.optim.AdamW([*encoder.parameters(), *decoder.parameters()], 0.01)))
    for step in job.steps(samples()):
        update(step, lambda x: decoder(encoder(x)), optimizer)


def in_turns(job):
    first, second = job.shard(Net()), job.shard(Net())
    optimizers = [adamw(first), torch.optim.SGD(second.parameters(), 0.05, momentum=0.9)]
    job.track(first=optimizers[0], second=optimizers[1])
    for step in job.steps(samples()):
        turn = int(step.number > 3 and step.number != 5)  # The second has no state at the first resume.
        update(step, (first, second)[turn], optimizers[turn])


def freezing_the_critic(job):
    generator, critic = job.shard(nn.Sequential(nn.Linear(5, 7), Block(), nn.Linear(7, 5))), job.shard(Net())
    job.track(one=(for_generator := adamw(generator)), other=(for_critic := adamw(critic)))
    for step in job.steps(samples()):
        critic.requires_grad_(True)
        update(
            step, critic, for_critic, lambda model, batch: mse(model, {**batch, "x": generator(batch["x"]).detach()})
        )
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.3, 0.3)
        critic.requires_grad_(False)
        update(step, lambda x: critic(generator(x)), for_generator)


def adding_two_walks(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        for batch in step:
            step.backward(model(batch["x"]).abs().mean())
        update(step, model, optimizer)


def looking_first(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        with torch.no_grad():
            for batch in step:
                job.log({"before": mse(model, batch)})
            offset = model(torch.ones(1, 5))
        update(step, lambda x, offset=offset: model(x) - 0.1 * offset, optimizer)


def unfreezing(job):
    model = job.shard(Net())
    model.blocks.requires_grad_(False)
    job.track(optimizer=(optimizer := torch.optim.AdamW([*model.stem.parameters(), *model.head.parameters()], 0.01)))
    for step in job.steps(samples()):
        if step.number == 3:
            model.blocks.requires_grad_(True)
            optimizer.add_param_group({"params": list(model.blocks.parameters()), "lr": 0.003})
        update(step, model, optimizer)


def initialized_late(job):
    model, optimizer = basics(job)
    nn.init.normal_(model.stem.weight, std=0.1)
    nn.init.zeros_(model.head.bias)
    anchor = model.head.weight.detach().clone()
    for step in job.steps(samples()):
        update(step, model, optimizer)
        with torch.no_grad():
            model.head.weight.lerp_(anchor, 0.1)


def with_a_closure(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):

        def closure(step=step):
            optimizer.zero_grad()
            for batch in step:
                step.backward(mse(model, batch))

        optimizer.step(closure)


def sharpness_aware(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        for batch in step:
            step.backward(mse(model, batch))
        norm = step.clip_grad_norm(math.inf)
        with torch.no_grad():
            climbs = [p.grad * (0.05 / norm) for p in model.parameters()]
            torch._foreach_add_(list(model.parameters()), climbs)
        optimizer.zero_grad()
        for batch in step:
            step.backward(mse(model, batch))
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), climbs)
        optimizer.step()
        optimizer.zero_grad()


def with_a_penalty(job):
    model, optimizer = basics(job)
    other = job.shard(Net().requires_grad_(False))

    def loss(model, batch):
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad((model(x) * other(x)).sum(), x, create_graph=True)
        return mse(model, batch) + slope.square().mean()

    for step in job.steps(samples()):
        update(step, model, optimizer, loss)


def by_the_largest_weight(job):
    model, optimizer = basics(job)
    limit = model.stem.weight.abs().max().item()
    for step in job.steps(samples()):
        optimizer.param_groups[0]["lr"] = 0.01 * limit / float(model.stem.bias.detach().abs().max())
        update(step, model, optimizer)


def muon(model):
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim == 2)
    return torch.optim.Muon([p for p in model.parameters() if p.requires_grad], 0.01)


def with_transformers_and_peft(job):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    model = job.shard(peft.get_peft_model(base, peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM")))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1.0, momentum=0.9)
    job.track(optimizer=optimizer, scheduler=(scheduler := transformers.get_scheduler("cosine", optimizer, 2, 6)))
    model.train()
    for step in job.steps(torch.randint(20, (40, 6))):
        update(step, model, optimizer, lambda model, ids: model(input_ids=ids, labels=ids).loss)
        scheduler.step()


FUNCTIONS = [
    *(simplest, clipped, scheduled, scheduled_twice_and_seldom, warmed_up_from_zero, rate_by_hand, own_state),
    *(with_a_target, chained, in_turns, freezing_the_critic, adding_two_walks, looking_first, unfreezing),
    *(initialized_late, with_a_closure, sharpness_aware, by_the_largest_weight, state_in_containers),
    *(changing_its_batches, with_transformers_and_peft),
]
CASES = {function.__name__: Case(function) for function in FUNCTIONS} | {
    "gan": Case(functools.partial(gan.train, width=8)),
    "penalty": Case(with_a_penalty, notice=("differentiates through the model",)),
    "distillation": Case(distill.train),
    "recomputed": Case(freezing_the_critic, {"activation_checkpointing": True}),
}
QUICK = ("simplest", "clipped", "scheduled_twice_and_seldom", "own_state", "in_turns", "with_a_target", "gan")
QUICK += ("distillation", "looking_first", "by_the_largest_weight", "state_in_containers", "changing_its_batches")


def clipped_by_torch(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        for batch in step:
            step.backward(mse(model, batch))
        job.log({"norm": nn.utils.clip_grad_norm_(model.parameters(), 0.1)})
        optimizer.step()
        optimizer.zero_grad()


def logging(job):
    model, optimizer = basics(job, lambda: Net(lambda: nn.Sequential(nn.Linear(7, 7), nn.Dropout(0.2))))
    for step in job.steps(samples(18)):
        if step.number == 1:
            job.evaluate(samples(5), lambda batch: batch["id"].float().mean(), name="initial")
        for batch in step:
            job.log({"id": batch["id"].float().mean()})
            step.backward(mse(model, batch))
        optimizer.step()
        optimizer.zero_grad()
        job.log({"epoch": step.epoch})
        if step.number == 2:
            job.evaluate(samples(7), lambda batch: batch["id"].float().mean())
    job.log({"steps": job.step})


def leaving(job, early):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        if early and step.number == 3:
            break
        update(step, model, optimizer)
        if not early and step.number == 2:
            break
    job.evaluate(samples(7), functools.partial(mse, model))


def poisoned(job):
    model, optimizer = basics(job)
    for step in job.steps(samples()):
        update(step, model, optimizer, lambda *pair, step=step: mse(*pair) * (math.nan if step.number == 2 else 1))


def anchored_to_a_file(job, path):
    with torch.device("meta"):
        model = Net()
    model.initial_weights = path
    job.shard(model)
    anchor = model.head.weight.detach().clone()
    job.track(optimizer=(optimizer := adamw(model)))
    for step in job.steps(samples()):
        update(step, model, optimizer)
        with torch.no_grad():
            model.head.weight.lerp_(anchor, 0.1)


def autocast(job, around):
    model, optimizer = basics(job)
    cast = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    for step in job.steps(samples()):
        with cast() if around else contextlib.nullcontext():
            for batch in step:
                with cast():
                    step.backward(mse(model, batch))
        optimizer.step()
        optimizer.zero_grad()


class Reader:
    def __init__(self, model):
        self.after_step = lambda step: model.stem.weight.detach().norm().item()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("functions")
    save_file(Net().state_dict(), path := str(directory / "net.safetensors"))
    (directory / "teacher").mkdir()
    save_file(distill.Network(96, 3).state_dict(), teacher := str(directory / "teacher" / "net.safetensors"))
    others = {
        "recipe": [Leg(make_recipe(), 3)],
        "recipe, then function": [None, Leg(simplest, 6, source="recipe")],
        "function, then recipe": [None, Leg(make_recipe(), 6, source="simplest")],
        "by torch": [Leg(clipped_by_torch, 6)],
        "logging": [Leg(logging, 4)],
        "left after a step": [Leg(functools.partial(leaving, early=False), 6)],
        "left before a step": [None, Leg(functools.partial(leaving, early=True), 6)],
        "extra reads a part": [Leg(make_recipe(extras=lambda model: {"reader": Reader(model)}), 2)],
        "poisoned": [Leg(poisoned, 3)],
        "autocast around": [Leg(functools.partial(autocast, around=True), 2)],
        "autocast inside": [Leg(functools.partial(autocast, around=False), 2)],
    }
    only_exact = {
        "anchored": Case(functools.partial(anchored_to_a_file, path=path)),
        "taught from a file": Case(functools.partial(distill.train, teacher_weights=teacher)),
    }
    return run_cases(directory, {name: CASES[name] for name in QUICK} | only_exact, others)


@pytest.fixture(scope="module")
def further_runs(tmp_path_factory):
    cases = {name: case for name, case in CASES.items() if name not in QUICK}
    cases["bf16"] = Case(CASES["gan"].recipe, {"precision": "bf16"})
    cases["muon"] = Case(functools.partial(simplest, optimizer=muon))
    return run_cases(tmp_path_factory.mktemp("further"), cases)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in CASES]
)
def test_a_function_gives_the_weights_of_its_plain_loop_and_the_same_bits_when_resized(request, name):
    case, runs = CASES[name], request.getfixturevalue("runs" if name in QUICK else "further_runs")
    assert_exact(runs, name, case)
    assert_matches_plain(runs[name][-1], PlainJob(case.recipe, config(steps=STOPS[-1])))


@pytest.mark.long
@pytest.mark.parametrize("name", ["bf16", "muon"])
def test_a_resize_keeps_the_bits(further_runs, name):
    assert_identical(further_runs[name][-1], further_runs[f"{name} alone"][0])


def test_a_resume_reads_the_initial_weights_only_for_a_function_that_uses_them(runs):
    for name in ("anchored", "taught from a file"):
        assert_identical(runs[name][-1], runs[f"{name} alone"][0])
    assert [leg.said("uses the weights before job.steps") for leg in runs["anchored"]] == [False, True, True]
    assert [leg.said("net.safetensors") for leg in runs["taught from a file"]] == [True, False, False]


def test_a_recipe_and_its_function_resume_each_other(runs):
    for name in ("recipe, then function", "function, then recipe"):
        assert_told(runs[name][0], ())
        assert_identical(runs[name][0], runs["simplest alone"][0])
    assert [step.metrics for step in runs["recipe"][0].steps] == [step.metrics for step in runs["simplest"][0].steps]


def test_torchs_own_clipping_works_with_a_notice(runs):
    [run] = runs["by torch"]
    assert_told(run, ("exact cannot hold", "test_functions.py:", "step.clip_grad_norm"))
    assert_matches_plain(run, PlainJob(clipped_by_torch, config()))
    assert [step.metrics["norm"] for step in run.steps] == pytest.approx([s.metrics["grad_norm"] for s in run.steps])


def test_logs_are_means_over_the_step_and_evaluations_belong_to_the_weights_that_they_saw(runs):
    [run] = runs["logging"]
    assert [step.metrics["epoch"] for step in run.steps] == [0, 0, 1, 1]
    assert (run.steps[0].metrics["id"] + run.steps[1].metrics["id"]) / 2 == pytest.approx(8.5)
    assert run.evaluations == {0: {"eval/initial/loss": 2.0}, 2: {"eval/loss": 3.0}, 4: {"eval/steps": 4.0}}


def test_break_ends_the_run_with_the_last_step_that_was_made(runs):
    after, before = runs["left after a step"][0], runs["left before a step"][0]
    assert_identical(after, before)
    assert after.full["step"] == before.full["step"] == 2
    assert after.evaluations == before.evaluations and list(after.evaluations) == [2]


def test_a_step_without_a_finite_loss_changes_nothing(runs):
    [run] = runs["poisoned"]
    assert [step.skipped for step in run.steps] == [False, True, False]
    assert {int(state["step"]) for state in run.full["optimizer"][0]["state"].values()} == {2}


def test_an_extra_that_reads_a_number_from_shards_is_told_that_it_has_a_part(runs):
    assert_told(runs["extra reads a part"][0], ("test_functions.py:", "only this worker's part"))


def test_each_walk_of_a_step_has_its_loss(runs):
    metrics = runs["gan"][0].steps[0].metrics
    assert metrics["loss"] == metrics["loss/1"] + metrics["loss/2"]


def test_autocast_around_a_walk_keeps_no_weights_from_one_micro_batch_to_the_next(runs):
    assert_identical(runs["autocast around"][0], runs["autocast inside"][0])
