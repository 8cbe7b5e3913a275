"""A new run starts from files that other tools really wrote."""

import importlib.util

import pytest
import torch
from torch import nn

from elastic_fsdp.errors import CheckpointError
from tests.support import foreign
from tests.support import runs as run_directories
from tests.support.engines import Leg, assert_matches_plain, plain, recipe, run_legs

SOURCES = [
    *("state_dict", "training", "legacy", "module", "safetensors", "safetensors_folder", "safetensors_index"),
    *("dcp", "dcp_flat", "dcp_fsdp1", "run"),
    *(("lightning", "lightning_sharded") if importlib.util.find_spec("lightning") else ()),
]


def on_meta():
    with torch.device("meta"):
        return foreign.Net()


def changed(change):
    def model():
        net = foreign.Net()
        change(net)
        return net

    return model


def new_head(net):
    del net.head
    net.classifier = nn.Linear(7, 3)


def tie(net):
    net.blocks[1].weight = net.blocks[0].weight


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    log = run_directories.claim(str(directory / "run"))
    run_directories.save(log, 2, run_directories.model_state(*foreign.trained()))
    return foreign.write_all(directory) | {"run": str(directory / "run")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, paths):
    def start(source, model=foreign.Net, until=0, optimizer=foreign.make_optimizer, **settings):
        return Leg(recipe(model=model, optimizer=optimizer), until, {"init_from": paths[source], **settings})

    cases = {}
    for name in SOURCES:
        settings = {"init_optimizer": name not in foreign.WEIGHTS_ONLY, "trust_pickles": name == "module"}
        cases[f"{name} on 2"] = [start(name, **settings)]
        cases[f"{name} on 3"] = [None, start(name, on_meta, **settings)]
    wider = changed(lambda net: setattr(net, "head", nn.Linear(7, 2)))
    cases |= {
        "trained on": [start("training", until=1), start("training", until=3)],
        "with its moments": [start("dcp", until=1, init_optimizer=True)],
        "new head": [start("safetensors", changed(new_head))],
        "wider": [start("safetensors", wider)],
        "wider, allowed": [start("safetensors", wider, allow_changes=["model"])],
        "tied": [start("safetensors", changed(tie))],
        "unrelated": [start("safetensors", lambda: nn.LSTM(2, 2))],
        "no moments": [start("safetensors", init_optimizer=True)],
        "other moments": [start("dcp", optimizer=lambda m: torch.optim.SGD(m.parameters()), init_optimizer=True)],
    }
    return run_legs(tmp_path_factory.mktemp("runs"), (2, 3), cases)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("name", SOURCES)
def test_each_kind_of_source_loads(runs, name, world):
    (leg,), (model, optimizer) = runs[f"{name} on {world}"], foreign.trained()
    torch.testing.assert_close(leg.full["model"], dict(model.state_dict()))
    moments = {} if name in foreign.WEIGHTS_ONLY else {n: optimizer.state[p] for n, p in model.named_parameters()}
    torch.testing.assert_close(leg.full["optimizer"][0]["state"], moments)
    assert leg.full["step"] == 0 and leg.said("took 9 of the model's 9 tensors")


def test_it_applies_only_while_the_run_has_no_checkpoint(runs):
    reference = plain(recipe(model=foreign.Net), 3, weights=foreign.trained()[0].state_dict())
    assert_matches_plain(runs["trained on"][-1], reference)
    assert not runs["trained on"][-1].notices


def test_the_optimizer_goes_on_from_its_moments(runs):
    assert runs["with its moments"][0].full["optimizer"][0]["state"]["head.bias"]["step"] == foreign.STEPS + 1


def test_missing_and_unexpected_keys_are_listed(runs):
    (leg,) = runs["new head"]
    assert leg.said("missing there", "classifier.weight, classifier.bias; unexpected there", "head.bias")
    torch.manual_seed(0)
    assert torch.equal(leg.full["model"]["classifier.weight"], changed(new_head)().classifier.weight)


def test_another_shape_is_refused_unless_allowed(runs):
    assert runs["wider"][0].refused(CheckpointError, "head.weight is float32[1, 7] there", "--allow-changes model")
    assert runs["wider, allowed"][0].said("took 7 of", "head.weight")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tied", "blocks.0.weight and blocks.1.weight are tied in the model, but differ"),
        ("unrelated", "has none of the model's weights"),
        ("no moments", "leave out init_optimizer"),
        ("other moments", "exp_avg, exp_avg_sq, step, but your SGD keeps none"),
    ],
)
def test_what_would_lose_something_in_silence_is_refused(runs, name, words):
    assert runs[name][0].refused(CheckpointError, words)
