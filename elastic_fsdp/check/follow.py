"""Holds the plain loop against the workers' records, step by step.

Rounding must not grow into a finding: Adam turns the noise in a gradient that should be zero into a full-sized update.
So wherever the plain loop agrees with the workers, it goes on with their values. Each forward pass then starts from
the same weights, and each optimizer step from the same gradients, and both can be compared closely.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from elastic_fsdp.check import compare, probes
from elastic_fsdp.check.compare import EVALUATION, METRIC, Difference, Tolerance, describe, distance, norm
from elastic_fsdp.check.plain import PlainLoop, Sums
from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.processes import Line
from elastic_fsdp.check.records import BUFFER, GRADIENT, Name, Record, Trace, dense, digest, live_tensors
from elastic_fsdp.check.report import Draft
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.text import listing
from elastic_fsdp.training.batches import tensors_in

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


@dataclass
class Verdict:
    """The differences at the first step that has any, with what points to their cause."""

    differences: list[Difference] = field(default_factory=list)
    other_samples: bool = False
    other_gradient: Name | None = None
    remarks: Draft = field(default_factory=Draft)


def follow(line: Line, plan: Plan, traces: list[Trace], float32: dict[str, float]) -> Verdict:
    """Compare step `n` with `traces[n]`. `float32` has the first step's metrics without bf16."""
    follower = _Follower(plan, traces[0], float32)
    verdict = follower.verdict
    for step, trace in enumerate(traces):
        if step:
            line.enter(f"step {step}")
            follower.train(step, trace, before=traces[step - 1].state(step - 1))
        if plan.evaluates(step) and not verdict.differences:
            line.enter(f"the evaluation after step {step}")
            follower.evaluate(step, trace)
        if verdict.differences:
            break
    follower.remark_on_skipped(len(traces) - 1)
    # A forward pass that differs from the workers' has a state or a cause of its own, which would mislead the probes.
    if not any(each.step == 0 or each.name == (METRIC, "loss") for each in verdict.differences):
        line.enter("the look at the loss")
        probes.examine_loss(follower.loop, verdict.remarks, low_precision=follower.low_precision)
    return verdict


def first_step_in_float32(line: Line, plan: Plan, trace: Trace) -> dict[str, float]:
    """The first step's metrics without bf16. Those that bf16 leaves alone in the plain loop are compared closely."""
    config = plan.config.model_copy(update={"precision": "fp32"})
    loop = PlainLoop(plan.load_recipe(), config, _device(plan), trace.state(0))
    line.enter("step 1")
    sums = loop.accumulate(0, loop.samples.of_step(0))
    return {name: sums.mean(name) for name in sums.values}


def _device(plan: Plan) -> torch.device:
    if plan.device_type == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(0)
    return torch.device("cuda", 0)


