"""Turns differences into a sentence with their likely cause. To find it, it may train again with one change."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from elastic_fsdp.check.compare import EVALUATION, METRIC, Difference, between, numbers
from elastic_fsdp.check.follow import Verdict
from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.processes import Failure
from elastic_fsdp.check.records import BUFFER, EXTRA, PARAMETER, UNSAVED_BUFFER, Name, Trace
from elastic_fsdp.check.report import Draft
from elastic_fsdp.check.variables import Parts, not_restored, still_lost
from elastic_fsdp.check.workers import Leg
from elastic_fsdp.text import listing

_UNSAVED = (
    "state that the checkpoint does not hold, since a resume on the same number of workers differs too: an attribute "
    "of a module, an optimizer or the dataset, or a global variable. Keep it in a buffer or in the optimizer's state, "
    "or have it saved by job.track or as a recipe's extra"
)
_TRACK = (
    "Pass such state to job.track before the loop, a number or a list inside a dict, and count steps with step.number"
)
_NEVER_TRACKED = "state that the loop keeps, but never tracked"
_WORLD_SIZE = (
    "code that depends on the number of workers, since another number gives another result: a collective or the rank "
    "in the loss or in a layer, or state that each worker keeps for its own micro-batches. Make each micro-batch's "
    "result depend on that micro-batch alone, and combine statistics after the step's micro-batches"
)
_SAMPLES = (
    "that the workers got other samples: the dataset or collate keeps state or a generator of its own, or does not get "
    "the same set_epoch() calls, or the order of a set decides something. Make a sample depend only on its index, the "
    "epoch and the global generators of torch, NumPy and random"
)


@dataclass(frozen=True)
class Causes:
    plan: Plan
    undisturbed: Trace
    resumed: Trace | None
    run: Callable[[Leg], Trace]

    def against_plain_loop(self, verdict: Verdict) -> str:
        differences = verdict.differences
        step = differences[0].step
        if step == 0:
            return (
                f"Before the first step, the workers differ from a plain loop: {_summary(differences)}. The likely "
                "cause is set-up code that does not give the same result in every process, or a hook on the optimizer "
                "that ran in its trial steps. Draw initial values from the global generators, and move such a hook's "
                "work to the loop, or to an extra's after_step."
            )
        after_resume = step > self.plan.save_step
        if verdict.other_samples:
            cause = _SAMPLES
        elif after_resume and self.resumed and _explains(self.resumed, self.undisturbed, differences):
            cause = self._of_the_resume(differences)
        elif self._rerun_differs(Leg(1, step), differences):
            cause = _WORLD_SIZE
        else:
            cause = self._of_the_step(verdict)
        before, after = self.plan.worlds
        where = f"resumed on {after} workers" if after_resume else f"on {before} workers"
        return f"At step {step}, {where}, training differs from a plain loop: {_summary(differences)}. {_likely(cause)}"

    def against_undisturbed(self, differences: list[Difference]) -> str:
        step, (before, after) = differences[0].step, self.plan.worlds
        return (
            f"The run counts as exact, but at step {step}, resumed on {after} workers, it does not have the bits of "
            f"one that stayed on {before}: {_summary(differences)}. {_likely(self._of_the_resume(differences))}"
        )

    def add_lost_variables(self, draft: Draft) -> None:
        """Tell of those that no other finding has named."""
        if any(_NEVER_TRACKED in fault for fault in draft.faults):
            return
        save_step = self.plan.save_step
        if lost := self._lost_at(self.plan.steps):
            draft.faults.append(
                f"There is {_NEVER_TRACKED}: after a resume from step {save_step}, {_variables(lost)} did not go on "
                f"as in an uninterrupted run. {_TRACK}. For what may start afresh, such as a list that is only "
                "printed, begin the variable's name with an underscore."
            )
        if passing := {key: paths for key, paths in self._lost_at(save_step + 1).items() if key not in lost}:
            draft.notices.append(
                f"A resume does not restore {_variables(passing)}, although that did not show any more by step "
                f"{self.plan.steps}. If it depends on its own past, as the best loss so far does, track it."
            )

    def unsteady(self) -> frozenset[Name]:
        """The metrics of the user's own that differ between two like runs, as a time does."""
        first = self.undisturbed
        share = 0.0 if self.plan.device_type == "cpu" else 1e-3  # A GPU's kernels may round differently each time.

        def differing(other: Trace) -> frozenset[Name]:
            return frozenset(
                name
                for step in other.metrics.keys() & first.metrics.keys()
                for name, value in numbers(first, step).items()
                if not {"loss", "grad_norm", "lr"} & set(name.path.split("/"))
                if (found := between(other, first, name, step)) and found.gap > share * abs(value)
            )

        with suppress(Failure):
            if self.resumed and differing(self.resumed):
                return differing(self.run(Leg(self.plan.worlds[0], self.plan.steps)))
        return frozenset()

    def _of_the_resume(self, differences: list[Difference]) -> str:
        if not self._rerun_differs(Leg(self.plan.worlds[0], self.plan.steps, resumes=True), differences):
            return _WORLD_SIZE
        lost = self._lost_at(self.plan.steps) or self._lost_at(self.plan.save_step + 1) or self._suspects
        return f"{_NEVER_TRACKED}: a resume does not restore {_variables(lost)}. {_TRACK}" if lost else _UNSAVED

    @cached_property
    def _suspects(self) -> Parts:
        return not_restored(self.undisturbed, self.resumed, self.plan.save_step) if self.resumed else {}

    def _lost_at(self, step: int) -> Parts:
        if not self._suspects:
            return {}
        try:
            resumed = self.run(Leg(self.plan.worlds[0], self.plan.steps, resumes=True))
            again = self.run(Leg(self.plan.worlds[0], self.plan.steps))
        except Failure:
            return self._suspects
        step = min(step, max(self.undisturbed.variables), max(resumed.variables))
        return still_lost(self._suspects, self.undisturbed, again, resumed, step)

    def _rerun_differs(self, leg: Leg, differences: list[Difference]) -> bool:
        try:
            return _explains(self.run(leg), self.undisturbed, differences)
        except Failure:
            return False

    def _of_the_step(self, verdict: Verdict) -> str:
        """The cause of what is the same at any world size, from the first part of the step that differs."""
        config = self.plan.config
        names = [difference.name for difference in verdict.differences]
        kinds = {name.kind for name in names}
        if kinds == {EVALUATION}:
            return (
                "in the evaluation, since the weights agree: other samples, an optimizer whose eval() was not called, "
                "or state that changes during the evaluation"
            )
        if kinds == {EXTRA} or verdict.only_logged:
            return "code that computes something else from sharded tensors than from whole ones"
        if any(name.kind == METRIC and name.path not in ("grad_norm", "lr") for name in names):
            rounded = "a float32 argument that was rounded to bf16, " if config.precision == "bf16" else ""
            return (
                f"in the forward pass, since it began with the same weights and samples: {rounded}a parameter or a "
                "buffer that it writes to, state that is neither of the two, or random numbers that do not come from "
                "the global generators. Move such updates after the micro-batches, in a recipe to an extra's after_step"
            )
        if Name(METRIC, "lr") in names:
            return "a scheduler that is not stepped as it expects; use one that takes step() once a step"
        if verdict.other_gradient or Name(METRIC, "grad_norm") in names:
            return (
                f"in the backward pass, since the loss agrees and {verdict.other_gradient or 'the gradient'} does not: "
                "a gradient hook that did not run, or code that depends on the gradient's scale, such as a clamp"
            )
        if kinds & {BUFFER, UNSAVED_BUFFER}:
            twice = "activation_checkpointing runs a block's forward pass twice, and " * config.activation_checkpointing
            return (
                f"a buffer that the forward pass changes: {twice}a step may keep only its first micro-batch's change. "
                "Update it after the micro-batches, or use one micro-batch a step"
            )
        return (
            "in the update, since the loss and the gradients agree: an optimizer, a hook or other code that works "
            "differently on shards or draws random numbers, or a forward pass that writes to parameters"
        )


def _explains(changed: Trace, reference: Trace, differences: list[Difference]) -> bool:
    """Whether two groups of workers are about as far apart as the first of `differences`."""
    first = differences[0]
    found = between(changed, reference, first.name, first.step)
    return found is not None and found.gap >= 0.2 * first.gap


def _variables(lost: Parts) -> str:
    return listing(f"the variable {name}{paths[0]} of {function}()" for (name, function), paths in lost.items())


def _likely(cause: str) -> str:
    return f"The likely cause is {cause}."


def _summary(differences: list[Difference]) -> str:
    """The first difference of each kind."""
    parts = []
    for kind in (METRIC, PARAMETER, BUFFER, UNSAVED_BUFFER, EXTRA, EVALUATION):
        if alike := [difference for difference in differences if difference.name.kind == kind]:
            parts.append(f"{alike[0]}" + (f" ({len(alike) - 1} more like it)" if alike[1:] else ""))
    return "; ".join(parts)
