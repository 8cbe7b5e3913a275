import math

from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.checkpoint.run.attempts import new_directory
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.checkpoint.run.retention import expired


def commit(step, metrics=None, pinned=False):
    return Commit(step, new_directory(step), "c", 1, 1, metrics or {}, 0.0, pinned)


def kept(commits, **rules):
    gone = expired(commits, **{"keep": 1, "keep_every": None, "keep_best": None} | rules)
    return [each.step for each in commits if each not in gone]


def test_the_newest_and_every_nth_step_are_kept():
    commits = [commit(step) for step in range(10, 80, 10)]
    assert kept(commits, keep=2) == [60, 70]
    assert kept(commits, keep_every=30) == [30, 60, 70]
    assert kept(commits, protect=commits[:1]) == [10, 70]


def test_a_pinned_commit_outlives_the_setting_that_pinned_it():
    assert kept([commit(10, pinned=True), commit(20), commit(30)]) == [10, 30]


def test_the_best_is_chosen_among_finite_evaluation_metrics():
    values = [math.nan, 3.0, 1.0, 1.0, -math.inf, 4.0]
    commits = [commit(step, {"eval/loss": value}) for step, value in enumerate(values)]
    commits += [commit(6, {"loss": 0.0}), commit(7)]
    for rule in ("loss", "min:loss", "eval/loss"):
        assert kept(commits, keep_best=rule) == [2, 7]
    assert kept(commits, keep_best="max:loss") == [5, 7]
    assert kept(commits, keep_best="accuracy") == [7]


@given(
    st.lists(st.tuples(st.integers(0, 12), st.floats()), min_size=1, max_size=12),
    st.integers(1, 4),
    st.none() | st.integers(1, 5),
    st.sampled_from([None, "loss", "max:loss"]),
)
def test_retiring_after_each_commit_keeps_the_same_as_retiring_at_the_end(history, keep, every, best):
    rules = {"keep": keep, "keep_every": every, "keep_best": best}
    commits, live = [commit(step, {"eval/loss": value}) for step, value in history], []
    for each in commits:
        live.append(each)
        gone = expired(live, **rules)
        live = [other for other in live if other not in gone]
        assert live[-1] is each
    assert live == [each for each in commits if each not in expired(commits, **rules)]
    assert live[-keep:] == commits[-keep:]
