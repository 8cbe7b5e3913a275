"""Files in a layout that transformers converts, for models that are wrapped in any way."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from elastic_fsdp.checkpoint import get_model_state, load_state
from elastic_fsdp.checkpoint.conversion import describe_layout
from elastic_fsdp.checkpoint.importers import open_source
from elastic_fsdp.checkpoint.importers.match_names import is_adapter, without_peft
from elastic_fsdp.checkpoint.state import model_state
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Storage
from tests.support import runs
from tests.support.families import original, rewritten, scrambled, tiny, with_legacy_names
from tests.support.ranks import run_ranks

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def mixtral():
    return scrambled(tiny("mixtral", num_local_experts=12))  # So that expert 10 sorts before expert 2.


@pytest.fixture
def folder(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path)
    return tmp_path


def blank():
    return tiny("mixtral", num_local_experts=12)


def offered(location, model):
    source = open_source(location, model_state(model), into=model)
    return {key[1]: value for key, value in source.read(source.entries).items()}


def assert_same(found, model, prefix=""):
    expected = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_sharded_safetensors_and_bin_files_are_converted(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_same(offered(tmp_path, blank()), mixtral)
    index = (tmp_path / "model.safetensors.index.json").read_text()
    for file in set(json.loads(index)["weight_map"].values()):
        torch.save(load_file(tmp_path / file), tmp_path / file.replace("safetensors", "bin"))
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "pytorch_model.bin.index.json").write_text(index.replace("safetensors", "bin"))
    assert_same(offered(tmp_path, blank()), mixtral)


def test_files_with_the_modules_names_are_taken_as_they_are(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path, save_original_format=False)
    assert_same(offered(tmp_path, blank()), mixtral)


def test_the_base_models_prefix_is_added_and_dropped(mixtral, folder):
    found = offered(folder, blank().model)
    del found["lm_head.weight"]
    assert_same(found, mixtral.model)
    mixtral.model.save_pretrained(folder)
    assert_same(offered(folder, blank()), mixtral.model, "model.")


@pytest.mark.parametrize("attribute", ["model", "base_model", "backbone"])
def test_a_model_inside_another_module_is_found(mixtral, folder, attribute):
    wrapper = nn.ModuleDict({attribute: blank(), "value": nn.Linear(32, 1)})
    wrapper[attribute].model.layers[0] = checkpoint_wrapper(wrapper[attribute].model.layers[0])
    assert_same(offered(folder, wrapper), mixtral, f"{attribute}.")


def test_a_lightning_file_from_before_the_conversions_fills_each_model_from_its_own_part(mixtral, folder):
    old = load_file(folder / "model.safetensors")
    state = {f"model.{name}": tensor for name, tensor in old.items()} | {"value.weight": torch.ones(1, 32)}
    torch.save({"state_dict": state}, folder / "last.ckpt")
    wrapper = nn.ModuleDict({"teacher": blank(), "model": blank(), "value": nn.Linear(32, 1, bias=False)})
    found = offered(folder / "last.ckpt", wrapper)
    assert found.pop("value.weight").all()
    assert_same(found, mixtral, "model.")


def test_two_models_that_fit_equally_are_not_guessed_between(folder):
    pair = nn.ModuleDict({"student": blank(), "teacher": blank()})
    assert offered(folder, pair).keys().isdisjoint(pair.state_dict())


def test_under_peft_it_fills_the_base_and_both_copies_of_a_saved_module(mixtral, folder):
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    settings = peft.LoraConfig(target_modules=["q_proj"], target_parameters=stacks, modules_to_save=["lm_head"])
    model = nn.ModuleDict({"lm": peft.get_peft_model(blank(), settings)})
    found = offered(folder, model)
    assert found.keys() == {name for name in model.state_dict() if not is_adapter(name)}
    assert found.pop("lm.base_model.model.lm_head.original_module.weight").equal(mixtral.lm_head.weight)
    assert_same({without_peft(name.removeprefix("lm.")): tensor for name, tensor in found.items()}, mixtral)


def test_legacy_names_are_converted(tmp_path):
    bert = scrambled(tiny("bert", "AutoModel"))
    bert.save_pretrained(tmp_path)
    assert_same(offered(with_legacy_names(tmp_path), tiny("bert", "AutoModelForPreTraining")), bert, "bert.")


@pytest.mark.parametrize("inner", [24, 16], ids=["oblong", "one is square, and transformers leaves it"])
def test_a_tensor_that_keeps_its_name_but_not_its_shape_is_converted_both_ways(tmp_path, inner):
    def build():
        return tiny("qwen3_vl_moe", "AutoModelForImageTextToText", text_config={"moe_intermediate_size": inner})

    def transposed(tensors):
        return {name: tensor.mT.contiguous() if ".experts." in name else tensor for name, tensor in tensors.items()}

    scrambled(build()).save_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(rewritten(tmp_path, transposed))
    assert_same(offered(tmp_path, build()), model)
    rules = open_source(tmp_path, model_state(model), into=build()).rules
    written, notices = original(model, describe_layout(model) | {"rules": rules})
    torch.testing.assert_close(written, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
    assert not notices


def test_an_old_transformers_reads_what_needs_no_rule_and_asks_for_an_upgrade_otherwise(folder, monkeypatch):
    (llama := scrambled(tiny("llama"))).model.save_pretrained(folder / "llama")
    monkeypatch.setattr("transformers.__version__", "5.9.0")
    assert_same(offered(folder / "llama", nn.ModuleDict({"lm": tiny("llama")})), llama.model, "lm.model.")
    with pytest.raises(CheckpointError, match=r"block_sparse_moe.*needs transformers 5\.16 or later"):
        offered(folder, blank())


def test_a_run_of_ours_in_the_older_layout_is_converted(mixtral, folder):
    state = {("model", name): tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    runs.save(runs.claim(folder / "run"), 1, state)
    assert_same(offered(folder / "run", blank()), mixtral)


def test_an_operation_that_cannot_be_traced_is_run_on_its_whole_group(mixtral, folder, monkeypatch):
    merge = transformers.MergeModulelist.convert

    def doubled(*args, **kwargs):
        return {name: 2 * tensor for name, tensor in merge(*args, **kwargs).items()}

    monkeypatch.setattr(transformers.MergeModulelist, "convert", doubled)
    assert_same(offered(folder, blank()), transformers.AutoModelForCausalLM.from_pretrained(folder))


def test_a_missing_expert_is_an_error(folder):
    rewritten(folder, lambda tensors: {name: each for name, each in tensors.items() if "experts.3.w3" not in name})
    with pytest.raises(
        CheckpointError, match=r"cannot convert .*experts.0.w1.weight.*gate_up_proj.*files are whole"
    ) as e:
        offered(folder, blank())
    assert str(e.value).count(str(folder)) == 1


def test_one_quantized_expert_is_refused(folder):
    name = "model.layers.0.block_sparse_moe.experts.3.w2.weight"
    rewritten(folder, lambda tensors: tensors | {name: tensors[name].to(torch.int8)})
    model = blank()
    with pytest.raises(CheckpointError, match="down_proj is quantized to int8"):
        source = open_source(folder, model_state(model), into=model)
        source.read_into({("model", name): parameter for name, parameter in model.named_parameters()})


def read_shards(folder):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    fully_shard(model)
    sizes, original = [], Storage.read_into
    Storage.read_into = lambda self, name, start, out: (sizes.append(len(out)), original(self, name, start, out))
    load_state(folder, model)
    return sum(sizes), sum(p.to_local().nbytes for p in model.parameters()), get_model_state(model, full=True)


def test_a_rank_reads_only_its_own_experts(tmp_path):
    model = scrambled(tiny("mixtral", num_local_experts=7, num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    header = (tmp_path / "model.safetensors").stat().st_size - sum(p.nbytes for p in model.parameters())
    for read, shard, state in run_ranks(3, read_shards, tmp_path):
        assert shard <= read < shard + header + 100
        assert_same(state, model)
