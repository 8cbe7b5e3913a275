"""Finding the checkpoint that a user means."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from elastic_fsdp.checkpoint.format.spec import MANIFEST
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.checkpoint.run.retention import best_of, metric_of
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError
from elastic_fsdp.storage import Location, Storage

if TYPE_CHECKING:
    from elastic_fsdp.checkpoint.io.reader import Checkpoint


def open_storage(location: Location) -> Storage:
    """The storage at a location as a user typed it, checked to be reachable."""
    storage = Storage(location)
    storage.check()
    return storage


def open_run(storage: Storage) -> RunLog:
    """The log of a run that must exist."""
    log = RunLog(storage)
    if not log.summary.length:
        hint = ", only one checkpoint" if storage.exists(MANIFEST) else ""
        raise CheckpointError(f"there is no run at {storage.uri}{hint}; give the location that training had as --run")
    return log


def find_commit(log: RunLog, wanted: int | str | None) -> Commit:
    """The latest commit, the one at a step, or the one in a directory of that name.

    Of several at one step, a live one goes before one that was set aside, and that before a damaged one.
    """
    if wanted is None:
        latest = log.resume_point()
        if latest is None:
            raise CheckpointError(f"{log.storage.uri} has no checkpoint yet; try again after its first save")
        return latest
    for status in ("live", "set aside", "damaged"):
        for commit in reversed(log.state.with_status(status)):
            if wanted in (commit.step, commit.directory, commit.directory.rpartition("/")[2]):
                return commit
    steps = sorted({entry.commit.step for entry in log.state.entries.values()})
    shown = ", ".join(map(str, steps if len(steps) <= 20 else [*steps[:5], "...", *steps[-15:]]))
    raise CheckpointError(
        f"{log.storage.uri} has no checkpoint {'at step' if isinstance(wanted, int) else 'named'} {wanted}; "
        + (f"it has steps {shown}" if steps else "it has none yet")
    )


def find_best(log: RunLog, keep_best: str | None) -> Commit:
    """The best commit by that rule, or else by the one that the run's last job had."""
    rule = keep_best or (log.state.driver.settings.get("keep_best") if log.state.driver else None)
    if not isinstance(rule, str):
        raise CheckpointError(
            f"{log.storage.uri} was trained without keep_best, so no checkpoint is its best; name a metric, as in "
            "--keep-best loss (keep_best in Config), or give a step"
        )
    if best := best_of(log.commits, rule):
        return best
    raise CheckpointError(
        f"no checkpoint of {log.storage.uri} has the metric eval/{metric_of(rule)}; `elastic-fsdp ls "
        f"{shlex.quote(log.storage.uri)}` shows those that they have"
    )


@contextmanager
def open_checkpoint(location: Location, step: int | str | None = None) -> Iterator["Checkpoint"]:
    """Open a run's checkpoint, or a checkpoint's own directory, and explain damage that is met in the block."""
    from elastic_fsdp.checkpoint.io.reader import Checkpoint

    storage = open_storage(location)
    if storage.exists(MANIFEST):
        checkpoint = Checkpoint.open(storage)
        found = checkpoint.manifest.info.get("step")
        if step is not None and step != found:
            raise CheckpointError(
                f"{storage.uri} is one checkpoint, at step {found}; to choose step {step}, give the run's location"
            )
        yield checkpoint
        return
    log = open_run(storage)
    with open_commit(log, find_commit(log, step)) as checkpoint:
        yield checkpoint


@contextmanager
def open_commit(log: RunLog, commit: Commit) -> Iterator["Checkpoint"]:
    """Open a run's checkpoint, and explain damage that is met in the block."""
    from elastic_fsdp.checkpoint.io.reader import Checkpoint

    storage = log.storage
    try:
        yield Checkpoint.open(storage.child(commit.directory), commit.checksum)
    except CheckpointDamaged as error:
        log.refresh()
        if commit.directory not in log.state.entries:
            raise CheckpointError(
                f"the job that is running in {storage.uri} retired step {commit.step} while it was being read; "
                "try again, or choose a step that is kept for longer"
            ) from error
        raise CheckpointDamaged(
            f"step {commit.step} is damaged: {error}. `elastic-fsdp verify {shlex.quote(storage.uri)}` "
            "shows which other steps are good"
        ) from error
