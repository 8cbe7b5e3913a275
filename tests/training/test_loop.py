"""The loop on real gloo ranks, with a stand-in for the driver that acts on each rank's own reports."""

import pickle
import threading
from dataclasses import replace

import torch
import torch.distributed as dist

from elastic_fsdp import Config
from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.errors import StorageError
from elastic_fsdp.storage import Storage
from elastic_fsdp.training import loop
from elastic_fsdp.training import saver as saver_module
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.reports import Evaluated, Halted, Notice, Saved, Saving
from elastic_fsdp.training.saver import Saver
from tests.support import workload
from tests.support.ranks import run_ranks


def train(run, after_step=lambda step, control, reports: None, settle=True, **settings):
    """Returns this rank's reports, with ("snapshot", step) for each snapshot."""
    reports = []

    def send(report):
        reports.append(report)
        if isinstance(report, Saved) and settle:
            control.settle(report.directory)

    class Driver:
        def after_step(self, step):
            after_step(step, control, reports)

    control = Control(send)
    recipe = replace(
        workload.recipe(),
        eval_data=lambda: torch.utils.data.Subset(workload.Counting(), range(5)),
        extras=lambda model: {"driver": Driver()},
    )
    config = Config(run=run, loaders=0, **({"steps": 9} | workload.SETTINGS | settings))
    engine = Engine(recipe, config, "cpu", notify=print)
    engine.initialize()
    saver = Saver(engine, Storage(run), control, paced=False, on_cpu=True)
    saver.keep_snapshot = lambda staged, step, metrics, blocked: reports.append(("snapshot", step))
    loop.train(engine, config, control, saver)
    if settle:
        control.wait_for(lambda: not saver.saving)
    return reports


def steps_of(reports, kind):
    if kind == "snapshot":
        return [report[1] for report in reports if isinstance(report, tuple)]
    return [report.step for report in reports if isinstance(report, kind)]


def test_saves_and_evaluations_follow_their_schedules_and_hold_their_own_step(tmp_path):
    ranks = run_ranks(2, train, tmp_path, checkpoint_every=4, keep_every=7, eval_every=3, keep_best="loss")
    assert steps_of(ranks[0], Saving) == steps_of(ranks[1], Saving) == [3, 4, 6, 7, 8]
    assert steps_of(ranks[0], Evaluated) == [3, 6, 9]
    assert [save.step for save in ranks[0] if isinstance(save, Saving) and "eval/loss" in save.metrics] == [3, 6]

    directory = next(save.directory for save in ranks[0] if isinstance(save, Saving) and save.step == 4)
    saved = [report for reports in ranks for report in reports if isinstance(report, Saved)]
    manifest = assemble([pickle.loads(report.receipt) for report in saved if report.directory == directory], {})
    expected = workload.undisturbed(4)
    found = Checkpoint(Storage(tmp_path).child(directory), manifest).read(expected)
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def test_orders_take_effect_once_every_rank_has_them(tmp_path):
    def orders_arrive_late_on_rank_1(step, control, reports):
        if step == 1 + dist.get_rank():
            control.order_save()
        if step == 4 + 2 * dist.get_rank():
            control.wait_for(lambda: control.settled)
            control.order_halt(urgent=False)

    for reports in run_ranks(2, train, tmp_path, orders_arrive_late_on_rank_1, snapshot_every=2):
        assert steps_of(reports, Saving) == [3]
        assert steps_of(reports, Halted) == [7]
        assert {2, 7} <= set(steps_of(reports, "snapshot"))


def test_slow_storage_postpones_saves_and_never_queues_them(tmp_path):
    def job():
        def commit_lands_at_step_7(step, control, reports):
            if step == 7:
                while not (saved := [report for report in reports if isinstance(report, Saved)]):
                    threading.Event().wait(0.01)
                control.settle(saved[0].directory)

        saver_module.SAVE_TIMEOUT = 0
        return train(tmp_path, commit_lands_at_step_7, settle=False, checkpoint_every=3)

    for reports in run_ranks(2, job):
        assert steps_of(reports, Saving) == [3, 8]
        assert any("postponed" in report.text for report in reports if isinstance(report, Notice))


def test_only_an_urgent_halt_interrupts_a_save(tmp_path):
    def halts(step, control, reports):
        if step in (5, 7):
            control.order_halt(urgent=step == 7)

    [reports] = run_ranks(1, train, tmp_path, halts, settle=False, checkpoint_every=5, steps=20)
    assert steps_of(reports, Halted) == steps_of(reports, "snapshot") == [8]


def test_a_failed_upload_is_reported_and_training_goes_on(tmp_path):
    (tmp_path / "checkpoints").write_text("a file where the directory should be")
    [reports] = run_ranks(1, train, tmp_path, checkpoint_every=4)
    failures = [(report.receipt, type(report.error)) for report in reports if isinstance(report, Saved)]
    assert failures == [(None, StorageError)] * 2
    assert steps_of(reports, Halted) == [9]


def test_a_failed_save_of_a_kept_step_is_uploaded_again_with_that_steps_state(tmp_path):
    obstacle = tmp_path / "checkpoints"
    obstacle.write_text("a file where the directory should be")

    def job():
        reports = []

        def wait_for_uploads(count):
            while sum(isinstance(report, Saved) for report in reports) < count:
                threading.Event().wait(0.01)

        control = Control(reports.append)
        config = Config(run=tmp_path, loaders=0, steps=7, keep_every=4, snapshot_every=1, **workload.SETTINGS)
        engine = Engine(workload.recipe(), config, "cpu", notify=print)
        engine.initialize()
        saver = Saver(engine, Storage(tmp_path), control, paced=False, on_cpu=True)
        saver.keep_snapshot = lambda staged, step, metrics, blocked: reports.append(("snapshot", step))
        loop.train(engine, config, control, saver)
        wait_for_uploads(1)
        obstacle.unlink()
        saver.upload()
        wait_for_uploads(2)
        return reports

    [reports] = run_ranks(1, job)
    failed, saved = (report for report in reports if isinstance(report, Saved))
    assert failed.error and failed.directory == saved.directory
    assert steps_of(reports, "snapshot") == [1, 2, 3, 4]
    expected = workload.undisturbed(4)
    manifest = assemble([pickle.loads(saved.receipt)], {})
    found = Checkpoint(Storage(tmp_path).child(saved.directory), manifest).read(expected)
    assert all(torch.equal(found[key], expected[key]) for key in expected)
