"""What the scaling policy can decide. Each action becomes a `decision` event, with its reason."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Action:
    reason: str = field(default="", compare=False, kw_only=True)


@dataclass(frozen=True)
class Ask(Action):
    count: int


@dataclass(frozen=True)
class Release(Action):
    slots: frozenset[int]


@dataclass(frozen=True)
class GiveBack(Action):
    """Release slots and stop asking for a while, so that another job can have them."""

    slots: frozenset[int]


@dataclass(frozen=True)
class Shed(Action):
    """Treat slots as leaving, although their nodes stay."""

    slots: frozenset[int]


@dataclass(frozen=True)
class Boot(Action):
    """Boot one more worker for each slot, in one group for each node."""

    slots: frozenset[int]
    spare: bool = False


@dataclass(frozen=True)
class Start(Action):
    """Form a generation from one idle worker of each slot."""

    slots: frozenset[int]


@dataclass(frozen=True)
class Halt(Action):
    generation: int
    urgent: bool


@dataclass(frozen=True)
class Save(Action):
    generation: int


@dataclass(frozen=True)
class RetrySave(Action):
    pass


@dataclass(frozen=True)
class SaveSnapshot(Action):
    """Have the slots write the newest snapshot to storage."""


@dataclass(frozen=True)
class End(Action):
    generation: int


@dataclass(frozen=True)
class Stay(Action):
    """Go on below the largest size. There is nothing to carry out, but the log gets the reason."""

    workers: int
