"""Keeping the text and images that training code logs, under media/. The event log only says that they exist."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import replace

from elastic_fsdp.observe.batching import BatchingWriter
from elastic_fsdp.observe.events import MEDIA, Event
from elastic_fsdp.storage import Storage

LATEST = 3  # Of each name, in a report.
_FLUSH_SECONDS = 1.0


def object_name(event: Event) -> str:
    """A step that is redone gets the same name, and so replaces its earlier object."""
    key = hashlib.sha256(event.data["name"].encode(errors="replace")).hexdigest()[:16]
    return f"media/{key}/step-{event.data['step']:08d}.{'png' if event.kind == 'image' else 'json'}"


def without_content(event: Event) -> Event:
    """Return the event as the log keeps it: with its object's name in the place of a text or an image."""
    if event.kind not in MEDIA:
        return event
    data = {field: value for field, value in event.data.items() if field != MEDIA[event.kind]}
    return replace(event, data=data | {"object": object_name(event)})


def first_redone(resume: Event) -> int:
    """The first step for which a generation logs. Step 0 has what the code before the loop logs in a new run."""
    return resume.data["step"] + 1 if resume.data["step"] else 0


def latest(events: Iterable[Event]) -> dict[tuple[str, str], list[Event]]:
    """By kind and name, the last few events of text and images that no resume has gone back on, oldest first."""
    found: dict[tuple[str, str], list[Event]] = {}
    for event in events:
        if event.kind == "resume":
            for of_one_name in found.values():
                _cut(of_one_name, first_redone(event))
        elif event.kind in MEDIA:
            of_one_name = found.setdefault((event.kind, event.data["name"]), [])
            _cut(of_one_name, event.data["step"])
            of_one_name.append(event)
    return {key: of_one_name[-LATEST:] for key, of_one_name in found.items() if of_one_name}


def _cut(events: list[Event], step: int) -> None:
    while events and events[-1].data["step"] >= step:
        events.pop()


class MediaWriter(BatchingWriter):
    """A listener that stores each text and image as an object."""

    def __init__(self, storage: Storage, notify: Callable[[str], None]) -> None:
        self._storage = storage
        self._notify = notify
        super().__init__("media", _FLUSH_SECONDS)

    def __call__(self, event: Event) -> None:
        if event.kind in MEDIA and not self.add(event):
            self._notify("the storage does not keep up with log_text and log_image, so some of that is left out")

    def _write(self, events: list[Event]) -> None:
        for event in events:
            content = event.data["png"] if event.kind == "image" else json.dumps(event.data).encode()
            self._storage.put(object_name(event), [content])
