"""Runs a function on a group of local processes, and turns an error, a crash or a hang into a sentence."""

import faulthandler
import linecache
import logging
import os
import pickle
import re
import signal
import string
import sysconfig
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from elastic_fsdp.distributed.memory import usage
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import redact
from elastic_fsdp.text import duration
from elastic_fsdp.tracebacks import user_frames, user_traceback

STARTING = "start-up"
_POLL_SECONDS = 0.1
_IDLE_LIMIT = 30.0  # Seconds in which no process computes, unless hang_timeout is set.
_IDLE_LIMIT_AT_START = 300.0  # A download computes little.
_BUSY_LIMIT = 60.0  # Seconds for a later step, or ten times the slowest phase if that is more.
_FIRST_BUSY_LIMIT = 900.0  # For the start, the first step and the first evaluation, which may compile.
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PACKAGE = Path(__file__).parents[1]


class Failure(Exception):
    """A group did not finish. The text goes on from a subject, such as "Training on 2 workers"."""


class OutOfMemory(Failure):
    """This machine is too small, which says nothing about the recipe."""


@dataclass(frozen=True)
class Line:
    """A process's line to the host."""

    connection: Connection

    def enter(self, phase: str) -> None:
        """Say what comes next, such as "step 3". It also shows that the process is not hung."""
        self.send("phase", phase)

    def notify(self, text: str) -> None:
        self.send("notice", redact(text))

    def send(self, kind: str, value: Any) -> None:
        self.connection.send_bytes(pickle.dumps((kind, value)))


@dataclass(frozen=True)
class Launcher:
    context: Any  # Of multiprocessing.
    directory: Path
    hang_timeout: float | None
    notify: Callable[[str], None]
    device_type: str = "cpu"
    threads: int = 1

    def run(self, world: int, function: Callable[..., Any], *args: Any) -> list[Any]:
        """What `function(line, *args)` returns on each of `world` ranks. Raises `Failure`."""
        scratch = Path(tempfile.mkdtemp(dir=self.directory))
        processes, connections = [], []
        try:
            for rank in range(world):
                ours, theirs = self.context.Pipe()
                setup = (Line(theirs), rank, world, scratch, self.device_type, self.threads, function, args)
                process = self.context.Process(target=_rank_main, args=setup)
                process.start()
                theirs.close()
                processes.append(process)
                connections.append(ours)
            return self._collect(processes, connections, scratch)
        finally:
            for process in processes:
                for member in _family(process.pid):
                    with suppress(psutil.Error):
                        member.kill()
                process.join()

    def _collect(self, processes: list[Any], connections: list[Connection], scratch: Path) -> list[Any]:
        results: dict[int, Any] = {}
        watch = _Watch([process.pid for process in processes], self.hang_timeout)
        while len(results) < len(processes):
            ready = wait(connections, _POLL_SECONDS)
            for rank, (process, connection) in enumerate(zip(processes, connections, strict=True)):
                kind, value = _receive(connection, connection in ready)
                if kind == "phase":
                    watch.enter(value)
                elif kind == "notice" and rank == 0:
                    self.notify(value)
                elif kind == "result":
                    results[rank] = value
                elif kind == "memory":
                    raise OutOfMemory(f"ran out of memory during {watch.phase}")
                elif kind == "error":
                    # A rank that dies makes the others' collectives fail, and may be seen after them.
                    wait([each.sentinel for each in processes], _POLL_SECONDS)
                    _raise_if_dead(processes, watch.phase, scratch)
                    raise Failure(f"{value[0]} during {watch.phase}{_on(rank, processes)}:\n{value[1]}")
                elif not process.is_alive():
                    _raise_if_dead(processes, watch.phase, scratch)
            if watch.memory_is_short():
                raise OutOfMemory(f"ran out of memory during {watch.phase}")
            if waited := watch.hung_for():
                raise Failure(
                    f"hung during {watch.phase}, for {duration(waited)}. If only some workers reach a collective, "
                    "such as a gather, let all of them call it; if it is only slow, raise hang_timeout."
                    + _stacks(processes, scratch)
                )
        return [results[rank] for rank in sorted(results)]


