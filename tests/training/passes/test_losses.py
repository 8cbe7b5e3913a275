"""Passes whose meaning depends on the micro-batch, on the other workers, or on the precision of an argument."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed import broadcast

from elastic_fsdp.checkpoint import get_model_state
from elastic_fsdp.errors import RecipeError
from tests.support.engines import Block, Leg, Net, mse, recipe, run_legs
from tests.support.oracle import assert_told


def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, **sizes))


def sentences(padded):
    ids = torch.randint(11, (30, 6), generator=torch.Generator().manual_seed(0))
    lengths = 2 + torch.arange(30)[:, None] % 5 if padded else 6
    labels = ids.masked_fill(torch.arange(6) >= lengths, -100)
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def language(padded, loss=lambda model, batch: model(**batch).loss):
    return recipe(model=llama, data=lambda: sentences(padded), loss=loss)


def by_tokens(model, batch):
    tokens = (batch["labels"][:, 1:] != -100).sum()
    return model(**batch).loss * tokens, tokens


def errors(model, batch):
    """Seven errors for each sample, and which of them count."""
    return (model(batch["x"]) - torch.linspace(0, 1, 7)).square(), torch.arange(7) <= batch["id"][:, None] % 7


def masked_mean(model, batch):
    values, mask = errors(model, batch)
    return 0.5 * (values * mask).sum() / mask.sum() + 0.1 * values.mean()


def selected_mean(model, batch):
    values, mask = errors(model, batch)
    return values[mask].mean() / 4


class Centring(Block):
    def forward(self, x):
        mean = x.detach().mean(0)
        dist.all_reduce(mean)
        return super().forward(x - mean / dist.get_world_size())


def contrastive(model, batch):
    own = F.pad(model(batch["x"]), (0, 0, 0, 2 - len(batch["x"])))
    return (own @ torch.cat(differentiable.all_gather(own)).T).logsumexp(1).mean()


def shared_noise(model, batch):
    noise = torch.rand(())
    broadcast(noise, 0)
    return mse(model, batch) * noise


def after_step(function):
    class Extra:
        def __init__(self, model):
            self.after_step = lambda step: function(model, step)

    return recipe(extras=lambda model: {"keeper": Extra(model)})


def broadcast_from_two_lines(model, step):
    if dist.get_rank() == 0:
        dist.broadcast(torch.ones(1), 0)
    else:
        dist.broadcast(torch.zeros(1), 0)
    get_model_state(model, full=True)


def state_on_the_first(model, step):
    if step == 2 and dist.get_rank() == 0:
        get_model_state(model, full=True)


def tensor_on_the_second(model, step):
    if dist.get_rank() == 1:
        model.head.weight.full_tensor()


def barrier_on_the_first(model, step):
    if dist.get_rank() == 0:
        dist.barrier()


def reads_on_one_rank(model, batch):
    return mse(model, batch) + (model.blocks[0].linear.weight.sum() if dist.get_rank() else 0)


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(5), nn.Linear(5, 5)

    def forward(self, x, *, angles):
        self.angle = angles.double().max()
        turned = self.norm(x * angles.cos())
        return self.linear(F.scaled_dot_product_attention(turned * angles.sin(), turned, x))


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Rotating(), Rotating()])
        self.register_buffer("table", torch.full((1, 5), 997.3))

    def forward(self, time, x):
        self.time = time.double().max()
        for block in self.blocks:
            x = block(x, angles=self.table)
        return x


def timed(model, batch):
    loss = model(torch.full((len(batch["x"]),), 501.7), batch["x"]).float().square().mean()
    return loss, 1, {"time": model.time, "angle": model.blocks[1].angle}


UNEVEN = {
    "transformers' loss on padded rows": language(padded=True),
    "a masked mean": recipe(loss=masked_mean),
    "the mean of a selection": recipe(loss=selected_mean),
}
QUIET = {
    "transformers' loss on full rows": language(padded=False),
    "a loss that is weighted by tokens": language(padded=True, loss=by_tokens),
    "a loss over a constant": recipe(loss=lambda model, batch: mse(model, batch) / 3),
    "collectives that all workers call in an extra": after_step(broadcast_from_two_lines),
    "a barrier in the loss": recipe(loss=lambda model, batch: dist.barrier() or mse(model, batch)),
}
COLLECTIVES = {
    "a layer's statistics": (recipe(model=lambda: Net(Centring)), "allreduce"),
    "gathered negatives": (recipe(loss=contrastive), "allgather"),
    "a function imported by name": (recipe(loss=shared_noise), "broadcast"),
}
ONE_RANK = {
    "the whole state": (after_step(state_on_the_first), "'keeper'"),
    "one tensor": (after_step(tensor_on_the_second), "'keeper'"),
    "a barrier": (after_step(barrier_on_the_first), "called barrier"),
    "a read in the loss": (recipe(loss=reads_on_one_rank), "read blocks.0.linear.weight"),
}
BF16 = {"precision": "bf16"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    cases = {name: [Leg(each, 2)] for name, each in (UNEVEN | QUIET).items()}
    cases |= {name: [Leg(each, 2)] for name, (each, _) in (COLLECTIVES | ONE_RANK).items()}
    cases["bf16"] = [Leg(recipe(model=Timed, loss=timed), 1, BF16)]
    cases["bf16, recomputed"] = [Leg(recipe(model=Timed, loss=timed), 1, BF16 | {"activation_checkpointing": True})]
    return {name: legs[0] for name, legs in run_legs(tmp_path_factory.mktemp("runs"), [2], cases).items()}


@pytest.mark.parametrize("name", UNEVEN)
def test_a_mean_over_a_varying_number_of_terms_is_told_what_to_return(runs, name):
    assert_told(runs[name], ("depends on micro_batch", "Give (loss * n, n)"))


@pytest.mark.parametrize("name", QUIET)
def test_what_is_right_gets_no_notice(runs, name):
    assert_told(runs[name], ())
    assert runs[name].exact


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_in_a_pass_is_named_and_ends_the_claim_to_be_exact(runs, name):
    assert_told(runs[name], ("exact cannot hold", "test_losses.py:", COLLECTIVES[name][1], "step.whole"))
    assert not runs[name].exact


@pytest.mark.parametrize("name", ONE_RANK)
def test_a_collective_that_one_rank_enters_is_refused_at_its_line(runs, name):
    assert runs[name].refused(RecipeError, "test_losses.py:", "Every worker must come", ONE_RANK[name][1])


@pytest.mark.parametrize("name", ["bf16", "bf16, recomputed"])
def test_in_bf16_tables_and_timesteps_keep_their_precision(runs, name):
    assert_told(runs[name], ())
    metrics = runs[name].steps[0].metrics
    assert (metrics["time"], metrics["angle"]) == pytest.approx((501.7, 997.3), abs=1e-3)
