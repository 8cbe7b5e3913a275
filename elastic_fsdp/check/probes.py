"""Questions to the loss that a comparison cannot answer, since the plain loop uses the same micro-batches."""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from elastic_fsdp.check.compare import norm
from elastic_fsdp.check.means import Tally, number
from elastic_fsdp.check.plain import Observer, Pass, PlainJob, PlainStep
from elastic_fsdp.check.plain_model import evaluating, gradients, remember_buffers, take
from elastic_fsdp.check.plain_recipe import as_function
from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.processes import Line
from elastic_fsdp.check.records import Record, Trace
from elastic_fsdp.check.report import Draft
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.storage import redact

T = TypeVar("T")

_IS_MEAN = "Whether the loss is a mean over the samples"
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


Trial = Generator[Any, None, T]  # It yields batches to the body of the user's loop.


def examine_loss(line: Line, plan: Plan, start: Trace, weights: Record, low_precision: bool) -> Draft:
    """Run one more step from `weights`, and before each of its walks try the loop's body on batches of our own."""
    line.enter("the look at the loss")
    # These batches are larger than any in training, so keep no activations unless the loss takes a gradient.
    for with_gradients in (False, True):
        # The setting's own bf16 is not applied to the mixtures.
        prober = _Prober(weights, low_precision and plan.config.precision != "bf16", with_gradients)
        try:
            PlainJob(plan, start, prober).run(as_function(plan.load_program()))
        except Exception as error:  # The code need not take batches of another size.
            if isinstance(error, RuntimeError) and not with_gradients:
                continue
            reason = redact(str(error)).strip().partition("\n")[0]
            prober.draft.left_out.append(f"{prober.question} could not be tried: {type(error).__name__}: {reason}")
        break
    return prober.draft


@dataclass
class _Prober(Observer):
    weights: Record
    low_precision: bool
    with_gradients: bool
    draft: Draft = field(default_factory=Draft)
    question: str = _IS_MEAN

    def steps(self, job: PlainJob) -> Generator[PlainStep, None, None]:
        take(job.model, self.weights)
        yield PlainStep(job)

    def before_walk(self, step: PlainStep) -> Trial[None]:
        if step.embed or not torch.is_grad_enabled():
            return
        job, put_back = step.job, remember_buffers(step.job.model)
        if (yield from _trial(job, step.batches[0].content, lambda loss: isinstance(loss, Tensor))):
            if job.config.global_batch > job.config.micro_batch:
                self.question = _IS_MEAN
                yield from _try_mixtures(job, self, f"loss of walk {len(step.walks) + 1}" if step.walks else "loss")
        else:
            self.question = "Whether the backward pass depends on the gradient's scale"
            yield from _try_scales(job, self.draft, step.batches[0].content)
        put_back()
        job.model.zero_grad()


def _trial(job: PlainJob, batch: Any, use: Callable[[Any], T], *, rounded: bool = True) -> Trial[T]:
    """What `use` makes of the loss that the body gives for `batch`."""
    results: list[T] = []
    with job.one_pass(Pass(Tally(), lambda loss: results.append(use(loss))), rounded=rounded):
        yield job.upload(batch)
    return results[0]


def _try_mixtures(job: PlainJob, prober: _Prober, subject: str) -> Trial[None]:
    """A mean over the samples is the same for a micro-batch and for two copies of it, and averages two unlike ones."""
    size, draft, question = job.config.micro_batch, prober.draft, prober.question
    rounding = 2e-3 if prober.low_precision else 1e-5 if job.device.type == "cpu" else 2e-4

    def loss(samples: list[Any], seed: int = 0) -> Trial[float]:
        seed_all(job.config.seed, 0, seed, "check")
        with evaluating(job.model), torch.set_grad_enabled(prober.with_gradients):
            return (yield from _trial(job, job.samples.collate(samples), number, rounded=False))

    for pair in range(_PAIRS):
        first, second = (list(job.samples.at(range(n * size, (n + 1) * size))) for n in (2 * pair, 2 * pair + 1))
        # These three have one size, so that the same kernels compute them.
        doubled = yield from loss(first + first)
        other = yield from loss(second + second)
        mixed = yield from loss(first + second)
        alone = yield from loss(first)
        if not all(map(math.isfinite, (doubled, other, mixed, alone))):
            continue
        allowed = rounding * max(abs(doubled), abs(other))
        if abs((yield from loss(first + first, seed=1)) - doubled) > allowed / 10:
            draft.left_out.append(f"{question} could not be tried, since it is random also in evaluation mode.")
            return
        copies = f"The {subject} gives {alone:.6g} for a micro-batch, and {doubled:.6g} for two copies of it"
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
            if abs((yield from loss(first + first + second)) - predicted) <= allowed + 0.2 * abs(mixed - average):
                draft.faults.append(f"The {subject} is a mean, but not over the samples: {mixture}. {_TOKENS}")
            else:
                draft.expected.append(f"The {subject} is not a mean over the samples: {mixture}. {_INTERACTION}")
            return


def _try_scales(job: PlainJob, draft: Draft, batch: Any) -> Trial[None]:
    put_back = remember_buffers(job.model)

    def norms(scale: float) -> Trial[dict[str, float]]:
        put_back()
        job.model.zero_grad()
        seed_all(job.config.seed, 0, 0, "forward")
        yield from _trial(job, batch, lambda loss: (loss[0] * scale).backward())
        return {path: norm(gradient) / scale for path, gradient in gradients(job.model).items()}

    # Twice at one scale, since a forward pass that changes the model changes the gradient too.
    whole = yield from norms(1.0)
    scaled = yield from norms(_SCALE)
    again = yield from norms(1.0)
    floor = 1e-4 * math.hypot(*whole.values())
    for path, size in whole.items():
        if abs(scaled.get(path, 0.0) - size) > 1e-2 * size + floor + 10 * abs(again.get(path, 0.0) - size):
            draft.expected.append(
                f"the gradient of {path} does not scale with the loss, as where a hook or a custom backward pass clips "
                "it. That code sees the gradient of each micro-batch's sum, which is divided by the step's weight "
                "afterwards. A loop that divides first gives another result, so choose its thresholds for the sum."
            )
            return
