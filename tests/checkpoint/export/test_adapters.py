import copy
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp import Recipe, load_full
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.checkpoint.importers import open_source
from elastic_fsdp.errors import CheckpointError
from tests.support import in_process
from tests.support.exports import TOKENS, changed, config_in, reloaded, run_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ADAPTERS = {
    "patterns": (
        "tied",
        {"target_modules": "all-linear", "alpha_pattern": {"q_proj": 3}, "rank_pattern": {"k_proj": 1}},
    ),
    "rslora on a tied head": ("tied", {"target_modules": ["q_proj", "lm_head"], "use_rslora": True}),
    "modules to save": ("tied", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "tied copies": (
        "tied",
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "conv1d": ("gpt2", {"target_modules": ["c_proj"], "bias": "lora_only"}),
    "dora on conv1d": ("gpt2", {"target_modules": ["c_attn"], "use_dora": True, "bias": "all"}),
    "dora": ("untied", {"target_modules": ["v_proj", "lm_head"], "use_dora": True, "rank_pattern": {"v_proj": 3}}),
    "dora on embeddings": ("untied", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied embeddings": ("tied", {"target_modules": ["embed_tokens", "q_proj"]}),
    "a bias of its own": ("untied", {"target_modules": ["v_proj"], "lora_bias": True}),
    "some tokens": ("tied", {"target_modules": ["v_proj"], "trainable_token_indices": [2, 3]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    "all of a mixture": ("mixtral", {"target_modules": "all-linear"}),
}
USUAL = ("patterns", "modules to save", "dora", "all of a mixture")
# peft's merge adds to the one tensor of the embeddings and the head, and so changes the logits.
UNTIED_BY_THE_ADAPTER = ("rslora on a tied head", "tied embeddings")


def adapted(peft, base, **options):
    return changed(
        peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 4, "task_type": "CAUSAL_LM"} | options))
    )


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in USUAL else pytest.mark.long) for case in ADAPTERS]
)
def test_an_adapter_leaves_as_peft_would_save_it_or_merge_it(peft, pretrained, tmp_path, case):
    name, options = ADAPTERS[case]
    model = adapted(peft, reloaded(pretrained / name), **options)
    run, logits = run_of(tmp_path / "run", model), model(TOKENS).logits
    assert not logits.allclose(reloaded(pretrained / name)(TOKENS).logits, atol=1e-3)

    export(run, str(tmp_path / "adapter"), adapter=True)
    model.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("adapter", "theirs"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(again(TOKENS).logits, logits)
    if case == "modules to save":
        source = open_source(tmp_path / "adapter", model.state_dict())
        assert {name for name in model.state_dict() if "modules_to_save" in name} <= {key[1] for key in source.entries}

    assert "merged" in export(run, str(tmp_path / "merged")).notices[0]
    merged = reloaded(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, logits)
    for file in ("config.json", "generation_config.json"):
        assert config_in(tmp_path / "merged", file).keys() == config_in(pretrained / name, file).keys()
    if case not in UNTIED_BY_THE_ADAPTER:
        expected = model.merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), expected.state_dict())
        assert merged.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_base_in_bf16_is_merged_in_float32_and_rounded_once(peft, pretrained, tmp_path, use_dora):
    base = reloaded(pretrained / "mixed")
    model = adapted(peft, base, target_modules=["q_proj"], use_dora=use_dora)
    export(run_of(tmp_path / "run", model), str(tmp_path / "out"), dtype="original")
    name = "model.layers.0.self_attn.q_proj.weight"
    precise = copy.deepcopy(model).float().merge_and_unload().state_dict()[name]
    assert load_file(tmp_path / "out/model.safetensors")[name].equal(precise.bfloat16())

    export(str(tmp_path / "run"), str(tmp_path / "adapter"), dtype="original", adapter=True)
    assert {each.dtype for each in load_file(tmp_path / "adapter/adapter_model.safetensors").values()} == {
        torch.float32
    }


