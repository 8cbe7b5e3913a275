"""When to grow, shrink, hand over and save: pure functions from a `View` to actions, each with its reason."""

import math
from collections.abc import Iterable, Iterator, Sequence

from elastic_fsdp.cluster.policy.actions import (
    Action,
    Ask,
    Boot,
    End,
    GiveBack,
    Halt,
    Release,
    RetrySave,
    Save,
    SaveSnapshot,
    Start,
    Stay,
)
from elastic_fsdp.cluster.policy.view import SPARE, GenerationView, Phase, Rules, View
from elastic_fsdp.text import count, duration

# Seconds without a new slot before the job uses those that it has, so that nodes which arrive together cause one boot.
SETTLE_WHILE_IDLE = 3.0
SETTLE_WHILE_TRAINING = 10.0
MAX_SETTLE = 600.0


def useful_sizes(allowed: Sequence[int], micro_batches: int) -> tuple[int, ...]:
    """The smallest allowed size, and each larger one that takes fewer rounds. The others add only fillers."""
    smallest = {math.ceil(micro_batches / size): size for size in reversed(allowed)}
    return tuple(sorted(smallest.values()))


def decide(view: View, rules: Rules) -> list[Action]:
    """Actions that are valid together. Generations that must go are ended before anything else is decided."""
    reasons = {generation.id: _reason_to_end(generation, view) for generation in view.generations}
    if endings := [End(id_, reason=reason) for id_, reason in reasons.items() if reason]:
        return list(endings)
    generations = _while_running(view.running, view, rules) if view.running else _while_idle(view, rules)
    chosen = [*_saves(view), *generations]
    # The view does not show yet which slots a start will read from.
    return chosen if any(isinstance(action, Start) for action in chosen) else [*chosen, *_slots(view, rules)]


def _reason_to_end(generation: GenerationView, view: View) -> str | None:
    if not generation.slots <= {slot.id for slot in view.slots}:
        return "one of its slots was lost"
    if generation.phase is Phase.RESTORING:
        return _reason_to_halt_now(generation, view)
    if generation.phase is Phase.HALTED and generation.secured and not generation.saving:
        return "it has halted, and its state is safe"
    if generation.phase in SPARE:
        if view.ending:
            return "the job is ending"
        if view.is_leaving(generation):
            return "one of its nodes is leaving"
        running = view.running
        if running and not view.is_leaving(running) and len(generation.slots) < len(running.slots):
            return "the job has grown past it"
    return None


def _reason_to_halt_now(generation: GenerationView, view: View) -> str | None:
    if view.ending:
        return "the job is ending"
    deadlines = [slot.deadline for slot in view.slots if slot.id in generation.slots and slot.deadline is not None]
    if view.now >= min(deadlines, default=math.inf) - view.time_to_leave:
        return f"a node's notice is running out, and getting off it may take {duration(view.time_to_leave)}"
    return None


def _saves(view: View) -> Iterator[Action]:
    if not view.can_save:
        return
    for generation in view.generations:
        if generation.saving:
            continue
        if generation.kept_save_failed:
            yield RetrySave(generation.id, reason="its step is one to keep")
        elif generation.phase is Phase.HALTED:
            yield Save(generation.id, reason="it has halted, and no snapshot on the staying nodes has its state")
        elif generation.phase is Phase.TRAINING and view.reason_to_save:
            yield Save(generation.id, reason=view.reason_to_save)


def _while_idle(view: View, rules: Rules) -> Iterator[Action]:
    halted = view.in_phase(Phase.HALTED)
    if ready := view.in_phase(Phase.READY):
        if view.can_restore and all(old.secured and not rules.exclusive for old in halted):
            largest = max(ready, key=lambda spare: len(spare.slots))
            yield Start(largest.id, reason="it is the largest generation that is ready, and none trains")
        return
    if not view.in_phase(Phase.BOOTING) and not view.ending:
        yield from _boot_soon(view, rules, "no generation trains or is on its way")
    if view.unsaved_snapshot and view.can_save and not halted:
        yield SaveSnapshot(reason="no generation trains, and the snapshot is newer than every checkpoint")


