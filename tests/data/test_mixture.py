from collections import Counter, defaultdict
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.data import Mixture
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.errors import DataError
from tests.support.orders import Jobs, Laid, batches, settings_of

SOURCES = {"a": range(7), "b": Laid((4,) * 12), "c": Laid(3, length=31), "d": range(1)}
weight = st.sampled_from([0, 1e-9, 0.001, 0.1, 1 / 3, 1, 2, 7.5, 1000])
weights = st.dictionaries(st.sampled_from(list(SOURCES)), weight, min_size=1).filter(lambda each: any(each.values()))


def mixture(weights):
    return Mixture({name: SOURCES[name] for name in weights}, weights)


@given(st.lists(st.tuples(st.integers(1, 40), weights), min_size=1, max_size=12))
def test_at_every_place_each_count_is_near_its_share(stages):
    starts = [sum(length for length, _ in stages[:number]) for number in range(len(stages))]
    names = {name for _, each in stages for name in each}
    data = Mixture(
        {n: SOURCES[n] for n in names}, [(start, each) for start, (_, each) in zip(starts, stages, strict=True)]
    )
    cursor, behind = Cursor(data, settings_of()), Counter()
    for length, each in stages:
        for draw in cursor.draw(range(cursor.offset, cursor.offset + length)):
            assert each.get(draw.source)
            behind.update({name: Fraction(value) / Fraction(sum(each.values())) for name, value in each.items()})
            behind[draw.source] -= 1
            assert max(map(abs, behind.values())) <= len(names)


def test_a_tiny_weight_gets_its_share():
    cursor = Cursor(mixture({"a": 1, "b": 1e-4, "c": 3e-5}), settings_of())
    cursor.move_to(100_013)
    assert [course.samples for course in cursor.courses.values()] == [100_000, 10, 3]


def test_the_order_that_stored_runs_depend_on_never_changes():
    drawn = Jobs().draw(mixture({"c": 0.2, "a": 0.3, "b": 0.5}), 10, global_batch=4, micro_batch=2)
    assert " ".join(f"{name}{sample}" for name, _, sample in drawn) == "b22 a1 c18 b0 b7 a5 b17 c30 a4 b21"


@settings(max_examples=40)
@given(st.lists(st.tuples(weights, st.integers(0, 60), batches), min_size=1, max_size=6))
def test_under_other_weights_sources_and_batch_sizes_each_source_goes_on_where_it_was(legs):
    jobs, by_source = Jobs(), defaultdict(list)
    for each, count, batch in legs:
        for name, epoch, sample in jobs.draw(mixture(each), count, **batch):
            by_source[name].append((epoch, sample))
    for name, drawn in by_source.items():
        assert len(set(drawn)) == len(drawn)
        assert [epoch for epoch, _ in drawn] == [number // len(SOURCES[name]) for number in range(len(drawn))]


@settings(max_examples=40)
@given(weights, batches, st.lists(st.integers(0, 9), max_size=4))
def test_a_resume_changes_nothing(each, batch, steps):
    jobs = Jobs()
    drawn = [one for count in steps for one in jobs.draw(mixture(each), count * batch["global_batch"], **batch)]
    assert drawn == Jobs().draw(mixture(dict(reversed(each.items()))), len(drawn), **batch)


def test_a_dataset_goes_on_when_it_joins_a_mixture_is_renamed_and_stands_alone_again():
    jobs, web, code = Jobs(), Laid((5,) * 20), range(100, 200)
    drawn = jobs.draw(web, 32)
    drawn += jobs.draw(Mixture({"web": web, "code": code}, {"web": 1, "code": 1}), 32)
    drawn += jobs.draw(Mixture({"crawl": web, "math": range(200, 300)}, {"crawl": 1, "math": 1}), 32)
    drawn += jobs.draw(web, 36)
    assert sorted(sample for *_, sample in drawn if sample < 100) == list(range(100))
    assert jobs.state["order"]["courses"]["math"]["samples"] == 16


@pytest.mark.parametrize("name", ["web", "crawl"])
def test_a_dropped_source_comes_back_with_other_files_or_under_another_name(name):
    jobs, files = Jobs(), {"b": (5,) * 8, "d": (5,) * 8}
    drawn = jobs.draw(Mixture({"web": Laid(files=files)}, {"web": 1}), 32)
    for _ in range(2):
        jobs.draw(mixture({"a": 1}), 32)
    back = Laid(files={"a": (5,) * 4} | files if name == "web" else files)
    drawn += jobs.draw(Mixture({name: back}, {name: 1}), len(back) - 32)
    assert sorted(sample for *_, sample in drawn) == [back[index] for index in range(len(back))]


def test_a_source_that_takes_the_name_of_a_dropped_one_keeps_its_own_place():
    jobs, web = Jobs(), range(100, 200)
    jobs.draw(range(10), 4)
    drawn = jobs.draw(Mixture({"web": web}, {"web": 1}), 20) + jobs.draw(web, 80)
    assert sorted(sample for *_, sample in drawn) == list(web)


def test_sources_of_one_length_are_shuffled_apart():
    drawn = Jobs().draw(Mixture({"a": range(50), "b": range(50)}, {"a": 1, "b": 1}), 100)
    assert [sample for *_, sample in drawn[::2]] != [sample for *_, sample in drawn[1::2]]


@pytest.mark.parametrize(("share", "micro_batch"), [(0.5, 1), (0.2, 4), (0.2, 1), (0.3, 2), (0.37, 4)])
def test_a_source_that_favours_some_lanes_still_keeps_its_groups_on_few(share, micro_batch):
    data = Mixture({"a": range(9), "b": Laid((20,) * 400, memory=200)}, {"a": 1 - share, "b": share})
    draws = Cursor(data, settings_of(global_batch=40, micro_batch=micro_batch)).draw(range(int(8000 / share)))
    reads = {(draw.run().group, offset % 40 // micro_batch) for offset, draw in enumerate(draws) if draw.source == "b"}
    assert len(reads) < 1.25 * 400


@pytest.mark.parametrize(
    ("sources", "given_weights", "message"),
    [
        ([range(3)], {"a": 1}, "must be a dict from names"),
        ({"a": [1]}, [0.5, 0.5], "give a dict from names to numbers"),
        ({"a": [1]}, {"a": 1, "typo": 1}, "weight for 'typo', but its sources are 'a'"),
        ({"a": [1], "b": [2]}, {"a": 1}, "no weight for 'b'"),
        ({"a": [1]}, {"a": -1}, "give a number of 0 or more"),
        ({"a": [1]}, {"a": float("nan")}, "give a number of 0 or more"),
        ({"a": [1]}, {"a": "1"}, "give a number of 0 or more"),
        ({"a": [1]}, {"a": 0}, "all 0"),
        ({"a": [1]}, [(5, {"a": 1})], "must rise, from 0"),
        ({"a": [1]}, [(0, {"a": 1}), (0, {"a": 2})], "must rise, from 0"),
    ],
)
def test_wrong_weights_are_named(sources, given_weights, message):
    with pytest.raises(DataError, match=message):
        Mixture(sources, given_weights)
