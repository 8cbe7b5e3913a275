from dataclasses import replace

from elastic_fsdp.cluster.policy import scaling
from elastic_fsdp.cluster.policy.actions import (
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
from elastic_fsdp.cluster.policy.scaling import decide, useful_sizes
from elastic_fsdp.cluster.policy.view import GenerationView, Phase, Rules, SlotView, View

RULES = Rules(sizes=(2, 3, 4), standby=True, exclusive=False)


def slots(ready, pending=0, arrived=0.0):
    return tuple(SlotView(i, f"node-{i}", arrived) if i < ready else SlotView(i) for i in range(ready + pending))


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
    assert decide(View(scaling.SETTLE_WHILE_IDLE, slots(2, 2)), RULES) == [Boot(frozenset({0, 1}))]
    assert decide(View(0, slots(4)), RULES) == [Boot(frozenset(range(4)))]


def test_nodes_that_arrive_together_cause_one_resize():
    rules = replace(RULES, sizes=(2, 3, 4, 5))
    arrivals = (*slots(2), SlotView(2, "a", 100), SlotView(3, "b", 108), SlotView(4))
    assert decide(View(112, arrivals, TRAINING_ON_2), rules) == [Stay(2)]
    assert decide(View(118, arrivals, TRAINING_ON_2), rules) == [Boot(frozenset(range(4)))]


def test_after_flaps_a_new_node_must_stay_longer():
    view = View(130, (*slots(3), SlotView(3, "new", 100)), (generation(1, 3, Phase.TRAINING),), flaps=2)
    assert decide(view, replace(RULES, standby=False)) == [Stay(3)]
    assert decide(replace(view, now=140), RULES) == [Boot(frozenset(range(4)))]


def test_a_run_about_to_end_gets_neither_standby_nor_growth():
    assert decide(View(100, slots(4), TRAINING_ON_2[:1], ends_before_a_boot=True), RULES) == [Stay(2)]


def test_the_old_generation_halts_only_when_the_new_one_is_ready():
    booting, ready = generation(3, 4, Phase.BOOTING), generation(3, 4, Phase.READY)
    assert decide(View(100, slots(4), (*TRAINING_ON_2, booting)), RULES) == []
    assert decide(View(100, slots(4), (*TRAINING_ON_2, ready)), RULES) == [Halt(1, urgent=False)]
    assert decide(View(100, slots(4), (*TRAINING_ON_2, ready), can_hand_over=False), RULES) == [Stay(2)]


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
    view = View(100, draining(slots(3, 2), 2, 110), (generation(2, 2, Phase.BOOTING),), replicas=((0,), (1,), (2,)))
    assert decide(view, RULES) == []
    assert decide(replace(view, replicas=((0,), (1,), (2, 0))), RULES) == [Release(frozenset({2}))]


def test_below_the_minimum_the_snapshot_is_saved_before_slots_are_given_back():
    view = View(100, slots(1, 3), replicas=((0,), (0,)), unsaved_snapshot=True, give_back_after=90)
    assert decide(view, RULES) == [SaveSnapshot()]
    assert decide(replace(view, replicas=(), unsaved_snapshot=False), RULES) == [GiveBack(frozenset(range(4)))]


def test_slots_between_two_allowed_sizes_are_given_back():
    view = View(200, slots(3, 1), TRAINING_ON_2, give_back_after=200)
    assert decide(view, replace(RULES, sizes=(2, 4))) == [Stay(2), GiveBack(frozenset({2, 3}))]


def test_a_stop_halts_at_once_and_ends_the_spares():
    assert decide(View(100, slots(4), TRAINING_ON_2, ending=True), RULES) == [End(2)]
    assert decide(View(100, slots(4), TRAINING_ON_2[:1], ending=True), RULES) == [Halt(1, urgent=True)]


def test_a_start_releases_no_slot_that_it_may_read_from():
    view = View(100, draining(slots(3, 2), 2, 110), (generation(2, 2, Phase.READY),))
    assert decide(view, RULES) == [Start(2)]


def test_a_departing_slot_stays_until_it_has_shown_whether_its_node_caused_a_fault():
    view = View(100, draining(slots(3, 2), 2, 110), (generation(2, 2, Phase.BOOTING),), awaited_slots=frozenset({2}))
    assert decide(view, RULES) == []


def test_a_failed_save_of_a_kept_step_is_tried_again_after_the_pause():
    view = View(100, slots(4), (generation(1, 4, Phase.TRAINING, kept_save_failed=True),), ends_before_a_boot=True)
    assert decide(replace(view, can_save=False), RULES) == []
    assert decide(view, RULES) == [RetrySave(1)]


def test_each_thing_that_holds_growth_back_is_named():
    def reason(**facts):
        view = replace(View(100, slots(3, 1), TRAINING_ON_2), **facts)
        [stay] = (action for action in decide(view, RULES) if isinstance(action, Stay))
        return stay.reason

    assert reason(slots=slots(2, 2), nodes_left_out=1).endswith("room for 2, with 1 node left out")
    assert "will end before" in reason(ends_before_a_boot=True)
    assert "spare workers failed" in reason(boot_spares_after=101)
    assert reason(now=15, flaps=1) == "it grows once no node has arrived for 20 s, since 1 node left soon after joining"
