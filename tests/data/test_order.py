from collections import Counter
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.data.groups import Groups
from elastic_fsdp.data.order import Order, Position
from elastic_fsdp.errors import CheckpointError

seeds = st.integers(0, 2**63 - 1)
ranges = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=5)


def test_the_order_that_stored_runs_depend_on_never_changes():
    assert Order(10, seed=0).indices(range(20)) == [
        5,
        6,
        1,
        3,
        9,
        7,
        8,
        2,
        0,
        4,
        0,
        7,
        2,
        6,
        8,
        5,
        3,
        9,
        4,
        1,
    ]
    assert Order(10**12, seed=2**63 - 1).indices([0, 1, 10**12]) == [246968393153, 842688643841, 137306181793]
    groups = Groups(length=12, sizes=(3, 1, 4, 2, 2), window=2)
    assert Order(12, seed=7, groups=groups).indices(range(12, 24)) == [6, 4, 5, 7, 10, 8, 9, 11, 3, 0, 2, 1]


@given(st.integers(1, 200), seeds, st.integers(0, 10**6))
def test_each_sample_comes_once_an_epoch(length, seed, epoch):
    indices = Order(length, seed=seed).indices(range(epoch * length, (epoch + 1) * length))
    assert sorted(indices) == list(range(length))


def test_without_shuffle_every_epoch_is_in_order():
    assert Order(3, seed=5, shuffle=False).indices(range(2, 8)) == [2, 0, 1, 2, 0, 1]


def test_all_orders_of_a_small_dataset_are_about_as_likely():
    order = Order(4, seed=1)
    counts = Counter(tuple(order.indices(range(4 * epoch, 4 * epoch + 4))) for epoch in range(2400))
    chi_squared = sum((count - 100) ** 2 / 100 for count in counts.values())
    assert len(counts) == 24
    assert chi_squared < 50  # exceeded by chance once in a thousand, with 23 degrees of freedom


@given(st.lists(st.integers(0, 12), min_size=1, max_size=20).filter(sum), st.integers(1, 5), seeds)
def test_a_grouped_shuffle_never_has_more_than_a_window_of_groups_open(sizes, window, seed):
    length = sum(sizes)
    groups = Groups(length=length, sizes=tuple(sizes), window=window)
    indices = Order(length, seed=seed, groups=groups).indices(range(length, 2 * length))
    assert sorted(indices) == list(range(length))
    ends, left, opened = list(accumulate(sizes)), list(sizes), set()
    for index in indices:
        group = next(group for group, end in enumerate(ends) if index < end)
        opened.add(group)
        assert len(opened) <= window
        left[group] -= 1
        if not left[group]:
            opened.remove(group)


@given(ranges, st.integers(0, 40), st.lists(st.integers(1, 15), max_size=6))
def test_steps_take_the_stream_without_the_skipped_ranges(skipped, start, counts):
    position, taken = Position(start), []
    for low, high in skipped:
        position = position.skip(low, high)
    for count in counts:
        offsets, position = Position.from_state(position.to_state()).take(count)
        taken += offsets
    kept = [offset for offset in range(start, 300) if not any(low <= offset < high for low, high in skipped)]
    assert taken == kept[: sum(counts)]


def test_a_position_in_an_unknown_order_is_refused():
    with pytest.raises(CheckpointError, match=r"order version 2.*upgrade"):
        Position.from_state({"version": 2, "offset": 5})
