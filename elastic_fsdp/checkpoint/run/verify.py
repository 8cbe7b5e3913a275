"""The `verify` command: checks a run's log, and has `io/fetch.py` check its checkpoints against their checksums."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from elastic_fsdp.checkpoint.format.manifest import wrong_size
from elastic_fsdp.checkpoint.format.spec import MANIFEST
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import find_commit, open_run
from elastic_fsdp.checkpoint.run.repair import audit
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError
from elastic_fsdp.storage import Storage

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Finding:
    name: str  # A checkpoint's directory, or the word log.
    fault: str  # Empty if all is well.


def verify_run(storage: Storage, wanted: int | str | None = None) -> Iterator[Finding]:
    """Check the log and every checkpoint, newest first, or only the one that is `wanted`."""
    if wanted is None and storage.exists(MANIFEST):
        yield Finding(storage.uri, find_damage(storage, None, every_byte=True))
        return
    faults = audit(storage) if wanted is None else []
    if faults:
        more = f", and {len(faults) - 5} more" if len(faults) > 5 else ""
        yield Finding("log", f"{'; '.join(faults[:5])}{more}; `elastic-fsdp repair` mends it")
    try:
        log = open_run(storage)
    except CheckpointError:
        if faults:
            return
        raise
    if wanted is None and not faults:
        yield Finding("log", "")
    everything = [entry.commit for entry in reversed(log.state.entries.values())]
    for commit in everything if wanted is None else [find_commit(log, wanted)]:
        if fault := find_damage(storage.child(commit.directory), commit.checksum, every_byte=True):
            log.refresh()
        if commit.directory in log.state.entries:  # A running job may have retired it meanwhile.
            yield Finding(commit.directory, fault)


def find_damage(directory: Storage, checksum: str | None, *, every_byte: bool) -> str:
    """What is wrong with a checkpoint, or nothing. Without `every_byte`, only the manifest and sizes are checked."""
    try:
        checkpoint = Checkpoint.open(directory, checksum)
        if every_byte:
            with _progress(directory.uri.rpartition("/")[2], checkpoint.manifest.nbytes) as advance:
                checkpoint.verify(advance)
    except CheckpointDamaged as error:
        return str(error)
    return wrong_size(checkpoint.manifest.objects, directory.list()) or ""


@contextmanager
def _progress(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and now and then a line in a log."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

        columns = (*Progress.get_default_columns(), DownloadColumn(binary_units=True), TransferSpeedColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(escape(name), total=total)
            yield lambda nbytes: bar.advance(task, nbytes)
        return
    done = 0
    shown = time.monotonic()

    def advance(nbytes: int) -> None:
        nonlocal done, shown
        done += nbytes
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            print(f"{name}: {done / total:.0%} checked", file=sys.stderr, flush=True)

    yield advance
