"""Models that no rank may hold whole: built on the meta device, or in turns."""

import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.model import factory, meta_init
from tests.support.engines import Block, Leg, Net, assert_identical, mse, recipe, run_legs


def meta(factory):
    def model():
        with torch.device("meta"):
            return factory()

    return model


class Scaled(Block):
    """Only its constructor knows the values of `gain` and `table`."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.full((7,), 0.5))
        self.register_buffer("table", torch.arange(7))
        self.norm = nn.BatchNorm1d(7)


class PerModule(Net):
    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, mean=5.0, std=0.1, a=4, b=6)
            module.bias.data.zero_()


class FromTheTop(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.empty(3))

    def init_weights(self):
        nn.init.orthogonal_(self.blocks[0].linear.weight)
        self.head.weight.data = torch.ones(1, 7)
        self.table = torch.arange(3.0)
        # This reads rows that other ranks own, after the tensor has been put away.
        self.blocks[1].linear.weight.copy_(self.blocks[0].linear.weight.T)


def unknown():
    model = Net()
    model.blocks[0].mystery = nn.Parameter(torch.ones(3).to("meta"))
    return model


@contextmanager
def patched(module, name, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, name, value)
        yield


def no_room():
    return patched(meta_init, "_RESIDENT_BYTES", 0)


def small_node():
    return patched(factory, "available_memory", lambda: 1000)


def timed():
    model = Net()
    model.began = time.monotonic()
    time.sleep(0.1)
    model.ended = time.monotonic()
    return model


def calling(collective):
    def model():
        net = Net()
        collective()
        return net

    return model


def swallowed():
    try:
        dist.barrier()
    except Exception:
        print("no barrier")


def hooked():
    model = Net()

    def count(module, incompatible):
        module.ranks = torch.ones(1)
        dist.all_reduce(module.ranks)

    model.register_load_state_dict_post_hook(count)
    return model


META = {
    "plain": meta(Net),
    "constructor": meta(lambda: Net(Scaled)),
    "per module": meta(PerModule),
    "from the top": meta(FromTheTop),
}
COLLECTIVES = {
    "barrier": dist.barrier,
    "allreduce": lambda: dist.all_reduce(torch.ones(1)),
    "allgather": lambda: dist.all_gather_object([None] * dist.get_world_size(), 1),
    "monitored_barrier": lambda: dist.monitored_barrier(),
    "(barrier)": swallowed,
    # Last, because afterwards the ranks no longer count their groups alike.
    "new_group": dist.new_group,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {}
    for name, model in META.items():
        cases[f"{name} on 1"] = [Leg(recipe(model=model, loss=mse), 0)]
        cases[f"{name} on 3"] = [None, Leg(recipe(model=model), 0, around=no_room)]
    cases |= {
        "other seed": [Leg(recipe(model=META["plain"]), 0, {"seed": 1})],
        "unknown": [Leg(recipe(model=meta(unknown)), 0)],
        "whole": [Leg(recipe(), 2)],
        "turns": [None, Leg(recipe(model=timed), 2, after=lambda e: (e.model.began, e.model.ended), around=small_node)],
        "room for all": [None, Leg(recipe(model=calling(dist.barrier)), 2)],
        "hooks": [Leg(recipe(), 1), Leg(recipe(model=hooked), 2, after=lambda e: e.model.ranks, around=small_node)],
    }
    for name, collective in COLLECTIVES.items():
        cases[name] = [None, Leg(recipe(model=calling(collective)), 0, around=small_node)]
    return run_legs(tmp_path_factory.mktemp("runs"), (1, 3), cases)


@pytest.mark.parametrize("name", META)
def test_initial_weights_do_not_depend_on_the_world_size(runs, name):
    assert_identical(runs[f"{name} on 1"][0], runs[f"{name} on 3"][0])


def test_modules_initialise_themselves_each_with_its_own_seed(runs):
    weights, other = (runs[name][0].full["model"] for name in ("plain on 3", "other seed"))
    rows = torch.cat([each[f"blocks.{i}.linear.weight"] for each in (weights, other) for i in range(2)])
    assert len(rows.unique(dim=0)) == len(rows)
    assert rows.abs().max() <= 7**-0.5 < 2.5 * rows.std()


def test_the_models_own_conventions_have_the_last_word(runs):
    weights = runs["per module on 3"][0].full["model"]
    assert weights["blocks.1.linear.weight"].mean() == pytest.approx(5, abs=0.1) and not weights["stem.bias"].any()

    weights = runs["from the top on 3"][0].full["model"]
    product = weights["blocks.0.linear.weight"] @ weights["blocks.1.linear.weight"]
    torch.testing.assert_close(product, torch.eye(7))
    assert weights["head.weight"].tolist() == [[1] * 7] and weights["table"].tolist() == [0, 1, 2]


def test_values_that_only_a_constructor_knows_are_found(runs):
    weights = runs["constructor on 3"][0].full["model"]
    assert weights["blocks.1.gain"].tolist() == [0.5] * 7 and weights["blocks.1.table"].tolist() == list(range(7))
    assert weights["blocks.0.norm.running_var"].tolist() == [1] * 7


def test_a_tensor_that_nothing_initialises_is_refused_by_name(runs):
    assert runs["unknown"][0].refused(RecipeError, "blocks.0.mystery", "reset_parameters")


def test_workers_take_turns_when_the_node_is_too_small_and_train_as_ever(runs):
    (leg,) = runs["turns"]
    moments = [moment for turn in leg.observed for moment in turn]
    assert moments == sorted(moments) and leg.said("take turns")
    assert_identical(leg, runs["whole"][0])


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_during_a_turn_is_an_error_that_says_so(runs, name):
    assert runs[name][0].refused(RecipeError, name, "taking turns")


def test_with_room_for_all_a_factory_may_use_collectives(runs):
    assert_identical(runs["room for all"][0], runs["whole"][0])
    assert not runs["room for all"][0].notices


def test_load_state_dict_hooks_run_on_all_ranks_together(runs):
    assert [ranks.item() for ranks in runs["hooks"][1].observed] == [3, 3, 3]
    assert_identical(runs["hooks"][1], runs["whole"][0])


def test_the_memory_of_the_node_is_known():
    assert 2**20 < factory.available_memory() < 2**50
