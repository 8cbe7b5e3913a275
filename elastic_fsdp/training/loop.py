"""The training loop of one rank.

Orders reach the ranks at different moments, so each rank votes with what it knows, the votes ride on the step's
own all-reduce, and all ranks act on the same sums at the same step boundary.
"""

import time
from contextlib import AbstractContextManager, closing, nullcontext

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import global_rank, world_size
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.measure.own_work import WorkClock
from elastic_fsdp.training.measure.profile import StepProfiler
from elastic_fsdp.training.reports import Consumed, Evaluated, Halted, Notice, Profiled, Stepped
from elastic_fsdp.training.save_policy import Votes, agree, is_due, plan_after_step
from elastic_fsdp.training.saver import Saver

_CONSUMED_EVERY = 100  # Steps. A mixture of many sources would fill the log at each one.


def train(engine: Engine, config: Config, control: Control, saver: Saver, device: torch.device) -> None:
    """Train until the last step, or until told to halt, and leave the state in a snapshot."""
    first_step = engine.step
    clock = WorkClock(device)
    control.own_work = lambda: clock.seconds
    with closing(_profiler(config, control, device)) as profiler:
        while True:
            first = engine.step == first_step
            if control.steps_to_profile:
                profiler.request(control.steps_to_profile)
                control.steps_to_profile = 0
                control.enter("profile")
            profiler.before_step(engine.step + 1)
            control.enter("warm-up" if first else "step")
            votes, metrics = _step(
                engine, control, saver, nullcontext() if first or profiler.recording else clock.step()
            )
            if profiler.finishing:
                control.enter("profile")
            profiler.after_step()
            if engine.has_eval and (engine.step == config.steps or is_due(engine.step, config.eval_every)):
                metrics |= _evaluate(engine, control)
            if _snapshot(engine, config, control, saver, votes, metrics):
                break
        saver.wait_for_slot()
    control.enter("idle")
    control.send(Halted(engine.step))


def _step(
    engine: Engine, control: Control, saver: Saver, timed: AbstractContextManager[object]
) -> tuple[Votes, dict[str, float]]:
    began = time.perf_counter()
    first_offset = engine.loader.position.offset
    with timed:
        done = engine.train_step(saver.vote, saver.before_update)
    seconds = time.perf_counter() - began
    if global_rank() == 0:
        offsets = (first_offset, engine.loader.position.offset)
        figures = (done.data_wait, done.samples, done.weight, done.skipped)
        control.send(Stepped(engine.step, done.metrics, seconds, *figures, offsets, done.gpu))
    return agree(list(done.votes), world_size()), dict(done.metrics)


def _evaluate(engine: Engine, control: Control) -> dict[str, float]:
    control.enter("evaluate")
    began = time.perf_counter()
    metrics = {f"eval/{name}": value for name, value in engine.evaluate().items()}
    if global_rank() == 0:
        control.send(Evaluated(engine.step, metrics, time.perf_counter() - began))
    return metrics


def _snapshot(
    engine: Engine, config: Config, control: Control, saver: Saver, votes: Votes, metrics: dict[str, float]
) -> bool:
    """Take a snapshot if one is due. True if it is the last."""
    step = engine.step
    control.enter("save")
    while (plan := plan_after_step(config, step, saver.last_save, votes)).wait:
        saver.wait_for_save()
        counts = torch.tensor(saver.vote(), dtype=torch.int64, device="cpu")
        dist.all_reduce(counts)
        votes = agree(counts.tolist(), world_size())
    if plan.postponed:
        control.send(Notice("storage is slower than checkpoint_every, so saves are being postponed"))
    if global_rank() == 0 and (plan.save or is_due(step, _CONSUMED_EVERY)) and (sources := engine.loader.consumed()):
        control.send(Consumed(step, sources, plan.save))
    if plan.snapshot:
        saver.snapshot(metrics, save=plan.save, last=plan.halt)
    saver.measure()
    return plan.halt


def _profiler(config: Config, control: Control, device: torch.device) -> StepProfiler:
    def done(step: int, uri: str) -> None:
        control.send(Profiled(step, uri))

    return StepProfiler(Storage(config.run), global_rank(), device, done, lambda text: control.send(Notice(text)))
