"""Ranged reads, restricted pickles, and files that are not what they seem."""

import argparse
import dataclasses
import datetime
import gzip
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from elastic_fsdp.checkpoint.importers import lazy_tensors, open_source
from elastic_fsdp.checkpoint.importers.safetensors_file import DTYPES
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Storage
from tests.support.ranks import run_ranks


def weights(source):
    return {key[1]: value for key, value in source.read(key for key in source.entries if key[0] == "model").items()}


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Settings:
    def __init__(self):
        self.depth = 3


@pytest.mark.parametrize("block", [16, 100, 2**20])
def test_views_and_unusual_layouts_read_as_torch_reads_them(tmp_path, monkeypatch, block):
    monkeypatch.setattr(lazy_tensors, "_BLOCK_BYTES", block)
    base = torch.arange(360.0).reshape(4, 5, 3, 6)
    marked = torch.ones(2)
    marked.note = "an attribute"
    state = {
        "transposed": base[0, :, 0].T,
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "strided": base[1:, ::2, :, 3],
        "expanded": torch.arange(3.0).expand(40, 3),
        "scalar": torch.tensor(3),
        "empty": torch.zeros(0, 4),
        "parameter": torch.nn.Parameter(base[2].clone()),
        "marked": marked,
    }
    torch.save(state, tmp_path / "views.pt")
    torch.testing.assert_close(weights(open_source(tmp_path / "views.pt")), state, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "save"), [("all.pt", torch.save), ("all.safetensors", save_file)])
def test_every_dtype_keeps_its_bytes(tmp_path, name, save):
    state = {code: torch.arange(6).reshape(2, 3).to(dtype) for code, dtype in DTYPES.items()}
    save(state, tmp_path / name)
    for code, value in weights(open_source(tmp_path / name)).items():
        assert value.dtype == DTYPES[code] and torch.equal(value.view(torch.uint8), state.pop(code).view(torch.uint8))
    assert not state


def measure_reads(locations):
    sizes, original = [], Storage.read_into
    Storage.read_into = lambda self, name, start, out: (sizes.append(len(out)), original(self, name, start, out))
    lazy_tensors._BLOCK_BYTES = 2**16
    target = distribute_tensor(torch.zeros(1000, 256), init_device_mesh("cpu", (2,)), [Shard(0)])
    for location in locations:
        sizes.clear()
        open_source(location).read_into({("model", "w"): target})
        assert target.full_tensor().equal(torch.arange(256_000.0).reshape(1000, 256))
        assert sum(sizes) < 1.05 * target.to_local().nbytes and max(sizes) <= 2**16, location
        target.zero_()


def test_a_rank_fetches_only_its_rows_and_a_block_at_a_time(tmp_path):
    state = {"w": torch.arange(256_000.0).reshape(1000, 256), "other": torch.zeros(100_000)}
    torch.save(state, tmp_path / "a.pt")
    save_file(state, tmp_path / "b.safetensors")
    dcp.save(state, checkpoint_id=tmp_path / "c", no_dist=True)
    run_ranks(2, measure_reads, sorted(tmp_path.iterdir()))


def saved_metadata(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)
    return dcp.FileSystemReader(path).read_metadata()


@pytest.mark.parametrize("form", ["zip", "legacy", "dcp"])
def test_a_pickle_that_calls_a_function_runs_only_when_trusted(tmp_path, form):
    marker, path, state = tmp_path / "ran", tmp_path / "source", {"model": {"w": torch.ones(2)}}
    if form == "dcp":
        metadata = saved_metadata(state, path)
        metadata.storage_meta = MakesDirectory(marker)
        (path / ".metadata").write_bytes(pickle.dumps(metadata))
    else:
        torch.save(state | {"hook": MakesDirectory(marker)}, path, _use_new_zipfile_serialization=form == "zip")
    with pytest.raises(CheckpointError, match=r"restricted loader.*trust_pickles"):
        open_source(path)
    assert not marker.exists()
    assert weights(open_source(path, trust=True))["w"].tolist() == [1, 1]
    assert marker.exists()


@pytest.mark.parametrize("protocol", [2, 4])
def test_objects_beside_the_weights_need_no_trust(tmp_path, protocol):
    beside = [Settings(), Settings, argparse.Namespace(a=Path("b")), np.arange(3), datetime.date.today(), {1}, b"x"]
    groups = [{"params": ["w"], "lr": np.float64(0.25)}]
    state = {"model": {"w": torch.ones(2)}, "beside": beside, "optimizer": {"state": {}, "param_groups": groups}}
    torch.save(state, tmp_path / "a.pt", pickle_protocol=protocol)
    source = open_source(tmp_path / "a.pt")
    assert weights(source)["w"].tolist() == [1, 1]
    assert list(source.read([("optimizer", 0, "param_groups")]).values()) == [[{"params": ["w"], "lr": 0.25}]]


