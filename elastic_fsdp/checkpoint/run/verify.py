"""The `verify` command: checks a run's log, and has `io/fetch.py` check its checkpoints against their checksums."""

from collections.abc import Iterator
from dataclasses import dataclass

from elastic_fsdp.checkpoint.format.spec import MANIFEST
from elastic_fsdp.checkpoint.run.damage import find_damage
from elastic_fsdp.checkpoint.run.locate import find_commit, open_run
from elastic_fsdp.checkpoint.run.repair import audit
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Storage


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
    checked: dict[tuple[str, str], str] = {}
    for commit in everything if wanted is None else [find_commit(log, wanted)]:
        if fault := find_damage(storage.child(commit.directory), commit.checksum, every_byte=True, checked=checked):
            log.refresh()
        if commit.directory in log.state.entries:  # A running job may have retired it meanwhile.
            yield Finding(commit.directory, fault)
