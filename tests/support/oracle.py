"""Runs recipes on changing numbers of workers beside undisturbed twins, and judges them by a plain loop."""

from dataclasses import dataclass, field

from elastic_fsdp.recipe import Recipe
from tests.support.engines import Leg, assert_identical, assert_matches_plain, plain, run_legs

WORLDS = (2, 3, 1)
STOPS = (3, 5, 6)
ONE_MICRO_BATCH = {"global_batch": 4, "micro_batch": 4}


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    settings: dict = field(default_factory=dict)
    notice: tuple = ()  # Words of the one notice that it must get, if any.


def run_cases(directory, resized, others=None):
    """Each of `resized` goes over WORLDS, and its twin stays on one worker. `others` are legs as for `run_legs`."""
    cases = dict(others or {})
    for name, case in resized.items():
        cases[name] = [Leg(case.recipe, stop, case.settings) for stop in STOPS]
        cases[f"{name} alone"] = [None, None, Leg(case.recipe, STOPS[-1], case.settings)]
    return run_legs(directory, WORLDS, cases)


def assert_told(outcome, words):
    assert outcome.checkpoint
    assert outcome.said(*words) if words else not outcome.notices, outcome.notices


def assert_exact(runs, name, case):
    assert_told(runs[name][0], case.notice)
    assert_identical(runs[name][-1], runs[f"{name} alone"][0])
    assert all(leg.exact for leg in runs[name])


def assert_plain_and_exact(runs, name, case):
    assert_exact(runs, name, case)
    assert_matches_plain(runs[name][-1], plain(case.recipe, STOPS[-1], **case.settings))
