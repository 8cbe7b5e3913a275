"""What the scaling policy knows of the job and the cluster."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property


class Phase(Enum):
    BOOTING = auto()
    READY = auto()
    RESTORING = auto()
    TRAINING = auto()
    HALTING = auto()
    HALTED = auto()


SPARE = (Phase.BOOTING, Phase.READY)
RUNNING = (Phase.RESTORING, Phase.TRAINING, Phase.HALTING)


@dataclass(frozen=True)
class Rules:
    sizes: tuple[int, ...]
    standby: bool
    exclusive: bool  # A generation may start only once the one before has gone, as on GPUs.

    def largest_size(self, slots: int) -> int:
        """The largest size that fits into `slots`, or 0."""
        return max((size for size in self.sizes if size <= slots), default=0)


@dataclass(frozen=True)
class SlotView:
    id: int
    node: str | None = None  # None while the slot is pending.
    arrived: float = 0.0
    deadline: float | None = None  # When a node that the job must leave goes away. Infinite where it has no deadline.


@dataclass(frozen=True)
class GenerationView:
    id: int
    slots: frozenset[int]
    phase: Phase
    halting_urgently: bool = False
    saving: bool = False
    kept_save_failed: bool = False  # The workers still hold a step that is to be kept, whose save has failed.
    secured: bool = False  # A halted generation's state exists outside its workers and the departing nodes.


@dataclass(frozen=True)
class View:
    now: float
    slots: tuple[SlotView, ...]
    generations: tuple[GenerationView, ...] = ()
    ending: bool = False  # The run has reached its last step, been told to stop, or given up.
    ends_before_a_boot: bool | None = False  # None until a few steps have been timed.
    flaps: int = 0  # Nodes that were lately lost soon after they joined.
    nodes_left_out: int = 0
    time_to_leave: float = 0.0  # Seconds needed to finish a step and get the state off a node.
    # For each rank, the slots with its part of a snapshot that is still needed.
    replicas: tuple[tuple[int, ...], ...] = ()
    # Their next answer, or their loss, tells whether a fault was a lost node.
    awaited_slots: frozenset[int] = frozenset()
    can_restore: bool = True
    can_save: bool = True
    can_hand_over: bool = True
    reason_to_save: str | None = None
    unsaved_snapshot: bool = False
    boot_spares_after: float = 0.0
    ask_after: float = 0.0
    give_back_after: float = math.inf

    @cached_property
    def staying(self) -> dict[int, SlotView]:
        """The slots that have a node which the job need not leave."""
        return {slot.id: slot for slot in self.slots if slot.node and slot.deadline is None}

    @cached_property
    def used(self) -> frozenset[int]:
        return frozenset().union(*(generation.slots for generation in self.generations))

    @cached_property
    def running(self) -> GenerationView | None:
        return next(iter(self.in_phase(*RUNNING)), None)

    def in_phase(self, *phases: Phase) -> list[GenerationView]:
        return [generation for generation in self.generations if generation.phase in phases]

    def is_leaving(self, generation: GenerationView) -> bool:
        return not generation.slots <= self.staying.keys()
