"""Events with their steps merged into spans: what a report needs, at a fraction of the size."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict

from elastic_fsdp.observe.events import MEDIA, Event
from elastic_fsdp.observe.media import latest
from elastic_fsdp.observe.throughput import pace_of, weight_of


@dataclass(frozen=True)
class Span:
    """Consecutive steps of one generation."""

    began: float
    ended: float
    step: int  # The last of them.
    count: int
    first: bool  # Whether they begin with the generation's first.
    workers: int
    seconds: float
    samples: float
    weight: float
    metrics: dict[str, tuple[int, float, float, float]]  # The count, mean, min and max of the finite values.
    gpu_memory: int | None = None  # The peak, where the steps ran on GPUs.
    utilization: float | None = None


class Outline(BaseModel):
    """A file of events, downsampled. Stored, so a field may be added, with a default, but never changed."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    spans: list[Span]
    events: list[Event]  # All but snapshots, ordinary steps, and older text and images.


def outline(events: Sequence[Event], spans: int) -> Outline:
    """Merge the steps among `events` into about that many spans."""
    steps = [_span(event) for event in events if event.kind == "step"]
    media = {id(event) for of_one_name in latest(events).values() for event in of_one_name}
    others = [e for e in events if e.message or e.kind not in ("step", "snapshot", *MEDIA) or id(e) in media]
    return Outline.model_construct(spans=thin(steps, spans), events=others)


def thin(spans: Sequence[Span], target: int) -> list[Span]:
    """Merge neighbours until about `target` are left. A generation's first step stays by itself."""
    size = math.ceil(sum(span.count for span in spans) / target)
    groups: list[list[Span]] = []
    filled = 0
    for span in spans:
        last = groups[-1][-1] if groups else None
        if last is None or filled >= size or span.first or last.first or span.step - span.count != last.step:
            groups.append([])
            filled = 0
        groups[-1].append(span)
        filled += span.count
    return [group[0] if len(group) == 1 else _merge(group) for group in groups]


def _span(event: Event) -> Span:
    data = event.data
    metrics = {
        name: (1, value, value, value)
        for name, value in data["metrics"].items()
        if value is not None and math.isfinite(value)
    }
    pace = pace_of([data]) if data.get("gpu") else None
    return Span(
        began=event.time - data["seconds"],
        ended=event.time,
        step=data["step"],
        count=1,
        first=data["first"],
        workers=data["workers"],
        seconds=data["seconds"],
        samples=data["samples"],
        weight=weight_of(data),
        metrics=metrics,
        gpu_memory=(pace.gpu_memory_bytes or 0) if pace else None,
        utilization=pace.flops_utilization if pace else None,
    )


def _merge(spans: list[Span]) -> Span:
    metrics = {}
    for name in dict.fromkeys(name for span in spans for name in span.metrics):
        counts, means, lows, highs = zip(*(span.metrics[name] for span in spans if name in span.metrics), strict=True)
        total = sum(counts)
        mean = sum(count / total * mean for count, mean in zip(counts, means, strict=True))
        metrics[name] = (total, mean, min(lows), max(highs))
    counted = [(span.utilization, max(span.seconds, 1e-9)) for span in spans if span.utilization is not None]
    return Span(
        began=spans[0].began,
        ended=spans[-1].ended,
        step=spans[-1].step,
        count=sum(span.count for span in spans),
        first=spans[0].first,
        workers=spans[0].workers,
        seconds=sum(span.seconds for span in spans),
        samples=sum(span.samples for span in spans),
        weight=sum(span.weight for span in spans),
        metrics=metrics,
        gpu_memory=max((span.gpu_memory for span in spans if span.gpu_memory is not None), default=None),
        utilization=statistics.fmean(*zip(*counted, strict=True)) if counted else None,
    )
