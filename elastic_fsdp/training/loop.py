"""The steps of one rank, and what happens between them. The user's function runs wherever this yields.

Orders reach the ranks at different moments, so each rank votes with what it knows, the votes ride on the step's
own all-reduce, and all ranks act on the same sums at the same step boundary.
"""

import time
from collections.abc import Generator
from contextlib import AbstractContextManager, closing, nullcontext

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import global_rank, world_size
from elastic_fsdp.storage import Storage
from elastic_fsdp.training import decisions
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.measure.own_work import WorkClock
from elastic_fsdp.training.measure.profile import StepProfiler
from elastic_fsdp.training.reports import Consumed, Halted, Notice, Profiled, Stepped
from elastic_fsdp.training.save_policy import Votes, agree, is_due, plan_after_step
from elastic_fsdp.training.saver import Saver
from elastic_fsdp.training.step import Step, StepResult

_CONSUMED_EVERY = 100  # Steps. A mixture of many sources would fill the log at each one.


def steps(engine: Engine, config: Config, control: Control, saver: Saver) -> Generator[Step | None, None, None]:
    """Train until the run's end, or until told to halt, and leave the state in a snapshot."""
    first_step, halted = engine.step, False
    metrics: dict[str, float] = {}
    clock = WorkClock(engine.device)
    control.own_work = lambda: clock.seconds
    with closing(_profiler(config, control, engine.device)) as profiler:
        while not (engine.finished or halted):
            first = engine.step == first_step
            _before_step(engine, control, profiler)
            control.enter("warm-up" if first else "step")
            done = yield from _step(
                engine, control, saver, nullcontext() if first or profiler.recording else clock.step()
            )
            if profiler.finishing:
                control.enter("profile")
            profiler.after_step()
            metrics = (done.metrics if done else metrics) | _report_evaluations(engine, control)
            due = is_due(engine.step, config.eval_every)
            if engine.has_eval and (done if due else engine.finished):
                control.enter("evaluate")
                decisions.evaluate(engine, scheduled=due)
                metrics |= _report_evaluations(engine, control)
            if done and not engine.finished:
                halted = _snapshot(engine, config, control, saver, agree(list(done.votes), world_size()), metrics)
    if not halted:
        control.enter("evaluate")
        yield None
        metrics |= _report_evaluations(engine, control)
        control.enter("save")
        _report_data(engine, control, saved=True)
        saver.snapshot(metrics, save=True, last=True, final=True)
    saver.wait_for_slot()
    control.enter("idle")
    control.send(Halted(engine.step))


def _before_step(engine: Engine, control: Control, profiler: StepProfiler) -> None:
    if control.steps_to_profile:
        profiler.request(control.steps_to_profile)
        control.steps_to_profile = 0
        control.enter("profile")
    profiler.before_step(engine.step + 1)


def _step(
    engine: Engine, control: Control, saver: Saver, timed: AbstractContextManager[object]
) -> Generator[Step, None, StepResult | None]:
    began = time.perf_counter()
    first_offset = engine.loader.position.offset
    with timed:
        yield engine.begin_step(saver.vote, saver.before_update)
        done = engine.end_step()
    seconds = time.perf_counter() - began - engine.seconds_evaluated
    if done and global_rank() == 0:
        offsets = (first_offset, engine.loader.position.offset)
        figures = (done.data_wait, done.samples, done.weight, done.skipped)
        control.send(Stepped(engine.step, done.metrics, seconds, *figures, offsets, done.gpu))
    return done


def _report_evaluations(engine: Engine, control: Control) -> dict[str, float]:
    """Returns the metrics of the present weights."""
    reports = engine.take_evaluations()
    for report in reports if global_rank() == 0 else ():
        control.send(report)
    return next((report.metrics for report in reports if report.step == engine.step), {})


def _report_data(engine: Engine, control: Control, *, saved: bool) -> None:
    if global_rank() == 0 and (saved or is_due(engine.step, _CONSUMED_EVERY)) and (sources := engine.loader.consumed()):
        control.send(Consumed(engine.step, sources, saved))


def _snapshot(
    engine: Engine, config: Config, control: Control, saver: Saver, votes: Votes, metrics: dict[str, float]
) -> bool:
    """Take a snapshot if one is due. True if the ranks halt with it."""
    control.enter("save")
    while (plan := plan_after_step(config, engine.step, saver.last_save, votes)).wait:
        saver.wait_for_save()
        counts = torch.tensor(saver.vote(), dtype=torch.int64, device="cpu")
        dist.all_reduce(counts)
        votes = agree(counts.tolist(), world_size())
    if plan.postponed:
        control.send(Notice("storage is slower than checkpoint_every, so saves are being postponed"))
    _report_data(engine, control, saved=plan.save)
    if plan.snapshot:
        saver.snapshot(metrics, save=plan.save, last=plan.halt)
    saver.measure()
    return plan.halt


def _profiler(config: Config, control: Control, device: torch.device) -> StepProfiler:
    def done(step: int, uri: str) -> None:
        control.send(Profiled(step, uri))

    return StepProfiler(Storage(config.run), global_rank(), device, done, lambda text: control.send(Notice(text)))
