from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.orders import Jobs, Laid, batches, group_sizes

file_sets = st.dictionaries(st.sampled_from("abcdefg"), group_sizes.map(lambda s: s[:6]).filter(sum), min_size=2)
KINDS = {
    "lanes": lambda files: Laid(files=files),
    "blocks": lambda files: Laid(1 + len(files) % 4, files=files),
    "small": lambda files: Laid(files=files, memory=10**6),
    "outgrown": lambda files: Laid(files=files, memory=40),
    "windows": lambda files: Laid(files={name: tuple(filter(None, each)) for name, each in files.items()}, window=3),
}


def assert_whole_epochs(drawn, sizes_then):
    """`sizes_then` has, for each epoch, all the samples that there were at its end."""
    for epoch, samples in sizes_then.items():
        assert Counter(sample for _, number, sample in drawn if number == epoch) == Counter(samples)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(file_sets, st.lists(st.tuples(st.integers(0, 40), batches), min_size=7, max_size=7), st.booleans())
def test_files_join_anywhere_and_batch_sizes_change_with_no_sample_repeated_or_skipped(kind, files, legs, shuffle):
    jobs, drawn, there = Jobs(edition=1 if kind == "windows" else 2), [], {}
    for number, (count, batch) in enumerate([*legs[: len(files)], (2 * sum(map(sum, files.values())), legs[0][1])]):
        data = KINDS[kind](dict(sorted(list(files.items())[: number + 1])))
        new = jobs.draw(data, count, shuffle=shuffle, **batch)
        drawn += new
        there |= {epoch: [data[index] for index in range(len(data))] for _, epoch, _ in new}
    del there[max(there)]
    assert there
    assert_whole_epochs(drawn, there)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(file_sets, batches, st.lists(st.integers(0, 9), max_size=4))
def test_a_resume_changes_nothing(kind, files, batch, steps):
    edition, data = 1 if kind == "windows" else 2, KINDS[kind](files)
    jobs = Jobs(edition)
    drawn = [each for count in steps for each in jobs.draw(data, count * batch["global_batch"], **batch)]
    assert drawn == Jobs(edition).draw(data, len(drawn), **batch)


@pytest.mark.parametrize(("window", "later_window"), [(3, 3), (4, 2), (50, 3)])
def test_a_run_of_420819b_keeps_its_order_and_takes_in_files_at_the_end(window, later_window):
    old, jobs = {"a": (4,) * 5, "b": (3,) * 4}, Jobs(edition=1)
    expected = Jobs(edition=1).draw(Laid(files=old, window=window), 64)
    drawn = jobs.draw(Laid(files=old, window=window), 40)
    jobs.as_420819b_stored_it()
    drawn += jobs.draw(Laid(files=old, window=window), 5)
    jobs.as_420819b_stored_it()
    grown = Laid(files=old | {"c": (9, 9)}, window=later_window)
    drawn += jobs.draw(grown, 19 + 18)
    assert drawn[:64] == expected
    assert_whole_epochs(drawn, {1: [grown[index] for index in range(50)]})


def test_a_list_that_has_grown_is_shuffled_into_the_rest_of_the_epoch():
    jobs = Jobs()
    drawn = jobs.draw(range(100), 40) + jobs.draw(range(200), 160)
    assert_whole_epochs(drawn, {0: range(200)})
    assert 40 < sum(sample >= 100 for *_, sample in drawn[40:120]) < 60


def test_other_data_goes_on_from_the_same_place():
    jobs = Jobs()
    jobs.draw(Laid(files={"a": (5,) * 9, "b": (5,)}), 32)
    other = Laid(files={"a": (5,) * 9, "c": (5, 5)})
    assert jobs.draw(other, 40) == Jobs().draw(other, 72)[32:]


def test_more_memory_does_not_change_the_order():
    jobs, sizes = Jobs(), (10,) * 64
    drawn = jobs.draw(Laid(sizes, memory=100), 32) + jobs.draw(Laid(sizes, memory=600), 1000)
    assert drawn == Jobs().draw(Laid(sizes, memory=100), 1032) != Jobs().draw(Laid(sizes, memory=600), 1032)


def test_blocks_keep_their_order_behind_a_wrapper():
    jobs, data = Jobs(), Laid(4, length=100)
    assert jobs.draw(data, 32) + jobs.draw(range(100), 128) == Jobs().draw(data, 160)


def test_months_of_growth_in_one_epoch_leave_a_small_position():
    jobs, files, drawn = Jobs(), {}, []
    for day in range(30):
        files[str(day * 7 % 30)] = (50,) * 12
        data = Laid(files=dict(sorted(files.items())))
        drawn += jobs.draw(data, 256, global_batch=256, micro_batch=1)
    assert len(str(jobs.state)) < 30 * 600  # 256 lanes' quotas and draws take 4,096 bytes.
    drawn += jobs.draw(data, len(data) - len(drawn), global_batch=256, micro_batch=1)
    assert_whole_epochs(drawn, {0: [data[index] for index in range(len(data))]})
