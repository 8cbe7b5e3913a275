"""Every name in 420819b's docs/reference.md, used as a program of that time would use it.

It is written out on purpose, and not derived from the code or the docs. Add to it, but change nothing in it.
"""

import json
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import elastic_fsdp.checkpoint
import elastic_fsdp.data
from elastic_fsdp import Config, ElasticTrainer, ParquetDataset, Recipe, Result, errors, load_full
from elastic_fsdp.checkpoint import (
    ShardReader,
    ShardWriter,
    get_model_state,
    get_optimizer_state,
    load_state,
    set_model_state,
    set_optimizer_state,
)
from elastic_fsdp.data import JsonLinesDataset, TextDataset
from elastic_fsdp.flags import parse
from elastic_fsdp.observe import Event
from elastic_fsdp.recipes import gpt, huggingface
from tests.release.internals import tool
from tests.release.recipes import mlp
from tests.release.recording import FIXTURES, stored_tensors
from tests.release.stored import StoredRun
from tests.support.cluster import offline_ray
from tests.support.ranks import run_ranks
from tests.support.recipes import SENTENCES, save_tiny_llama

# Name: the default, the flag with another value, and that value.
SETTINGS = {
    "global_batch": (32, "--global-batch 48", 48),
    "micro_batch": (4, "--micro-batch 6", 6),
    "seed": (0, "--seed 7", 7),
    "shuffle": (True, "--no-shuffle", False),
    "max_grad_norm": (None, "--max-grad-norm 1.5", 1.5),
    "max_loss_spike": (None, "--max-loss-spike 2.5", 2.5),
    "eval_every": (None, "--eval-every 11", 11),
    "precision": ("fp32", "--precision bf16", "bf16"),
    "device": ("auto", "--device cuda", "cuda"),
    "exact": (None, "--exact", True),
    "shard_size": (None, "--shard-size 2", 2),
    "activation_checkpointing": (False, "--activation-checkpointing", True),
    "compile": (False, "--compile", True),
    "cpu_offload": (False, "--cpu-offload", True),
    "loaders": (1, "--loaders 0", 0),
    "workers": (1, "--workers 2:8", (2, 8)),
    "worker_multiple": (1, "--worker-multiple 4", 4),
    "resources": ({}, "--resources CPU=2 disk=0.5", {"CPU": 2.0, "disk": 0.5}),
    "node_labels": ({}, "--node-labels market=spot", {"market": "spot"}),
    "standby": (True, "--no-standby", False),
    "snapshot_every": (None, "--snapshot-every 0", 0),
    "hang_timeout": (None, "--hang-timeout 90.5", 90.5),
    "checkpoint_every": ("10m", "--checkpoint-every 90s", "90s"),
    "keep": (3, "--keep 5", 5),
    "keep_every": (None, "--keep-every 100", 100),
    "keep_best": (None, "--keep-best max:accuracy", "max:accuracy"),
    "allow_changes": (
        (),
        "--allow-changes model data seed hyperparameters",
        ("model", "data", "seed", "hyperparameters"),
    ),
    "init_from": (None, "--init-from /runs/older", "/runs/older"),
    "init_optimizer": (False, "--init-optimizer", True),
    "trust_pickles": (False, "--trust-pickles", True),
}
SWITCHES = {
    "shuffle": ("--shuffle", "--no-shuffle"),
    "exact": ("--exact", "--no-exact"),
    "activation_checkpointing": ("--activation-checkpointing", "--no-activation-checkpointing"),
    "compile": ("--compile", "--no-compile"),
    "cpu_offload": ("--cpu-offload", "--no-cpu-offload"),
    "standby": ("--standby", "--no-standby"),
    "init_optimizer": ("--init-optimizer", "--no-init-optimizer"),
    "trust_pickles": ("--trust-pickles", "--no-trust-pickles"),
}
ERRORS = {
    "ElasticError": ([Exception], 1),
    "ConfigError": ([errors.ElasticError, ValueError], 2),
    "RecipeError": ([errors.ElasticError], 1),
    "DataError": ([errors.ElasticError], 1),
    "StorageError": ([errors.ElasticError], 1),
    "StorageUnavailable": ([errors.StorageError], 1),
    "ObjectMissing": ([errors.StorageError], 1),
    "CheckpointError": ([errors.ElasticError], 1),
    "CheckpointDamaged": ([errors.CheckpointError], 1),
    "ResumeMismatch": ([errors.CheckpointError], 1),
    "TrainingFailed": ([errors.ElasticError], 1),
    "Stopped": ([errors.ElasticError], 3),
    "TakenOver": ([errors.ElasticError], 4),
}


