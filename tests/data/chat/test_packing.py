import numpy as np
import pytest

from elastic_fsdp.data.chat.packing import pack


def cases():
    for seed in range(200):
        random = np.random.default_rng(seed)
        capacity = int(random.integers(1, 80))
        yield random.integers(0, random.integers(1, capacity + 1) + 1, random.integers(0, 60)).tolist(), capacity


def plain_best_fit_decreasing(lengths, capacity):
    rooms = []
    for length in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= length), default=None)
        if room is not None:
            rooms.remove(room)
        rooms.append((capacity if room is None else room) - length)
    return sorted(rooms)


def test_each_conversation_is_in_one_sequence_that_has_room_for_it():
    for lengths, capacity in cases():
        sequences = pack(lengths, capacity)
        assert sorted(index for each in sequences for index in each) == np.flatnonzero(lengths).tolist()
        assert all(each == sorted(each) and 0 < sum(lengths[i] for i in each) <= capacity for each in sequences)


def test_the_room_that_is_left_is_that_of_best_fit_decreasing():
    for lengths, capacity in cases():
        rooms = sorted(capacity - sum(lengths[index] for index in each) for each in pack(lengths, capacity))
        assert rooms == plain_best_fit_decreasing(lengths, capacity)


def test_the_result_that_stored_runs_depend_on_stays():
    assert pack([3, 7, 0, 5, 5, 2, 10, 3, 6], 10) == [[0, 1], [3, 4], [5], [6], [7, 8]]


def test_the_last_sequences_are_like_all_so_that_a_holdout_is_fair():
    lengths = np.random.default_rng(0).lognormal(5, 1, 20_000).astype(int).clip(1, 1024)
    counts = [len(each) for each in pack(lengths, 1024)]
    assert lengths.sum() / (1024 * len(counts)) > 0.995
    assert np.mean(counts[-500:]) == pytest.approx(np.mean(counts), rel=0.2)


def test_a_length_past_the_capacity_is_refused():
    with pytest.raises(ValueError, match="capacity is 4"):
        pack([2, 5], 4)
