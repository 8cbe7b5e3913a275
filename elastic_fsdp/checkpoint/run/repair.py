"""Checking every record of a log, and the way back when some are damaged or gone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from elastic_fsdp.checkpoint.format.manifest import wrong_size
from elastic_fsdp.checkpoint.format.manifest_json import decode
from elastic_fsdp.checkpoint.format.spec import MANIFEST, MAX_MANIFEST_BYTES
from elastic_fsdp.checkpoint.run import records, replay
from elastic_fsdp.checkpoint.run.attempts import is_frozen, list_attempts, parse_directory
from elastic_fsdp.checkpoint.run.damage import find_damage
from elastic_fsdp.checkpoint.run.log import append
from elastic_fsdp.checkpoint.run.records import Commit, Entry, FrozenWeights, LogSummary, RunState
from elastic_fsdp.checkpoint.run.retention import is_pinned
from elastic_fsdp.errors import CheckpointDamaged
from elastic_fsdp.storage import Storage


@dataclass(frozen=True)
class Repaired:
    faults: list[str]  # What was wrong. With none, nothing was written.
    exact: bool  # Whether the summary or the records held the whole state, so that nothing had to be inferred.
    # Checkpoints of which no record was left. Those that lack an object are marked as damaged.
    recovered: Sequence[Entry] = ()
    # Directories without a record or a readable manifest, which count as attempts that were never committed.
    left_out: Sequence[str] = ()


def audit(storage: Storage) -> list[str]:
    """What is wrong with the records since the last repair, and with the summary."""
    summary = replay.read_summary(storage)
    faults: list[str] = []
    previous: str | None = ""
    length = 0
    for found in replay.scan(storage, 0):
        length = found.number + 1
        if found.is_repair:
            faults = []
        elif fault := replay.fault_of(found, previous):
            faults.append(fault)
        if found.record and length == summary.length and found.checksum != summary.last:
            faults.append(f"{replay.SUMMARY} does not match {records.record_name(found.number)}")
        previous = found.checksum or None
    if length < summary.length:
        more = " and those after it are" if summary.length - length > 1 else " is"
        faults.append(f"{records.record_name(length)}{more} missing")
    # Read again, since a new run's first driver may have begun meanwhile.
    if not summary.length and not replay.read_summary(storage).length:
        if storage.exists(replay.SUMMARY) and length:
            faults.append(f"{replay.SUMMARY} is damaged")
        if not faults and (fault := replay.missing_records(storage, _salvage(storage)[0])):
            faults.append(fault)
    return faults


def repair(storage: Storage, *, known_length: int = 0) -> Repaired:
    """Append a record that holds the run's whole state, from which readers start afresh. Deletes nothing.

    `known_length` is a length that the log once had. The numbers go on from there, since they order the drivers.
    """
    faults = audit(storage)
    while faults:
        summary, exact = _salvage(storage)
        result = Repaired(faults, exact)
        if not exact:
            result = Repaired(faults, exact, *_reconcile(storage, summary.state))
            summary.length = max(summary.length, known_length)
        if append(storage, summary, records.Repair(state=summary.state), driver=None, deleted=[]):
            return result
    return Repaired([], exact=True)


def _salvage(storage: Storage) -> tuple[LogSummary, bool]:
    """Add up all the records that can be read. Also returns whether that was all of them."""
    summary = replay.read_summary(storage)
    if summary.length and replay.read_record(storage, summary.length - 1).checksum not in ("", summary.last):
        summary = LogSummary()  # It is another log's.
    start = summary.length
    exact = True
    for found in replay.scan(storage, start):
        if found.is_repair:
            exact = True
        elif replay.fault_of(found, summary.last):
            exact = False
        if found.record:
            replay.apply(summary, found.record, found.checksum)
        summary.length = found.number + 1
    return summary, exact and (start > 0 or not replay.missing_records(storage, summary))


def _reconcile(storage: Storage, state: RunState) -> tuple[list[Entry], list[str]]:
    """Make up for lost records from the directories themselves. Returns what was taken in, and what was not."""
    # A lost record may have been a claim, so nobody's claim can be relied on.
    replay.end_claim(state, "fenced by a repair")
    attempts = list_attempts(storage)
    entries = [entry for directory, entry in state.entries.items() if directory in attempts]
    unknown = attempts.keys() - state.entries.keys() - set(state.undeleted)
    taken = (_recover(storage, name, attempts) for name in unknown if not is_frozen(name))
    recovered = sorted(filter(None, taken), key=_age)
    for found in recovered:
        later = (index for index, entry in enumerate(entries) if _age(entry) > _age(found))
        entries.insert(next(later, len(entries)), found)
    state.entries = {entry.commit.directory: entry for entry in entries}
    # Where even a damaged directory may have been a commit, starting from step 0 would hide a loss.
    state.ever_committed = state.ever_committed or bool(attempts)
    state.first_step = 0  # The first commit's record may be among the lost.
    return recovered, sorted(unknown - state.in_use)


def _recover(storage: Storage, directory: str, attempts: dict[str, dict[str, int]]) -> Entry | None:
    """Make a directory's entry from its manifest, which was written only after every rank had confirmed."""
    objects = attempts[directory]
    if not 0 < objects.get(MANIFEST, 0) <= MAX_MANIFEST_BYTES:
        return None
    data = storage.get(f"{directory}/{MANIFEST}", limit=MAX_MANIFEST_BYTES)
    try:
        manifest = decode(data, f"{storage.uri}/{directory}/{MANIFEST}")
    except CheckpointDamaged:
        return None
    step, started = parse_directory(directory) or (0, 0.0)
    checksum = json.loads(data)["checksum"]
    info = manifest.info
    metrics = {name: value for name, value in (info.get("metrics") or {}).items() if isinstance(value, int | float)}
    pinned = is_pinned(step, (info.get("config") or {}).get("keep_every"))
    world_size, end = info.get("world_size", 0), (info.get("end_of", 0), info.get("stop_rule", ""))
    commit = Commit(step, directory, checksum, world_size, manifest.nbytes, metrics, started, pinned, *end)
    problem = wrong_size(manifest.objects, objects)
    if manifest.frozen:
        shared = f"checkpoints/{manifest.frozen.name}"
        nbytes = sum(size for name, size in attempts.get(shared, {}).items() if name != MANIFEST)
        commit = replace(commit, frozen=FrozenWeights(shared, manifest.frozen.checksum, nbytes))
        problem = problem or find_damage(storage.child(directory), checksum, every_byte=False)
    return Entry(commit=commit, status="damaged", reason=problem) if problem else Entry(commit=commit)


def _age(entry: Entry) -> tuple[float, int]:
    step, started = parse_directory(entry.commit.directory) or (entry.commit.step, entry.commit.time)
    return started, step
