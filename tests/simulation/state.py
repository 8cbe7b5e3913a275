"""The training's state, which holds nothing but its step, and whether the code after the loop has run."""

import math
from dataclasses import dataclass

FETCH_TIMEOUT = 30.0


@dataclass(eq=False)
class Part:
    """One rank's share, in a slot's memory. It counts with its frozen weights, as if no other part shared those."""

    step: int
    world: int
    end_of: int = 0  # In a final state, the run's length.
    # It is beyond the bound: it was taken or moved for an urgent halt or behind a save, or waits for a silent node.
    extra: bool = False
    heirs: float = math.inf  # The slots that stayed, if it had to be moved off one that did not.


def shard(step, end_of=0):
    return b"%08d" % step + b" ends a run of %d" % end_of * bool(end_of)


def frozen_shard(step, script):
    """What the frozen weights are at that step, if there are any."""
    return b"%08d" % (step // script.frozen_for) if script.frozen_for else None


@dataclass(frozen=True)
class End:
    """Where the user's loop ends."""

    step: int
    late: bool = False  # It is left only as the next step begins, so after any snapshot or restore of this one.


def shard_name(rank):
    return f"{rank:05d}-0000.distcp"


def eval_loss(step):
    return float(step * 37 % 101)
