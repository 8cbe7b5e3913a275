"""Runs that hold a given model, and models of transformers that are loaded from an export."""

import json

import torch

from elastic_fsdp.checkpoint.export.description import describe_export, note_original
from tests.support import runs

TOKENS = torch.tensor([[1, 2, 3, 2]])


def state_of(model, optimizer=None, *, first_release=False):
    state = runs.model_state(model, optimizer)
    if description := describe_export(model):
        if first_release:
            adapter = description["peft"] and {key: description["peft"][key] for key in ("name", "config", "layers")}
            description = {key: description[key] for key in ("config", "generation_config", "name_or_path")}
            description["peft"] = adapter
        else:
            note_original(description, None, (), trust=False)
        state["export", "hf"] = description
    return state


def run_of(location, model, optimizer=None, **options):
    runs.save(runs.claim(location), 5, state_of(model, optimizer, **options))
    return str(location)


def changed(model):
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def reloaded(folder, **options):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text(encoding="utf-8"))