def parsed(flags):
    return parse(shlex.split(f"--run /runs/a --steps 9 {flags}"))


def train_command(monkeypatch, flags):
    """The exit status of `python -m elastic_fsdp.train`, run in this process."""
    monkeypatch.setattr(sys, "argv", ["train", *shlex.split(flags)])
    monkeypatch.delitem(sys.modules, "elastic_fsdp.train", raising=False)
    with pytest.raises(SystemExit) as ended:
        runpy.run_module("elastic_fsdp.train", run_name="__main__")
    return ended.value.code


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def test_config_has_its_defaults_is_frozen_and_refuses_unknown_names():
    defaults = {"run": "/runs/a", "steps": 9} | {name: default for name, (default, _, _) in SETTINGS.items()}
    for config in (Config(run="/runs/a", steps=9), Config(**defaults), parsed("")[1]):
        assert {name: getattr(config, name) for name in defaults} == defaults
    with pytest.raises((ValueError, AttributeError)):
        config.steps = 10
    for wrong in ({"run": "/runs/a"}, {"steps": 9}, defaults | {"stepz": 9}):
        with pytest.raises((ValueError, TypeError)):
            Config(**wrong)


def test_each_setting_is_a_keyword_a_flag_and_a_key_in_a_file(tmp_path):
    values = {"run": "/runs/a", "steps": 9} | {name: value for name, (_, _, value) in SETTINGS.items()}
    (tmp_path / "run.json").write_text(json.dumps(values))
    from_flags = parsed(" ".join(flag for _, flag, _ in SETTINGS.values()))[1]
    for config in (Config(**values), from_flags, parse(["--config", str(tmp_path / "run.json")])[1]):
        assert {name: getattr(config, name) for name in values} == values


def test_the_other_forms_of_the_flags(tmp_path):
    for side, value in enumerate((True, False)):
        config = parsed(" ".join(["--init-from /runs/older", *(flags[side] for flags in SWITCHES.values())]))[1]
        assert {name: getattr(config, name) for name in SWITCHES} == dict.fromkeys(SWITCHES, value)
    config = parsed("--workers 3 --checkpoint-every 50 --device cpu --precision fp32 --keep-best loss")[1]
    assert (config.workers, config.checkpoint_every, config.device, config.keep_best) == (3, 50, "cpu", "loss")
    for name, text in (("run.yaml", "seed: 3\nkeep: 4\n"), ("run.toml", "seed = 3\nkeep = 4\n")):
        (tmp_path / name).write_text(text)
        config = parsed(f"--config {tmp_path / name} --keep 5 --checkpoint-every 2h")[1]
        assert (config.seed, config.keep, config.checkpoint_every) == (3, 5, "2h")


def test_the_train_command_helps_refuses_and_finishes(tmp_path, monkeypatch, capsys):
    for flag in ("-h", "--help"):
        assert train_command(monkeypatch, flag) == 0
        assert "--global-batch" in capsys.readouterr().out
    assert train_command(monkeypatch, "--steps 1") == 2
    stored = StoredRun("gpt", tmp_path)
    flags = f"--run {stored.run} --steps 4 --data {stored.data} --pack --seq-len 12 --layers 1 --width 8 --heads 2"
    assert train_command(monkeypatch, f"{flags} --seed 5") == 0
    assert train_command(monkeypatch, f"{flags} --seed 6") == 1


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_has_its_bases_and_its_exit_status(name, tmp_path, monkeypatch, capsys):
    bases, status = ERRORS[name]
    assert all(issubclass(getattr(errors, name), base) for base in bases)
    file = tmp_path / "failing.py"
    file.write_text(f"from elastic_fsdp.errors import {name}\ndef recipe(why: str):\n    raise {name}(why)\n")
    assert train_command(monkeypatch, f"--run /runs/a --steps 1 --recipe {file}:recipe --why told-to") == status
    assert "told-to" in capsys.readouterr().err


