"""Every way of sharding trains alike, and takes up any other's checkpoint."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.training.exact import check_settings
from elastic_fsdp.training.model.blocks import find_blocks
from elastic_fsdp.training.passes import order_check
from tests.support.engines import (
    Block,
    Leg,
    Net,
    adamw,
    assert_identical,
    assert_matches_plain,
    config,
    older_fsdp,
    plain,
    recipe,
    resumed,
    run_legs,
)
from tests.support.plain import one_thread, train_plain
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def blocks_sharded():
    model = Net()
    for block in model.blocks:
        fully_shard(block, mesh=mesh())
    return model


def under_ddp():
    model = blocks_sharded()
    ignored = [name for name, _ in model.named_parameters() if name.startswith("blocks.")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return DistributedDataParallel(model)


def by_parts(model, batch):
    x = model.blocks[1](model.blocks[0](model.stem(batch["x"])))
    return (model.head(x) - batch["y"]).square().mean()


WAYS = {
    "blocks": recipe(),
    "root only": recipe(blocks=lambda model: []),
    "nested": recipe(blocks=lambda model: [*model.blocks, model.blocks[0].linear, model.head]),
    "own blocks": recipe(model=blocks_sharded),
    "own root": recipe(model=lambda: fully_shard(blocks_sharded(), mesh=mesh())),
    "own root, called by parts": recipe(model=lambda: fully_shard(blocks_sharded(), mesh=mesh()), loss=by_parts),
    "ddp root": recipe(model=under_ddp),
    "replicate root": recipe(model=lambda: replicate(blocks_sharded())),
}


class Experts(Net):
    """Runs one of its two blocks, or neither."""

    def forward(self, x, other, skip):
        x = self.stem(x)
        return self.head(x if other and skip else self.blocks[int(other)](x))


def routed(sample, skip=False, **fields):
    def loss(model, batch):
        return model(batch["x"], sample(batch["id"]), skip).square().mean()

    return recipe(model=Experts, loss=loss, **fields)


def tensor_parallel():
    model = Net()
    parallelize_module(model.stem, mesh(), ColwiseParallel())
    return model


def mixed():
    model = Net()
    model.head.double()
    return model


IN_ORDER = {"shuffle": False, "global_batch": 8}
BY_STEP = routed(lambda ids: ids[0] // 8 % 2)
INSIDE = routed(lambda ids: 2 in ids, blocks=lambda model: [])
BY_ROUND = routed(lambda ids: ids[0] // 4 % 2)
REPLICAS = IN_ORDER | {"shard_size": 1}
FUSED = recipe(optimizer=lambda model: adamw(model, fused=True))


class Trust(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(0.01 * parameter.grad / parameter.grad.norm())


class TrustOnShards(Trust):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.to_local().sub_(0.01 * parameter.grad.to_local() / parameter.grad.norm().full_tensor())


TRUST = recipe(optimizer=lambda model: Trust(model.parameters()))
EXACT = {"exact": True}
REFUSED = {
    "other unit": (routed(lambda ids: 2 in ids), "rank 0 ran blocks.0 where rank 1 ran blocks.1"),
    "no unit": (routed(lambda ids: 2 in ids, skip=True), "ran blocks.0 where rank 1 finished the forward pass"),
    "old class": (
        recipe(model=lambda: FullyShardedDataParallel(Net(), device_id=torch.device("cpu"))),
        "call torch.distributed.fsdp.fully_shard",
    ),
    "tensor parallel": (recipe(model=tensor_parallel), "stem.weight is placed as"),
    "mixed dtypes": (recipe(model=mixed), "head.bias (torch.float64)"),
}


class Freezer:
    def __init__(self, model):
        self.bias = model.blocks[1].linear.bias

    def after_step(self, step):
        self.bias.requires_grad_(False)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


FROZEN_LATER = replace(BY_ROUND, extras=lambda model: {"freezer": Freezer(model)})


def freezing(model, batch):
    model.stem.weight.requires_grad_(bool(batch["id"][0] < 4))
    return model(batch["x"]).square().mean()


def units(engine):
    return [name for name, module in engine.model.named_modules() if isinstance(module, FSDPModule)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    names = list(WAYS)
    cases = {
        name: [Leg(WAYS[name], 2, after=units), None, Leg(WAYS[names[number - 1]], 6)]
        for number, name in enumerate(names)
    }
    cases |= {name: [Leg(case, 2, IN_ORDER)] for name, (case, _) in REFUSED.items()}
    cases |= {
        "hybrid": [
            Leg(WAYS["own root"], 2),
            Leg(recipe(), 4, {"shard_size": 2, "max_grad_norm": 1e6}),
            Leg(recipe(), 6, {"shard_size": 1}),
        ],
        "by step": [Leg(BY_STEP, 4, IN_ORDER)],
        "by round": [Leg(BY_ROUND, 3, REPLICAS)],
        "by round, older": [Leg(BY_ROUND, 3, REPLICAS, around=older_fsdp)],
        "by round, frozen later": [Leg(FROZEN_LATER, 3, REPLICAS)],
        "frozen by round": [Leg(recipe(loss=freezing), 1, REPLICAS)],
        "inside": [Leg(INSIDE, 4, IN_ORDER)],
        "trust": [Leg(TRUST, 2), None, Leg(TRUST, 6)],
        "trust, exact": resumed(TRUST, settings=EXACT),
        "trust on shards, exact": [Leg(recipe(optimizer=lambda net: TrustOnShards(net.parameters())), 2, EXACT)],
        "fused": [Leg(FUSED, 2), None, Leg(FUSED, 6)],
        "fused, exact": resumed(FUSED, settings=EXACT),
        "fused, exact for a while": [Leg(FUSED, 2), Leg(FUSED, 4, EXACT), Leg(FUSED, 6)],
    }
    return run_legs(tmp_path_factory.mktemp("runs"), (2, 4, 3), cases)


@pytest.mark.parametrize("name", WAYS)
def test_each_way_goes_on_from_another_ways_checkpoint(runs, name):
    assert_matches_plain(runs[name][-1], plain(recipe()))
    if "by parts" not in name and name != "ddp root":
        assert_identical(runs[name][-1], runs["blocks"][-1])


def test_the_blocks_are_the_units(runs):
    assert runs["blocks"][0].observed[0] == ["blocks.0", "blocks.1"]
    assert runs["root only"][0].observed[0] == []
    assert runs["nested"][0].observed[0] == ["blocks.0", "blocks.0.linear", "blocks.1", "head"]


def test_hybrid_sharding_trains_alike_and_writes_replicas_once(runs):
    first, hybrid, replicated = runs["hybrid"]
    reference = plain(recipe())
    assert_matches_plain(replicated, reference)
    norms = [step.metrics["grad_norm"] for leg in runs["hybrid"] for step in leg.steps]
    assert norms == pytest.approx(reference.norms, rel=1e-5)
    assert hybrid.checkpoint.manifest.nbytes == pytest.approx(first.checkpoint.manifest.nbytes, rel=0.05)
    assert not hybrid.exact and hybrid.said("only up to rounding", "replicas")


@pytest.mark.parametrize("name", ["by round", "by round, older", "by round, frozen later"])
def test_replicas_add_the_gradients_of_a_unit_that_a_round_leaves_out(runs, name):
    assert_matches_plain(runs[name][0], plain(FROZEN_LATER if "frozen" in name else BY_ROUND, 3, **IN_ORDER))


def test_replicas_refuse_to_add_gradients_of_parameters_that_change_within_a_step(runs):
    assert runs["frozen by round"][0].refused(RecipeError, "frozen or unfrozen between micro-batches")


def test_exact_with_hybrid_sharding_is_refused_on_the_driver():
    check_settings(config(exact=True, shard_size=2, workers=2))
    with pytest.raises(ConfigError, match="exact cannot hold with shard_size=2"):
        check_settings(config(exact=True, shard_size=2, workers=(2, 4)))


def test_an_optimizer_that_looks_at_whole_tensors_is_not_exact(runs):
    assert_matches_plain(runs["trust"][-1], plain(TRUST))
    assert not runs["trust"][0].exact and runs["trust"][0].said("only up to rounding", "Trust", "unless exact")


@pytest.mark.parametrize(("name", "case"), [("trust, exact", TRUST), ("fused, exact", FUSED)], ids=["norm", "fused"])
def test_with_exact_set_it_runs_on_whole_tensors_and_has_a_plain_loops_bits(runs, name, case):
    assert all(leg.exact for leg in runs[name])
    with one_thread():
        assert_matches_plain(runs[name][-1], train_plain(case, config(), 6, accumulate=True), tolerance=0)


def test_exact_is_refused_for_an_optimizer_that_rounds_by_shards_and_needs_them(runs):
    assert runs["trust on shards, exact"][0].refused(ConfigError, "exact is set", "TrustOnShards")


def test_a_fused_optimizer_trains_and_is_exact_only_if_its_kernel_is(runs):
    assert_matches_plain(runs["fused"][-1], plain(FUSED))
    assert runs["fused"][0].exact != runs["fused"][0].said("fused=True")
    assert_matches_plain(runs["fused, exact for a while"][-1], plain(FUSED))


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_train_wrongly_is_refused_by_name(runs, name):
    assert runs[name][0].refused(RecipeError, REFUSED[name][1]) and not runs[name][0].steps


def test_units_may_vary_if_all_ranks_agree_and_branches_inside_a_unit_are_free(runs):
    assert_matches_plain(runs["by step"][0], plain(BY_STEP, 4, **IN_ORDER))
    assert_matches_plain(runs["inside"][0], plain(INSIDE, 4, **IN_ORDER))


def test_a_rank_that_strays_late_and_alone_is_refused_rather_than_left_hanging():
    def train():
        order_check.TIMEOUT = 0.5
        engine = Stepper(routed(lambda ids: 18 in ids), config(**IN_ORDER), "cpu", notify=print)
        engine.initialize()
        for _ in range(3):
            engine.train_step(tuple, tuple)

    with pytest.raises(AssertionError, match=r"RecipeError: rank 1 ran blocks\.1 where others ran blocks\.0"):
        run_ranks(2, train)


def test_the_default_blocks_are_the_modules_that_run_in_the_outermost_lists():
    model = nn.ModuleDict(
        {
            "pairs": nn.ModuleList([nn.ModuleList([Block(), nn.ReLU()]), nn.ModuleDict({"a": Block()})]),
            "nets": nn.ModuleList([Net()]),
        }
    )
    names = {module: name for name, module in model.named_modules()}
    assert [names[block] for block in find_blocks(model, None)] == ["pairs.0.0", "pairs.1.a", "nets.0"]
    with pytest.raises(RecipeError, match="pairs, a ModuleList that has no forward pass"):
        find_blocks(model, lambda model: [model["pairs"]])
    with pytest.raises(RecipeError, match="must list modules of the model"):
        find_blocks(model, lambda model: [Block()])
