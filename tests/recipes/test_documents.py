"""Packed documents do not attend to each other."""

import itertools
import json

import pytest
import torch
import torch.nn.functional as F

from elastic_fsdp.data import terms
from elastic_fsdp.recipes import gpt, huggingface, llama
from tests.support.token_files import write_megatron

DOCUMENTS = [[3 + (7 * n + k) % 20 for k in range(n)] for n in (5, 1, 9, 3, 20, 2, 6)]
SMALL = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5, "pad_token_id": None}
HEADS = {"num_attention_heads": 2}
GROUPED = HEADS | {"num_key_value_heads": 1, "intermediate_size": 16}
KEEP_APART = {
    "llama": GROUPED,
    "gpt2": HEADS,
    "mistral": GROUPED | {"sliding_window": 4},
    "mixtral": GROUPED | {"num_local_experts": 3},
}


@pytest.fixture(params=["rows", "token files"])
def packed(request, tmp_path):
    folder = tmp_path / "data"
    if request.param == "token files":
        write_megatron(folder / "a", [[document] for document in DOCUMENTS])
    else:
        folder.mkdir()
        (folder / "a.jsonl").write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in DOCUMENTS))
    return {"data": folder, "pack": True, "seq_len": 12}


def batch_of(recipe):
    data = recipe.data()
    return recipe.collate([data[index] for index in range(len(data))])


def token_losses(recipe, model, batch):
    """From the pass that the recipe's own loss makes."""
    outputs = []
    with model.register_forward_hook(lambda _, __, output: outputs.append(getattr(output, "logits", output))):
        total, _ = recipe.loss(model, batch)
    real = batch["targets"] >= 0
    losses = F.cross_entropy(outputs[0][real], batch["targets"][real], reduction="none")
    torch.testing.assert_close(total, losses.sum())
    return losses


def losses_alone(logits_of, count):
    """Each document, or its part within one sequence of 12, in a pass of its own."""
    tokens = torch.tensor([token for document in DOCUMENTS for token in document])
    edges = sorted({*itertools.accumulate(map(len, DOCUMENTS)), *range(0, len(tokens), 12)})
    logits = torch.cat([logits_of(tokens[None, start:stop])[0] for start, stop in itertools.pairwise(edges)])
    return F.cross_entropy(logits[:count], tokens[1 : count + 1], reduction="none")


def family(name, folder, **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, **SMALL, **sizes, bos_token_id=None, eos_token_id=None)
    config.save_pretrained(folder / "model")
    torch.manual_seed(0)
    return folder / "model", transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def test_in_the_gpt_each_token_has_the_loss_of_its_document_alone(packed):
    recipe, open_to_all = gpt(**packed), gpt(isolate_documents=False, **packed)
    model = recipe.model()
    losses = token_losses(recipe, model, batch_of(recipe))
    assert len(losses) >= 36
    torch.testing.assert_close(losses, losses_alone(model, len(losses)))
    assert (token_losses(open_to_all, model, batch_of(open_to_all)) - losses).abs().max() > 0.01


@pytest.mark.parametrize("name", KEEP_APART)
@torch.no_grad()
def test_and_so_in_a_model_of_transformers(name, packed, tmp_path, caplog):
    folder, model = family(name, tmp_path, **KEEP_APART[name])
    recipe = huggingface(model=folder, from_scratch=True, **packed)
    losses = token_losses(recipe, model, batch_of(recipe))
    alone = losses_alone(lambda tokens: model(tokens).logits, len(losses))
    torch.testing.assert_close(losses, alone, rtol=1e-4, atol=1e-4)
    assert "see each other" not in caplog.text


@pytest.mark.parametrize(("name", "sizes"), [("mamba", {}), ("bloom", HEADS)])
def test_a_family_that_cannot_keep_them_apart_is_named(name, sizes, packed, tmp_path, caplog):
    folder, _ = family(name, tmp_path, **sizes)
    huggingface(model=folder, isolate_documents=False, **packed)
    assert "see each other" not in caplog.text
    assert "position_ids" not in batch_of(huggingface(model=folder, **packed))
    assert f"this {name} model does not keep documents apart" in caplog.text


def test_flex_attention_reaches_the_model_or_is_refused(tmp_path):
    write_megatron(tmp_path / "data" / "a", [[document] for document in DOCUMENTS])
    options = {"data": tmp_path / "data", "seq_len": 12, "flex_attention": True}
    model = huggingface(model=family("llama", tmp_path, **GROUPED)[0], **options).model()
    assert model.config._attn_implementation == "flex_attention"
    with pytest.raises(ValueError, match="a bloom has no --flex-attention"):
        huggingface(model=family("bloom", tmp_path, **HEADS)[0], **options)


@pytest.mark.long
@torch.no_grad()
def test_flex_attention_keeps_them_apart_too(tmp_path):
    write_megatron(tmp_path / "data" / "a", [[document] for document in DOCUMENTS])
    folder, stock = family("llama", tmp_path, head_dim=16, **GROUPED)
    recipe = huggingface(model=folder, data=tmp_path / "data", seq_len=12, flex_attention=True)
    model = recipe.model().to_empty(device="cpu")
    model.initialize_weights()
    model.load_state_dict(stock.state_dict())
    losses = token_losses(recipe, model, batch_of(recipe))
    torch.testing.assert_close(losses, losses_alone(lambda ids: stock(ids).logits, 36), rtol=1e-4, atol=1e-4)


def test_the_cost_of_a_large_mask_is_said(tmp_path, caplog):
    pytest.importorskip("transformers")
    write_megatron(tmp_path / "a", [[[1] * 8193]])
    llama(data=tmp_path, vocab_size=2, layers=1, width=4, heads=1, seq_len=8192)
    assert "a dense mask of 128.0 MiB" in caplog.text


def test_a_run_of_the_first_edition_gets_no_positions(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "ab"}\n{"text": "cde"}\n')
    recipe = gpt(data=tmp_path, pack=True)
    with terms.under(terms.Terms(terms.FIRST_EDITION)):
        assert batch_of(recipe).keys() == {"input_ids", "targets"}
    assert batch_of(recipe)["position_ids"].tolist() == [[0, 1, 2, 0, 1, 2]]
