import math
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.cluster.policy import scaling
from elastic_fsdp.cluster.policy.scaling import (
    RUNNING,
    SPARE,
    Ask,
    Boot,
    End,
    GenerationView,
    GiveBack,
    Halt,
    Phase,
    Release,
    Rescue,
    Rules,
    Save,
    SlotView,
    Start,
    View,
    decide,
    useful_sizes,
)

RULES = Rules(sizes=(2, 3, 4), standby=True, exclusive=False)


def slots(ready, pending=0, since=0.0):
    return tuple(SlotView(i, f"node-{i}", since) if i < ready else SlotView(i) for i in range(ready + pending))


def generation(id_, size, phase, **more):
    return GenerationView(id_, frozenset(range(size)), phase, **more)


def draining(views, id_, deadline):
    return tuple(replace(view, deadline=deadline) if view.id == id_ else view for view in views)


TRAINING_ON_2 = (generation(1, 2, Phase.TRAINING), generation(2, 2, Phase.READY))


def test_sizes_that_add_only_fillers_are_left_out():
    assert useful_sizes(range(2, 9), 8) == (2, 3, 4, 8)
    assert useful_sizes((4, 5, 6), 2) == (4,)


def test_missing_slots_are_asked_for():
    assert decide(View(0, ()), RULES) == [Ask(4)]


def test_a_start_waits_briefly_for_more_slots_unless_it_has_all():
    assert decide(View(1, slots(2, 2)), RULES) == []
    assert decide(View(scaling.GATHER, slots(2, 2)), RULES) == [Boot(frozenset({0, 1}))]
    assert decide(View(0, slots(4)), RULES) == [Boot(frozenset(range(4)))]


def test_nodes_that_arrive_together_cause_one_resize():
    rules = replace(RULES, sizes=(2, 3, 4, 5))
    arrivals = (*slots(2), SlotView(2, "a", 100), SlotView(3, "b", 108), SlotView(4))
    assert decide(View(112, arrivals, TRAINING_ON_2), rules) == []
    assert decide(View(118, arrivals, TRAINING_ON_2), rules) == [Boot(frozenset(range(4)))]


def test_after_flaps_a_new_node_must_stay_longer():
    view = View(130, (*slots(3), SlotView(3, "new", 100)), (generation(1, 3, Phase.TRAINING),), flaps=2)
    assert decide(view, replace(RULES, standby=False)) == []
    assert decide(replace(view, now=140), RULES) == [Boot(frozenset(range(4)))]


def test_a_run_about_to_end_gets_neither_standby_nor_growth():
    assert decide(View(100, slots(4), TRAINING_ON_2[:1], ends_before_a_boot=True), RULES) == []


def test_the_old_generation_halts_only_when_the_new_one_is_ready():
    booting, ready = generation(3, 4, Phase.BOOTING), generation(3, 4, Phase.READY)
    assert decide(View(100, slots(4), (*TRAINING_ON_2, booting)), RULES) == []
    assert decide(View(100, slots(4), (*TRAINING_ON_2, ready)), RULES) == [Halt(1, urgent=False)]
    assert decide(View(100, slots(4), (*TRAINING_ON_2, ready), can_hand_over=False), RULES) == []


def test_on_gpus_the_next_generation_waits_for_the_last_upload():
    view = View(
        100, slots(4), (generation(1, 2, Phase.HALTED, secured=True, saving=True), generation(3, 4, Phase.READY))
    )
    assert decide(view, RULES) == [Start(3)]
    assert decide(view, replace(RULES, exclusive=True)) == []


def test_without_a_snapshot_the_hand_over_goes_through_storage():
    view = View(100, slots(4), (generation(1, 2, Phase.HALTED), generation(3, 4, Phase.READY)))
    assert decide(view, RULES) == [Save(1)]


def test_a_short_notice_halts_training_in_time():
    generations = (generation(1, 3, Phase.TRAINING), generation(2, 2, Phase.BOOTING))
    view = View(100, draining(slots(3, 2), 2, deadline=110), generations, time_to_leave=4)
    assert decide(view, RULES) == []
    assert decide(replace(view, now=106), RULES) == [Halt(1, urgent=True)]


def test_a_departing_slot_stays_while_it_alone_holds_a_part():
    view = View(100, draining(slots(3, 2), 2, 110), (generation(2, 2, Phase.BOOTING),), holders=((0,), (1,), (2,)))
    assert decide(view, RULES) == []
    assert decide(replace(view, holders=((0,), (1,), (2, 0))), RULES) == [Release(frozenset({2}))]


def test_below_the_minimum_the_snapshot_is_saved_before_slots_are_given_back():
    view = View(100, slots(1, 3), holders=((0,), (0,)), unsaved_snapshot=True, hold=20)
    assert decide(view, RULES) == [Rescue()]
    assert decide(replace(view, holders=(), unsaved_snapshot=False), RULES) == [GiveBack(frozenset(range(4)))]


def test_slots_between_two_allowed_sizes_are_given_back():
    view = View(200, slots(3, 1), TRAINING_ON_2, hold=120)
    assert decide(view, replace(RULES, sizes=(2, 4))) == [GiveBack(frozenset({2, 3}))]


def test_a_stop_halts_at_once_and_ends_the_spares():
    assert decide(View(100, slots(4), TRAINING_ON_2, ending=True), RULES) == [End(2)]
    assert decide(View(100, slots(4), TRAINING_ON_2[:1], ending=True), RULES) == [Halt(1, urgent=True)]


