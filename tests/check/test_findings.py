"""Recipes with a fault that no mechanism could mend, and what the report says of each."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.engines import mse, recipe, samples


def only_finding(report, *words):
    assert not report.ok
    (finding,) = report.findings
    assert all(word in finding for word in words), finding


class Counter:
    steps_seen = 0  # On the class, where no checkpoint looks.

    def after_step(self, step):
        Counter.steps_seen += 1


def counting(strength):
    def loss(model, batch):
        return F.mse_loss(model(batch["x"]), batch["y"] + strength * Counter.steps_seen)

    return recipe(loss=loss, extras=lambda model: {"counter": Counter()})


def test_state_in_a_global_variable_is_found_after_the_resume(quick_check):
    report = quick_check(counting(1e-3), exact=False)
    only_finding(report, "At step 3, resumed on 3 workers", "metric loss", "the checkpoint does not hold")


@pytest.mark.long
def test_an_exact_run_must_keep_its_bits_where_a_plain_loop_sees_only_rounding(quick_check):
    only_finding(quick_check(counting(1e-7)), "counts as exact", "at step 3", "the checkpoint does not hold")


@pytest.mark.long
def test_a_loss_that_depends_on_the_rank(quick_check):
    report = quick_check(recipe(loss=lambda model, batch: mse(model, batch) * (1 + 1e-3 * dist.get_rank())), steps=1)
    only_finding(report, "At step 1, on 2 workers", "metric loss", "depends on the number of workers")


class OwnNoise:
    def __init__(self):
        self.rows, self.generator = samples(), torch.Generator().manual_seed(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] | {"x": self.rows[index]["x"] + torch.randn(5, generator=self.generator)}


@pytest.mark.long
def test_a_dataset_with_a_generator_of_its_own(quick_check):
    only_finding(quick_check(recipe(data=OwnNoise), steps=1), "the parameter", "other samples")


def test_a_mean_over_a_varying_number_of_items_is_told_what_to_return(quick_check):
    def loss(model, batch):
        errors = (model(batch["x"]) - batch["x"]).square()
        return errors[torch.arange(5) <= batch["id"][:, None] % 5].mean()

    only_finding(quick_check(recipe(loss=loss), steps=1), "not over the samples", "(loss * count, count)")


def test_an_error_shows_the_line_but_no_credential(quick_check):
    def loss(model, batch):
        if dist.get_rank() == 1:
            raise KeyError("https://user:" + "hunter2" * 2 + "@host/labels")
        return mse(model, batch)

    report = quick_check(recipe(loss=loss))
    only_finding(report, "failed during step 1, on rank 1", "test_findings.py", "raise KeyError(", "***@host")
    assert "hunter2hunter2" not in str(report)


@pytest.mark.long
def test_a_recipe_that_can_be_compared_with_nothing_does_not_pass(quick_check):
    class Gathers:
        def __init__(self, model):
            next(model.parameters()).to_local()

        def after_step(self, step):
            pass

    report = quick_check(recipe(extras=lambda model: {"gathers": Gathers(model)}), exact=False, steps=1)
    only_finding(report, "Nothing was compared")
    assert "not in a plain loop" in report.compared and "No step followed the resume" in str(report)


@pytest.mark.long
def test_a_plain_loop_that_runs_out_of_memory_does_not_pass(quick_check):
    def loss(model, batch):
        if dist.get_world_size() == 1:
            raise MemoryError
        return mse(model, batch)

    only_finding(quick_check(recipe(loss=loss), steps=1), "The plain loop was not compared", "out of memory")


def test_a_refusal_is_a_finding(quick_check):
    only_finding(quick_check(recipe(optimizer=lambda model: None)), "was refused", "Recipe.optimizer must return")


def test_a_rank_that_dies_is_named(quick_check):
    def loss(model, batch):
        if dist.get_rank() == 1:
            os._exit(7)
        return mse(model, batch)

    only_finding(quick_check(recipe(loss=loss)), "ended with status 7 during step 1, on rank 1")


def test_a_hang_shows_where_the_rank_waits(quick_check):
    class Stuck:
        def after_step(self, step):
            if dist.get_rank() == 0:
                time.sleep(600)

    report = quick_check(recipe(extras=lambda model: {"stuck": Stuck()}), hang_timeout=2)
    only_finding(report, "hung during step 1", "Rank 0 was at", "test_findings.py", "time.sleep(600)")