def test_recipe_has_its_fields():
    required = {"model": mlp, "optimizer": torch.optim.SGD, "data": list, "loss": sum}
    optional = {"scheduler": min, "eval_data": tuple, "collate": torch.stack, "blocks": iter, "extras": vars}
    for given, rest in ((required, dict.fromkeys(optional)), (required | optional, {})):
        recipe = Recipe(**given)
        assert {name: getattr(recipe, name) for name in required | optional} == given | rest


@pytest.mark.ray
def test_a_trainer_stops_and_then_takes_a_stored_run_on(tmp_path):
    stored, events = StoredRun("rolled-back", tmp_path), []

    def resume(recipe, config):
        def on_event(event):
            events.append(event)
            if event.kind == "start" and not any(earlier.kind == "end" for earlier in events):
                assert trainer.stop() is None

        trainer = ElasticTrainer(recipe, config, on_event=on_event)
        with pytest.raises(errors.Stopped):
            trainer.fit()
        result = trainer.fit()
        metrics = [event.data["metrics"] for event in events if event.kind == "step"]
        assert isinstance(result, Result)
        assert (result.step, load_full(result.checkpoint)["step"]) == (31, 31)
        assert all(result.metrics[name] == metrics[-1][name] for name in ("loss", "grad_norm", "lr"))
        assert ElasticTrainer(recipe=recipe, config=config).fit().checkpoint == result.checkpoint
        return metrics, stored_tensors(result.checkpoint)

    began = time.time()
    with offline_ray():
        recording = stored.go_on(resume, workers=1)
    assert all(isinstance(event, Event) and isinstance(event.message, str) and event.time > began for event in events)
    assert [event.data["outcome"] for event in events if event.kind == "end"] == ["stopped", "finished"]
    stored.assert_same_samples(recording)
    stored.assert_same_bits(recording)


def test_result_and_event_have_their_fields_in_order():
    result = Result(3, {"loss": 0.5}, "/runs/a/c")
    assert result == Result(step=3, metrics={"loss": 0.5}, checkpoint="/runs/a/c")
    assert (result.step, result.metrics, result.checkpoint) == (3, {"loss": 0.5}, "/runs/a/c")
    event = Event("step", 1.5, "hello", {"step": 3})
    assert event == Event(kind="step", time=1.5, message="hello", data={"step": 3})
    assert (event.kind, event.time, event.message, event.data) == ("step", 1.5, "hello", {"step": 3})
    assert Event("step", 1.5) == Event("step", 1.5, "", {})


