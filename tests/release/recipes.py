"""The programs that wrote the runs in tests/fixtures/420819b. Do not change them.

They stand for a user's code, so they use only public names. If one stops working, the package has broken it.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from elastic_fsdp import Config, ParquetDataset, Recipe
from elastic_fsdp.data import JsonLinesDataset, TextDataset
from elastic_fsdp.recipes import gpt


class Average:
    """An exponential moving average of the weights, whose rate depends on how often it has been updated."""

    def __init__(self, model):
        self.model = model
        self.weights = {name: p.detach().clone() for name, p in model.named_parameters()}
        self.updates = 0

    def after_step(self, step):
        self.updates += 1
        for name, p in self.model.named_parameters():
            self.weights[name].lerp_(p.detach(), 1 / (1 + self.updates))

    def state_dict(self):
        return {"weights": self.weights, "updates": self.updates}

    def load_state_dict(self, state):
        self.weights, self.updates = state["weights"], state["updates"]


def mlp(*between):
    return nn.Sequential(nn.Linear(4, 7), *between, nn.Tanh(), nn.Linear(7, 1))


def squared_error(model, batch):
    return F.mse_loss(model(batch["x"]).squeeze(1), batch["y"])


def adamw(data):
    """AdamW with two groups, a scheduler, buffers, dropout and an EMA, on text that is shuffled in windows."""

    def sample(row):
        number, *x, y = map(float, row["text"].split())
        return {"id": int(number), "x": torch.tensor(x), "y": torch.tensor(y)}

    def optimizer(model):
        matrices, others = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.0}], lr=0.02)

    return Recipe(
        model=lambda: mlp(nn.Tanh(), nn.BatchNorm1d(7), nn.Dropout(0.25)),
        optimizer=optimizer,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=20),
        data=lambda: TextDataset(data, transform=sample, memory=4096),
        loss=squared_error,
        extras=lambda model: {"average": Average(model)},
    )


def lora(data):
    """A peft adapter on a frozen Llama, on JSON Lines that are shuffled in windows."""

    def model():
        import peft
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=32,
            hidden_size=8,
            intermediate_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=16,
            tie_word_embeddings=True,
            initializer_range=0.3,
        )
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"])
        return peft.get_peft_model(transformers.LlamaForCausalLM(config), adapter)

    return Recipe(
        model=model,
        optimizer=lambda model: torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02),
        data=lambda: JsonLinesDataset(data, memory=4096),
        loss=lambda model, batch: model(input_ids=batch["tokens"], labels=batch["tokens"], use_cache=False).loss,
    )


def parquet(data):
    """Parquet that is shuffled in windows, and augmented from all three global generators."""

    def augment(row):
        # Whole numbers over a power of two, so that a sample has the same bits on every processor.
        noise = torch.randint(-2, 3, (4,)) + int(np.random.randint(-2, 3)) + random.randint(-2, 2)
        return row | {"x": row["x"] + noise / 64}

    return Recipe(
        model=mlp,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.02),
        data=lambda: ParquetDataset(data, columns=["id", "x", "y"], transform=augment, memory=2048),
        loss=squared_error,
    )


def rolled_back(data):
    """SGD on a list, in which one wrong label makes the loss of step 28 spike."""

    def sample(number):
        x = torch.tensor([(number * factor) % 17 - 8 for factor in (1, 3, 5, 7)]) / 8
        return {"id": number, "x": x, "y": torch.tensor(1000.0) if number == 219 else x[0] - x[1] / 2}

    return Recipe(
        model=mlp,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
        data=lambda: [sample(number) for number in range(400)],
        loss=squared_error,
    )


def packed_gpt(data):
    """The built-in GPT on packed JSON Lines, with a holdout."""
    sizes = {"seq_len": 12, "layers": 1, "width": 8, "heads": 2}
    return gpt(data=str(data), pack=True, dropout=0.1, lr=0.01, warmup_steps=3, decay_steps=10, **sizes)


@dataclass(frozen=True)
class Program:
    recipe: Callable
    """Takes the folder that holds the data."""
    settings: dict
    written_to: int
    continued_to: int
    dropout: bool = False

    def config(self, run, steps, workers):
        return Config(run=str(run), steps=steps, workers=workers, device="cpu", standby=False, **self.settings)


PROGRAMS = {
    "adamw": Program(
        adamw,
        {"global_batch": 16, "micro_batch": 4, "seed": 1, "max_grad_norm": 0.5, "checkpoint_every": 3, "exact": True},
        written_to=6,
        continued_to=12,
        dropout=True,
    ),
    "lora": Program(lora, {"global_batch": 8, "micro_batch": 2, "seed": 2}, written_to=4, continued_to=10),
    "parquet": Program(parquet, {"global_batch": 14, "micro_batch": 4, "seed": 3}, written_to=4, continued_to=14),
    "rolled-back": Program(
        rolled_back,
        {
            "global_batch": 8,
            "micro_batch": 2,
            "shuffle": False,
            "max_loss_spike": 20,
            "checkpoint_every": 16,
            "keep": 9,
        },
        written_to=40,
        continued_to=31,
    ),
    "gpt": Program(
        packed_gpt, {"global_batch": 12, "micro_batch": 3, "seed": 5}, written_to=4, continued_to=12, dropout=True
    ),
}
