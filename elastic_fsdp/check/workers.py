"""One rank of the real engine, which records each step."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.processes import Launcher, Line
from elastic_fsdp.check.records import GRADIENT, Name, Recorder, Trace, digest, live_tensors
from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.checkpoint.io.writer import publish, write
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.fqn import parameters
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.program import run_program
from elastic_fsdp.training.step import Step


@dataclass(frozen=True)
class Leg:
    """The life of one group of workers."""

    world: int
    until: int
    resumes: bool = False
    saves: bool = False
    gradients_until: int = 0  # The last step that the plain loop follows.


def run_leg(launcher: Launcher, plan: Plan, leg: Leg) -> Trace:
    trace, *others = launcher.run(leg.world, _train, plan, leg)
    for other in others:
        trace.exact &= other.exact
        for step, digests in other.batches.items():
            trace.batches[step] |= digests
    return trace


def _train(line: Line, plan: Plan, leg: Leg) -> Trace:
    rank, config = dist.get_rank(), plan.config
    trace = Trace(
        plan.directory / f"{'resumed' if leg.resumes else 'started'}-on-{leg.world}-to-{leg.until}", leg.world
    )
    recorder = Recorder(trace.directory, rank)
    recipe = plan.load_recipe()
    batches: set[int] = set()

    def loss(model: Any, batch: Any) -> Any:
        batches.add(digest(batch))
        return recipe.loss(model, batch)

    def record_gradients() -> None:
        if engine.step < leg.gradients_until:
            found = {Name(GRADIENT, path): p.grad for path, p in parameters(engine.model).items() if p.grad is not None}
            recorder.write(f"gradients-{engine.step + 1}", found)

    if config.compile:
        from torch._inductor import config as inductor  # Documented, despite the underscore.

        inductor.fallback_random = True  # Compiled dropout then draws the plain loop's masks.
    # A rank that enters a collective alone then waits in the user's line, instead of meeting the next step's.
    meet = partial(dist.barrier, dist.new_group(backend="gloo"))

    def steps(engine: Engine) -> Generator[Step, None, None]:
        storage = Storage(str(plan.directory / "checkpoint"))
        if leg.resumes:
            engine.restore(Checkpoint.open(storage))
        else:
            engine.initialize()
        meet()
        recorder.write(f"state-{engine.step}", live_tensors(engine.model, engine.extras))
        while engine.step < leg.until:
            step = engine.step + 1
            line.enter(f"step {step}")
            batches.clear()
            yield engine.begin_step(list, record_gradients)
            done = engine.end_step()
            assert done
            trace.metrics[step] = dict(done.metrics)
            meet()
            trace.batches[step] = set(batches)
            recorder.write(f"state-{step}", live_tensors(engine.model, engine.extras))
            if plan.evaluates(step):
                line.enter(f"the evaluation after step {step}")
                trace.evaluations[step] = engine.evaluate()
                meet()
            if leg.saves and step == plan.save_step:
                line.enter("the save")
                _save(engine, storage)
        trace.exact = engine.exact

    device = torch.device("cpu") if plan.device_type == "cpu" else torch.device("cuda", rank)
    engine = Engine(config, device, local_rank=rank, local_world=leg.world, notify=line.notify)
    run_program(replace(recipe, loss=loss), engine, Host(steps, resumes=leg.resumes))
    return trace


def _save(engine: Engine, storage: Storage) -> None:
    stager = Stager()  # It owns the staged bytes.
    receipts = all_gather_object(write(stager.stage(engine.state(), dist.get_rank()), storage))
    if dist.get_rank() == 0:
        publish(assemble(receipts, {"step": engine.step, "world_size": len(receipts)}), storage)
