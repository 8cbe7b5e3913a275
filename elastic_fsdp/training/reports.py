"""What the training loop tells the driver. Actors that never load torch pass these on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuWork:
    """Sums over a step's GPUs, where they are known."""

    flops: float | None
    peak_flops: float | None  # For a second.


@dataclass(frozen=True)
class Stepped:
    """Rank 0 completed a step."""

    step: int
    metrics: dict[str, float]
    seconds: float
    data_wait: float
    samples: int
    weight: float
    skipped: bool
    offsets: tuple[int, int]  # Where the step began and ended in the sample stream.
    gpu: GpuWork | None = None


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: dict[str, float]
    seconds: float


@dataclass(frozen=True)
class LoggedText:
    step: int
    name: str
    texts: list[str]


@dataclass(frozen=True)
class LoggedImage:
    step: int
    name: str
    png: bytes
    width: int
    height: int


@dataclass(frozen=True)
class Consumed:
    """What each source of the data has given up to a step."""

    step: int
    sources: dict[str, dict[str, float]]
    saved: bool  # The step becomes a checkpoint.


@dataclass(frozen=True)
class Snapshotted:
    """A rank's part of a snapshot is in its slot."""

    step: int
    metrics: dict[str, float]
    blocked: float
    save: bool = False  # The snapshot is to become a checkpoint.
    last: bool = False  # The ranks halt with it.
    no_room: str | None = None  # Why the node cannot hold another beside it.
    final: bool = False  # The run has ended with it, at `config.steps` or before. It is also `save` and `last`.


@dataclass(frozen=True)
class Halted:
    """A rank will train no further. It has taken its last snapshot."""

    step: int


@dataclass(frozen=True)
class Profiled:
    step: int
    uri: str


@dataclass(frozen=True)
class Notice:
    """A line for the user, shown once however many ranks and generations send it."""

    text: str
