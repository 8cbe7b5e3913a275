import math
from collections import Counter
from dataclasses import replace

import pytest

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cluster.driver import committer, health
from elastic_fsdp.cluster.driver.capacity import Capacity
from elastic_fsdp.cluster.driver.recovery import Recovery
from elastic_fsdp.cluster.driver.save_tracker import SaveTracker
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.snapshot_tracker import SnapshotTracker
from elastic_fsdp.cluster.policy import view
from tests.simulation.driver import LATEST_TICK
from tests.simulation.script import KINDS, MOMENTS, Event, write_script
from tests.simulation.world import Broken, play


def play_at_least(events, first_seed):
    played = Counter()
    seed = first_seed
    while played.total() < events:
        played += play(write_script(seed)).played
        seed += 1
    return played


def test_a_thousand_events_break_no_invariant():
    played = play_at_least(1000, first_seed=0)
    assert {kind for kind, _ in played} == set(KINDS)
    assert {moment for _, moment in played} == set(MOMENTS)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_a_hundred_thousand_events_break_no_invariant():
    played = play_at_least(100_000, first_seed=1000)
    assert set(played) == {(kind, moment) for kind in KINDS for moment in MOMENTS}


def test_a_step_whose_commit_lost_its_reply_is_not_committed_again():
    trace = play(write_script(1949)).trace
    assert any("could not save step 35: the reply was lost" in line for line in trace)


def test_a_seed_replays_to_the_same_trace():
    assert play(write_script(5, length=15)).trace == play(write_script(5, length=15)).trace


def scripted(*events, nodes, upload_seconds=0.5, **settings):
    """A job with steps of one second on a calm cluster, but for `events`."""
    settings = {"global_batch": 60, "micro_batch": 1, "keep": 2, "keep_every": None} | settings
    calm = {"endless": True, "snapshots_fit": True, "slots_per_node": 1, "step_seconds": 1.0, "boot_seconds": 4.0}
    return replace(
        write_script(0), settings=settings, nodes=nodes, upload_seconds=upload_seconds, events=events, **calm
    )


def times_of(world, kind, **data):
    return [event.time for event in world.events if event.kind == kind and data.items() <= event.data.items()]


def test_a_slot_that_was_held_for_long_is_given_back_only_after_the_wait():
    lose, join = Event("lose", "any time", 300, 0, 0), Event("join", "any time", 100, 0, 0)
    world = play(scripted(lose, join, nodes=2, workers=2))
    assert (
        15 <= times_of(world, "decision", action="give_back")[0] - times_of(world, "retire")[0] <= 30 + 2 * LATEST_TICK
    )

    world = play(scripted(lose, replace(join, delay=200), nodes=4, workers=(2, 4), worker_multiple=2))
    smaller_boot = times_of(world, "boot", workers=2)[0]
    assert 120 <= times_of(world, "decision", action="give_back")[0] - smaller_boot <= 120 + 2 * LATEST_TICK


def test_an_urgent_halt_at_a_kept_step_behind_a_slow_save_still_gets_its_checkpoint():
    # The save of step 4 is in flight, and the workers wait for it at step 5.
    drain = Event("drain", "kept step", 3, 0, 10)
    world = play(scripted(drain, nodes=3, upload_seconds=40, workers=(2, 3), checkpoint_every=4, keep_every=5))
    assert times_of(world, "resume", step=5, source="snapshot", redone=0)
    assert times_of(world, "checkpoint", step=5)
    assert not times_of(world, "checkpoint", step=4)


def test_through_an_outage_training_goes_on_to_the_next_kept_step_and_both_are_saved():
    outage, later = Event("outage", "any time", 30, 0, 600), Event("join", "any time", 700, 0, 0)
    world = play(scripted(outage, later, nodes=1, workers=1, keep_every=50))
    [saved] = times_of(world, "checkpoint", step=50)
    assert times_of(world, "step", step=100)[0] < saved - 500
    assert times_of(world, "step", step=101)[0] > saved - 1
    assert len(times_of(world, "resume")) == 1


def test_a_hand_over_waits_for_a_kept_step_that_cannot_be_saved_and_says_so():
    events = (Event("outage", "kept step", 0, 0, 300), Event("join", "any time", 100, 0, 0))
    world = play(scripted(*events, Event("join", "any time", 300, 0, 0), nodes=1, workers=(1, 2), keep_every=20))
    [waits] = times_of(world, "decision", reason="the hand-over must wait for a save, and saves are failing")
    assert waits < times_of(world, "checkpoint", step=20)[0] < times_of(world, "resume", workers=2, redone=0)[0]


def test_the_log_says_why_the_job_does_not_grow():
    events = (Event("join", "any time", 60, 0, 0), Event("join", "any time", 200, 0, 0))
    world = play(scripted(*events, nodes=2, workers=(2, 4), worker_multiple=2))
    assert [event.message for event in world.events if event.kind == "decision" and event.message] == [
        "staying at 2 workers: the next useful size is 4, and the cluster has given the job room for 2",
        "staying at 2 workers: the next useful size is 4, and the cluster has given the job room for 3",
        "staying at 2 workers: the next useful size is 4, and the cluster has given the job room for 2; "
        "it asks for more after a pause",
    ]
    assert times_of(world, "decision", action="boot", reason="the job can grow from 2 to 4 workers")


def count_the_wait_from_arrival(self, used, now):
    arrivals = [self._pool.slots[slot].arrived for slot in self._pool.staying if slot not in used]
    self.give_back_after = max(arrivals, default=math.inf) + (20 if self.too_few else 120)


def never_save_a_restored_step(self, snapshot, must_save, describe=SnapshotTracker.describe):
    return describe(self, snapshot, must_save=False)


def forget_pending_slots(self, slots, release=SlotPool.release):
    for slot in list(slots):
        release(self, [slot]) if self.slots[slot].location else self.slots.pop(slot)


PLANTED = {
    "the wait for a give-back counts from arrival": (Capacity, "note_use", count_the_wait_from_arrival, "given back"),
    "a restored kept step is not saved": (SnapshotTracker, "describe", never_save_a_restored_step, "keep_"),
    "a failed save of a kept step is given up": (SaveTracker, "_must_not_be_lost", lambda *_: False, "keep_"),
    "halted workers count as safe": (Recovery, "secured", lambda *_: True, "work is lost"),
    "a halting generation counts as gone": (view, "RUNNING", view.RUNNING[:2], "two generations"),
    "pending slots are forgotten": (SlotPool, "release", forget_pending_slots, "a slot leaks"),
    "retention keeps one checkpoint": (committer, "expired", lambda commits, **_: commits[:-1], "a commit is lost"),
    "an old driver is not fenced": (RunLog, "_require_claim", lambda _: None, "taken over"),
    "hangs go unnoticed": (health, "find_hang", lambda *_: None, "does not move on"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_and_its_script_is_printed(fault, monkeypatch):
    owner, name, faulty, complaint = PLANTED[fault]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(Broken, match=rf"\A[^\n]*{complaint}") as broken:
        play_at_least(1000, first_seed=0)
    assert "Event(kind=" in str(broken.value)
    assert "Replay: python -m tests.simulation " in str(broken.value)
