"""Getting a rank's state out of the process, to a snapshot, to storage or to both, while training goes on."""

import pickle
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch.distributed as dist

from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.checkpoint.io.writer import Staged, UploadCache, write
from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reports import Saved, Saving

SNAPSHOT_SHARE = 0.03

KeepSnapshot = Callable[[Staged, int, dict[str, float], float], None]
"""Takes the staged state, its step, its metrics and the seconds for which training was blocked."""


class Saver:
    """Snapshots and checkpoints share one staging buffer, so one of them is in flight at most."""

    def __init__(self, engine: Engine, storage: Storage, control: Control, *, paced: bool, on_cpu: bool) -> None:
        self.keep_snapshot: KeepSnapshot | None = None
        """None while there are to be no snapshots."""
        self._engine, self._storage, self._control = engine, storage, control
        self._paced, self._on_cpu = paced, on_cpu
        self._stager, self._cache = Stager(), UploadCache()
        self._background = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._snapshot: Future[None] | None = None
        self._upload: Future[None] | None = None
        self._cancel = threading.Event()
        self._directory: str | None = None
        self._began = 0.0
        self._saves_begun = 0
        self._metrics: dict[str, float] = {}
        # The first snapshot pays for the buffer and the connections; the zero keeps it from setting the pace.
        self._costs = deque([0.0], maxlen=5)
        self._next_snapshot = 0.0
        self._waited = 0.0

    @property
    def saving(self) -> bool:
        """A save lasts until the driver has committed it or given it up."""
        return self._directory != self._control.settled

    @property
    def save_ordered(self) -> bool:
        return self._control.saves_ordered > self._saves_begun

    @property
    def snapshot_due(self) -> bool:
        idle = self._snapshot is None or self._snapshot.done()
        return self._paced and self.keep_snapshot is not None and idle and time.monotonic() >= self._next_snapshot

    def note_step(self, metrics: dict[str, float]) -> None:
        self._metrics = metrics

    def before_update(self) -> None:
        began = time.monotonic()
        self._stager.wait()
        self._waited += time.monotonic() - began

    def begin(self, *, save: bool, snapshot: bool) -> None:
        """Stage the state and return. All ranks call this together."""
        began = time.monotonic()
        for job in (self._snapshot, self._upload):
            if job:
                job.result()
        state, step = self._engine.state(), self._engine.step
        keep = self.keep_snapshot if snapshot else None
        if not (save or keep):
            return
        self._waited = 0.0
        staged = self._stager.stage(state, dist.get_rank())
        blocked = time.monotonic() - began
        if keep:
            self._snapshot = self._background.submit(self._take_snapshot, keep, staged, step, self._metrics, blocked)
        if save:
            # An order may be on its way just now; rank 0 says whether this save answers it.
            shared = [(new_directory(step), self._control.saves_ordered)]
            dist.broadcast_object_list(shared, src=0)
            directory, self._saves_begun = shared[0]
            self._directory, self._began, self._cancel = directory, began, threading.Event()
            self._control.send(Saving(directory, step, self._metrics, time.monotonic() - began))
            self._upload = self._background.submit(self._write, staged, directory)

    def make_way(self) -> None:
        """Cancel the upload for the sake of a snapshot. With none to take, it is the quickest way to safety."""
        if self.keep_snapshot:
            self._cancel.set()

    def wait_for_snapshot(self) -> None:
        if self._snapshot:
            self._snapshot.result()

    def wait_until_saved(self, patience: float | None) -> None:
        """Wait for the save in flight, until it is `patience` seconds old or an urgent halt comes."""
        timeout = None if patience is None else max(0.0, self._began + patience - time.monotonic())
        self._control.wait_for(lambda: not self.saving or self._control.urgent, timeout)

    def save_when_told(self) -> None:
        """After the loop has ended: wait for the driver's next order to save, and begin that save."""
        self._control.wait_for(lambda: self.save_ordered and not self.saving)
        self.begin(save=True, snapshot=False)

    def _take_snapshot(
        self, keep: KeepSnapshot, staged: Staged, step: int, metrics: dict[str, float], blocked: float
    ) -> None:
        began = time.monotonic()
        keep(staged, step, metrics, blocked)
        sending = time.monotonic() - began
        # On a CPU, sending takes its time from training too. Beside a GPU it is merely given a rest.
        self._costs.append(blocked + self._waited + (sending if self._on_cpu else 0.0))
        self._next_snapshot = time.monotonic() + max(statistics.median_low(self._costs) / SNAPSHOT_SHARE, sending)

    def _write(self, staged: Staged, directory: str) -> None:
        try:
            receipt = write(staged, self._storage.child(directory), cancel=self._cancel, cache=self._cache)
            self._control.send(Saved(directory, pickle.dumps(receipt)))
        except Exception as error:
            retryable = self._cancel.is_set() or (isinstance(error, ElasticError) and error.retryable)
            cause = "it made way for an urgent halt" if self._cancel.is_set() else redact(str(error) or repr(error))
            self._control.send(Saved(directory, None, cause, retryable))