class World:
    """A cluster of one-slot nodes that obeys the policy, and checks each action as it does."""

    BOOT = 20

    def __init__(self, rules, snapshots):
        self.rules, self.snapshots = rules, snapshots
        self.now, self.ask_after, self.count = 0.0, 0.0, 0
        self.nodes, self.slots, self.generations, self.since = {}, {}, {}, {}

    def new_id(self):
        self.count += 1
        return self.count

    def happen(self, event, which):
        if event == "join":
            self.nodes[f"node-{self.new_id()}"] = None
        elif event == "crash" and self.generations:
            del self.generations[sorted(self.generations)[which % len(self.generations)]]
        elif event in ("kill", 10, 60) and self.nodes:
            node = sorted(self.nodes)[which % len(self.nodes)]
            self.nodes[node] = min(self.nodes[node] or math.inf, self.now + (0 if event == "kill" else event))

    def tick(self):
        self.now += 1
        self.nodes = {node: end for node, end in self.nodes.items() if end is None or end > self.now}
        for slot in list(self.slots.values()):
            free = [
                n for n, end in self.nodes.items() if end is None and n not in {s.node for s in self.slots.values()}
            ]
            if slot.node is None and free:
                self.slots[slot.id] = SlotView(slot.id, free[0], self.now)
            elif slot.node and slot.node not in self.nodes:
                del self.slots[slot.id]
            elif slot.node:
                self.slots[slot.id] = replace(slot, deadline=self.nodes[slot.node])
        for g in self.generations.values():
            if g.phase is Phase.BOOTING and self.now - self.since[g.id] >= self.BOOT:
                self.set(g.id, phase=Phase.READY)
            elif g.phase is Phase.RESTORING:
                self.set(g.id, phase=Phase.TRAINING)
            elif g.phase is Phase.HALTING:
                self.set(g.id, phase=Phase.HALTED, secured=self.snapshots)
            elif g.saving:
                self.set(g.id, saving=False, secured=True)
        for _ in range(10):
            if not (actions := decide(self.view(), self.rules)):
                return self.check()
            for action in actions:
                self.carry_out(action)
        raise AssertionError(f"the policy does not come to rest: {actions}")

    def view(self):
        return View(
            self.now,
            tuple(self.slots.values()),
            tuple(self.generations.values()),
            time_to_leave=4,
            ask_after=self.ask_after,
            hold=30,
        )

    def set(self, id_, **changes):
        self.generations[id_] = replace(self.generations[id_], **changes)

    def having(self, *phases):
        return [g for g in self.generations.values() if g.phase in phases]

    def carry_out(self, action):
        match action:
            case Ask(count):
                self.slots |= {id_: SlotView(id_) for id_ in [self.new_id() for _ in range(count)]}
            case Release(ids) | GiveBack(ids):
                assert not any(ids & g.slots for g in self.generations.values())
                self.slots = {id_: slot for id_, slot in self.slots.items() if id_ not in ids}
                self.ask_after = self.now + 5 * isinstance(action, GiveBack)
            case Boot(ids):
                assert len(ids) in self.rules.sizes
                assert all(self.slots[id_].node and self.slots[id_].deadline is None for id_ in ids)
                id_ = self.new_id()
                self.generations[id_], self.since[id_] = GenerationView(id_, ids, Phase.BOOTING), self.now
            case Start(id_):
                assert self.generations[id_].phase is Phase.READY
                assert not self.having(*RUNNING)
                assert all(old.secured and not self.rules.exclusive for old in self.having(Phase.HALTED))
                self.set(id_, phase=Phase.RESTORING)
            case Halt(id_, urgent):
                self.set(id_, phase=Phase.HALTING, hurried=urgent)
            case Save(id_):
                self.set(id_, saving=True)
            case End(id_):
                ended = self.generations.pop(id_)
                has_work = ended.phase in (Phase.TRAINING, Phase.HALTING, Phase.HALTED) and not ended.secured
                assert not (has_work and ended.slots <= self.slots.keys()), "work was thrown away"

    def check(self):
        assert len(self.having(*SPARE)) <= 2
        assert sum(slot.deadline is None for slot in self.slots.values()) <= self.rules.sizes[-1]
        for g in self.having(Phase.TRAINING):
            assert all((self.slots[id_].deadline or math.inf) > self.now + 4 for id_ in g.slots)


@settings(max_examples=150)
@given(
    sizes=st.sets(st.integers(1, 6), min_size=1).map(lambda sizes: tuple(sorted(sizes))),
    standby=st.booleans(),
    exclusive=st.booleans(),
    snapshots=st.booleans(),
    nodes=st.integers(0, 7),
    events=st.lists(
        st.tuples(st.sampled_from(["join", "kill", "crash", 10, 60]), st.integers(0, 9), st.integers(0, 30)),
        max_size=15,
    ),
)
def test_after_any_events_the_job_settles_at_the_largest_size(sizes, standby, exclusive, snapshots, nodes, events):
    world = World(Rules(sizes, standby, exclusive), snapshots)
    for event, which, seconds in [("join", 0, 0)] * nodes + events:
        world.happen(event, which)
        for _ in range(seconds):
            world.tick()
    for _ in range(220):
        world.tick()

    best = max((size for size in sizes if size <= len(world.nodes)), default=None)
    expected = [] if best is None else [(Phase.TRAINING, best)] + [(Phase.READY, best)] * standby
    assert sorted(((g.phase, len(g.slots)) for g in world.generations.values()), key=lambda g: -g[0].value) == expected
