"""The records of a run's log, and their bytes."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import xxhash
from pydantic import BaseModel, ConfigDict, Field, JsonValue, Strict, ValidationError

from elastic_fsdp.errors import CheckpointError

# Only a record or summary that names frozen weights has version 2. An earlier release must refuse that: it would drop
# the fields that it does not know from the summary, and so turn those weights into garbage.
VERSION = 2
MAX_BYTES = 32 * 2**20
TOO_LARGE = f"is larger than the limit of {MAX_BYTES >> 20} MiB"
DIRECTORY_PATTERN = r"^checkpoints/(step|frozen)-[0-9]{8,19}-[0-9A-Za-z_-]{1,64}$"

# The pattern is what keeps a forged record from pointing a read or a deletion outside the run.
Directory = Annotated[str, Field(pattern=DIRECTORY_PATTERN)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Time = Annotated[float, Field(ge=0, lt=2**37)]
# JSON has no NaN, so a metric that is not finite is stored as a string.
Metric = Annotated[float, Strict(False)]

_SEAL = re.compile(rb',"checksum":"([0-9a-f]{32})"\}\s*\Z')
Model = TypeVar("Model", bound=BaseModel)


class Unreadable(CheckpointError):
    """A record's bytes are not those that were written."""


@dataclass(frozen=True)
class FrozenWeights:
    """Weights that are stored once, for all the checkpoints that name them."""

    directory: Directory
    checksum: str  # Of its manifest.
    nbytes: Count


@dataclass(frozen=True)
class Commit:
    """A checkpoint that every rank confirmed."""

    step: Count
    directory: Directory  # Relative to the run.
    checksum: str  # Of the directory's manifest.
    world_size: Count
    nbytes: Count
    metrics: dict[str, Metric] = field(hash=False)
    time: Time
    pinned: bool = False  # Saved under keep_every, and so kept for good whatever a later driver's settings are.
    end_of: Count = 0  # Where the run ended with this checkpoint: the `steps` that it had then.
    stop_rule: str = ""  # And its `Config.stop_rule`.
    frozen: FrozenWeights | None = None  # They do not count in `nbytes`.

    @property
    def ended_early(self) -> bool:
        return self.step < self.end_of

    def finishes(self, steps: int, stop_rule: object) -> bool:
        """Whether a run with these settings has nothing left to train after this checkpoint."""
        return self.step >= steps or (self.end_of >= steps and self.stop_rule == stop_rule)


@dataclass(frozen=True)
class LeftOut:
    """The part of the sample stream that a rollback leaves out."""

    step: Count  # The first bad step.
    start: Count
    stop: Count


class _Stored(BaseModel):
    # Unknown fields are ignored, so that a later release can add those that an earlier one may skip.
    model_config = ConfigDict(strict=True, extra="ignore", ser_json_inf_nan="strings")


class Entry(_Stored):
    """A commit that has not been retired."""

    commit: Commit
    status: Literal["live", "damaged", "set aside"] = "live"
    reason: str = ""


class Driver(_Stored):
    """The newest claim, and what became of it."""

    id: str
    time: Time
    host: str
    settings: dict[str, JsonValue]
    stop_requested: bool = False
    successor: str | None = None  # The host of a newer driver that has asked for the stop, and waits for the save.
    outcome: str | None = None  # None until the driver releases the run or is fenced.


class RunState(_Stored):
    """What the records up to some number add up to."""

    driver: Driver | None = None
    entries: dict[Directory, Entry] = {}  # In the order of their commits.
    ever_committed: bool = False
    first_step: Count = 0  # Of the run's first commit, or 0 where that is not known.
    left_out: list[LeftOut] = []  # By rollbacks since the last commit.
    undeleted: list[Directory] = []  # Retired, but perhaps still there.
    # Attempts that were retired behind the current driver's back, and that it must not commit.
    barred: list[Directory] = []

    @property
    def driven(self) -> bool:
        """Whether a driver holds the run. One that was killed still does, as far as the log can tell."""
        return self.driver is not None and self.driver.outcome is None

    @property
    def frozen(self) -> dict[str, FrozenWeights]:
        """By directory, the frozen weights that any checkpoint needs."""
        return {each.directory: each for entry in self.entries.values() if (each := entry.commit.frozen)}

    @property
    def in_use(self) -> set[str]:
        """The directories that must stay."""
        return self.entries.keys() | self.frozen.keys()

    def with_status(self, status: str) -> list[Commit]:
        return [entry.commit for entry in self.entries.values() if entry.status == status]


