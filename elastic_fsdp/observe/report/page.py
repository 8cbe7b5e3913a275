"""The page's HTML. Every string that `_tag` is given is escaped, unless `_tag` made it."""

import base64
import hashlib
import html
import json
import statistics
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.resources import files

from elastic_fsdp.observe.event_reader import History
from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.goodput import PARTS, Goodput
from elastic_fsdp.observe.report.samples import Sample, read_samples
from elastic_fsdp.observe.report.timeline import Interruption, Timeline, chart_data, lay_out
from elastic_fsdp.observe.status import Status, describe_paused
from elastic_fsdp.storage import Storage
from elastic_fsdp.text import count, duration, size

MAX_ROWS = 500  # Of a table.
_MAX_MESSAGE = 4000  # Characters of an event's message.
_SOURCES = {"snapshot": "memory", "checkpoint": "a checkpoint", "new": "the start"}


class _Html(str):
    """Text that is escaped already."""


def render(status: Status, history: History, storage: Storage) -> str:
    timeline = lay_out(history)
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("style.css", "charts.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    data = json.dumps(chart_data(timeline, status.step), separators=(",", ":")).replace("<", "\\u003c")
    name = status.run.rstrip("/").rpartition("/")[2]
    damage = f"Parts of {count(len(history.damaged), 'event file')} are damaged and left out."
    body = _tag(
        "body",
        _header(name, status),
        _tag("p", damage, css="warning") if history.damaged else "",
        _figures(status, timeline),
        _goodput(status.goodput),
        _charts(timeline),
        _media(*read_samples(storage, history)),
        _interruptions(timeline.interruptions),
        _events(timeline.events),
        _checkpoints(timeline.events),
        _settings(timeline.events),
        _tag("script", _Html(data), type="application/json", id="data"),
        _tag("script", _Html(script)),
    )
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f"{_tag('title', f'{name}: {status.state}')}<style>{style}</style></head>{body}</html>\n"
    )


def _header(name: str, status: Status) -> _Html:
    facts = [status.run, status.detail, f"as of {_moment(status.now)} UTC"]
    return _tag(
        "header",
        _tag("h1", name, _tag("span", status.state, css=f"state {status.state}")),
        _tag("p", " · ".join(filter(None, facts)), css="quiet"),
    )


def _figures(status: Status, timeline: Timeline) -> _Html:
    goodput = status.goodput
    saved = status.checkpoint
    pauses = [one.pause for one in timeline.interruptions if one.pause is not None]
    left = "" if status.seconds_left is None else f", {duration(status.seconds_left)} left"
    pause = f"median pause {duration(statistics.median_low(pauses))}" if pauses else ""
    figures = [
        ("Step", f"{status.step:,}", f"of {status.steps:,}{left}" if status.steps else ""),
        ("Loss", "none" if status.loss is None else f"{status.loss:.4g}", "at that step"),
        ("Goodput", "none" if goodput.ratio is None else f"{goodput.ratio:.1%}", f"of {duration(goodput.wall)}"),
        ("Restarts", f"{sum(goodput.restarts.values()):,}", pause),
        ("Steps redone or lost", f"{goodput.steps_redone:,}", duration(goodput.seconds["redone"])),
        ("Last checkpoint", f"{saved.step:,}", status.ago(saved.time)) if saved else ("Last checkpoint", "none", ""),
    ]
    tiles = [_tag("div", _tag("dt", name), _tag("dd", value, _tag("small", note))) for name, value, note in figures]
    return _tag("dl", *tiles, css="figures")


def _goodput(goodput: Goodput) -> _Html | str:
    if not goodput.wall:
        return ""
    bar = []
    legend = []
    for part, label in PARTS.items():
        seconds = goodput.seconds[part]
        if seconds:
            bar.append(_tag("i", css=part, style=f"flex-grow:{1000 * seconds / goodput.wall:.3f}", title=label))
            figures = _tag("span", f"{seconds / goodput.wall:.1%} · {duration(seconds)}", css="quiet")
            legend.append(_tag("li", _tag("i", css=part), label, figures))
    return _section(
        "Where the time went",
        describe_paused(goodput) if goodput.paused else "",
        _tag("div", *bar, css="bar"),
        _tag("ul", *legend, css="legend parts"),
    )


def _charts(timeline: Timeline) -> _Html:
    if not timeline.spans:
        return _section("Over time", "", _tag("p", "No step has been recorded.", css="quiet"))
    kinds = {event.kind for event in timeline.events}
    keys = [
        ("useful", "kept", True),
        ("redone", "redone or lost", True),
        ("evaluation dot", "evaluation", "evaluation" in kinds),
        ("saves mark", "checkpoint", "checkpoint" in kinds),
        ("restarts shade", "starting or restarting", True),
        ("waiting shade", "waiting for nodes", bool(timeline.waits)),
        ("down shade", "no driver", len(timeline.drivers) > 1),
    ]
    merged = max(span.count for span in timeline.spans)
    note = f"; a point is the mean of up to {merged:,} steps, and the band their range" if merged > 1 else ""
    return _section(
        "Over time",
        f"UTC; drag to zoom, double-click to go back{note}",
        _tag("ul", *(_tag("li", _tag("i", css=css), label) for css, label, drawn in keys if drawn), css="legend"),
        _tag("div", _tag("noscript", "The charts need JavaScript."), id="charts"),
    )


