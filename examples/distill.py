r"""A small student learns the predictions of a larger, frozen teacher. Both are sharded.

    python -m elastic_fsdp.train --recipe examples/distill.py:train --run runs/student --steps 300 \
        --workers 2 --eval-every 100
    elastic-fsdp export runs/student student.safetensors --model student
"""

import torch
import torch.nn.functional as F
from torch import nn

from elastic_fsdp import Job

FEATURES, CLASSES = 16, 10


class Network(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.stem = nn.Linear(FEATURES, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.05))
            for _ in range(depth)
        )
        self.head = nn.Linear(width, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def train(job: Job, teacher_weights: str | None = None, temperature: float = 2.0):
    """Distil a teacher.

    Args:
        teacher_weights: A file, folder or run with the teacher's weights. Without it, the teacher's are random.
        temperature: Softens both models' predictions.
    """
    student = job.shard(Network(width=32, depth=2), name="student")
    teacher = Network(width=96, depth=3).requires_grad_(False).eval()
    if teacher_weights:
        teacher.initial_weights = teacher_weights  # Each worker reads only its shard.
    job.shard(teacher, name="teacher")
    optimizer = torch.optim.AdamW(student.parameters(), lr=3e-3)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=10)
    job.track(optimizer=optimizer, warm_up=warm_up)
    inputs, held_out = torch.randn(8192, FEATURES), torch.randn(250, FEATURES)

    def loss(x):
        taught, learnt = (F.log_softmax(model(x) / temperature, dim=1) for model in (teacher, student))
        job.log({"agreement": (taught.argmax(1) == learnt.argmax(1)).float().mean()})
        return F.kl_div(learnt, taught, reduction="batchmean", log_target=True) * temperature**2

    for step in job.steps(inputs, evaluate=lambda: job.evaluate(held_out, loss)):
        for x in step:
            step.backward(loss(x))
        step.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        warm_up.step()
