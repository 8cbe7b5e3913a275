"""Reading a run's log, and adding its records up to a state."""

import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from elastic_fsdp.checkpoint.run import records
from elastic_fsdp.checkpoint.run.attempts import MANIFEST, list_attempts
from elastic_fsdp.checkpoint.run.records import Record, RunState, Summary, Unreadable, record_name
from elastic_fsdp.errors import CheckpointError, ObjectMissing
from elastic_fsdp.storage import ObjectTooLarge, Storage

SUMMARY = "summary.json"
PROBE = "log/.probe"
_BATCH = 64


@dataclass(frozen=True)
class Reading:
    """What was found under one number: a record, or what is wrong with it."""

    number: int
    record: Record | None = None
    checksum: str = ""
    fault: str = ""

    @property
    def missing(self) -> bool:
        return self.fault == "is missing"

    def __str__(self) -> str:
        return f"{record_name(self.number)} {self.fault}"


def apply(summary: Summary, record: Record, checksum: str) -> None:
    """Advance `summary` past `record`."""
    summary.length, summary.last = record.number + 1, checksum
    state, event = summary.state, record.event
    if record.deleted:
        deleted = set(record.deleted)
        state.undeleted = [directory for directory in state.undeleted if directory not in deleted]
    match event:
        case records.Claim():
            state.driver = records.Driver(
                id=record.driver or record.nonce, time=record.time, host=event.host, settings=event.settings
            )
            state.barred = []
        case records.Committed():
            state.entries[event.commit.directory] = records.Entry(commit=event.commit)
            state.ever_committed = True
        case records.Retirement():
            for directory in event.directories:
                if state.entries.pop(directory, None) is None and record.driver is None:
                    state.barred.append(directory)
            state.undeleted = list(dict.fromkeys(state.undeleted + event.directories))
        case records.Damage():
            _set_status(state, event.directory, "damaged", event.reason)
        case records.Rewind():
            for directory in event.set_aside:
                _set_status(state, directory, "set aside")
            _set_status(state, event.directory, "live")
            if record.driver is None:
                end_claim(state, "fenced by a rewind")
        case records.StopRequest():
            if state.driver:
                state.driver.stop_requested = True
        case records.Release():
            end_claim(state, event.outcome)
        case records.Repair():
            summary.state = event.state.model_copy(deep=True)


def end_claim(state: RunState, outcome: str) -> None:
    if state.driver and state.driver.outcome is None:
        state.driver.outcome = outcome


def _set_status(state: RunState, directory: str, status: str, reason: str = "") -> None:
    if entry := state.entries.get(directory):
        state.entries[directory] = entry.model_copy(update={"status": status, "reason": reason})


def read_record(storage: Storage, number: int) -> Reading:
    name = record_name(number)
    try:
        record, checksum = records.decode_record(_get(storage, name), f"{storage.uri}/{name}")
    except ObjectMissing:
        return Reading(number, fault="is missing")
    except Unreadable as error:
        return Reading(number, fault=str(error))
    if record.number != number:
        return Reading(number, fault=f"holds record {record.number}")
    return Reading(number, record, checksum)


def read_summary(storage: Storage) -> Summary:
    """The stored summary. One that is absent or damaged counts as that of no records, since they can replace it."""
    try:
        return records.decode_summary(_get(storage, SUMMARY), f"{storage.uri}/{SUMMARY}")
    except (ObjectMissing, Unreadable):
        return Summary()


def _get(storage: Storage, name: str) -> bytes:
    try:
        return storage.get(name, limit=records.MAX_BYTES)
    except ObjectTooLarge:
        raise Unreadable(records.TOO_LARGE) from None


def list_numbers(storage: Storage, start: int) -> list[int]:
    names = storage.list("log/", after=record_name(start - 1) if start else "")
    numbers = map(records.record_number, names)
    return sorted(number for number in numbers if number is not None and number >= start)


def scan(storage: Storage, start: int, numbers: Sequence[int]) -> Iterator[Reading]:
    """Read the records `numbers`, none of them below `start`. Of a gap, only the first number is reported."""
    expected = start
    with ThreadPoolExecutor(1 if storage.is_local else 16) as pool:
        for first in range(0, len(numbers), _BATCH):
            batch = numbers[first : first + _BATCH]
            spread = map if storage.is_local or len(batch) == 1 else pool.map
            for reading in spread(lambda number: read_record(storage, number), batch):
                # A listing may overlook a record that was created while it ran.
                while expected < reading.number:
                    unlisted = read_record(storage, expected)
                    yield unlisted
                    expected = reading.number if unlisted.missing else expected + 1
                yield reading
                expected += 1


def fault_of(reading: Reading, previous: str) -> str:
    """What keeps `reading` from following the record whose checksum is `previous`; empty if nothing does."""
    if reading.record is None:
        return str(reading)
    if reading.record.previous != previous and not isinstance(reading.record.event, records.Repair):
        return f"{record_name(reading.number)} does not follow from the record before it (are two runs mixed?)"
    return ""


def load(storage: Storage, known: Summary | None = None) -> Summary:
    """The run's present state, read on from `known` or from the stored summary."""
    summary = known.model_copy(deep=True) if known and known.length else read_summary(storage)
    start, fault = summary.length, ""
    if start and not (known and known.length):
        newest = read_record(storage, start - 1)
        if newest.checksum != summary.last:
            fault = str(newest) if newest.fault else f"{SUMMARY} does not match {record_name(newest.number)}"
    for reading in scan(storage, start, list_numbers(storage, start)):
        repaired = reading.record is not None and isinstance(reading.record.event, records.Repair)
        fault = "" if repaired else fault or fault_of(reading, summary.last)
        if reading.record and not fault:
            apply(summary, reading.record, reading.checksum)
    if not fault and not start and (fault := lost_end(storage, summary)) and read_summary(storage).length:
        return load(storage)  # a driver began meanwhile
    if fault:
        raise damaged_log(storage, fault)
    return summary


def lost_end(storage: Storage, summary: Summary) -> str:
    """With no stored summary to say how long the log was: any sign in the directories that it was longer."""
    attempts, state = list_attempts(storage), summary.state
    if attempts and not summary.length:
        return "it holds checkpoints, but log/ is missing or empty"
    for directory, objects in attempts.items():
        if MANIFEST in objects and directory not in state.entries and directory not in state.undeleted:
            return f"no record mentions {directory}, so {record_name(summary.length)} seems to be missing"
    return ""


def damaged_log(storage: Storage, fault: str) -> CheckpointError:
    return CheckpointError(
        f"the log of {storage.uri} is damaged: {fault}. If the run is being copied, let the copy finish. Otherwise "
        f"`elastic-fsdp repair {shlex.quote(storage.uri)}` rebuilds the log from what is left, and deletes nothing"
    )
