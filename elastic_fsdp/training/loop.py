"""The training loop of one rank.

Orders reach the ranks at different moments, so each rank votes with what it knows, the votes ride on the step's
own all-reduce, and all ranks act on the same sums at the same step boundary.
"""

import time

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.mesh import global_rank, world_size
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reports import Evaluated, Halted, Notice, Stepped
from elastic_fsdp.training.save_policy import Votes, agree, is_due, plan_after_step
from elastic_fsdp.training.saver import Saver


def train(engine: Engine, config: Config, control: Control, saver: Saver) -> None:
    """Train until the last step, or until told to halt. The state is then left for `saver.save_when_told`."""
    first_step = saver.last_save = engine.step
    while engine.step < config.steps:
        control.enter("warm-up" if engine.step == first_step else "step")
        votes, saver.metrics = _step(engine, control, saver)
        last = engine.step == config.steps
        if engine.has_eval and (last or is_due(engine.step, config.eval_every)):
            saver.metrics |= _evaluate(engine, control)
        if last:
            break

        control.enter("save")
        plan = plan_after_step(config, engine.step, saver.last_save, votes)
        while plan.wait:
            saver.wait_for_save()
            plan = plan_after_step(config, engine.step, saver.last_save, _vote_again(saver))
        if plan.postponed:
            control.send(Notice("storage is slower than checkpoint_every, so saves are being postponed"))
        if plan.cancel_save:
            saver.make_way_for_snapshot()
        if plan.save or plan.snapshot:
            saver.begin(save=plan.save, snapshot=plan.snapshot)
        if plan.halt:
            saver.wait_for_snapshot()
            break
    control.enter("idle")
    control.send(Halted(engine.step))


def _step(engine: Engine, control: Control, saver: Saver) -> tuple[Votes, dict[str, float]]:
    began = time.perf_counter()
    first_offset = engine.loader.position.offset
    done = engine.train_step(saver.vote, saver.before_update)
    seconds = time.perf_counter() - began
    if global_rank() == 0:
        offsets = (first_offset, engine.loader.position.offset)
        figures = (done.data_wait, done.samples, done.weight, done.skipped)
        control.send(Stepped(engine.step, done.metrics, seconds, *figures, offsets))
    return agree(list(done.votes), world_size()), dict(done.metrics)


def _evaluate(engine: Engine, control: Control) -> dict[str, float]:
    control.enter("evaluate")
    began = time.perf_counter()
    metrics = {f"eval/{name}": value for name, value in engine.evaluate().items()}
    if global_rank() == 0:
        control.send(Evaluated(engine.step, metrics, time.perf_counter() - began))
    return metrics


def _vote_again(saver: Saver) -> Votes:
    counts = torch.tensor(saver.vote(), dtype=torch.int64, device="cpu")
    dist.all_reduce(counts)
    return agree(counts.tolist(), world_size())
