"""A worker's line to its slot: messages and heartbeats go out on one thread, and orders come in on another."""

import itertools
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil
import ray
from ray.exceptions import ActorUnavailableError, RayError

from elastic_fsdp.cluster.messages import Failed, GpuState, Heartbeat, WorkerOrder
from elastic_fsdp.cluster.policy.hangs import TRAINING_FOLDER, suspicion
from elastic_fsdp.cluster.slot.last_words import last_words, stderr_of
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.reports import Stepped

_HEARTBEAT_SECONDS = 0.5
_BATCH_SECONDS = 0.05
_STACK_AFTER = {"step": 1.0, "warm-up": 60.0, "restore": 60.0, "boot": 60.0}
_GPU_AFTER = 1.0
_NCCL_FAILED = "NCCL failed or timed out"
_DOWNLOADING = "in _wait_for_downloads\n"  # In checkpoint/importers/hub.py.
_COMPILERS = tuple(
    os.path.join("torch", *parts)
    for parts in (("_dynamo", "convert_frame.py"), ("_inductor", "compile_fx.py"), ("_inductor", "async_compile.py"))
)


class Link:
    """Build it on the training thread, whose stack it reports. `control` is replaced for each generation."""

    def __init__(self, slot: Any, group: int) -> None:
        self.slot = slot
        self.group = group
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._hurry = threading.Event()
        self._training_thread = threading.get_ident()
        self.control = Control(self.send)
        process = psutil.Process()
        self.memory: Callable[[], int] = lambda: process.memory_info().rss
        self.gpu: Callable[[], GpuState | None] = lambda: None
        threading.Thread(target=self._post, name="link-out", daemon=True).start()

    def send(self, message: object) -> None:
        self._outbox.put(message)
        if not isinstance(message, Stepped):
            self._hurry.set()

    def listen(self, obey: Callable[[WorkerOrder], None]) -> None:
        threading.Thread(target=self._receive, args=(obey,), name="link-in", daemon=True).start()

    def _post(self) -> None:
        for number in itertools.count():
            messages = []
            with suppress(queue.Empty):
                messages.append(self._outbox.get(timeout=_HEARTBEAT_SECONDS))
                self._hurry.clear()
                while True:
                    messages.append(self._outbox.get_nowait())
            self._call(self.slot.post, number, messages, *self._heartbeat())
            self._hurry.wait(_BATCH_SECONDS)  # Quick steps share one call.

    def _receive(self, obey: Callable[[WorkerOrder], None]) -> None:
        seen = 0
        while True:
            for order in self._call(self.slot.orders, seen):
                obey(order)
                seen += 1

    def _call(self, method: Any, *arguments: Any) -> Any:
        while True:
            try:
                return ray.get(method.remote(self.group, *arguments))
            except ActorUnavailableError:
                time.sleep(_HEARTBEAT_SECONDS)
            except RayError:
                self._slot_has_gone()

    def _slot_has_gone(self) -> NoReturn:
        if self.control.activity[0] != "ready":
            os._exit(1)  # Its resources are another's now, and training may be deep in a collective.
        # The slot was given back. Ray Train would answer this process's end by killing the others of its group.
        while True:
            threading.Event().wait()

    def _heartbeat(self) -> tuple[Heartbeat, str]:
        control = self.control
        current = control.activity
        activity, since = current
        seconds = time.monotonic() - since
        stack = ""
        if seconds > _STACK_AFTER.get(activity, math.inf):
            stack = self._training_stack()
            compiling = activity in ("step", "warm-up") and any(compiler in stack for compiler in _COMPILERS)
            if compiling and control.activity is current:
                activity = "compile"
                control.activity = (activity, time.monotonic())
            elif _DOWNLOADING in stack and control.activity is current:
                control.activity = (activity, time.monotonic())  # It is no hang: the Hub's client has timeouts.
        gpu = self.gpu() if seconds > _GPU_AFTER and activity not in ("boot", "ready", "idle") else None
        if gpu == "failed":  # The training thread would go on waiting.
            self.gpu = lambda: None
            self.send(Failed("collective", last_words(stderr_of(os.getpid())) or _NCCL_FAILED, self._training_stack()))
        return Heartbeat(activity, seconds, self.memory(), suspicion(stack), control.own_work(), gpu=gpu), stack

    def _training_stack(self) -> str:
        """The training thread's stack, without the frames of Ray and of the worker's entry."""
        # Documented, for all its underscore, and the only way to see another thread's stack.
        frame = sys._current_frames().get(self._training_thread)
        frames = traceback.format_stack(frame) if frame else []
        return "".join(list(itertools.dropwhile(lambda text: TRAINING_FOLDER not in text, frames)) or frames)
