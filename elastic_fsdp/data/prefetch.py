"""Fetches batches ahead of their use, in the forked processes of a torch DataLoader.

A DataLoader passes tensors through /dev/shm, which containers keep small, and its queue is slow for large messages.
So it only schedules the work here. Each result is pickled into one of a few nameless files, which are used in turn.
"""

import ctypes
import functools
import gc
import io
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import cycle, pairwise
from multiprocessing.pool import AsyncResult, ThreadPool
from multiprocessing.util import Finalize
from typing import IO, Any

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from elastic_fsdp.errors import DataError, ElasticError, RecipeError

_PREFETCH_FACTOR = 4  # Results in flight for each process.
_POLL_SECONDS = 0.1  # How soon a dead process is noticed.
_MAX_RECORD = 2048  # Bytes. Every system takes a datagram of this size.
_PR_SET_PDEATHSIG = 1  # From linux/prctl.h.
_log = logging.getLogger("elastic_fsdp")


class PrefetchDied(DataError):
    """A prefetch process ended without being asked to."""

    retryable = True


class Prefetcher:
    """An ordered `map` of one function, in `processes` forks that start at once."""

    def __init__(self, function: Callable[[Any], Any], processes: int) -> None:
        # One more than are in flight, since a DataLoader starts the next task before it returns a result.
        self._files = [_nameless_file() for _ in range(_PREFETCH_FACTOR * processes + 1)]
        self._log_in, self._log_out = socket.socketpair(type=socket.SOCK_DGRAM)
        self._log_in.setblocking(False)
        self._log_out.setblocking(True)  # Whatever default timeout the user has set.
        self._items = _Items()
        self._loader = DataLoader(
            self._items,
            sampler=self._items,
            batch_size=None,
            collate_fn=functools.partial(_run_task, function, self._files),
            num_workers=processes,
            prefetch_factor=_PREFETCH_FACTOR,
            persistent_workers=True,
            multiprocessing_context="fork",  # Starts in milliseconds, and the dataset need not be picklable.
            worker_init_fn=functools.partial(_prepare_process, os.getpid(), self._log_out),
            generator=torch.Generator(),  # Or it would draw a seed from the global one, which training uses.
        )
        if sys.platform == "linux":
            # glibc keeps what an earlier generation's model has freed. The forks would inherit it, and each page would
            # then be copied as the next model writes to it, so that the node held both.
            ctypes.CDLL(None).malloc_trim(0)
        # Only this thread iterates the DataLoader. Linux kills the forks when the thread that made them ends.
        self._thread = ThreadPool(1)
        try:
            self._iterator: Any = self._thread.apply(iter, [self._loader])
        except OSError as error:
            raise _died(f"could not be started ({error})") from None
        self._processes = self._iterator._workers  # Nothing public tells how a process ended, or kills a busy one.
        # At exit, multiprocessing would send the forks SIGTERM, which they ignore, and then wait for them.
        self._kill = Finalize(None, _kill, [self._processes], exitpriority=0)

    def map(self, tasks: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        """Start on `tasks` now: pairs of a process's number and an argument.

        The result must not be read beyond the last task, nor that of an earlier call again.
        """
        return self._results(self._thread.apply_async(self._read_first, [tasks]))

    def close(self) -> None:
        if self._kill.still_active():
            self._kill()
            self._thread.apply_async(self._release)
            self._thread.close()

    def _results(self, pending: AsyncResult) -> Iterator[Any]:
        while True:
            errors, value = self._wait(pending)
            pending = self._thread.apply_async(self._read_next)
            for error, cause in pairwise(errors):
                # The driver retries by the causes, which pickling drops. The error's note already shows them.
                error.__context__, error.__suppress_context__ = cause, True
            if errors:
                raise errors[0]
            yield value

    def _wait(self, pending: AsyncResult) -> Any:
        while True:
            pending.wait(_POLL_SECONDS)
            ready = pending.ready()
            self._log_records()  # Also while a task is slow, since it may be saying why.
            for process in self._processes:
                # Where SIGCHLD is ignored, a process vanishes without an exit code.
                if process.exitcode is not None or not psutil.pid_exists(process.pid):
                    raise _died(_describe_exit(process.exitcode))
            if ready:
                return pending.get()

    def _log_records(self) -> None:
        with suppress(OSError):  # None is left, or the socket is closed.
            while record := self._log_in.recv(_MAX_RECORD):
                _log.log(record[0], "%s", record[1:].decode(errors="replace"))

    def _read_first(self, tasks: Iterable[Any]) -> Any:
        self._items.items = _in_turn(tasks, len(self._processes), len(self._files))
        self._iterator = iter(self._loader)
        return self._read_next()

    def _read_next(self) -> Any:
        while (number := next(self._iterator)) is None:
            pass
        with _reopen(self._files[number], "rb") as file:
            return _load(file)

    def _release(self) -> None:
        # On the thread, because it may still be reading a file, and because the iterator's finalizer waits for a
        # lock that a killed process may have held.
        for file in self._files:
            file.close()
        self._log_in.close()
        self._log_out.close()
        del self._loader, self._iterator


class _Items(Dataset):
    """A DataLoader's sampler and dataset in one: each iteration hands the present `items` to its `collate_fn`."""

    items: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)

    def __getitem__(self, item: Any) -> Any:
        return item


def _in_turn(tasks: Iterable[tuple[int, Any]], processes: int, files: int) -> Iterator[tuple[int, Any] | None]:
    """A DataLoader gives items to its processes in turn, from the first. None passes one over."""
    turn = 0
    for number, (process, task) in zip(cycle(range(files)), tasks):
        yield from [None] * ((process - turn) % processes)
        yield number, task
        turn = process + 1


