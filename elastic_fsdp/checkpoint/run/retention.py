"""Which checkpoints to keep."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from elastic_fsdp.checkpoint.run.records import Commit, RunState


def expired(
    commits: Sequence[Commit],
    *,
    keep: int,
    keep_every: int | None = None,
    keep_best: str | None = None,
    protect: Iterable[Commit] = (),
) -> list[Commit]:
    """Those of `commits`, oldest first, that no rule keeps. The newest is always kept."""
    reasons = _reasons(commits, keep, keep_every, keep_best)
    protected = {commit.directory for commit in protect}
    return [commit for commit in commits if not reasons[commit.directory] and commit.directory not in protected]


def _reasons(
    commits: Sequence[Commit], keep: int, keep_every: int | None, keep_best: str | None
) -> dict[str, list[str]]:
    """For each commit's directory, the rules that keep it."""
    reasons: dict[str, list[str]] = {commit.directory: [] for commit in commits}
    for commit in commits[-max(keep, 1) :]:
        reasons[commit.directory].append("latest" if commit is commits[-1] else "recent")
    for commit in commits:
        if commit.pinned or is_pinned(commit.step, keep_every):
            reasons[commit.directory].append("for good")
    if keep_best and (best := best_of(commits, keep_best)):
        reasons[best.directory].append(f"best eval/{metric_of(keep_best)}")
    return reasons


def best_of(commits: Sequence[Commit], keep_best: str) -> Commit | None:
    """`keep_best` is such as "max:accuracy". The earliest among equals wins."""
    metric = f"eval/{metric_of(keep_best)}"
    pick = max if keep_best.startswith("max:") else min
    scored = [commit for commit in commits if math.isfinite(commit.metrics.get(metric, math.nan))]
    return pick(scored, key=lambda commit: commit.metrics[metric]) if scored else None


def metric_of(keep_best: str) -> str:
    """The metric's name as an evaluation gives it."""
    return keep_best.rpartition(":")[2].removeprefix("eval/")


def is_pinned(step: int, keep_every: object) -> bool:
    """Whether `keep_every` names this step. It is as it was stored, so it may be anything."""
    return isinstance(keep_every, int) and keep_every > 0 and step % keep_every == 0


def why_kept(state: RunState) -> dict[str, list[str]]:
    """For each directory in a run's log, why it is still there, going by the last driver's settings."""
    settings: dict[str, Any] = state.driver.settings if state.driver else {}
    live = state.with_status("live")
    keep = settings.get("keep") or len(live)
    reasons = _reasons(live, keep, settings.get("keep_every"), settings.get("keep_best"))
    for directory, entry in state.entries.items():
        if entry.status != "live":
            reasons[directory] = [f"{entry.status}: {entry.reason}" if entry.reason else entry.status]
    return {directory: found or ["until the next commit"] for directory, found in reasons.items()}
