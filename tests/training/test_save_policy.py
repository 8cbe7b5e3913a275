from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp import Config
from elastic_fsdp.training.save_policy import SavePlan, Votes, agree, is_kept, plan_after_step

CONFIG = Config(run="r", steps=100, checkpoint_every=4, keep_every=10, snapshot_every=3)
SAVING = Votes(saving=True)


def test_an_order_needs_every_rank_and_a_save_in_flight_only_one():
    assert agree([2, 3, 2, 0, 1, 0], world=3) == Votes(save_ordered=True, saving=True)


def test_saves_and_snapshots_follow_their_schedules():
    plans = {step: plan_after_step(CONFIG, step, step - 1, Votes()) for step in range(1, 13)}
    assert [step for step, plan in plans.items() if plan.save] == [4, 8, 10, 12]
    assert [step for step, plan in plans.items() if plan.snapshot] == [3, 4, 6, 8, 9, 10, 12]


def test_a_save_behind_a_slow_one_waits_and_is_then_postponed_to_the_first_free_step():
    assert plan_after_step(CONFIG, 8, 4, SAVING) == SavePlan(wait=True)
    assert plan_after_step(CONFIG, 8, 4, SAVING._replace(save_overdue=True)) == SavePlan(postponed=True)
    assert plan_after_step(CONFIG, 11, 4, Votes()) == SavePlan(snapshot=True, save=True)


def test_snapshots_go_on_during_a_save_while_there_is_room():
    assert plan_after_step(CONFIG, 6, 4, SAVING) == SavePlan(snapshot=True)
    assert plan_after_step(CONFIG, 6, 4, SAVING._replace(no_snapshot=True)) == SavePlan()


def test_a_halt_during_a_save_begins_another_only_for_a_step_to_keep():
    halt = SAVING._replace(halt=True)
    assert plan_after_step(CONFIG, 12, 8, halt) == SavePlan(snapshot=True, halt=True)
    assert plan_after_step(CONFIG, 10, 8, halt) == SavePlan(snapshot=True, save=True, halt=True)


def test_keep_best_keeps_the_steps_that_are_evaluated():
    config = Config(run="r", steps=100, eval_every=7)
    assert not is_kept(config, 14)
    assert is_kept(config.model_copy(update={"keep_best": "loss"}), 14)


@given(st.integers(0, 30), st.integers(1, 30), st.builds(Votes, *[st.booleans()] * len(Votes._fields)))
def test_no_plan_passes_a_kept_step_or_queues_saves(last_save, steps_since, votes):
    step = last_save + steps_since
    plan = plan_after_step(CONFIG, step, last_save, votes)
    assert plan.halt == votes.halt
    assert plan.snapshot or not (plan.save or plan.halt)
    if is_kept(CONFIG, step):
        assert plan.save or plan.wait
    if votes.saving and plan.save:
        assert plan.halt and is_kept(CONFIG, step)
