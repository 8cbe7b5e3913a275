"""The way from a model's own tensors back to the layout of its files."""

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp.checkpoint.conversion import describe_layout, layout
from elastic_fsdp.errors import CheckpointError
from tests.support.families import original, tiny, with_legacy_names

transformers = pytest.importorskip("transformers")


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


def test_an_old_transformers_writes_the_modules_names_unless_a_layout_was_recorded(monkeypatch):
    llama, mixtral = tiny("llama"), tiny("mixtral")
    recorded = describe_layout(mixtral)
    monkeypatch.setattr("transformers.__version__", "5.9.0")
    assert not original(llama, describe_layout(llama))[1]
    tensors, notices = original(mixtral, describe_layout(mixtral))
    assert tensors.keys() == mixtral.state_dict().keys() and "5.16 or later" in notices[0]
    with pytest.raises(CheckpointError, match=r"5\.16 or later"):
        original(mixtral, recorded)
