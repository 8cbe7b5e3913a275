"""What snapshots of a model with a frozen base do on the device."""

from contextlib import closing
from unittest import mock

import pytest
import torch

from elastic_fsdp.training.control import Control, Permit
from elastic_fsdp.training.frozen import seals
from elastic_fsdp.training.saver import Saver
from tests.support import adapted
from tests.support.cuda_stub import counted, on_stub, started
from tests.support.keeper import Keeper


def snapshots(settings):
    """For each of three steps and a save: the frozen shards that were read, the copies so far, and the waits."""
    engine, slot, control = started(adapted.recipe(), **settings), Keeper(), Control(lambda _: None)
    read, samples, found = [], seals._samples, []
    # The stub computes nothing, so its samples and sums would differ each time.
    blank = mock.patch.object(seals, "_samples", lambda weights: dict.fromkeys(samples(weights), b""))
    summed = seals.fingerprints
    zeros = mock.patch.object(seals, "fingerprints", lambda shards: [read.append(0) or 0 for _ in summed(shards)])
    with blank, zeros, closing(Saver(engine, slot, control, paced=False, on_cpu=False)) as saver:

        def snapshot():
            saver.snapshot({}, save=engine.step == 4, last=False)
            saver.wait_for_slot()

        for step in range(1, 5):
            control.allow(Permit(step - 1 or None, room=True))
            engine.train_step(saver.vote, saver.before_update)
            read.clear()
            waits = counted(snapshot)["waits"]
            found.append((len(read), slot.copies, waits))
    return found


@pytest.mark.parametrize(
    ("world", "settings"),
    [(1, {}), (2, {"precision": "bf16", "activation_checkpointing": True}), (4, {"shard_size": 2})],
    ids=str,
)
def test_training_leaves_the_seals_on_so_only_a_save_reads_the_base_again(world, settings):
    first, second, third, saved = on_stub(snapshots, settings, world=world)
    assert second == third == (0, 1, 2)  # One wait is for the samples, and one beside training for the copy.
    assert saved[:2] == (first[0], 1) and first[0] > 0


def test_an_offloaded_base_is_copied_once_but_read_each_time():
    first, *later = on_stub(snapshots, {"cpu_offload": True}, world=2)
    assert {each[:2] for each in later} == {(first[0], 1)}


def test_a_seal_and_its_breaking_take_no_memory():
    def run():
        weights, watch = {"w": torch.empty(2**20, device="cuda")}, seals.Seals()
        address = weights["w"].data_ptr()
        watch.changed(weights)
        torch.cuda.reset_peak_memory_stats()
        watch.seal(weights)
        sealed = torch._C._is_cow_tensor(weights["w"])
        weights["w"].data.add_(1)
        after = torch._C._is_cow_tensor(weights["w"])
        return sealed, after, weights["w"].data_ptr() == address, torch.cuda.max_memory_allocated()

    assert on_stub(run) == (True, False, True, 2**22)
