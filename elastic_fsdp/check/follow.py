"""Holds the plain loop against the workers' records, step by step.

Rounding must not grow into a finding: Adam turns the noise in a gradient that should be zero into a full-sized update.
So wherever the plain loop agrees with the workers, it goes on with their values. Each forward pass then starts from
the same weights, and each optimizer step from the same gradients, and both can be compared closely.
"""

import math
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from elastic_fsdp.check import compare
from elastic_fsdp.check.compare import EVALUATION, METRIC, Difference, Tolerance, describe, distance, norm
from elastic_fsdp.check.means import Mean
from elastic_fsdp.check.plain import Observer, PlainJob, PlainStep
from elastic_fsdp.check.plain_model import gradients, take
from elastic_fsdp.check.plain_recipe import as_function
from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.processes import Line
from elastic_fsdp.check.records import BUFFER, GRADIENT, Name, Record, Trace, dense, digest, live_tensors
from elastic_fsdp.check.report import Draft
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.text import listing
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.job import Halt

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD)


@dataclass
class Verdict:
    """The differences at the first step that has any, with what points to their cause."""

    differences: list[Difference] = field(default_factory=list)
    other_samples: bool = False
    other_gradient: Name | None = None
    other_end: int = 0  # The step after which only one of the two has ended the run.
    only_logged: bool = False  # Whether all agrees but what the loop has logged outside its micro-batches.
    low_precision: bool = False
    remarks: Draft = field(default_factory=Draft)


def follow(line: Line, plan: Plan, traces: list[Trace], float32: dict[str, float]) -> Verdict:
    """Compare step `n` with `traces[n]`. `float32` has the first walk's metrics without bf16."""
    follower = _Follower(line, plan, traces, float32)
    with register_module_forward_hook(torch.compiler.disable(follower.look_at_output)):
        PlainJob(plan, traces[0], follower).run(as_function(plan.load_program()))
    follower.remark_on_skipped(len(traces) - 1)
    return follower.verdict


def first_walk_in_float32(line: Line, plan: Plan, trace: Trace) -> dict[str, float]:
    """The metrics without bf16. Those that bf16 leaves alone in the plain loop are compared closely."""
    found: dict[str, float] = {}

    class FirstWalk(Observer):
        def steps(self, job: PlainJob) -> Generator[PlainStep, None, None]:
            line.enter("step 1")
            yield PlainStep(job)

        def after_walk(self, step: PlainStep, means: dict[str, Mean]) -> dict[str, float]:
            found.update(super().after_walk(step, means))
            raise Halt

    plan = replace(plan, config=plan.config.model_copy(update={"precision": "fp32"}))
    PlainJob(plan, trace, FirstWalk()).run(as_function(plan.load_program()))
    return found


