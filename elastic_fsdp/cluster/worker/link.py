"""A worker's line to the driver: messages and heartbeats go out on one thread, and orders come in on another."""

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

from elastic_fsdp.cluster.messages import Heartbeat, Order
from elastic_fsdp.cluster.policy.hangs import TRAINING_FOLDER
from elastic_fsdp.training.control import Control

_HEARTBEAT_SECONDS = 0.5
_BATCH_SECONDS = 0.05
_STACK_AFTER = {"step": 1.0, "warm-up": 60.0, "restore": 60.0, "boot": 60.0}
_KILL_TIMEOUT = 3.0
_COMPILERS = tuple(
    os.path.join("torch", *parts)
    for parts in (("_dynamo", "convert_frame.py"), ("_inductor", "compile_fx.py"), ("_inductor", "async_compile.py"))
)


class Link:
    """Build it on the training thread, whose stack it reports."""

    def __init__(self, mailbox: Any, generation: int, rank: int) -> None:
        self._mailbox = mailbox
        self._generation = generation
        self._rank = rank
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._training_thread = threading.get_ident()
        self.actor = ray.get_runtime_context().current_actor
        self.control = Control(self._outbox.put)
        self.memory: Callable[[], int] = lambda: psutil.Process().memory_info().rss
        threading.Thread(target=self._send, name="link-out", daemon=True).start()

    def listen(self, obey: Callable[[Order], None]) -> None:
        threading.Thread(target=self._receive, args=(obey,), name="link-in", daemon=True).start()

    def _send(self) -> None:
        for number in itertools.count():
            messages = []
            with suppress(queue.Empty):
                messages.append(self._outbox.get(timeout=_HEARTBEAT_SECONDS))
                while True:
                    messages.append(self._outbox.get_nowait())
            self._call(self._mailbox.post, self._rank, number, messages, self._heartbeat())
            if self.control.activity[0] == "step":
                time.sleep(_BATCH_SECONDS)  # quick steps share one call

    def _receive(self, obey: Callable[[Order], None]) -> None:
        seen = 0
        while True:
            for order in self._call(self._mailbox.orders, seen):
                obey(order)
                seen += 1

    def _call(self, method: Any, *arguments: Any) -> Any:
        while True:
            try:
                answer = ray.get(method.remote(self._generation, *arguments))
            except ActorUnavailableError:
                time.sleep(_HEARTBEAT_SECONDS)
                continue
            except RayError:
                answer = None
            if not answer:
                self._leave()
            return answer

    def _leave(self) -> NoReturn:
        """End this process, since its generation or the driver has ended. Training may be deep in a collective."""
        # Ray tells the user of every worker that exits by itself, so let it do the killing if it can.
        threading.Thread(target=ray.kill, args=(self.actor,), daemon=True).start()
        time.sleep(_KILL_TIMEOUT)
        os._exit(1)

    def _heartbeat(self) -> Heartbeat:
        current = self.control.activity
        activity, since = current
        seconds = time.monotonic() - since
        stack = ""
        if seconds > _STACK_AFTER.get(activity, math.inf):
            stack = self._training_stack()
            compiling = activity in ("step", "warm-up") and any(compiler in stack for compiler in _COMPILERS)
            if compiling and self.control.activity is current:
                activity = "compile"
                self.control.enter(activity)
        return Heartbeat(activity, seconds, self.memory(), stack)

    def _training_stack(self) -> str:
        """The training thread's stack, without the frames of Ray and of the worker's entry."""
        # Documented, for all its underscore, and the only way to see another thread's stack.
        frame = sys._current_frames().get(self._training_thread)
        frames = traceback.format_stack(frame) if frame else []
        return "".join(itertools.dropwhile(lambda text: TRAINING_FOLDER not in text, frames))
