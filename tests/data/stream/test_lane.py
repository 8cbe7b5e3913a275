import itertools
import os
import pickle
import random
import threading

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.data import Stream
from elastic_fsdp.data.stream import reader
from elastic_fsdp.data.stream.lane import Lane
from elastic_fsdp.errors import DataError
from tests.support.streams import Counter, numbers, resumed, take


class Late(Counter):
    """Counts a sample only when the next is asked for, so that a resume would repeat one."""

    def __iter__(self):
        while self.at < len(self.items):
            yield self.items[self.at]
            self.at += 1


class Noisy(Counter):
    """Its state leaves out a generator, whose noise is far within the tolerance for rounding."""

    def __iter__(self):
        noise = np.random.default_rng(0)
        return (np.arange(8.0) + item + 1e-4 * noise.random(8) for item in super().__iter__())


class Unloadable(Counter):
    def load_state_dict(self, state):
        raise KeyError("position")


class Unsaveable(Counter):
    def state_dict(self):
        return {"at": self.at, "generator": random.Random()}


class Cursor(Counter):
    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.items):
            raise StopIteration
        self.at += 1
        return self.items[self.at - 1]


class StateInIterator:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return Cursor(self.items)


def augmented(items):
    return ((item, random.random(), np.random.rand(), torch.rand(()).item()) for item in items)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from([Counter, Late, Unloadable, Unsaveable, Cursor, StateInIterator, augmented, list]),
    length=st.sampled_from([1, 7, 64, 97, 500]),
    shuffle=st.sampled_from([1, 5, 64, 1000]),
    cuts=st.lists(st.tuples(st.sampled_from([0, 1, 3, 31, 32, 64, 70]), st.booleans()), max_size=6),
)
def test_samples_depend_on_neither_the_counts_nor_the_resumes(kind, length, shuffle, cuts):
    stream = numbers(kind, length, shuffle=shuffle)
    lane, found = Lane(stream, 1, 2, 0, None), []
    for count, resume in cuts:
        found += lane.take(count)
        if resume:
            lane = Lane(stream, 1, 2, 0, lane.state())
    whole = Lane(stream, 1, 2, 0, None)
    assert found + lane.take(9) == whole.take(len(found) + 9)
    assert (lane.samples, lane.epoch) == (whole.samples, whole.epoch) == (len(found) + 9, (len(found) + 8) // length)


def test_a_shuffle_gives_each_sample_once_an_epoch_in_a_new_order():
    stream = numbers(Counter, 100, shuffle=40)
    found = take(stream, 200)
    assert sorted(found[:100]) == sorted(found[100:]) == list(range(0, 200, 2))
    assert sorted(found[:40]) == list(range(0, 80, 2)) != found[:40] != found[100:140]
    assert found != take(stream, 200, seed=1)


@pytest.mark.parametrize("kind", [Counter, Cursor, StateInIterator])
def test_an_exact_state_resumes_without_reading_the_start_again(kind, tmp_path, caplog):
    class Logged(list):
        def __getitem__(self, index):
            with open(tmp_path / "read", "a") as file:
                print(index, file=file)
            return index

    stream = Stream(lambda lane, lanes: kind(Logged(range(1000))))
    lane = resumed(stream, 500)
    (tmp_path / "read").unlink()
    assert lane.take(2) == [500, 501]
    assert 32 <= len((tmp_path / "read").read_text().split()) <= 66
    assert not caplog.text


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (list, "list has no state_dict"),
        (Late, "does not lead back to the same samples"),
        (Noisy, "the floats of sample 64 differ"),
        (Unloadable, "KeyError"),
        (Unsaveable, "could not be stored"),
    ],
)
def test_a_state_that_cannot_be_trusted_is_replayed_with_a_notice(kind, reason, caplog):
    stream = numbers(kind, 200)
    np.testing.assert_array_equal(resumed(stream, 100).take(20), take(stream, 120)[100:])
    assert "replays 100 samples" in caplog.text
    assert reason in caplog.text


def test_a_long_replay_tells_how_far_it_is(monkeypatch, caplog):
    monkeypatch.setattr(reader, "_PROGRESS_SECONDS", 0)
    resumed(numbers(list, 200), 100).take(1)
    assert "1 of 100 samples" in caplog.text


def test_another_machines_rounding_needs_no_replay(caplog):
    def floats(error):
        return Stream(lambda lane, lanes: Counter([np.arange(8.0) * (item + 1) + error for item in range(200)]))

    state = resumed(floats(0), 100).state()
    assert Lane(floats(1e-6), 0, 2, 0, state).take(1)[0][1] == 101 + 1e-6
    assert not caplog.text


@pytest.mark.parametrize("kind", [Counter, list])
@pytest.mark.parametrize(
    ("items", "named"),
    [([*range(90), *range(91, 200)], "sample 90 differs"), (list(range(80)), "ends after 80 samples")],
)
def test_a_changed_stream_is_refused_unless_that_is_allowed(kind, items, named, caplog):
    state = resumed(Stream(lambda lane, lanes: kind(range(200))), 100).state()
    changed = Stream(lambda lane, lanes: kind(items))
    with pytest.raises(DataError, match=f"has changed.*{named}"):
        Lane(changed, 0, 2, 0, state).take(1)
    assert Lane(changed, 0, 2, 0, state, allow_changes=True).take(1) == (items[100:101] or [0])
    assert "may be repeated or skipped" in caplog.text


