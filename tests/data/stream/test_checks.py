import json
import random

import pytest

from elastic_fsdp.data import Stream
from elastic_fsdp.data.stream.checks import describe, differences, vet
from elastic_fsdp.errors import DataError
from tests.support.streams import Counter, numbers


class Kept:
    """Classes are not copied for each lane."""

    position = 0


def sharing(lane, lanes):
    Kept.position = 0
    for _ in range(100):
        Kept.position += 1
        yield lane, Kept.position


@pytest.mark.parametrize(
    ("open_lane", "named"),
    [
        (lambda lane, lanes: random.Random().sample(range(100), 100), "differs between two opens"),
        (lambda lane, lanes: [*range(lane, 300), *random.Random().sample(range(99), 99)], "differs between two opens"),
        (lambda lane, lanes: [*range(lane, 40), random.Random().getrandbits(60), *range(200)], "between two opens"),
        (sharing, "keep no state outside open_lane"),
        (lambda lane, lanes: range(100), "lanes 0 and 3 of the stream give the same samples"),
        (lambda lane, lanes: range(3)[lane::lanes], "lane 3 of 4 has no samples"),
    ],
)
def test_a_stream_that_would_train_wrongly_is_refused(open_lane, named):
    with pytest.raises(DataError, match=named):
        vet(Stream(open_lane), 4, 0)


@pytest.mark.parametrize("length", [1, 10, 10**9])
def test_a_sound_stream_passes_in_silence(length, caplog):
    vet(numbers(Counter, length), 4, 0)
    vet(Stream(lambda lane, lanes: Counter(range(length))), 1, 0)
    assert not caplog.text


class Forgetful(Counter):
    def load_state_dict(self, state):
        self.at = state["at"] // 1000 * 1000


class Large(Counter):
    def state_dict(self):
        return {"at": self.at, "buffer": bytes(2 << 20)}


@pytest.mark.parametrize(
    ("kind", "notice"),
    [
        (list, "will replay the stream, since its list has no"),
        (Forgetful, "does not lead back"),
        (Large, "takes 2 MiB"),
    ],
)
def test_slow_resumes_are_foretold(kind, notice, caplog):
    vet(numbers(kind, 200), 4, 0)
    assert notice in caplog.text


@pytest.mark.parametrize(
    ("open_lane", "notice"),
    [
        (lambda lane, lanes: ((item, random.random()) for item in range(50)), "differ only in their random numbers"),
        (lambda lane, lanes: [object()], "nothing checks that a resume finds its place"),
    ],
)
def test_what_cannot_be_judged_is_said(open_lane, notice, caplog):
    vet(Stream(open_lane), 4, 0)
    assert notice in caplog.text


def test_a_fingerprint_notices_other_samples_lanes_and_shuffles():
    saved = json.loads(json.dumps(describe(numbers(list, 50), 4, 0)))
    assert differences(saved, describe(numbers(Counter, 50), 4, 0)) == []
    for current, named in [
        (describe(numbers(list, 50), 2, 0), "had 4 lanes, and now has 2"),
        (describe(numbers(list, 50, shuffle=8), 4, 0), "shuffle was 1, and is now 8"),
        (describe(Stream(lambda lane, lanes: [0, 4, 9, 12]), 4, 0), "sample differs in sample 2"),
        ({"version": 1, "length": 50}, "now has an index"),
    ]:
        [line] = differences(saved, current)
        assert named in line
