"""The driver's `WorkerLauncher` in one process, where the driver and the worker take turns on the calling thread.

The driver ticks whenever the worker looks for orders, and never while the user's code runs. So nothing takes a stop in
a debugger for a hang, and `on_event` cannot draw from the global generators in the middle of a forward pass.
"""

import functools
import gc
import math
import os
import queue
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import torch

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster.console import notices_to
from elastic_fsdp.cluster.in_process.process import group_of_one
from elastic_fsdp.cluster.in_process.slots import LocalSlots
from elastic_fsdp.cluster.messages import CheckIn, Envelope, Failed, Heartbeat, Order
from elastic_fsdp.cluster.worker.failure_report import describe_exception
from elastic_fsdp.cluster.worker.life import Worker
from elastic_fsdp.config import Config
from elastic_fsdp.errors import TrainingFailed
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.reports import Notice

_WAIT_SECONDS = 0.01  # Between ticks while nothing trains. A commit that lands sends no message.


class _Ended(BaseException):
    """Unwinds a worker whose generation the driver has ended, where Ray would kill its process."""


class _TakingTurns(Control):
    def __init__(self, send: Callable[[object], None], drivers_turn: Callable[[bool], None]) -> None:
        super().__init__(send)
        self._drivers_turn = drivers_turn

    def refresh(self) -> None:
        self._drivers_turn(False)

    def wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not condition() and time.monotonic() < deadline:
            self._drivers_turn(True)
        return condition()


class LocalLauncher:
    def __init__(self, recipe: Recipe, config: Config, device_type: str) -> None:
        self._recipe = recipe
        self._config = config
        self._device_type = device_type
        self._process = psutil.Process()
        self._inbox: queue.SimpleQueue[Envelope] = queue.SimpleQueue()  # Uploads report from their own thread.
        self._generation: int | None = None
        self._worker: Worker | None = None
        self._may_wait = True
        self._outcome: Commit | Exception | None = None
        self._users_error: Exception | None = None

    def run(self, tick: Callable[[], Commit | None]) -> Commit:
        """Run the driver's `tick` and each generation that it boots, until it has a commit or raises."""
        self._tick = tick
        while self._outcome is None:
            self._drive(may_wait=True)
            if self._generation is not None and self._outcome is None:
                with suppress(_Ended), group_of_one(self._device_type):
                    self._work(self._generation)
                gc.collect()  # Cycles hold the model's memory, and the group's threads and sockets.
        outcome = self._users_error or self._outcome
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _drive(self, may_wait: bool) -> None:
        self._may_wait = may_wait
        try:
            self._outcome = self._tick()
        except Exception as error:
            self._outcome = error

    def _work(self, generation: int) -> None:
        def send(message: object) -> None:
            self._inbox.put(Envelope(generation, 0, message))

        control = _TakingTurns(send, functools.partial(self._drivers_turn, generation))
        send(CheckIn(LocalSlots.driver_node, os.getpid(), None))
        try:
            with notices_to(lambda text: send(Notice(text))):
                self._worker = Worker(self._recipe, self._config, control, self._device_type)
                with closing(self._worker):
                    try:
                        self._worker.run()
                    except Exception:
                        self._worker.saver.wait_for_upload()  # The steps before the error are worth their checkpoint.
                        raise
        except Exception as error:
            send(self._report(error))
        finally:
            self._worker = None
        control.wait_for(lambda: False)

    def _report(self, error: Exception) -> Failed:
        report = describe_exception(error)
        if report.error:
            return replace(report, error=report.error.with_traceback(error.__traceback__))
        # The user's own error is not tried again, since whoever trains in-process wants to look at it.
        self._users_error = error
        return replace(report, error=TrainingFailed(report.summary))

    def _drivers_turn(self, generation: int, may_wait: bool) -> None:
        self._drive(may_wait)
        if self._generation != generation or self._outcome is not None:
            raise _Ended

    def open(self) -> None:
        pass

    def close(self) -> None:
        self._generation = None

    def boot(self, generation: int, nodes: Mapping[int, str]) -> None:
        self._generation = generation

    def order(self, generation: int, order: Order) -> None:
        if self._worker:
            self._worker.obey(order)

    def collect(self, timeout: float) -> tuple[list[Envelope], dict[int, dict[int, Heartbeat]]]:
        envelopes = []
        with suppress(queue.Empty):
            envelopes.append(self._inbox.get(self._may_wait, min(timeout, _WAIT_SECONDS)))
            while True:
                envelopes.append(self._inbox.get_nowait())
        if self._generation is None:
            return envelopes, {}
        on_gpu = self._device_type == "cuda" and torch.cuda.is_initialized()
        memory = torch.cuda.max_memory_reserved() if on_gpu else self._process.memory_info().rss
        return envelopes, {self._generation: {0: Heartbeat("idle", 0.0, memory)}}

    def first_dead(self, generation: int) -> None:
        return None

    def end(self, generation: int) -> None:
        self._generation = None
        if self._worker:
            self._worker.saver.close()  # now, since the driver is about to delete what an unfinished save has written
