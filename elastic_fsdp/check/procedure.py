"""The course of a check: size it, train on workers, resume on others, and have the plain loop follow both."""

import importlib
import pickle
import re
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from elastic_fsdp.check.causes import Causes
from elastic_fsdp.check.compare import first_changed_bits
from elastic_fsdp.check.follow import Verdict, first_step_in_float32, follow
from elastic_fsdp.check.launch import CONFIG_FILE
from elastic_fsdp.check.plan import Plan, make_plan, survey
from elastic_fsdp.check.processes import Failure, Launcher, OutOfMemory
from elastic_fsdp.check.records import Trace
from elastic_fsdp.check.report import Draft
from elastic_fsdp.check.workers import Leg, run_leg
from elastic_fsdp.text import count

_NEEDS_SHARDS = re.compile(
    r"'(Tensor|Parameter)' object has no attribute '(full_tensor|to_local|device_mesh|placements)'"
)


def run_check(directory: Path, quick: Any, fresh: Any) -> Draft:
    """`quick` and `fresh` are contexts of multiprocessing.

    The plain loop gets the second, so that it differs from the workers where a recipe depends on the hash seed.
    """
    config = pickle.loads((directory / CONFIG_FILE).read_bytes())
    draft = Draft()
    launcher = Launcher(quick, directory, config.hang_timeout, draft.notices.append)
    doing = "Building the recipe"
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
        undisturbed = run_leg(
            launcher, plan, Leg(plan.worlds[0], plan.steps, saves=True, gradients_until=plan.save_step)
        )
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


def _compare(launcher: Launcher, fresh: Any, plan: Plan, undisturbed: Trace, draft: Draft) -> None:
    before, after = plan.worlds
    traces = [undisturbed] * (plan.save_step + 1)
    resumed = None
    try:
        resumed = run_leg(launcher, plan, Leg(after, plan.steps, resumes=True, gradients_until=plan.steps))
        traces += [resumed] * (plan.steps - plan.save_step)
    except Failure as error:
        draft.faults.append(_failure(f"The resume on {after} workers", error))

    silent = replace(launcher, notify=lambda text: None)
    causes = Causes(plan, undisturbed, resumed, cache(partial(run_leg, silent, plan)))
    verdict = _follow(silent, fresh, plan, traces, draft)
    differences = verdict.differences if verdict else []
    if verdict and differences:
        draft.faults.insert(0, causes.against_plain_loop(verdict))
    if verdict:
        draft.extend(verdict.remarks)

    exact = resumed is not None and undisturbed.exact and resumed.exact
    if resumed and exact:
        # From the step at which the plain loop differs, other bits would only tell the same again.
        end = differences[0].step if differences else plan.steps + 1
        if changed := first_changed_bits(resumed, undisturbed, range(plan.save_step, end)):
            draft.faults.append(causes.against_undisturbed(changed))
    elif resumed:
        draft.left_out.append("The run is not exact, so the resume was not compared bit by bit.")
    if not (verdict or exact or draft.faults):
        draft.faults.append(
            "Nothing was compared, since the recipe does not run in a plain loop and the run is not exact. Check it "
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
            (float32,) = launcher.run(1, first_step_in_float32, plan, traces[0])
    try:
        return replace(launcher, context=fresh).run(1, follow, plan, traces, float32)[0]
    except Failure as error:
        if found := _NEEDS_SHARDS.search(str(error)):
            draft.left_out.append(f"The plain loop, since the recipe uses {found[2]}, which only sharded tensors have.")
        else:
            draft.faults.append(_failure("The plain loop", error))
        return None


def _failure(part: str, error: Failure) -> str:
    if isinstance(error, OutOfMemory):
        return f"{part} was not compared, since it {error}. Check a narrower model, or use a larger machine."
    return f"{part} {error}"
