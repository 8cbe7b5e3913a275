"""Reading what drivers have stored. A summary or an outline that is lost or damaged is made again from the events."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from elastic_fsdp.errors import ElasticError, ObjectMissing
from elastic_fsdp.observe.downsample import Outline, outline
from elastic_fsdp.observe.event_writer import FORMAT, SUMMARIES, events_name, outline_name, summary_name
from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.summary import MAX_TIME, Summary, SummaryBuilder
from elastic_fsdp.storage import ObjectTooLarge, Storage

_Fields = dict[str, type | tuple[type, ...]]
_NUMBER = (int, float)
# The data without which an event of each kind counts as damaged.
_REQUIRED_DATA: dict[str, _Fields] = {
    "start": {"step": int, "config": dict},
    "resume": {"generation": int, "workers": int, "step": int, "source": str, "cause": str},
    "step": {
        **dict.fromkeys(("step", "workers", "samples"), int),
        **dict.fromkeys(("seconds", "data_wait"), _NUMBER),
        "weight": (*_NUMBER, type(None)),
        "metrics": dict,
        "first": bool,
    },
    "evaluation": {"step": int, "metrics": dict, "seconds": _NUMBER},
    "text": {"step": int, "name": str},
    "image": {"step": int, "name": str},
    "checkpoint": {"step": int, "workers": int, "bytes": int, "seconds": _NUMBER, "blocked": _NUMBER},
    "rollback": {"step": int},
    "retire": {"generation": int},
    "straggler": {"node": str, "host": (str, type(None)), "ratio": _NUMBER, "slow": bool},
    "end": {"outcome": str},
}
_GPU_DATA: _Fields = dict.fromkeys(("flops", "peak_flops"), (*_NUMBER, type(None)))
FILES_IN_FULL = 16  # Up to this many files, a run is read step by step instead of from outlines.
_MAX_FILE_BYTES = 64 * 2**20
_EVENTS = re.compile(r"events/([^/]+)-([0-9]{6,18})\.jsonl")

Model = TypeVar("Model", bound=BaseModel)
T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class History:
    """The summaries and outlines of a run, by the driver's name, in the order of the claims."""

    summaries: dict[str, Summary]
    outlines: dict[str, list[Outline]]
    damaged: list[str]  # The files of which a part could not be read.


def read_summaries(storage: Storage, newest: str | None = None) -> dict[str, Summary]:
    """Read each driver's summary. `newest` is the id of a driver that should be among them."""
    names = [name.removeprefix(SUMMARIES).removesuffix(".json") for name in storage.list(SUMMARIES)]
    found = _map_in_threads(storage, lambda name: _read_model(storage, summary_name(name), Summary), names)
    summaries = {name: summary for name, summary in zip(names, found, strict=True) if summary}
    if len(summaries) < len(names) or (newest and not any(name.endswith(newest) for name in names)):
        return _rebuild_missing(storage, summaries, _list_files(storage))
    return summaries


def last_claim(storage: Storage) -> int:
    """Return the length that the run's log had at the newest claim of which there are events."""
    claims = (name.partition("-")[0] for name in _list_files(storage))
    return max((int(claim) for claim in claims if re.fullmatch(r"[0-9]{1,17}", claim)), default=0)


def read_history(storage: Storage, spans: int) -> History:
    """Read all of a run, with its steps merged into no fewer than `spans` spans where it has that many."""
    files = _list_files(storage)
    summaries = _rebuild_missing(storage, read_summaries(storage), files)
    wanted = [(driver, number) for driver in summaries for number in files.get(driver, ())]
    # A driver's last file is short and has no outline, so it does not count.
    in_full = len(wanted) - len(summaries) < FILES_IN_FULL
    damaged: list[str] = []

    def read(file: tuple[str, int]) -> Outline:
        stored = None if in_full else _read_model(storage, outline_name(*file), Outline)
        if stored and all(_is_valid(event) for event in stored.events):
            return stored
        return outline(list(read_events(storage, events_name(*file), damaged)), spans)

    outlines: dict[str, list[Outline]] = {driver: [] for driver in summaries}
    for (driver, _), part in zip(wanted, _map_in_threads(storage, read, wanted), strict=True):
        outlines[driver].append(part)
    return History(summaries, outlines, sorted(set(damaged)))


def read_events(storage: Storage, name: str, damaged: list[str]) -> Iterator[Event]:
    """Yield the events of one file. Its name is added to `damaged` for each line that has to be left out."""
    try:
        lines = storage.get(name, limit=_MAX_FILE_BYTES).splitlines()
    except (ObjectMissing, ObjectTooLarge):
        lines = [b""]
    for number, line in enumerate(lines):
        record = _parse(line, storage, name)
        if number == 0 and "format" in record:
            continue
        event = Event(*(record.get(field) for field in ("kind", "time", "message", "data")))  # type: ignore[arg-type]
        if _is_valid(event):
            yield event
        else:
            damaged.append(name)


def _has(data: Any, fields: _Fields) -> bool:
    return isinstance(data, dict) and all(key in data and isinstance(data[key], kind) for key, kind in fields.items())


def _is_valid(event: Event) -> bool:
    if not (isinstance(event.kind, str) and isinstance(event.message, str) and isinstance(event.data, dict)):
        return False
    if not isinstance(event.time, _NUMBER) or not 0 <= event.time < MAX_TIME:
        return False
    required = _REQUIRED_DATA.get(event.kind, {})
    gpu = event.data.get("gpu") if event.kind == "step" else None
    if not _has(event.data, required) or (gpu and not (_has(gpu, _GPU_DATA) and _has(event.data, {"memory": int}))):
        return False
    metrics = event.data["metrics"] if "metrics" in required else {}
    return all(isinstance(value, int | float | None) for value in metrics.values())


def _list_files(storage: Storage) -> dict[str, list[int]]:
    files: dict[str, list[int]] = {}
    for name in storage.list("events/"):
        if match := _EVENTS.fullmatch(name):
            files.setdefault(match[1], []).append(int(match[2]))
    return files


def _rebuild_missing(
    storage: Storage, summaries: dict[str, Summary], files: dict[str, list[int]]
) -> dict[str, Summary]:
    summaries = dict(summaries)
    for driver in files.keys() - summaries.keys():
        summary_builder = SummaryBuilder()
        for number in files[driver]:
            for event in read_events(storage, events_name(driver, number), []):
                summary_builder(event)
        with suppress(ValidationError):
            if summary := summary_builder.summary():
                summaries[driver] = summary
    return dict(sorted(summaries.items()))


def _read_model(storage: Storage, name: str, model: type[Model]) -> Model | None:
    try:
        return model.model_validate(_parse(storage.get(name, limit=_MAX_FILE_BYTES), storage, name))
    except (ObjectMissing, ObjectTooLarge, ValidationError):
        return None


def _parse(data: bytes, storage: Storage, name: str) -> dict[str, Any]:
    """Return a JSON object, or an empty one for anything else. One of a later format is an error."""
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(record, dict):
        return {}
    found = record.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise ElasticError(
            f"{storage.uri}/{name} has format {found}, but this release reads up to {FORMAT}; upgrade elastic-fsdp"
        )
    return record


def _map_in_threads(storage: Storage, function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    with ThreadPoolExecutor(1 if storage.is_local else 16) as pool:
        return list(pool.map(function, items))
