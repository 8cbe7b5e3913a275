"""What the driver should do next, as pure functions of what it has observed. The supervisor carries it out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

GATHER = 3.0
"""Seconds without a new slot before a job that is not training boots below its largest size."""
SETTLE = 10.0
"""The same for a job that is training, so that nodes which arrive together cause one resize."""
MAX_SETTLE = 600.0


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
class SlotView:
    id: int
    node: str | None = None
    """None while the slot is pending."""
    since: float = 0.0
    deadline: float | None = None
    """When a node that the job must leave goes away. Infinite where it has no deadline."""


@dataclass(frozen=True)
class GenerationView:
    id: int
    slots: frozenset[int]
    phase: Phase
    hurried: bool = False
    saving: bool = False
    secured: bool = False
    """A halted generation's state exists outside its workers and the departing nodes."""


@dataclass(frozen=True)
class Rules:
    sizes: tuple[int, ...]
    standby: bool
    exclusive: bool
    """A generation may start only once the one before has gone, as on GPUs."""


@dataclass(frozen=True)
class View:
    now: float
    slots: tuple[SlotView, ...]
    generations: tuple[GenerationView, ...] = ()
    ending: bool = False
    """The run has reached its last step, been told to stop, or given up."""
    ends_before_a_boot: bool = False
    flaps: int = 0
    """Nodes that were lately lost soon after they joined."""
    time_to_leave: float = 0.0
    """Seconds needed to finish a step and get the state off a node."""
    holders: tuple[tuple[int, ...], ...] = ()
    """For each rank, the slots with its part of a snapshot that is still needed."""
    can_restore: bool = True
    can_save: bool = True
    can_hand_over: bool = True
    unsaved_snapshot: bool = False
    boot_spares_after: float = 0.0
    ask_after: float = 0.0
    hold: float = math.inf
    """Seconds for which to hold slots that are of no use until more arrive."""


@dataclass(frozen=True)
class Ask:
    count: int


@dataclass(frozen=True)
class Release:
    slots: frozenset[int]


@dataclass(frozen=True)
class GiveBack:
    """Release slots and stop asking for a while, so that another job can have them."""

    slots: frozenset[int]


@dataclass(frozen=True)
class Boot:
    slots: frozenset[int]


@dataclass(frozen=True)
class Start:
    generation: int


@dataclass(frozen=True)
class Halt:
    generation: int
    urgent: bool


@dataclass(frozen=True)
class Save:
    generation: int


@dataclass(frozen=True)
class End:
    generation: int


@dataclass(frozen=True)
class Rescue:
    """Have the slots write their snapshot to storage."""


Action = Ask | Release | GiveBack | Boot | Start | Halt | Save | End | Rescue


def useful_sizes(allowed: Sequence[int], micro_batches: int) -> tuple[int, ...]:
    """The smallest allowed size, and each larger one that takes fewer rounds. The others add only fillers."""
    smallest = {math.ceil(micro_batches / size): size for size in reversed(allowed)}
    return tuple(sorted(smallest.values()))


def decide(view: View, rules: Rules) -> list[Action]:
    """Actions that are valid together. Generations that must go are ended before anything else is decided."""
    return list(_endings(view)) or [*_generations(view, rules), *_slots(view, rules)]


def _staying(view: View) -> dict[int, SlotView]:
    return {slot.id: slot for slot in view.slots if slot.node and slot.deadline is None}


def _running(view: View) -> GenerationView | None:
    return next((generation for generation in view.generations if generation.phase in RUNNING), None)


def _used(view: View) -> frozenset[int]:
    return frozenset().union(*(generation.slots for generation in view.generations))


def _deadline(generation: GenerationView, view: View) -> float:
    slots = (slot for slot in view.slots if slot.id in generation.slots)
    return min((slot.deadline for slot in slots if slot.deadline is not None), default=math.inf)


def _must_halt(generation: GenerationView, view: View) -> bool:
    return view.ending or view.now >= _deadline(generation, view) - view.time_to_leave


def _largest(rules: Rules, available: int) -> int:
    return max((size for size in rules.sizes if size <= available), default=0)


