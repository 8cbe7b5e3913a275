"""`workload` with its weights frozen, and a low-rank adapter beside each block."""

from dataclasses import replace

import torch
from torch import nn

from tests.support import workload

WIDTH = 384  # A block then has 0.6 MiB.


class Adapted(nn.Module):
    def __init__(self, base, rank):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, hidden):
        return self.base(hidden) + self.up(self.down(hidden))


def adapt(model, rank=8):
    model.requires_grad_(False)
    for block in model.blocks:
        block[1] = Adapted(block[1], rank)
    return model


def variant(recipe):
    return replace(recipe, model=lambda: adapt(recipe.model()))


def recipe(after_step=None, width=WIDTH, layers=2):
    """`after_step` gets the model and the step."""
    adapted = variant(workload.recipe(width, layers))

    class Extra:
        def __init__(self, model):
            self.model = model

        def after_step(self, step):
            with torch.no_grad():
                after_step(self.model, step)

    return replace(adapted, extras=lambda model: {"extra": Extra(model)} if after_step else {})


def trainable_bytes(state):
    """Of what `load_full` gave: the weights that have optimizer state, and that state."""
    fields = state["optimizer"][0]["state"]
    return sum(state["model"][name].nbytes + sum(each.nbytes for each in fields[name].values()) for name in fields)
