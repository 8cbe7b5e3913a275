"""Faults that users of FSDP and DCP have met. Each case trains on 2 ranks, resumes on 3 and then on 1."""

import functools
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from elastic_fsdp.errors import RecipeError, ResumeMismatch
from tests.support.engines import (
    Block,
    Leg,
    Net,
    adamw,
    assert_matches_plain,
    mse,
    plain,
    recipe,
    resumed,
    run_legs,
    samples,
)


def altered(change, block=Block):
    def model():
        net = Net(block)
        change(net)
        return net

    return model


def add_parameter(*shape):
    return altered(lambda net: net.blocks[0].register_parameter("extra", nn.Parameter(torch.ones(shape))))


def tie(net):
    net.blocks[1].linear.weight = net.blocks[0].linear.weight


def wrap(net):
    net.blocks[0] = checkpoint_wrapper(net.blocks[0])
    net.blocks[1] = torch.compile(net.blocks[1], backend="eager")


def decay_groups(model, order=1):
    matrices = {"params": [p for p in model.parameters() if p.dim() > 1], "lr": 0.02, "weight_decay": 0.1}
    vectors = {"params": [p for p in model.parameters() if p.dim() == 1], "lr": 0.003, "weight_decay": 0.0}
    return AdamW([matrices, vectors][::order])


def warm_cosine(optimizer):
    return SequentialLR(optimizer, [LinearLR(optimizer, 0.1, total_iters=3), CosineAnnealingLR(optimizer, 5)], [3])


def some_micro_batches(model, batch):
    return mse(model, batch) * (model.gain.mean() if batch["id"][0] % 7 == 0 else 1)


class Freezer:
    """Has no state of its own. The first block trains in steps 1, 5 and 6, and the second from step 4 on."""

    def __init__(self, model):
        self.blocks = model.blocks

    def after_step(self, step):
        for when, block, train in ((1, 0, False), (4, 0, True), (3, 1, True)):
            if step == when:
                self.blocks[block].requires_grad_(train)


def growing():
    """The head joins the optimizer after the first step, in a group of its own."""
    held = {}

    def optimizer(model):
        held["optimizer"] = AdamW([*model.stem.parameters(), *model.blocks.parameters()], lr=0.01)
        return held["optimizer"]

    class Grower:
        def __init__(self, model):
            self.head = model.head

        def after_step(self, step):
            if step == 1:
                held["optimizer"].add_param_group({"params": list(self.head.parameters()), "lr": 0.2})

    return recipe(optimizer=optimizer, extras=lambda model: {"grower": Grower(model)})