class _Follower:
    def __init__(self, plan: Plan, first: Trace, float32: dict[str, float]) -> None:
        self.verdict = Verdict()
        self.low_precision = plan.config.precision == "bf16"
        self.loop = loop = PlainLoop(plan.load_recipe(), plan.config, _device(plan), first.state(0))
        self._float32 = float32
        self._same_kernels = plan.device_type == "cpu" and not plan.config.compile
        self._skipped: list[int] = []
        self._told_of_statistics = False
        clean = cleaner(loop.model)
        self._statistics = {
            Name(BUFFER, clean(f"{path}.{name}" if path else name))
            for path, module in loop.model.named_modules()
            if getattr(module, "track_running_stats", False)
            for name in _STATISTICS
        }
        if loop.borrowed:
            self.verdict.remarks.left_out.append(
                "The initial values that come from files or replace the meta device were not compared: the plain "
                "loop took the workers'."
            )
        self._compare_tensors(0, first.state(0), None, 0.0, {})

    def train(self, step: int, trace: Trace, before: Record) -> None:
        loop, theirs = self.loop, trace.metrics[step]
        loop.take(before)
        batches = loop.samples.of_step(step - 1)
        other_samples = not {digest(batch.content) for batch in batches} <= trace.batches[step]
        put_back = loop.remember_buffers()
        after_first: dict[Name, Tensor] = {}

        def keep_statistics() -> None:
            live = live_tensors(loop.model, {}) if self._statistics else {}
            after_first.update({name: dense(live[name]).clone() for name in self._statistics & live.keys()})

        with self._watching_precision():
            sums = loop.accumulate(step - 1, batches, keep_statistics)
        tolerance = self._tolerance(sums, theirs)
        self._compare_metrics(METRIC, step, sums, theirs, tolerance)
        self._compare_number(Name(METRIC, "lr"), step, theirs["lr"], loop.learning_rate(), 1e-6 * loop.learning_rate())

        total = math.hypot(*map(norm, loop.gradients().values())) if sums.weight else math.nan
        allowed = tolerance.gradient * total if math.isfinite(total) else 0.0
        if self._compare_number(Name(METRIC, "grad_norm"), step, theirs["grad_norm"], total, allowed):
            total = theirs["grad_norm"]
        skipped = not (math.isfinite(total) and math.isfinite(sums.mean("loss")))
        other_gradient = None
        if skipped:
            self._skipped.append(step)
            put_back()
        else:
            limit = loop.config.max_grad_norm
            clip = 1.0 if limit is None else min(1.0, limit / (total + 1e-6))  # As in torch's clip_grad_norm_.
            loop.scale_gradients(clip)
            other_gradient = self._take_gradients(trace.gradients(step), sums.weight, clip, total * clip, tolerance)
        loop.update(step - 1, skipped=skipped)

        elementwise = trace.exact or all(type(optimizer) in _ELEMENTWISE for optimizer in loop.optimizers)
        change = tolerance.change if elementwise else compare.COARSE_CHANGE
        self._compare_tensors(step, trace.state(step), before, change, after_first)
        if self.verdict.differences:
            self.verdict.other_samples, self.verdict.other_gradient = other_samples, other_gradient

    def evaluate(self, step: int, trace: Trace) -> None:
        self.loop.take(trace.state(step))
        for name in self.loop.samples.eval_sets:
            prefix = f"{name}/" if name else ""
            found = trace.evaluations[step].items()
            theirs = {key.removeprefix(prefix): value for key, value in found if key.startswith(prefix)}
            sums = self.loop.evaluate(name)
            limits = self._tolerance(sums, theirs)
            # An optimizer's eval() computes the weights anew, from its own state.
            self._compare_metrics(EVALUATION, step, sums, theirs, replace(limits, metric=max(limits.metric, 2e-5)))

    def remark_on_skipped(self, steps: int) -> None:
        remarks = self.verdict.remarks
        if len(self._skipped) == steps:
            remarks.faults.append(
                "Every step was skipped, since its loss or its gradient was not finite. The plain loop has the same, "
                "so the cause is in the recipe; torch.autograd.set_detect_anomaly(True) finds the operation."
            )
        elif self._skipped:
            remarks.notices.append(
                f"The loss or the gradient was not finite in step {listing(map(str, self._skipped))}, also in the "
                "plain loop. Such a step is skipped."
            )

    def _tolerance(self, sums: Sums, theirs: dict[str, float]) -> Tolerance:
        if not self.low_precision:
            return compare.SAME_KERNELS if self._same_kernels else compare.OTHER_KERNELS
        gap = compare.number_distance(theirs["loss"], sums.mean("loss"))
        same = self._same_kernels and gap <= compare.SAME_ROUNDING.metric * _magnitude(sums, "loss")
        return compare.SAME_ROUNDING if same else compare.OTHER_ROUNDING

    @contextmanager
    def _watching_precision(self) -> Iterator[None]:
        """Notice a recipe that computes in 16 bits by itself, as under autocast."""

        def look(module: Any, args: Any, output: Any) -> None:
            self.low_precision |= any(t.is_floating_point() and t.itemsize < 4 for t in tensors_in(output))

        with register_module_forward_hook(torch.compiler.disable(look)):
            yield
        self.low_precision |= any(g.itemsize < 4 for g in self.loop.gradients().values())

    def _compare_metrics(self, kind: str, step: int, sums: Sums, theirs: dict[str, float], limits: Tolerance) -> None:
        for name in dict.fromkeys([*sums.values, *(name for name in theirs if name not in ("grad_norm", "lr"))]):
            ours, allowed = None, 0.0
            if name in sums.values:
                ours, size = sums.mean(name), _magnitude(sums, name)
                allowed = limits.metric * size
                unrounded = compare.number_distance(ours, self._float32.get(name)) <= 1e-7 * size
                if name != "loss" and sums.weight and all(map(_is_count, sums.values[name])):
                    allowed += limits.counts / sums.weight
                elif kind == METRIC and step == 1 and unrounded:
                    allowed = min(allowed, compare.OTHER_KERNELS.metric * size)
            self._compare_number(Name(kind, name), step, theirs.get(name), ours, allowed)

    def _compare_number(self, name: Name, step: int, theirs: float | None, ours: float | None, allowed: float) -> bool:
        gap = compare.number_distance(theirs, ours)
        if gap > allowed:
            self.verdict.differences.append(Difference(name, step, gap, describe(theirs, ours)))
        return gap <= allowed

    def _take_gradients(
        self, record: Record, weight: float, clip: float, total: float, limits: Tolerance
    ) -> Name | None:
        """Go on with the workers' gradients where they agree with ours. Returns the first that does not."""
        recorded = math.hypot(*(norm(record.get(name)) for name in record))  # type: ignore[arg-type]
        # They were recorded before clipping, and either before the division by the step's weight or after it.
        factor = min((clip / weight, clip), key=lambda factor: abs(recorded * factor - total))
        first = None
        for path, ours in self.loop.gradients().items():
            name = Name(GRADIENT, path)
            if (theirs := record.get(name)) is not None:
                theirs = theirs.to(ours) * factor
                if distance(theirs, ours) <= limits.gradient * norm(ours) + limits.noise * total:
                    ours.copy_(theirs)
                    continue
            first = first or name
        return first

    def _compare_tensors(
        self, step: int, record: Record, before: Record | None, change: float, after_first: dict[Name, Tensor]
    ) -> None:
        live = live_tensors(self.loop.model, self.loop.extras)
        for name in dict.fromkeys([*live, *record]):
            ours = dense(live[name]) if name in live else None
            earlier = before.get(name) if before else None
            for theirs in record.replicas(name):
                gap = _excess(theirs, ours, earlier, change)
                if not gap or compare.is_cache(name, theirs, ours):
                    continue
                if name in after_first and not _excess(theirs, after_first[name], earlier, change):
                    self._tell_of_statistics(name, step, describe(theirs, ours))
                    continue
                self.verdict.differences.append(Difference(name, step, gap, describe(theirs, ours)))
                break

    def _tell_of_statistics(self, name: Name, step: int, text: str) -> None:
        if not self._told_of_statistics:
            self._told_of_statistics = True
            self.verdict.remarks.expected.append(
                f"after step {step}, {name} {text}. BatchNorm's running statistics move once a step, from the "
                "first micro-batch, and in a plain loop with every micro-batch. Training is the same, but evaluation "
                "uses them, so its metrics were compared under the workers' statistics."
            )


def _excess(theirs: Tensor | None, ours: Tensor | None, earlier: Tensor | None, change: float) -> float:
    """The distance between two tensors, or 0 if rounding explains it."""
    if theirs is None or ours is None:
        return 0.0 if theirs is ours else math.inf
    if not (gap := distance(theirs, ours)):
        return 0.0
    if change and ours.is_floating_point() and ours.itemsize < 4:
        change = compare.COARSE_CHANGE
    moved = distance(ours, earlier) if earlier is not None else math.inf
    allowed = change * (moved if math.isfinite(moved) else norm(ours)) + compare.storage_rounding(ours)
    return 0.0 if gap <= allowed and math.isfinite(gap) else gap


def _magnitude(sums: Sums, name: str) -> float:
    """The size of a metric's terms, which may cancel."""
    size = sum(map(abs, sums.values[name])) / abs(sums.weight) if sums.weight else 0.0
    return size if math.isfinite(size) else 0.0


def _is_count(value: float) -> bool:
    return math.isfinite(value) and value == round(value)
