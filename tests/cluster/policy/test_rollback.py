import json

from elastic_fsdp.checkpoint.run.records import LeftOut
from elastic_fsdp.cluster.policy.rollback import ROLLBACK_STEPS, BadSteps
from elastic_fsdp.training.reports import Stepped


def verdicts(watch, losses, first=1):
    """A loss of None stands for a skipped step."""
    reports = [
        Stepped(step, {"loss": loss}, 0.1, 0.0, 10, 10.0, loss is None, (10 * step - 10, 10 * step))
        for step, loss in enumerate(losses, first)
    ]
    return [
        (found.left_out.step, (found.left_out.start, found.left_out.stop))
        for report in reports
        if (found := watch.observe(report))
    ]


def test_scattered_skips_need_no_rollback():
    assert verdicts(BadSteps(None), [1, None, None, None, None, 1] * 5) == []


def test_five_skips_in_a_row_leave_out_their_data():
    assert verdicts(BadSteps(None), [1, 1, *[None] * 5]) == [(3, (20, 70))]


def test_steps_with_nothing_to_train_on_neither_count_nor_end_a_row():
    watch = BadSteps(None)
    assert verdicts(watch, [None] * 4) == []
    assert not any(watch.observe(Stepped(step, {}, 0.1, 0.0, 10, 0.0, True, (0, 0))) for step in range(5, 15))
    assert verdicts(watch, [None], first=15) == [(1, (0, 150))]


def test_skips_that_are_redone_after_a_crash_count_once():
    watch = BadSteps(None)
    assert verdicts(watch, [1, None, None, None]) == []
    watch.go_back_to(2)
    assert verdicts(watch, [None] * 3, first=3) == []
    assert verdicts(watch, [None], first=6) == [(2, (10, 60))]


def test_a_spike_counts_only_on_request_and_against_enough_history():
    losses = [2, 50, *[2] * 25, 5.9, 6.1]
    assert verdicts(BadSteps(None), losses) == []
    assert verdicts(BadSteps(3), losses) == [(29, (280, 290))]


def test_a_negative_loss_spikes_upwards():
    assert verdicts(BadSteps(2), [-2] * 25 + [-9, 1]) == [(27, (260, 270))]


def test_the_median_is_of_the_same_hundred_losses_after_a_crash_or_a_restart():
    losses = [*[1] * 60, *[2.5] * 140]
    watch, restarted = BadSteps(3), BadSteps(3)
    assert verdicts(watch, losses) == []
    watch.forget_before(100)
    restarted.load(json.loads(json.dumps(watch.history(100))))
    watch.go_back_to(100)
    assert verdicts(watch, [4], first=101) == verdicts(restarted, [4], first=101) == [(101, (1000, 1010))]


def test_a_rollback_counts_towards_giving_up_for_a_while():
    def one_too_many(step):
        watch = BadSteps(None, [LeftOut(number, number, number + 1) for number in range(1, 6)])
        reports = [Stepped(step + number, {}, 0.1, 0.0, 10, 10.0, True, (0, 10)) for number in range(5)]
        return [watch.observe(report) for report in reports][-1].one_too_many

    assert one_too_many(ROLLBACK_STEPS)
    assert not one_too_many(ROLLBACK_STEPS + 1)
