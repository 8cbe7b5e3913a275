"""Exports to a store, and exports that are interrupted."""

import os
import signal
import uuid

import pytest
import torch

from elastic_fsdp.checkpoint.export import folder
from elastic_fsdp.checkpoint.export.output import Output
from elastic_fsdp.checkpoint.export.weights import export
from elastic_fsdp.errors import CheckpointDamaged, ConfigError, StorageError
from elastic_fsdp.storage import Storage, new_object
from tests.support import runs
from tests.support.exports import reloaded, run_of
from tests.support.proxy import proxied


@pytest.fixture(params=["local", "s3", "fsspec"])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket") + "/models"
    return str(tmp_path / "models") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def run(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "SHARD_BYTES", 8000)
    return run_of(tmp_path / "run", reloaded(pretrained / "untied"))


@pytest.mark.parametrize(
    "name", ["a", *(pytest.param(name, marks=pytest.mark.long) for name in ("a.safetensors", "a.pt"))]
)
def test_every_store_gets_the_same_bytes_and_only_once(run, place, tmp_path, name):
    export(run, str(tmp_path / "here" / name))
    Output(f"{place}/{name}").check_free()
    assert export(run, f"{place}/{name}").written
    assert not export(run, f"{place}/{name}", exist_ok=True).written
    with pytest.raises(ConfigError, match="holds this very export already"):
        export(run, f"{place}/{name}")
    with pytest.raises(ConfigError, match="never overwrites; choose another name"):
        export(run, f"{place}/{name}", dtype=torch.bfloat16, exist_ok=True)
    assert runs.contents(place) == runs.contents(tmp_path / "here") and not Storage(place).uploads()


@pytest.mark.long
def test_an_export_is_completed_unless_other_files_are_there(run, place):
    export(run, place)
    storage, whole = Storage(place), runs.contents(place)
    storage.put("README.md", [b"mine"])
    assert not export(run, place, exist_ok=True).written
    storage.delete(["config.json", max(name for name in whole if name.endswith(".safetensors"))])
    with pytest.raises(ConfigError, match=r"other contents \(README.md\)"):
        export(run, place)
    storage.delete(["README.md"])
    assert export(run, place).written and runs.contents(place) == whole


def test_a_failure_leaves_no_part_of_a_file(place, tmp_path):
    log = runs.claim(tmp_path / "run")
    runs.flip_a_bit(log.storage, runs.save(log, 10))
    with pytest.raises(CheckpointDamaged):
        export(log.storage.uri, place)
    assert not Storage(place).list() and not Storage(place).uploads()


def test_a_file_that_appears_meanwhile_is_kept(place):
    def content(write):
        Storage(place).put("a.pt", [b"theirs"])
        write(b"ours")

    with pytest.raises(ConfigError, match="never overwrites"):
        Output(f"{place}/a.pt").write({"a.pt": content})
    assert runs.contents(place) == {"a.pt": b"theirs"}


@pytest.mark.long
def test_an_interrupted_upload_has_no_config_and_is_not_repeated(run, bucket, s3_server, begin_upload, monkeypatch):
    out = Storage(f"{bucket}/out")
    with proxied(s3_server, monkeypatch) as proxy:
        proxy.inject("denied", when=lambda request: "generation_config.json" in request.path)
        with pytest.raises(StorageError, match="denied"):
            export(run, out.uri)
        before = out.stats()
        assert "model.safetensors.index.json" in before and "config.json" not in before
        begin_upload("out/config.json")  # As a kill leaves it.
        proxy.requests.clear()
        export(run, out.uri)
        sent = [request.path.partition("?")[0] for request in proxy.requests if request.method == "PUT"]
        assert not out.uploads()
    assert [path.rpartition("/")[2] for path in sent] == ["generation_config.json", "config.json"]


@pytest.mark.long
def test_a_large_file_goes_in_parts_through_faults(bucket, s3_server, tmp_path, monkeypatch):
    monkeypatch.setattr(new_object, "PART_BYTES", 5 << 20)
    log = runs.claim(tmp_path / "run")
    runs.save(log, 1, {("model", f"w{n}"): torch.arange(2.0**20) + n for n in range(3)})
    export(log.storage.uri, str(tmp_path / "a.safetensors"))
    with proxied(s3_server, monkeypatch) as proxy:
        proxy.inject("reset", when=lambda request: "partNumber=2" in request.path)
        proxy.inject("lost_reply", when=lambda request: request.method == "POST" and "uploadId" in request.path)
        export(log.storage.uri, f"{bucket}/a.safetensors")
        assert Storage(bucket).get("a.safetensors") == (tmp_path / "a.safetensors").read_bytes()
    assert max(request.uploaded for request in proxy.requests) <= 5 << 20
    assert {request.fault for request in proxy.requests} == {None, "reset", "lost_reply"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("exists", [False, True])
def test_what_a_killed_export_has_left_on_the_disk_is_removed(tmp_path, exists):
    out = tmp_path / "out"
    if exists:
        out.mkdir()
    if not (child := os.fork()):
        Output(str(out)).write({"a": lambda write: os.kill(os.getpid(), signal.SIGKILL)})
    os.waitpid(child, 0)
    assert list(tmp_path.rglob("*.partial"))
    Output(str(out)).check_free()
    Output(str(out)).write({"a": lambda write: write(b"whole")})
    assert sorted(tmp_path.rglob("*")) == [out, out / "a"]