SHARED = random.Random(0)


def from_a_global(lane, lanes):
    return ((lane, SHARED.random()) for _ in range(30))


def from_a_closure():
    shared = Counter(range(30))
    return lambda lane, lanes: shared


@pytest.mark.parametrize("open_lane", [from_a_global, from_a_closure()])
def test_lanes_of_one_process_share_nothing(open_lane):
    stream = Stream(open_lane)
    lanes = [Lane(stream, lane, 2, 0, None) for lane in range(2)]
    together = [[lane.take(1)[0] for lane in lanes] for _ in range(50)]
    assert [second for _, second in together] == take(cloudpickle.loads(cloudpickle.dumps(stream)), 50, lane=1)


def test_a_mapped_file_is_not_copied(tmp_path):
    mapped = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=1 << 20)
    assert take(Stream(lambda lane, lanes: [id(mapped)]), 1) == [id(mapped)]


def test_lanes_shuffle_their_shards_alike_and_draw_their_own_numbers():
    def open_lane(lane, lanes):
        shards = random.sample(range(40), 40)
        for shard in shards[lane::lanes]:
            yield shard, random.random()

    first, second = (take(Stream(open_lane), 40, lane=lane) for lane in range(2))
    for epoch in (slice(20), slice(20, 40)):
        assert sorted(shard for shard, _ in first[epoch] + second[epoch]) == list(range(40))
    assert [shard for shard, _ in first[:20]] != [shard for shard, _ in first[20:]]
    assert len({number for _, number in first[1:20] + second[1:20] + first[21:]}) == 57


def test_the_global_generators_are_left_as_they_were():
    def draws(between):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        between()
        return next(augmented([0]))

    assert draws(lambda: take(numbers(augmented, 5), 12)) == draws(lambda: None)


def test_each_epoch_is_told_to_the_iterable():
    class Epochs:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch] * 2)

    stream = Stream(lambda lane, lanes: Epochs())
    assert resumed(stream, 3).take(4) == [1, 2, 2, 3]


def test_a_lane_and_its_threads_see_no_ranks_while_other_threads_do(monkeypatch):
    def look():
        return dist.is_initialized(), os.environ.get("WORLD_SIZE"), "RANK" in dict(os.environ)

    def open_lane(lane, lanes):
        seen = [look()]
        thread = threading.Thread(target=lambda: seen.append(look()))
        thread.start()
        thread.join()
        return [*seen, Outside.pool.submit(look).result()]

    class Outside:
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1)

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        real = Outside.pool.submit(look).result()
        assert take(Stream(open_lane), 3) == [(False, None, False), (False, None, False), real]
        assert look() == real == (True, "1", True)
    finally:
        dist.destroy_process_group()
        Outside.pool.shutdown()


def test_an_error_is_not_taken_for_the_end_of_an_epoch():
    lane = Lane(Stream(lambda lane, lanes: (1 / (3 - item) for item in range(9))), 1, 2, 0, None)
    lane.take(2)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="lane 1 of 2, after 3 samples of epoch 0"):
            lane.take(2)
    assert lane.samples == 2


def test_streams_that_cannot_go_on_are_refused():
    class Kept:
        once = iter(range(3))

    generator = (item for item in itertools.count())
    for open_lane, named in [
        (lambda lane, lanes: [], "lane 0 of 2 has no samples.*at least 2 shards"),
        (lambda lane, lanes: Kept.once, "no samples in epoch 1; open_lane must start afresh"),
        (lambda lane, lanes: generator, "create generators.*inside open_lane"),
        (lambda lane, lanes: None, "returned a NoneType"),
        (lambda lane, lanes: {"train": [1]}, "returned a dict"),
    ]:
        with pytest.raises(DataError, match=named):
            take(Stream(open_lane), 5)


@pytest.mark.parametrize("arguments", [{"open_lane": [1, 2]}, {"open_lane": lambda lane: [lane]}, {"shuffle": True}])
def test_wrong_arguments_are_refused_at_once(arguments):
    with pytest.raises(DataError, match="Stream"):
        Stream(**{"open_lane": lambda lane, lanes: [], **arguments})


def test_a_state_may_hold_arrays_and_tensors(caplog):
    class Random(Counter):
        def __init__(self, items):
            super().__init__(items)
            self.torch, self.numpy = torch.Generator().manual_seed(0), np.random.RandomState(0)

        def __iter__(self):
            return ((torch.rand((), generator=self.torch).item(), self.numpy.rand()) for _ in super().__iter__())

        def state_dict(self):
            return {"at": np.int64(self.at), "torch": self.torch.get_state(), "numpy": self.numpy.get_state()}

        def load_state_dict(self, state):
            self.at = state["at"]
            self.torch.set_state(state["torch"])
            self.numpy.set_state(state["numpy"])

    stream = numbers(Random, 200)
    assert resumed(stream, 100).take(20) == take(stream, 120)[100:]
    assert not caplog.text


def test_a_saved_place_runs_no_code_and_has_a_version(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for state, named in [(pickle.dumps(MakesFolder()), "mkdir"), (pickle.dumps((2, 0)), "version 2"), (b"x", "read")]:
        with pytest.raises(DataError, match=named):
            Lane(numbers(list, 5), 0, 2, 0, state)
    assert not (tmp_path / "made").exists()