def _while_running(running: GenerationView, view: View, rules: Rules) -> Iterator[Action]:
    leaving = view.is_leaving(running)
    successors = [spare for spare in view.in_phase(*SPARE) if leaving or len(spare.slots) > len(running.slots)]

    if running.phase is not Phase.RESTORING:
        if reason := _reason_to_halt_now(running, view):
            if not running.halting_urgently:
                yield Halt(running.id, urgent=True, reason=reason)
        elif running.phase is Phase.TRAINING and any(spare.phase is Phase.READY for spare in successors):
            if view.can_hand_over:
                yield Halt(running.id, urgent=False, reason="its successor is ready")
            else:
                yield Stay(len(running.slots), reason="the hand-over must wait for a save, and saves are failing")
    if view.ending or successors:
        return

    may_boot = view.now >= view.boot_spares_after
    if leaving and may_boot:
        yield from _boot_soon(view, rules, "a node of the running generation is leaving")
    if leaving or running.phase is not Phase.TRAINING or view.ends_before_a_boot is None:
        return
    growth = _grow(len(running.slots), view, rules)
    if growth:
        yield growth
    wants_standby = rules.standby and not view.in_phase(*SPARE) and not isinstance(growth, Boot)
    if wants_standby and may_boot and not view.ends_before_a_boot:
        yield Boot(running.slots, reason="there is no standby")


def _grow(size: int, view: View, rules: Rules) -> Boot | Stay | None:
    """Boot a larger generation, or say why not. None at the largest size."""
    if size == rules.sizes[-1]:
        return None
    room = len(view.staying)
    if rules.largest_size(room) <= size:
        next_size = min(larger for larger in rules.sizes if larger > size)
        reason = f"the next useful size is {next_size}, and the cluster has given the job room for {room}"
        if view.nodes_left_out:
            reason += f", with {count(view.nodes_left_out, 'node')} left out"
        if view.now < view.ask_after:
            reason += "; it asks for more after a pause"
        return Stay(size, reason=reason)
    if view.ends_before_a_boot:
        return Stay(size, reason="the run will end before more workers could start")
    if view.now < view.boot_spares_after:
        return Stay(size, reason="the last spare workers failed, so new ones are started after a pause")
    settle = min(SETTLE_WHILE_TRAINING * 2 ** min(view.flaps, 10), MAX_SETTLE)
    slots = _settled_slots(view, rules, settle)
    if len(slots) > size:
        return Boot(slots, reason=f"the job can grow from {size} to {len(slots)} workers")
    because = f", since {count(view.flaps, 'node')} left soon after joining" if view.flaps else ""
    return Stay(size, reason=f"it grows once no node has arrived for {duration(settle)}{because}")


def _boot_soon(view: View, rules: Rules, reason: str) -> Iterator[Boot]:
    if slots := _settled_slots(view, rules, SETTLE_WHILE_IDLE):
        yield Boot(slots, reason=reason)


def _settled_slots(view: View, rules: Rules, settle: float) -> frozenset[int]:
    """The slots for the largest generation that can be had now. New slots count once arrivals have paused."""
    ages = {id_: math.inf if id_ in view.used else view.now - slot.arrived for id_, slot in view.staying.items()}
    complete = len(ages) >= rules.sizes[-1] and not view.flaps
    if not complete and min(ages.values(), default=0) < settle:
        # A steady trickle must not put growth off for ever.
        ages = {id_: age for id_, age in ages.items() if age >= 6 * settle}
    oldest_first = sorted(ages, key=lambda id_: (-ages[id_], id_))
    return frozenset(oldest_first[: rules.largest_size(len(ages))])


def _slots(view: View, rules: Rules) -> Iterator[Action]:
    departing = [slot.id for slot in view.slots if slot.deadline is not None and slot.id not in view.used]
    if free := _not_needed(departing, view):
        yield Release(free, reason="their nodes are leaving, and nothing needs them")
        return
    if view.ending:
        return

    pending = {slot.id for slot in view.slots if slot.node is None}
    missing = rules.sizes[-1] - len(view.staying) - len(pending)
    if missing > 0 and view.now >= view.ask_after:
        yield Ask(missing, reason=f"the largest useful size is {rules.sizes[-1]}")

    idle = [id_ for id_ in view.staying if id_ not in view.used]
    of_no_use = rules.largest_size(len(view.staying)) <= len(view.staying) - len(idle)
    if of_no_use and view.now >= view.give_back_after and (free := _not_needed(idle, view)):
        # Our own pending slots would take them straight back.
        yield GiveBack(free | pending, reason="they are of no use until more arrive, and another job may need them")


def _not_needed(slots: Iterable[int], view: View) -> frozenset[int]:
    """As many of `slots` as can go without losing a part of the snapshot, or an answer that is awaited."""
    free: set[int] = set()
    for slot in slots:
        if slot not in view.awaited_slots and all(set(replicas) - free - {slot} for replicas in view.replicas):
            free.add(slot)
    return frozenset(free)