class _Watch:
    """Tells a hung group from a slow one: this machine may be far slower than those that will train."""

    def __init__(self, pids: list[int], hang_timeout: float | None) -> None:
        self.phase = STARTING
        self._pids = pids
        self._hang_timeout = hang_timeout
        self._seen = [STARTING]
        self._slowest = 0.0
        self._entered = self._last_busy = self._last_look = time.monotonic()
        self._cpu_seconds = 0.0
        used, total = usage()
        self._reserve = min(total // 20, (total - used) // 2)

    def enter(self, phase: str) -> None:
        if phase not in self._seen:  # Each rank reports it.
            now = time.monotonic()
            if self.phase != STARTING:
                self._slowest = max(self._slowest, now - self._entered)
            self._seen.append(phase)
            self.phase = phase
            self._entered = self._last_busy = now

    def memory_is_short(self) -> bool:
        used, total = usage()
        return total - used < self._reserve

    def hung_for(self) -> float:
        """The seconds spent in this phase if they are too many, and otherwise 0."""
        now = time.monotonic()
        if now - self._last_look > 0.5:
            if self._computed(now - self._last_look):
                self._last_busy = now
            self._last_look = now
        idle_limit = self._hang_timeout or _IDLE_LIMIT
        if self.phase == STARTING:
            idle_limit = max(idle_limit, _IDLE_LIMIT_AT_START)
        kinds = [phase.rstrip(string.digits) for phase in self._seen]
        first_of_its_kind = kinds.count(kinds[-1]) == 1
        busy_limit = max(_FIRST_BUSY_LIMIT if first_of_its_kind else _BUSY_LIMIT, idle_limit, 10 * self._slowest)
        hung = self._last_look - self._last_busy > idle_limit or now - self._entered > busy_limit
        return now - self._entered if hung else 0.0

    def _computed(self, seconds: float) -> bool:
        before, self._cpu_seconds = self._cpu_seconds, 0.0
        runnable = False
        for member in (member for pid in self._pids for member in _family(pid)):
            with suppress(psutil.Error):
                self._cpu_seconds += sum(member.cpu_times()[:2])
                runnable |= member.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return runnable or self._cpu_seconds - before > 0.25 * seconds


def _receive(connection: Connection, ready: bool) -> tuple[str, Any]:
    with suppress(EOFError, OSError):  # The process has gone.
        if ready:
            return pickle.loads(connection.recv_bytes())
    return "", None


def _family(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def _on(rank: int, processes: list[Any]) -> str:
    return f", on rank {rank}" if len(processes) > 1 else ""


def _raise_if_dead(processes: list[Any], phase: str, scratch: Path) -> None:
    for rank, process in enumerate(processes):
        if (code := process.exitcode) is not None:
            how = f"status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
            raise Failure(f"ended with {how} during {phase}{_on(rank, processes)}.{_stacks(processes, scratch)}")


def _stacks(processes: list[Any], scratch: Path) -> str:
    """Where each rank is in the user's code, or was when it crashed."""
    files = [scratch / f"stack-{rank}" for rank in range(len(processes))]
    asked = [(process, file) for process, file in zip(processes, files, strict=True) if file.exists()]
    asked = [(process, file) for process, file in asked if process.is_alive()]
    for process, _ in asked:
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGUSR1)
    for _ in range(20):
        answered = all(file.stat().st_size for _, file in asked)
        time.sleep(_POLL_SECONDS)
        if answered:
            break
    ours = (f"{_PACKAGE}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}", "<string>", "<frozen ")
    text = ""
    for rank, file in enumerate(files):
        # The main thread comes last.
        dump = file.read_text(errors="replace").rpartition("most recent call first")[2] if file.exists() else ""
        frames = [frame for frame in _FRAME.findall(dump) if not (frame[0].startswith(ours) or _is_stdlib(frame[0]))]
        text += f"\nRank {rank} was at:" if frames else f"\nRank {rank} was not seen in your code."
        for path, number, name in reversed(frames):
            source = linecache.getline(path, int(number)).strip()
            text += f'\n  File "{path}", line {number}, in {name}' + (f"\n    {source}" if source else "")
    return text


def is_library(path: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_users(path: str) -> bool:
    return bool(path) and not (is_library(path) or _is_stdlib(path) or Path(path).is_relative_to(_PACKAGE))


def _is_stdlib(path: str) -> bool:
    return path.startswith(sysconfig.get_path("stdlib")) and not is_library(path)


def _last_frames(error: BaseException) -> str:
    """For an error outside the user's code, such as in the backward pass."""
    return redact("".join(traceback.format_exception(error, limit=-4, chain=False)).rstrip())


class _Warnings(logging.Handler):
    def __init__(self, line: Line) -> None:
        super().__init__(logging.WARNING)
        self._line = line
        self._pid = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:  # A loader's forks hand theirs on.
            self._line.notify(record.getMessage())


def _rank_main(
    line: Line,
    rank: int,
    world: int,
    scratch: Path,
    device_type: str,
    threads: int,
    function: Callable[..., Any],
    args: tuple[Any, ...],
) -> None:
    stack = os.open(scratch / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stack)
    faulthandler.register(signal.SIGUSR1, stack)
    logging.getLogger("elastic_fsdp").addHandler(_Warnings(line))
    # What torchrun sets, for the libraries that a recipe uses.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(NODE_RANK="0", ACCELERATE_TORCH_DEVICE="cpu" if device_type == "cpu" else f"cuda:{rank}")
    try:
        torch.set_num_threads(threads)
        backend = "gloo" if device_type == "cpu" else "cpu:gloo,cuda:nccl"
        store = f"file://{scratch}/store"
        dist.init_process_group(backend, store, timedelta(hours=1), world_size=world, rank=rank)
        line.send("result", function(line, *args))
    except BaseException as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            line.send("memory", None)
        elif isinstance(error, ElasticError):
            line.send("error", ("was refused", user_traceback(error) if user_frames(error) else redact(str(error))))
        else:
            line.send("error", ("failed", user_traceback(error) if user_frames(error) else _last_frames(error)))
    # Leaving now would close the sockets under ranks that are still in a collective.
    line.connection.poll(None)
