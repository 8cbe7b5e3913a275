"""TensorBoard files under tensorboard/: one set of curves for the run, however many drivers it has had."""

import os
import struct
from collections.abc import Mapping
from typing import Any

from tensorboardX.proto import event_pb2, summary_pb2, tensor_pb2, tensor_shape_pb2, types_pb2
from tensorboardX.record_writer import masked_crc32c

from elastic_fsdp.observe.batching import BatchingWriter
from elastic_fsdp.observe.events import MEDIA, Event
from elastic_fsdp.observe.media import first_redone
from elastic_fsdp.observe.throughput import pace_of
from elastic_fsdp.storage import Storage, translated

LOCAL_SECONDS = 5.0  # Between writes to a directory.
REMOTE_SECONDS = 30.0  # Between uploads.
FILE_BYTES = 2**20  # An uploaded file is full at this size.


class TensorBoardWriter(BatchingWriter):
    """A listener. Not a SummaryWriter, which has its own S3 client and uploads all of its file at each flush."""

    def __init__(self, storage: Storage, driver: str) -> None:
        self._storage = storage
        self._driver = driver
        self._number = 0
        self._content = b""
        self._length = 0
        super().__init__("tensorboard", LOCAL_SECONDS if storage.is_local else REMOTE_SECONDS)

    def __call__(self, event: Event) -> None:
        if event.kind in ("resume", "step", "evaluation", "data", "checkpoint", *MEDIA):
            self.add(event)

    def _write(self, events: list[Event]) -> None:
        records = [_record(event) for event in events if event.kind != "checkpoint"]
        if not records:
            return
        if not self._length:
            records.insert(0, event_pb2.Event(wall_time=events[0].time, file_version="brain.Event:2"))
        data = b"".join(_framed(record.SerializeToString()) for record in records)
        # TensorBoard reads the files in the order of their names.
        name = f"tensorboard/events.out.tfevents.{self._driver}-{self._number:06d}"
        if self._storage.is_local:
            self._append(os.path.join(self._storage.uri, name), data)
            self._length += len(data)
            return
        self._storage.put(name, [self._content, data])
        self._content += data
        if len(self._content) >= FILE_BYTES:
            self._number += 1
            self._content = b""
        self._length = len(self._content)

    def _append(self, path: str, data: bytes) -> None:
        """Append in place, because a running TensorBoard keeps the file open and would not see it replaced."""
        with translated(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:
                # Anything longer is half a record, from a write that failed.
                file.truncate(min(self._length, file.tell()))
                file.write(data)


def _record(event: Event) -> event_pb2.Event:
    data = event.data
    if event.kind == "resume":
        # This makes TensorBoard forget the points from that step on, which are about to be trained again.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        return event_pb2.Event(wall_time=event.time, step=first_redone(event), session_log=start)
    values = [_text(data)] if event.kind == "text" else [_image(data)] if event.kind == "image" else _scalars(event)
    return event_pb2.Event(wall_time=event.time, step=data["step"], summary=summary_pb2.Summary(value=values))


def _text(data: Mapping[str, Any]) -> summary_pb2.Summary.Value:
    # TensorBoard reads Markdown, in which indented lines stand for themselves.
    blocks = ["".join(f"    {line}\n" for line in text.splitlines()).encode() for text in data["texts"]]
    shape = tensor_shape_pb2.TensorShapeProto(dim=[{"size": len(blocks)}])
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, tensor_shape=shape, string_val=blocks)
    metadata = summary_pb2.SummaryMetadata(plugin_data={"plugin_name": "text"})
    return summary_pb2.Summary.Value(tag=f"text/{data['name']}", metadata=metadata, tensor=tensor)


def _image(data: Mapping[str, Any]) -> summary_pb2.Summary.Value:
    image = summary_pb2.Summary.Image(height=data["height"], width=data["width"], encoded_image_string=data["png"])
    return summary_pb2.Summary.Value(tag=f"images/{data['name']}", image=image)


def _scalars(event: Event) -> list[summary_pb2.Summary.Value]:
    data = event.data
    scalars = data.get("metrics", {})
    for source, figures in data.get("sources", {}).items():
        scalars = scalars | {f"data/{source}/{name}": value for name, value in figures.items()}
    if event.kind == "step":
        scalars = {f"train/{name}": value for name, value in scalars.items()}
        scalars |= {f"speed/{name}": value for name, value in pace_of([data]).speeds.items()}
        scalars |= {"cluster/workers": data["workers"], "cluster/memory_bytes": data["memory"]}
    return [summary_pb2.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]


def _framed(record: bytes) -> bytes:
    length = struct.pack("<Q", len(record))
    return length + struct.pack("<I", masked_crc32c(length)) + record + struct.pack("<I", masked_crc32c(record))
