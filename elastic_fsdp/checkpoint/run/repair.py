"""Checking every record of a log, and the way back when some are damaged or gone."""

import json
import secrets
import time
from dataclasses import dataclass

from elastic_fsdp.checkpoint.format.manifest import wrong_size
from elastic_fsdp.checkpoint.format.manifest_json import MAX_MANIFEST_BYTES, decode
from elastic_fsdp.checkpoint.run import records, replay
from elastic_fsdp.checkpoint.run.attempts import MANIFEST, list_attempts, parse_directory
from elastic_fsdp.checkpoint.run.log import append
from elastic_fsdp.checkpoint.run.records import Commit, Entry, RunState, Summary
from elastic_fsdp.checkpoint.run.retention import is_pinned
from elastic_fsdp.errors import CheckpointDamaged
from elastic_fsdp.storage import Storage


@dataclass(frozen=True)
class Repaired:
    faults: list[str]
    """What was wrong. With none, nothing was written."""
    exact: bool
    """Whether the summary or the records held the whole state, so that nothing had to be inferred."""
    recovered: list[Entry]
    """Checkpoints of which no record was left. Those that lack an object are marked as damaged."""
    left_out: list[str]
    """Directories without a record or a readable manifest, which count as attempts that were never committed."""


def audit(storage: Storage) -> list[str]:
    """What is wrong with the records since the last repair, and with the summary."""
    summary = replay.read_summary(storage)
    faults: list[str] = []
    previous: str | None = ""
    length = 0
    for reading in replay.scan(storage, 0, replay.list_numbers(storage, 0)):
        record, length = reading.record, reading.number + 1
        if record and isinstance(record.event, records.Repair):
            faults = []
        elif fault := replay.fault_of(reading, record.previous if record and previous is None else previous or ""):
            faults.append(fault)
        if record and length == summary.length and reading.checksum != summary.last:
            faults.append(f"{replay.SUMMARY} does not match {records.record_name(reading.number)}")
        previous = reading.checksum if record else None
    if length < summary.length:
        more = " and those after it are" if summary.length - length > 1 else " is"
        faults.append(f"{records.record_name(length)}{more} missing")
    # Read again, since a new run's first driver may have begun meanwhile.
    if not summary.length and not replay.read_summary(storage).length:
        if storage.exists(replay.SUMMARY) and length:
            faults.append(f"{replay.SUMMARY} is damaged")
        if not faults and (fault := replay.lost_end(storage, _salvage(storage)[0])):
            faults.append(fault)
    return faults


def repair(storage: Storage, *, known_length: int = 0) -> Repaired:
    """Append a record that holds the run's whole state, from which readers start afresh. Deletes nothing.

    `known_length` is a length that the log once had. The numbers go on from there, since they order the drivers.
    """
    faults = audit(storage)
    while faults:
        summary, exact = _salvage(storage)
        recovered, left_out = ([], []) if exact else _reconcile(storage, summary.state)
        if not exact:
            summary.length = max(summary.length, known_length)
        record = records.Record(
            number=summary.length,
            previous="",
            nonce=secrets.token_hex(8),
            time=time.time(),
            driver=None,
            event=records.Repair(state=summary.state),
        )
        if append(storage, summary, record):
            return Repaired(faults, exact, recovered, left_out)
    return Repaired([], True, [], [])


def _salvage(storage: Storage) -> tuple[Summary, bool]:
    """The sum of all that can be read, and whether that was everything."""
    summary = replay.read_summary(storage)
    if summary.length and replay.read_record(storage, summary.length - 1).checksum not in ("", summary.last):
        summary = Summary()  # it is another log's
    start = summary.length
    exact = True
    for reading in replay.scan(storage, start, replay.list_numbers(storage, start)):
        if reading.record and isinstance(reading.record.event, records.Repair):
            exact = True
        elif replay.fault_of(reading, summary.last):
            exact = False
        if reading.record:
            replay.apply(summary, reading.record, reading.checksum)
        summary.length = reading.number + 1
    return summary, exact and (start > 0 or not replay.lost_end(storage, summary))


def _reconcile(storage: Storage, state: RunState) -> tuple[list[Entry], list[str]]:
    """Make up for lost records from the directories themselves. Returns what was taken in, and what was not."""
    # A lost record may have been a claim, so nobody's claim can be relied on.
    replay.end_claim(state, "fenced by a repair")
    attempts = list_attempts(storage)
    entries = [entry for directory, entry in state.entries.items() if directory in attempts]
    unknown = attempts.keys() - state.entries.keys() - set(state.undeleted)
    recovered = sorted((entry for name in unknown if (entry := _recover(storage, name, attempts[name]))), key=_age)
    for found in recovered:
        later = (index for index, entry in enumerate(entries) if _age(entry) > _age(found))
        entries.insert(next(later, len(entries)), found)
    state.entries = {entry.commit.directory: entry for entry in entries}
    # Where even a damaged directory may have been a commit, starting from step 0 would hide a loss.
    state.ever_committed = state.ever_committed or bool(attempts)
    return recovered, sorted(unknown - state.entries.keys())


def _recover(storage: Storage, directory: str, objects: dict[str, int]) -> Entry | None:
    """The entry that a directory deserves. Its manifest was written only after every rank had confirmed."""
    if not 0 < objects.get(MANIFEST, 0) <= MAX_MANIFEST_BYTES:
        return None
    data = storage.get(f"{directory}/{MANIFEST}", limit=MAX_MANIFEST_BYTES)
    try:
        manifest = decode(data, f"{storage.uri}/{directory}/{MANIFEST}")
    except CheckpointDamaged:
        return None
    step, started = parse_directory(directory) or (0, 0.0)
    info, checksum = manifest.info, json.loads(data)["checksum"]
    metrics = {name: value for name, value in (info.get("metrics") or {}).items() if isinstance(value, int | float)}
    pinned = is_pinned(step, (info.get("config") or {}).get("keep_every"))
    commit = Commit(step, directory, checksum, info.get("world_size", 0), manifest.nbytes, metrics, started, pinned)
    problem = wrong_size(manifest.objects, objects)
    return Entry(commit=commit, status="damaged", reason=problem) if problem else Entry(commit=commit)


def _age(entry: Entry) -> tuple[float, int]:
    step, started = parse_directory(entry.commit.directory) or (entry.commit.step, entry.commit.time)
    return started, step
