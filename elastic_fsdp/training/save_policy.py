"""When to save and when to take a snapshot, as one pure function of what all ranks know after a step.

Snapshots and saves share one buffer. And while a step that is to be kept has no checkpoint, no later state may leave
the workers: the run could go on from that state, and would never pass the step again.
"""

from dataclasses import dataclass
from typing import NamedTuple

from elastic_fsdp.config import Config

SAVE_TIMEOUT = 30.0  # Training stops waiting for a save of this age, and postpones the next one.


class Votes(NamedTuple):
    """What a rank knows or, from `agree`, what all of them act on."""

    halt: bool = False
    save_ordered: bool = False
    snapshot_due: bool = False
    saving: bool = False  # The last save is not settled yet.
    save_overdue: bool = False  # It is older than SAVE_TIMEOUT.


def agree(counts: list[int], world: int) -> Votes:
    """Join the sums of all ranks' votes. An order counts once every rank has it, and a save while any rank has it."""
    halt, save_ordered, snapshot_due, saving, save_overdue = counts
    return Votes(halt == world, save_ordered == world, snapshot_due == world, saving > 0, save_overdue > 0)


@dataclass(frozen=True)
class SavePlan:
    wait: bool = False  # Wait for the save in flight, and then vote again.
    postponed: bool = False
    cancel_save: bool = False
    save: bool = False
    snapshot: bool = False
    halt: bool = False


def plan_after_step(config: Config, step: int, last_save: int, votes: Votes) -> SavePlan:
    """`last_save` is the step of the last save that these ranks began, or else the step that they started from."""
    if not votes.saving:
        every = config.checkpoint_every
        passed_a_checkpoint = isinstance(every, int) and step // every > last_save // every
        return SavePlan(
            save=is_kept(config, step) or passed_a_checkpoint or votes.save_ordered,
            snapshot=votes.halt or votes.snapshot_due or is_due(step, config.snapshot_every),
            halt=votes.halt,
        )
    if votes.halt:
        # If this step is one to keep, whoever restores the snapshot saves it first.
        make_way = not is_kept(config, last_save)
        return SavePlan(cancel_save=make_way, snapshot=make_way, halt=True)
    if is_kept(config, step):
        return SavePlan(wait=True)
    if is_due(step, config.checkpoint_every):
        return SavePlan(wait=not votes.save_overdue, postponed=votes.save_overdue)
    return SavePlan()


def is_kept(config: Config, step: int) -> bool:
    """Whether `keep_every` or `keep_best` needs a checkpoint of exactly this step."""
    return is_due(step, config.keep_every) or (config.keep_best is not None and is_due(step, config.eval_every))


def is_due(step: int, every: int | str | None) -> bool:
    """Whether a schedule by steps names `step`. One by time never does: the driver orders those saves."""
    return isinstance(every, int) and every > 0 and step % every == 0
