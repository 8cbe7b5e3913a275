"""What the user sees: a progress bar on a terminal, and plain periodic lines in a job's log."""

import sys
from collections import deque
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from elastic_fsdp.observe.events import Event
from elastic_fsdp.observe.throughput import RECENT_STEPS, pace_of
from elastic_fsdp.text import count, duration, printable

LINE_SECONDS = 10.0  # Between two lines of progress in a log.
_BRIEF_SAMPLES = 3
_BRIEF_CHARACTERS = 200
_STYLES = {"warning": "yellow", "fault": "yellow", "waiting": "yellow", "straggler": "yellow", "output": "dim"}


class ProgressDisplay:
    def __init__(self, steps: int, stream: TextIO | None = None, *, bar: bool = True, all_text: bool = False) -> None:
        self._steps = steps
        self._stream = stream or sys.stdout
        self._recent: deque[Event] = deque(maxlen=RECENT_STEPS)
        self._checkpoint: int | None = None
        self._last_line = 0.0
        self._all_text = all_text
        self._last_text = (0.0, 0)  # When text was last shown, and of which step.
        self._console = Console(file=self._stream, markup=False, highlight=False, emoji=False)
        self._console.is_interactive &= bar
        self._bar: Progress | None = None

    def __call__(self, event: Event) -> None:
        if event.kind in ("start", "checkpoint", "rollback"):
            self._checkpoint = event.data["step"] or None
        elif event.kind == "resume":
            self._recent.clear()
            self._last_line = 0.0
        elif event.kind == "step":
            self._recent.append(event)
            self._show_step(event)
        elif event.kind == "text":
            self._show_text(event)
        elif event.kind == "end":
            if self._recent and event.data["outcome"] == "finished" and event.data["step"] < self._steps:
                self._show(self._status(ended_early=True))
            self.close()
        if event.message:
            self._print(event.message, _STYLES.get(event.kind))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show_step(self, event: Event) -> None:
        due = event.time - self._last_line >= LINE_SECONDS or event.data["step"] == self._steps
        if due or self._console.is_interactive:
            self._last_line = event.time
            self._show(self._status())

    def _show(self, status: str) -> None:
        if not self._console.is_interactive:
            self._print(status)
            return
        if self._bar is None:
            text = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
            self._bar = Progress(BarColumn(bar_width=16), text, console=self._console, refresh_per_second=4)
            self._bar.add_task("", total=self._steps)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=self._recent[-1].data["step"], description=status)

    def _show_text(self, event: Event) -> None:
        step, texts = event.data["step"], event.data["texts"]
        shown_at, shown_step = self._last_text
        if step not in (shown_step, self._steps) and event.time - shown_at < LINE_SECONDS:
            return
        self._last_text = (event.time, step)
        heading = f"{event.data['name']} at step {step}"
        if self._all_text:
            samples = ["\n    ".join(map(printable, text.expandtabs().split("\n"))) for text in texts]
        else:
            samples = [_brief(text) for text in texts[:_BRIEF_SAMPLES]]
            heading += f", {len(samples)} of {len(texts)}" if len(samples) < len(texts) else ""
        self._print(f"{printable(heading)}:" + "".join(f"\n  > {sample}" for sample in samples))

    def _status(self, *, ended_early: bool = False) -> str:
        last = self._recent[-1].data
        pace = pace_of(event.data for event in self._recent)
        parts = [
            f"step {last['step']}/{self._steps}",
            f"loss {last['metrics']['loss']:.4g}" if last.get("weight") != 0 else "nothing to train on",
            pace.throughput,
            *pace.on_gpus,
            count(last["workers"], "worker"),
            "ended early" if ended_early else f"{duration((self._steps - last['step']) * pace.step_seconds)} left",
            "no checkpoint yet" if self._checkpoint is None else f"last checkpoint {self._checkpoint}",
        ]
        return " | ".join(parts)

    def _print(self, text: str, style: str | None = None) -> None:
        try:
            if self._console.is_interactive:
                self._console.print(text, style=style, soft_wrap=True)
            else:
                print(text, file=self._stream, flush=True)
        except (OSError, UnicodeError):
            pass  # a closed terminal or pipe is no reason to lose a run


def _brief(text: str) -> str:
    line = printable(text[:_BRIEF_CHARACTERS].replace("\n", "\\n").replace("\t", " "))
    return line + "..." * (len(text) > _BRIEF_CHARACTERS)
