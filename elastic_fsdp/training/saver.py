"""Getting a rank's state out of the process: one copy, into memory that its slot lends. The slot does the rest.

Frozen weights are copied once, into a part of their own that the later snapshots name.
"""

import secrets
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from elastic_fsdp.checkpoint.format.manifest import Key, State
from elastic_fsdp.checkpoint.io.buffers import Buffer, Part
from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.distributed.mesh import global_rank
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.frozen.choice import FrozenChoice
from elastic_fsdp.training.reports import Snapshotted
from elastic_fsdp.training.save_policy import Votes, cast_votes

SNAPSHOT_SHARE = 0.03  # Of the training time.
_SLOTS_WORK = 3  # Hashing a part and copying it to another node take about this many times as long as hashing.
_REST = 2  # The slots and the network rest this many times as long as they took for a snapshot.
_VOTE_SECONDS = 1.0

_Copied = tuple[Part, Callable[[], None]]  # The function waits for the device.


class Keeper(Protocol):
    """A rank's slot."""

    def lend(self, nbytes: int, frozen: bool = False) -> Buffer:
        """A buffer for the next snapshot or for frozen weights, in the place of any such that is still lent."""

    def keep_frozen(self, name: str, part: Part) -> None:
        """The buffer for frozen weights is filled. It is kept under that name until a part names other ones."""

    def keep(self, step: int, part: Part, *, final: bool = False) -> str | None:
        """Hand the buffer back, filled. Returns the reason if the node has no room for another."""


