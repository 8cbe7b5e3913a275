"""The LoRA flags, against peft in a plain loop."""

import json
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from elastic_fsdp import load_full
from elastic_fsdp.errors import ConfigError, RecipeError, ResumeMismatch
from elastic_fsdp.recipes import huggingface
from elastic_fsdp.train import main
from tests.support.engines import Leg, assert_identical, config, older_fsdp, run_legs
from tests.support.families import scrambled, tiny, tiny_config
from tests.support.in_process import fit
from tests.support.plain import one_thread, train_plain
from tests.support.recipes import SENTENCES, save_tiny_llama

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

# The flags, and what a user of peft would write for them.
CASES = {
    "usual": ("llama", {}, {}),
    "dora": ("llama", {"dora": True, "lora_alpha": 3}, {"use_dora": True, "lora_alpha": 3}),
    "whole": (
        "llama",
        {"lora_targets": ["q_proj,v_proj"], "lora_modules_to_save": ["embed_tokens"]},
        {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "bf16": ("llama", {"base_dtype": "bfloat16"}, {}),
    "bf16 on older fsdp": ("llama", {"base_dtype": "bfloat16"}, {}),
    "transposed dora": ("gpt2", {"dora": True}, {"use_dora": True, "fan_in_fan_out": True}),
    "head": ("gpt_neox", {"lora_modules_to_save": ["lm_head"]}, {"modules_to_save": ["lm_head"]}),
    "experts": ("mixtral", {}, {}),
    "fused": (
        "qwen3_moe",
        {"lora_targets": ["q_proj", "gate_up_proj"]},
        {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]},
    ),
    "shared experts": ("deepseek_v3", {"base_dtype": "bfloat16"}, {}),
    "multimodal": ("gemma3", {}, {}),
}
FEW = {"global_batch": 5}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "train.jsonl"
    path.write_text("".join(json.dumps({"text": sentence}) + "\n" for sentence in SENTENCES))
    return str(path)


def sgd(model, lr=0.5):
    """Adam would turn the rounding of a tiny gradient into a whole step."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr, 0.5)


def compare_with_peft(names, llama, data, directory):
    recipes, folders = {}, {}
    for name in names:
        family, flags, _ = CASES[name]
        folders[name] = llama if family == "llama" else str(directory / family)
        if family != "llama":
            torch.manual_seed(0)
            no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0) if family == "gpt2" else {}
            scrambled(tiny(family, **no_dropout)).save_pretrained(folders[name])
        recipe = huggingface(model=folders[name], tokenizer=llama, data=data, lora_rank=2, warmup_steps=0, **flags)
        recipes[name] = replace(recipe, optimizer=sgd)
    cases = {}
    for name, recipe in recipes.items():
        around = older_fsdp if "older" in name else None
        cases[f"{name} at 0"] = [Leg(recipe, 0), Leg(recipe, 0, source="nothing")]
        cases[name] = [Leg(recipe, stop, FEW, around=around) for stop in (2, 3)]
    runs = run_legs(directory, [2, 3], cases)

    for name, recipe in recipes.items():
        assert_identical(*runs[f"{name} at 0"])
        judge(name, recipe, folders[name], runs[f"{name} at 0"][0].full["model"], runs[name][-1].full["model"])


def judge(name, recipe, folder, start, end):
    _, flags, options = CASES[name]
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=flags.get("base_dtype", "float32"))
    options = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**options)).train()
    drawn = {key: value for key, value in start.items() if "lora_A" in key}
    assert all(0 < value.abs().max() <= value.size(1) ** -0.5 for value in drawn.values())
    model.load_state_dict(drawn, strict=False)
    torch.testing.assert_close(start, dict(model.state_dict()), atol=1e-6, rtol=1e-6)

    with one_thread():
        plain = train_plain(replace(recipe, model=lambda: model, loss=own_loss), config(**FEW), 3, accumulate=True)
    torch.testing.assert_close(end, plain.weights, atol=1e-5, rtol=1e-5)
    assert max((end[key] - start[key]).abs().max() for key in end if "lora_B" in key) > 1e-3
    assert {value.dtype for key, value in end.items() if "lora_" in key} == {torch.float32}


def own_loss(model, batch):
    options = {"labels": batch["targets"], "shift_labels": batch["targets"], "num_items_in_batch": 1}
    return model(input_ids=batch["input_ids"], use_cache=False, **options).loss, (batch["targets"] != -100).sum()


def test_it_trains_as_peft_does(llama, data, tmp_path):
    recipe = replace(
        huggingface(model=llama, data=data, lora_rank=2, warmup_steps=0, **CASES["dora"][1]), optimizer=sgd
    )
    settings, weights = config(**FEW), []
    for name, optimizer in [("start", lambda model: sgd(model, 0.0)), ("end", sgd)]:
        shared = {field: getattr(settings, field) for field in ("global_batch", "micro_batch", "max_grad_norm")}
        fit(str(tmp_path / name), replace(recipe, optimizer=optimizer), steps=3, **shared)
        weights.append(load_full(str(tmp_path / name))["model"])
    judge("dora", recipe, llama, *weights)


@pytest.mark.long
@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_peft_does_across_a_resize(name, llama, data, tmp_path):
    compare_with_peft([name], llama, data, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_the_adapter_is_reduced_and_a_bf16_base_is_gathered_in_bf16(llama, data, tmp_path, precision):
    def traffic(engine):
        return dict(dist.traffic)

    @contextmanager
    def counting():
        def counted(kind, function):
            def run(output_tensor, input_tensor, *args, **kwargs):
                dist.traffic[kind] += max(output_tensor.nbytes, input_tensor.nbytes)
                return function(output_tensor, input_tensor, *args, **kwargs)

            return run

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "traffic", Counter(), raising=False)
            patch.setattr(dist, "all_to_all_single", counted("reduced", dist.all_to_all_single))
            for name in {"all_gather_single", "all_gather_into_tensor"} & set(dir(dist)):
                patch.setattr(dist, name, counted("gathered", getattr(dist, name)))
            yield

    recipe = huggingface(model=llama, data=data, lora_rank=2, base_dtype="bfloat16", lora_modules_to_save=["norm"])
    settings = {"global_batch": 4, "precision": precision}
    [run] = run_legs(tmp_path, [2], {"run": [Leg(recipe, 1, settings, traffic, around=counting)]})["run"]
    parameters = list(recipe.model().parameters())
    assert {(p.requires_grad, p.dtype) for p in parameters} == {(True, torch.float32), (False, torch.bfloat16)}
    assert run.observed[0]["reduced"] == sum(p.nbytes for p in parameters if p.requires_grad)
    assert 0 < run.observed[0]["gathered"] <= 2 * sum(p.nbytes for p in parameters)  # Forward and backward.
    state = run.full["optimizer"][0]["state"]
    assert {value.dtype for fields in state.values() for value in fields.values()} == {torch.float32}


def test_the_defaults(llama, data):
    recipe = huggingface(model=llama, data=data, lora_rank=4)
    model = recipe.model()
    adapter = model.peft_config["default"]
    assert all(parameter.is_meta for parameter in model.parameters())
    assert (adapter.lora_alpha, adapter.lora_dropout, recipe.optimizer(model).defaults["lr"]) == (8, 0, 2e-4)
    assert sum("lora_A" in name for name, _ in model.named_parameters()) == 2 * 7
    chosen = huggingface(model=llama, data=data, lora_rank=4, lora_dropout=0.2, lora_targets=[r".*\.1\..*[qv]_proj"])
    assert [each.p for each in chosen.model().modules() if isinstance(each, torch.nn.Dropout)] == [0.2, 0.2]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"lora_alpha": 4, "dora": True}, "no adapter for --lora-alpha, --dora; add --lora-rank"),
        ({"lora_dropout": 0}, "no adapter for --lora-dropout"),
        ({"base_dtype": "bfloat16"}, "no adapter for --base-dtype"),
        ({"lora_rank": 2, "from_scratch": True}, "--from-scratch"),
        ({"lora_rank": 2, "lora_targets": ["query"]}, "among embed_tokens, q_proj, k_proj"),
        ({"lora_rank": 2, "lora_targets": ["q_proj", "vproj"]}, "--lora-targets vproj matches no layer"),
        ({"lora_rank": 2, "lora_targets": ["self_attn"]}, "peft cannot adapt"),
        ({"lora_rank": 2, "lora_targets": ["(q_proj"]}, "no regular expression"),
        ({"lora_rank": 2, "lora_modules_to_save": ["head"]}, "head matches no module"),
    ],
)
def test_bad_flags_are_refused_before_the_data_is_read(llama, flags, words):
    with pytest.raises(ConfigError, match=words):
        huggingface(model=llama, data="absent", **flags)


def test_what_peft_cannot_do_to_fused_experts_is_refused(llama, tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path)
    for flags in ({"dora": True}, {"lora_dropout": 0.1}):
        with pytest.raises(ConfigError, match=r"Name other --lora-targets, among .*q_proj.* peft says"):
            huggingface(model=tmp_path, data="absent", lora_rank=2, **flags)


def test_without_peft_it_says_how_to_install_it(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(RecipeError, match="needs peft; install"):
        huggingface(model=llama, data="absent", lora_rank=2)


def test_an_adapter_as_the_model_gets_a_command_that_trains_it_further(llama, data, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    trained = scrambled(peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear", use_dora=True)))
    trained.save_pretrained(adapter := str(tmp_path / "adapter"))
    with pytest.raises(RecipeError, match=f"--model {llama} --lora-rank 3 --init-from {adapter}"):
        huggingface(model=adapter, data=data)

    run, flags = str(tmp_path / "run"), {"model": llama, "data": data, "lora_rank": 3, "dora": True, "lr": 0}
    events = fit(run, huggingface(**flags), steps=1, init_from=adapter)
    loads = [event.message for event in events if event.message.startswith("took ")]
    assert len(loads) == 2 and "missing" not in str(loads)
    adapted = {name: value for name, value in trained.state_dict().items() if "lora_" in name}
    torch.testing.assert_close({name: load_full(run)["model"][name] for name in adapted}, adapted)
    for change, words in [
        ({"lora_alpha": 5}, "lora_alpha is 6 in the checkpoint and 5 now"),
        ({"lora_rank": 2}, "r is 3 in the checkpoint and 2 now"),
        ({"lora_targets": ["q_proj"]}, "k_proj"),
    ]:
        with pytest.raises(ResumeMismatch, match=words):
            fit(run, huggingface(**flags | change), steps=2)


@pytest.mark.long
@pytest.mark.parametrize("more", ["--dora --lora-dropout 0.1", "--base-dtype bfloat16 --precision bf16"])
def test_the_check_passes(llama, data, more):
    flags = ["--check", "--device", "cpu", "--global-batch", "4", "--model", llama, "--data", data, "--lora-rank", "2"]
    assert main([*flags, "--lora-modules-to-save", "lm_head", *more.split()]) == 0


@pytest.mark.long
@pytest.mark.parametrize("more", ["--dora --base-dtype bfloat16", "--precision bf16 --lora-modules-to-save lm_head"])
def test_recomputing_and_resuming_change_no_bit_of_an_averaged_packed_run(llama, data, tmp_path, more):
    flags = f"--in-process --device cpu --global-batch 2 --seq-len 32 --pack --lora-rank 2 --lora-dropout 0.1 {more}"
    flags = [*flags.split(), "--weight-average", "0.9", "--model", llama, "--data", data, "--eval-data", data]
    whole, resumed = str(tmp_path / "whole"), str(tmp_path / "resumed")
    assert main([*flags, "--run", whole, "--steps", "3"]) == 0
    for steps in ("1", "3"):
        assert main([*flags, "--run", resumed, "--steps", steps, "--activation-checkpointing"]) == 0
    torch.testing.assert_close(load_full(resumed)["model"], load_full(whole)["model"], rtol=0, atol=0)
    assert main([*flags, "--run", resumed, "--eval-only"]) == 0
