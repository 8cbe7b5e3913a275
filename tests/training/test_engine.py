"""The engine's contract with the loop and the driver, and its answers to a recipe that breaks its own."""

import copy
from collections import UserDict, deque, namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, RecipeError, ResumeMismatch
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.batches import Uploader
from elastic_fsdp.training.restore import check_resume
from tests.support.engines import Leg, Net, Outcome, assert_identical, config, mse, recipe, run_legs, save
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper


class Counter:
    def __init__(self, steps=None):
        self.steps = [] if steps is None else steps

    def after_step(self, step):
        self.steps.append(step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


COUNTED = recipe(
    extras=lambda model: {"counter": Counter()},
    scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
)
BROKEN = {
    "no module": (recipe(model=dict), "must return a torch.nn.Module, but returned a dict"),
    "no parameters": (recipe(model=nn.ReLU), "no parameters"),
    "lazy": (recipe(model=lambda: nn.LazyLinear(2)), "weight, bias have no shape yet"),
    "sparse": (recipe(model=lambda: nn.Sequential(nn.Embedding(3, 3, sparse=True))), "sparse=False"),
    "no optimizer": (recipe(optimizer=lambda model: None), "Recipe.optimizer must return"),
    "stranger": (recipe(optimizer=lambda model: torch.optim.SGD(Net().parameters())), "not parameters of the model"),
    "plateau": (recipe(scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau), "needs a metric"),
    "function for a scheduler": (recipe(scheduler=lambda optimizer: abs), "LambdaLR"),
    "float loss": (recipe(loss=lambda model, batch: 1.0), "but is a float"),
    "unreduced": (recipe(loss=lambda model, batch: model(batch["x"])), "a tensor of shape [2, 1]"),
    "detached": (recipe(loss=lambda model, batch: mse(model, batch).detach()), "does not depend on any trainable"),
    "reserved": (recipe(loss=lambda model, batch: (mse(model, batch), 1, {"lr": 1})), "a metric named 'lr'"),
    "deepcopy": (recipe(extras=lambda model: {"ema": copy.deepcopy(model)}), "Copy its tensors instead"),
    "inert extra": (recipe(extras=lambda model: {"thing": object()}), "'thing', a object, needs both"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {name: [Leg(case, 1)] for name, (case, _) in BROKEN.items()}
    cases |= {
        "counted": [Leg(COUNTED, 2), Leg(COUNTED, 4)],
        "unsaveable": [Leg(recipe(extras=lambda model: {"counter": Counter(deque())}), 1)],
        "no weight": [Leg(recipe(loss=lambda model, batch: (mse(model, batch) * 0, 0)), 1)],
        "extra gone": [None, Leg(recipe(scheduler=COUNTED.scheduler), 3, source="counted")],
        "other precision": [None, Leg(COUNTED, 3, {"precision": "bf16"}, source="counted")],
    }
    return run_legs(tmp_path_factory.mktemp("runs"), (1, 1), cases)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_recipe_gets_an_error_that_names_the_fault(runs, name):
    assert runs[name][0].refused(RecipeError, BROKEN[name][1])


def test_state_that_could_not_be_loaded_safely_is_refused_before_training(runs):
    assert runs["unsaveable"][0].refused(CheckpointError, "extras.counter") and not runs["unsaveable"][0].steps


def test_a_step_with_no_weight_is_skipped(runs):
    assert runs["no weight"][0].steps[0].skipped and runs["no weight"][0].full["optimizer"][0]["state"] == {}


def test_an_extras_state_is_not_dropped_in_silence(runs):
    assert runs["extra gone"][0].refused(ResumeMismatch, "counter", "--allow-changes model")


def test_a_change_that_costs_exactness_is_named(runs):
    assert runs["other precision"][0].said("differ by rounding", "precision from fp32 to bf16")


class DamagedOnRankOne:
    def __init__(self, storage):
        self.storage = storage

    def read_into(self, name, start, out):
        self.storage.read_into(name, start, out)
        if dist.get_rank() == 1:
            out[0] ^= 1


def recover_and_roll_back(early, late, directory):
    engine, calls = Stepper(COUNTED, config(), "cpu", notify=print), []
    newest = Checkpoint.open(Storage(late))
    with pytest.raises(CheckpointDamaged) as damage:
        engine.restore(Checkpoint(DamagedOnRankOne(Storage(late)), newest.manifest))
    for _ in range(2):
        engine.restore(Checkpoint.open(Storage(early)))
        while engine.step < 4:
            engine.train_step(lambda: calls.append("poll") or (), lambda: calls.append("update"))
    save(engine, directory)
    return str(damage.value), calls, engine.state()["extras", "counter", "outline"]


def test_all_ranks_see_one_ranks_damage_and_can_restore_again_and_again(runs, tmp_path):
    early, late = runs["counted"]
    first, second = run_ranks(2, recover_and_roll_back, early.directory, late.directory, tmp_path)
    assert first == second and first[1:] == (["poll", "update"] * 4, {"steps": [1, 2, 3, 4]})
    assert_identical(Outcome(directory=str(tmp_path)), late)


def test_the_driver_finds_differences_where_it_can_build_the_model(runs):
    def differences(model):
        return check_resume(recipe(model=model), config(), runs["counted"][0].checkpoint)

    before = torch.get_rng_state()
    assert differences(Net) == []
    assert "stem.bias is float32[7] in the checkpoint, float64[7] in the model" in differences(lambda: Net().double())
    assert differences(lambda: Net().double().cuda()) == differences(lambda: 1 / 0) == []
    assert torch.equal(before, torch.get_rng_state())


def test_a_batch_keeps_its_containers_on_the_way_to_the_device():
    @dataclass(frozen=True)
    class Sample:
        pixels: torch.Tensor

    class Graph:
        def to(self, device):
            return f"graph on {device}"

    Pair, tensor = namedtuple("Pair", "left right"), torch.ones(2)
    batch = UserDict(pair=Pair(tensor, "text"), samples=[Sample(tensor)], graph=Graph())
    moved = Uploader(torch.device("meta"))(batch)
    assert isinstance(moved, UserDict) and moved["pair"].left.is_meta and moved["pair"].right == "text"
    assert moved["samples"][0].pixels.is_meta and moved["graph"] == "graph on meta"
    assert batch["pair"].left is batch["samples"][0].pixels is tensor
