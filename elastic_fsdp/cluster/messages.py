"""What passes between the driver and the workers, beside the loop's own reports."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.training.control import Activity

# These stand in the place of a rank, for the messages that no one rank sends.
FROM_LAUNCHER = -1
FROM_BACKEND = -2

Replicas = tuple[tuple[int, ...], ...]  # For each rank, the slots that keep its part of a snapshot.


class SnapshotId(NamedTuple):
    """Names a snapshot. Later ones compare greater, even where a new generation redoes steps."""

    start_index: int  # The generation's place in the order of starting, which is not always the order of booting.
    step: int


class Envelope(NamedTuple):
    generation: int
    rank: int
    message: object


@dataclass(frozen=True)
class Setup:
    """What every worker starts from. It holds secrets, so it travels in actor calls and never in a runtime_env."""

    job: bytes  # The recipe and the config, pickled, so that only workers import the user's code.
    directory: str
    import_path: tuple[str, ...]
    environment: dict[str, str] = field(repr=False)
    torch_settings: dict[str, Any]
    forward_output: bool = True


# From a worker


@dataclass(frozen=True)
class Placed:
    """Ray has placed the workers. Sent before the imports, so that a generation which hangs in them can be ended."""

    placement_group: Any


@dataclass(frozen=True)
class CheckIn:
    node: str
    pid: int
    actor: Any


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Restored:
    step: int
    history: dict[str, list[Any]] | None = None  # The checkpoint's, by which the driver judges the next steps.


@dataclass(frozen=True)
class Snapshotted:
    """A rank's snapshot attempt has ended. `replicas` are the slots that have all of its part."""

    step: int
    replicas: tuple[int, ...]
    metrics: dict[str, float]
    blocked: float
    no_room: str | None = None


@dataclass(frozen=True)
class Failed:
    kind: Literal["exception", "collective"]
    summary: str
    traceback: str
    error: ElasticError | None = None
    signature: str = ""  # Equal for the same error from the same lines. Empty for one that may pass by itself.


@dataclass(frozen=True)
class Output:
    """Lines that the user's code printed."""

    lines: tuple[str, ...]


@dataclass(frozen=True)
class Preempted:
    """Ray Train's own drain notice, by node."""

    seconds_left: dict[str, float]


@dataclass(frozen=True)
class Heartbeat:
    activity: Activity
    seconds: float  # Time spent in the activity so far.
    memory: int  # Peak bytes of the GPU, or resident bytes on a CPU.
    stack: str = ""  # Sent only once the activity is taking long.
    age: float = 0.0  # Time since the mailbox received this.


@dataclass(frozen=True)
class GenerationEnded:
    """From the launcher: Ray Train's `fit()` has returned."""

    error: str
    failures: dict[int, str]  # The ranks that Ray Train blames. It has ended the others by now.
    placement_timed_out: bool = False


# From the driver


@dataclass(frozen=True)
class FromSnapshot:
    id: SnapshotId
    manifest: bytes
    objects: dict[str, tuple[int, ...]]  # For each object, the slots that have it.
    metrics: dict[str, float]
    # The step is one to keep and has no checkpoint yet, so the workers save it as soon as they have restored it.
    must_save: bool


@dataclass(frozen=True)
class Go:
    """Restore `source`, or initialize the model if there is none, and train."""

    start_index: int
    source: FromSnapshot | Commit | None
    slots: dict[int, Any]  # Handles by id.
    slot_of_rank: tuple[int, ...]
    gpus: tuple[str | None, ...]  # Each rank's GPU, as Ray names it.
    replicas: Replicas | None  # Where snapshots go, or None to take none.
    predecessors: dict[str, tuple[int, ...]]  # By node, the processes that must have gone before the GPUs are used.
    skip: tuple[tuple[int, int], ...]  # Parts of the sample stream that rollbacks have left out.


@dataclass(frozen=True)
class HaltOrder:
    urgent: bool
    slots: dict[int, Any]
    replicas: Replicas | None  # Where the last snapshot goes, or None to take none.


@dataclass(frozen=True)
class StopSnapshots:
    pass


@dataclass(frozen=True)
class SaveOrder:
    pass


@dataclass(frozen=True)
class UploadAgain:
    """These ranks are to repeat their last upload."""

    ranks: frozenset[int]


@dataclass(frozen=True)
class Settled:
    """The driver has committed this save, or given it up."""

    directory: str


Order = Go | HaltOrder | StopSnapshots | SaveOrder | UploadAgain | Settled
