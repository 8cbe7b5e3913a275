import os
import pickle
import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp.data.cache import GroupCache, Need

ROW = 80  # Bytes.


class Rows:
    def __init__(self, values):
        self.values, self.nbytes = values, ROW * len(values)

    def __len__(self):
        return len(self.values)

    def take(self, rows):
        return Rows(self.values[rows])


class Reader:
    """Groups of 100 rows, each of which holds its index."""

    def __init__(self):
        self.reads, self.failures = Counter(), 0

    def group_of(self, index):
        return range(index // 100 * 100, index // 100 * 100 + 100)

    def read_group(self, rows):
        self.reads[rows.start // 100] += 1
        if self.failures:
            self.failures -= 1
            raise OSError("lost")
        return (Rows(np.array(rows[start : start + 7])) for start in range(0, len(rows), 7))


def cache_of(reader, groups, row_bytes=ROW):
    return GroupCache("the data", reader, memory=int(groups * 100 * ROW), row_bytes=row_bytes, threads=2)


def value(cache, index):
    chunk, row = cache.get(index)
    return chunk.values[row]


def held(cache):
    return sum(entry.held.result().nbytes for entry in cache._entries.values())


def need(order, ahead=False):
    return Need(Reader().group_of(order[0]), partial(lambda rows, most: np.array(rows[:most]), order), ahead)


@given(st.integers(1, 6), st.floats(0.3, 8), st.sampled_from([1, ROW, 20 * ROW]), st.randoms(use_true_random=True))
def test_planned_rows_are_right_and_within_memory_however_wrong_the_estimate(strands, groups, row_bytes, rng):
    reader = Reader()
    cache = cache_of(reader, groups, row_bytes)
    orders = [rng.sample(range(100 * number, 100 * number + 100), 100) for number in range(2 * strands)]
    for first in (0, strands):
        for done in range(0, 100, 5):
            drawn, ahead = orders[first : first + strands], orders[first + strands :]
            cache.plan([need(each[done:]) for each in drawn] + [need(each, True) for each in ahead], keep_others=False)
            for index in (index for each in drawn for index in each[done : done + 5]):
                assert value(cache, index) == index
            assert held(cache) <= cache.memory
    assert max(reader.reads.values()) <= (1 if groups > 2 * strands and row_bytes == ROW else 3 + 3 * strands / groups)
    cache.close()


def test_groups_that_do_not_fit_are_read_again_and_that_is_said(caplog):
    reader = Reader()
    cache = cache_of(reader, 1)
    for row in range(100):
        cache.plan([need(range(start + row, start + 100)) for start in (0, 100, 200)], keep_others=False)
        assert [value(cache, start + row) for start in (0, 100, 200)] == [row, 100 + row, 200 + row]
    assert set(reader.reads.values()) == {4}
    assert len(caplog.messages) == 1
    assert "3.0 times over" in caplog.text


def test_the_next_group_is_read_before_it_is_asked_for_and_a_finished_one_is_dropped():
    reader, threads = Reader(), set()
    reader.read_group = lambda rows, read=reader.read_group: threads.add(threading.current_thread()) or read(rows)
    cache = cache_of(reader, 10)
    cache.plan([need(range(100)), need(range(100, 200), True)], keep_others=False)
    assert held(cache) == 200 * ROW
    cache.plan([need(range(100, 200))], keep_others=False)
    assert (value(cache, 150), held(cache), reader.reads) == (150, 100 * ROW, {0: 1, 1: 1})
    assert threading.current_thread() not in threads


def test_a_read_that_fails_ahead_raises_when_its_rows_are_needed_and_is_tried_again():
    reader = Reader()
    reader.failures = 1
    cache = cache_of(reader, 10)
    cache.plan([need(range(100))], keep_others=False)
    with pytest.raises(OSError, match="lost"):
        cache.get(3)
    assert value(cache, 3) == 3


@pytest.mark.parametrize("row_bytes", [1, ROW])
def test_without_a_plan_the_groups_used_last_are_kept_by_their_real_size(row_bytes):
    reader = Reader()
    cache = cache_of(reader, 2, row_bytes)
    assert [value(cache, index) for index in (0, 100, 1, 200, 2, 101)] == [0, 100, 1, 200, 2, 101]
    assert (reader.reads, held(cache)) == ({0: 1, 1: 2, 2: 1}, cache.memory)


def test_the_window_of_an_old_run_is_kept_beyond_memory_with_a_notice(caplog):
    reader = Reader()
    cache = cache_of(reader, 2)
    cache.window = 4
    for index in [0, 100, 200, 300] * 5 + [400]:
        cache.get(index)
    assert (set(reader.reads.values()), held(cache)) == ({1}, 400 * ROW)
    assert len(caplog.messages) == 1
    assert "above its memory" in caplog.text


def test_a_copy_and_a_fork_start_empty_and_can_read_ahead():
    cache = cache_of(Reader(), 10)
    cache.plan([need(range(100))], keep_others=False)
    assert value(cache, 1) == value(pickle.loads(pickle.dumps(cache)), 1) == 1
    if not (child := os.fork()):
        cache.plan([need(range(100, 200))], keep_others=False)
        os._exit(int(value(cache, 142)))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 142
