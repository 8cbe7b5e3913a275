"""The one worker of an in-process job. It runs on the calling thread, and gives the driver its turns there."""

import functools
import gc
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from elastic_fsdp.checkpoint.format.manifest import assemble_snapshot
from elastic_fsdp.checkpoint.io.buffers import Buffer, Part
from elastic_fsdp.checkpoint.io.frozen import WithFrozen
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.console import notices_to
from elastic_fsdp.cluster.in_process.process import group_of_one
from elastic_fsdp.cluster.in_process.slots import LocalSlots
from elastic_fsdp.cluster.worker.failure_report import describe_exception
from elastic_fsdp.cluster.worker.life import serve
from elastic_fsdp.config import Config
from elastic_fsdp.errors import TrainingFailed
from elastic_fsdp.recipe import Program
from elastic_fsdp.training import exact
from elastic_fsdp.training.control import Control, GenerationEnded
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reports import Notice


class _TakingTurns(Control):
    def __init__(self, send: Callable[[object], None], drivers_turn: Callable[[bool], None]) -> None:
        super().__init__(send)
        self._drivers_turn = drivers_turn

    def refresh(self) -> None:
        self._drivers_turn(False)
        super().refresh()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not condition() and time.monotonic() < deadline:
            self._drivers_turn(True)
            super().refresh()


class LocalWorker:
    def __init__(self, recipe: Program, config: Config, device_type: str, slots: LocalSlots) -> None:
        self._recipe = recipe
        self._config = config
        self._device_type = device_type
        self._slots = slots
        self._generation = 0
        self._outcome: Commit | Exception | None = None
        self._users_error: Exception | None = None

    def run(self, tick: Callable[[], Commit | None]) -> Commit:
        """Run the driver's `tick` and each generation that it starts, until it has a commit or raises."""
        self._tick = tick
        while self._outcome is None:
            self._drive(may_wait=True)
            if self._slots.join and self._outcome is None:
                with suppress(GenerationEnded), group_of_one(self._device_type):
                    self._work(self._slots.join)
                self._slots.leave()
                gc.collect()  # Cycles hold the model's memory, and the group's threads and sockets.
        outcome = self._users_error or self._outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def lend(self, nbytes: int, frozen: bool = False) -> Buffer:
        return self._slots.store.lend_here(self._slots.group, nbytes, frozen)

    def keep_frozen(self, name: str, part: Part) -> None:
        self._slots.store.keep_frozen(self._slots.group, name, part)

    def keep(self, step: int, part: Part, *, final: bool = False) -> str | None:
        return self._slots.store.keep(self._slots.group, messages.SnapshotId(self._generation, step, final), part, 1)

    def _drive(self, may_wait: bool) -> None:
        self._slots.may_wait = may_wait
        try:
            self._outcome = self._tick()
        except Exception as error:
            self._outcome = error
        if self._outcome is not None and self._slots.control:
            self._slots.control.end()

    def _work(self, join: messages.Join) -> None:
        tell = self._slots.tell
        control = _TakingTurns(tell, self._drive)
        self._slots.take_up(control)
        self._generation = join.generation

        def notify(text: str) -> None:
            tell(Notice(text))

        try:
            with notices_to(notify):
                exact.choose_kernels(self._config, self._device_type)  # Before CUDA starts.
                on_gpu = self._device_type == "cuda"
                device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
                engine = Engine(self._config, device, notify=notify)
                built = functools.partial(tell, messages.Built(0.0))
                serve(self._recipe, engine, None, join, control, self, self._open_snapshot, built)
        except Exception as error:
            tell(self._report(error))
        control.wait_for(lambda: False)

    def _open_snapshot(self, source: messages.FromSnapshot) -> Checkpoint:
        held = self._slots.store.find(source.id, 0)
        store = WithFrozen(held.objects, held.frozen.objects) if held.frozen else held.objects
        return Checkpoint(store, assemble_snapshot([held.receipts], source.id.step))

    def _report(self, error: Exception) -> messages.Failed:
        report = describe_exception(error)
        if report.error:
            return replace(report, error=report.error.with_traceback(error.__traceback__))
        # The user's own error is not tried again, since whoever trains in-process wants to look at it.
        self._users_error = error
        return replace(report, error=TrainingFailed(report.summary))
