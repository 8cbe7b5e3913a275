"""What a plain loop may do with parameters, and FSDP alone does not allow or quietly drops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from elastic_fsdp.errors import RecipeError
from tests.support.engines import Block, Leg, Net, adamw, assert_matches_plain, mse, plain, recipe, samples
from tests.support.oracle import ONE_MICRO_BATCH, Case, assert_exact, assert_plain_and_exact, assert_told, run_cases


def sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)


def case(settings=None, notice=(), **fields):
    return Case(recipe(**{"optimizer": sgd} | fields), settings or {}, notice)


def edited(edit, block=Block):
    def model():
        net = Net(block)
        edit(net)
        return net

    return model


def mask_rows(net):
    net.blocks[0].linear.weight.register_hook(lambda gradient: gradient * (torch.arange(7) >= 4)[:, None])


def clamp_all(net):
    for parameter in net.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))


def decay(net):
    weight = net.blocks[1].linear.weight
    weight.register_hook(lambda gradient: gradient + 0.5 * weight.detach())


def mask_after_accumulation(net):
    def mask(parameter):
        parameter.grad[:3] = 0

    net.stem.weight.register_post_accumulate_grad_hook(mask)


def hook_in_optimizer(model):
    model.head.weight.register_hook(torch.zeros_like)
    return sgd(model)


def step_in_backward(net):
    net.head.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))


class Momentum(nn.Module):
    def __init__(self, student, follow):
        super().__init__()
        self.student, self.follow = student, follow
        self.teacher = copy.deepcopy(student).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            for slow, fast in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                self.follow(slow, fast)
        return self.student(x) + 0.5 * self.teacher(x)


def in_place(slow, fast):
    slow.lerp_(fast, 0.3)


def by_assignment(slow, fast):
    slow.data = 0.7 * slow.data + 0.3 * fast.data


class Shrinking(Block):
    def forward(self, x):
        self.linear.weight.data.mul_(0.9)
        return super().forward(x)


def constrain_in_hooks(net):
    def clamp(module, args):
        module.linear.weight.data.clamp_(-0.2, 0.2)

    for block in net.blocks:
        block.register_forward_pre_hook(clamp)
        block.register_forward_hook(lambda module, args, output: output * module.linear.bias.cos())


def slope(model, batch):
    x = batch["x"].clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


def adversarial(model, batch):
    return F.mse_loss(model(batch["x"] + 0.1 * slope(model, batch).detach().sign()), batch["y"])


def gradient_norm(model, batch):
    loss = mse(model, batch)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + 0.01 * sum(gradient.square().sum() for gradient in gradients)


def l2(model, batch):
    return mse(model, batch) + 0.1 * sum(parameter.square().sum() for parameter in model.parameters())


def tied_by_hand(model, batch):
    x = F.linear(model.stem(batch["x"]), model.blocks[1].linear.weight.T)
    return F.mse_loss(model.head(model.blocks[1](x)), batch["y"])


def swapped_weights(model, batch):
    weight = model.blocks[1].linear.weight
    original, weight.data = weight.data, weight.data.sign()
    loss = mse(model, batch)
    weight.data = original
    return loss


def keep_a_list(net):
    net.penalised = [net.stem.weight, net.blocks[0].linear.bias]


def l1(model, batch):
    return mse(model, batch) + sum(parameter.abs().sum() for parameter in model.penalised)


class Viewing(Block):
    def forward(self, x):
        return self.linear(x).view(-1, 7, 1)


def changes_outputs(model, batch):
    x = model.stem(batch["x"])
    for block in model.blocks:
        y = block(x)
        y += x[..., None]
        x = y.squeeze(2)
    return F.mse_loss(model.head(x), batch["y"])


class Regularised(Block):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = self.linear.weight.square().sum()
        return y


class ChangesInput(Block):
    def forward(self, x):
        return super().forward(x.relu_())


class Gated(Block):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor(0.5))
        self.unused = nn.Parameter(torch.tensor(1.0))
        self.anchor = nn.Parameter(torch.empty(0))

    def forward(self, x):
        return x + self.gate * self.linear(x).to(self.anchor.device)

    def reset_parameters(self):
        nn.init.constant_(self.gate, 0.5)
        nn.init.ones_(self.unused)


def gated_on_meta():
    with torch.device("meta"):
        return Net(Gated)


def add_temperature(net):
    net.temperature = nn.Parameter(torch.tensor(0.3))


def tempered(model, batch):
    return F.mse_loss(model(batch["x"]) * model.temperature.exp(), batch["y"])


class Sampling:
    def __init__(self, model):
        self.model = model

    @torch.no_grad()
    def after_step(self, step):
        self.model(torch.ones(1, 5))
        self.model.blocks[0].gate.clamp_(max=0.48)


class Anchored:
    def __init__(self, model):
        model.anchor = model.head.weight.detach().clone()

    def after_step(self, step):
        pass


def near_anchor(model, batch):
    return mse(model, batch) + (model.head.weight - model.anchor).square().sum()


def shrunk(model, batch):
    weights = {name: 0.9 * parameter for name, parameter in model.named_parameters()}
    return F.mse_loss(torch.func.functional_call(model, weights, batch["x"]), batch["y"]) + mse(model, batch)


def adapted(model, batch):
    named = dict(model.named_parameters())
    gradients = torch.autograd.grad(mse(model, batch), list(named.values()), create_graph=True)
    weights = {name: named[name] - 0.1 * gradient for name, gradient in zip(named, gradients, strict=True)}
    return F.mse_loss(torch.func.functional_call(model, weights, batch["x"]), batch["y"]) + mse(model, batch)


def with_a_copy(model, batch):
    head = copy.deepcopy(model.head)
    head.weight.data.mul_(2)
    loss = mse(model, batch) + head(model.stem(batch["x"])).square().mean()
    return loss, 1, {"tensors": len(model.state_dict())}


class Swapping:
    def __init__(self, model):
        self.model = model

    def after_step(self, step):
        for parameter in self.model.parameters():
            backup = parameter.data
            parameter.data = torch.zeros_like(backup)
            parameter.data = 0.9 * backup


class Perturbing:
    def __init__(self, model):
        self.model = model

    @torch.no_grad()
    def after_step(self, step):
        for parameter in self.model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        self.model.stem.reset_parameters()
        weight = self.model.blocks[0].linear.weight
        weight[0] = 0
        weight.data[5:].mul_(0.5)
        weight[:, 1].zero_()
        self.norm = weight.norm()


def clip_in_a_hook(model):
    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    optimizer = sgd(model)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def clamp_after_step(model):
    optimizer, weight = sgd(model), model.stem.weight
    optimizer.register_step_post_hook(lambda *_: setattr(weight, "data", weight.data.clamp(-0.2, 0.2)))
    return optimizer


OUTSIDE = ("test_parameters.py:", "outside its block")
RESIDENT = ("differentiates through the model",)
CLIP = {"max_grad_norm": 0.1}
AS_PLAIN = {
    "a gradient mask": case(model=edited(mask_rows)),
    "a hook with a threshold": case(ONE_MICRO_BATCH, model=edited(clamp_all)),
    "a hook that reads its parameter": case(ONE_MICRO_BATCH, model=edited(decay)),
    "a hook after accumulation": case({}, ("post-accumulate", "stem.weight"), model=edited(mask_after_accumulation)),
    "a hook from the optimizer's factory": case(optimizer=hook_in_optimizer),
    "a momentum teacher": case(ONE_MICRO_BATCH, model=lambda: Momentum(nn.Linear(5, 1), in_place)),
    "a teacher that is assigned": case(ONE_MICRO_BATCH, model=lambda: Momentum(nn.Linear(5, 1), by_assignment)),
    "a teacher with blocks": case(ONE_MICRO_BATCH, OUTSIDE, model=lambda: Momentum(Net(), by_assignment)),
    "a block that writes to itself": case(ONE_MICRO_BATCH, model=lambda: Net(Shrinking)),
    "the same, recomputed": case(ONE_MICRO_BATCH | {"activation_checkpointing": True}, model=lambda: Net(Shrinking)),
    "a constraint in a block's hooks": case(ONE_MICRO_BATCH, model=edited(constrain_in_hooks)),
    "a gradient penalty": case({}, RESIDENT, loss=lambda m, b: mse(m, b) + slope(m, b).square().mean()),
    "an adversarial input": case({}, RESIDENT, loss=adversarial),
    "a penalty on the parameters' gradients": case({}, RESIDENT, loss=gradient_norm),
    "other tensors for parameters": case({}, OUTSIDE, loss=shrunk),
    "a step of meta-learning": case({}, RESIDENT, loss=adapted),
    "a copy of a layer, and the state dict": case({}, OUTSIDE, loss=with_a_copy),
    "assignments in an extra and a step hook": case(optimizer=clamp_after_step, extras=lambda m: {"x": Swapping(m)}),
    "noise and rows in an extra": case(extras=lambda model: {"x": Perturbing(model)}),
    "a loss that reads the blocks": case(CLIP, OUTSIDE, loss=l2, eval_data=samples),
    "a weight that is tied by hand": case({}, OUTSIDE, loss=tied_by_hand),
    "a list of parameters": case({}, OUTSIDE, model=edited(keep_a_list), loss=l1),
    "outputs that are changed in place": case(model=lambda: Net(Viewing), loss=changes_outputs),
    "a penalty that a block keeps": case(
        model=lambda: Net(Regularised), loss=lambda m, b: mse(m, b) + sum(block.penalty for block in m.blocks)
    ),
    "a temperature": case(CLIP, model=edited(add_temperature), loss=tempered, optimizer=adamw),
    "gates and empty parameters": case(
        {"activation_checkpointing": True},
        model=lambda: Net(Gated),
        optimizer=lambda model: adamw(model, foreach=True),
        extras=lambda model: {"sampling": Sampling(model)},
    ),
}
EXACT = {
    "writes in several micro-batches": case({}, ("writes to", "blocks.0.linear.weight"), model=lambda: Net(Shrinking)),
    "gates on the meta device": case(model=gated_on_meta),
    "all of it in bf16": case({"precision": "bf16"}, OUTSIDE, model=edited(mask_rows, Gated), loss=l2),
}
REFUSED = {
    "an input changed in place": (recipe(model=lambda: Net(ChangesInput)), "inplace=False", "x.relu_()"),
    "an optimizer in the backward pass": (recipe(model=edited(step_in_backward)), "head.weight", "Recipe.optimizer"),
    "a sharded copy in the loss": (
        recipe(extras=lambda model: {"anchor": Anchored(model)}, loss=near_anchor),
        "full_tensor()",
        "model.head.weight - model.anchor",
    ),
}
SUMMED = recipe(model=edited(mask_rows), loss=lambda model, batch: (mse(model, batch), 1))
BOTH = recipe(model=lambda: Net(Gated), loss=l2, optimizer=sgd)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    others = {name: [None, None, Leg(refused, 1)] for name, (refused, *_) in REFUSED.items()}
    others["hook on a sum"] = [Leg(SUMMED, 2)]
    others["swapped"] = [None, None, Leg(recipe(loss=swapped_weights), 1)]
    others["clipped by a hook"] = [Leg(recipe(optimizer=clip_in_a_hook), 2)]
    others["not exact"] = [Leg(BOTH, 2, {"shard_size": 1}), Leg(BOTH, 4, {"exact": False, "cpu_offload": True})]
    return run_cases(tmp_path_factory.mktemp("runs"), AS_PLAIN | EXACT, others)


@pytest.mark.parametrize("name", AS_PLAIN)
def test_it_trains_as_a_plain_loop_does_and_to_the_bit_at_any_size(runs, name):
    assert_plain_and_exact(runs, name, AS_PLAIN[name])


@pytest.mark.parametrize("name", EXACT)
def test_it_is_the_same_at_any_size(runs, name):
    assert_exact(runs, name, EXACT[name])


def test_masked_rows_keep_their_values(runs):
    torch.manual_seed(0)
    start, end = Net().blocks[0].linear.weight, runs["a gradient mask"][-1].full["model"]["blocks.0.linear.weight"]
    assert (start == end).all(1).tolist() == [True] * 4 + [False] * 3


def test_weights_that_are_swapped_back_before_the_backward_pass_are_named(runs):
    assert_told(runs["swapped"][0], (".data of blocks.1.linear.weight", "functional_call"))


def test_a_hook_on_a_summed_loss_is_told_of_its_scale(runs):
    assert_told(runs["hook on a sum"][0], ("blocks.0.linear.weight", "before it is divided"))
    assert_matches_plain(runs["hook on a sum"][0], plain(SUMMED, 2))


def test_a_sum_over_shards_that_reaches_the_weights_ends_exactness(runs):
    assert_told(runs["clipped by a hook"][0], ("exact cannot hold", "test_parameters.py:", "sums over a sharded"))


def test_gradients_past_fsdp_are_summed_with_replicas_and_offloading_too(runs):
    assert_matches_plain(runs["not exact"][-1], plain(BOTH, 4))


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_with_the_place_and_the_way_out(runs, name):
    assert runs[name][0].refused(RecipeError, *REFUSED[name][1:])
