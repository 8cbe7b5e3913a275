import logging
import subprocess
import sys
from collections import namedtuple
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from elastic_fsdp import ElasticTrainer, Recipe
from elastic_fsdp.data.build import bind, build_datasets
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.errors import DataError, RecipeError
from elastic_fsdp.recipes import from_lightning
from examples.lightning_module import Classifier, Spirals, spirals
from tests.support import lightning_modules as modules
from tests.support.engines import Leg, assert_identical, config, run_legs
from tests.support.lightning_modules import Basic, Manual, Points, Validating, scheduled
from tests.support.lightning_oracle import fit_with_lightning

SETTINGS = {"steps": 9, "global_batch": 10, "shuffle": False}
WHOLE_BATCHES = partial(Points, 10)

# The module, its data, further settings, and further options of the Trainer.
CASES = {
    **{name: (partial(Validating, scheduled(form)), Points, {}, {}) for name, form in modules.FORMS.items()},
    "example": (partial(Classifier, 8, 0.01), partial(Spirals, 36), {"global_batch": 12, "micro_batch": 4}, {}),
    "eval_every": (partial(Validating, scheduled(modules.FORMS["plateau"])), Points, {"eval_every": 1}, {}),
    "a loader": (Basic, lambda: DataLoader(modules.points(30), batch_size=2), {}, {}),
    "own sharding": (modules.Sharding, Points, {}, {}),
    "clipped": (Basic, Points, {"max_grad_norm": 0.2}, {}),
    "logging": (modules.Logging, modules.TwoSets, {}, {}),
    "norms": (modules.Normed, Points, {}, {}),
    "hooks": (modules.Hooked, modules.Counting, {}, {}),
    "should_stop": (modules.Stopping, Points, {}, {}),
    "old package": (modules.OldPackage, None, {}, {"package": "pytorch_lightning"}),
    "manual": (partial(Manual, modules.both_at_once), WHOLE_BATCHES, {}, {"max_steps": -1, "max_epochs": 3}),
    "manual in turns": (partial(Manual, modules.in_turns), WHOLE_BATCHES, {}, {}),
}
UNDISTURBED = ("example", "logging", "hooks", "manual")
QUICK = ("two lists", "plateau", "logging", "hooks", "old package", "manual in turns", "gan", "counter", "dropped")
QUICK += ("plots",)
UNKNOWN = scheduled(lambda o: {"optimizer": o, "lr_scheduler": modules.plateau(o), "monitor": "val_los"})
REFUSED = {
    "gan": (partial(Manual, modules.like_a_gan), "a GAN's two passes"),
    "accumulating": (partial(Manual, modules.accumulating), "gradients of an earlier training_step"),
    "alone in a hook": (modules.Lonely, "finished on_train_epoch_end"),
    "no loss": (modules.Skipping, "return loss * 0"),
    "two optimizers": (partial(Basic, scheduled(lambda o: [o, o])), "automatic_optimization = False"),
    "no monitor": (partial(Basic, scheduled(lambda o: ([o], [modules.plateau(o)]))), "'monitor'"),
    "unknown monitor": (partial(Validating, UNKNOWN), "'val_loss'"),
}


Observed = namedtuple("Observed", "latest logged history")


def observe(engine):
    module = engine.model
    if engine.has_eval and engine.finished:
        engine.evaluate()  # As the end of a run does.
    logged = [report.metrics for report in engine.take_evaluations()]
    return Observed(dict(module.trainer.latest), logged, getattr(module, "history", None))


def launch(directory, *, quick):
    """Each case goes from 2 ranks to 3 in the middle of an epoch."""
    cases = {}
    for name, (module, data, settings, _) in CASES.items():
        leg = partial(Leg, from_lightning(module, data), settings=SETTINGS | settings, after=observe)
        cases[name] = [leg(4), leg(9)]
        cases |= {f"{name} undisturbed": [leg(9)]} if name in UNDISTURBED else {}
    cases |= {name: [Leg(from_lightning(module, Points), 9, SETTINGS)] for name, (module, _) in REFUSED.items()}
    cases["counter"] = [Leg(from_lightning(modules.Counter, Points), 3, SETTINGS)]
    cases["plots"] = [Leg(from_lightning(modules.Plotting, modules.from_datasets), 3, SETTINGS)]
    recipe = from_lightning(modules.Logging, modules.TwoSets)
    cases["dropped"] = [Leg(recipe, 3, SETTINGS, around=modules.leaving_no_module)]
    chosen = {name: legs for name, legs in cases.items() if (name.removesuffix(" undisturbed") in QUICK) == quick}
    return run_legs(directory, [2, 3], chosen)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Gives a case's outcomes. The quick cases share one launch, and the others another."""
    launched = cache(lambda quick: launch(tmp_path_factory.mktemp("lightning"), quick=quick))
    return lambda name: launched(name.removesuffix(" undisturbed") in QUICK)[name]


def marked(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.long) for name in names]


@pytest.mark.parametrize("name", marked(CASES))
def test_a_module_trains_and_logs_as_under_a_trainer(runs, name):
    module, data, settings, options = CASES[name]
    expected = fit_with_lightning(module, data, config(**SETTINGS | settings), **options)
    first, outcome = runs(name)
    assert first.checkpoint and len(first.steps) == 4 and len(outcome.steps) <= 5
    torch.testing.assert_close(outcome.full["model"], dict(expected.weights), atol=1e-5, rtol=1e-5)
    for each in outcome.observed:
        assert each.latest == pytest.approx(expected.metrics, abs=1e-5, rel=1e-5)
    assert name == "norms" or (outcome.exact and not outcome.notices), outcome.notices