class Claim(_Stored):
    kind: Literal["claim"] = "claim"
    host: str
    settings: dict[str, JsonValue]


class Committed(_Stored):
    kind: Literal["commit"] = "commit"
    commit: Commit


class Retirement(_Stored):
    kind: Literal["retire"] = "retire"
    directories: list[Directory]
    # A request travels in a retirement of nothing, since earlier releases refuse a log with a kind that they lack.
    # It is parsed apart from the record, so that a later release can add requests.
    request: dict[str, JsonValue] | None = None


class Damage(_Stored):
    kind: Literal["damage"] = "damage"
    directory: Directory
    reason: str


class Rewind(_Stored):
    kind: Literal["rewind"] = "rewind"
    directory: Directory
    set_aside: list[Directory]


class RolledBack(_Stored):
    kind: Literal["rollback"] = "rollback"
    left_out: LeftOut
    set_aside: list[Directory]


class StopRequest(_Stored):
    kind: Literal["stop"] = "stop"
    successor: str | None = None


class Release(_Stored):
    kind: Literal["release"] = "release"
    outcome: str


class Repair(_Stored):
    kind: Literal["repair"] = "repair"
    state: RunState


RecordBody = Claim | Committed | Retirement | Damage | Rewind | RolledBack | StopRequest | Release | Repair


class Record(_Stored):
    version: int = 1
    number: Count
    previous: str  # The checksum of the record before; empty in the first record and in a repair.
    nonce: str
    time: Time
    driver: str | None  # None in a record that a tool wrote.
    event: Annotated[RecordBody, Field(discriminator="kind")]
    deleted: list[Directory] = []  # Retired directories that the writer has finished deleting.


class LogSummary(_Stored):
    """The state after the first `length` records. It saves reading them, and shows when the newest are lost."""

    version: int = 1
    length: Count = 0
    last: str = ""  # The checksum of the last of those records.
    state: RunState = Field(default_factory=RunState)


def record_name(number: int) -> str:
    return f"log/{number:08d}.json"


def record_number(name: str) -> int | None:
    match = re.fullmatch(r"log/([0-9]{8}|[1-9][0-9]{8,17})\.json", name)
    return int(match[1]) if match else None


def encode(value: Record | LogSummary) -> tuple[bytes, str]:
    """The stored bytes and their checksum."""
    document = value.model_copy(update={"version": 1}).model_dump_json().encode()
    if b'"checkpoints/frozen-' in document:
        document = value.model_copy(update={"version": 2}).model_dump_json().encode()
    return seal(document)


def seal(document: bytes) -> tuple[bytes, str]:
    """Give a JSON object a last member that holds the checksum of all bytes before it."""
    body = document.removesuffix(b"}")
    checksum = xxhash.xxh3_128_hexdigest(body)
    return body + f',"checksum":"{checksum}"}}\n'.encode(), checksum


def decode(model: type[Model], data: bytes, where: str) -> tuple[Model, str]:
    """A `Record` or `LogSummary`, and its checksum. Raises `Unreadable`, or `CheckpointError` if it is too new."""
    if len(data) > MAX_BYTES:
        raise Unreadable(TOO_LARGE)
    match = _SEAL.search(data, max(0, len(data) - 64))
    if not match:
        raise Unreadable("does not end in a checksum" if data else "is empty")
    checksum = match[1].decode()
    if xxhash.xxh3_128_hexdigest(memoryview(data)[: match.start()]) != checksum:
        raise Unreadable("does not match its checksum")
    version = re.match(rb'\{"version":([0-9]{1,9}),', data)
    if not version:
        raise Unreadable("does not begin with a version")
    if not 1 <= int(version[1]) <= VERSION:
        raise _too_new(where, f"has format version {int(version[1])}")
    try:
        return model.model_validate_json(data), checksum
    except ValidationError as error:
        first: Any = error.errors(include_url=False, include_input=False)[0]
        if first["type"] == "union_tag_invalid":
            raise _too_new(where, f"is of the kind {json.dumps(first['ctx']['tag'][:40])}") from None
        place = json.dumps(".".join(map(str, first["loc"]))[:80])
        raise Unreadable(f"is malformed at {place}: {first['msg'][:120]}") from None


def _too_new(where: str, finding: str) -> CheckpointError:
    return CheckpointError(f"{where} {finding}, which this release does not know; upgrade elastic-fsdp to use this run")