def _endings(view: View) -> Iterator[End]:
    alive, staying, running = {slot.id for slot in view.slots}, _staying(view).keys(), _running(view)
    for generation in view.generations:
        if not generation.slots <= alive:
            over = True
        elif generation.phase in SPARE:
            outgrown = running and running.slots <= staying and len(generation.slots) < len(running.slots)
            over = view.ending or bool(outgrown) or not generation.slots <= staying
        elif generation.phase is Phase.RESTORING:
            over = _must_halt(generation, view)
        else:
            over = generation.phase is Phase.HALTED and generation.secured and not generation.saving
        if over:
            yield End(generation.id)


def _generations(view: View, rules: Rules) -> Iterator[Action]:
    spares = [generation for generation in view.generations if generation.phase in SPARE]
    halted = [generation for generation in view.generations if generation.phase is Phase.HALTED]
    for generation in halted:
        if not generation.saving and view.can_save:
            yield Save(generation.id)
    if running := _running(view):
        yield from _while_running(running, spares, view, rules)
        return
    if ready := [spare for spare in spares if spare.phase is Phase.READY]:
        if view.can_restore and all(old.secured and not rules.exclusive for old in halted):
            yield Start(max(ready, key=lambda spare: len(spare.slots)).id)
        return
    if not spares and not view.ending and (slots := _choose(view, rules, patience=GATHER)):
        yield Boot(slots)
    if view.unsaved_snapshot and view.can_save and not halted:
        yield Rescue()


def _while_running(running: GenerationView, spares: list[GenerationView], view: View, rules: Rules) -> Iterator[Action]:
    leaving = not running.slots <= _staying(view).keys()
    size_to_beat = 0 if leaving else len(running.slots)
    successors = [spare for spare in spares if len(spare.slots) > size_to_beat]

    if running.phase is not Phase.RESTORING:
        if _must_halt(running, view):
            if not running.hurried:
                yield Halt(running.id, urgent=True)
        elif running.phase is Phase.TRAINING and view.can_hand_over and any(g.phase is Phase.READY for g in successors):
            yield Halt(running.id, urgent=False)
    if view.ending or successors or view.now < view.boot_spares_after:
        return

    if leaving:
        if slots := _choose(view, rules, patience=GATHER):
            yield Boot(slots)
    elif running.phase is Phase.TRAINING and not view.ends_before_a_boot:
        slots = _choose(view, rules, patience=min(SETTLE * 2 ** min(view.flaps, 10), MAX_SETTLE))
        if len(slots) > size_to_beat:
            yield Boot(slots)
        elif rules.standby and not spares:
            yield Boot(running.slots)


def _choose(view: View, rules: Rules, patience: float) -> frozenset[int]:
    """The slots for the largest generation that can be had now. New slots count once arrivals have paused."""
    staying, used = _staying(view), _used(view)
    ages = {id_: math.inf if id_ in used else view.now - slot.since for id_, slot in staying.items()}
    complete = len(staying) >= rules.sizes[-1] and not view.flaps
    if not complete and min(ages.values(), default=0) < patience:
        # A steady trickle must not put growth off for ever.
        ages = {id_: age for id_, age in ages.items() if age >= 6 * patience}
    oldest_first = sorted(ages, key=lambda id_: (-ages[id_], id_))
    return frozenset(oldest_first[: _largest(rules, len(ages))])


def _slots(view: View, rules: Rules) -> Iterator[Action]:
    staying, used = _staying(view), _used(view)
    pending = {slot.id for slot in view.slots if slot.node is None}
    departing = [slot.id for slot in view.slots if slot.deadline is not None and slot.id not in used]
    if free := _not_needed(departing, view):
        yield Release(free)
        return
    if view.ending:
        return

    missing = rules.sizes[-1] - len(staying) - len(pending)
    if missing > 0 and view.now >= view.ask_after:
        yield Ask(missing)

    idle = [slot for slot in staying.values() if slot.id not in used]
    stuck = idle and _largest(rules, len(staying)) <= len(staying.keys() & used)
    waited = idle and view.now - max(slot.since for slot in idle) >= view.hold
    if stuck and waited and (free := _not_needed([slot.id for slot in idle], view)):
        # Our own pending slots would take them straight back.
        yield GiveBack(free | pending)


def _not_needed(slots: Sequence[int], view: View) -> frozenset[int]:
    """As many of `slots` as can go without losing a part of the snapshot."""
    free: set[int] = set()
    for slot in slots:
        if all(set(holders) - free - {slot} for holders in view.holders):
            free.add(slot)
    return frozenset(free)
