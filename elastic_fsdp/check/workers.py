"""One rank of the real engine, which records each step."""

import sys
from collections.abc import Callable, Generator
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn

from elastic_fsdp.check.plan import Plan
from elastic_fsdp.check.processes import Launcher, Line
from elastic_fsdp.check.records import BUFFER, GRADIENT, Name, Record, Recorder, Trace, digest, live_tensors
from elastic_fsdp.check.variables import BEFORE_RESTORE, read_variables
from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.checkpoint.io.writer import publish, write
from elastic_fsdp.data.loader import Loader, StepBatches
from elastic_fsdp.data.mixture import sources_of
from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.fqn import parameters
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.job import Job
from elastic_fsdp.training.program import run_program
from elastic_fsdp.training.runner import Walked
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
            trace.batches.setdefault(step, set()).update(digests)
    return trace


def _train(line: Line, plan: Plan, leg: Leg) -> Trace:
    if plan.config.compile:
        from torch._inductor import config as inductor  # Documented, despite the underscore.

        inductor.fallback_random = True  # Compiled dropout then draws the plain loop's masks.
    return _Worker(line, plan, leg).run()


class _Worker:
    def __init__(self, line: Line, plan: Plan, leg: Leg) -> None:
        rank = dist.get_rank()
        device = torch.device("cpu") if plan.device_type == "cpu" else torch.device("cuda", rank)
        self._line = line
        self._plan = plan
        self._leg = leg
        self._engine = Engine(plan.config, device, local_rank=rank, local_world=leg.world, notify=line.notify)
        self._trace = Trace(plan.directory / "-".join(map(str, ("leg", *astuple(leg)))), leg.world)
        self._recorder = Recorder(self._trace.directory, rank)
        self._sources: list[Any] = []
        # A rank that enters a collective alone then waits in the user's line, instead of meeting the next step's.
        self._meet = partial(dist.barrier, dist.new_group(backend="gloo"))

    def run(self) -> Trace:
        def settle(data: Any, _: Loader) -> None:
            self._sources += [data, *sources_of(data).values()]

        self._frame = sys._getframe()
        program = self._plan.load_program()
        self._own_loop = callable(program)
        with patch.object(Job, "shard", self._shard_with(Job.shard)):
            run_program(program, self._engine, Host(self._steps, resumes=self._leg.resumes, settle=settle))
        return self._trace

    def _steps(self, engine: Engine) -> Generator[Step, None, None]:
        """It never yields None, which would let a function's code after the loop run."""
        plan, leg, trace = self._plan, self._leg, self._trace
        storage = Storage(str(plan.directory / f"checkpoint-{plan.steps}"))
        if leg.resumes:
            self._read_variables(BEFORE_RESTORE)
            engine.restore(Checkpoint.open(storage))
        else:
            engine.initialize()
        self._meet()
        if not self._own_loop:
            self._recorder.write(trace.model(0), live_tensors(engine.model, {}))
        self._record(trace.state(engine.step))
        self._read_variables(engine.step)
        self._look_into(engine)
        while engine.step < leg.until and not engine.stopping:
            step = engine.step + 1
            self._line.enter(f"step {step}")
            trace.batches[step], trace.walks[step] = set(), []
            yield engine.begin_step(list, lambda: None)
            if not (done := engine.end_step()):
                break
            trace.metrics[step] = dict(done.metrics)
            self._meet()
            self._record(trace.state(step))
            if plan.evaluates(step) and engine.has_eval:
                self._line.enter(f"the evaluation after step {step}")
                engine.evaluate()
                self._meet()
            logged = (item for report in engine.take_evaluations() for item in report.metrics.items())
            trace.evaluations[step] = {name.removeprefix("eval/"): value for name, value in logged}
            self._read_variables(step)
            if leg.saves and step == plan.save_step:
                self._line.enter("the save")
                _save(engine, storage)
        trace.exact, trace.last = engine.exact, engine.step
        trace.stopped = engine.stopping and trace.walks.get(engine.step + 1) is None

    def _shard_with(self, shard: Callable[..., Any]) -> Callable[..., Any]:
        def cut_and_record(job: Job, model: Any, **options: Any) -> Any:
            cut, engine = self._plan.cut_model, self._engine
            if callable(model):
                given = model
                model = cut(given) if isinstance(given, nn.Module) else lambda: cut(given())
            model = shard(job, model, **options)
            if self._leg.saves:
                with engine.watch.paused():
                    self._recorder.write(self._trace.model(len(engine.models) - 1), live_tensors(model, {}))
            return model

        return cut_and_record

    def _look_into(self, engine: Engine) -> None:
        """Have the engine's walks and micro-batches recorded, and its evaluations cut."""
        trace, loader, runner = self._trace, engine.loader, engine.runner
        walk, next_step, eval_batches = runner.walk, loader.next_step, loader.eval_batches

        def recorded_walk(*args: Any, **kwargs: Any) -> Generator[Any, None, Walked]:
            step = engine.step + 1
            number, followed = len(trace.walks[step]), step <= self._leg.gradients_until
            if followed and number:
                self._record(trace.before_walk(step, number))
            walked = yield from walk(*args, **kwargs)
            trace.walks[step].append(dict(walked.metrics))
            if followed:
                found = {name: each for name, each in live_tensors(engine.model, {}).items() if name.kind == BUFFER}
                named = parameters(engine.model).items()
                found |= {Name(GRADIENT, path): p.grad for path, p in named if p.grad is not None}
                self._recorder.write(trace.after_walk(step, number), found)
            return walked

        def noted(micro: MicroBatch) -> MicroBatch:
            trace.batches[engine.step + 1].add(digest(micro.batch))
            return micro

        def noted_step() -> StepBatches:
            batches = next_step()
            return replace(batches, _batches=(noted(micro) for micro in batches))

        def cut_batches(data: Any, *args: Any, **kwargs: Any) -> StepBatches:
            return eval_batches(self._plan.cut_evaluation(data), *args, **kwargs)

        vars(runner).update(walk=recorded_walk)
        vars(loader).update(next_step=noted_step, eval_batches=cut_batches)

    def _record(self, record: Record) -> None:
        self._recorder.write(record, live_tensors(self._engine.model, self._engine.extras))

    def _read_variables(self, step: int) -> None:
        model = self._engine.model
        saved = [*model.modules(), *model.parameters(), *model.buffers(), *self._sources]
        found = read_variables(self._frame, saved) if dist.get_rank() == 0 else {}
        if found or not self._trace.variables or not self._engine.stopping:  # After a break, the function has returned.
            self._trace.variables[step] = found


def _save(engine: Engine, storage: Storage) -> None:
    stager = Stager()  # It owns the staged bytes.
    receipts = all_gather_object(write(stager.stage(engine.state(), dist.get_rank()), storage))
    if dist.get_rank() == 0:
        publish(assemble(receipts, {"step": engine.step, "world_size": len(receipts)}), storage)
