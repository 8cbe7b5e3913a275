"""The course of a check: size it, train on workers, resume on others, and have the plain loop follow both."""

import importlib
import pickle
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from elastic_fsdp.check.causes import Causes
from elastic_fsdp.check.compare import METRIC, first_changed_bits
from elastic_fsdp.check.follow import Verdict, first_walk_in_float32, follow
from elastic_fsdp.check.launch import CONFIG_FILE
from elastic_fsdp.check.plan import Plan, make_plan, survey
from elastic_fsdp.check.probes import examine_loss
from elastic_fsdp.check.processes import Failure, Launcher, OutOfMemory
from elastic_fsdp.check.records import Trace
from elastic_fsdp.check.report import Draft
from elastic_fsdp.check.workers import Leg, run_leg
from elastic_fsdp.text import count, listing

_NEEDS_SHARDS = re.compile(r"'(Tensor|Parameter)' object has no attribute '(to_local|device_mesh|placements)'")
_MAX_EVAL_MICRO_BATCHES = 500
_UNSET = re.compile(r"^(UnboundLocalError|NameError)", re.MULTILINE)


def run_check(directory: Path, quick: Any, fresh: Any) -> Draft:
    """`quick` and `fresh` are contexts of multiprocessing.

    The plain loop gets the second, so that it differs from the workers where a recipe depends on the hash seed.
    """
    config = pickle.loads((directory / CONFIG_FILE).read_bytes())
    draft = Draft()
    launcher = Launcher(quick, directory, config.hang_timeout, draft.notices.append)
    doing = "Building the model"
    try:
        (found,) = launcher.run(1, survey, directory, config)
        plan = make_plan(directory, config, found)
        draft.left_out += plan.left_out
        if quick.get_start_method() == "fork":
            for name in found.libraries:  # Once here, instead of in every fork.
                with suppress(Exception):
                    importlib.import_module(name)
        launcher = replace(launcher, device_type=plan.device_type, threads=plan.threads)
        doing = f"Training on {plan.worlds[0]} workers"
        plan, undisturbed = _train_undisturbed(launcher, plan, draft)
    except OutOfMemory as error:
        draft.faults.append(f"Nothing was compared, since the model does not fit: the check {error}.")
        draft.left_out.append(
            "All of it. Check a narrower model of the same kind, or use a larger machine. A model on the meta device "
            "is cut down to its first layers where that is enough."
        )
    except Failure as error:
        draft.faults.append(f"{doing} {error}")
    else:
        _compare(launcher, fresh, plan, undisturbed, draft)
    return draft


def _train_undisturbed(launcher: Launcher, plan: Plan, draft: Draft) -> tuple[Plan, Trace]:
    """Change the plan where the code needs whole evaluation sets, or ends the run before the plan does."""
    while True:
        try:
            trace = run_leg(launcher, plan, Leg(plan.worlds[0], plan.steps, saves=True, gradients_until=plan.save_step))
        except Failure as error:
            # The code may hold what it has collected against labels of its own, for the whole set.
            if not (plan.cuts() and str(error).startswith("failed")):
                raise
            if plan.eval_micro_batches == _MAX_EVAL_MICRO_BATCHES:
                raise Failure(f"{error}\n{plan.cuts()[0]} If the code counts on all, check with fewer.") from None
            plan = replace(plan, eval_micro_batches=_MAX_EVAL_MICRO_BATCHES)
            shutil.rmtree(plan.directory / f"checkpoint-{plan.steps}", ignore_errors=True)
            continue
        if trace.stopped or trace.last < plan.steps:
            draft.left_out.append(
                f"The code ended the run after step {trace.last}. If it left its loop to do so, as with break, then "
                "the code after the loop has run too, in each process of the check."
            )
        if trace.last == plan.steps:
            draft.left_out += plan.cuts()
            return plan, trace
        if not trace.last:
            raise Failure("ended before its first step, so nothing was compared.")
        plan = plan.until(trace.last)


