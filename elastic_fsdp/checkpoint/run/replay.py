"""Reading a run's log, and adding its records up to a state."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from elastic_fsdp.checkpoint.format.spec import MANIFEST
from elastic_fsdp.checkpoint.run import records
from elastic_fsdp.checkpoint.run.attempts import is_frozen, list_attempts
from elastic_fsdp.checkpoint.run.records import Driver, LogSummary, Record, RunState, Unreadable, record_name
from elastic_fsdp.errors import CheckpointError, ObjectMissing
from elastic_fsdp.storage import ObjectTooLarge, Storage

SUMMARY = "summary.json"
PROBE = "log/.probe"
_BATCH_RECORDS = 64  # Read ahead at a time.


@dataclass(frozen=True)
class ReadResult:
    """What was found under one number: a record, or what is wrong with it."""

    number: int
    record: Record | None = None
    checksum: str = ""
    fault: str = ""
    missing: bool = False

    @property
    def is_repair(self) -> bool:
        return self.record is not None and isinstance(self.record.event, records.Repair)


def apply(summary: LogSummary, record: Record, checksum: str) -> None:
    """Advance `summary` past `record`."""
    summary.length = record.number + 1
    summary.last = checksum
    state = summary.state
    if record.deleted:
        deleted = set(record.deleted)
        state.undeleted = [directory for directory in state.undeleted if directory not in deleted]
    match record.event:
        case records.Claim(host=host, settings=settings):
            state.driver = Driver(id=record.driver or record.nonce, time=record.time, host=host, settings=settings)
            state.barred = []
        case records.Committed(commit=commit):
            state.entries[commit.directory] = records.Entry(commit=commit)
            state.first_step = state.first_step if state.ever_committed else commit.step
            state.ever_committed = True
            state.left_out = []
        case records.Retirement(directories=directories):
            for directory in directories:
                if state.entries.pop(directory, None) is None and record.driver is None:
                    state.barred.append(directory)
            state.undeleted = list(dict.fromkeys(state.undeleted + directories))
        case records.Damage(directory=directory, reason=reason):
            _set_status(state, directory, "damaged", reason)
        case records.Rewind(directory=directory, set_aside=set_aside):
            for later in set_aside:
                _set_status(state, later, "set aside")
            _set_status(state, directory, "live")
            if record.driver is None:
                end_claim(state, "fenced by a rewind")
                state.left_out = []
        case records.RolledBack(left_out=left_out, set_aside=set_aside):
            for later in set_aside:
                _set_status(state, later, "set aside")
            state.left_out = [*state.left_out, left_out]
            # Where nothing was saved before the bad steps, the run begins again.
            if state.first_step >= left_out.step and not state.with_status("live"):
                state.ever_committed = False
        case records.StopRequest(successor=successor):
            if state.driver:
                state.driver.stop_requested = True
                state.driver.successor = successor
        case records.Release(outcome=outcome):
            end_claim(state, outcome)
        case records.Repair(state=repaired):
            summary.state = repaired.model_copy(deep=True)


def end_claim(state: RunState, outcome: str) -> None:
    if state.driver and state.driver.outcome is None:
        state.driver.outcome = outcome


def _set_status(state: RunState, directory: str, status: str, reason: str = "") -> None:
    if entry := state.entries.get(directory):
        state.entries[directory] = entry.model_copy(update={"status": status, "reason": reason})


def read_record(storage: Storage, number: int) -> ReadResult:
    name = record_name(number)
    try:
        record, checksum = _read(storage, name, Record)
    except ObjectMissing:
        return ReadResult(number, fault=f"{name} is missing", missing=True)
    except Unreadable as error:
        return ReadResult(number, fault=f"{name} {error}")
    if record.number != number:
        return ReadResult(number, fault=f"{name} holds record {record.number}")
    return ReadResult(number, record, checksum)


def read_summary(storage: Storage) -> LogSummary:
    """The stored summary. One that is absent or damaged counts as that of no records, since they can replace it."""
    try:
        return _read(storage, SUMMARY, LogSummary)[0]
    except (ObjectMissing, Unreadable):
        return LogSummary()


def _read(storage: Storage, name: str, model: type[records.Model]) -> tuple[records.Model, str]:
    try:
        return records.decode(model, storage.get(name, limit=records.MAX_BYTES), f"{storage.uri}/{name}")
    except ObjectTooLarge:
        raise Unreadable(records.TOO_LARGE) from None


def scan(storage: Storage, start: int) -> Iterator[ReadResult]:
    """Read the records from `start` on. Of a gap, only the first number is reported."""
    listed = map(records.record_number, storage.list("log/", after=record_name(start - 1) if start else ""))
    numbers = sorted(number for number in listed if number is not None and number >= start)
    expected = start
    with ThreadPoolExecutor(16) as pool:
        for first in range(0, len(numbers), _BATCH_RECORDS):
            batch = numbers[first : first + _BATCH_RECORDS]
            mapper = map if storage.is_local or len(batch) == 1 else pool.map
            for found in mapper(lambda number: read_record(storage, number), batch):
                # A listing may overlook a record that was created while it ran.
                while expected < found.number:
                    unlisted = read_record(storage, expected)
                    yield unlisted
                    expected = found.number if unlisted.missing else expected + 1
                yield found
                expected += 1


def fault_of(found: ReadResult, previous: str | None) -> str:
    """What keeps a record from following the one whose checksum is `previous`, if known. Empty if nothing does."""
    if found.record and not found.is_repair and previous not in (None, found.record.previous):
        return f"{record_name(found.number)} does not follow from the record before it (are two runs mixed?)"
    return found.fault


def load(storage: Storage, known: LogSummary | None = None) -> LogSummary:
    """The run's present state, read on from `known` or from the stored summary."""
    summary = known.model_copy(deep=True) if known and known.length else read_summary(storage)
    start = summary.length
    fault = ""
    if start and not (known and known.length):
        newest = read_record(storage, start - 1)
        if newest.checksum != summary.last:
            fault = newest.fault or f"{SUMMARY} does not match {record_name(newest.number)}"
    for found in scan(storage, start):
        if found.is_repair or not fault:
            fault = fault_of(found, summary.last)
        if found.record and not fault:
            apply(summary, found.record, found.checksum)
    if not fault and not start:
        fault = missing_records(storage, summary)
        if fault and read_summary(storage).length:  # A driver began meanwhile.
            return load(storage)
    if fault:
        raise CheckpointError(
            f"the log of {storage.uri} is damaged: {fault}. If the run is being copied, let the copy finish. Otherwise "
            f"`elastic-fsdp repair {shlex.quote(storage.uri)}` rebuilds the log from what is left, and deletes nothing"
        )
    return summary


def missing_records(storage: Storage, summary: LogSummary) -> str:
    """Describe any sign in the directories that the log was longer. It serves where no stored summary can tell."""
    attempts = list_attempts(storage)
    if attempts and not summary.length:
        return "it holds checkpoints, but log/ is missing or empty"
    for directory, objects in attempts.items():
        known = is_frozen(directory) or directory in summary.state.entries or directory in summary.state.undeleted
        if MANIFEST in objects and not known:
            return f"no record mentions {directory}, so {record_name(summary.length)} seems to be missing"
    return ""