@pytest.mark.parametrize(
    "data",
    [b"\x80\x02]r" + (2**23).to_bytes(4, "little") + b".", b"\x80\x05\x96" + (2**26).to_bytes(8, "little") + b"."],
)
def test_a_number_in_a_damaged_pickle_allocates_nothing(tmp_path, data):
    (tmp_path / ".metadata").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="is damaged"):
            open_source(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


class Attributes(dict):
    pass


class CausalModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.model, self.lm_head = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.nn.Linear(2, 3)


def test_a_whole_module_keeps_what_lies_beside_its_submodule_called_model(tmp_path):
    torch.save(model := CausalModel(), tmp_path / "a.pt")
    torch.testing.assert_close(weights(open_source(tmp_path / "a.pt")), dict(model.state_dict()))


def test_the_model_goes_before_its_average_whatever_kind_of_dict_holds_it(tmp_path):
    torch.save(Attributes(model=Attributes(w=torch.ones(2)), ema={"w": torch.zeros(2)}), tmp_path / "a.pt")
    source = open_source(tmp_path / "a.pt")
    assert weights(source)["w"].tolist() == [1, 1]
    assert source.notices == [f"{source.uri}: took the weights at model, not those at ema"]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_are_refused(tmp_path, dtype):
    save_file({"w": torch.ones(2).to(dtype), "w_scale": torch.ones(1)}, tmp_path / "a.safetensors")
    with pytest.raises(CheckpointError, match="w is quantized"):
        open_source(tmp_path).read_into({("model", "w"): torch.nn.Parameter(torch.zeros(2))})


def test_a_numbered_file_that_is_missing_is_named_without_an_index(tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "model-00001-of-00002.safetensors")
    with pytest.raises(CheckpointError, match=r"model-00002-of-00002\.safetensors is missing"):
        open_source(tmp_path)
    save_file({"b": torch.ones(2)}, tmp_path / "model-00002-of-00002.safetensors")
    assert weights(open_source(tmp_path)).keys() == {"a", "b"}


def test_a_stand_in_never_reaches_the_model(tmp_path):
    torch.save({"w": torch.ones(2), "layer._extra_state": {"settings": Settings()}}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"Settings.*trust_pickles"):
        open_source(tmp_path / "a.pt")
    assert weights(open_source(tmp_path / "a.pt", trust=True))["layer._extra_state"]["settings"].depth == 3


def test_dcp_metadata_cannot_point_outside_its_directory(tmp_path):
    metadata = saved_metadata({"w": torch.ones(2)}, tmp_path / "a")
    (tmp_path / "a/__0_0.distcp").rename(tmp_path / "outside.distcp")
    for place in metadata.storage_data.values():
        place.relative_path = "../outside.distcp"
    (tmp_path / "a/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="is not in the directory"):
        open_source(tmp_path / "a")


def test_a_dcp_tensor_with_a_chunk_missing_is_not_half_loaded(tmp_path):
    metadata = saved_metadata({"w": torch.ones(2)}, tmp_path)
    metadata.state_dict_metadata["w"].size = torch.Size([4])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="chunks of w do not cover it"):
        weights(open_source(tmp_path))


def test_dcp_chunks_whose_overlap_makes_up_for_a_gap_are_refused(tmp_path):
    metadata = saved_metadata({"w": torch.ones(2)}, tmp_path)
    [(index, place)] = metadata.storage_data.items()
    metadata.storage_data[dataclasses.replace(index, offset=torch.Size([1]))] = place
    metadata.state_dict_metadata["w"].chunks.append(dcp.ChunkStorageMetadata(torch.Size([1]), torch.Size([2])))
    metadata.state_dict_metadata["w"].size = torch.Size([4])
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(CheckpointError, match="chunks of w do not cover it"):
        weights(open_source(tmp_path))


def test_a_file_that_was_zipped_again_still_loads(tmp_path):
    torch.save({"w": torch.ones(200)}, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert weights(open_source(tmp_path / "b.pt"))["w"].sum() == 200


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (b"<!DOCTYPE html>", "a web page"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_described(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=message):
        open_source(tmp_path)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_tensor_is_filled_after_the_work_queued_on_it(tmp_path):
    save_file({"w": torch.full((2048, 2048), 3.0, dtype=torch.bfloat16)}, tmp_path / "a.safetensors")
    with torch.cuda.stream(torch.cuda.Stream()):
        target = torch.randn(2048, 2048, device="cuda").matrix_power(16)
        open_source(tmp_path / "a.safetensors").read_into({("model", "w"): target})
        assert target.eq(3).all()


def test_a_wrong_shape_is_refused_by_name(tmp_path):
    torch.save({"w": torch.ones(2, 3)}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match=r"model.w has the shape \[2, 3\], but one of shape \[3, 2\]"):
        open_source(tmp_path / "a.pt").read_into({("model", "w"): torch.zeros(3, 2)})


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    root, state = tmp_path_factory.mktemp("samples"), {"a": torch.ones(2, 3), "b": torch.zeros(2)}
    torch.save(state, root / "a.pt")
    save_file(state, root / "a.safetensors")
    dcp.save(state, checkpoint_id=root / "dcp", no_dist=True)
    return root


@settings(max_examples=300)
@given(
    name=st.sampled_from(["a.pt", "a.safetensors", "dcp/.metadata", "dcp/__0_0.distcp"]),
    at=st.integers(0, 4000),
    byte=st.integers(0, 255),
)
def test_a_changed_byte_gives_tensors_or_our_own_error(samples, name, at, byte):
    original = (samples / name).read_bytes()
    at %= len(original)
    (samples / name).write_bytes(original[:at] + bytes([byte]) + original[at + 1 :])
    try:
        source = open_source(samples / name.partition("/")[0])
        targets = {("model", "a"): torch.empty(2, 3), ("model", "b"): torch.empty(2)}
        source.read_into(targets)
    except CheckpointError as error:
        assert str(error).startswith("cannot load from")
    finally:
        (samples / name).write_bytes(original)
