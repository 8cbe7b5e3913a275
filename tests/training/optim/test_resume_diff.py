"""A changed learning rate or schedule is never ignored in silence."""

import pytest
from torch.optim import SGD
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, StepLR

from elastic_fsdp.errors import ResumeMismatch
from tests.support.engines import Leg, adamw, assert_identical, recipe, run_legs

ALLOW = {"allow_changes": ["hyperparameters"]}
OFFER = "--allow-changes hyperparameters"


def with_rate(lr, scheduler=None, **options):
    return recipe(optimizer=lambda model: adamw(model, lr=lr, **options), scheduler=scheduler)


def halving(every):
    return lambda optimizer: StepLR(optimizer, every, 0.5)


def linear(last):
    return lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / last)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def change(before, after, second=None, third=None):
        return [Leg(before, 2), Leg(after, 4, second or {}), Leg(after, 6, third or second or {})]

    old, new = with_rate(0.08, halving(1)), with_rate(0.8, halving(1))
    cosine = with_rate(0.08, lambda optimizer: CosineAnnealingLR(optimizer, 4))
    cases = {
        "kept": change(old, new),
        "unchanged": change(old, old, ALLOW),
        "taken": change(old, new, ALLOW),
        "taken in one go": [Leg(old, 2), Leg(new, 6, ALLOW)],
        "taken later": change(old, new, None, ALLOW),
        "no scheduler": change(with_rate(0.01), with_rate(0.02, weight_decay=0.5), None, ALLOW),
        "schedule": change(old, with_rate(0.08, halving(2)), None, ALLOW),
        "function": change(with_rate(0.1, linear(10)), with_rate(0.1, linear(20))),
        "function and rate": change(with_rate(0.1, linear(10)), with_rate(1.0, linear(20)), None, ALLOW),
        "other scheduler": change(old, cosine, None, ALLOW),
        "other optimizer": change(old, recipe(optimizer=lambda m: SGD(m.parameters(), 0.3, 0.9)), ALLOW),
        "implementation": change(with_rate(0.01), with_rate(0.01, foreach=True)),
    }
    return run_legs(tmp_path_factory.mktemp("runs"), (1, 1, 1), cases)


def rates(legs):
    return pytest.approx([step.metrics["lr"] for leg in legs for step in leg.steps])


def test_by_default_the_checkpoints_rate_applies_and_every_resume_offers_the_other(runs):
    assert rates(runs["kept"]) == [0.08 / 2**step for step in range(6)]
    for leg in runs["kept"][1:]:
        assert leg.said("checkpoint's hyperparameters still apply", "lr is 0.08 in the checkpoint and 0.8 in", OFFER)
    assert_identical(runs["kept"][-1], runs["unchanged"][-1])


def test_an_allowed_rate_applies_at_the_place_that_the_schedule_has_reached(runs):
    assert rates(runs["taken"]) == [0.08, 0.04, 0.2, 0.1, 0.05, 0.025]
    assert runs["taken"][1].said("code's hyperparameters now apply", "0.8")
    assert rates(runs["taken later"]) == [0.08, 0.04, 0.02, 0.01, 0.05, 0.025]


def test_allowing_changes_is_idempotent(runs):
    assert_identical(runs["taken"][-1], runs["taken in one go"][-1])
    assert not runs["taken"][2].notices
    assert not any(leg.notices for leg in runs["unchanged"])


def test_other_options_are_treated_like_the_rate(runs):
    _, kept, taken = runs["no scheduler"]
    assert kept.said("weight_decay is 0.01 in the checkpoint and 0.5 in the code", OFFER)
    assert [leg.full["optimizer"][0]["param_groups"][0]["weight_decay"] for leg in (kept, taken)] == [0.01, 0.5]
    assert rates(runs["no scheduler"]) == [0.01] * 4 + [0.02] * 2


def test_a_schedulers_settings_are_treated_like_the_rate(runs):
    assert runs["schedule"][1].said("step_size is 1 in the checkpoint and 2 in the code", OFFER)
    assert rates(runs["schedule"]) == [0.08, 0.04, 0.02, 0.01, 0.02, 0.02]


def test_a_changed_function_applies_at_once_and_says_so_once(runs):
    assert rates(runs["function"]) == [0.1, 0.09, 0.09, 0.085, 0.08, 0.075]
    assert runs["function"][1].said("function", "the code's applies") and not runs["function"][2].notices
    assert rates(runs["function and rate"]) == [0.1, 0.09, 0.09, 0.085, 0.8, 0.75]


def test_another_kind_of_scheduler_or_optimizer_needs_the_flag(runs):
    _, refused, taken = runs["other scheduler"]
    assert refused.refused(ResumeMismatch, "StepLR", "CosineAnnealingLR", OFFER)
    assert [step.metrics["lr"] for step in taken.steps[:3]] == pytest.approx([0.04, 0.0117157, 0], abs=1e-6)
    assert taken.full["optimizer"][0]["state"]["head.bias"]["step"] == 6

    _, switched, later = runs["other optimizer"]
    assert switched.said("AdamW", "SGD", "starts afresh") and not later.notices
    assert set(later.full["optimizer"][0]["state"]["head.bias"]) == {"momentum_buffer"}


def test_the_choice_of_implementation_is_the_recipes(runs):
    assert runs["implementation"][-1].full["optimizer"][0]["param_groups"][0]["foreach"] is True
    assert not runs["implementation"][1].notices
