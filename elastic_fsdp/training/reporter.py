"""What one rank measures of its steps, and tells the driver."""

import time
from collections.abc import Generator
from contextlib import nullcontext

from elastic_fsdp.distributed.mesh import global_rank
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.measure.own_work import WorkClock
from elastic_fsdp.training.measure.profile import StepProfiler
from elastic_fsdp.training.reports import Consumed, Notice, Profiled, Stepped
from elastic_fsdp.training.save_policy import is_due
from elastic_fsdp.training.step import Step, StepResult

Stepping = Generator[Step, None, StepResult | None]

_CONSUMED_EVERY = 100  # Steps. A mixture of many sources would fill the log at each one.


class Reporter:
    def __init__(self, engine: Engine, control: Control) -> None:
        self.metrics: dict[str, float] = {}  # Those of the last step, and the evaluations of the present weights.
        self._engine = engine
        self._control = control
        self._first_step = engine.step
        self._clock = clock = WorkClock(engine.device)
        control.own_work = lambda: clock.seconds
        self._profiler = StepProfiler(
            Storage(engine.config.run),
            global_rank(),
            engine.device,
            lambda step, uri: control.send(Profiled(step, uri)),
            lambda text: control.send(Notice(text)),
        )

    def step(self, stepping: Stepping) -> Stepping:
        """Run one step under the clock, or the profiler, and report it."""
        engine, control, profiler = self._engine, self._control, self._profiler
        if control.steps_to_profile:
            profiler.request(control.steps_to_profile)
            control.steps_to_profile = 0
            control.enter("profile")
        profiler.before_step(engine.step + 1)
        first, first_offset = engine.step == self._first_step, engine.loader.position.offset
        control.enter("warm-up" if first else "step")
        began = time.perf_counter()
        with nullcontext() if first or profiler.recording else self._clock.step():
            done = yield from stepping
        seconds = time.perf_counter() - began - engine.seconds_evaluated
        if done:
            self.metrics = dict(done.metrics)
            figures = (done.data_wait, done.samples, done.weight, done.skipped)
            offsets = (first_offset, engine.loader.position.offset)
            self._send(Stepped(engine.step, done.metrics, seconds, *figures, offsets, done.gpu))
        if profiler.finishing:
            control.enter("profile")
        profiler.after_step()
        self.evaluations()
        return done

    def evaluations(self) -> None:
        for report in self._engine.take_evaluations():
            self._send(report)
            if report.step == self._engine.step:
                self.metrics = self.metrics | report.metrics

    def data(self, *, saved: bool) -> None:
        step = self._engine.step
        if global_rank() == 0 and (saved or is_due(step, _CONSUMED_EVERY)) and (used := self._engine.loader.consumed()):
            self._send(Consumed(step, used, saved))

    def close(self) -> None:
        self._profiler.close()

    def _send(self, report: object) -> None:
        if global_rank() == 0:
            self._control.send(report)