class _Follower(Observer):
    def __init__(self, line: Line, plan: Plan, traces: list[Trace], float32: dict[str, float]) -> None:
        self.verdict = Verdict(low_precision=plan.config.precision == "bf16")
        self._line = line
        self._plan = plan
        self._traces = traces
        self._float32 = float32
        self._same_kernels = plan.device_type == "cpu" and not plan.config.compile
        self._limits = self._tolerance({}, {})  # Those of the last walk.
        self._skipped: list[int] = []
        self._after_first: dict[Name, Tensor] = {}
        self._told_of_statistics = False

    def steps(self, job: PlainJob) -> Generator[PlainStep, None, None]:
        self._job, verdict, clean = job, self.verdict, cleaner(job.model)
        self._statistics = {
            Name(BUFFER, clean(f"{path}.{name}" if path else name))
            for path, module in job.model.named_modules()
            if getattr(module, "track_running_stats", False)
            for name in _STATISTICS
        }
        if job.borrowed:
            verdict.remarks.left_out.append(
                "The initial values that come from files or replace the meta device were not compared: the plain "
                "loop took the workers'."
            )
        self._compare_state(0, self._traces[0].state(0))
        for number, trace in enumerate(self._traces[1:], 1):
            if verdict.differences:
                break
            self._line.enter(f"step {number}")
            step = PlainStep(job)
            verdict.other_samples = not {digest(batch.content) for batch in step.batches} <= trace.batches[number]
            yield step
            step.end()
            self._compare_step(step, trace)
            if not verdict.differences:
                self._line.enter(f"the evaluation after step {number}")
                self._compare_evaluation(number, trace)
            if job.stopped != (trace.stopped and trace.last == number) and not verdict.differences:
                verdict.other_end = number
            if job.stopped:
                break

    def before_walk(self, step: PlainStep) -> Iterable[Any]:
        trace, count = self._traces[step.number], len(step.walks)
        if 0 < count < len(trace.walks[step.number]) and not self.verdict.differences:
            self._compare_state(step.number, trace.before_walk(step.number, count))
        return ()

    def after_first_micro_batch(self) -> None:
        live = live_tensors(self._job.model, {}) if self._statistics else {}
        self._after_first = {name: dense(live[name]).clone() for name in self._statistics & live.keys()}

    def after_walk(self, step: PlainStep, means: dict[str, Mean]) -> dict[str, float]:
        number, count, ours = step.number, len(step.walks), super().after_walk(step, means)
        trace, verdict = self._traces[number], self.verdict
        walks = trace.walks[number]
        if count >= len(walks):
            return ours
        if not step.skipped:
            self._take_statistics(number, trace.after_walk(number, count))
        if verdict.differences:
            return ours
        verdict.low_precision |= any(g.itemsize < 4 for g in gradients(self._job.model).values())
        self._limits = limits = self._tolerance(means, walks[count])
        # With several losses, each is known by its number.
        trained = sum("loss" in walk for walk in walks[: count + 1])
        names = {"loss": f"loss/{trained}"} if "loss/1" in trace.metrics[number] else {}
        for name in dict.fromkeys([*means, *walks[count]]):
            allowed = self._allowed(name, means.get(name), limits, first=(number, count) == (1, 0))
            self._compare(Name(METRIC, names.get(name, name)), number, walks[count].get(name), ours.get(name), allowed)
        if not step.skipped:
            self._take_gradients(trace.after_walk(number, count), limits)
        return ours if verdict.differences else walks[count]

    def look_at_output(self, module: Any, args: Any, output: Any) -> None:
        """Notice code that computes in 16 bits by itself, as under autocast."""
        self.verdict.low_precision |= any(t.is_floating_point() and t.itemsize < 4 for t in tensors_in(output))

    def remark_on_skipped(self, steps: int) -> None:
        remarks = self.verdict.remarks
        if len(self._skipped) == steps:
            remarks.faults.append(
                "Every step was skipped, since its loss or its gradient was not finite. The plain loop has the same, "
                "so the cause is in your code; torch.autograd.set_detect_anomaly(True) finds the operation."
            )
        elif self._skipped:
            remarks.notices.append(
                f"The loss or the gradient was not finite in step {listing(map(str, self._skipped))}, also in the "
                "plain loop. Such a step is skipped."
            )

    def _compare_step(self, step: PlainStep, trace: Trace) -> None:
        number, theirs = step.number, trace.metrics[step.number]
        self._skipped += [number] * step.skipped
        if not self.verdict.differences:
            self._compare(Name(METRIC, "number of walks"), number, len(trace.walks[number]), len(step.walks), 0)
        rate = self._job.learning_rate() if step.rate is None else step.rate
        self._compare(Name(METRIC, "lr"), number, theirs["lr"], rate, 1e-6 * rate)
        self._compare_state(number, trace.state(number))
        if not self.verdict.differences:
            logged = [*step.logged, *sorted(theirs.keys() - {"lr", *step.metrics, *step.logged})]
            for name in logged:
                allowed = self._allowed(name, step.logged.get(name), self._limits)
                self._compare(Name(METRIC, name), number, theirs.get(name), step.logged.get(name), allowed)
            self.verdict.only_logged = bool(self.verdict.differences)

    def _compare_evaluation(self, step: int, trace: Trace) -> None:
        job, theirs = self._job, trace.evaluations[step]
        if self._plan.evaluates(step):
            job.call_evaluation()
        for name in dict.fromkeys([*job.evaluated, *theirs]):
            ours, loss = job.evaluated.get(name), "/".join([*name.split("/")[:-1], "loss"])
            limits = self._tolerance({"loss": job.evaluated.get(loss)}, {"loss": theirs.get(loss)})
            # An optimizer's eval() computes the weights anew, from its own state.
            allowed = self._allowed(name, ours, replace(limits, metric=max(limits.metric, 2e-5)))
            value = ours.value if isinstance(ours, Mean) else ours
            self._compare(Name(EVALUATION, name), step, theirs.get(name), value, allowed)
        job.evaluated.clear()

    def _tolerance(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Tolerance:
        if not self.verdict.low_precision:
            return compare.SAME_KERNELS if self._same_kernels else compare.OTHER_KERNELS
        if not (self._same_kernels and isinstance(loss := ours.get("loss"), Mean)):
            return compare.OTHER_ROUNDING
        same = compare.number_distance(theirs.get("loss"), loss.value) <= compare.SAME_ROUNDING.metric * loss.magnitude
        return compare.SAME_ROUNDING if same else compare.OTHER_ROUNDING

    def _allowed(self, name: str, ours: Mean | float | None, limits: Tolerance, *, first: bool = False) -> float:
        """How far a metric may be off. `first` says that it is of the run's first walk."""
        if not isinstance(ours, Mean):  # Nothing is known of how a logged number was made.
            return limits.gradient * abs(ours) + limits.noise if ours is not None and math.isfinite(ours) else 0.0
        if name == "grad_norm":
            return limits.gradient * ours.magnitude
        if name.rpartition("/")[2] != "loss" and ours.weight and all(map(_is_count, ours.terms)):
            return limits.metric * ours.magnitude + limits.counts / ours.weight
        if first and compare.number_distance(ours.value, self._float32.get(name)) <= 1e-7 * ours.magnitude:
            return min(limits.metric, compare.OTHER_KERNELS.metric) * ours.magnitude
        return limits.metric * ours.magnitude

    def _compare(self, name: Name, step: int, theirs: float | None, ours: float | None, allowed: float) -> None:
        gap = compare.number_distance(theirs, ours)
        if gap > allowed and name not in self._plan.unsteady:
            self.verdict.differences.append(Difference(name, step, gap, describe(theirs, ours)))

    def _take_gradients(self, record: Record, limits: Tolerance) -> None:
        """Go on with the workers' gradients where they agree with ours."""
        found = gradients(self._job.model)
        noise = limits.noise * math.hypot(*map(norm, found.values()))
        for path, ours in found.items():
            theirs = record.get(name := Name(GRADIENT, path))
            if theirs is not None and distance(theirs, ours) <= limits.gradient * norm(ours) + noise:
                ours.copy_(theirs)
            else:
                self.verdict.other_gradient = self.verdict.other_gradient or name

    def _take_statistics(self, step: int, record: Record) -> None:
        """Go on with the workers' running statistics where they are those of our first micro-batch."""
        live, before = live_tensors(self._job.model, {}), self._traces[step - 1].state(step - 1)
        taken, change = set(), self._limits.change
        for name in filter(self._after_first.__contains__, live):
            theirs, ours, earlier = record.get(name), dense(live[name]), before.get(name)
            if _excess(theirs, ours, earlier, change) and not _excess(theirs, self._after_first[name], earlier, change):
                self._tell_of_statistics(name, step, describe(theirs, ours))
                taken.add(name)
        take(self._job.model, record, taken.__contains__)

    def _compare_state(self, step: int, record: Record) -> None:
        """Go on with the workers' tensors if all agree with ours."""
        job, differences = self._job, self.verdict.differences
        elementwise = self._traces[step].exact or all(type(optimizer) in _ELEMENTWISE for optimizer in job.optimizers)
        change = 0.0 if not step else self._limits.change if elementwise else compare.COARSE_CHANGE
        live, known = live_tensors(job.model, job.extras), {difference.name for difference in differences}
        for name in dict.fromkeys(name for name in [*live, *record] if name not in known):
            ours = dense(live[name]) if name in live else None
            earlier = self._traces[step - 1].state(step - 1).get(name) if step else None
            for theirs in record.replicas(name):
                if (gap := _excess(theirs, ours, earlier, change)) and not compare.is_cache(name, theirs, ours):
                    differences.append(Difference(name, step, gap, describe(theirs, ours)))
                    break
        if not differences:
            self.verdict.other_gradient = None
            take(job.model, record)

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


def _is_count(value: float) -> bool:
    return math.isfinite(value) and value == round(value)
