"""Each mistake in a training function ends the job with its name, on every rank."""

import copy
import functools
from io import BytesIO

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch.optim.lr_scheduler import StepLR

from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.passes import order_check
from elastic_fsdp.training.program import run_program
from tests.support.engines import Leg, Net, adamw, config, mse, run_legs, samples
from tests.support.ranks import run_ranks


def walk(step, model):
    for batch in step:
        step.backward(mse(model, batch))


def loop(job, *, before=None, body=None, after_update=None, tracks=True):
    """A correct function, but for the given parts. Each takes the job, the step, the model and the optimizer."""
    model = job.shard(Net())
    optimizer = adamw(model)
    job.track(**{"optimizer": optimizer} if tracks else {})
    kept = before and before(job, None, model, optimizer)
    for step in job.steps(samples()):
        body(job, step, model, optimizer) if body else walk(step, model)
        optimizer.step()
        optimizer.zero_grad()
        if after_update:
            after_update(job, step, model, kept or optimizer)


def but(**parts):
    return functools.partial(loop, **parts)


def first_only(job, step, model, optimizer):
    for batch in step:
        step.backward(mse(model, batch))
        break


def in_each(action):
    def body(job, step, model, optimizer):
        for batch in step:
            action(job, step, mse(model, batch), optimizer)

    return but(body=body)


def never_zeroed(job):
    model = job.shard(Net())
    job.track(optimizer=(optimizer := adamw(model)))
    for step in job.steps(samples()):
        walk(step, model)
        optimizer.step()


def skips_a_step(job):
    model = job.shard(Net())
    for step in job.steps(samples()):
        if step.number != 2:
            walk(step, model)


def epochs(job):
    model = job.shard(Net())
    for _ in range(2):
        for step in job.steps(samples()):
            walk(step, model)


def built_too_early(job):
    model = Net()
    optimizer = adamw(model)
    job.shard(model)
    job.track(optimizer=optimizer)
    for step in job.steps(samples()):
        walk(step, model)
        optimizer.step()
        optimizer.zero_grad()


def unsharded_head(tracks):
    def function(job):
        model, head = job.shard(Net()), torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.1)
        job.track(optimizer=optimizer, **{"head": head} if tracks else {})
        for step in job.steps(samples()):
            walk(step, lambda x: head(model(x)))
            optimizer.step()
            optimizer.zero_grad()

    return function


def saves(job, step, model, optimizer):
    torch.save(model.state_dict(), BytesIO())


def reusing_a_result(job, step, model, optimizer):
    for batch in step:
        output = model(batch["x"])
        step.backward(output.square().mean())
    for batch in step:
        step.backward(mse(model, batch) + output.mean())


