"""Removing what interrupted saves have left in a run."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from elastic_fsdp.checkpoint.run import replay
from elastic_fsdp.checkpoint.run.attempts import list_attempts, parse_directory, split_name
from elastic_fsdp.checkpoint.run.locate import find_commit
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import Commit, RunState, record_number
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Upload

_STALE_SECONDS = 3600  # A record is written in milliseconds, so a temporary file of this age has lost its writer.


@dataclass(frozen=True)
class Garbage:
    directories: dict[str, int]  # What is to go, with the bytes in each.
    uploads: list[Upload]
    spared: list[str]  # Attempts that the run's driver may still be writing.


def find_garbage(log: RunLog, *, force: bool = False, remove: Iterable[int | str] = ()) -> Garbage:
    """Uncommitted attempts, unfinished retirements and abandoned uploads, and the checkpoints named in `remove`."""
    # The log is read last: what a driver claims or commits during the listing is then known, and is left alone.
    attempts = list_attempts(log.storage)
    uploads = log.storage.uploads()
    log.refresh()
    state = log.state
    owners = {upload: parts[0] for upload in uploads if (parts := split_name(upload.name))}
    uncommitted = sorted({*attempts, *owners.values()} - state.in_use)
    spared = [directory for directory in uncommitted if not force and _may_be_in_flight(directory, state)]
    chosen = [_only_match(log, wanted) for wanted in remove]
    if log.latest in chosen:
        raise CheckpointError(
            "the latest checkpoint cannot be removed, since the run resumes from it; rewind to another one first"
        )
    doomed = [name for name in uncommitted if name not in spared] + [commit.directory for commit in chosen]
    staying = {entry.commit.frozen for entry in state.entries.values() if entry.commit not in chosen}
    doomed += [directory for directory, frozen in state.frozen.items() if frozen not in staying]
    sizes = {directory: sum(attempts.get(directory, {}).values()) for directory in doomed}
    abandoned = {upload for upload, owner in owners.items() if owner not in spared}
    return Garbage(sizes, [upload for upload in uploads if upload in abandoned or _is_stale_log_write(upload)], spared)


def collect(log: RunLog, garbage: Garbage) -> list[str]:
    """Delete `garbage`, and return the directories that went. An attempt that was committed meanwhile stays."""
    entries = log.state.entries
    commits = [entries[directory].commit for directory in garbage.directories if directory in entries]
    log.discard(*(directory for directory in garbage.directories if directory not in entries))
    log.retire(commits)
    for upload in garbage.uploads:
        log.storage.abort(upload)
    in_use = log.state.in_use
    return [directory for directory in garbage.directories if directory not in in_use]


def _only_match(log: RunLog, wanted: int | str) -> Commit:
    """Find a commit, but refuse to guess between two at one step, as there are after damage or a rewind."""
    matches = [entry for entry in log.state.entries.values() if entry.commit.step == wanted]
    if len(matches) > 1:
        listed = "".join(f"\n  {entry.commit.directory} ({entry.status})" for entry in matches)
        raise CheckpointError(f"step {wanted} has {len(matches)} checkpoints; give --remove one of these:{listed}")
    return find_commit(log, wanted)


def _may_be_in_flight(directory: str, state: RunState) -> bool:
    """Guess from the times in the names. A wrong guess costs the driver a save, never a commit: the log sees to it."""
    attempt = parse_directory(directory)
    if attempt is None or state.driver is None or not state.driven or directory in state.undeleted:
        return False
    step, started = attempt
    overtaken = any(other and other[0] > step and other[1] >= started for other in map(parse_directory, state.entries))
    return started + 1 > state.driver.time and not overtaken


def _is_stale_log_write(upload: Upload) -> bool:
    ours = upload.name in (replay.SUMMARY, replay.PROBE) or record_number(upload.name) is not None
    return ours and time.time() - upload.started > _STALE_SECONDS
