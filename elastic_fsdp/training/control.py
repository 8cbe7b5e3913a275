"""A rank's view of the driver: orders come in on one thread, and the loop looks at them between steps."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Activity = Literal["boot", "ready", "restore", "warm-up", "compile", "step", "evaluate", "save", "profile", "idle"]


class GenerationEnded(BaseException):
    """Unwinds a rank that has been told to leave. The user's code must not be able to catch it by accident."""


@dataclass(frozen=True)
class Permit:
    """What the driver allows, once it has dealt with the rank's snapshots up to the one of step `after`."""

    after: int | None = None  # None before the generation's first.
    room: bool = False  # The slot has a buffer for one more.
    saving: bool = False  # A checkpoint is on its way to storage.
    snapshots: bool = True  # Otherwise the state is copied only to be saved.
    copying: bool = False  # The last snapshot is on its way to other nodes.
    save: bool = False  # The driver wants a checkpoint.


class Control:
    def __init__(self, send: Callable[[object], None]) -> None:
        self.send = send
        self.halt = False  # Stop at the next step boundary at which there is room for a snapshot.
        self.urgent = False  # Stop at the very next one, and wait for room there.
        self.ended = False
        self.steps_to_profile = 0
        self.permit = Permit()
        self.settled_at = 0.0  # When the slots were done with the last snapshot, once they are.
        self.activity: tuple[Activity, float] = ("boot", time.monotonic())  # What the rank is doing, and since when.
        self.own_work: Callable[[], float] = lambda: 0.0  # Seconds of a step, less the waiting for other ranks.
        self._changed = threading.Condition()

    def enter(self, activity: Activity) -> None:
        self.note(activity)
        self.refresh()

    def note(self, activity: Activity) -> None:
        """`enter`, where the rank cannot take orders."""
        self.activity = (activity, time.monotonic())

    def refresh(self) -> None:
        """Called where the rank can take orders."""
        if self.ended:
            raise GenerationEnded

    def order_halt(self, *, urgent: bool) -> None:
        self.halt = True
        self.urgent = self.urgent or urgent
        self.wake()

    def allow(self, permit: Permit) -> None:
        if (permit.after, permit.copying) != (self.permit.after, self.permit.copying):
            self.settled_at = time.monotonic()
        self.permit = permit
        self.wake()

    def end(self) -> None:
        self.ended = True
        self.wake()

    def wait_until_ended(self) -> None:
        self.note("idle")
        with self._changed:
            self._changed.wait_for(lambda: self.ended)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.ended or condition(), timeout)
        self.refresh()
