"""How a run stands, from its log and its drivers' summaries. The log outranks the summaries."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.observe.goodput import PARTS, Goodput, account
from elastic_fsdp.observe.summary import Summary
from elastic_fsdp.text import count, duration

DEAD_SECONDS = 30.0  # A driver writes its summary every 5 s, whatever its workers are doing.


class Status:
    """A run at the time `now`. Its `state` is running, waiting, finished, stopped, failed or dead."""

    def __init__(self, log: RunLog, summaries: Mapping[str, Summary], now: float) -> None:
        driver = log.state.driver
        own = next((summary for name, summary in summaries.items() if driver and name.endswith(f"-{driver.id}")), None)
        self.run = log.storage.uri
        self.now = now
        self.driver = driver
        self.checkpoint = log.latest
        claimed_at = driver.time if driver else 0.0
        self.heard_at = own.time if own else claimed_at
        self.stepped_at = own.stepped_at if own else None
        logged_steps = driver.settings.get("steps") if driver else None
        own_steps = own.steps if own else 0
        self.steps = logged_steps if isinstance(logged_steps, int) and logged_steps else own_steps
        saved = self.checkpoint.step if self.checkpoint else 0
        saved_loss = self.checkpoint.metrics.get("loss") if self.checkpoint else None
        self.state, self.detail = _state(log, own, now - self.heard_at, self.steps)

        # What a driver that has gone did after the last checkpoint is lost.
        live = own if self.state in ("running", "waiting") else None
        self.step = live.step if live else saved
        self.loss = live.loss if live and live.pace else saved_loss
        self.workers = live.workers if live else 0
        self.slow_nodes = live.slow_nodes if live else 0
        self.slowest = live.slowest if live else []
        self.pace = live.pace if live and live.activity == "training" else None
        self.goodput = account(list(summaries.values()), self.step)

    @property
    def seconds_left(self) -> float | None:
        return max(0, self.steps - self.step) * self.pace.step_seconds if self.pace else None

    def as_json(self) -> dict[str, Any]:
        driver = self.driver
        return {
            "run": self.run,
            **{name: getattr(self, name) for name in ("state", "detail", "step", "steps", "loss", "workers")},
            "last_step_time": self.stepped_at,
            "seconds_left": self.seconds_left,
            "pace": asdict(self.pace) if self.pace else None,
            "slow_nodes": {"count": self.slow_nodes, "slowest": [slow.model_dump() for slow in self.slowest]},
            "driver": {"id": driver.id, "host": driver.host, "last_heard": self.heard_at} if driver else None,
            "checkpoint": {"step": self.checkpoint.step, "time": self.checkpoint.time} if self.checkpoint else None,
            "goodput": {"ratio": self.goodput.ratio, "wall": self.goodput.wall, **asdict(self.goodput)},
        }

    def lines(self) -> list[str]:
        goodput = self.goodput
        progress = [f"step {self.step:,}"]
        if self.steps:
            progress[0] += f" of {self.steps:,} ({min(100, 100 * self.step // self.steps)}%)"
        if self.loss is not None:
            progress.append(f"loss {self.loss:.4g}")
        if self.pace and self.seconds_left is not None:
            progress += [self.pace.throughput, f"{duration(self.seconds_left)} left"]
        stepped = f", last step {self.ago(self.stepped_at)}" if self.stepped_at else ""
        saved = self.checkpoint
        rows = {
            "run": self.run,
            "state": f"{self.state}: {self.detail}" if self.detail else self.state,
            "progress": ", ".join(progress),
            "workers": f"{self.workers}{stepped}" if self.state in ("running", "waiting") else "",
            "each GPU": ", ".join(self.pace.on_gpus) if self.pace else "",
            "slow nodes": self._describe_slow_nodes(),
            "checkpoint": f"step {saved.step:,}, {self.ago(saved.time)}" if saved else "none",
            "driver": f"on {self.driver.host}, last heard {self.ago(self.heard_at)}" if self.driver else "",
            "restarts": _describe_restarts(goodput),
            "goodput": "" if goodput.ratio is None else f"{goodput.ratio:.1%} of {duration(goodput.wall)}",
        }
        lines = [f"{name:<12}{text}" for name, text in rows.items() if text]
        for part, label in PARTS.items():
            if seconds := goodput.seconds[part]:
                lines.append(f"{'':<12}{seconds / goodput.wall:>6.1%}  {label:<20}{duration(seconds):>12}")
        if goodput.paused:
            lines.append(f"{'':<12}{describe_paused(goodput)}")
        return lines

    def ago(self, moment: float) -> str:
        return f"{duration(max(0.0, self.now - moment))} ago"

    def _describe_slow_nodes(self) -> str:
        named = [f"{slow.node[:8]} ({slow.host}) takes {slow.ratio:.1f} times as long" for slow in self.slowest[:3]]
        others = self.slow_nodes - len(named)
        return ", ".join(named) + (f", and {others:,} more" if others > 0 else "")


def _describe_restarts(goodput: Goodput) -> str:
    causes = ", ".join(f"{number} {cause}" for cause, number in goodput.restarts.items())
    text = f"{sum(goodput.restarts.values())} ({causes})" if causes else "none"
    return text + (f"; {count(goodput.steps_redone, 'step')} redone or lost" if goodput.steps_redone else "")


def describe_paused(goodput: Goodput) -> str:
    return f"not counted: {duration(goodput.paused)} between a stop or finish and the next start"


def _state(log: RunLog, own: Summary | None, silence: float, steps: int) -> tuple[str, str]:
    driver = log.state.driver
    outcome = (driver.outcome if driver else None) or (own.outcome if own else None)
    latest = log.latest
    stop_rule = driver.settings.get("stop_rule", "") if driver else ""
    if latest and steps and latest.finishes(steps, stop_rule) and (outcome or silence > DEAD_SECONDS):
        return "finished", f"it ended early, at step {latest.step:,}" if latest.step < steps else ""
    if log.state.ever_committed and latest is None and (outcome or driver is None):
        return "failed", "no good checkpoint is left"
    if outcome == "failed":
        return "failed", own.reason.strip().partition("\n")[0] if own else ""
    if outcome == "finished":
        return "stopped", "it had finished, but its latest checkpoint is now an earlier one"
    if outcome or driver is None:
        return "stopped", "the same command resumes it" if outcome in ("stopped", None) else str(outcome)
    if silence > DEAD_SECONDS:
        last = f", at step {own.step:,}" if own else ""
        return "dead", f"the driver fell silent{last}; it was killed, or cannot reach the storage"
    asked = "; asked to stop" if driver.stop_requested else ""
    if own and own.activity == "waiting":
        return "waiting", own.reason.removeprefix("waiting ") + asked
    return "running", (own.activity if own else "starting") + asked
