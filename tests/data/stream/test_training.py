"""Streams in real ranks and jobs: resized, resumed and rolled back."""

import random
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist

from elastic_fsdp import load_full
from elastic_fsdp.data import Stream
from elastic_fsdp.errors import DataError, ResumeMismatch
from tests.support import engines
from tests.support.engines import Leg, assert_identical, run_legs
from tests.support.in_process import fit, of_kind
from tests.support.streams import Counter

LENGTH = 150  # Of each lane.
SETTINGS = {"global_batch": 90, "micro_batch": 20}  # Five lanes, the last one short.
SIZES = [20, 20, 20, 20, 10]
STOPS = (4, 7, 9)


def sample(number):
    x = torch.full((5,), number % 11 / 11) + torch.randn(5) + random.random()
    return {"x": x, "y": x[:1].sin(), "id": number}


class Rows(Counter):
    def __iter__(self):
        return map(sample, super().__iter__())


def with_state(lane, lanes):
    return Rows(range(lane, LENGTH * lanes, lanes))


def generator(lane, lanes):
    # As libraries do. It must have no effect.
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    yield from map(sample, range(lane, LENGTH * lanes, lanes)[rank::world])


def recipe(stream, seen=None, **fields):
    def loss(model, batch):
        if seen is not None:
            seen.append(batch["id"].tolist())
        return engines.mse(model, batch)

    return engines.recipe(**{"data": lambda: stream, "loss": loss, **fields})


def leg(stream, until, **settings):
    seen = []
    return Leg(recipe(stream, seen), until, SETTINGS | settings, after=lambda engine: seen)


STREAMS = {"state": Stream(with_state), "replay": Stream(generator), "shuffle": Stream(with_state, shuffle=50)}
LOADERS = {"state": (0, 2, 1), "replay": (1, 0, 2), "shuffle": (2, 1, 0)}
WORLDS = (2, 3, 1)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {}
    for name, stream in STREAMS.items():
        cases[name] = [leg(stream, stop, loaders=count) for stop, count in zip(STOPS, LOADERS[name], strict=True)]
        cases[f"{name} alone"] = [None, None, leg(stream, STOPS[-1])]
    few = {"global_batch": 40}  # On three ranks, one has no lane.
    cases["two lanes"] = [leg(STREAMS["state"], stop, loaders=1, **few) for stop in STOPS]
    cases["two lanes alone"] = [None, None, leg(STREAMS["state"], STOPS[-1], **few)]
    cases["other lanes"] = [leg(STREAMS["state"], 2), leg(STREAMS["state"], 4, micro_batch=10)]
    return run_legs(tmp_path_factory.mktemp("streams"), WORLDS, cases)


@pytest.mark.parametrize("name", [*STREAMS, "two lanes"])
def test_a_resized_stream_ends_with_the_bits_of_one_rank(outcomes, name):
    assert_identical(outcomes[name][-1], outcomes[f"{name} alone"][-1])


@pytest.mark.parametrize("name", STREAMS)
def test_a_resized_stream_repeats_and_skips_no_sample(outcomes, name):
    by_lane = defaultdict(list)
    for world, outcome in zip(WORLDS, outcomes[name], strict=True):
        rounds = -(-len(SIZES) // world)
        for rank, batches in enumerate(outcome.observed):
            for number, ids in enumerate(batches):
                by_lane[number % rounds * world + rank] += ids  # From 5 on, these are fillers.
    for lane, size in enumerate(SIZES):
        found, epoch = by_lane[lane], list(range(lane, LENGTH * 5, 5))
        assert len(found) == size * STOPS[-1]
        if name == "shuffle":
            assert sorted(found[:50]) == epoch[:50] != found[:50]
            assert len(set(found[:LENGTH])) == len(found[:LENGTH])
        else:
            assert found == (2 * epoch)[: len(found)]


def test_ranks_refuse_another_number_of_lanes(outcomes):
    assert outcomes["other lanes"][1].refused(ResumeMismatch, "has 5 lanes", "give 9")


def job(run, stream, steps, seen=None, **settings):
    return fit(run, recipe(stream, seen), steps=steps, **(SETTINGS | settings))


def test_a_job_refuses_other_lanes_and_other_samples_and_says_when_it_replays(tmp_path):
    assert "will replay the stream" in str(job(tmp_path, STREAMS["replay"], 4))
    with pytest.raises(ResumeMismatch, match="has 5 lanes"):
        job(tmp_path, STREAMS["replay"], 5, micro_batch=10, allow_changes=("data",))
    with pytest.raises(ResumeMismatch, match="first lane"):
        job(tmp_path, Stream(lambda lane, lanes: generator(lane + 1, lanes)), 5)
    with pytest.raises(DataError, match="same samples"):
        job(tmp_path, Stream(lambda lane, lanes: Counter([{"id": number} for number in range(9)])), 5)
    assert str(job(tmp_path, STREAMS["replay"], 5)).count("replays 80 samples") == 1


def test_a_rollback_leaves_out_the_same_steps_of_every_lane(tmp_path):
    def spiked(seen):
        def loss(model, batch):
            seen.append(batch["id"].tolist())
            return (engines.mse(model, batch) + 5) * (100 if 2 * 24 * 2 in batch["id"] else 1)  # In step 25.

        return recipe(STREAMS["state"], loss=loss)

    settings = {"global_batch": 3, "micro_batch": 2, "max_loss_spike": 3, "keep": 1}
    seen = []
    assert of_kind(fit(tmp_path / "whole", spiked(seen), steps=30, **settings), "rollback", "bad_step") == [25]
    # The lanes have 2 and 1 samples a step, so a batch's first id tells which of the stream's steps it is.
    first, second = ([ids[0] // (2 * len(ids)) for ids in seen[lane::2]] for lane in range(2))
    assert first == second == [*range(25), *range(24), *range(25, 31)]
    for steps in (27, 30):
        fit(tmp_path / "parts", spiked([]), steps=steps, **settings)
    whole, parts = (load_full(tmp_path / run)["model"] for run in ("whole", "parts"))
    torch.testing.assert_close(whole, parts, rtol=0, atol=0)
