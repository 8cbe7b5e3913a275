from collections import Counter, defaultdict
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.data.order.permutation import Permutation
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.errors import CheckpointError
from tests.support.orders import Laid, batches, group_sizes, settings_of

seeds = st.integers(0, 2**63 - 1)
ranges = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=5)


def indices(data, offsets, edition=2, **settings):
    return [draw.run().first for draw in Cursor(data, settings_of(**settings), edition).draw(offsets)]


def test_the_orders_that_stored_runs_depend_on_never_change():
    assert indices(range(10), range(20)) == [5, 6, 1, 3, 9, 7, 8, 2, 0, 4, 0, 7, 2, 6, 8, 5, 3, 9, 4, 1]
    assert indices(range(10**12), [0, 1, 10**12], seed=2**63 - 1) == [246968393153, 842688643841, 137306181793]
    groups = Laid((3, 1, 4, 2, 2), window=2)
    assert indices(groups, range(12, 24), edition=1, seed=7) == [6, 4, 5, 7, 10, 8, 9, 11, 3, 0, 2, 1]
    lanes = {"seed": 7, "global_batch": 5, "micro_batch": 3}
    assert indices(groups, range(12, 24), **lanes) == [5, 1, 2, 4, 6, 7, 0, 3, 10, 11, 8, 9]
    assert indices(Laid(16, length=10**9), range(10**10, 10**10 + 4), **lanes) == [
        946125860,
        276557294,
        209629940,
        944838718,
    ]


@given(st.integers(1, 3000), seeds)
def test_a_permutation_gives_the_same_for_an_array(size, seed):
    permutation, values = Permutation(size, seed), range(0, size, size // 40 + 1)
    assert permutation.many(np.array(values)).tolist() == list(map(permutation, values))


@given(st.integers(1, 200), seeds, st.integers(0, 10**6))
def test_each_sample_comes_once_an_epoch(length, seed, epoch):
    assert sorted(indices(range(length), range(epoch * length, (epoch + 1) * length), seed=seed)) == list(range(length))


@given(group_sizes, st.booleans(), batches, st.integers(0, 10**6))
def test_also_in_lanes_and_a_seek_finds_what_a_walk_does(sizes, blocks, batch, epoch):
    length = sum(sizes)
    data = Laid(max(sizes), length=length) if blocks else Laid(sizes)
    offsets = range(epoch * length, (epoch + 2) * length)
    walked = indices(data, offsets, **batch)
    assert sorted(walked[:length]) == sorted(walked[length:]) == list(range(length))
    assert [indices(data, [offset], **batch)[0] for offset in offsets[::17]] == walked[::17]


def test_without_shuffle_every_epoch_is_in_order():
    for data in (range(3), Laid((2, 1))):
        assert indices(data, range(2, 8), shuffle=False) == [2, 0, 1, 2, 0, 1]


def test_all_orders_of_a_small_dataset_are_about_as_likely():
    found = indices(range(4), range(4 * 2400), seed=1)
    counts = Counter(tuple(found[start : start + 4]) for start in range(0, len(found), 4))
    chi_squared = sum((count - 100) ** 2 / 100 for count in counts.values())
    assert len(counts) == 24
    assert chi_squared < 50  # exceeded by chance once in a thousand, with 23 degrees of freedom


@given(group_sizes, st.integers(1, 5), seeds)
def test_the_first_edition_never_has_more_than_a_window_of_groups_open(sizes, window, seed):
    length = sum(sizes)
    found = indices(Laid(sizes, window=window), range(length, 2 * length), edition=1, seed=seed)
    assert sorted(found) == list(range(length))
    ends, left, opened = list(accumulate(sizes)), list(sizes), set()
    for index in found:
        group = next(group for group, end in enumerate(ends) if index < end)
        opened.add(group)
        assert len(opened) <= window
        left[group] -= 1
        if not left[group]:
            opened.remove(group)


@given(group_sizes, batches)
def test_a_group_belongs_to_one_lane_unless_a_lanes_stretch_ends_in_it(sizes, batch):
    config, lanes_of = settings_of(**batch), defaultdict(set)
    for offset, draw in enumerate(Cursor(Laid(sizes), config).draw(range(sum(sizes)))):
        run = draw.run()
        assert run.first in run.group
        lanes_of[run.group].add(offset % config.global_batch // config.micro_batch)
    assert sum(len(lanes) - 1 for lanes in lanes_of.values()) < config.micro_batches


@given(group_sizes, batches)
def test_a_run_tells_what_its_strand_draws_next(sizes, batch):
    for draw in Cursor(Laid(sizes), settings_of(**batch)).draw(range(0, sum(sizes), 3)):
        run = draw.run()
        later = [draw.dealt.run(draw.lane, draw.number + n * draw.dealt.strands) for n in range(run.length + 1)]
        assert [each.first for each in later[:-1]] == run.upcoming(99).tolist()
        assert later[-1] is None or later[-1].group != run.group


def test_a_step_with_few_lanes_still_mixes_many_groups_and_other_ones_in_each_epoch():
    data = Laid((100,) * 200, memory=64 * 100)
    first, second = ({i // 100 for i in indices(data, range(s, s + 32), micro_batch=32)} for s in (0, 20_000))
    assert min(len(first), len(second)) >= 16
    assert len(first & second) < 8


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
    with pytest.raises(CheckpointError, match=r"order version 3.*upgrade"):
        Position.from_state({"version": 3, "offset": 5})