def test_an_adapter_holds_resized_embeddings(peft, pretrained, tmp_path):
    def extended():
        base = reloaded(pretrained / "untied")
        base.resize_token_embeddings(11, mean_resizing=False)  # The new rows are random.
        return base

    def build():
        return peft.get_peft_model(extended(), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

    recipe = Recipe(
        model=build,
        optimizer=lambda model: torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.3),
        data=lambda: torch.randint(11, (24, 6), generator=torch.Generator().manual_seed(1)),
        loss=lambda model, ids: model(input_ids=ids, labels=ids).loss,
    )
    in_process.fit(tmp_path / "run", recipe, steps=2, global_batch=2, loaders=0)
    trained, tokens = build().eval(), torch.tensor([[1, 9, 10, 2]])
    trained.load_state_dict(load_full(tmp_path / "run")["model"])
    trained.save_pretrained(tmp_path / "theirs")
    run_of(tmp_path / "old", trained, first_release=True)

    for run in ("run", "old"):
        out = tmp_path / f"adapter of {run}"
        assert "resized" in export(str(tmp_path / run), str(out), adapter=True).notices[0]
        theirs = load_file(tmp_path / "theirs/adapter_model.safetensors")
        torch.testing.assert_close(load_file(out / "adapter_model.safetensors"), theirs, rtol=0, atol=0)
        assert peft.PeftModel.from_pretrained(extended(), out)(tokens).logits.equal(trained(tokens).logits)
        assert config_in(out, "adapter_config.json")["auto_mapping"]["base_model_class"] == "LlamaForCausalLM"


def test_an_adapter_names_its_base_even_if_that_has_gone(peft, pretrained, tmp_path):
    base = shutil.copytree(pretrained / "tied", tmp_path / "base")
    run = run_of(tmp_path / "run", adapted(peft, reloaded(base)))
    shutil.rmtree(base)
    [notice] = export(run, str(tmp_path / "out"), adapter=True).notices
    assert config_in(tmp_path / "out", "adapter_config.json")["base_model_name_or_path"] == str(base)
    assert notice == f"no tokenizer was found at {base}; give one with --tokenizer"


def test_an_adapter_holds_a_weight_of_the_base_that_was_trained(peft, pretrained, tmp_path):
    model = adapted(peft, reloaded(pretrained / "tied"), target_modules=["v_proj"])
    model.base_model.model.model.norm.weight.requires_grad_()
    export(run_of(tmp_path / "run", changed(model)), str(tmp_path / "out"), adapter=True)
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("first_release", [False, True])
@pytest.mark.long
def test_an_adapter_from_transformers_own_add_adapter_leaves_both_ways_too(
    peft, pretrained, tmp_path, use_dora, first_release
):
    model = reloaded(pretrained / "tied")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], use_dora=use_dora))
    run, logits = run_of(tmp_path / "run", changed(model), first_release=first_release), model(TOKENS).logits
    export(run, str(tmp_path / "merged"))
    export(run, str(tmp_path / "adapter"), adapter=True)
    alone = peft.PeftModel.from_pretrained(reloaded(pretrained / "tied"), tmp_path / "adapter")
    for again in (alone, reloaded(tmp_path / "merged")):
        torch.testing.assert_close(again(TOKENS).logits, logits)


def test_only_plain_lora_is_merged_without_peft_and_transformers(peft, pretrained, tmp_path, monkeypatch):
    models = [adapted(peft, reloaded(pretrained / "tied"), use_dora=use_dora) for use_dora in (False, True)]
    plain, dora = (run_of(tmp_path / f"run{number}", model) for number, model in enumerate(models))
    with monkeypatch.context() as patch:
        for name in ("peft", "transformers"):
            patch.setitem(sys.modules, name, None)
        export(plain, str(tmp_path / "plain"), dtype="original")
        export(dora, str(tmp_path / "adapter"), adapter=True)
        with pytest.raises(
            CheckpointError, match="needs peft and transformers; install them, or export with --adapter"
        ):
            export(dora, str(tmp_path / "dora"))
    torch.testing.assert_close(reloaded(tmp_path / "plain")(TOKENS).logits, models[0](TOKENS).logits)


def test_what_cannot_be_merged_is_refused(peft, pretrained, tmp_path):
    two = adapted(peft, reloaded(pretrained / "tied"))
    two.add_adapter("other", peft.LoraConfig())
    with pytest.raises(CheckpointError, match=r"only one adapter can be merged.*export with --adapter"):
        export(run_of(tmp_path / "two", two), str(tmp_path / "out"))
    with pytest.raises(CheckpointError, match="the adapter is IA3; export with --adapter"):
        scaled = peft.get_peft_model(reloaded(pretrained / "tied"), peft.IA3Config())
        export(run_of(tmp_path / "scaled", scaled), str(tmp_path / "out"))