class Saver:
    """`frozen` has the keys of the frozen weights that the restored state had kept apart."""

    def __init__(
        self,
        engine: Engine,
        keeper: Keeper,
        control: Control,
        *,
        paced: bool,
        on_cpu: bool,
        frozen: Collection[Key] = (),
    ) -> None:
        self.last_save = engine.step
        self._engine = engine
        self._keeper = keeper
        self._control = control
        self._paced = paced
        self._on_cpu = on_cpu
        self._stager = Stager()
        self._frozen = FrozenChoice(engine.sharded.parameters, frozen)
        self._frozen_stager = Stager()
        self._frozen_name: str | None = None  # Of the part that the slot has of the weights that are chosen now.
        self._frozen_nbytes: int | None = None  # Before the first snapshot.
        self._frozen_borrowed: Future[Buffer] | None = None
        self._background = ThreadPoolExecutor(1, thread_name_prefix="snapshot")
        self._last: Snapshotted | None = None
        self._nbytes: int | None = None
        self._handing_back: Future[None] | None = None
        self._borrowed: Future[Buffer] | None = None
        self._save_began = time.monotonic()
        # The first snapshot is the slowest; the zero keeps it from setting the pace.
        self._snapshot_costs = deque([0.0], maxlen=5)
        self._next_snapshot = 0.0
        self._handed_back_at = 0.0
        self._waited = 0.0
        self._snapshots_were_on = False

    @property
    def _answered(self) -> bool:
        """Whether the driver's permit takes the last snapshot into account."""
        return self._control.permit.after == (self._last.step if self._last else None)

    @property
    def _has_room(self) -> bool:
        return self._answered and self._control.permit.room

    @property
    def _saving(self) -> bool:
        return (not self._answered and self._last is not None and self._last.save) or self._control.permit.saving

    def vote(self) -> Votes:
        control = self._control
        control.refresh()
        if self._handing_back and self._handing_back.done():
            self._handing_back.result()
        now = time.monotonic()
        room, saving = self._has_room, self._saving
        if room and self._nbytes is not None and self._borrowed is None and control.permit.snapshots:
            if self._frozen_nbytes is not None and self._frozen_borrowed is None:
                self._frozen_borrowed = self._background.submit(self._borrow_ahead, self._frozen_nbytes, frozen=True)
            self._borrowed = self._background.submit(self._borrow_ahead, self._nbytes)
            if self._last:
                rest = _REST * (control.settled_at - self._handed_back_at)
                self._next_snapshot = max(self._next_snapshot, control.settled_at + rest)
        if self._snapshots_were_on and not control.permit.snapshots:  # The slot's memory is free only once unmapped.
            self._stager.let_go()
            self._borrowed = None
        self._snapshots_were_on = control.permit.snapshots
        has_buffer = self._borrowed is not None and self._borrowed.done()
        due = self._paced and has_buffer and now >= self._next_snapshot
        return cast_votes(control, room=room, saving=saving, due=due, save_age=now - self._save_began)

    def measure(self) -> None:
        """Find the state's size, so that the first buffer too is made ready beside training. It is collective."""
        if self._paced and self._nbytes is None:
            state = self._engine.state()
            if frozen := self._choose_frozen(state):
                self._frozen_nbytes = self._frozen_stager.size(frozen, global_rank())
            self._nbytes = self._stager.size(state, global_rank())
            self._frozen.seal()

    def before_update(self) -> None:
        """Wait until the state has been copied off the device."""
        began = time.monotonic()
        self._stager.wait()
        self._frozen_stager.wait()
        self._waited += time.monotonic() - began

    def snapshot(self, metrics: dict[str, float], *, save: bool, last: bool, final: bool = False) -> None:
        """Copy the state and return. All ranks call this together."""
        began = time.monotonic()
        self.wait_for_slot()
        self._control.wait_for(lambda: self._has_room)
        self._waited = 0.0
        state = self._engine.state()
        weights = self._choose_frozen(state, save=save, thorough=save or last)
        part, ready = self._stager.stage_into(self._borrow, state, global_rank())
        frozen = self._copy_frozen(weights) if weights and self._frozen_name is None else None
        self._frozen_nbytes = self._frozen_borrowed = None
        self._frozen.seal()
        part = replace(part, frozen=self._frozen_name)
        self._last = Snapshotted(self._engine.step, metrics, time.monotonic() - began, save, last, final=final)
        self._handing_back = self._background.submit(self._hand_back, (part, ready), frozen, self._last)
        if save:
            self.last_save = self._engine.step
            self._save_began = began

    def wait_for_slot(self) -> None:
        if self._handing_back:
            self._handing_back.result()

    def wait_for_save(self) -> None:
        """Return once the save in flight is settled, an urgent halt has come, or it is time to vote again."""
        self._control.wait_for(lambda: not self._saving or self._control.urgent, _VOTE_SECONDS)

    def close(self) -> None:
        """Finish handing back the last snapshot, and end the thread."""
        self._background.shutdown()

    def _choose_frozen(self, state: State, *, save: bool = False, thorough: bool = False) -> State:
        """The weights that the next part leaves out."""
        self._frozen.update(state, save=save, thorough=thorough)
        if self._frozen.fingerprints != self._stager.frozen:
            self._stager.frozen = self._frozen.fingerprints
            for borrowed in filter(None, (self._borrowed, self._frozen_borrowed)):
                borrowed.result()  # Its size is wrong now. The next loan must follow it, to take its place.
            if self._frozen_name or self._frozen_borrowed:
                self._keeper.lend(0, frozen=True)  # The slot may free the old ones, before any buffer grows.
            self._frozen_name = self._borrowed = self._frozen_borrowed = None
        return {key: state[key] for key in self._frozen.fingerprints}

    def _copy_frozen(self, weights: State) -> _Copied:
        def borrow(nbytes: int) -> Buffer:
            return self._frozen_borrowed.result() if self._frozen_borrowed else self._keeper.lend(nbytes, frozen=True)

        copied = self._frozen_stager.stage_into(borrow, weights, global_rank())
        self._frozen_stager.let_go()
        self._frozen_name = secrets.token_hex(8)
        return copied

    def _borrow_ahead(self, nbytes: int, *, frozen: bool = False) -> Buffer:
        buffer = self._keeper.lend(nbytes, frozen=True) if frozen else self._keeper.lend(nbytes)
        self._stager.pin(buffer)
        return buffer

    def _borrow(self, nbytes: int) -> Buffer:
        borrowed = self._borrowed.result() if self._borrowed else None
        self._borrowed = None
        self._nbytes = nbytes
        return borrowed if borrowed and len(borrowed.memory) >= nbytes else self._keeper.lend(nbytes)

    def _hand_back(self, copied: _Copied, frozen: _Copied | None, report: Snapshotted) -> None:
        part, ready = copied
        if frozen and part.frozen:
            frozen[1]()
            self._keeper.keep_frozen(part.frozen, frozen[0])
        began = self._handed_back_at = time.monotonic()
        ready()
        no_room = self._keeper.keep(report.step, part, final=report.final)
        hashing = time.monotonic() - began
        # On a CPU, the slots' hashing and copying take their time from training too.
        self._snapshot_costs.append(report.blocked + self._waited + (_SLOTS_WORK * hashing if self._on_cpu else 0.0))
        self._next_snapshot = time.monotonic() + statistics.median_low(self._snapshot_costs) / SNAPSHOT_SHARE
        self._control.send(replace(report, no_room=no_room))
