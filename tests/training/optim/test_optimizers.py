"""Unusual optimizers and schedulers give a plain loop's bits. Each trains on 2 ranks, and resumes on 3."""

import copy
import math
import random
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import SGD, Adafactor, Optimizer, Rprop
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.checkpoint.format.values import Owned
from elastic_fsdp.errors import RecipeError
from tests.support.engines import Leg, Net, adamw, assert_matches_plain, config, mse, recipe, resumed, run_legs, samples
from tests.support.plain import one_thread, train_plain

STOPS = (3, 7)


class Simple(Optimizer):
    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.begin()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(self.direction(parameter, group) * group["lr"])

    def begin(self):
        pass

    def direction(self, parameter, group):
        return parameter.grad


class Warming(Simple):
    """Counts its steps on itself, and does not save the count."""

    count = 0

    def begin(self):
        self.count += 1

    def direction(self, parameter, group):
        return parameter.grad * min(1.0, self.count / 10)


class SavedWarming(Warming):
    def state_dict(self):
        return {**super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.count = state["count"]


def counting_in_a_closure(model, *, saved):
    count = 0

    def begin():
        nonlocal count
        count += 1
        optimizer.param_groups[0]["lr"] = 0.1 / count

    def load(_, state):
        nonlocal count
        count = state["count"]

    optimizer = Simple(model.parameters())
    optimizer.begin = begin
    if saved:
        optimizer.register_state_dict_post_hook(lambda _, state: {**state, "count": count})
        optimizer.register_load_state_dict_pre_hook(load)
    return optimizer


class Jittering(Simple):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.generator = torch.Generator().manual_seed(3)
        self.coin = random.Random(4)

    def direction(self, parameter, group):
        return parameter.grad + torch.randn(parameter.shape, generator=self.generator) * self.coin.random()


class Langevin(Simple):
    def direction(self, parameter, group):
        return parameter.grad + torch.randn_like(parameter)


@dataclass
class Memory:
    gradients: deque


class Remembering(Simple):
    def direction(self, parameter, group):
        memory = self.state[parameter].setdefault("memory", Memory(deque(maxlen=3)))
        memory.gradients.append(parameter.grad.clone())
        return sum(memory.gradients)


class ByPosition(Simple):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.momenta = [torch.zeros_like(parameter) for parameter in self.param_groups[0]["params"]]

    @torch.no_grad()
    def step(self):
        for parameter, momentum in zip(self.param_groups[0]["params"], self.momenta, strict=True):
            parameter.sub_(momentum.mul_(0.9).add_(parameter.grad) * 0.01)


class Rebinding(Simple):
    """On a DTensor this raises nothing, and moves nothing."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.05 * parameter.grad


class Coupled(Simple):
    """Divides by a running mean of the median of all gradients, which it keeps in the group."""

    def begin(self):
        (group,) = self.param_groups
        median = torch.cat([parameter.grad.flatten() for parameter in group["params"]]).abs().median()
        group["scale"] = group.get("scale", 1.0) * 0.5 + median

    def direction(self, parameter, group):
        return parameter.grad / group["scale"]


class Slow:
    """A Lookahead that is no `Optimizer`, copies the weights when it is built, and has no `state_dict`."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.slow = {id(p): p.detach().clone() for p in inner.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for parameter in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            parameter.copy_(self.slow[id(parameter)].add_(parameter).div_(2))


class Averaging:
    """Evaluates with a running mean of the weights."""

    def step(self):
        assert self.training
        super().step()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state["mean"] = (state.get("mean", parameter.detach()) + parameter.detach()) / 2

    def train(self):
        self.swap(training=True)

    def eval(self):
        self.swap(training=False)

    @torch.no_grad()
    def swap(self, training):
        if getattr(self, "training", False) != training:
            for parameter, state in self.state.items():
                mean, state["mean"] = state["mean"], parameter.clone()
                parameter.copy_(mean)
        self.training = training


class AveragingSimple(Averaging, Simple):
    pass


class AveragingRprop(Averaging, Rprop):
    pass


def schedule_free(model):
    import schedulefree

    return schedulefree.AdamWScheduleFree(model.parameters(), lr=0.1)


def eight_bit(model):
    from torchao.optim import AdamW8bit

    return AdamW8bit(model.parameters(), lr=0.01)


def wide():
    return nn.Sequential(nn.Linear(5, 96), nn.Tanh(), nn.Linear(96, 96), nn.Tanh(), nn.Linear(96, 1))


def on_meta():
    with torch.device("meta"):
        return Net()


def with_teacher():
    student = Net()
    return nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})


@torch.no_grad()
def follow(model):
    for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
        slow.mul_(0.9).add_(fast * 0.1)


