"""Finding a model's weights and optimizer state under other people's names."""

import pytest
import torch

from elastic_fsdp.checkpoint.importers import open_source
from elastic_fsdp.checkpoint.importers.match_names import match
from elastic_fsdp.errors import CheckpointError
from tests.support import foreign

LLAMA = ["model.embed.weight", "model.layers.0.q.weight", "lm_head.weight"]


@pytest.fixture
def source_of(tmp_path):
    def source(tree, *wanted):
        torch.save(tree, tmp_path / "a.pt")
        return open_source(tmp_path / "a.pt", *wanted)

    return source


@pytest.mark.parametrize(
    ("stored", "notice"),
    [
        (LLAMA, ""),
        ([f"model.{name}" for name in LLAMA], "dropped the prefix 'model.' from its names"),
        ([f"module.net.{name}" for name in LLAMA], "dropped the prefix 'module.net.' from its names"),
        (["embed.weight", "layers.0.q.weight"], "put 'model.' before its names"),
    ],
)
def test_a_prefix_is_changed_to_fit_the_model(stored, notice):
    assert match(stored, LLAMA) == (dict(zip(stored, LLAMA, strict=False)), notice)


def test_a_model_goes_before_its_moving_average_but_two_equals_are_not_guessed_between():
    stored = [f"{owner}.{name}" for owner in ("ema", "model") for name in LLAMA]
    assert match(stored, LLAMA)[0]["model.lm_head.weight"] == "lm_head.weight"
    stored = [f"{owner}.{name}" for owner in ("student", "teacher") for name in LLAMA]
    assert match(stored, LLAMA) == ({name: name for name in stored}, "")


def test_one_layer_never_passes_for_another():
    for stored, wanted in (("layers.0.w", "layers.1.w"), ("encoder.w", "decoder.w"), ("layers.0.w", "w")):
        assert match([stored], [wanted]) == ({stored: stored}, "")


def test_a_base_model_and_an_adapter_file_both_fit_a_peft_model():
    layer = "base_model.model.model.layers.0.q"
    wanted = [f"{layer}.base_layer.weight", f"{layer}.lora_A.default.weight"]
    assert list(match(["model.layers.0.q.weight"], wanted)[0].values()) == wanted[:1]
    assert list(match([f"{layer}.lora_A.weight"], wanted)[0].values()) == wanted[1:]


def test_wrapper_names_are_stripped_at_any_depth(source_of):
    name = "module._fsdp_wrapped_module.blocks.0._checkpoint_wrapped_module._orig_mod.my_orig_mod.weight"
    wanted = "blocks.0.my_orig_mod.weight"
    assert list(source_of({name: torch.ones(1)}, [wanted]).entries) == [("model", wanted)]


def test_models_saved_side_by_side_keep_their_owners_names(source_of):
    source = source_of({"generator": {"w": torch.ones(1)}, "critic": {"w": torch.ones(2)}, "epoch": 3})
    assert list(source.entries) == [("model", "generator.w"), ("model", "critic.w")]


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"epoch": 3}, "holds no model"),
        (torch.ones(3), "holds no model"),
        ({"model": {"_fsdp_wrapped_module._flat_param": torch.ones(3)}}, "flat parameters"),
    ],
)
def test_a_file_with_no_usable_model_is_refused(source_of, tree, message):
    with pytest.raises(CheckpointError, match=message):
        source_of(tree)


def two_groups(named=False):
    """A model, an optimizer with weights and biases apart, and the names in its groups."""
    model = foreign.make_model()
    groups = [[pair for pair in model.named_parameters() if pair[1].ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.Adam([{"params": group if named else list(dict(group).values())} for group in groups])
    model(torch.ones(5)).sum().backward()
    optimizer.step()
    return model, optimizer, [list(dict(group)) for group in groups]


def assert_same_moments(source, model, optimizer):
    for name, parameter in model.named_parameters():
        key = ("optimizer", 0, "state", name, "exp_avg")
        assert source.read([key])[key].equal(optimizer.state[parameter]["exp_avg"])


def test_unnamed_state_goes_by_position_in_the_new_optimizers_groups(source_of):
    model, optimizer, groups = two_groups()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert_same_moments(source_of(saved, model.state_dict(), [groups]), model, optimizer)


@pytest.mark.parametrize(
    ("regroup", "message"),
    [
        (lambda groups: [groups[0] + groups[1]], "groups hold [4, 4] parameters where the new ones hold [8]"),
        (lambda groups: groups[::-1], "exp_avg of shape [7, 5] would go to embed.bias of shape [7]"),
    ],
)
def test_unnamed_state_that_does_not_fit_is_withheld_and_the_weights_still_load(source_of, regroup, message):
    model, optimizer, groups = two_groups()
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    source = source_of(saved, model.state_dict(), [regroup(groups)])
    assert message in source.optimizer_problem
    assert set(source.entries) == {("model", name) for name in model.state_dict()}


def test_state_with_param_names_needs_no_positions(source_of):
    model, optimizer, groups = two_groups(named=True)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    assert_same_moments(source_of(saved, model.state_dict(), [groups[::-1]]), model, optimizer)
