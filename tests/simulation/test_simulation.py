import math
from collections import Counter, deque
from dataclasses import replace

import pytest

from elastic_fsdp.checkpoint.run.frozen import FrozenStore
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cluster.driver import incidents, slow_nodes
from elastic_fsdp.cluster.driver.incidents import Incidents
from elastic_fsdp.cluster.driver.members import slot_pool
from elastic_fsdp.cluster.driver.members.capacity import Capacity
from elastic_fsdp.cluster.driver.members.generation_manager import GenerationManager
from elastic_fsdp.cluster.driver.members.proofs import Proofs
from elastic_fsdp.cluster.driver.members.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.members.worker_pool import WorkerPool
from elastic_fsdp.cluster.driver.state import committer, snapshot_tracker
from elastic_fsdp.cluster.driver.state.recovery import Recovery
from elastic_fsdp.cluster.driver.state.saves import Saves
from elastic_fsdp.cluster.driver.state.snapshot_tracker import SnapshotTracker
from elastic_fsdp.cluster.policy.view import Phase
from tests.simulation.script import KINDS, LATEST_TICK, MOMENTS, Event, write_script
from tests.simulation.state import End
from tests.simulation.world import Broken, World, play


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
    missed = {(kind, moment) for kind in KINDS for moment in MOMENTS} - set(played)
    assert missed <= {("hang", "restore"), ("hang", "end")}  # A simulated worker hangs only in a step.


def test_a_seed_replays_to_the_same_trace():
    assert play(write_script(5, length=15)).trace == play(write_script(5, length=15)).trace


CALM = {
    "device": "cpu",
    "endless": True,
    "snapshots_fit": True,
    "spent": False,
    "node_sizes": (1,),
    "step_seconds": 1.0,
    "boot_seconds": 4.0,
    "upload_seconds": 0.5,
    "factory_seconds": 0.1,
    "early_ends": 0.0,
    "frozen_for": 0,
    "late_leavers": 0.0,
    "refusals": 0.0,
}


def scripted(*events, nodes, **choices):
    """A job with steps of one second on a calm cluster, but for `events`. `choices` are of the script or settings."""
    settings = {"global_batch": 60, "micro_batch": 1, "keep": 2, "keep_every": None}
    settings |= {name: value for name, value in choices.items() if name not in CALM}
    script = {name: choices.get(name, value) for name, value in CALM.items()}
    return replace(write_script(0), settings=settings, nodes=nodes, events=events, **script)


def after(seconds, kind, lasting=0, target=1):
    return Event(kind, "any time", seconds, target, lasting)


def data_of(world, kind, name):
    return [event.data[name] for event in world.events if event.kind == kind]


def times_of(world, kind, **data):
    return [event.time for event in world.events if event.kind == kind and data.items() <= event.data.items()]


def test_a_slot_that_was_held_for_long_is_given_back_only_after_the_wait():
    lose, join = Event("lose", "any time", 300, 0, 0), Event("join", "any time", 100, 0, 0)
    world = play(scripted(lose, join, nodes=2, workers=(2, 2)))
    assert (
        15 <= times_of(world, "decision", action="give_back")[0] - times_of(world, "retire")[0] <= 30 + 2 * LATEST_TICK
    )

    world = play(scripted(lose, replace(join, delay=200), nodes=4, workers=(2, 4), worker_multiple=2))
    smaller_boot = times_of(world, "decision", action="start")[1]
    assert 120 <= times_of(world, "decision", action="give_back")[0] - smaller_boot <= 120 + 2 * LATEST_TICK


def test_an_urgent_halt_at_a_kept_step_behind_a_slow_save_still_gets_its_checkpoint():
    # The save of step 4 is in flight, and the workers wait for it at step 5.
    drain = Event("drain", "kept step", 3, 0, 10)
    world = play(scripted(drain, nodes=3, upload_seconds=40, workers=(2, 3), checkpoint_every=4, keep_every=5))
    assert times_of(world, "resume", step=5, source="snapshot", redone=0)
    assert times_of(world, "checkpoint", step=5)


