"""Tiny models of many families come through save_pretrained, a resized run at rate 0 and an export as they were."""

import json
from functools import cache, partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from elastic_fsdp.cli import main
from elastic_fsdp.recipes import huggingface
from tests.support.engines import Leg, recipe, run_legs
from tests.support.families import rewritten, scrambled, tiny, with_legacy_names

IDS = torch.randint(3, 60, (12, 8), generator=torch.Generator().manual_seed(0))
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 4}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{part}_head_dim": 8 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
CAUSAL = {
    **{
        family: {}
        for family in (
            *("mixtral", "gpt_neox", "qwen3_moe", "qwen2_moe", "deepseek_v3", "olmoe", "granitemoe"),
            *("gpt_oss", "phimoe", "glm4_moe", "ernie4_5_moe", "minimax_m2", "gemma", "gemma2", "gemma3_text"),
            *("llama", "mistral", "qwen2", "qwen3", "phi", "phi3", "olmo2", "granite", "cohere", "starcoder2"),
            *("gpt2", "gpt_bigcode", "opt", "bloom", "falcon", "stablelm", "smollm3", "mamba"),
        )
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], **MAMBA},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "qwen3_next": LINEAR,
    "gemma3": {"mm_tokens_per_image": 4},
}


def text(ids):
    return {"input_ids": ids}


def images(ids):
    return {"pixel_values": torch.arange(3 * 16 * 16).mul(ids[:, :1]).sin().view(-1, 3, 16, 16)}


def speech(ids):
    return {"input_features": images(ids)["pixel_values"].view(-1, 48, 16), "decoder_input_ids": ids}


OTHERS = {  # The class, the inputs, and what differs from the usual tiny configuration.
    "bert": ("AutoModelForMaskedLM", text, {}),
    "vit": ("AutoModelForImageClassification", images, {}),
    "roberta": ("AutoModelForSequenceClassification", text, {}),
    "modernbert": ("AutoModelForMaskedLM", text, {}),
    "nomic_bert": ("AutoModel", text, {}),
    "jina_embeddings_v3": ("AutoModel", text, {}),
    "t5": ("AutoModelForSeq2SeqLM", lambda ids: text(ids) | {"decoder_input_ids": ids}, {}),
    "bart": ("AutoModelForSeq2SeqLM", text, {}),
    "whisper": ("AutoModelForSpeechSeq2Seq", speech, {"num_mel_bins": 48, "max_source_positions": 8}),
    "clip": ("AutoModel", lambda ids: text(ids) | images(ids), {}),
    "siglip": ("AutoModel", lambda ids: text(ids) | images(ids), {}),
    "dinov2": ("AutoModel", images, {"use_swiglu_ffn": True}),
    "deit": ("AutoModel", images, {}),
    "beit": ("AutoModel", images, {}),
}
FAMILIES = [*CAUSAL, *OTHERS]
BATCHES = [FAMILIES[first : first + 5] for first in range(0, len(FAMILIES), 5)]  # Each shares its processes.


def build(family):
    auto, _, changes = OTHERS.get(family) or ("AutoModelForCausalLM", text, CAUSAL[family])
    return tiny(family, auto, **changes)


def outputs(family, model, ids):
    return model(**(OTHERS[family][1] if family in OTHERS else text)(ids))[0]


def as_published(tensors):
    """Gemma 3's own files have a prefix that save_pretrained keeps, but does not make."""
    return {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in tensors.items()}


def legs(family, directory):
    folder = directory / family
    scrambled(build(family)).save_pretrained(folder)
    if family == "bert":
        with_legacy_names(folder)
    if family == "gemma3":
        rewritten(folder, as_published)
    settings = {"global_batch": 6}
    if family in CAUSAL:
        program = huggingface(model=str(folder), data=str(directory / "data.jsonl"), lr=0, holdout=0)
    else:
        settings["init_from"] = str(folder)
        program = recipe(
            model=partial(build, family),
            data=lambda: list(IDS),
            loss=lambda model, ids: outputs(family, model, ids).square().mean(),
            optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0),
        )
    return [Leg(program, stop, settings) for stop in (1, 2)]


def trained(directory, families):
    rows = [json.dumps({"input_ids": row}) + "\n" for row in IDS.tolist()]
    (directory / "data.jsonl").write_text("".join(rows))
    return directory, run_legs(directory, (2, 3), {family: legs(family, directory) for family in families})


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return cache(lambda number: trained(tmp_path_factory.mktemp("families"), BATCHES[number]))


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_the_export_is_the_original(launch, family, tmp_path):
    directory, outcomes = launch(next(number for number, batch in enumerate(BATCHES) if family in batch))
    assert all(outcome.checkpoint and outcome.steps for outcome in outcomes[family])
    assert not outcomes[family][0].said("missing there")
    assert main(["export", outcomes[family][-1].directory, str(tmp_path / "out")]) == 0

    folders = (tmp_path / "out", directory / family)
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in folders), rtol=0, atol=0)
    auto = getattr(transformers, OTHERS[family][0] if family in OTHERS else "AutoModelForCausalLM")
    exported, original = (outputs(family, auto.from_pretrained(folder), IDS[:2]) for folder in folders)
    assert exported.equal(original) and original.std() > 0
