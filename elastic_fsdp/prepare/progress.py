"""What the user sees: a progress bar on a terminal, and plain periodic lines in a job's log."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, TextColumn
from rich.progress import Progress as Bar
from rich.table import Column

from elastic_fsdp.prepare.worker import Progress, Task
from elastic_fsdp.text import count, duration, size

LINE_SECONDS = 10.0  # Between two lines in a log.
_RECENT_SECONDS = 60.0  # The speed is that of so long a time.


class Display:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._sizes = {task.piece: task.nbytes for task in tasks}
        self._total = max(1, sum(self._sizes.values()))
        self._progress: dict[int, Progress] = {}
        self._recent: deque[tuple[float, int]] = deque()
        self._console = Console(markup=False, highlight=False, emoji=False)
        self._last_line = time.monotonic()
        text = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
        self._bar = Bar(BarColumn(bar_width=16), text, console=self._console, refresh_per_second=4)
        self._bar.add_task("starting", total=self._total)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def update(self, progress: Mapping[int, Progress], finished: set[int]) -> None:
        """`progress` has the pieces that have news, and `finished` all that are done."""
        now = time.monotonic()
        self._progress |= progress
        read = {piece: nbytes for piece, (nbytes, _) in self._progress.items()}
        nbytes = sum((read | {piece: self._sizes[piece] for piece in finished}).values())
        tokens = sum(tokens for _, tokens in self._progress.values())
        parts = [
            f"{nbytes / self._total:.0%} of {size(self._total)}",
            f"{len(finished)}/{count(len(self._sizes), 'piece')}",
            f"{tokens:,} tokens",
        ]
        done = len(finished) == len(self._sizes)
        if not self._progress:
            parts.append("waiting for workers")
        elif not done:
            parts += self._pace(now, nbytes)
        status = " | ".join(parts)
        self._bar.update(self._bar.task_ids[0], completed=nbytes, description=status)
        if not self._console.is_interactive and (done or now - self._last_line >= LINE_SECONDS):
            self._last_line = now
            print(status, flush=True)

    def _pace(self, now: float, nbytes: int) -> list[str]:
        self._recent.append((now, nbytes))
        while now - self._recent[0][0] > _RECENT_SECONDS:
            self._recent.popleft()
        then, before = self._recent[0]
        if nbytes <= before:
            return []
        speed = (nbytes - before) / (now - then)
        return [f"{size(speed)}/s", f"{duration((self._total - nbytes) / speed)} left"]
