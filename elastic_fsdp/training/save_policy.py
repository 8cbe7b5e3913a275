"""When to take a snapshot, and which ones to save, as one pure function of what all ranks know after a step."""

from dataclasses import dataclass
from typing import NamedTuple

from elastic_fsdp.config import Config
from elastic_fsdp.training.control import Control

SAVE_TIMEOUT = 30.0  # Training stops waiting for a save of this age, and postpones the next one.


class Votes(NamedTuple):
    """What a rank knows or, from `agree`, what all of them act on."""

    halt: bool = False
    save_ordered: bool = False
    snapshot_due: bool = False  # By the pace, where there is no schedule.
    no_snapshot: bool = False  # They are off, a save leaves no room for one now, or an order needs the room.
    saving: bool = False
    save_overdue: bool = False  # The save is older than SAVE_TIMEOUT.


def cast_votes(control: Control, *, room: bool, saving: bool, due: bool, save_age: float) -> Votes:
    """Training goes on until there is `room` for what the driver has ordered, and no snapshot takes that room first."""
    ordered = control.permit.save
    needs_room = control.halt or (ordered and not saving)
    return Votes(
        halt=control.halt and (control.urgent or room),
        save_ordered=ordered and room,
        snapshot_due=due,
        no_snapshot=needs_room or not control.permit.snapshots or (saving and not room),
        saving=saving,
        save_overdue=save_age >= SAVE_TIMEOUT,
    )


def agree(counts: list[int], world: int) -> Votes:
    """Join the sums of all ranks' votes. A wish counts once every rank has it, and an obstacle while any has it."""
    return Votes(*(count == world for count in counts[:3]), *(count > 0 for count in counts[3:]))


@dataclass(frozen=True)
class SavePlan:
    wait: bool = False  # Wait for the save in flight, and then vote again.
    postponed: bool = False
    snapshot: bool = False
    save: bool = False  # That snapshot becomes a checkpoint.
    halt: bool = False


def plan_after_step(config: Config, step: int, last_save: int, votes: Votes) -> SavePlan:
    """`last_save` is the step of the last save that these ranks began, or else the step that they started from."""
    every = config.checkpoint_every
    passed_a_checkpoint = isinstance(every, int) and step // every > last_save // every
    save = is_kept(config, step) or (not votes.saving and (passed_a_checkpoint or votes.save_ordered))
    if votes.halt:
        return SavePlan(snapshot=True, save=save, halt=True)
    behind = votes.saving and is_due(step, every)
    if votes.saving and (save or (behind and not votes.save_overdue)):
        return SavePlan(wait=True)
    wanted = votes.snapshot_due or is_due(step, config.snapshot_every)
    return SavePlan(postponed=behind, snapshot=save or (wanted and not votes.no_snapshot), save=save)


def is_kept(config: Config, step: int) -> bool:
    """Whether `keep_every` or `keep_best` needs a checkpoint of exactly this step."""
    return is_due(step, config.keep_every) or (config.keep_best is not None and is_due(step, config.eval_every))


def is_due(step: int, every: int | str | None) -> bool:
    """Whether a schedule by steps names `step`. One by time never does: the driver orders those saves."""
    return isinstance(every, int) and every > 0 and step % every == 0