class LateMomentum(Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for parameter in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            state = self.state[parameter]
            state["seen"] = state.get("seen", 0) + 1
            update = parameter.grad
            if state["seen"] >= 3:
                update = state["late"] = state.get("late", torch.zeros_like(parameter)) * 0.9 + update
            parameter.sub_(update * (0.05 / self.state["calls"]))


class Rotating(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.cos(torch.arange(7) / torch.tensor(3.0)), persistent=False)

    def forward(self, x):
        return super().forward(x * self.table)


def on_meta():
    with torch.device("meta"):
        return Net(Rotating)


class Counting(Block):
    """Has state that is no tensor, and that grows."""

    def __init__(self):
        super().__init__()
        self.history = {}

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class Average:
    def __init__(self, model, take=lambda p: p.detach().clone()):
        self.model, self.take = model, take
        self.state = {"weights": {name: take(p) for name, p in model.named_parameters()}, "seen": {}}
        self.state["table"] = torch.zeros(2000)

    def after_step(self, step):
        for name, parameter in self.model.named_parameters():
            self.state["weights"][name].lerp_(self.take(parameter), 0.3)
        self.state["seen"][step] = (step, "done")
        self.state["table"][step] = step

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Historian:
    def __init__(self, model):
        self.block = model.blocks[0]

    def after_step(self, step):
        self.block.history[step] = [step]


def averaged(engine):
    state = engine.extras["average"].state
    return state | {"weights": {name: tensor.full_tensor() for name, tensor in state["weights"].items()}}


SEEN = []


def recording(model, batch):
    SEEN.append(batch["id"].tolist())
    return mse(model, batch)


def seen_here(engine):
    return SEEN


@contextmanager
def quick_compiler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
        yield


LIKE_PLAIN = {
    "never gets a gradient": recipe(model=add_parameter(3)),
    "used by some micro-batches": recipe(
        model=altered(lambda net: net.register_parameter("gain", nn.Parameter(torch.ones(3)))), loss=some_micro_batches
    ),
    "frozen and unfrozen": recipe(
        model=altered(lambda net: net.blocks[1].requires_grad_(False)), extras=lambda m: {"freezer": Freezer(m)}
    ),
    "group added": growing(),
    "decay groups with a schedule": recipe(optimizer=decay_groups, scheduler=warm_cosine),
    "tensor rate": recipe(optimizer=lambda m: adamw(m, lr=torch.tensor(0.01)), scheduler=warm_cosine),
    "optimizers sharing a parameter": recipe(optimizer=lambda m: [adamw(m), AdamW(m.stem.parameters(), lr=0.03)]),
    "state gains a key": recipe(optimizer=lambda model: LateMomentum(model.parameters())),
    "state made in the constructor": recipe(optimizer=lambda model: torch.optim.Adagrad(model.parameters(), lr=0.1)),
    "tied across blocks": recipe(model=altered(tie)),
    "submodules called directly": recipe(loss=lambda m, b: m.head(m.blocks[1](m.stem(b["x"]))).square().mean()),
}
GROUPED = LIKE_PLAIN["decay groups with a schedule"]
AVERAGED = recipe(extras=lambda model: {"average": Average(model)})
REFUSED_ON_RESUME = {
    "lacks a layer": (altered(lambda net: net.blocks.pop(1)), "blocks.1.linear.weight is only in the checkpoint"),
    "has another layer": (add_parameter(3), "blocks.0.extra is only in the model"),
    "other dtype": (altered(lambda net: net.double()), "stem.bias is float32[7] in the checkpoint, float64[7] in"),
    "other shape": (altered(lambda net: setattr(net, "head", nn.Linear(7, 2))), "head.bias is float32[1] in the"),
    "newly tied": (altered(tie), "blocks.0.linear.weight and blocks.1.linear.weight are tied only in the model"),
}
REFUSED_AT_ONCE = {
    "closure": (recipe(optimizer=lambda model: torch.optim.LBFGS(model.parameters())), "LBFGS"),
    "local shards": (
        recipe(extras=lambda model: {"average": Average(model, lambda p: p.detach().to_local().clone())}),
        "average.weights.blocks.0.linear.bias",
    ),
}
EITHER = {
    kind.__name__: recipe(optimizer=lambda model, kind=kind: kind(model.parameters()))
    for kind in (torch.optim.Adafactor, torch.optim.Rprop, torch.optim.NAdam, torch.optim.ASGD)
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {name: resumed(case) for name, case in (LIKE_PLAIN | EITHER).items()}
    cases |= {name: [Leg(case, 2)] for name, (case, _) in REFUSED_AT_ONCE.items()}
    cases |= {name: [None, None, Leg(recipe(model=m), 6, source="base")] for name, (m, _) in REFUSED_ON_RESUME.items()}
    frozen = recipe(
        model=altered(lambda net: net.stem.requires_grad_(False)),
        optimizer=lambda model: AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01),
    )
    cases |= {
        "base": resumed(recipe(), (0, 2)),
        "saved at 0": [None, Leg(recipe(), 6, source="base")],
        "reordered": [Leg(GROUPED, 2), Leg(recipe(optimizer=lambda m: decay_groups(m, -1), scheduler=warm_cosine), 6)],
        "regrouped": [None, None, Leg(recipe(optimizer=decay_groups), 6, source="base")],
        "frozen by the recipe": [Leg(recipe(), 2), Leg(frozen, 4), Leg(recipe(), 4)],
        "evaluated": resumed(recipe(eval_data=lambda: samples(7)), after=lambda engine: engine.evaluate()),
        "meta": resumed(recipe(model=on_meta), (0, 3, 6)),
        "newly untied": [None, None, Leg(recipe(), 6, source="tied across blocks")],
        "wrapped": [
            Leg(recipe(model=altered(wrap)), 2),
            Leg(recipe(), 4, {"activation_checkpointing": True}),
            Leg(recipe(), 6, {"compile": True, "activation_checkpointing": True}, around=quick_compiler),
        ],
        "average": resumed(AVERAGED, after=averaged),
        "extra state": resumed(recipe(model=lambda: Net(Counting), extras=lambda m: {"historian": Historian(m)})),
        "samples": resumed(
            recipe(data=lambda: samples(36), loss=recording),
            (1, 2, 3),
            settings={"global_batch": 12},
            after=seen_here,
        ),
        "unfrozen in bf16": resumed(LIKE_PLAIN["frozen and unfrozen"], (6,), settings={"precision": "bf16"}),
        "new head": [
            None,
            None,
            Leg(recipe(model=REFUSED_ON_RESUME["other shape"][0]), 2, {"allow_changes": ["model"]}, source="base"),
        ],
        "other optimizer": [None, None, Leg(recipe(optimizer=lambda m: SGD(m.parameters())), 3, source="base")],
    }
    return run_legs(tmp_path_factory.mktemp("runs"), (2, 3, 1), cases)


@pytest.mark.parametrize("name", LIKE_PLAIN)
def test_the_result_is_that_of_one_uninterrupted_process(runs, name):
    assert_matches_plain(runs[name][-1], plain(LIKE_PLAIN[name]))
    assert not any(leg.notices for leg in runs[name])


def test_saving_and_loading_before_the_first_step_never_steps(runs):
    assert runs["base"][0].full["optimizer"][0]["state"] == {}
    assert_matches_plain(runs["base"][0], plain(recipe(), 0), 0)
    assert_matches_plain(runs["saved at 0"][0], plain(recipe()))


def test_absent_state_stays_absent(runs):
    assert "blocks.0.extra" not in runs["never gets a gradient"][-1].full["optimizer"][0]["state"]
    counts = runs["used by some micro-batches"][-1].full["optimizer"][0]["state"]
    assert 0 < counts["gain"]["step"] < counts["head.bias"]["step"]


def test_a_layer_that_the_recipe_freezes_keeps_its_moments(runs):
    before, frozen, after = runs["frozen by the recipe"]
    for leg in (frozen, after):
        torch.testing.assert_close(*(x.full["optimizer"][0]["state"]["stem.weight"] for x in (before, leg)))
        assert torch.equal(leg.full["model"]["stem.weight"], before.full["model"]["stem.weight"])
    assert frozen.said("now freezes stem.bias, stem.weight") and after.said("now trains stem.bias, stem.weight")


def test_a_layer_can_be_unfrozen_in_bf16(runs):
    assert_matches_plain(runs["unfrozen in bf16"][0], plain(LIKE_PLAIN["frozen and unfrozen"]), 0.03)


def test_groups_are_matched_by_name_or_refused(runs):
    assert_matches_plain(runs["reordered"][-1], plain(GROUPED))
    assert not runs["reordered"][-1].notices
    assert runs["regrouped"][0].refused(ResumeMismatch, "stem.weight", "parameter group", "--allow-changes hyper")
    assert runs["other optimizer"][0].refused(ResumeMismatch, "AdamW", "SGD")


def test_a_save_right_after_evaluation_is_whole(runs):
    assert_matches_plain(runs["evaluated"][-1], plain(recipe()))


def test_non_persistent_buffers_are_right_after_meta_init(runs):
    start = runs["meta"][0].full["model"]
    assert_matches_plain(runs["meta"][-1], plain(recipe(model=lambda: Net(Rotating)), weights=start))


def test_wrappers_may_be_switched_between_runs(runs):
    assert all(list(leg.full["model"]) == list(Net().state_dict()) for leg in runs["wrapped"])
    assert_matches_plain(runs["wrapped"][-1], plain(recipe()))


@pytest.mark.parametrize("name", REFUSED_ON_RESUME)
def test_another_model_is_refused_with_the_differences(runs, name):
    assert runs[name][0].refused(ResumeMismatch, REFUSED_ON_RESUME[name][1], "--allow-changes model")


def test_a_tied_checkpoint_is_refused_by_an_untied_model(runs):
    assert runs["newly untied"][0].refused(ResumeMismatch, "tied only in the checkpoint")


def test_a_changed_model_loads_what_fits_when_that_is_allowed(runs):
    (leg,), base = runs["new head"], runs["base"][-1].full
    assert leg.said("only what fits", "head.weight")
    assert torch.equal(leg.full["model"]["stem.weight"], base["model"]["stem.weight"])
    assert leg.full["model"]["head.weight"].shape == (2, 7)
    assert set(base["optimizer"][0]["state"]) - set(leg.full["optimizer"][0]["state"]) == {"head.weight", "head.bias"}


def test_an_average_of_the_weights_is_resharded_with_its_free_form_state(runs):
    expected, (found,) = plain(AVERAGED).extras["average"].state, runs["average"][-1].observed
    assert found.pop("seen") == expected.pop("seen")
    torch.testing.assert_close(found, expected)


def test_a_modules_extra_state_comes_back_whole(runs):
    assert runs["extra state"][-1].full["model"]["blocks.0._extra_state"] == {step: [step] for step in range(1, 7)}


def test_each_sample_is_seen_once_an_epoch(runs):
    seen = [number for leg in runs["samples"] for rank in leg.observed for batch in rank for number in batch]
    assert sorted(seen) == list(range(36))


@pytest.mark.parametrize("name", REFUSED_AT_ONCE)
def test_what_cannot_work_is_refused_by_name_before_training(runs, name):
    assert runs[name][0].refused(RecipeError, REFUSED_AT_ONCE[name][1]) and not runs[name][0].steps


@pytest.mark.parametrize("name", EITHER)
def test_an_unusual_optimizer_works_or_is_refused_by_name_before_training(runs, name):
    if runs[name][0].error:
        assert runs[name][0].refused(RecipeError, name) and not runs[name][0].steps
    else:
        assert_matches_plain(runs[name][-1], plain(EITHER[name]))
