"""A run's log: the one place that says which checkpoints exist and which driver may add to them.

Every change is a create-only write of the next number, so all writers agree on one order. A writer that loses a
number reads the winner's record and decides again, which is how an old driver learns that it has been fenced.
"""

import re
import secrets
import shlex
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from elastic_fsdp.checkpoint.run import records, replay
from elastic_fsdp.checkpoint.run.attempts import delete_attempt
from elastic_fsdp.checkpoint.run.records import Commit, FrozenWeights, LogSummary, RecordBody, RunState
from elastic_fsdp.checkpoint.run.requests import Request, parse_request
from elastic_fsdp.checkpoint.run.retention import is_pinned
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, StorageError, StorageUnavailable, TakenOver
from elastic_fsdp.storage import Storage, redact


class RunLog:
    """One thread's view of a run's log. It is a driver's after `claim()`, and a tool's before.

    Any method that raised StorageUnavailable may be called again: its record is appended at most once.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.driver: str | None = None  # The id of our claim.
        self.requests: deque[Request] = deque()  # Those to our claim that have been read. Any thread may pop them.
        self._summary: LogSummary | None = None
        self._unconfirmed_claim: str | None = None
        self._deleted: list[str] = []  # Directories whose deletion our next record reports.
        self._retired: set[str] = set()

    def refresh(self) -> None:
        """Read what others have appended. Raises CheckpointError if the log is damaged."""
        self._summary = replay.load(self.storage, self._summary)

    @property
    def summary(self) -> LogSummary:
        if self._summary is None:
            self._summary = replay.load(self.storage)
        return self._summary

    @property
    def state(self) -> RunState:
        return self.summary.state

    @property
    def commits(self) -> list[Commit]:
        """The checkpoints that a resume may use, oldest commit first."""
        return self.state.with_status("live")

    @property
    def damaged(self) -> list[Commit]:
        return self.state.with_status("damaged")

    @property
    def latest(self) -> Commit | None:
        return next(reversed(self.commits), None)

    @property
    def stop_requested(self) -> bool:
        """Whether our claim had been asked to stop at the last check."""
        claim = self.state.driver
        return claim is not None and claim.id == self.driver and claim.stop_requested

    def is_held_by(self, driver: str) -> bool:
        """Whether that claim was the newest, and had not ended, at the last check."""
        claim = self.state.driver
        return claim is not None and claim.id == driver and claim.outcome is None

    def resume_point(self) -> Commit | None:
        """The latest commit, or None for a run that never had one. Raises if it had some and none is left."""
        if self.latest is None and self.state.ever_committed:
            entries = self.state.entries.items()
            found = "".join(f"\n  {name}: {entry.status} {entry.reason}".rstrip() for name, entry in entries)
            raise CheckpointDamaged(
                f"{self.storage.uri} has no good checkpoint left, and will not start again from step 0 by itself. "
                "Put a checkpoint's files back and choose it with `elastic-fsdp rewind "
                f"{shlex.quote(self.storage.uri)} --step N`, or start anew in another run directory.{found}"
            )
        return self.latest

    def claim(self, settings: Mapping[str, Any] | None = None) -> None:
        """Become the run's driver, and fence the one before. `settings` are JSON values for the tools to show."""
        self.refresh()
        self._check_create_only()
        self.driver = None
        claimant = self._unconfirmed_claim or secrets.token_hex(8)
        self._unconfirmed_claim = claimant  # A second call finds its record, if only the reply was lost.
        claim = records.Claim(host=socket.gethostname(), settings=dict(settings or {}))
        self._append(lambda state: None if state.driver and state.driver.id == claimant else claim, claimant)
        self.driver = claimant
        self._unconfirmed_claim = None

    def check(self) -> None:
        """Look for new records, usually with one request. Raises TakenOver if our claim has ended."""
        self._catch_up()
        self._require_claim()

    def commit(
        self,
        *,
        step: int,
        directory: str,
        checksum: str,
        world_size: int,
        nbytes: int,
        metrics: Mapping[str, float],
        end_of: int = 0,
        stop_rule: str = "",
        frozen: FrozenWeights | None = None,
        known: Sequence[Commit] | None = None,
    ) -> Commit:
        """Make a published directory the run's latest checkpoint.

        A commit whose reply was lost is not among those `known` to the caller. If it has got as far, it stays the
        latest, and is returned.
        """
        if self.driver is None or self.state.driver is None:
            raise CheckpointError(f"only a driver may commit to {self.storage.uri}; call claim() first")
        pinned = is_pinned(step, self.state.driver.settings.get("keep_every"))
        values = {name: float(value) for name, value in metrics.items()}
        facts = (world_size, nbytes, values, time.time(), pinned, end_of, stop_rule, frozen)
        commit = Commit(step, _checked(directory), checksum, *facts)

        def superseded() -> bool:
            latest = self.latest
            if known is None or latest is None or latest in known:
                return False
            return (latest.step, latest.end_of) >= (step, end_of)

        def decide(state: RunState) -> RecordBody | None:
            for needed in (directory, frozen.directory) if frozen else (directory,):
                if needed in state.barred or needed in self._retired:
                    raise CheckpointError(f"{needed} was discarded before it was committed; save again")
            return None if directory in state.entries or superseded() else records.Committed(commit=commit)

        self._append(decide)
        return self.state.entries[directory].commit if directory in self.state.entries else self.commits[-1]

    def mark_damaged(self, commit: Commit, reason: str) -> None:
        """Pass over `commit` from now on. Its files stay, for inspection."""
        damage = records.Damage(directory=commit.directory, reason=_sanitized(reason))

        def decide(state: RunState) -> RecordBody | None:
            entry = state.entries.get(commit.directory)
            return damage if entry and entry.status != "damaged" else None

        self._append(decide)

    def rewind(self, commit: Commit) -> list[Commit]:
        """Make `commit` the latest. Returns the later ones, which are set aside: kept, but no longer used.

        A tool's rewind fences the run's driver.
        """

        def decide(state: RunState) -> RecordBody | None:
            order = {directory: position for position, directory in enumerate(state.entries)}
            if commit.directory not in order:
                raise CheckpointError(f"{commit.directory} has been retired, so the run cannot go back to it")
            later[:] = [
                other
                for other in state.with_status("live")
                if order[other.directory] > order[commit.directory] or other.step > commit.step
            ]
            is_live = state.entries[commit.directory].status == "live"
            if is_live and not later and (self.driver or not (state.driven or state.left_out)):
                return None
            return records.Rewind(directory=commit.directory, set_aside=[other.directory for other in later])

        later: list[Commit] = []
        self._append(decide)
        return later

    def roll_back(self, left_out: records.LeftOut, set_aside: Iterable[Commit]) -> None:
        """Log a rollback, for a driver that comes before the next commit."""
        record = records.RolledBack(left_out=left_out, set_aside=[commit.directory for commit in set_aside])
        self._append(lambda state: None if left_out in state.left_out else record)

    def retire(self, commits: Iterable[Commit]) -> None:
        """Log that `commits` are gone, then delete them and whatever an interrupted retirement left behind.

        The latest commit always stays, and a driver also leaves damaged ones. Frozen weights go with the last
        commit that needs them.
        """
        directories = [commit.directory for commit in commits]

        def removable(state: RunState) -> list[str]:
            stay = state.with_status("live")[-1:] + (state.with_status("damaged") if self.driver else [])
            allowed = state.entries.keys() - {commit.directory for commit in stay}
            going = [directory for directory in directories if directory in allowed]
            staying = [state.entries[directory].commit for directory in state.entries.keys() - set(going)]
            needed = {commit.frozen.directory for commit in staying if commit.frozen}
            return going + [directory for directory in state.frozen if directory not in needed]

        self._remove(removable)

    def discard(self, *directories: str) -> None:
        """Delete attempts. One whose commit went through after all, with the reply lost, is left alone."""
        names = {_checked(directory) for directory in directories}
        self._remove(lambda state: sorted(names - state.in_use))

    def request_stop(self) -> bool:
        """Ask the current driver, and no later one, to save and exit. False if the run has no driver."""
        self.refresh()
        target = self.state.driver
        if target is None or target.outcome is not None:
            return False
        self._append(lambda _: records.StopRequest() if self._may_ask_to_stop(target.id) else None)
        return True

    def request_hand_over(self, driver: str) -> None:
        """Ask that driver, if it still holds the run, to save and leave it to a new one on this host."""
        record = records.StopRequest(successor=socket.gethostname())
        self._append(lambda _: record if self._may_ask_to_stop(driver) else None)

    def request(self, driver: str, request: Request) -> bool:
        """Ask something of that driver, and of no later one. False if it no longer holds the run."""
        record = records.Retirement(directories=[], request=request.model_dump(mode="json"))
        self._append(lambda _: record if self.is_held_by(driver) else None)
        return self.is_held_by(driver)

    def release(self, outcome: str) -> None:
        """End our claim, unless it has ended already, saying why: "finished", "stopped", "taken over" or "failed"."""
        if self.driver is not None:
            with suppress(TakenOver):
                self._append(lambda _: records.Release(outcome=_sanitized(outcome)))

    def _may_ask_to_stop(self, driver: str) -> bool:
        claim = self.state.driver
        return claim is not None and self.is_held_by(driver) and not claim.stop_requested

    def _remove(self, choose: Callable[[RunState], list[str]]) -> None:
        def decide(state: RunState) -> RecordBody | None:
            chosen = [directory for directory in choose(state) if directory not in state.undeleted]
            return records.Retirement(directories=chosen) if chosen else None

        self._append(decide)
        self._retired.update(self.state.undeleted)
        in_use = self.state.in_use
        for directory in self.state.undeleted:
            if directory not in self._deleted and directory not in in_use:
                delete_attempt(self.storage, directory)
                self._deleted.append(directory)

    def _append(self, decide: Callable[[RunState], RecordBody | None], claimant: str | None = None) -> None:
        """Append what `decide` makes of the state just before the new record, unless that is None."""
        while True:
            self._require_claim()
            body = decide(self.state)
            if body is None:
                return
            if append(self.storage, self.summary, body, claimant or self.driver, self._deleted):
                self._deleted = []
                return
            if not self._catch_up():
                name = records.record_name(self.summary.length)
                raise StorageUnavailable(f"{self.storage.uri}/{name} exists, but cannot be read yet")

    def _catch_up(self) -> bool:
        """Read new records one by one, with no listing. Returns whether there were any."""
        known = self.summary.length
        while not (found := replay.read_record(self.storage, self.summary.length)).missing:
            if found.record and not replay.fault_of(found, self.summary.last):
                replay.apply(self.summary, found.record, found.checksum)
                self._note_request(found.record.event)
            else:
                self.refresh()  # It raises, unless a repair follows.
        return self.summary.length > known

    def _note_request(self, body: RecordBody) -> None:
        is_to_us = self.driver is not None and self.is_held_by(self.driver)
        if is_to_us and isinstance(body, records.Retirement) and (request := parse_request(body.request)):
            self.requests.append(request)

    def _require_claim(self) -> None:
        claim = self.state.driver
        if self.driver is None or self.is_held_by(self.driver):
            return
        if claim is None or claim.id == self.driver:
            cause = f"this driver's claim on {self.storage.uri} has ended ({claim.outcome if claim else 'lost'})"
        else:
            when = f"{datetime.fromtimestamp(claim.time, UTC):%Y-%m-%d %H:%M:%S} UTC"
            cause = f"a newer driver on {_sanitized(claim.host)} took over {self.storage.uri} at {when}"
        raise TakenOver(f"{cause}, so this one stops and commits nothing more")

    def _check_create_only(self) -> None:
        # The name is fixed and stays, so two drivers can probe at once and a crash leaves nothing to clean up.
        if all(self.storage.create(replay.PROBE, secrets.token_hex(16).encode()) for _ in range(2)):
            raise StorageError(
                f"the storage at {self.storage.uri} lets a create-only write replace an existing object, so two "
                "drivers could overwrite each other's commits; use a store that honours If-None-Match on PUT "
                "(AWS S3 and current MinIO do), or a shared directory"
            )


