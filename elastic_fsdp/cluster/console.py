"""Keeps Ray's output away from the user, and brings what the recipe prints and logs to the driver instead."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from traceback import walk_stack
from typing import Any, TextIO

from elastic_fsdp.cluster.messages import Output
from elastic_fsdp.training.reports import Notice


class _Tee:
    def __init__(self, stream: TextIO, send: Callable[[object], None]) -> None:
        self._stream = stream
        self._send = send
        self._unfinished = ""
        self._pid = os.getpid()

    def write(self, text: str) -> int:
        # A forked loader process has no link, so what it prints reaches Ray's log files alone.
        if os.getpid() == self._pid:
            *lines, rest = (self._unfinished + text).split("\n")
            self._unfinished = rest.rpartition("\r")[2]
            if lines:
                self._send(Output(tuple(line.rstrip("\r").rpartition("\r")[2] for line in lines)))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _WithoutRay:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # Ray holds back a message that repeats, and prints it on the thread that disconnects.
        held_back = any(frame.f_code.co_name == "print_worker_logs" for frame, _ in walk_stack(sys._getframe()))
        if threading.current_thread().name != "ray_listen_error_messages" and not held_back:
            return self._stream.write(text)
        if text.strip():
            logging.getLogger("elastic_fsdp.ray").debug("%s", text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def without_ray_chatter() -> Iterator[None]:
    """Turn Ray's paragraphs about dead workers and nodes, which the driver reports in a line, into debug logs.

    No setting turns them off, so they are told apart by the thread that prints them.
    """
    with redirect_stdout(_WithoutRay(sys.stdout)):
        yield


class _Notices(logging.Handler):
    """Hands the package's own warnings to `notify`."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._notify = notify

    def emit(self, record: logging.LogRecord) -> None:
        self._notify(record.getMessage())


@contextmanager
def notices_to(notify: Callable[[str], None]) -> Iterator[None]:
    logger, handler = logging.getLogger("elastic_fsdp"), _Notices(notify)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def forward_output(send: Callable[[object], None], *, printed: bool) -> None:
    logger = logging.getLogger("elastic_fsdp")
    logger.addHandler(_Notices(lambda text: send(Notice(text))))
    logger.propagate = False
    if printed:
        sys.stdout, sys.stderr = _Tee(sys.stdout, send), _Tee(sys.stderr, send)
