"""The steps of one rank, and what happens between them. The user's function runs wherever this yields.

Orders reach the ranks at different moments, so each rank votes with what it knows, the votes ride on the step's
own all-reduce, and all ranks act on the same sums at the same step boundary.
"""

from collections.abc import Generator
from contextlib import closing

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import world_size
from elastic_fsdp.training import decisions
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reporter import Reporter, Stepping
from elastic_fsdp.training.reports import Halted, Notice
from elastic_fsdp.training.save_policy import agree, is_due, plan_after_step
from elastic_fsdp.training.saver import Saver
from elastic_fsdp.training.step import Step, StepResult


def steps(engine: Engine, config: Config, control: Control, saver: Saver) -> Generator[Step | None, None, None]:
    """Train until the run's end, or until told to halt, and leave the state in a snapshot."""
    with closing(Reporter(engine, control)) as report:
        while not engine.finished:
            done = yield from report.step(_step(engine, saver))
            due = is_due(engine.step, config.eval_every)
            if engine.has_eval and (done if due else engine.finished):
                control.enter("evaluate")
                decisions.evaluate(engine, scheduled=due)
                report.evaluations()
            if done and not engine.finished and _snapshot(engine, control, saver, report, done):
                break
        else:
            control.enter("evaluate")
            yield None  # The code after the user's loop.
            report.evaluations()
            control.enter("save")
            report.data(saved=True)
            saver.snapshot(report.metrics, save=True, last=True, final=True)
        saver.wait_for_slot()
    control.enter("idle")
    control.send(Halted(engine.step))


def _step(engine: Engine, saver: Saver) -> Stepping:
    yield engine.begin_step(saver.vote, saver.before_update)
    return engine.end_step()


def _snapshot(engine: Engine, control: Control, saver: Saver, report: Reporter, done: StepResult) -> bool:
    """Take a snapshot if one is due. True if the ranks halt with it."""
    control.enter("save")
    votes = agree(list(done.votes), world_size())
    while (plan := plan_after_step(engine.config, engine.step, saver.last_save, votes)).wait:
        saver.wait_for_save()
        counts = torch.tensor(saver.vote(), dtype=torch.int64, device="cpu")
        dist.all_reduce(counts)
        votes = agree(counts.tolist(), world_size())
    if plan.postponed:
        control.send(Notice("storage is slower than checkpoint_every, so saves are being postponed"))
    report.data(saved=plan.save)
    if plan.snapshot:
        saver.snapshot(report.metrics, save=plan.save, last=plan.halt)
    saver.measure()
    return plan.halt
