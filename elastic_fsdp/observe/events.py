"""Events, and the bus that hands each one to whoever listens."""

import copy
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from elastic_fsdp.storage import redact


@dataclass(frozen=True)
class Event:
    """Something that happened in a run. docs/monitoring.md lists the kinds and their data."""

    kind: str
    time: float
    """Seconds since 1970, by the driver's clock."""
    message: str = ""
    """The line that the user is shown, if any."""
    data: Mapping[str, Any] = field(default_factory=dict)


Listener = Callable[[Event], None]

MEDIA = {"text": "texts", "image": "png"}  # The kinds that training code logs, with the field that has their content.


def media_bytes(event: Event) -> int:
    """About how much memory the text or image in an event takes."""
    if event.kind == "text":
        return sum(map(sys.getsizeof, event.data.get("texts", ())))
    return len(event.data.get("png", b"")) if event.kind == "image" else 0


class EventBus:
    def __init__(self, *listeners: Listener) -> None:
        self.listeners = list(listeners)
        self._notices: set[str] = set()
        self._before_start: list[Event] = []
        self._started = False
        self._lock = threading.RLock()

    def attach(self, listener: Listener) -> None:
        """Add a listener that cannot exist until the run is claimed, and tell it what was said before that."""
        with self._lock:
            for event in self._before_start:
                listener(event)
            # In front, so that it has each event before the warning that a failing callback makes of it.
            self.listeners.insert(0, listener)

    def emit(self, kind: str, message: str = "", /, **data: Any) -> None:
        with self._lock:
            event = Event(kind, time.time(), redact(message) if message else "", data)
            self._started = self._started or kind == "start"
            if not self._started:
                self._before_start.append(event)
            for listener in self.listeners:
                listener(event)

    def notice(self, text: str) -> None:
        """Say something once, however often it comes up."""
        if text not in self._notices:
            self._notices.add(text)
            self.emit("notice", text)

    def warn(self, text: str) -> None:
        self.emit("warning", f"warning: {text}")


def guarded(listener: Listener, bus: EventBus) -> Listener:
    """Wrap a user's listener, so that its exceptions are reported once for each type and cost no training."""
    reported: set[type] = set()

    def listen(event: Event) -> None:
        try:
            # A copy, because trackers add keys to the dict that they are given, and this one is yet to be stored.
            listener(Event(event.kind, event.time, event.message, copy.deepcopy(event.data)))
        except Exception as error:
            if type(error) not in reported:
                reported.add(type(error))
                bus.warn(f"on_event failed, and training goes on:\n{traceback.format_exc().rstrip()}")

    return listen
