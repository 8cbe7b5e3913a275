"""What the language-model recipes share: batches, the loss, the optimizer and its schedule."""

import copy
import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic_fsdp.errors import ConfigError
from elastic_fsdp.recipe import Recipe

_PADDING = -100  # The target that cross_entropy ignores.
_LOGITS_AT_ONCE = 2**26
_log = logging.getLogger("elastic_fsdp")
Batch = dict[str, torch.Tensor]


@dataclass
class Schedule:
    """The factor on the learning rate. It does not know the run's length, so a run can be extended."""

    # Checkpoints hold these attributes, and a resume compares them: a third would differ from every older run's.
    warmup_steps: int
    decay_steps: int | tuple[int, int] | None  # Where a cosine ends, or where a straight line starts and ends.

    @classmethod
    def of(cls, warmup_steps: int, decay_from: int | None, decay_steps: int | None) -> "Schedule":
        if decay_from is None:
            if decay_steps is not None and decay_steps <= warmup_steps:
                raise ConfigError(
                    f"--decay-steps {decay_steps} is within --warmup-steps {warmup_steps}; "
                    "raise the first or lower the second"
                )
            return cls(warmup_steps, decay_steps)
        if decay_from < warmup_steps:
            raise ConfigError(
                f"--decay-from {decay_from} is within --warmup-steps {warmup_steps}; "
                "raise the first or lower the second"
            )
        if decay_steps is None or decay_steps <= decay_from:
            raise ConfigError(f"--decay-from {decay_from} needs --decay-steps, the later step at which the decay ends")
        return cls(warmup_steps, (decay_from, decay_steps))

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.decay_steps is None:
            return 1.0
        if isinstance(self.decay_steps, int):
            done = min(1.0, (step - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
            return 0.1 + 0.45 * (1 + math.cos(math.pi * done))
        start, end = self.decay_steps
        if step > end:
            _log.warning("the learning rate is 0 after step %d, where its decay ended, so nothing is learned", end)
        return min(1.0, max(0.0, (end - step) / (end - start)))


def language_recipe(
    *,
    model: Callable[[], nn.Module],
    loss: Callable[[Any, Batch], Any],
    flops: Callable[[Any, Batch], float] | None,
    data: Callable[[], Any],
    eval_data: Callable[[], Any] | None,
    isolate: bool,
    lr: float,
    weight_decay: float,
    schedule: Schedule,
) -> Recipe:
    return Recipe(
        model=model,
        optimizer=functools.partial(adamw, lr=lr, weight_decay=weight_decay),
        # Loading a scheduler's state changes its function's attributes, so each gets a copy.
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, copy.copy(schedule)),
        data=data,
        eval_data=eval_data,
        collate=functools.partial(collate, isolate=isolate),
        loss=loss,
        flops=flops,
    )


def adamw(model: nn.Module, *, lr: float, weight_decay: float) -> torch.optim.AdamW:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    # On CUDA, `exact` turns deterministic algorithms on. The fused kernel rounds differently.
    fused = all(parameter.is_cuda for parameter in trained) and not torch.are_deterministic_algorithms_enabled()
    return torch.optim.AdamW([each for each in groups if each["params"]], lr=lr, betas=(0.9, 0.95), fused=fused or None)


def collate(samples: list[Any], *, isolate: bool) -> Batch:
    """Return inputs and the tokens that follow them. Padding is on the right, so attention needs no mask for it.

    A sample is its tokens, or a dict whose `targets` are -100 where nothing is trained.
    There are `position_ids` only if documents are to be isolated and a sequence holds several.
    """
    pairs = [(s["input_ids"], s["targets"]) if isinstance(s, dict) else (s, s[1:]) for s in samples]
    length = max(1, *(len(own_targets) for _, own_targets in pairs))
    inputs = torch.zeros(len(samples), length, dtype=torch.int64)
    targets = torch.full_like(inputs, _PADDING)
    for row, (own_inputs, own_targets) in enumerate(pairs):
        inputs[row, : len(own_inputs)] = own_inputs[:length]
        targets[row, : len(own_targets)] = own_targets
    batch = {"input_ids": inputs, "targets": targets}
    positions = torch.arange(length).repeat(len(samples), 1)
    for row, sample in zip(positions, samples if isolate else (), strict=False):
        own = sample.get("position_ids") if isinstance(sample, dict) else getattr(sample, "position_ids", None)
        if own is not None:
            row[: len(own)] = own
    return batch if positions[:, 1:].all() else batch | {"position_ids": positions}


def real_tokens(batch: Batch) -> torch.Tensor:
    """Which inputs are no padding: those up to each row's last target, since a prompt has no targets of its own."""
    return (batch["targets"] != _PADDING).flip(1).cumsum(1).flip(1) > 0


def token_loss(logits: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the summed cross-entropy and the number of tokens in it. Only a chunk at a time is in float32."""
    logits, targets = logits.flatten(0, 1), targets.flatten()
    rows = max(1, _LOGITS_AT_ONCE // logits.size(1))
    if len(logits) <= rows:
        each = _token_losses(logits, targets)
    else:
        chunks = zip(logits.split(rows), targets.split(rows), strict=True)
        each = torch.cat([checkpoint(_token_losses, *c, use_reentrant=False, preserve_rng_state=False) for c in chunks])
    # This adds them in the order of one whole cross_entropy, and so gives its bits.
    total = F.nll_loss(-each[:, None], targets.clamp(max=0), ignore_index=_PADDING, reduction="sum")
    return total, (targets != _PADDING).sum()


def decoder_flops(model: nn.Module, batch: Batch, *, attention_width: int) -> float:
    """PaLM's count: 6 FLOPs a token for each weight in a product, and 12 a pair of tokens for each unit of width.

    A frozen weight takes 4. `attention_width` is that of the queries, over all layers.
    """
    used = (module for path, module in model.named_modules() if "original_module" not in path)  # peft's idle twins.
    layers = (module for module in used if not isinstance(module, nn.Embedding))
    matrices = (each for layer in layers for each in layer.parameters(recurse=False) if each.ndim > 1)
    per_token = sum(each.numel() * (6.0 if each.requires_grad else 4.0) for each in matrices)
    tokens = batch["input_ids"]
    return tokens.numel() * (per_token + 12.0 * attention_width * tokens.size(1))


def _token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=_PADDING, reduction="none")
