"""The training that cluster tests and benchmarks disturb: dropout, random augmentation, tied weights, a schedule.

The format-1 fixture was trained with it, so the model and the data must stay as they are.
"""

import json
import os
import pkgutil
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from elastic_fsdp import Config, Recipe
from elastic_fsdp.errors import ElasticError

VOCABULARY = 61
SETTINGS = {"global_batch": 12, "micro_batch": 2, "max_grad_norm": 0.5}


class Model(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
            for _ in range(layers)
        )
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


class Counting:
    """Runs of rising numbers, with one replaced at random."""

    def __init__(self, poisoned=()):
        self.poisoned = range(*poisoned) if poisoned else ()

    def __len__(self):
        return 5000

    def __getitem__(self, index):
        tokens = (torch.arange(9) * (index % 3 + 1) + index) % VOCABULARY
        tokens[random.randrange(9)] = torch.randint(VOCABULARY, ()).item()
        return {"tokens": tokens, "scale": torch.tensor(float("nan") if index in self.poisoned else 1.0)}


def loss(model, batch):
    tokens = batch["tokens"]
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()) * batch["scale"].mean()


class Witness:
    """Runs after each step on every rank: slows it down, notes it in a file, or goes wrong."""

    def __init__(self, pause=0.0, steps_file=None, fail_at=None, hang_if=None):
        self.pause, self.steps_file, self.fail_at, self.hang_if = pause, steps_file, fail_at, hang_if

    def after_step(self, step):
        time.sleep(self.pause)
        last_rank = dist.get_rank() == dist.get_world_size() - 1
        if step == self.fail_at and last_rank:
            print("about to fail")
            raise ZeroDivisionError("a bug in the user's code")
        if self.hang_if and last_rank and os.path.exists(self.hang_if):
            os.remove(self.hang_if)
            time.sleep(3600)
        if self.steps_file:
            line = {"time": time.time(), "step": step, "rank": dist.get_rank(), "world": dist.get_world_size()}
            with open(self.steps_file, "a") as file:
                file.write(json.dumps(line | {"pid": os.getpid()}) + "\n")

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def recipe(width=16, layers=1, poisoned=(), variant=None, **witness):
    """`variant` names a function, as "module:name", that makes another recipe of this one."""
    plain = Recipe(
        model=lambda: Model(width, layers),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9995),
        data=lambda: Counting(poisoned),
        loss=loss,
        extras=lambda model: {"witness": Witness(**witness)},
    )
    return pkgutil.resolve_name(variant)(plain) if variant else plain


def undisturbed(steps, recipe_arguments=None, **settings):
    """The weights and optimizer state after `steps` on one rank, with no Ray and no checkpoint in between."""
    from tests.support.ranks import run_ranks

    def train():
        from tests.support.stepper import Stepper

        config = Config(run="unused", steps=steps, loaders=0, **(SETTINGS | settings))
        engine = Stepper(recipe(**(recipe_arguments or {})), config, "cpu", notify=print)
        engine.initialize()
        while engine.step < steps:
            engine.train_step(tuple, lambda: None)
        tensors = {key: value for key, value in engine.state().items() if isinstance(value, torch.Tensor)}
        whole = {key: value.full_tensor() if hasattr(value, "full_tensor") else value for key, value in tensors.items()}
        return {key: value.detach() for key, value in whole.items() if key[0] in ("model", "optimizer")}

    return run_ranks(1, train, timeout=3600)[0]


def differing(run, expected):
    """The names of the tensors in a run's last checkpoint that are not, to the bit, those of `undisturbed`."""
    from elastic_fsdp import load_full

    state = load_full(run)
    found = {("model", name): tensor for name, tensor in state["model"].items()}
    for name, fields in state["optimizer"][0]["state"].items():
        found |= {("optimizer", 0, "state", name, field): tensor for field, tensor in fields.items()}
    assert found.keys() == expected.keys()
    return [key for key in expected if not torch.equal(found[key], expected[key])]


def main():
    from elastic_fsdp import ElasticTrainer
    from tests.support import preludes, workload  # so that the recipe refers to this module by its name

    arguments = json.loads(sys.argv[1])
    if arguments["prelude"]:
        getattr(preludes, arguments["prelude"])()
    with open(arguments["events"], "a", buffering=1) as file:

        def note(event):
            file.write(
                json.dumps({"kind": event.kind, "time": event.time, "message": event.message, **event.data}) + "\n"
            )

        config = Config(**(SETTINGS | arguments["config"]))
        try:
            ElasticTrainer(workload.recipe(**arguments["recipe"]), config, on_event=note).fit()
        except ElasticError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(error.exit_status)


if __name__ == "__main__":
    main()