def test_the_datasets(tmp_path):
    rows = [{"x": [0.5, 1.5], "y": 3, "text": "one"}, {"x": [2.5, 3.5], "y": 4, "text": "two"}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    write_json_lines(tmp_path / "a.jsonl", rows)
    for kind, suffix in ((ParquetDataset, "parquet"), (JsonLinesDataset, "jsonl")):
        path = str(tmp_path / f"a.{suffix}")
        row = kind(path)[1]
        assert row.pop("text") == "two"
        torch.testing.assert_close(row, {"x": torch.tensor([2.5, 3.5]), "y": torch.tensor(4)})
        assert kind(f"{tmp_path}/*.{suffix}", ["text"])[0] == {"text": "one"}
        names = kind(path=[path], columns=["text", "y"], transform=sorted, memory=268435456)
        assert (len(names), names[0]) == (2, ["text", "y"])
        assert len(kind(path, None, transform=None)) == 2
    (tmp_path / "a.txt").write_text("one\n\ntwo\n")
    lines = TextDataset(str(tmp_path / "a.txt"))
    assert (len(lines), lines[1]) == (2, {"text": "two"})
    assert TextDataset(path=tmp_path / "a.txt", transform=list, memory=268435456)[0] == ["text"]
    assert elastic_fsdp.data.ParquetDataset is ParquetDataset


def test_load_full():
    run = str(FIXTURES / "adamw" / "run")
    state = load_full(run)
    assert [each["step"] for each in (state, load_full(run, 3), load_full(run=run, step=None))] == [6, 3, 6]
    assert elastic_fsdp.checkpoint.load_full(run, step=3)["step"] == 3
    (optimizer,) = state["optimizer"]
    assert state["model"]["0.weight"].shape == optimizer["state"]["0.weight"]["exp_avg"].shape == (7, 4)
    assert optimizer["param_groups"][0]["params"] == ["0.weight", "5.weight"]


def test_the_state_helpers():
    run = str(FIXTURES / "parquet" / "run")

    def fresh():
        model = fully_shard(mlp(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        return model, torch.optim.Adam(model.parameters())

    def assert_loaded(model, optimizer):
        stored = load_full(run)
        torch.testing.assert_close(get_model_state(model, full=True), stored["model"], rtol=0, atol=0)
        found = get_optimizer_state(model, optimizer, full=True)
        torch.testing.assert_close(found["state"], stored["optimizer"][0]["state"], rtol=0, atol=0)
        assert found["param_groups"][0]["lr"] == 0.02

    def use():
        model, optimizer = fresh()
        assert load_state(run, model) is None
        assert get_optimizer_state(model, optimizer)["state"] == {}
        load_state(run, model, optimizer)
        assert_loaded(model, optimizer)

        weights, moments = get_model_state(model), get_optimizer_state(model, optimizer)
        assert isinstance(weights["0.weight"], DTensor)
        assert isinstance(moments["state"]["0.weight"]["exp_avg"], DTensor)
        model, optimizer = fresh()
        assert set_model_state(model, weights) is None
        assert set_optimizer_state(model, optimizer, moments) is None
        assert_loaded(model, optimizer)

        model, optimizer = fresh()
        load_state(uri=run, model=model, optimizer=[optimizer], trust_pickles=False)
        weights = get_model_state(model=model, full=False, cpu_offload=False)
        moments = get_optimizer_state(model=model, optimizer=[optimizer], full=True, cpu_offload=True)
        assert isinstance(moments, list)
        model, optimizer = fresh()
        set_model_state(model=model, state=weights)
        set_optimizer_state(model=model, optimizer=[optimizer], state=moments)
        assert_loaded(model, optimizer)
        with pytest.raises(errors.ResumeMismatch):
            set_model_state(nn.Linear(4, 7), weights)

    run_ranks(2, use)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_writer_and_the_reader_for_dcp(tmp_path):
    uri = str(tmp_path / "checkpoint")

    def read(reader, dtype):
        state = {"w": torch.zeros(3, dtype=dtype)}
        dcp.load(state, storage_reader=reader)
        return state["w"].tolist()

    dcp.save({"w": torch.ones(3)}, storage_writer=ShardWriter(uri=uri, overwrite=False))
    dcp.async_save({"w": torch.arange(3.0)}, storage_writer=ShardWriter(uri)).result()
    with pytest.raises((errors.CheckpointError, dcp.CheckpointException)):
        dcp.save({"w": torch.ones(3)}, storage_writer=ShardWriter(uri, overwrite=False))
    assert read(ShardReader(uri), torch.float32) == [0, 1, 2]
    assert read(ShardReader(uri=uri, cast=True), torch.float64) == [0, 1, 2]
    with pytest.raises((errors.CheckpointError, dcp.CheckpointException)):
        read(ShardReader(uri), torch.float64)


def optimization(recipe):
    """The peak learning rate, the weight decay of the matrices, and the rate's factor in the first 13 steps."""
    optimizer = recipe.optimizer(nn.Linear(2, 2))
    group, scheduler, rates = optimizer.param_groups[0], recipe.scheduler(optimizer), []
    for _ in range(13):
        rates.append(group["lr"])
        optimizer.step()
        scheduler.step()
    return max(rates), group["weight_decay"], [round(rate / max(rates), 2) for rate in rates]


RISES_IN_10 = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1, 1]
RISES_IN_2_AND_FALLS_BY_4 = [0.5, 1, 1, 0.55, *[0.1] * 9]


@pytest.fixture
def corpus(tmp_path):
    return write_json_lines(tmp_path / "corpus.jsonl", [{"text": "the owl", "body": s} for s in SENTENCES * 60])


def gpt_facts(recipe):
    model = recipe.model()
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return {
        "seq_len, width": shapes["positions.weight"],
        "heads in each layer": [shape[0] for name, shape in shapes.items() if name.endswith(".sharpness")],
        "dropout": {module.p for module in model.modules() if isinstance(module, nn.Dropout)},
        "first sample": bytes(recipe.data()[0].tolist()),
        "samples": (len(recipe.data()), len(recipe.eval_data())),
        "optimization": optimization(recipe),
    }


def test_gpt_with_its_defaults(corpus):
    spelled_out = gpt(
        data=corpus,
        eval_data=None,
        column=None,
        pack=False,
        holdout=64,
        seq_len=64,
        layers=2,
        width=128,
        heads=4,
        dropout=0.0,
        lr=0.002,
        weight_decay=0.1,
        warmup_steps=10,
        decay_steps=None,
    )
    for recipe in (gpt(data=corpus), spelled_out, parsed(f"--data {corpus} --no-pack")[0]):
        assert gpt_facts(recipe) == {
            "seq_len, width": (64, 128),
            "heads in each layer": [4, 4],
            "dropout": {0.0},
            "first sample": b"the owl\n",
            "samples": (1556, 64),
            "optimization": (0.002, 0.1, RISES_IN_10),
        }
    for recipe in (gpt(), gpt(data=None), parsed("")[0]):
        assert (len(recipe.data()[0]), len(recipe.eval_data())) == (65, 64)


def test_gpt_with_every_argument_and_flag(corpus):
    shape = {"seq_len": 24, "layers": 3, "width": 10, "heads": 5, "dropout": 0.5}
    rates = {"lr": 0.25, "weight_decay": 0.5, "warmup_steps": 2, "decay_steps": 4}
    flags = f"""--data {corpus} --column body --pack --holdout 7 --seq-len 24 --layers 3 --width 10 --heads 5
        --dropout 0.5 --lr 0.25 --weight-decay 0.5 --warmup-steps 2 --decay-steps 4"""
    called = gpt(data=corpus, column="body", pack=True, holdout=7, **shape, **rates)
    for recipe in (called, parsed(flags)[0], parsed(f"--recipe elastic_fsdp.recipes:gpt {flags}")[0]):
        assert gpt_facts(recipe) == {
            "seq_len, width": (24, 10),
            "heads in each layer": [5, 5, 5],
            "dropout": {0.5},
            "first sample": b"the cat sees the fish\nthe",
            "samples": (1681, 7),
            "optimization": (0.25, 0.5, RISES_IN_2_AND_FALLS_BY_4),
        }
    for recipe in (gpt(data=corpus, eval_data=corpus), parsed(f"--data {corpus} --eval-data {corpus}")[0]):
        assert (len(recipe.data()), len(recipe.eval_data())) == (1620, 1620)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    pytest.importorskip("transformers")
    return save_tiny_llama(tmp_path_factory.mktemp("llama"))


def test_huggingface_with_its_defaults_and_with_every_argument_and_flag(llama, corpus):
    def facts(recipe):
        assert type(recipe.model()).__name__ == "LlamaForCausalLM"
        return len(recipe.data()[0]), len(recipe.data()), len(recipe.eval_data()), optimization(recipe)

    given, flags = {"model": llama, "data": corpus}, f"--model {llama} --data {corpus}"
    samples = {"eval_data": None, "column": None, "pack": False, "holdout": 64, "seq_len": None}
    rates = {"lr": 2e-05, "weight_decay": 0.0, "warmup_steps": 10, "decay_steps": None}
    for recipe in (huggingface(**given), huggingface(**given, **samples, **rates), parsed(f"{flags} --no-pack")[0]):
        assert facts(recipe) == (3, 1556, 64, (2e-05, 0.0, RISES_IN_10))

    # The model has 32 positions.
    with_evaluation = f"--recipe elastic_fsdp.recipes:huggingface {flags} --eval-data {corpus} --pack"
    for recipe in (huggingface(**given, eval_data=corpus, pack=True), parsed(with_evaluation)[0]):
        assert facts(recipe)[:3] == (33, 152, 152)

    samples = {"column": "body", "pack": True, "holdout": 7, "seq_len": 20}
    rates = {"lr": 0.25, "weight_decay": 0.5, "warmup_steps": 2, "decay_steps": 4}
    flags += " --column body --pack --holdout 7 --seq-len 20"
    flags += " --lr 0.25 --weight-decay 0.5 --warmup-steps 2 --decay-steps 4"
    for recipe in (huggingface(**given, **samples, **rates), parsed(flags)[0]):
        assert facts(recipe) == (21, 533, 7, (0.25, 0.5, RISES_IN_2_AND_FALLS_BY_4))


@pytest.fixture
def run(tmp_path):
    """A finished run with checkpoints at steps 3 and 6."""
    return StoredRun("adamw", tmp_path).run


@pytest.fixture
def command(capsys):
    """Runs `elastic-fsdp`, checks its exit status, and returns what it printed."""

    def run_command(line, status=0):
        capsys.readouterr()
        assert tool(*shlex.split(line)) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in line else out

    return run_command


def test_the_installed_command_lists_a_run(run):
    listing = subprocess.check_output([Path(sys.executable).with_name("elastic-fsdp"), "ls", "--json", run])
    assert [checkpoint["step"] for checkpoint in json.loads(listing)["checkpoints"]] == [3, 6]


def test_status_report_ls_and_stop(run, command, tmp_path):
    assert "finished" in command(f"status {run}")
    assert command(f"status --json {run}").items() >= {"state": "finished", "step": 6, "steps": 6}.items()
    command(f"report --output {tmp_path}/page.html {run}")
    assert "</html>" in (tmp_path / "page.html").read_text()
    listing = command(f"ls {run}")
    assert [checkpoint.name in listing for checkpoint in run.glob("checkpoints/*")] == [True, True]
    command(f"stop {run}")
    command(f"stop --wait 1.5 {run}")
    assert command(f"status --json {run}")["state"] == "finished"


def test_rewind_and_gc(run, command):
    command(f"rewind --step 3 {run}")
    assert load_full(run)["step"] == 3
    command(f"rewind --step 6 --force {run}")
    assert load_full(run)["step"] == 6
    older = min(run.glob("checkpoints/*"))
    command(f"gc {run}")
    assert list(command(f"gc --json --dry-run --remove 3 {run}")["removed"]) == [f"checkpoints/{older.name}"]
    assert (older / "manifest.json").exists()
    command(f"gc --force --remove 3 {run}")
    assert not (older / "manifest.json").exists()


def test_verify_and_repair(run, command):
    command(f"verify {run}")
    max(run.glob("log/*.json")).write_text("torn")
    command(f"verify {run}", status=1)
    command(f"repair {run}")
    assert load_full(run)["step"] == 6
    min(run.glob("checkpoints/*/*.distcp")).write_text("torn")
    command(f"verify --step 6 {run}")
    assert any(finding["fault"] for finding in command(f"verify --json --step 3 {run}", status=1)["findings"])


def test_export(run, command, tmp_path):
    command(f"export --step 3 --optimizer {run} {tmp_path}/all.pt")
    exported = torch.load(tmp_path / "all.pt")
    assert (exported["step"], len(exported["optimizer"])) == (3, 1)
    weight = load_full(run)["model"]["0.weight"]
    names = {torch.float32: "float32 fp32", torch.bfloat16: "bfloat16 bf16", torch.float16: "float16 fp16"}
    for dtype, spellings in names.items():
        for name in spellings.split():
            command(f"export --dtype {name} {run} {tmp_path}/{name}.safetensors")
            found = load_file(tmp_path / f"{name}.safetensors")["0.weight"]
            torch.testing.assert_close(found, weight.to(dtype), rtol=0, atol=0)
    (tmp_path / "words").mkdir()
    (tmp_path / "words" / "tokenizer.json").write_text("{}")
    command(f"export --adapter --tokenizer {tmp_path}/words {FIXTURES}/lora/run {tmp_path}/adapter")
    written = {file.name for file in (tmp_path / "adapter").iterdir()}
    assert written >= {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"}
