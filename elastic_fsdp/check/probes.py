"""Questions to the loss that a comparison cannot answer, since the plain loop uses the same micro-batches."""

import math
from contextlib import suppress
from typing import Any

import torch

from elastic_fsdp.check.compare import norm
from elastic_fsdp.check.plain import PlainLoop
from elastic_fsdp.check.report import Draft
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.storage import redact

_PAIRS = 4  # Of micro-batches. Two may have equally many tokens by chance.
_SCALE = 2.0**-8  # A power of two changes no rounding.
_SUM = (
    "A bare tensor is taken for the mean over the samples, so the gradient would grow with micro_batch. Return "
    "(total, number_of_samples)."
)
_TOKENS = (
    "So the gradient depends on micro_batch, and is not that of the whole step. The likely cause is a mean over tokens "
    "or other items whose number varies, as transformers' .loss is for padded batches. Return the sum and the number: "
    "(loss * count, count), where a causal model has count = (labels[:, 1:] != -100).sum(). If each micro-batch should "
    "count by its size, return (loss * size, size)."
)
_INTERACTION = (
    "Its samples affect each other, as in a contrastive or a load-balancing loss, but only within a micro-batch. So "
    "micro_batch changes what is learned, as it does in a plain loop. For the negatives of the whole step, use "
    "Recipe.embed. For a part that is a mean over tokens, return (loss * count, count)."
)


def examine_loss(loop: PlainLoop, draft: Draft, *, low_precision: bool) -> None:
    """It leaves the model in no state to train on."""
    if loop.returns_mean:
        question = "Whether the loss is a mean over the samples"
    else:
        question = "Whether the backward pass depends on the gradient's scale"
    try:
        if not loop.returns_mean:
            _try_scales(loop, draft)
        elif loop.config.global_batch > loop.config.micro_batch:
            # The setting's own bf16 is not applied here.
            _try_mixtures(loop, draft, question, low_precision and loop.config.precision != "bf16")
    except Exception as error:  # The recipe need not take batches of another size.
        reason = redact(str(error)).strip().partition("\n")[0]
        draft.left_out.append(f"{question} could not be tried: {type(error).__name__}: {reason}")


def _try_mixtures(loop: PlainLoop, draft: Draft, question: str, low_precision: bool) -> None:
    """A mean over the samples is the same for a micro-batch and for two copies of it, and averages two unlike ones."""
    size = loop.config.micro_batch
    rounding = 2e-3 if low_precision else 1e-5 if loop.device.type == "cpu" else 2e-4

    def loss(samples: list[Any], seed: int = 0) -> float:
        seed_all(loop.config.seed, 0, seed, "check")
        with loop.evaluating():
            # These batches are larger than any in training, so keep no activations unless the loss takes a gradient.
            with suppress(RuntimeError), torch.no_grad():
                return loop.loss(loop.samples.collate(samples)).item()
            return loop.loss(loop.samples.collate(samples)).item()

    for pair in range(_PAIRS):
        first, second = (list(loop.samples.at(range(n * size, (n + 1) * size))) for n in (2 * pair, 2 * pair + 1))
        # All three have one size, so that the same kernels compute them.
        doubled, other, mixed = loss(first + first), loss(second + second), loss(first + second)
        alone = loss(first)
        if not all(map(math.isfinite, (doubled, other, mixed, alone))):
            continue
        allowed = rounding * max(abs(doubled), abs(other))
        if abs(loss(first + first, seed=1) - doubled) > allowed / 10:
            draft.left_out.append(f"{question} could not be tried, since it is random also in evaluation mode.")
            return
        copies = f"Recipe.loss gives {alone:.6g} for a micro-batch, and {doubled:.6g} for two copies of it"
        average = (doubled + other) / 2
        mixture = f"two micro-batches give {average:.7g} on average, and {mixed:.7g} as one batch"
        if abs(doubled - alone) > 10 * allowed:
            if abs(doubled - 2 * alone) <= 10 * allowed:
                draft.faults.append(f"{copies}, so it is a sum. {_SUM}")
            else:
                draft.expected.append(f"{copies}. {_INTERACTION}")
            return
        if abs(mixed - average) > allowed:
            # If the two only have unequal weights, those also give the loss of a third mixture.
            share = (mixed - other) / (doubled - other) if doubled != other else -1.0
            predicted = (2 * share * doubled + (1 - share) * other) / (1 + share) if 0 < share < 1 else math.inf
            if abs(loss(first + first + second) - predicted) <= allowed + 0.2 * abs(mixed - average):
                draft.faults.append(f"Recipe.loss returns a mean, but not over the samples: {mixture}. {_TOKENS}")
            else:
                draft.expected.append(f"Recipe.loss is not a mean over the samples: {mixture}. {_INTERACTION}")
            return


def _try_scales(loop: PlainLoop, draft: Draft) -> None:
    batch = loop.samples.of_step(0)[0].content
    put_back = loop.remember_buffers()

    def norms(scale: float) -> dict[str, float]:
        put_back()
        loop.model.zero_grad()
        seed_all(loop.config.seed, 0, 0, "forward")
        with loop.precision():
            (loop.loss(batch)[0] * scale).backward()
        return {path: norm(gradient) / scale for path, gradient in loop.gradients().items()}

    # Twice at one scale, since a forward pass that changes the model changes the gradient too.
    whole, scaled, again = norms(1.0), norms(_SCALE), norms(1.0)
    floor = 1e-4 * math.hypot(*whole.values())
    for path, size in whole.items():
        if abs(scaled.get(path, 0.0) - size) > 1e-2 * size + floor + 10 * abs(again.get(path, 0.0) - size):
            draft.expected.append(
                f"the gradient of {path} does not scale with the loss, as where a hook or a custom backward pass clips "
                "it. That code sees the gradient of each micro-batch's sum, which is divided by the step's weight "
                "afterwards. A loop that divides first gives another result, so choose its thresholds for the sum."
            )
            return