def taught(optimizer):
    def loss(model, batch):
        return mse(lambda x: model.student(x) + model.teacher(x) / 2, batch)

    return recipe(model=with_teacher, optimizer=optimizer, loss=loss)


def following(kind):
    def optimizer(model):
        made = kind(model.student.parameters(), lr=0.01)
        made.register_step_post_hook(lambda *_: follow(model))
        return made

    return taught(optimizer)


def following_in_its_class(model):
    class Following(Simple):
        def begin(self):
            follow(model)

    return Following(model.student.parameters())


def clamping_gradients(model):
    def clamp(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad.clamp_(-0.1, 0.1)

    inner = Adafactor(model.parameters())
    inner.register_step_pre_hook(clamp)
    return Slow(inner)


def logging(model):
    model.log = [*getattr(model, "log", []), "factory"]
    optimizer = Warming(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: model.log.append("hook"))
    optimizer.begin = lambda log=model.log: log.append("step")
    return [optimizer, SGD(model.parameters())]


EVERY_STEP = []


@contextmanager
def global_hook():
    EVERY_STEP.clear()
    with register_optimizer_step_post_hook(lambda optimizer, *_: EVERY_STEP.append(type(optimizer))):
        yield


def logs(engine):
    return engine.model.log, EVERY_STEP.count(SGD)


class ByUpdate:
    """The protocol of timm, with no `state_dict`."""

    def __init__(self, optimizer):
        self.groups = optimizer.param_groups

    def step(self, epoch):
        pass

    def step_update(self, num_updates):
        self.groups[0]["lr"] = 0.02 / num_updates


def counting_calls(optimizer):
    calls = 0

    def factor(_):
        nonlocal calls
        calls += 1
        return 1 / calls

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)


class Curved(LRScheduler):
    """Its `state_dict()` holds a function, and another scheduler with its optimizer."""

    def __init__(self, optimizer):
        self.curve = lambda step: math.cos(step / 9)
        self.inner = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def get_lr(self):
        self.inner.last_epoch += 1
        return [0.01 * self.curve(self.last_epoch) / self.inner.last_epoch]


def using(kind, **fields):
    return recipe(optimizer=lambda model: kind(model.parameters()), **fields)


ON_SHARDS = {
    "a count in state_dict": using(SavedWarming),
    "a count left out": using(Warming),
    "a count that only state_dict knows": recipe(optimizer=lambda model: counting_in_a_closure(model, saved=True)),
    "objects in the state": using(Remembering),
    "a list beside the parameters": using(ByPosition),
    "a wrapper": recipe(optimizer=lambda model: Slow(adamw(model))),
    "a teacher": following(SGD),
    "schedule-free": recipe(optimizer=schedule_free),
    "averaging": using(AveragingSimple),
    "step_update": recipe(scheduler=ByUpdate),
    "code in a scheduler's state": recipe(scheduler=Curved),
    "a function that counts its calls": recipe(scheduler=counting_calls),
}
ON_OWNERS = {
    "8 bits": recipe(model=wide, optimizer=eight_bit),
    "Adafactor": using(Adafactor, scheduler=ByUpdate),
    "new data": using(Rebinding),
    "a teacher of whole tensors": following(Adafactor),
    "a hook inside a wrapper": recipe(optimizer=clamping_gradients),
    "averaging whole tensors": using(AveragingRprop),
}
EVERYWHERE = {"own generators": using(Jittering), "noise": using(Langevin), "coupled": using(Coupled)}
EXACT = ON_SHARDS | ON_OWNERS | EVERYWHERE
WITH_MODES = ["schedule-free", "averaging", "averaging whole tensors"]
REFUSED = {
    "hidden state": (recipe(optimizer=lambda model: counting_in_a_closure(model, saved=False)), "out of sight"),
    "closure": (using(torch.optim.LBFGS), "LBFGS cannot be used: it needs a closure"),
    "metric": (recipe(scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau), "ReduceLROnPlateau, which needs a metric"),
}
COPYING = recipe(model=on_meta, optimizer=lambda model: Slow(adamw(model)))
FOLLOWING = taught(following_in_its_class)


def uncompiled():
    return torch.compiler.set_stance("force_eager")


