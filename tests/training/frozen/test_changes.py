"""Frozen weights are copied once, and any change to them reaches the next snapshot."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from elastic_fsdp import Config
from elastic_fsdp.checkpoint.format.manifest import assemble_snapshot
from elastic_fsdp.checkpoint.io.frozen import WithFrozen
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.cluster.messages import SnapshotId
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.dtensor import gathered
from elastic_fsdp.errors import ObjectMissing
from elastic_fsdp.training.control import Control, Permit
from elastic_fsdp.training.frozen import seals
from elastic_fsdp.training.saver import Saver
from tests.support import adapted, workload
from tests.support.keeper import Keeper
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

NAME = "blocks.1.1.base.weight"
KEY = ("model", NAME)


class Objects(dict):
    def read_into(self, name, start, out):
        if name not in self:
            raise ObjectMissing(name)
        out[:] = self[name][start : start + len(out)]


def of_all_ranks(held):
    own = {}
    for stored in held.objects.receipt.stored if held else ():
        held.objects.read_into(stored.name, 0, memoryview(own.setdefault(stored.name, bytearray(stored.size))))
    return Objects(item for each in all_gather_object(own) for item in each.items())


def train(recipe, steps=4, save=False, restored=(), **settings):
    """Takes a snapshot of each step, and compares it with the model. Returns the manifests and the number of copies."""
    config = Config(run="unused", steps=steps, loaders=0, global_batch=2, micro_batch=1, **settings)
    engine, slot, control = Stepper(recipe, config, "cpu", notify=print), Keeper(), Control(lambda _: None)
    engine.initialize()
    manifests = []
    with closing(slot.store), closing(Saver(engine, slot, control, paced=True, on_cpu=True, frozen=restored)) as saver:
        for step in range(1, steps + 1):
            control.allow(Permit(step - 1 or None, room=True))
            engine.train_step(saver.vote, saver.before_update)
            saver.measure()
            saver.vote()
            saver.snapshot({}, save=save, last=False)
            saver.wait_for_slot()
            held = slot.store.find(SnapshotId(0, step), dist.get_rank())
            manifests.append(assemble_snapshot(all_gather_object(held.receipts), step))
            snapshot = Checkpoint(WithFrozen(of_all_ranks(held), of_all_ranks(held.frozen)), manifests[-1])
            # Copies are gathered, or that would break the seals.
            live = {("model", name): gathered(value.clone()) for name, value in engine.model.state_dict().items()}
            torch.testing.assert_close(snapshot.read(live), live, rtol=0, atol=0)
    engine.close()
    return manifests, slot.copies


def at_step_3(write):
    return adapted.recipe(lambda model, step: step == 3 and write(model, model.get_parameter(NAME)))


def in_the_last_shard(_, weight):
    if dist.get_rank() == dist.get_world_size() - 1:
        weight.data.to_local()[5, 5] += 1


def loading(model, weight):
    model.load_state_dict({NAME: weight.clamp(max=0.05)}, strict=False)


def written_by_the_optimizer():
    class Clipping(torch.optim.SGD):
        def step(self):
            super().step()
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                if state["count"] == 3 and not parameter.requires_grad and parameter.ndim == 2:
                    parameter.data.clamp_(max=0.051 if parameter.size(0) == adapted.WIDTH else 9)

    def model():
        built = adapted.recipe().model()
        built.blocks[0][1].base.weight.clamp_(max=0.05)
        return built

    return replace(adapted.recipe(), model=model, optimizer=lambda model: Clipping(model.parameters(), lr=0.01))


def written_by_a_pass():
    passes = []

    def loss(model, batch):
        passes.append(None)
        if len(passes) == 3:
            model.blocks[1][1].base.weight.data[5, 5] += 1
        return workload.loss(model, batch)

    return replace(adapted.recipe(), loss=loss)


CHANGES = {
    "one element, through data, on one rank": lambda: at_step_3(in_the_last_shard),
    "foreach on data": lambda: at_step_3(lambda _, weight: torch._foreach_mul_([weight.data], 0.99)),
    "assigning data": lambda: at_step_3(lambda _, weight: setattr(weight, "data", weight * 0.99)),
    "load_state_dict": lambda: at_step_3(loading),
    "unfreezing": lambda: at_step_3(lambda _, weight: weight.requires_grad_() is None),
    "an optimizer": written_by_the_optimizer,
    "a pass": written_by_a_pass,
}


def test_a_change_reaches_the_next_snapshot_and_the_other_weights_stay_apart():
    def each_change():
        return {name: train(recipe()) for name, recipe in CHANGES.items()}

    for name, (manifests, copies) in run_ranks(2, each_change)[0].items():
        assert [KEY in manifest.frozen_keys for manifest in manifests] == [True, True, False, False], name
        assert ("model", "blocks.0.1.base.weight") in manifests[-1].frozen_keys, name
        assert copies == 2, name


@pytest.mark.long
def test_unchanged_weights_are_copied_and_read_once_and_have_one_fingerprint_at_any_size():
    def counting(**settings):
        read, fingerprints = [], seals.fingerprints
        seals.fingerprints = lambda shards: fingerprints(read.append(shard) or shard for shard in shards)
        manifests, copies = train(adapted.recipe(), **settings)
        assert copies == 1 and len(read) <= len(manifests[0].frozen_keys)
        assert manifests[-1].ties["model", "head.weight"] in manifests[-1].frozen_keys
        return manifests[-1].fingerprints

    assert run_ranks(3, counting, precision="bf16")[0] == run_ranks(4, counting, workers=4, shard_size=2)[0]


def moving_average(model, step):
    model.get_parameter(NAME).data.mul_(0.99)


@pytest.mark.long
def test_what_is_kept_apart_follows_the_run():
    def cases():
        thawed = replace(adapted.recipe(), model=lambda: adapted.recipe().model().requires_grad_(True))
        frozen_late = replace(thawed, extras=adapted.recipe(lambda m, _: m.blocks[1].requires_grad_(False)).extras)
        return {
            "an average": train(adapted.recipe(moving_average), save=True),
            "changed once": train(at_step_3(in_the_last_shard), steps=6, save=True),
            "not among the restored": train(adapted.recipe(), restored=[("model", "blocks.0.1.base.weight")]),
            "frozen later": train(frozen_late),
            "next to nothing": train(adapted.recipe(width=16), steps=1),
            "unfrozen": train(at_step_3(lambda model, _: model.requires_grad_() is None)),
        }

    found = run_ranks(1, cases)[0]
    apart = {name: "".join(str(int(KEY in each.frozen_keys)) for each in found[name][0]) for name in found}
    assert {name: (apart[name], found[name][1]) for name in found} == {
        "an average": ("0000", 1),
        "changed once": ("110001", 3),
        "not among the restored": ("0000", 1),
        "frozen later": ("1111", 1),
        "next to nothing": ("0", 0),
        "unfrozen": ("1100", 1),
    }
