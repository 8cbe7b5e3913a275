"""The optimizer state that transformers' Trainer and accelerate keep beside the weights."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from elastic_fsdp.checkpoint import get_model_state, get_optimizer_state
from elastic_fsdp.checkpoint.importers import open_source
from elastic_fsdp.checkpoint.state import model_state
from tests.support.families import VOCABULARY, scrambled, tiny
from tests.support.ranks import run_ranks
from tests.support.trainer import moments_of, save_with_trainer

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")
IDS = torch.randint(VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))


def mixtral(**changes):
    return scrambled(tiny("mixtral", tie_word_embeddings=True, **changes))


def opened(folder, model, groups=None):
    trainable = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return open_source(folder, model_state(model), [groups or [trainable]], into=model)


def assert_moments(source, expected, prefix=""):
    assert not source.optimizer_problem
    found = source.read(key for key in source.entries if key[-1] == "exp_avg")
    found = {key[3].removeprefix(prefix): tensor for key, tensor in found.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return save_with_trainer(mixtral(), tmp_path_factory.mktemp("trainer"))


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained.folder, tmp_path / "copy")


def test_trainers_two_groups_get_their_names_whatever_the_new_groups_are(trained):
    names = sorted(trained.moments)
    sizes = [len(group["params"]) for group in torch.load(trained.folder / "optimizer.pt")["param_groups"]]
    for groups in ([names], [[name] for name in names], [names[: sizes[0]], names[sizes[0] :]]):
        assert_moments(opened(trained.folder, mixtral(), groups), trained.moments)
    assert_moments(opened(trained.folder, nn.ModuleDict({"lm": mixtral()})), trained.moments, "lm.")


def test_an_adapter_and_its_moments_go_into_a_peft_model(tmp_path):
    def adapted(**more):
        settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], use_dora=True, modules_to_save=["norm"], **more)
        return peft.get_peft_model(scrambled(tiny("llama")), settings)

    trained = save_with_trainer(adapted(), tmp_path)
    source = opened(trained.folder, adapted())
    assert_moments(source, trained.moments)
    weights = {key[1]: value for key, value in source.read(key for key in source.entries if key[0] == "model").items()}
    torch.testing.assert_close(weights, {name: trained.weights[name] for name in trained.moments}, rtol=0, atol=0)
    assert "another effect" not in str(source.notices)
    assert "lora_alpha is 8 there and 16 here" in str(opened(trained.folder, adapted(lora_alpha=16)).notices)


def test_frozen_layers_are_passed_over_only_where_the_shapes_tell_which(tmp_path):
    def frozen(part):
        model = tiny("llama", intermediate_size=VOCABULARY + 1)
        model.get_submodule(part).requires_grad_(False)
        return model

    trained = save_with_trainer(frozen("model.embed_tokens"), tmp_path / "a")
    assert_moments(opened(trained.folder, frozen("model.layers.1")), trained.moments)
    trained = save_with_trainer(frozen("model.layers.0"), tmp_path / "b")
    assert "do not tell which" in opened(trained.folder, frozen("model.layers.1")).optimizer_problem
    shorter = tiny("llama", intermediate_size=VOCABULARY + 1, num_hidden_layers=1)
    assert "which the model does not have" in opened(trained.folder, shorter).optimizer_problem


def test_positions_from_other_modules_than_todays_are_refused(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": "4.57.0"}))
    assert "another major version" in opened(folder, mixtral()).optimizer_problem


def test_state_that_cannot_be_read_is_named_and_the_weights_still_load(folder):
    (folder / "optimizer.pt").write_bytes((folder / "optimizer.pt").read_bytes()[:1000])
    source = opened(folder, mixtral())
    assert "optimizer.pt is cut short" in source.optimizer_problem and ("model", "model.norm.weight") in source.entries
    (folder / "optimizer.pt").rename(folder / "zero_pp_rank_0_optim_states.pt")
    assert "only zero_pp_rank_0_optim_states.pt" in opened(folder, mixtral()).optimizer_problem


def stepped(model, groups):
    named = dict(model.named_parameters())
    optimizer = torch.optim.AdamW([{"params": [named[name] for name in group]} for group in groups])
    model(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()
    return optimizer


def save_state(folder, model, groups, *others):
    accelerator = accelerate.Accelerator(cpu=True)
    optimizer = stepped(model, groups)
    accelerator.prepare(*others, model, optimizer)
    accelerator.save_state(folder)
    return moments_of(model, optimizer)


def test_accelerates_groups_are_read_in_the_models_order_or_as_the_new_ones(tmp_path):
    names = [name for name, _ in mixtral().named_parameters()]
    moments = save_state(tmp_path / "a", mixtral(), [names])
    assert_moments(opened(tmp_path / "a", mixtral(), [names[3:], names[:3]]), moments)
    groups = [names[::-2], names[-2::-2]]
    moments = save_state(tmp_path / "b", mixtral(), groups)
    assert_moments(opened(tmp_path / "b", mixtral(), groups), moments)
    assert "do not tell which" in opened(tmp_path / "b", mixtral()).optimizer_problem


def test_two_readings_that_differ_and_two_models_are_refused(tmp_path):
    names = [name for name, _ in mixtral().named_parameters()]
    swapped = [{names[1]: names[2], names[2]: names[1]}.get(name, name) for name in names]
    save_state(tmp_path / "a", mixtral(), [swapped])
    assert "which differ" in opened(tmp_path / "a", mixtral(), [swapped]).optimizer_problem
    save_state(tmp_path / "b", mixtral(), [names], mixtral())
    assert "several models" in opened(tmp_path / "b", mixtral()).optimizer_problem


def save_under_fsdp(directory):
    """With the functions that Trainer and save_state call. Their own FSDP setup takes GPUs."""
    model = fully_shard(mixtral(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer = stepped(model, [[name for name, _ in model.named_parameters()]])
    accelerate.PartialState(cpu=True)
    process = SimpleNamespace(num_processes=2, process_index=torch.distributed.get_rank())
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        accelerate.utils.save_fsdp_model(plugin, process, model, directory / kind)
        accelerate.utils.save_fsdp_optimizer(plugin, process, optimizer, model, directory / kind)
    return get_model_state(model, full=True), get_optimizer_state(model, optimizer, full=True)["state"]


@pytest.mark.long
def test_both_forms_that_accelerate_saves_under_fsdp_are_read(tmp_path):
    weights, state = run_ranks(2, save_under_fsdp, tmp_path)[0]
    for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT"):
        source = opened(tmp_path / kind, mixtral())
        assert_moments(source, {name: fields["exp_avg"] for name, fields in state.items()})
        assert all(source.read([("model", name)])["model", name].equal(each) for name, each in weights.items())