def evaluate_and_count(engine):
    owned = [value.value for value in engine.state().values() if isinstance(value, Owned)]
    return engine.evaluate()["loss"], sum(value.numel() for value in owned if isinstance(value, torch.Tensor))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    warm = {"init_from": str(directory / "0" / "Adafactor"), "init_optimizer": True}
    cases = {
        name: resumed(replace(case, eval_data=lambda: samples(4)), STOPS, after=evaluate_and_count, around=uncompiled)
        for name, case in EXACT.items()
    }
    cases |= {name: [Leg(case, 1)] for name, (case, _) in REFUSED.items()}
    cases |= {
        "start": [Leg(ON_SHARDS["a teacher"], 0)],
        "log": [Leg(recipe(optimizer=logging), 2, after=logs, around=global_hook)],
        "following": resumed(FOLLOWING, STOPS),
        "meta start": [Leg(COPYING, 0)],
        "meta": [Leg(COPYING, 4)],
        "replicas": [Leg(ON_OWNERS["Adafactor"], 3, {"shard_size": 1}), Leg(ON_OWNERS["Adafactor"], 7)],
        "offloaded": resumed(ON_OWNERS["Adafactor"], STOPS, settings={"cpu_offload": True}),
        "warm start": [None, Leg(using(Adafactor), 0, warm)],
        "dropped": [None, Leg(recipe(), 3, {"allow_changes": ["hyperparameters"]}, source="schedule-free")],
    }
    return run_legs(directory, (2, 3), cases)


def plain(case, steps=STOPS[-1], **options):
    with uncompiled(), one_thread():
        return train_plain(case, config(), steps, accumulate=True, **options)


@pytest.mark.parametrize("name", EXACT)
def test_the_weights_have_the_bits_of_a_plain_loop(runs, name):
    assert_matches_plain(runs[name][-1], plain(EXACT[name]), 0)
    assert all(leg.exact for leg in runs[name])


@pytest.mark.parametrize("name", EXACT)
def test_whole_tensors_are_announced_with_their_cost(runs, name):
    for leg in runs[name]:
        if name in ON_SHARDS:
            assert not leg.notices
        else:
            assert leg.said("on shards", "on one worker" if name in ON_OWNERS else "every worker", "needs room")


def test_owners_divide_the_state_evenly(runs):
    counts = [count for _, count in runs["averaging whole tensors"][-1].observed]
    state = runs["averaging whole tensors"][-1].full["optimizer"][0]["state"]
    assert sum(counts) == sum(value.numel() for fields in state.values() for value in fields.values())
    assert max(counts) < 1.2 * min(counts)


@pytest.mark.parametrize("name", ["replicas", "offloaded"])
def test_owners_work_with_replicas_and_offloading(runs, name):
    assert_matches_plain(runs[name][-1], plain(ON_OWNERS["Adafactor"]))


def test_a_new_run_takes_the_state_of_owners(runs):
    ours, theirs = (runs[name][0].full["optimizer"][0]["state"] for name in ("warm start", "Adafactor"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_load_full_and_verify_take_state_of_any_form(runs):
    runs["8 bits"][-1].checkpoint.verify()
    expected = plain(ON_OWNERS["8 bits"])
    moments = expected.optimizers[0].state[expected.model[2].weight]["exp_avg"]
    assert torch.equal(runs["8 bits"][-1].full["optimizer"][0]["state"]["2.weight"]["exp_avg"]["codes"], moments.codes)
    assert len(runs["objects in the state"][-1].full["optimizer"][0]["state"]["head.bias"]["memory"]["gradients"]) == 3
    assert runs["a count left out"][-1].full["optimizer"][0]["shared"]["attributes"] == {"count": STOPS[-1]}


def test_trials_leave_the_teacher_alone(runs):
    assert_matches_plain(runs["start"][0], plain(ON_SHARDS["a teacher"], 0), 0)
    assert_matches_plain(runs["following"][-1], plain(FOLLOWING))


def test_the_factory_runs_once_and_each_hook_once_a_step(runs):
    assert runs["log"][0].observed == [(["factory", "hook", "step", "hook", "step"], 2)] * 2


def test_what_the_constructor_copies_is_the_initialised_weights(runs):
    assert_matches_plain(runs["meta"][0], plain(COPYING, 4, weights=runs["meta start"][0].full["model"]), 0)


@pytest.mark.parametrize("name", WITH_MODES)
def test_evaluation_has_the_weights_after_eval(runs, name):
    batch = torch.utils.data.default_collate(samples(4))
    for leg, steps in zip(runs[name], STOPS, strict=True):
        assert leg.observed[0][0] == pytest.approx(mse(plain(EXACT[name], steps).model, batch).item(), rel=1e-5)


def test_export_and_another_optimizer_get_the_weights_after_eval(runs, tmp_path):
    expected = plain(EXACT["schedule-free"], STOPS[0])
    assert_matches_plain(runs["dropped"][0], expected, 0)
    export(runs["schedule-free"][0].directory, str(tmp_path / "model.safetensors"))
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected.weights, atol=0, rtol=0)


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_before_training(runs, name):
    assert runs[name][0].refused(RecipeError, REFUSED[name][1]) and not runs[name][0].steps
