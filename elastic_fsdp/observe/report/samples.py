"""The latest text and images of a run, cut down to what one page can hold."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from elastic_fsdp.errors import ObjectMissing
from elastic_fsdp.observe.event_reader import History
from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.media import latest, object_name
from elastic_fsdp.storage import ObjectTooLarge, Storage

MAX_NAMES = 24
_MAX_TEXTS = 8  # Of one call.
_MAX_CHARACTERS = 4000
_MAX_OBJECT_BYTES = 64 * 2**20
_MAX_PIXELS = 2**24
_AS_IT_IS = 2**18  # Bytes up to which an image is shown unchanged. A larger one becomes a JPEG,
_PREVIEW = (768, 768)  # which fits into this.


@dataclass(frozen=True)
class Sample:
    step: int
    note: str = ""
    texts: Sequence[str] = ()
    image: str = ""  # A data: URI.


def read_samples(storage: Storage, history: History) -> tuple[list[tuple[str, list[Sample]]], int]:
    """Return the names that were logged last, each with its samples, newest first; and how many names there are."""
    events = (event for parts in history.outlines.values() for part in parts for event in part.events)
    found = latest(events)
    shown = sorted(found, key=lambda key: -found[key][-1].data["step"])[:MAX_NAMES]
    return [(key[1], [_read(storage, event) for event in reversed(found[key])]) for key in sorted(shown)], len(found)


def _read(storage: Storage, event: Event) -> Sample:
    step = event.data["step"]
    try:
        content = storage.get(object_name(event), limit=_MAX_OBJECT_BYTES)
    except ObjectMissing:
        return Sample(step, "not stored")
    except ObjectTooLarge:
        content = b""
    try:
        return _image(step, content) if event.kind == "image" else _text(step, content)
    except (OSError, SyntaxError, ValueError, RecursionError, Image.DecompressionBombError):
        return Sample(step, "damaged")


def _text(step: int, content: bytes) -> Sample:
    match json.loads(content):
        case {"texts": list(texts)} if all(isinstance(text, str) for text in texts):
            shown = [text[:_MAX_CHARACTERS] + "…" * (len(text) > _MAX_CHARACTERS) for text in texts[:_MAX_TEXTS]]
            return Sample(step, f"{len(shown)} of {len(texts):,}" if len(shown) < len(texts) else "", shown)
    raise ValueError


def _image(step: int, content: bytes) -> Sample:
    image = Image.open(io.BytesIO(content), formats=["PNG"])
    if image.width * image.height > _MAX_PIXELS:
        raise ValueError
    image.load()
    if len(content) <= _AS_IT_IS:
        return Sample(step, image=_uri("png", content))
    preview = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    preview.thumbnail(_PREVIEW)
    file = io.BytesIO()
    preview.save(file, "JPEG", quality=85)
    return Sample(step, f"a preview of {image.width} by {image.height} pixels", image=_uri("jpeg", file.getvalue()))


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
