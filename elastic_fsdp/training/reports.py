"""What the training loop tells the driver. Actors that never load torch pass these on."""

from dataclasses import dataclass

from elastic_fsdp.errors import ElasticError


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


@dataclass(frozen=True)
class Evaluated:
    step: int
    metrics: dict[str, float]
    seconds: float


@dataclass(frozen=True)
class Saving:
    """A rank has staged its shards and begun to upload them."""

    directory: str
    step: int
    metrics: dict[str, float]
    blocked: float


@dataclass(frozen=True)
class Saved:
    """A rank's upload has ended, with its pickled receipt or with the reason why there is none."""

    directory: str
    receipt: bytes | None
    error: ElasticError | None = None


@dataclass(frozen=True)
class Halted:
    """A rank will train no further. It has tried its last snapshot, and can still be told to save."""

    step: int


@dataclass(frozen=True)
class Notice:
    """A line for the user, shown once however many ranks and generations send it."""

    text: str
