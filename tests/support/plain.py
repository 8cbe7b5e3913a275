"""The judge of training: a recipe run by a plain PyTorch loop, in one process, with no sharding."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils.data import default_collate

from elastic_fsdp.data.mixture import sources_of
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.distributed.seeding import seed_all


@dataclass
class Plain:
    model: torch.nn.Module
    optimizers: list
    extras: dict
    losses: list
    norms: list

    @property
    def weights(self):
        return dict(self.model.state_dict())


@contextmanager
def one_thread():
    """As on the ranks, since the number of threads changes how some kernels round."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def train_plain(recipe, config, steps=None, *, weights=None, accumulate=False):
    """Train as a user would by hand. Only the order of the samples and the seed of each update are the package's.

    With `accumulate`, each micro-batch has its own backward pass, so the gradients have the bits of an exact run.
    """
    torch.manual_seed(config.seed)
    model = recipe.model()
    if weights is not None:
        model.load_state_dict(weights, assign=any(p.is_meta for p in model.parameters()))
    optimizers = recipe.optimizer(model)
    optimizers = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    schedulers = [recipe.scheduler(optimizer) for optimizer in optimizers] if recipe.scheduler else []
    plain = Plain(model, optimizers, dict(recipe.extras(model)) if recipe.extras else {}, [], [])
    switching = [optimizer for optimizer in optimizers if hasattr(optimizer, "train")]
    for optimizer in switching:
        optimizer.train()
    data, collate = recipe.data(), recipe.collate or default_collate
    order = Cursor(data, config)

    for step in range(config.steps if steps is None else steps):
        draws = order.draw(range(step * config.global_batch, (step + 1) * config.global_batch))
        total, weight = 0.0, 0.0
        model.zero_grad()
        for start in range(0, len(draws), config.micro_batch):
            samples = [sources_of(data)[each.source][each.run().first] for each in draws[start:][: config.micro_batch]]
            result = recipe.loss(model, collate(samples))
            result = result if isinstance(result, tuple) else (result * len(samples), len(samples))
            if accumulate:
                result[0].backward()
            total, weight = total + result[0], weight + result[1]
        loss = total / weight
        if accumulate:
            torch._foreach_mul_([p.grad for p in model.parameters() if p.grad is not None], 1 / float(weight))
        else:
            loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm or float("inf"))
        plain.losses.append(loss.item())
        plain.norms.append(norm.item())
        seed_all(config.seed, step, 0, "update")
        for optimizer in optimizers:
            optimizer.step()
        for scheduler in schedulers:
            if hasattr(scheduler, "step_update"):  # timm's, with one step to an epoch.
                scheduler.step_update(step + 1)
                scheduler.step(step + 1)
            else:
                scheduler.step()
        for extra in plain.extras.values():
            if hasattr(extra, "after_step"):
                extra.after_step(step + 1)
    for optimizer in switching if plain.losses else ():
        optimizer.eval()
    return plain