def _compare(launcher: Launcher, fresh: Any, plan: Plan, undisturbed: Trace, draft: Draft) -> None:
    before, after = plan.worlds
    traces = [undisturbed] * (plan.save_step + 1)
    resumed = None
    try:
        resumed = run_leg(launcher, plan, Leg(after, plan.steps, resumes=True, gradients_until=plan.steps))
        traces += [resumed] * (resumed.last - plan.save_step)
    except Failure as error:
        hint = "\nA resume calls the function from its top, so build and track such state before the loop."
        draft.faults.append(_failure(f"The resume on {after} workers", error) + hint * bool(_UNSET.search(str(error))))

    silent = replace(launcher, notify=lambda text: None)
    causes = Causes(plan, undisturbed, resumed, cache(partial(run_leg, silent, plan)))
    plan = replace(plan, unsteady=causes.unsteady())
    if plan.unsteady:
        draft.left_out.append(
            f"What differs from run to run, as a time does: {listing(map(str, sorted(plan.unsteady)))}."
        )
    verdict = _follow(silent, fresh, plan, traces, draft)
    differences = verdict.differences if verdict else []
    if verdict and differences:
        draft.faults.insert(0, causes.against_plain_loop(verdict))
    if verdict:
        draft.extend(verdict.remarks)
    # A forward pass that differs from the workers' has a state or a cause of its own, which would mislead the probes.
    if verdict and not any(d.step == 0 or (d.name.kind, d.name.path[:4]) == (METRIC, "loss") for d in differences):
        try:
            weights = undisturbed.state(plan.steps)
            draft.extend(*silent.run(1, examine_loss, plan, undisturbed, weights, verdict.low_precision))
        except Failure as error:
            draft.left_out.append(f"The look at the loss, which {error}")

    exact = resumed is not None and undisturbed.exact and resumed.exact
    if resumed and exact:
        # From the step at which the plain loop differs, other bits would only tell the same again.
        end = differences[0].step if differences else resumed.last + 1
        if changed := first_changed_bits(resumed, undisturbed, range(plan.save_step, end), plan.unsteady):
            draft.faults.append(causes.against_undisturbed(changed))
    elif resumed:
        draft.left_out.append("The run is not exact, so the resume was not compared bit by bit.")
    causes.add_lost_variables(draft)
    other_end = resumed.last if resumed and resumed.last < plan.steps else verdict and verdict.other_end
    if other_end and not draft.faults:
        draft.faults.append(
            f"The code ended the run after step {other_end}, but not in every training of the check. What decides that "
            "must be tracked, and be the same on any number of workers."
        )
    if not (verdict or exact or draft.faults):
        draft.faults.append(
            "Nothing was compared, since the code does not run in a plain loop and the run is not exact. Check it "
            "with settings under which it is, or use DTensor's methods only on tensors that are DTensors."
        )
    if resumed and plan.save_step == plan.steps:
        draft.left_out.append("No step followed the resume, since steps is 1. State that it loses would not show.")

    device = "the CPU" if plan.device_type == "cpu" else "GPUs"
    draft.compared = f"It ran {count(plan.steps, 'step')} on {device}: on {before} workers"
    draft.compared += f", resumed on {after} after step {plan.save_step}" if resumed else ""
    draft.compared += ", and in a plain loop." if verdict else ", but not in a plain loop."


def _follow(launcher: Launcher, fresh: Any, plan: Plan, traces: list[Trace], draft: Draft) -> Verdict | None:
    float32: dict[str, float] = {}
    if plan.config.precision == "bf16":
        with suppress(Failure):  # A recipe may work only in bf16.
            (float32,) = launcher.run(1, first_walk_in_float32, plan, traces[0])
    try:
        return replace(launcher, context=fresh).run(1, follow, plan, traces, float32)[0]
    except Failure as error:
        if found := _NEEDS_SHARDS.search(str(error)):
            draft.left_out.append(f"The plain loop, since the code uses {found[2]}, which only sharded tensors have.")
        else:
            draft.faults.append(_failure("The plain loop", error))
        return None


def _failure(part: str, error: Failure) -> str:
    if isinstance(error, OutOfMemory):
        return f"{part} was not compared, since it {error}. Check a narrower model, or use a larger machine."
    return f"{part} {error}"