def _media(logged: Sequence[tuple[str, Sequence[Sample]]], names: int) -> _Html | str:
    def figure(name: str, sample: Sample) -> _Html:
        caption = " · ".join(filter(None, (f"step {sample.step:,}", sample.note)))
        content = [_tag("pre", text) for text in sample.texts]
        content += [_tag("img", src=sample.image, alt=name)] if sample.image else []
        return _tag("figure", _tag("figcaption", caption, css="quiet"), *content)

    rows = [
        _tag("div", _tag("h3", name), _tag("div", *(figure(name, sample) for sample in samples), css="samples"))
        for name, samples in logged
    ]
    note = "the latest of each name" + (f", for {len(rows)} of {names:,} names" if len(rows) < names else "")
    return _section("Text and images", note, *rows) if rows else ""


def _interruptions(interruptions: Sequence[Interruption]) -> _Html | str:
    rows = []
    for number, one in enumerate(interruptions, 1):
        data = one.resume.data
        workers = f"{one.workers_before} → {data['workers']}"
        pause = "no step followed" if one.pause is None else duration(one.pause)
        resumed = f"step {data['step']:,}, from {_SOURCES.get(data['source'], data['source'])}"
        time = _moment(one.resume.time)
        rows.append((str(number), time, one.cause, workers, pause, f"{one.redone:,}", resumed, one.detail))
    columns = ("#", "Time", "Cause", "Workers", "Pause", "Steps redone", "Resumed at", "")
    return _table("Interruptions", columns, rows, unfolded=True)


def _events(events: Sequence[Event]) -> _Html | str:
    def text(event: Event) -> str:
        said = event.message
        if event.kind == "end":
            said = said or ": ".join(filter(None, (event.data["outcome"], str(event.data.get("error", "")))))
        return said if len(said) <= _MAX_MESSAGE else f"{said[:_MAX_MESSAGE]}…"

    # Checkpoints have their own table, and in a long run they and evaluations would crowd out all else.
    shown = [event for event in events if event.kind not in ("checkpoint", "evaluation", "data") and text(event)]
    rows = [(_moment(event.time), event.kind, text(event)) for event in shown]
    return _table("Events", ("Time", "Kind", ""), rows, unfolded=len(rows) <= 100)


def _checkpoints(events: Sequence[Event]) -> _Html | str:
    rows = [
        (
            _moment(event.time),
            f"{event.data['step']:,}",
            str(event.data["workers"]),
            size(event.data["bytes"]),
            duration(event.data["seconds"]),
            f"{size(event.data['bytes'] / max(event.data['seconds'], 1e-3))}/s",
            f"{1000 * event.data['blocked']:,.0f} ms",
        )
        for event in events
        if event.kind == "checkpoint"
    ]
    return _table("Checkpoints", ("Time", "Step", "Workers", "Size", "Took", "Rate", "Training stalled"), rows)


def _settings(events: Sequence[Event]) -> _Html | str:
    config: dict[str, object] = next((event.data["config"] for event in reversed(events) if event.kind == "start"), {})
    rows = [(name, json.dumps(value, ensure_ascii=False)) for name, value in config.items() if value is not None]
    return _table("Settings of the last start", ("Setting", "Value"), rows)


def _table(title: str, columns: Iterable[str], rows: Sequence[Sequence[str]], *, unfolded: bool = False) -> _Html | str:
    if not rows:
        return ""
    note = f"the last {MAX_ROWS} of {len(rows):,}" if len(rows) > MAX_ROWS else str(len(rows))
    table = _tag(
        "table",
        _tag("tr", *(_tag("th", column) for column in columns)),
        *(_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows[-MAX_ROWS:]),
    )
    heading = _tag("summary", _tag("h2", title, _tag("small", note)))
    return _tag("details", heading, _tag("div", table, css="scroll"), **({"open": ""} if unfolded else {}))


def _section(title: str, note: str, *content: str) -> _Html:
    return _tag("section", _tag("h2", title, _tag("small", note)), *content)


def _tag(name: str, *content: str, **attributes: str) -> _Html:
    """Return an HTML element. `css` stands for the attribute `class`."""
    pairs = "".join(f' {"class" if key == "css" else key}="{html.escape(value)}"' for key, value in attributes.items())
    inside = "".join(part if isinstance(part, _Html) else html.escape(part) for part in content)
    return _Html(f"<{name}{pairs}>" + ("" if name == "img" else f"{inside}</{name}>"))


def _moment(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}"
