"""The runs that 420819b stored open whole, and go on as they would have with it. Never regenerate them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elastic_fsdp import ElasticTrainer, load_full
from elastic_fsdp.errors import ResumeMismatch
from tests.release.internals import resume_without_ray, tool
from tests.release.recipes import PROGRAMS
from tests.release.recording import FIXTURES, digest, model_and_optimizer, resume_on_ray, stored_tensors
from tests.release.stored import StoredRun
from tests.support.cluster import offline_ray

RUNS = {name: FIXTURES / name / "run" for name in PROGRAMS} | {"format-1": FIXTURES.with_name("format-1") / "run"}


@pytest.fixture(params=PROGRAMS)
def stored(request, tmp_path):
    return StoredRun(request.param, tmp_path)


@pytest.fixture(scope="module", params=PROGRAMS)
def resumed(request, tmp_path_factory):
    """The runs were written on two workers. LoRA gets one, because each takes seconds to import transformers."""
    stored = StoredRun(request.param, tmp_path_factory.mktemp(request.param))
    return stored, stored.go_on(resume_without_ray, workers=1 if stored.name == "lora" else 3)


def printed(capsys, *arguments):
    assert tool(*arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_ls_lists_the_same_checkpoints_and_each_loads_to_the_bit(stored, capsys):
    listed = printed(capsys, "ls", stored.run)["checkpoints"]
    for found, old, bits in zip(listed, stored.expected["checkpoints"], stored.expected["digests"], strict=True):
        uri = f"{stored.run}/checkpoints/{Path(old['uri']).name}"
        assert {key: found[key] for key in old} == old | {"uri": uri}
        assert digest(stored_tensors(uri)) == bits
    assert load_full(stored.run)["step"] == stored.expected["step"]


@pytest.mark.parametrize("name", RUNS)
def test_verify_status_and_report_read_it_and_gc_finds_nothing_to_delete(name, tmp_path, capsys):
    run = RUNS[name]
    findings = printed(capsys, "verify", run)["findings"]
    assert len(findings) > len(list(run.glob("checkpoints/*")))
    assert not any(finding["fault"] for finding in findings)
    assert printed(capsys, "gc", run, "--dry-run")["removed"] == {}
    status = printed(capsys, "status", run)
    assert status["checkpoint"]["step"] == load_full(run)["step"]
    assert status["state"] == ("stopped" if name == "rolled-back" else "finished")
    assert tool("report", run, "--output", tmp_path / "report.html") == 0
    assert "damaged" not in capsys.readouterr().out
    assert "</html>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", RUNS)
def test_stock_dcp_reads_it(name, tmp_path):
    checkpoint = max(RUNS[name].glob("checkpoints/*"))
    dcp_to_torch_save(checkpoint, tmp_path / "stock.pt")
    found = model_and_optimizer(torch.load(tmp_path / "stock.pt"))
    assert digest(found) == digest(stored_tensors(checkpoint))


@pytest.mark.parametrize(("name", "folder"), [*((name, "export") for name in PROGRAMS), ("lora", "adapter")])
def test_export_writes_the_same_folder(name, folder, tmp_path):
    assert tool("export", RUNS[name], tmp_path / folder, *["--adapter"] * (folder == "adapter")) == 0
    files = list((FIXTURES / name / folder).iterdir())
    assert any(file.suffix == ".safetensors" for file in files)
    for old in files:
        new = tmp_path / folder / old.name
        if old.suffix == ".json":
            assert json.loads(new.read_text()).items() >= json.loads(old.read_text()).items()
        else:
            merged = (name, folder) == ("lora", "export")  # Merging multiplies matrices, which rounds.
            torch.testing.assert_close(load_file(new), load_file(old), rtol=0, atol=1e-6 if merged else 0)


def test_export_writes_the_weights_and_the_optimizer_for_torch_load(stored, tmp_path):
    assert tool("export", stored.run, tmp_path / "all.pt", "--optimizer") == 0
    exported = torch.load(tmp_path / "all.pt")
    assert exported["step"] == stored.expected["step"]
    assert digest(model_and_optimizer(exported)) == digest(stored_tensors(stored.run))


def test_a_resume_draws_the_same_samples(resumed):
    stored, recording = resumed
    stored.assert_same_samples(recording)


def test_a_resume_arrives_at_the_same_state_up_to_rounding(resumed):
    stored, recording = resumed
    stored.assert_same_to_rounding(recording)


def test_a_resume_arrives_at_the_same_bits(resumed):
    stored, recording = resumed
    stored.assert_same_bits(recording)


@pytest.mark.parametrize("name", ["adamw", "parquet", "gpt"])
def test_its_fingerprint_still_tells_other_data_of_the_same_length(name, tmp_path):
    stored = StoredRun(name, tmp_path)
    first = min(stored.data.iterdir())
    first.rename(first.with_stem("9"))
    config = stored.program.config(stored.run, stored.expected["step"], workers=1)
    with pytest.raises(ResumeMismatch, match="data"):
        ElasticTrainer(stored.recipe(), config).fit()


@pytest.mark.ray
@pytest.mark.long
def test_a_resume_on_ray_is_the_same_training(stored):
    with offline_ray():
        recording = stored.go_on(resume_on_ray, workers=3)
    assert tool("verify", stored.run) == 0
    stored.assert_same_samples(recording)
    stored.assert_same_bits(recording)
