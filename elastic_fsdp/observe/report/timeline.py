"""The drivers' outlines laid end to end: the steps, the interruptions between them, and what the charts draw."""

import bisect
import math
from dataclasses import dataclass
from typing import Any

from elastic_fsdp.observe.downsample import Span, thin
from elastic_fsdp.observe.event_reader import History
from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.goodput import NEW_DRIVER, ON_PURPOSE, split

SPANS = 3000
_MAX_METRICS = 12
_TITLES = {"grad_norm": "Gradient norm", "lr": "Learning rate"}


@dataclass(frozen=True)
class Interruption:
    time: float
    cause: str
    detail: str
    workers: tuple[int, int]
    """Before and after."""
    step: int
    source: str
    redone: int
    pause: float | None
    """From the end of the last step to the beginning of the next; None if there was no next."""


@dataclass(frozen=True)
class Timeline:
    spans: list[Span]
    events: list[Event]
    drivers: list[tuple[float, float]]
    """From when to when each one had the run."""
    waits: list[tuple[float, float]]
    interruptions: list[Interruption]


def lay_out(history: History) -> Timeline:
    line = Timeline([], [], [], [], [])
    summaries = list(history.summaries.values())
    for number, (name, summary) in enumerate(history.summaries.items()):
        taken_over = summaries[number + 1].began if number + 1 < len(summaries) else math.inf
        parts = history.outlines[name]
        spans = [span for part in parts for span in part.spans if span.ended <= taken_over]
        events = [event for part in parts for event in part.events]
        # A living driver's events are read after its summary, and may be ahead of it.
        ended = max(summary.began, min(summary.time, taken_over), *(span.ended for span in spans[-1:]))
        line.drivers.append((summary.began, ended))
        line.waits.extend(_waits(events, ended))
        before = summaries[number - 1].outcome if number else ""
        line.interruptions.extend(_interruptions(events, spans, line.spans[-1:], summary.began, before))
        line.spans.extend(spans)
        line.events.extend(events)
    line.spans[:] = thin(line.spans, SPANS)
    line.events.sort(key=lambda event: event.time)
    return line


def _waits(events: list[Event], ended: float) -> list[tuple[float, float]]:
    waits, since = [], None
    for event in events:
        if event.kind == "waiting" and since is None:
            since = event.time
        elif event.kind in ("boot", "resume", "stopping") and since is not None:
            waits.append((since, event.time))
            since = None
    return waits if since is None else [*waits, (since, ended)]


def _interruptions(
    events: list[Event], spans: list[Span], earlier: list[Span], began: float, outcome_before: str | None
) -> list[Interruption]:
    """One driver's. `earlier` holds the run's last span before it, and `outcome_before` is "" for the first."""
    found, ends = [], [span.ended for span in spans]
    resumes = [event.time for event in events if event.kind == "resume"]
    detail, number = "", 0
    for event in events:
        if event.message and event.kind in ("fault", "node", "rollback") and not event.data.get("spare"):
            detail = event.message.partition("\n")[0]
        if event.kind != "resume":
            continue
        data, number = event.data, number + 1
        at = bisect.bisect_right(ends, event.time)
        last = spans[at - 1] if at else next(iter(earlier), None)
        since, cause = last.ended if last else began, data["cause"]
        if cause == "start" and outcome_before == "":
            continue
        # A driver that met a fault while it was booting gives that as the cause of its first start.
        if number == 1 and outcome_before != "":
            cause, detail = NEW_DRIVER, f"the one before: {outcome_before or 'fell silent'}"
            since = began if outcome_before in ON_PURPOSE else since
        stepped = at < len(spans) and (number == len(resumes) or spans[at].ended <= resumes[number])
        found.append(
            Interruption(
                time=event.time,
                cause=cause,
                detail=detail,
                workers=(last.workers if last else 0, data["workers"]),
                step=data["step"],
                source=data["source"],
                redone=max(0, last.step - data["step"]) if last else 0,
                pause=max(0.0, spans[at].began - since) if stepped else None,
            )
        )
        detail = ""
    return found


def chart_data(line: Timeline, step: int) -> dict[str, Any]:
    """What charts.js draws, for a run that now stands at `step`. Each list of values runs parallel to `times`."""
    spans = line.spans
    tokens = any(span.weight not in (0, span.samples) for span in spans)
    evaluations = [event for event in line.events if event.kind == "evaluation"]
    evaluations = evaluations[::-1][:: math.ceil(len(evaluations) / SPANS) or 1][::-1]
    names = [name for span in spans for name in span.metrics]
    names += [name.removeprefix("eval/") for event in evaluations for name in event.data["metrics"]]

    def metric(name: str, title: str, height: int) -> dict[str, Any]:
        figures = [span.metrics.get(name, (0, None, None, None)) for span in spans]
        points = [(event.time, event.data["metrics"].get(f"eval/{name}")) for event in evaluations]
        chart = {"title": title, "height": height, "values": [_short(mean) for _, mean, _, _ in figures]}
        if any(span.count > 1 for span in spans):
            chart["ranges"] = [(_short(low), _short(high)) for _, _, low, high in figures]
        return chart | {"points": [(round(time, 3), _short(value)) for time, value in points if value is not None]}

    rates = [_short((span.weight if tokens else span.samples) / max(span.seconds, 1e-9)) for span in spans]
    others = [name for name in dict.fromkeys(names) if name != "loss"][:_MAX_METRICS]
    return {
        "drivers": line.drivers,
        "waits": line.waits,
        "began": [round(span.began, 3) for span in spans],
        "times": [round(span.ended, 3) for span in spans],
        "first": [int(span.first) for span in spans],
        "lost": _lost(spans, step),
        "interruptions": [(round(one.time, 3), one.cause) for one in line.interruptions],
        "checkpoints": [(round(e.time, 3), e.data["step"]) for e in line.events if e.kind == "checkpoint"],
        "charts": [
            metric("loss", "Loss", 190),
            {"title": f"{'Tokens' if tokens else 'Samples'} per second", "height": 100, "values": rates, "zero": True},
            {"title": "Workers", "height": 70, "values": [span.workers for span in spans], "zero": True, "level": True},
            {"title": "Step", "height": 100, "values": [span.step for span in spans], "whole": True},
            *(metric(name, _TITLES.get(name, name), 100) for name in others),
        ],
    }


def _lost(spans: list[Span], step: int) -> list[int]:
    """1 for each span that goodput counts as redone."""
    lost, unexplained = [], [(0, step)]
    for span in reversed(spans):
        kept, unexplained = split(unexplained, span.step - span.count, span.step)
        lost.append(int(not kept))
    return lost[::-1]


def _short(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value is not None and abs(value) < 1e300 else None
