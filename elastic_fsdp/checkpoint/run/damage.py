"""Looking for damage in one checkpoint."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from elastic_fsdp.checkpoint.io.frozen import in_frozen_weights
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.errors import CheckpointDamaged, FrozenDamaged
from elastic_fsdp.storage import Storage

_SECONDS_BETWEEN_LINES = 10


def find_damage(
    directory: Storage, checksum: str | None, *, every_byte: bool, checked: dict[tuple[str, str], str] | None = None
) -> str:
    """What is wrong with a checkpoint, or nothing. Without `every_byte`, only manifests and sizes are checked.

    `checked` remembers what was found in frozen weights, so that they are read once for all checkpoints.
    """
    checked = {} if checked is None else checked
    try:
        checkpoint = Checkpoint.open(directory, checksum)
        if every_byte:
            _verify(directory.uri.rpartition("/")[2], checkpoint)
            if (frozen := checkpoint.frozen) and (named := checkpoint.manifest.frozen):
                if named[:2] not in checked:
                    checked[named[:2]] = _damage_in_frozen(named.name, frozen)
                if fault := checked[named[:2]]:
                    return fault
        checkpoint.check_sizes()
    except CheckpointDamaged as error:
        return str(error)
    return ""


def _damage_in_frozen(name: str, frozen: Checkpoint) -> str:
    try:
        with in_frozen_weights():
            _verify(name, frozen)
    except FrozenDamaged as error:
        return (
            f"{error}. Put that file back: one step of the same command in a new run, on as many workers as stored "
            "it, writes it again. Or, if the job is still running, move it away and ask for a save "
            "(`elastic-fsdp save`), which stores the weights afresh"
        )
    return ""


def _verify(name: str, checkpoint: Checkpoint) -> None:
    with _progress(name, checkpoint.manifest.nbytes) as advance:
        checkpoint.verify(advance)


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
