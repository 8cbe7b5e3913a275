r"""A small CLIP: two towers learn which caption goes with which picture, among all those of a step.

    python -m elastic_fsdp.train --recipe examples/clip.py:train --run runs/clip --steps 300 \
        --workers 2 --global-batch 64 --micro-batch 8 --eval-every 100
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from elastic_fsdp import Job

SIDE, WORDS = 8, 3 + 2 * 8


class Captioned:
    """A noisy picture of a coloured cross, and three words: its colour, its row and its column."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.numbers[index])
        colour, row, column = (int(torch.randint(count, (), generator=generator)) for count in (3, SIDE, SIDE))
        image = 0.1 * torch.randn(3, SIDE, SIDE, generator=generator)
        image[colour, row] += 1
        image[colour, :, column] += 1
        return {"image": image, "caption": torch.tensor([colour, 3 + row, 3 + SIDE + column])}


class Tower(nn.Module):
    def __init__(self, stem, width):
        super().__init__()
        self.stem = stem
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1)) for _ in range(2)
        )
        self.projection = nn.Linear(width, width, bias=False)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return F.normalize(self.projection(x).float(), dim=1)  # So the loss is in float32 also under bf16.


class Clip(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.images = Tower(nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE * SIDE, width)), width)
        self.captions = Tower(nn.EmbeddingBag(WORDS, width), width)
        self.log_scale = nn.Parameter(torch.tensor(math.log(1 / 0.07)))

    def forward(self, batch):
        return self.images(batch["image"]), self.captions(batch["caption"])

    def loss(self, embeddings):
        """Each picture must find its caption among all, and each caption its picture."""
        images, captions = embeddings
        logits = self.log_scale.exp().clamp(max=100) * images @ captions.T
        own = torch.arange(len(logits), device=logits.device)
        total = F.cross_entropy(logits, own, reduction="sum") + F.cross_entropy(logits.T, own, reduction="sum")
        return total / 2, len(own), {"accuracy": (logits.argmax(1) == own).sum()}


def train(job: Job, width: int = 32, lr: float = 3e-3):
    """Match pictures and captions.

    Args:
        width: Of the towers and their embeddings.
        lr: AdamW's learning rate.
    """
    model = job.shard(Clip(width))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, eps=1e-6)
    job.track(optimizer=optimizer)
    data, held_out = Captioned(range(20_000)), Captioned(range(20_000, 20_150))

    for step in job.steps(data, evaluate=lambda: job.evaluate(held_out, model.loss, embed=model)):
        for embeddings in step.whole(model):  # Once, with the rows of all workers' micro-batches.
            step.backward(model.loss(embeddings))
        step.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