def _run_task(function: Callable[[Any], Any], files: list[IO[bytes]], item: tuple[int, Any] | None) -> int | None:
    """What the forks run: an item is a file's number and a task, whose reply is written to that file."""
    if item is None:
        return None
    number, task = item

    def reply(errors: list[BaseException], value: Any) -> None:
        with _reopen(files[number], "wb") as file:
            _dump((errors, value), file)

    try:
        reply([], function(task))
    except BaseException as error:
        reply([_picklable_copy(each) for each in with_causes(error)], None)
    return number


class _ToWorker(logging.Handler):
    """The worker logs a fork's records, since its handlers may need threads and sockets that a fork lacks."""

    def __init__(self, records: socket.socket) -> None:
        super().__init__()
        self._records = records

    def emit(self, record: logging.LogRecord) -> None:
        self._records.send((bytes([record.levelno]) + record.getMessage().encode(errors="replace"))[:_MAX_RECORD])


def _prepare_process(parent: int, records: socket.socket, _: int) -> None:
    _log.handlers = [_ToWorker(records)]
    _log.propagate = False
    gc.freeze()  # Collecting the parent's objects would copy their pages and run their finalizers.
    # A fork holds copies of the worker's sockets, so one that lived on would hide the worker's death.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
    # A signal to the whole process group asks the worker for a last step and a save, which need data.
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    multiprocessing.current_process().daemon = False  # Or the dataset could start no processes of its own.
    # Where get_worker_info() is set, default_collate builds the batch in /dev/shm. Nothing public turns that off.
    torch.utils.data._utils.worker._worker_info = None


def _kill(processes: list[multiprocessing.Process]) -> None:
    for process in processes:
        process.kill()
        process.join()


def _nameless_file() -> IO[bytes]:
    """Open a file that goes with its last process. On Linux it is in memory."""
    return open(os.memfd_create("batch"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()


def _reopen(file: IO[bytes], mode: str) -> IO[bytes]:
    """Open `file` again at its start, with a new buffer, since other processes have used it meanwhile."""
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return open(file.fileno(), mode, closefd=False)


def _died(how: str) -> PrefetchDied:
    return PrefetchDied(
        f"a process that prefetches data {how}. If the node ran out of memory, lower loaders; "
        "with loaders=0 the worker fetches its own data"
    )


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "ended"
    return f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"


def with_causes(error: BaseException | None) -> list[BaseException]:
    """An error, and the errors that led to it."""
    chain: dict[int, BaseException] = {}
    while error is not None and id(error) not in chain:
        chain[id(error)] = error
        error = error.__cause__ or error.__context__
    return list(chain.values())


def _picklable_copy(error: BaseException) -> BaseException:
    """Return a copy of `error` that survives pickling, with its traceback as a note."""
    if isinstance(error, ElasticError):
        return error
    file = io.BytesIO()
    try:
        _dump(error, file)
        copy = _load(io.BytesIO(file.getvalue()))
    except Exception:
        copy = None
    # A class defined inside a function may not exist in the parent.
    if not isinstance(copy, Exception) or str(copy) != str(error) or "<locals>" in type(error).__qualname__:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.__notes__ = [f"It was raised in a prefetch process:\n{''.join(traceback.format_exception(error)).rstrip()}"]
    return copy


def _dump(value: Any, file: IO[bytes]) -> None:
    """Pickle `value`, with the bytes of its tensors and arrays after it, which spares them a copy."""
    body = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(body, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append).dump(value)
    except Exception as error:
        raise RecipeError(
            f"a batch cannot be sent from the process that fetched it ({error}); "
            "make collate return tensors and plain values, or set loaders=0"
        ) from None
    pickle.dump((body.getvalue(), [buffer.raw().nbytes for buffer in buffers]), file)
    file.writelines(buffer.raw() for buffer in buffers)


def _load(file: Any) -> Any:
    body, sizes = pickle.load(file)
    # Torch aligns the memory that it allocates, and alignment can change the last bits of a sum.
    buffers = [torch.empty(size, dtype=torch.uint8, device="cpu").numpy() for size in sizes]
    for buffer in buffers:
        file.readinto(buffer)
    return pickle.loads(body, buffers=buffers)


class _Pickler(pickle.Pickler):
    """Pickles a tensor as its own bytes alone, and a class that cannot be imported by its address."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            # A view is cut loose from its base, and a layout such as channels_last is kept.
            dense = value if value.is_contiguous() else value.clone()
            data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
            return _rebuild_tensor, (pickle.PickleBuffer(data), dense.dtype, dense.shape, dense.stride())
        if isinstance(value, type) and not _is_importable(value):
            return _inherited_class, (id(value), value.__qualname__)
        return NotImplemented


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not special and tensor.numel() > 0


def _rebuild_tensor(data: Any, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(data).view(dtype).as_strided(shape, stride)


def _is_importable(cls: type) -> bool:
    found: Any = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is cls


@functools.cache
def _inherited_class(address: int, name: str) -> type:
    """Find a class with no importable name, such as a recipe file's, by the address it had at the fork."""
    pending: list[type] = [object]
    while pending:
        cls = pending.pop()
        if id(cls) == address and cls.__qualname__ == name:
            return cls
        pending += type.__subclasses__(cls)
    raise RecipeError(
        f"a batch holds a {name}, whose class is made anew while the batch is fetched; "
        "define the class outside __getitem__ and collate, or set loaders=0"
    )