def test_through_an_outage_training_goes_on_to_the_next_kept_step_and_both_are_saved():
    outage, later = Event("outage", "any time", 30, 0, 600), Event("join", "any time", 700, 0, 0)
    world = play(scripted(outage, later, nodes=1, workers=(1, 1), keep_every=50))
    [saved] = times_of(world, "checkpoint", step=50)
    assert times_of(world, "step", step=100)[0] < saved - 500
    assert times_of(world, "step", step=101)[0] > saved - 1
    assert len(times_of(world, "resume")) == 1


def test_a_step_whose_commit_lost_its_reply_is_not_committed_again():
    scripts = (
        scripted(Event("outage", "commit", 0, write, 1), after(60, "join"), nodes=1, workers=(1, 1), keep_every=10)
        for write in range(3)
    )
    assert any("could not save step 10: the reply was lost" in line for each in scripts for line in play(each).trace)


def test_a_hand_over_waits_while_failing_saves_leave_no_room_and_says_so():
    events = (Event("outage", "kept step", 0, 0, 300), after(100, "join"), after(300, "join"))
    world = play(scripted(*events, nodes=1, workers=(1, 2), keep_every=10, snapshot_every=0))
    [waits] = times_of(world, "decision", reason="the hand-over must wait for a save, and saves are failing")
    assert waits < times_of(world, "checkpoint", step=10)[0] < times_of(world, "resume", workers=2, redone=0)[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_join_a_drain_and_a_scale_redo_no_step_and_boot_only_the_new_node(device):
    events = (after(60, "join"), after(60, "drain", 20), after(60, "scale", target=3), after(60, "save"))
    world = play(scripted(*events, nodes=4, workers=(2, 5), standby=False, device=device))
    assert data_of(world, "resume", "cause")[:4] == ["start", "growth", "node leaving", "scale"]
    assert set(data_of(world, "resume", "redone")) == {0}
    assert sum(event.data["workers"] for event in world.events if event.kind == "launch" and event.time < 240) == 5


@pytest.mark.parametrize("kind", ["lose", "silence"])
def test_the_survivors_of_a_lost_node_go_on_from_memory_with_no_boot(kind):
    world = play(scripted(after(60, kind, 360), after(60, "save"), nodes=3, workers=(2, 3), standby=False))
    [resumed] = times_of(world, "resume", workers=2, source="snapshot", cause="node lost")
    assert resumed < 60 + 15 + 4 * LATEST_TICK
    assert max(times_of(world, "launch")) < 60


def test_a_silent_node_is_not_asked_for_its_own_replacement():
    world = play(scripted(after(60, "silence", 360), after(400, "save"), nodes=3, workers=(2, 2)))
    assert times_of(world, "resume", cause="node lost")[0] < 60 + 45


def test_snapshots_go_on_during_a_save():
    world = play(scripted(after(30, "save"), after(200, "join"), nodes=2, workers=(2, 2), upload_seconds=100))
    began, ended = times_of(world, "decision", action="save")[0], times_of(world, "checkpoint")[0]
    assert sum(began < time < ended for time in times_of(world, "snapshot")) >= 6


def test_saves_go_on_after_a_restore_from_a_slot_that_holds_every_part():
    events = (after(60, "kill"), after(60, "save"), after(60, "save"))
    world = play(scripted(*events, nodes=2, node_sizes=(4, 1), workers=(5, 5)))
    assert any(120 < time < 150 for time in times_of(world, "checkpoint"))

    drains, joins = [after(0, "drain", 20)] * 3, [after(20, "join")] * 3
    world = play(scripted(after(60, "save"), *drains, *joins, *events[1:], nodes=4, workers=(4, 4)))
    assert any(180 < time < 210 for time in times_of(world, "checkpoint"))


def test_a_save_that_has_lost_a_part_does_not_wait_for_the_other_uploads():
    events = (after(30, "save"), Event("lose", "save", 1, 0, 0), after(400, "join"))
    world = play(scripted(*events, nodes=3, workers=(2, 3), upload_seconds=200, snapshot_every=0))
    assert 30 < times_of(world, "decision", action="save")[1] < 80


def test_an_upload_that_never_ends_is_reported_with_its_node():
    world = World(scripted(after(30, "save"), after(700, "drain", 20), after(60, "join"), nodes=2, workers=(1, 2)))
    world.nodes[1].slow_uploads = 10**6
    world.run()
    [warning] = [event for event in world.events if event.kind == "warning"]
    assert "still waits for node-1" in warning.message
    assert warning.time < times_of(world, "checkpoint")[0] < 780


def test_after_a_fault_that_ends_all_workers_the_job_starts_once_and_whole():
    events = (after(100, "kill"), after(100, "save"))
    world = play(scripted(*events, nodes=6, workers=(1, 6), device="cuda", standby=False))
    assert data_of(world, "resume", "workers") == [6, 6]


def test_the_job_goes_on_without_a_gpu_that_a_killed_process_still_holds():
    world = World(scripted(after(60, "kill"), after(200, "save"), nodes=3, workers=(2, 3), device="cuda"))
    world.nodes[2].exit_seconds = 100.0
    world.run()
    assert data_of(world, "resume", "workers") == [3, 2, 3]
    assert times_of(world, "resume")[1] < 120 < 160 < times_of(world, "resume")[2]


def test_a_job_of_one_size_moves_off_a_node_on_which_workers_keep_dying():
    world = World(scripted(after(300, "save"), nodes=3, workers=(2, 2), standby=False))

    def kill_on_node_0():
        generation = world.driver.slots.generation
        for worker in generation.ranks:
            if worker.node.name == "node-0":
                worker.group.strike()
                worker.die()

    for seconds in (50, 100, 150):
        world.timeline.after(seconds, kill_on_node_0)
    world.run()
    assert [each for each in data_of(world, "node", "change") if each != "joined"] == ["suspect", "left out"]
    assert sorted(data_of(world, "ready", "nodes")[-1]) == ["node-1", "node-2"]


@pytest.mark.parametrize(("slowdown", "left_out"), [(0, False), (2, True)], ids=["1.4 times", "4 times"])
def test_a_slow_node_is_named_and_is_left_out_only_where_that_is_faster(slowdown, left_out):
    world = play(scripted(after(30, "slow down", 400, slowdown), after(300, "save"), nodes=3, workers=(2, 3)))
    assert times_of(world, "straggler", slow=True)
    assert bool(times_of(world, "resume", cause="straggler", redone=0)) == left_out


def test_the_job_does_not_halt_for_a_node_that_fails_its_proof():
    world = play(scripted(after(30, "join cut off", 400), after(300, "save"), nodes=2, workers=(2, 3)))
    assert times_of(world, "node", change="left out", node="node-2")
    assert times_of(world, "resume")[1] > 330


def test_a_spares_death_does_not_disturb_training():
    world = play(scripted(after(40, "kill spare"), after(60, "save"), nodes=2, workers=(2, 2)))
    assert times_of(world, "fault", spare=True)
    assert len(times_of(world, "resume")) == 1


def ending_at(end, *events, **choices):
    """The first job's loop ends there. The run is then extended, and goes on."""
    world = World(scripted(*events, after(100, "save"), nodes=3, workers=(2, 3), **choices))
    world.loop_ends[world.driver.config.steps] = end
    world.run()
    return world


@pytest.mark.parametrize("snapshot_every", [0, 1])
@pytest.mark.parametrize(
    ("end", "saved"),
    [(End(7), [7]), (End(7, late=True), [7]), (End(10), [10]), (End(10, late=True), [10, 10]), (End(0, True), [0])],
)
def test_a_loop_that_ends_early_finishes_the_job_with_a_checkpoint_of_its_own(end, saved, snapshot_every):
    world = ending_at(end, keep_every=10, snapshot_every=snapshot_every)
    assert [step for step in data_of(world, "checkpoint", "step") if step <= end.step] == saved
    assert data_of(world, "resume", "step") == [0, end.step]
    assert sum(line.endswith("a driver ends: finished") for line in world.trace) == 1


@pytest.mark.parametrize(("kind", "lasting"), [("kill", 0), ("lose", 0), ("take over", math.inf)])
def test_an_early_end_whose_save_is_cut_off_is_reached_again(kind, lasting):
    cut_off = Event(kind, "end", 2.0 * (kind != "kill"), 1, lasting)
    world = ending_at(End(4, late=True), cut_off, upload_seconds=12, checkpoint_every=4, snapshot_every=1)
    assert world.played[kind, "end"]
    assert len(times_of(world, "resume")) >= 3 and times_of(world, "step", step=5)[0] > times_of(world, "resume")[2]
    assert world.invariants.finished == 10**6


def entries(value, seen):
    """The number of entries in the collections that an object of the driver leads to."""
    if id(value) in seen or getattr(value, "maxlen", None):
        return 0
    seen.add(id(value))
    if isinstance(value, dict | list | set | frozenset | deque):
        return len(value) + sum(entries(each, seen) for each in (value.values() if isinstance(value, dict) else value))
    ours = type(value).__module__.startswith("elastic_fsdp.cluster") and hasattr(value, "__dict__")
    return sum(entries(each, seen) for each in vars(value).values()) if ours else 0


def test_the_drivers_records_do_not_grow_with_the_resizes():
    events = [after(25, *event) for _ in range(30) for event in (("join",), ("drain", 20), ("kill",))]
    world = World(scripted(*events, nodes=3, workers=(2, 4), checkpoint_every=15))
    counts = []
    while world.played.total() < len(events):
        world.timeline.advance()
        if world.played.total() > len(counts):
            counts.append(entries(world.driver.supervisor, set()))
    assert max(counts[70:]) <= 1.1 * max(counts[20:50])


def test_the_log_says_why_the_job_does_not_grow():
    events = (Event("join", "any time", 60, 0, 0), Event("join", "any time", 200, 0, 0))
    world = play(scripted(*events, nodes=2, workers=(2, 4), worker_multiple=2))
    assert [event.message for event in world.events if event.kind == "decision" and event.message] == [
        "staying at 2 workers: the next useful size is 4, and the cluster has given the job room for 2",
        "staying at 2 workers: the next useful size is 4, and the cluster has given the job room for 3",
        "staying at 2 workers: the next useful size is 4, and the cluster has given the job room for 2; "
        "it asks for more after a pause",
        "staying at 2 workers: it grows once the new workers have started, and their nodes have been tried",
    ]
    assert times_of(world, "decision", action="halt", reason="the job can grow from 2 to 4 workers")


def count_the_wait_from_arrival(self, used, now):
    arrivals = [self._pool.arrived[slot] for slot in self._pool.staying if slot not in used]
    self.give_back_after = max(arrivals, default=math.inf) + (20 if self.too_few else 120)


def forget_pending_slots(self, slots, release=SlotPool.release):
    slots = set(slots)
    self.pending -= slots
    release(self, slots & self.locations.keys())


def end_without_a_halt(self, generation, *, urgent):
    self.end(generation, 0.0, reuse=True)


def forget_a_halting_generation(self, now, poll=GenerationManager.poll):
    if self.current and self.current.phase is Phase.HALTING and self._workers.all_have_idle(self.current.slots):
        self.current = None
    return poll(self, now)


def always_reuse(self, generation, now, *, reuse=None, end=GenerationManager.end):
    end(self, generation, now, reuse=True)


def never_reuse(self, generation, now, *, reuse=None, end=GenerationManager.end):
    end(self, generation, now, reuse=False)


def do_not_wait_for_the_gpus(self, now, poll=GenerationManager.poll):
    if self.current and self.exclusive and not self.current.halted:
        self.current.inside.clear()
    return poll(self, now)


def trust_every_node(self, training, now):
    self._workers.prove(group.node for group in self._workers.groups.values())
    return ()


def keep_every_rendezvous(self, group, training, now, begin=Proofs._begin):
    begin(self, group, training, now)
    self.kept = [*getattr(self, "kept", ()), *(proof.rendezvous.pop_all() for proof in self._proofs.values())]


def forget_to_dismiss(self, group):
    if self.groups.pop(group.id, None):
        self.booting.discard(group)
        self._changed.update(group.workers)
        for slot in group.workers:
            del self._at[slot][group.id]


def take_one_snapshot(self, *, urgent, has_room=SnapshotTracker.has_room):
    return has_room(self, urgent=urgent) and (urgent or not self.held)


PLANTED = {
    "the wait for a give-back counts from arrival": (Capacity, "note_use", count_the_wait_from_arrival, "given back"),
    "a failed save of a kept step is given up": (Saves, "_is_kept", lambda *_: False, "keep_"),
    "a hand-over takes no snapshot": (GenerationManager, "halt", end_without_a_halt, "work is lost"),
    "a halting generation counts as gone": (GenerationManager, "poll", forget_a_halting_generation, "two generations"),
    "pending slots are forgotten": (SlotPool, "release", forget_pending_slots, "a slot leaks"),
    "retention keeps one checkpoint": (committer, "expired", lambda commits, **_: commits[:-1], "a commit is lost"),
    "any frozen weights will do": (FrozenStore, "serve", lambda *_: True, "the frozen weights of step"),
    "no frozen weights will do": (FrozenStore, "serve", lambda *_: False, "stored again"),
    "an old driver is not fenced": (RunLog, "_require_claim", lambda _: None, "taken over"),
    "hangs go unnoticed": (incidents, "find_hang", lambda *_: None, "does not move on"),
    "a freeze is left to the hang limit": (Incidents, "frozen", lambda *_: None, "frozen process"),
    "silence is borne for long": (slot_pool, "MAX_SILENCE", 20.0, "the silence of"),
    "slots take six shards": (snapshot_tracker, "MAX_SHARDS", 6, "too many shards"),
    "no snapshot follows the first": (SnapshotTracker, "has_room", take_one_snapshot, "snapshots have stopped"),
    "a fault's survivors keep their GPUs": (GenerationManager, "end", always_reuse, "survivor of a fault"),
    "a start does not wait for the GPUs": (GenerationManager, "poll", do_not_wait_for_the_gpus, "on one GPU"),
    "workers serve only once": (GenerationManager, "end", never_reuse, "needless boot"),
    "new nodes are trusted": (Proofs, "poll", trust_every_node, "not been proved"),
    "a proof's store stays open": (Proofs, "_begin", keep_every_rendezvous, "a rendezvous leaks"),
    "groups are forgotten": (WorkerPool, "end", forget_to_dismiss, "workers leak|goes unnoticed"),
    "a final snapshot does not end training": (Recovery, "safe", Recovery.committed, "final state is trained on"),
    "every slow node is left out": (slow_nodes, "worth_leaving", lambda slow, *_: frozenset(slow), "slower for it"),
}


# For the faults that a seed's script seldom brings to light.
SCRIPTS = {
    **dict.fromkeys(
        ("any frozen weights will do", "no frozen weights will do"),
        scripted(after(90, "save"), nodes=2, workers=(2, 2), checkpoint_every=15, frozen_for=40),
    ),
    "a halting generation counts as gone": scripted(after(60, "join"), nodes=2, workers=(2, 3)),
    "a fault's survivors keep their GPUs": scripted(after(60, "kill"), nodes=2, workers=(2, 2), device="cuda"),
    "a freeze is left to the hang limit": scripted(after(60, "freeze", math.inf), nodes=2, workers=(2, 2)),
    "hangs go unnoticed": scripted(after(30, "hang"), nodes=2, workers=(2, 2)),
    "no snapshot follows the first": scripted(after(100, "save"), nodes=2, workers=(2, 2)),
    "every slow node is left out": scripted(
        after(30, "slow down", 400, 0), after(300, "save"), nodes=3, workers=(2, 3)
    ),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found_and_its_script_is_printed(fault, monkeypatch):
    owner, name, faulty, complaint = PLANTED[fault]
    monkeypatch.setattr(owner, name, faulty)
    with pytest.raises(Broken, match=rf"\A[^\n]*({complaint})") as broken:
        play(SCRIPTS[fault]) if fault in SCRIPTS else play_at_least(1000, first_seed=0)
    assert "Event(kind=" in str(broken.value)
    assert "Replay: python -m tests.simulation " in str(broken.value)