MISTAKES = {
    "untracked optimizer": (but(tracks=False), "test_loop_mistakes.py:", "AdamW that was never tracked", "job.track"),
    "untracked scheduler": (
        but(before=lambda j, s, m, optimizer: StepLR(optimizer, 1), after_update=lambda j, s, m, kept: kept.step()),
        "StepLR that was never tracked",
    ),
    "optimizer made in the loop": (but(after_update=lambda j, s, model, o: adamw(model).step()), "never tracked"),
    "walk left early": (but(body=first_only), "steps an optimizer before all micro-batches of step 1"),
    "step not walked": (skips_a_step, "step 2 ends, but its micro-batches were not all walked"),
    "update in the walk": (
        in_each(lambda j, step, loss, optimizer: (step.backward(loss), optimizer.step())),
        "steps an optimizer before all micro-batches",
    ),
    "zeroed in the walk": (
        in_each(lambda j, step, loss, optimizer: (optimizer.zero_grad(), step.backward(loss))),
        "zero_grad",
        "before all micro-batches",
    ),
    "model zeroed in the walk": (
        but(body=lambda job, step, model, o: [model.head.zero_grad() for _ in step]),
        "calls zero_grad before all micro-batches",
    ),
    "clipped in the walk": (
        in_each(lambda j, step, loss, o: (step.backward(loss), step.clip_grad_norm(1))),
        "clips before all micro-batches",
    ),
    "loss.backward": (in_each(lambda j, s, loss, o: loss.backward()), "in the place of loss.backward()"),
    "two backward passes": (in_each(lambda j, step, loss, o: [step.backward(loss) for _ in "12"]), "twice"),
    "backward outside": (
        but(after_update=lambda j, s, model, o: model(torch.ones(1, 5)).sum().backward()),
        "called outside `for batch in step`",
    ),
    "a rate for each rank": (
        but(after_update=lambda job, s, m, optimizer: optimizer.param_groups[0].update(lr=0.1 / (1 + job.rank))),
        "at different learning rates",
    ),
    "never zeroed": (never_zeroed, "still hold those of an earlier step", "raise global_batch"),
    "tracked late": (but(after_update=lambda job, *_: job.track(counts={})), "job.track after job.steps has restored"),
    "sharded late": (but(after_update=lambda job, *_: job.shard(Net())), "job.shard after job.steps has restored"),
    "tracks a number": (but(before=lambda job, *_: job.track(best=1.0)), "cannot restore best", "{'best': best}"),
    "evaluates too early": (but(before=lambda job, *_: job.evaluate(samples(), print)), "before the loop"),
    "evaluates in a walk": (in_each(lambda job, *_: job.evaluate(samples(), print)), "inside a micro-batch"),
    "a loop for each epoch": (epochs, "a second time", "step.epoch"),
    "scheduler made in the loop": (but(after_update=lambda j, s, m, o: StepLR(o, 1)), "StepLR inside the loop"),
    "optimizers in a list": (but(before=lambda job, s, m, o: job.track(all=[o])), "by its own name"),
    "scaler": (in_each(lambda j, step, loss, o: step.backward(torch.amp.GradScaler("cpu").scale(loss))), "GradScaler"),
    "a result of an earlier walk": (but(body=reusing_a_result), "work it out again"),
    "safetensors": (but(after_update=lambda j, s, model, o: save(model.state_dict())), "load_full"),
    "numpy": (but(after_update=lambda j, s, model, o: model.stem.bias.detach().numpy()), ".full_tensor()"),
    "no loop": (lambda job: job.shard(Net()), "without a loop over job.steps"),
    "no model": (lambda job: list(job.steps(samples())), "no model is sharded"),
    "sharded twice": (but(before=lambda job, s, model, o: job.shard(model)), "has sharded before"),
    "copied": (but(before=lambda j, s, model, o: copy.deepcopy(model)), "Copy it before job.shard"),
    "optimizer before shard": (built_too_early, "job.shard"),
    "unsharded head": (unsharded_head(False), "job.shard"),
    "tracked head": (unsharded_head(True), "job.shard"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {name: [Leg(function, 3)] for name, (function, *_) in MISTAKES.items()}
    cases["nothing to evaluate"] = [Leg(loop, 3, {"eval_every": 2})]
    cases["torch.save"] = [Leg(but(after_update=saves), 1)]
    return run_legs(tmp_path_factory.mktemp("mistakes"), [2], cases)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(runs, name):
    assert runs[name][0].refused(RecipeError, *MISTAKES[name][1:])


def test_a_setting_that_needs_an_evaluation_is_refused_without_one(runs):
    assert runs["nothing to evaluate"][0].refused(ConfigError, "eval_every is set", "evaluate=")


def test_saving_the_shards_by_hand_gets_a_notice(runs):
    assert runs["torch.save"][0].said("test_loop_mistakes.py:", "only its own rows", "load_full")


def leaves(job, rank):
    model = job.shard(Net())
    for step in job.steps(samples()):
        walk(step, model)
        if job.rank == rank and step.number == 2:
            break


def alone(action):
    return lambda job, step, model, optimizer: action(job, model) if job.rank == 0 else None


def reads(job, model):
    model.head.weight.detach().norm().item()


STRAYS = {
    "rank 0 leaves": (functools.partial(leaves, rank=0), "rank 0 left the loop where others went on"),
    "rank 2 leaves": (functools.partial(leaves, rank=2), "rank 2 left the loop where others went on"),
    "evaluates": (
        but(after_update=alone(lambda job, _: job.evaluate(samples(), print))),
        "rank 0 called job.evaluate at .*mistakes.py",
    ),
    "reads shards": (but(after_update=alone(reads)), "rank 0 gathered or reduced a sharded tensor at .*mistakes.py"),
    "calls before the loop": (but(before=alone(lambda _, model: model(torch.ones(5)))), "rank 0 called a model at"),
}


def steps(engine):
    engine.initialize()
    while not engine.finished:
        yield engine.begin_step(tuple, tuple)
        engine.end_step()
    yield None


def stray(name):
    order_check._POLL /= 5
    engine = Engine(config(workers=dist.get_world_size()), torch.device("cpu"), notify=print)
    run_program(STRAYS[name][0], engine, Host(steps))


@pytest.mark.parametrize("name", STRAYS)
def test_a_rank_that_strays_is_named_and_not_left_hanging(name):
    with pytest.raises(AssertionError, match=f"RecipeError: {STRAYS[name][1]}"):
        run_ranks(3, stray, name, timeout=120)
