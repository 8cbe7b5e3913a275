import json
import os
import re
import shlex
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from elastic_fsdp.checkpoint.export import export, folder, tensors
from elastic_fsdp.checkpoint.importers import open_source
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.cli import main
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, ConfigError
from elastic_fsdp.flags import parse
from tests.support import foreign, runs
from tests.support.exports import TOKENS, changed, reloaded, run_of, state_of


def tied_net():
    model = foreign.make_model()
    model.blocks[1].weight = model.blocks[0].weight
    model.register_buffer("count", torch.tensor(2**40 + 1))
    model.register_buffer("mask", torch.tensor([True, False, True]))
    model.register_buffer("nothing", torch.zeros(0, 2))
    return model


@pytest.mark.parametrize(("out", "file"), [("a.safetensors", "a.safetensors"), ("a", "a/model.safetensors")])
def test_safetensors_of_any_model_load_strictly(location, tmp_path, out, file):
    model = tied_net()
    assert export(run_of(location, model), str(tmp_path / "new" / out)).step == 5
    torch.testing.assert_close(load_file(tmp_path / "new" / file), model.state_dict(), rtol=0, atol=0)
    assert os.listdir(tmp_path / "new") == [out]


@pytest.mark.parametrize("out", ["a.safetensors", "a.pt"])
def test_dtype_converts_only_floating_point_weights(tmp_path, out):
    model = tied_net()
    assert main(["export", run_of(tmp_path / "run", model), str(tmp_path / out), "--dtype", "bf16"]) == 0
    loaded = torch.load(tmp_path / out)["model"] if out == "a.pt" else load_file(tmp_path / out)
    torch.testing.assert_close(loaded, model.bfloat16().state_dict(), rtol=0, atol=0)
    assert (loaded["blocks.0.weight"] is loaded["blocks.1.weight"]) == (out == "a.pt")


def test_a_torch_file_holds_the_optimizer_on_request(tmp_path):
    model, optimizer = foreign.trained()
    run = run_of(tmp_path / "run", model, optimizer)
    export(run, str(tmp_path / "a.pt"))
    export(run, str(tmp_path / "b.pt"), optimizer=True)
    assert torch.load(tmp_path / "a.pt").keys() == {"model", "step"}
    saved = torch.load(tmp_path / "b.pt")["optimizer"][0]["state"]["head.bias"]
    torch.testing.assert_close(saved, optimizer.state[model.head.bias])


def test_a_step_can_be_chosen(tmp_path):
    log = runs.claim(tmp_path / "run")
    runs.save(log, 10), runs.save(log, 20)
    assert main(["export", log.storage.uri, str(tmp_path / "a.safetensors"), "--step", "10"]) == 0
    assert load_file(tmp_path / "a.safetensors")["weight"].equal(runs.weights_at(10))


def test_safetensors_are_written_a_batch_at_a_time(tmp_path, monkeypatch):
    log = runs.claim(tmp_path / "run")
    runs.save(log, 1, {("model", f"w{n}"): torch.full((250,), float(n)) for n in range(20)})
    monkeypatch.setattr(tensors, "BATCH_BYTES", 2000)
    read, seen, alive = Checkpoint.read, [], []

    def watched(self, keys):
        values = read(self, keys)
        seen.extend(weakref.ref(value) for value in values.values() if isinstance(value, torch.Tensor))
        alive.append(sum(reference() is not None for reference in seen))
        return values

    monkeypatch.setattr(Checkpoint, "read", watched)
    export(log.storage.uri, str(tmp_path / "a.safetensors"))
    assert len(seen) == 20 and max(alive) == 2


@pytest.mark.parametrize("out", ["a.pt", "a.safetensors", "a"])
def test_nothing_is_overwritten(tmp_path, out):
    run = run_of(tmp_path / "run", foreign.make_model())
    precious = tmp_path / out if "." in out else tmp_path / out / "thesis.tex"
    precious.parent.mkdir(exist_ok=True)
    precious.write_text("precious")
    with pytest.raises(ConfigError, match="never overwrites"):
        export(run, str(tmp_path / out))
    assert precious.read_text() == "precious"


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    run = run_of(tmp_path / "run", foreign.make_model())
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    export(run, ".")
    assert os.listdir(".") == ["model.safetensors"]


