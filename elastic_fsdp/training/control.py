"""A rank's view of the driver: orders come in on one thread, and the loop looks at them between steps."""

import threading
import time
from collections.abc import Callable
from typing import Literal

Activity = Literal["boot", "ready", "restore", "warm-up", "compile", "step", "evaluate", "save", "idle"]


class Control:
    def __init__(self, send: Callable[[object], None]) -> None:
        self.send = send
        self.halt = False  # Stop at the next step boundary at which no save is in flight.
        self.urgent = False  # Do not let a save in flight delay the halt.
        self.saves_ordered = 0
        self.settled: str | None = None  # The last directory that the driver has committed or given up.
        self.activity: tuple[Activity, float] = ("boot", time.monotonic())  # What the rank is doing, and since when.
        self._changed = threading.Condition()

    def enter(self, activity: Activity) -> None:
        self.activity = (activity, time.monotonic())
        self.refresh()

    def refresh(self) -> None:
        """Called where the rank can take orders, for a driver that has no thread of its own to send them on."""

    def order_halt(self, *, urgent: bool) -> None:
        self.halt = True
        self.urgent = self.urgent or urgent
        self.wake()

    def order_save(self) -> None:
        self.saves_ordered += 1
        self.wake()

    def settle(self, directory: str) -> None:
        self.settled = directory
        self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition: Callable[[], bool], timeout: float | None = None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, timeout)