def append(storage: Storage, summary: LogSummary, body: RecordBody, driver: str | None, deleted: list[str]) -> bool:
    """Write the next record and advance `summary` past it. False if someone else has taken its number."""
    record = records.Record(
        number=summary.length,
        previous="" if isinstance(body, records.Repair) else summary.last,
        nonce=secrets.token_hex(8),
        time=time.time(),
        driver=driver,
        event=body,
        deleted=deleted,
    )
    data, checksum = records.encode(record)
    try:
        # What cannot be read back must never be written: it would stop every later start.
        stored, _ = records.decode(records.Record, data, storage.uri)
    except records.Unreadable as error:
        raise CheckpointError(f"cannot log a {body.kind} in {storage.uri}: the record {error}") from None
    if not storage.create(records.record_name(record.number), data):
        return False
    replay.apply(summary, stored, checksum)
    # The record stands with or without its summary; an older summary only makes the next reader read more.
    with suppress(StorageError):
        storage.put(replay.SUMMARY, [records.encode(summary)[0]])
    return True


def _checked(directory: str) -> str:
    if not re.fullmatch(records.DIRECTORY_PATTERN, directory):
        raise CheckpointError(f"{directory!r} is not the name of an attempt; get one from new_directory(step)")
    return directory


def _sanitized(text: str) -> str:
    """`text` with no secrets, no control characters and a bounded length."""
    return "".join(character if character.isprintable() else " " for character in redact(text)[:2000])
