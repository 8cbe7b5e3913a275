"""Times a rank's own work in a step: the step's length, less the time spent waiting for other ranks.

Collectives give all ranks the same step time, so only own work shows which rank holds up the others.
"""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed import ProcessGroup, Work

_STEPS_REMEMBERED = 7
_FEWEST_STEPS = 3
_CUDA_INTERVAL = 2.0  # The least seconds between the starts of two measured steps,
_CUDA_INTERVAL_PER_WAIT = 0.02  # and for each wait in one, whose two events cost the host tens of microseconds.
# NCCL runs a blocking collective on the current stream, with no Work to wait for. No version of torch has all of these.
_COLLECTIVES = (
    *("allreduce", "broadcast", "barrier", "allgather", "_allgather_base", "all_gather_single"),
    *("alltoall_base", "all_to_all_single"),
)

_Method = tuple[type, str]


class WorkClock:
    """`seconds` is the median own work of the last measured steps, or 0.0 before the third. Any thread may read it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = 0.0
        self._recent: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._timer = (_CudaTimer(device, self._add) if device.type == "cuda" else _HostTimer(self._add)).step

    @contextmanager
    def step(self) -> Iterator[None]:
        """Run one training step in this block. One that raises is not counted."""
        with self._timer():
            yield

    def _add(self, seconds: float) -> None:
        self._recent.append(max(0.0, seconds))
        if len(self._recent) >= _FEWEST_STEPS:
            self.seconds = statistics.median(self._recent)


class _HostTimer:
    """For gloo, whose collectives block the training thread in `Work.wait`."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self._report = report
        self._thread = 0
        self._waited = 0.0
        self._wrappers = _Wrappers([(Work, "wait")], self._time)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        self._waited = 0.0
        began = time.perf_counter()
        with self._wrappers.installed():
            yield
        self._report(time.perf_counter() - began - self._waited)

    def _time(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter()
        result = original(*args, **kwargs)
        if threading.get_ident() == self._thread:
            self._waited += time.perf_counter() - began
        return result


class _CudaTimer:
    """For CUDA, where the compute stream waits and the host runs ahead. Events are read once they have completed."""

    def __init__(self, device: torch.device, report: Callable[[float], None]) -> None:
        self._device = device
        self._report = report
        self._due = 0.0
        self._stream: torch.cuda.Stream | None = None
        # A step's events lie at its start, before and after each wait, and at its end. So each pair spans own work.
        self._events: list[torch.cuda.Event] = []
        self._unread: deque[list[torch.cuda.Event]] = deque(maxlen=_STEPS_REMEMBERED)
        collectives = [(ProcessGroup, name) for name in _COLLECTIVES if name in vars(ProcessGroup)]
        # Stream.wait_stream ends in wait_event.
        self._wrappers = _Wrappers([(torch.cuda.Stream, "wait_event"), (Work, "wait"), *collectives], self._time)

    @contextmanager
    def step(self) -> Iterator[None]:
        began = time.monotonic()
        if began < self._due:
            yield
        else:
            self._stream = torch.cuda.current_stream(self._device)
            self._events = [self._record()]
            with self._wrappers.installed():
                yield
            self._unread.append([*self._events, self._record()])
            self._due = began + max(_CUDA_INTERVAL, _CUDA_INTERVAL_PER_WAIT * (len(self._events) // 2))
        while self._unread and self._unread[0][-1].query():
            events = self._unread.popleft()
            pairs = zip(events[::2], events[1::2], strict=True)
            self._report(sum(start.elapsed_time(end) for start, end in pairs) / 1000)

    def _time(self, original: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
        # Not by thread, as on the host: the backward pass has one of its own.
        waiting = owner if isinstance(owner, torch.cuda.Stream) else torch.cuda.current_stream(self._device)
        if waiting != self._stream:
            return original(owner, *args, **kwargs)
        before = self._record()
        result = original(owner, *args, **kwargs)
        self._events += (before, self._record())
        return result

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


class _Wrappers:
    """Sends calls of some methods through `around(original, *args)`, since torch has no hook for waiting."""

    def __init__(self, methods: list[_Method], around: Callable[..., Any]) -> None:
        self._around = around
        self._originals: dict[_Method, Any] = {}
        self._wrappers = {method: self._wrap(method) for method in methods}

    @contextmanager
    def installed(self) -> Iterator[None]:
        stored = {(owner, name): vars(owner)[name] for owner, name in self._wrappers}
        self._originals = {method: getattr(*method) for method in self._wrappers}
        try:
            for (owner, name), wrapper in self._wrappers.items():
                setattr(owner, name, wrapper)
            yield
        finally:
            for (owner, name), original in stored.items():
                setattr(owner, name, original)

    def _wrap(self, method: _Method) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._around(self._originals[method], *args, **kwargs)

        # Called from compiled code after a graph break, it would otherwise be compiled too.
        return torch.compiler.disable(call)