@pytest.mark.parametrize("name", marked(UNDISTURBED))
def test_a_resume_on_more_ranks_changes_no_bit(runs, name):
    (undisturbed,), (_, resumed) = runs(f"{name} undisturbed"), runs(name)
    assert_identical(undisturbed, resumed)
    assert [each.latest for each in resumed.observed] == [undisturbed.observed[0].latest] * 3


def test_what_is_logged_reaches_the_run_under_lightnings_names(runs):
    (outcome,) = runs("logging undisturbed")
    latest, (logged,), _ = outcome.observed[0]
    assert [step for step, metrics in outcome.evaluations.items() if metrics] == [3, 6]
    for name in ("val_loss/dataloader_idx_0", "val_loss/dataloader_idx_1", "val_BinaryAUROC", "seen"):
        assert logged[f"eval/{name}"] == latest[name]
    assert latest["seen"] == 13 + 5
    within, at_the_end = (step.metrics for step in outcome.steps[-2:])
    assert within.keys() == {"loss", "grad_norm", "lr", "module/loss", "error_step"}
    assert within["module/loss"] == pytest.approx(within["loss"])
    assert at_the_end["error_epoch"] == latest["error"]


def test_a_checkpoint_hook_gets_back_what_the_other_has_added(runs):
    assert runs("hooks")[1].observed[0].history == ["step 4"]


@pytest.mark.parametrize("name", marked(REFUSED))
def test_what_cannot_give_lightnings_result_is_refused(runs, name):
    assert runs(name)[0].refused(RecipeError, REFUSED[name][1])


def test_a_recipe_lets_go_of_its_module_so_that_a_worker_can_serve_again(runs):
    assert runs("dropped")[0].checkpoint


def test_a_counter_of_one_workers_validation_batches_is_named(runs):
    assert runs("counter")[0].said("validation changes total")


def test_a_hook_that_plots_is_neither_refused_nor_timed_for_hangs(runs):
    [run] = runs("plots")
    assert run.checkpoint and run.said("log_hyperparams", "does nothing") and run.said("add_histogram")
    assert run.evaluations[3]["eval/timed"] == 0 and "eval/val_loss" in run.evaluations[3]


def test_what_is_not_called_or_used_is_named_when_the_data_is_built(caplog):
    class Sampled(Points):
        def train_dataloader(self):
            sampler = WeightedRandomSampler([1.0] * 30, 30)
            return DataLoader(self.train_set, batch_size=7, sampler=sampler, drop_last=True)

        def test_dataloader(self):
            pass

    with caplog.at_level(logging.WARNING):
        build_datasets(from_lightning(modules.Unusual, Sampled()), 0)
    assert caplog.messages[0].partition(": ")[2].split(", ") == [
        *("Unusual.configure_callbacks", "Unusual.on_after_backward", "Unusual.test_step", "Sampled.test_dataloader")
    ]
    assert "batch_size=7, its WeightedRandomSampler, drop_last" in caplog.messages[1]


def test_a_worker_prepares_no_data_that_its_node_has_prepared():
    calls = []

    class Downloading(Points):
        def prepare_data(self):
            calls.append(1)

    recipe = from_lightning(Basic, Downloading)
    for terms in [job := Terms(), job, Terms()]:
        build_datasets(bind(recipe, terms), 0)
    assert len(calls) == 2


def test_bad_arguments_are_refused():
    recipe = from_lightning(Basic, lambda: [DataLoader([1]), DataLoader([2])])
    assert isinstance(recipe, Recipe)
    with pytest.raises(DataError, match="one DataLoader"):
        recipe.data()
    with pytest.raises(RecipeError, match=r"cannot take Recipe\.extras"):
        replace(recipe, extras=lambda model: {})
    with pytest.raises(RecipeError, match="a class or a function"):
        from_lightning(Basic(), Points)
    with pytest.raises(RecipeError, match="must return a LightningModule"):
        from_lightning(torch.nn.Identity, Points)
    with pytest.raises(RecipeError, match="has no train_dataloader"):
        from_lightning(Basic)


@pytest.mark.long
def test_a_whole_run_stops_early_logs_samples_and_passes_its_check(tmp_path, capsys):
    class Showing(Classifier):
        def on_validation_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 3:
                self.logger.experiment.add_text("labels", str(batch[1].tolist()))

    recipe = from_lightning(lambda: Showing(8, 0.0), lambda: Spirals(18))
    stopping = {"eval_every": 2, "early_stop": "val_loss", "patience": 1, "keep_best": "max:val_accuracy"}
    trainer = ElasticTrainer(recipe, config(run=tmp_path, steps=20, in_process=True, **stopping))
    result = trainer.fit()
    assert result.step == 4
    assert trainer.evaluate().metrics["eval/val_loss"] == result.metrics["eval/val_loss"]
    assert "labels at step 2:\n  > [0, 1]" in capsys.readouterr().out
    report = ElasticTrainer(spirals(8, points=18), config()).check()
    assert report.ok, report.findings


@pytest.mark.long
def test_lightning_is_imported_only_by_the_users_code_and_needs_no_rank():
    code = """
import sys, elastic_fsdp.recipes
from elastic_fsdp.cluster.worker.reuse.rankless import rankless
assert not any("lightning" in name.partition(".")[0] for name in sys.modules)
with rankless():
    import lightning.pytorch, pytorch_lightning
"""
    subprocess.run([sys.executable, "-c", code], check=True)
