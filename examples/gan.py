r"""A GAN that learns to put points on a ring: two models, and two optimizers that take turns.

    python -m elastic_fsdp.train --recipe examples/gan.py:train --run runs/gan --steps 600 \
        --workers 2 --eval-every 100
"""

import torch
import torch.nn.functional as F
from torch import nn

from elastic_fsdp import Job

NOISE = 4


class Network(nn.Module):
    def __init__(self, inputs, width, outputs):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(size, width), nn.SiLU()) for size in (inputs, width))
        self.head = nn.Linear(width, outputs)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def ring(count):
    angle = 2 * torch.pi * torch.rand(count)
    return torch.stack([angle.cos(), angle.sin()], dim=1) + 0.02 * torch.randn(count, 2)


def train(job: Job, width: int = 64, lr: float = 2e-3):
    """Train a generator against a critic.

    Args:
        width: Width of both networks.
        lr: Adam's learning rate.
    """
    generator = job.shard(Network(NOISE, width, 2), name="generator")
    critic = job.shard(Network(2, width, 1), name="critic")
    for_generator = torch.optim.Adam(generator.parameters(), lr=lr, betas=(0.5, 0.99))
    for_critic = torch.optim.Adam(critic.parameters(), lr=lr, betas=(0.5, 0.99))
    job.track(for_generator=for_generator, for_critic=for_critic)
    points = ring(4096)

    def fakes(real):
        # The generators are seeded for each micro-batch, so the noise is the same on any worker.
        return generator(torch.randn(len(real), NOISE, device=job.device))

    def evaluate():
        job.evaluate(points[:256], lambda real: (fakes(real).norm(dim=1) - 1).abs().mean(), name="off_ring")

    for step in job.steps(points, evaluate=evaluate):
        for_critic.zero_grad()
        for real in step:
            with torch.no_grad():
                fake = fakes(real)
            step.backward(F.softplus(critic(fake)).mean() + F.softplus(-critic(real)).mean())
        for_critic.step()

        for_generator.zero_grad()
        for real in step:  # The same samples again, against the critic as it is now.
            step.backward(F.softplus(-critic(fakes(real))).mean())
        for_generator.step()