@pytest.mark.parametrize("out", ["a.pt", "a.safetensors", "a"])
def test_a_failed_export_leaves_nothing(tmp_path, out):
    log = runs.claim(tmp_path / "run")
    runs.flip_a_bit(log.storage, runs.save(log, 10))
    with pytest.raises(CheckpointDamaged, match="step 10 is damaged"):
        export(log.storage.uri, str(tmp_path / out))
    runs.save(log, 100_000)
    with pytest.raises(CheckpointError, match=r"weight has values too large for torch.float16"):
        export(log.storage.uri, str(tmp_path / out), dtype=torch.float16)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a", {"optimizer": True}, "ends in .pt"),
        ("a", {"adapter": True}, "did not train a peft adapter"),
        ("a", {"tokenizer": "./nowhere"}, "there is no tokenizer at ./nowhere"),
        ("a.pt", {"tokenizer": "x"}, "need a folder"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, monkeypatch, out, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match=message):
        export(run_of(tmp_path / "run", foreign.make_model()), out, **options)
    assert os.listdir() == ["run"]


@pytest.mark.parametrize(("name", "shard_bytes"), [("tied", 10**9), ("untied", 4000)])
def test_from_pretrained_gives_the_same_logits(transformers, pretrained, tmp_path, monkeypatch, name, shard_bytes):
    monkeypatch.setattr(folder, "SHARD_BYTES", shard_bytes)
    model, out = changed(reloaded(pretrained / name)), tmp_path / "out"
    model.generation_config.max_new_tokens = 7
    assert export(run_of(tmp_path / "run", model), str(out)).notices == []
    again = reloaded(out)
    assert again(TOKENS).logits.equal(model(TOKENS).logits) and again.generation_config.max_new_tokens == 7
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == (name == "tied")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer("a b c b")["input_ids"] == TOKENS[0].tolist() and tokenizer.chat_template == "hi"
    if name == "tied":
        assert load_file(out / "model.safetensors").keys() == load_file(pretrained / "tied/model.safetensors").keys()
    else:
        assert len(set(json.loads((out / "model.safetensors.index.json").read_text())["weight_map"].values())) > 2


def test_the_config_follows_the_dtype_and_a_lost_tokenizer_is_mentioned(transformers, pretrained, tmp_path):
    model = reloaded(pretrained / "tied")
    model.name_or_path = str(tmp_path / "gone")
    run = run_of(tmp_path / "run", model)
    assert "--tokenizer" in export(run, str(tmp_path / "a"), dtype=torch.bfloat16).notices[0]
    assert reloaded(tmp_path / "a").dtype == torch.bfloat16
    export(run, str(tmp_path / "a"), dtype=torch.bfloat16, tokenizer=str(pretrained / "tied"))
    assert (tmp_path / "a/tokenizer.json").exists()


def test_the_code_in_the_docs_works(transformers, pretrained, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    model = reloaded(shutil.copytree(pretrained / "tied", "base"))
    optimizer, log = torch.optim.AdamW(model.parameters(), lr=0.1), runs.claim("runs/a")
    for step in (500, 1000):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        runs.save(log, step, state_of(model, optimizer))
        if step == 500:
            halfway = model.model.norm.weight.detach().clone()
    stored, groups = list(model.state_dict()), [[list(dict(model.named_parameters()))]]
    lora = changed(peft.get_peft_model(reloaded("base"), peft.LoraConfig(target_modules=["v_proj"])))
    run_of("runs/lora", lora)
    pair = torch.nn.ModuleDict({"student": model, "teacher": reloaded("base")})
    runs.save(runs.claim("runs/distilled"), 5, runs.model_state(pair, optimizer) | {("engine",): {}})

    torch.save({"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}, "last.ckpt")
    docs, names = Path(__file__).parents[3] / "docs", {}
    page = "".join((docs / name).read_text(encoding="utf-8") for name in ("import.md", "export.md"))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, names)
        for words in map(shlex.split, code.splitlines() if language == "bash" else []):
            if words[0] == "elastic-fsdp":
                assert main(words[1:]) == 0
            else:  # Training takes a cluster, so its command goes only as far as its source.
                _, config = parse(words[3:])
                assert config.export or open_source(config.init_from, stored, groups).optimizer_problem == ""
    assert names["model"].model.norm.weight.equal(halfway) and names["moments"].any()
    for name in ("merged", "adapted"):
        torch.testing.assert_close(names[name](TOKENS).logits, lora(TOKENS).logits)
