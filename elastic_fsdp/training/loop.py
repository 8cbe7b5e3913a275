"""The training loop of one rank.

Orders reach the ranks at different moments, so each rank votes with what it knows, the votes ride on the step's
own all-reduce, and all ranks act on the same sums at the same step boundary.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from elastic_fsdp.config import Config
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reports import Evaluated, Halted, Notice, Stepped
from elastic_fsdp.training.saver import Saver

Metrics = dict[str, float]

SAVE_TIMEOUT = 30.0
"""Seconds that an upload may have run before training stops waiting for it and postpones the next save."""


class Votes(NamedTuple):
    """Each is 0 or 1 on one rank, and a count of ranks once summed."""

    halt: int
    save: int
    snapshot: int
    saving: int


def train(engine: Engine, config: Config, control: Control, saver: Saver) -> None:
    """Train until the last step, or until told to halt. The state is then left for `saver.save_when_told`."""
    world, first = dist.get_world_size(), engine.step + 1
    save_owed = False

    def vote() -> Votes:
        halt = control.halt and (control.urgent or not saver.saving)
        return Votes(int(halt), int(saver.save_ordered), int(saver.snapshot_due), int(saver.saving))

    while engine.step < config.steps:
        control.enter("warm-up" if engine.step < first else "step")
        votes, metrics = _step(engine, control, saver, vote)
        step, last = engine.step, engine.step == config.steps
        evaluate = engine.has_eval and (last or _due(step, config.eval_every))
        if evaluate:
            metrics |= _evaluate(engine, control)
        saver.note_step(metrics)
        if last:
            break

        control.enter("save")
        must_save = _due(step, config.keep_every) or (evaluate and config.keep_best is not None)
        scheduled = must_save or _due(step, config.checkpoint_every)
        if scheduled and votes.saving:
            saver.wait_until_saved(None if must_save else SAVE_TIMEOUT)
            votes = _count(vote())
            if votes.saving:
                control.send(Notice("storage is slower than checkpoint_every, so saves are being postponed"))
        save_owed = save_owed or scheduled or votes.save == world
        save, halt = save_owed and not votes.saving, votes.halt == world
        # A crash must redo a step whose checkpoint is to be kept, so that one gets no snapshot of its own.
        snapshot_due = (votes.snapshot == world or _due(step, config.snapshot_every)) and not must_save
        snapshot = halt or (snapshot_due and not votes.saving)
        if halt and votes.saving:
            saver.make_way()
        if save or snapshot:
            saver.begin(save=save, snapshot=snapshot)
            save_owed = save_owed and not save
        if halt:
            saver.wait_for_snapshot()
            break
    control.enter("idle")
    control.send(Halted(engine.step))


def _step(engine: Engine, control: Control, saver: Saver, vote: Callable[[], Votes]) -> tuple[Votes, Metrics]:
    began, offset = time.perf_counter(), engine.loader.position.offset
    done = engine.train_step(vote, saver.before_update)
    seconds = time.perf_counter() - began
    if dist.get_rank() == 0:
        figures = (done.data_wait, done.samples, done.weight, done.skipped, (offset, engine.loader.position.offset))
        control.send(Stepped(engine.step, done.metrics, seconds, *figures))
    return Votes(*done.votes), dict(done.metrics)


def _evaluate(engine: Engine, control: Control) -> Metrics:
    control.enter("evaluate")
    began = time.perf_counter()
    metrics = {f"eval/{name}": value for name, value in engine.evaluate().items()}
    if dist.get_rank() == 0:
        control.send(Evaluated(engine.step, metrics, time.perf_counter() - began))
    return metrics


def _due(step: int, every: int | str | None) -> bool:
    # Saves by time are the driver's to order.
    return isinstance(every, int) and every > 0 and step % every == 0


def _count(votes: Sequence[int]) -> Votes:
    total = torch.tensor(votes, device="cpu")
    dist.all_reduce(total)
    return Votes(*total.tolist())
