"""Keeping a driver's events in the run, under events/. docs/monitoring.md describes the format."""

import json
import math
import time
from typing import Any

from pydantic import BaseModel

from elastic_fsdp.observe.batching import BatchingWriter
from elastic_fsdp.observe.downsample import outline
from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.media import without_content
from elastic_fsdp.observe.summary import SummaryBuilder
from elastic_fsdp.storage import Storage

FORMAT = 1
FLUSH_SECONDS = 5.0
FILE_BYTES = 2**19  # A file of events is full at this size.
OUTLINE_SPANS = 16  # Into which the steps of a full file are merged.
SUMMARIES = "events/summaries/"


def events_name(driver: str, number: int) -> str:
    return f"events/{driver}-{number:06d}.jsonl"


def outline_name(driver: str, number: int) -> str:
    return f"events/outlines/{driver}-{number:06d}.json"


def summary_name(driver: str) -> str:
    return f"{SUMMARIES}{driver}.json"


class EventWriter(BatchingWriter):
    """A listener that stores the events, and every few seconds the driver's summary, which is also its heartbeat.

    Object stores cannot append, so the newest file is replaced as it grows, and a full one is left alone.
    """

    def __init__(self, storage: Storage, driver: str, claim: int = 0) -> None:
        # Names sort by the claim's place in the run's log, since drivers' clocks may disagree.
        self.name = f"{claim:08d}-{driver}"
        self.first_file = events_name(self.name, 0)
        self.summary_builder = SummaryBuilder()
        self._storage = storage
        self._header = _line({"format": FORMAT, "driver": driver})
        self._number = 0
        self._content = self._header
        self._in_file: list[Event] = []
        storage.put(self.first_file, [self._header])
        super().__init__("events", FLUSH_SECONDS)

    def __call__(self, event: Event) -> None:
        if event.kind != "output":
            self.summary_builder(event)
            self.add(without_content(event))

    def _write(self, events: list[Event]) -> None:
        """Store the summary and events. Nothing changes here before the last put, so a failed call can be repeated."""
        if summary := self.summary_builder.summary(time.time()):
            self._put(summary_name(self.name), summary)
        if not events:
            return
        content = self._content + b"".join(_line(vars(event)) for event in events)
        self._storage.put(events_name(self.name, self._number), [content])
        if len(content) < FILE_BYTES:
            self._content = content
            self._in_file += events
            return
        self._put(outline_name(self.name, self._number), outline(self._in_file + events, OUTLINE_SPANS))
        self._number += 1
        self._content = self._header
        self._in_file = []

    def _put(self, name: str, model: BaseModel) -> None:
        self._storage.put(name, [_line({"format": FORMAT, **model.model_dump(warnings=False)})])


def json_safe(value: Any) -> Any:
    """Return `value` with None for each number that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(json_safe(record), separators=(",", ":"), default=str).encode() + b"\n"
