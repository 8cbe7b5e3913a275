"""A run of a pretrained model that 420819b began goes on with its bits."""

import pytest
import torch

from elastic_fsdp import load_full
from elastic_fsdp.train import main
from tests.support.cluster import ROOT
from tests.support.families import tiny
from tests.support.hub import NAME, TOKEN, client_of, serving
from tests.support.recipes import SENTENCES, save_tiny_llama
from tests.support.release import train_with_release

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

LOADED = """
import dataclasses, peft, transformers
from elastic_fsdp.recipes import huggingface

def lora(model: str, data: str, seq_len: int):
    def build():
        adapter = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), adapter)

    return dataclasses.replace(huggingface(model=model, data=data, seq_len=seq_len), model=build)
"""
RECIPES = {"flags": "", "example": "--recipe {root}/examples/lora.py:lora", "loaded": "--recipe {tmp}/loaded.py:lora"}


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.parametrize("name", RECIPES)
def test_a_run_of_a_model_on_the_hub_goes_on_with_its_bits(tmp_path, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tiny_llama(tmp_path / "llama"))
    tokenizer.save_pretrained(tmp_path / "model")
    tiny("gpt2", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")  # It has dropout.
    (tmp_path / "a.txt").write_text("\n".join(SENTENCES))
    (tmp_path / "loaded.py").write_text(LOADED)
    run, branch = str(tmp_path / "run"), str(tmp_path / "branch")
    flags = [word.format(root=ROOT, tmp=tmp_path) for word in RECIPES[name].split()]
    flags += f"--model {NAME} --seq-len 12 --global-batch 2 --device cpu --keep-every 2".split()
    flags += ["--data", str(tmp_path / "a.txt"), "--run", run, "--steps", "4"]
    with serving() as hub:
        hub.push(tmp_path / "model")
        login = {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        train_with_release(tmp_path / "release", flags, **login)
        with client_of(hub.endpoint, tmp_path / "home"):
            assert main([*flags, "--in-process", "--run", branch, "--branch-from", run, "--branch-step", "2"]) == 0
            torch.testing.assert_close(load_full(branch)["model"], load_full(run)["model"], rtol=0, atol=0)
            assert main([*flags, "--in-process", "--steps", "5", "--export", str(tmp_path / "out")]) == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gpt2"
