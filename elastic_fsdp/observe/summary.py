"""Adding one driver's events up to a summary whose size does not grow with the run."""

import heapq
import math
import threading
from array import array
from collections import Counter, deque
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.throughput import RECENT_STEPS, Pace, pace_of

SPENT_ON = ("steps", "evaluation", "saves", "restarts", "waiting")
MAX_TIME = 2**37  # Seconds since 1970. A later time is damage, and may be beyond what datetime takes.
MAX_SLOW_NODES = 16  # Entries in Summary.slowest.
_MAX_TOTALS = 24  # Entries in Summary.spent,
_TOTALS_SECONDS = 5.0  # and the least time between two.
_MAX_RESUME_POINTS = 128  # Entries in Summary.trained.
_MAX_STEP_GAP = 2**22  # After a jump of more steps, the table of times to each step starts anew.

Time = Annotated[float, Field(ge=0, lt=MAX_TIME)]


class SlowNode(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    node: str
    host: str
    ratio: float  # Of its own work in a step to the typical node's.


class Summary(BaseModel):
    """What a driver has done so far. Stored, so a field may be added, with a default, but never changed."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    began: Time
    time: Time  # When the driver was last known to be alive.
    activity: str  # starting, training, restarting, waiting, saving or ended.
    reason: str  # What it waits for, or why it failed.
    outcome: str | None
    step: int
    steps: int
    workers: int  # Those that are training now.
    loss: float | None
    stepped_at: Time | None
    pace: Pace | None
    restarts: dict[str, int]
    steps_taken: int
    spent: Annotated[list[tuple[float, float, float, float, float]], Field(min_length=1)]
    """The seconds that had gone to each of SPENT_ON at a few moments, the latest last. Each adds up to its moment."""
    trained: list[tuple[int, float]]
    """Rising steps, each with the seconds that it took to get there from the first, repeats left out."""
    slow_nodes: int = 0
    slowest: list[SlowNode] = []  # The slowest of those, in that order.


class SummaryBuilder:
    """A listener that gives each second since the driver's start to exactly one of SPENT_ON.

    Events arrive late and in bursts, so a step counts with the length that its worker measured, and what is left
    between the steps is charged only when training pauses. A step in progress is not counted until it ends.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._began: float | None = None
        self._now = self._worked_until = 0.0
        self._spent = dict.fromkeys(SPENT_ON, 0.0)
        self._past_totals: deque[tuple[float, ...]] = deque(maxlen=_MAX_TOTALS)
        self._step = self._steps = self._workers = self._taken = 0
        self._generation: int | None = None
        self._booted = self._resumed = self._stopping = False
        self._waiting_for: str | None = None
        self._outcome: str | None = None
        self._error = ""
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=RECENT_STEPS)
        self._stepped_at: float | None = None
        self._restarts = Counter[str]()
        self._slow: dict[str, SlowNode] = {}
        # _reached[i] is the time from step _base to step _base + i.
        self._base = 0
        self._reached = array("d")
        self._resume_points: list[int] = []

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event.kind == "start":
                self._began = self._now = self._worked_until = event.time
                self._step = event.data["step"]
                self._steps = event.data["config"].get("steps", 0)
            elif self._began is not None and self._outcome is None:
                self._now = max(self._now, event.time)  # a clock may be set back
                self._add(event.kind, event.message, event.data)
                if not self._past_totals or self._now - self._began - sum(self._past_totals[-1]) >= _TOTALS_SECONDS:
                    self._past_totals.append(tuple(self._totals(self._now).values()))

    def summary(self, now: float = 0.0) -> Summary | None:
        """Return the summary of a driver that is alive at `now`. None before its start."""
        with self._lock:
            if self._began is None:
                return None
            now = self._now if self._outcome else max(now, self._now)
            loss = self._recent[-1]["metrics"].get("loss") if self._recent else None
            totals = tuple(self._totals(now).values())
            top = self._base + len(self._reached) - 1
            points = sorted({self._base, *self._resume_points, self._step, top})
            return Summary(
                began=self._began,
                time=now,
                activity=self._activity(),
                reason=self._error or self._waiting_for or "",
                outcome=self._outcome,
                step=self._step,
                steps=self._steps,
                workers=self._workers,
                loss=loss if loss is not None and math.isfinite(loss) else None,
                stepped_at=self._stepped_at,
                pace=pace_of(self._recent) if self._recent else None,
                restarts=self._restarts,
                steps_taken=self._taken,
                spent=[past for past in self._past_totals if sum(past) < sum(totals)] + [totals],
                trained=[(step, self._reached[step - self._base]) for step in points if self._base <= step <= top],
                slow_nodes=len(self._slow),
                slowest=heapq.nlargest(MAX_SLOW_NODES, self._slow.values(), key=lambda slow: slow.ratio),
            )

    def _add(self, kind: str, message: str, data: Mapping[str, Any]) -> None:
        if kind == "step":
            self._add_step(data)
        elif kind == "evaluation" and self._generation is not None:
            self._charge("evaluation", data["seconds"])
        elif kind == "checkpoint":
            self._note_resume_point(data["step"])
        elif kind == "resume":
            self._pause()
            self._generation = data["generation"]
            self._step = data["step"]
            self._workers = data["workers"]
            self._waiting_for = None
            self._resumed = True
            self._recent.clear()
            self._note_resume_point(self._step)
            if data["cause"] != "start":
                self._restarts[data["cause"]] += 1
        elif kind == "retire" and data["generation"] == self._generation:
            self._pause()
        elif kind == "rollback":
            self._pause()
            self._step = data["step"]
        elif kind == "waiting":
            # The first wait is announced only once it has lasted a while.
            if self._booted:
                self._pause()
            self._waiting_for = message
        elif kind in ("launch", "boot", "stopping"):
            if self._generation is None:
                self._pause()
            self._waiting_for = None
            self._booted = True
            self._stopping = self._stopping or kind == "stopping"
        elif kind == "straggler" and data["slow"] and math.isfinite(data["ratio"]):
            self._slow[data["node"]] = SlowNode(node=data["node"], host=str(data["host"]), ratio=data["ratio"])
        elif kind == "straggler" or (kind == "node" and data.get("change") in ("lost", "left out")):
            self._slow.pop(str(data.get("node")), None)
        elif kind == "end":
            self._slow.clear()
            self._pause()
            self._outcome = data["outcome"]
            self._error = data.get("error", "")
            self._waiting_for = None

    def _add_step(self, data: Mapping[str, Any]) -> None:
        step, seconds = data["step"], data["seconds"]
        if data["first"]:
            self._spent["restarts"] += max(0.0, self._uncharged(self._now) - seconds)
        elif len(self._recent) == 1 and len(self._reached) > 1:
            # What the first step took beyond the second was warming up: compiling, connecting, filling queues.
            warm_up = max(0.0, self._reached[-1] - self._reached[-2] - seconds)
            self._reached[-1] -= warm_up
            self._spent["steps"] -= warm_up
            self._spent["restarts"] += warm_up
        before = step - 1 - self._base
        if not self._reached or not 0 <= before < len(self._reached) + _MAX_STEP_GAP:
            self._base = step - 1
            self._reached = array("d", [0.0])
            before = 0
        del self._reached[before + 1 :]
        self._reached.extend(self._reached[-1:] * (before + 1 - len(self._reached)))  # steps that were never reported
        self._reached.append(self._reached[-1] + self._charge("steps", seconds))
        self._step = step
        self._stepped_at = self._now
        self._taken += 1
        self._recent.append(data)

    def _charge(self, part: str, seconds: float) -> float:
        seconds = min(seconds, self._uncharged(self._now))
        self._spent[part] += seconds
        self._worked_until = self._now
        return seconds

    def _pause(self) -> None:
        """Charge the time until now, with training over since its last step."""
        self._generation = None
        self._workers = 0
        self._spent = self._totals(self._now)

    def _totals(self, now: float) -> dict[str, float]:
        spent = dict(self._spent)
        between_steps = self._uncharged(self._worked_until)
        spent["saves"] += between_steps
        if self._generation is None:
            spent[self._idle_part()] += self._uncharged(now) - between_steps
        return spent

    def _uncharged(self, until: float) -> float:
        """Return the seconds up to `until` that no part of SPENT_ON has been given yet."""
        assert self._began is not None
        return max(0.0, until - self._began - sum(self._spent.values()))

    def _idle_part(self) -> str:
        if self._stopping or self._step >= self._steps:
            return "saves"
        return "restarts" if self._waiting_for is None else "waiting"

    def _activity(self) -> str:
        if self._outcome:
            return "ended"
        part = self._idle_part()
        if part != "restarts":
            return "saving" if part == "saves" else "waiting"
        if self._generation is not None:
            return "training"
        return "restarting" if self._resumed else "starting"

    def _note_resume_point(self, step: int) -> None:
        """Keep a step that a later driver may resume from: every recent one, and ever fewer of the older."""
        self._resume_points.append(step)
        if len(self._resume_points) > _MAX_RESUME_POINTS:
            del self._resume_points[1 : _MAX_RESUME_POINTS // 2 : 2]
