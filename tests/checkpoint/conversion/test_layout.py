"""The way from a model's own tensors back to the layout of its files."""

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp.checkpoint.conversion import describe_layout, layout, original_groups
from elastic_fsdp.errors import CheckpointError
from tests.support.families import tiny, with_legacy_names

transformers = pytest.importorskip("transformers")


def original(model, described):
    state = model.state_dict()
    on_meta = {name: tensor.to("meta") for name, tensor in state.items()}
    groups, notices = original_groups(model.config.to_json_string(), described, on_meta)
    assert sorted(name for group in groups for name in group.names) == sorted(state)
    results = [group.convert({name: state[name] for name in group.names}) for group in groups]
    return {name: tensor for result in results for name, tensor in result.items()}, notices


@pytest.mark.parametrize("describe", [describe_layout, lambda _: None], ids=["recorded", "from the config alone"])
def test_it_is_what_save_pretrained_writes(tmp_path, describe):
    model = tiny("mixtral")
    model.save_pretrained(tmp_path)
    tensors, notices = original(model, describe(model))
    torch.testing.assert_close(tensors, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    assert not notices


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
def test_a_users_subclass_is_written_as_it_would_save_itself(tmp_path, family):
    base = tiny(family)
    model = type("Own", (type(base),), {"__module__": __name__})(base.config)
    model.save_pretrained(tmp_path)
    assert original(model, describe_layout(model))[0].keys() == load_file(tmp_path / "model.safetensors").keys()


def test_a_model_from_from_pretrained_keeps_the_names_of_its_files(tmp_path):
    tiny("bert", "AutoModel").save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(with_legacy_names(tmp_path))
    assert original(model, describe_layout(model))[0].keys() == load_file(tmp_path / "model.safetensors").keys()


def test_a_layout_that_would_not_load_again_is_not_written(monkeypatch):
    model = tiny("mixtral")
    described = describe_layout(model)
    monkeypatch.setattr("transformers.core_model_loading.Concatenate.reverse_op", transformers.Chunk(dim=2))
    tensors, notices = original(model, described)
    assert tensors.keys() == model.state_dict().keys() and "cannot undo" in notices[0]


def test_only_a_converted_layout_needs_transformers(monkeypatch):
    llama, mixtral = tiny("llama"), tiny("mixtral")
    monkeypatch.setattr(layout, "find_spec", lambda _: None)
    assert original(llama, describe_layout(llama))[0].keys() == llama.state_dict().keys()
    with pytest.raises(CheckpointError, match="only transformers knows"):
        original(mixtral, describe_layout(mixtral))
