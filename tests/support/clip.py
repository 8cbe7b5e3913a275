"""The judge of a loss over the whole batch: a plain loop that keeps all of a step's activations, for one backward pass.

Only the order of the samples and the seeds are the package's.
"""

import torch
from torch.utils.data import default_collate

from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.recipe import Recipe
from examples import clip
from tests.support.plain import Plain, one_thread


def plain_whole(recipe, config):
    """`recipe.embed` must give a tuple of tensors or lists, each with a row for each sample."""
    torch.manual_seed(config.seed)
    model, data = recipe.model(), recipe.data()
    optimizer, order, size = recipe.optimizer(model), Cursor(data, config), config.global_batch
    plain = Plain(model, [optimizer], {}, [], [])
    for step in range(config.steps):
        samples = [data[each.run().first] for each in order.draw(range(step * size, (step + 1) * size))]
        outputs = []
        for index, start in enumerate(range(0, size, config.micro_batch)):
            seed_all(config.seed, step, index, "forward")
            outputs.append(recipe.embed(model, default_collate(samples[start : start + config.micro_batch])))
        whole = [
            torch.cat(parts) if torch.is_tensor(parts[0]) else [item for part in parts for item in part]
            for parts in zip(*outputs, strict=True)
        ]
        seed_all(config.seed, step, 0, "forward loss")
        result = recipe.loss(model, whole)
        loss = result[0] / result[1] if isinstance(result, tuple) else result
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm or float("inf"))
        plain.losses.append(loss.item())
        plain.norms.append(norm.item())
        optimizer.step()
        optimizer.zero_grad()
    return plain


def plain_clip(config):
    """What `examples.clip.train` must give with its defaults. The result has `weights` and `losses`."""
    recipe = Recipe(
        model=lambda: clip.Clip(32),
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-6),
        data=lambda: clip.Captioned(range(20_000)),
        embed=lambda model, batch: model(batch),
        loss=clip.Clip.loss,
    )
    with one_thread(), torch.random.fork_rng():
        return plain_whole(recipe, config.model_copy(update={"max_grad_norm": 1.0}))
