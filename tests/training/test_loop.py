"""The loop on real gloo ranks, each with a real store of snapshots, and a stand-in for the driver."""

import pickle
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from elastic_fsdp import Config
from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.cluster.messages import Saved, SnapshotId, Upload
from elastic_fsdp.cluster.slot.snapshots import SnapshotStore
from elastic_fsdp.storage import Storage
from elastic_fsdp.training import loop, save_policy
from elastic_fsdp.training.control import Control, GenerationEnded, Permit
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.program import run_program
from elastic_fsdp.training.reports import Evaluated, Halted, Notice, Snapshotted
from elastic_fsdp.training.saver import Saver
from tests.support import workload
from tests.support.ranks import run_ranks


class Driver:
    """One rank's driver and keeper. With `slow`, a save stays in flight, and with `crowded` it leaves no room."""

    def __init__(self, run, slow, crowded):
        self.reports = []
        self.control = Control(self.hear)
        self.control.allow(Permit(room=True))
        self.store = SnapshotStore(run)
        self.slow = slow
        self.crowded = crowded

    def lend(self, nbytes):
        return self.store.lend_here(0, nbytes)

    def keep(self, step, part, final):
        return self.store.keep(0, SnapshotId(0, step, final), part, 1)

    def hear(self, report):
        self.reports.append(report)
        if isinstance(report, Snapshotted):
            if report.save:
                order = Upload(SnapshotId(0, report.step, report.final), dist.get_rank(), f"step-{report.step}")
                self.reports.append(self.store.uploader(order)())
            saving = self.slow and (report.save or self.control.permit.saving)
            save = self.control.permit.save and not report.save
            self.permit(after=report.step, saving=saving, room=not (saving and self.crowded), save=save)

    def permit(self, **changes):
        self.control.allow(replace(self.control.permit, **changes))


class PatientSaver(Saver):
    def vote(self):
        self.wait_for_slot()  # So that each vote knows of every earlier snapshot, however busy the machine is.
        return super().vote()


def train(run, script=lambda step, driver: None, slow=False, crowded=False, function=None, **settings):
    """Returns this rank's reports. `script` runs at the end of each step, after the rank has voted."""
    driver = Driver(run, slow, crowded)

    class Script:
        def after_step(self, step):
            script(step, driver)

    recipe = replace(
        workload.recipe(),
        eval_data=lambda: torch.utils.data.Subset(workload.Counting(), range(5)),
        extras=lambda model: {"script": Script()},
    )
    config = Config(run=run, loaders=0, **({"steps": 9} | workload.SETTINGS | settings))

    def steps(engine):
        engine.initialize()
        with closing(PatientSaver(engine, driver, driver.control, paced=False, on_cpu=True)) as saver:
            yield from loop.steps(engine, config, driver.control, saver)

    with closing(driver.store):
        engine = Engine(config, torch.device("cpu"), notify=print)
        run_program(function or recipe, engine, Host(steps, control=driver.control))
    return driver.reports


def steps_of(reports, kind, **fields):
    return [each.step for each in reports if isinstance(each, kind) and fields.items() <= vars(each).items()]


def test_saves_and_evaluations_follow_their_schedules_and_hold_their_own_step(tmp_path):
    ranks = run_ranks(2, train, tmp_path, checkpoint_every=4, keep_every=7, eval_every=3, keep_best="loss")
    assert [steps_of(reports, Snapshotted, save=True) for reports in ranks] == [[3, 4, 6, 7, 8, 9]] * 2
    assert steps_of(ranks[0], Evaluated) == [3, 6, 9]
    snapshots = [report for report in ranks[0] if isinstance(report, Snapshotted)]
    assert [snapshot.step for snapshot in snapshots if "eval/loss" in snapshot.metrics] == [3, 6, 9]

    saved = [report for reports in ranks for report in reports if isinstance(report, Saved)]
    manifest = assemble([pickle.loads(report.receipt) for report in saved if report.directory == "step-4"], {})
    expected = workload.undisturbed(4)
    found = Checkpoint(Storage(tmp_path).child("step-4"), manifest).read(expected)
    assert all(torch.equal(found[key], expected[key]) for key in expected)


def test_orders_take_effect_once_every_rank_has_them(tmp_path):
    def orders_arrive_late_on_rank_1(step, driver):
        if step == 1 + dist.get_rank():
            driver.permit(save=True)
        if step == 4 + 2 * dist.get_rank():
            driver.control.order_halt(urgent=False)

    for reports in run_ranks(2, train, tmp_path, orders_arrive_late_on_rank_1, snapshot_every=2):
        assert steps_of(reports, Snapshotted) == [3, 4, 7]  # At 2 and 6, rank 0 keeps the room for its order.
        assert steps_of(reports, Snapshotted, save=True) == [3]
        assert steps_of(reports, Halted) == steps_of(reports, Snapshotted, last=True) == [7]


def test_slow_storage_postpones_saves_and_holds_up_no_snapshot(tmp_path):
    def script(step, driver):
        if step == 7:
            driver.permit(saving=False)

    def job():
        save_policy.SAVE_TIMEOUT = 0
        return train(tmp_path, script, slow=True, checkpoint_every=3, snapshot_every=1)

    for reports in run_ranks(2, job):
        assert steps_of(reports, Snapshotted) == list(range(1, 10))
        assert steps_of(reports, Snapshotted, save=True) == [3, 8, 9]
        assert any("postponed" in report.text for report in reports if isinstance(report, Notice))


def test_only_an_urgent_halt_stops_while_a_save_leaves_no_room(tmp_path):
    def script(step, driver):
        if step in (6, 7):
            driver.control.order_halt(urgent=step == 7)
        if step == 8:
            driver.permit(room=True)

    settings = {"checkpoint_every": 5, "snapshot_every": 1, "steps": 20}
    [reports] = run_ranks(1, train, tmp_path, script, slow=True, crowded=True, **settings)
    assert steps_of(reports, Snapshotted) == [1, 2, 3, 4, 5, 8]
    assert steps_of(reports, Halted) == [8]


def test_without_snapshots_the_state_is_copied_only_to_be_saved(tmp_path):
    def script(step, driver):
        driver.permit(snapshots=False)

    [reports] = run_ranks(1, train, tmp_path, script, checkpoint_every=4, snapshot_every=2)
    assert steps_of(reports, Snapshotted) == steps_of(reports, Snapshotted, save=True) == [4, 8, 9]


def test_a_rank_that_waits_for_room_can_be_told_to_leave(tmp_path):
    def job():
        def script(step, driver):
            driver.permit(room=False)
            threading.Timer(0.2, driver.control.end).start()

        with pytest.raises(GenerationEnded):
            train(tmp_path, script, snapshot_every=1)

    run_ranks(1, job)
