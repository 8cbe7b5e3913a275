"""Getting a rank's state out of the process, to a snapshot, to storage or to both, while training goes on."""

import pickle
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch.distributed as dist

from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.checkpoint.io.writer import Staged, UploadCache, write
from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.distributed.mesh import global_rank
from elastic_fsdp.errors import ElasticError, StorageError, StorageUnavailable
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reports import Saved, Saving
from elastic_fsdp.training.save_policy import SAVE_TIMEOUT, Votes

SNAPSHOT_SHARE = 0.03  # Of the training time.
_VOTE_SECONDS = 1.0

# Takes the staged state, its step, its metrics and the seconds for which training was blocked.
KeepSnapshot = Callable[[Staged, int, dict[str, float], float], None]


class Saver:
    """Stages the state, and writes it in the background. There is one buffer, so one state is in flight at most."""

    def __init__(self, engine: Engine, storage: Storage, control: Control, *, paced: bool, on_cpu: bool) -> None:
        self.keep_snapshot: KeepSnapshot | None = None  # None while there are to be no snapshots.
        self.metrics: dict[str, float] = {}  # Those of the last step.
        self.last_save = 0
        self._engine = engine
        self._storage = storage
        self._control = control
        self._paced = paced
        self._on_cpu = on_cpu
        self._stager = Stager()
        self._cache = UploadCache()
        self._background = ThreadPoolExecutor(1, thread_name_prefix="save")
        self._snapshot: Future[None] | None = None
        self._upload: Future[None] | None = None
        self._cancel = threading.Event()
        self._directory: str | None = None
        self._save_began = 0.0
        self._orders_answered = 0
        # The first snapshot pays for the buffer and the connections; the zero keeps it from setting the pace.
        self._snapshot_costs = deque([0.0], maxlen=5)
        self._next_snapshot = 0.0
        self._waited = 0.0

    @property
    def saving(self) -> bool:
        """True from the start of a save until the driver has committed it or given it up."""
        return self._directory != self._control.settled

    @property
    def _save_ordered(self) -> bool:
        return self._control.saves_ordered > self._orders_answered

    def vote(self) -> Votes:
        self._control.refresh()
        now = time.monotonic()
        saving = self.saving
        can_snapshot = self.keep_snapshot is not None and (self._snapshot is None or self._snapshot.done())
        return Votes(
            halt=self._control.halt and (self._control.urgent or not saving),
            save_ordered=self._save_ordered,
            snapshot_due=self._paced and can_snapshot and now >= self._next_snapshot,
            saving=saving,
            save_overdue=now - self._save_began >= SAVE_TIMEOUT,
        )

    def before_update(self) -> None:
        """Wait until the state has been copied off the device."""
        began = time.monotonic()
        self._stager.wait()
        self._waited += time.monotonic() - began

    def begin(self, *, save: bool, snapshot: bool) -> None:
        """Stage the state and return. All ranks call this together."""
        began = time.monotonic()
        for job in (self._snapshot, self._upload):
            if job:
                job.result()
        state = self._engine.state()
        step = self._engine.step
        keep = self.keep_snapshot if snapshot else None
        if not (save or keep):
            return
        self._waited = 0.0
        staged = self._stager.stage(state, global_rank())
        blocked = time.monotonic() - began
        if keep:
            self._snapshot = self._background.submit(self._take_snapshot, keep, staged, step, self.metrics, blocked)
        if save:
            # An order may be on its way just now; rank 0 says whether this save answers it.
            shared = [(new_directory(step), self._control.saves_ordered)]
            dist.broadcast_object_list(shared, src=0)
            directory, self._orders_answered = shared[0]
            self._directory = directory
            self.last_save = step
            self._save_began = began
            self._cancel = threading.Event()
            self._write_staged = partial(self._write, staged, directory)
            self._control.send(Saving(directory, step, self.metrics, time.monotonic() - began))
            self.upload()

    def upload(self) -> None:
        """Write the last save's shards. The driver has that repeated where a step to keep failed to get through."""
        self._upload = self._background.submit(self._write_staged)

    def make_way_for_snapshot(self) -> None:
        """Cancel the upload, unless there are no snapshots: it is then the quickest way to safety."""
        if self.keep_snapshot:
            self._cancel.set()

    def wait_for_snapshot(self) -> None:
        if self._snapshot:
            self._snapshot.result()

    def wait_for_upload(self) -> None:
        if self._upload:
            self._upload.result()

    def wait_for_save(self) -> None:
        """Return once the save in flight is settled, an urgent halt has come, or it is time to vote again."""
        self._control.wait_for(lambda: not self.saving or self._control.urgent, _VOTE_SECONDS)

    def save_when_told(self) -> None:
        """After the loop has ended: wait for the driver's next order to save, and begin that save."""
        self._control.wait_for(lambda: self._save_ordered and not self.saving)
        self.begin(save=True, snapshot=False)

    def close(self) -> None:
        """Cancel the upload, and end the thread."""
        self._cancel.set()
        self._background.shutdown()

    def _take_snapshot(
        self, keep: KeepSnapshot, staged: Staged, step: int, metrics: dict[str, float], blocked: float
    ) -> None:
        began = time.monotonic()
        keep(staged, step, metrics, blocked)
        sending = time.monotonic() - began
        # On a CPU, sending takes its time from training too. Beside a GPU it is merely given a rest.
        self._snapshot_costs.append(blocked + self._waited + (sending if self._on_cpu else 0.0))
        pause = statistics.median_low(self._snapshot_costs) / SNAPSHOT_SHARE
        self._next_snapshot = time.monotonic() + max(pause, sending)

    def _write(self, staged: Staged, directory: str) -> None:
        try:
            receipt = write(staged, self._storage.child(directory), cancel=self._cancel, cache=self._cache)
        except Exception as error:
            self._control.send(Saved(directory, None, self._explain(error)))
        else:
            self._control.send(Saved(directory, pickle.dumps(receipt)))

    def _explain(self, error: Exception) -> StorageError:
        if self._cancel.is_set():
            return StorageUnavailable("it made way for an urgent halt")
        kind = StorageUnavailable if isinstance(error, ElasticError) and error.retryable else StorageError
        return kind(redact(str(error) or repr(error)))
