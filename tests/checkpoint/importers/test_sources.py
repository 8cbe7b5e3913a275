"""Every kind of source, as the real tools write it."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from elastic_fsdp.checkpoint import ShardWriter
from elastic_fsdp.checkpoint.importers import detect, open_source
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage import Storage
from tests.support import foreign, runs
from tests.support.ranks import run_ranks

KINDS = [
    "state_dict",
    "training",
    "legacy",
    "module",
    "safetensors",
    "safetensors_folder",
    "safetensors_index",
    "dcp",
    "dcp_flat",
    "dcp_fsdp1",
    "lightning",
    "lightning_sharded",
    "run",
    "checkpoint",
    "shard_writer",
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources ünd spaces")
    model, optimizer = foreign.trained()
    log = runs.claim(root / "run")
    runs.save(log, 1, runs.model_state(foreign.make_model()))
    decoy = {("extras", "model", "embed.weight"): torch.zeros(7, 5)}
    commit = runs.save(log, 2, runs.model_state(model, optimizer) | decoy)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.save(state, storage_writer=ShardWriter(str(root / "own")), no_dist=True)
    own = {"run": root / "run", "checkpoint": root / "run" / commit.directory, "shard_writer": root / "own"}
    return foreign.write_all(root) | {name: str(path) for name, path in own.items()}


def opened(location, **options):
    model = foreign.make_model()
    groups = [[[name for name, _ in model.named_parameters()]]]
    return open_source(location, model.state_dict(), groups, **options)


def expected_state(name):
    model, optimizer = foreign.trained()
    state = runs.model_state(model, None if name in foreign.WEIGHTS_ONLY else optimizer)
    return {key: value.detach() for key, value in state.items() if isinstance(value, torch.Tensor)}


def check_whole(name, location, **options):
    source, expected = opened(location, **options), expected_state(name)
    assert {key: entry for key, entry in source.entries.items() if entry} == {
        key: (tuple(value.shape), value.dtype) for key, value in expected.items()
    }
    torch.testing.assert_close(source.read(expected), expected, rtol=0, atol=1e-6)
    if name in foreign.WEIGHTS_ONLY:
        assert "there is none" in source.optimizer_problem
    else:
        (group,) = source.read([("optimizer", 0, "param_groups")])["optimizer", 0, "param_groups"]
        assert group["params"] == [name for name, _ in foreign.make_model().named_parameters()]
        assert source.optimizer_problem == "" and group.get("lr", 0.01) == 0.01


def location_of(sources, name):
    return sources.get(name) or pytest.skip("lightning is not installed")


@pytest.mark.parametrize("name", KINDS)
def test_the_kind_is_detected_and_the_state_is_what_was_saved(sources, name):
    check_whole(name, location_of(sources, name))


@pytest.mark.parametrize("name", ["training", "module", "dcp", "lightning", "lightning_sharded"])
def test_trusting_the_pickles_gives_the_same_state(sources, name):
    check_whole(name, location_of(sources, name), trust=True)


def test_every_kind_loads_from_s3(sources, bucket):
    root, storage = Path(sources["dcp"]).parent, Storage(bucket)
    for path in root.rglob("*"):
        if path.is_file():
            storage.put(str(path.relative_to(root)), [path.read_bytes()])
    for name, location in sources.items():
        check_whole(name, location.replace(str(root), bucket))
    check_whole("training", f"{bucket}/training.pt", trust=True)
    with pytest.raises(CheckpointError, match="there is nothing there"):
        open_source(f"{bucket}/mistyped")


def load_sharded(sources):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for name, location in sources.items():
        source, expected = opened(location), expected_state(name)
        for axis, dtype in ((0, torch.float32), (1, torch.float64)):
            placed = {
                key: distribute_tensor(
                    value.to(dtype), mesh, [Shard(axis) if value.ndim > axis else Replicate()], src_data_rank=None
                )
                for key, value in expected.items()
            }
            targets = {key: torch.zeros_like(value) for key, value in placed.items()}
            source.read_into(targets)
            for key, target in targets.items():
                torch.testing.assert_close(target.to_local(), placed[key].to_local(), rtol=0, atol=1e-6, msg=name)
    return len(sources)


@pytest.mark.parametrize("world", [2, 3])
def test_every_kind_loads_into_shards(sources, world):
    assert run_ranks(world, load_sharded, sources) == [len(sources)] * world


def test_a_runs_source_stays_on_one_checkpoint(sources):
    assert open_source(sources["run"]).uri == sources["checkpoint"]


def test_an_index_file_stands_for_its_directory(sources):
    check_whole("safetensors_index", f"{sources['safetensors_index']}/model.safetensors.index.json")
    check_whole("dcp", f"{sources['dcp']}/.metadata")


@pytest.mark.parametrize(
    ("name", "file", "change", "message"),
    [
        ("dcp", "__1_0.distcp", "remove", "__1_0.distcp.*is not in the directory"),
        ("dcp", "__1_0.distcp", "cut", "__1_0.distcp is cut short"),
        ("dcp", ".metadata", "remove", "has shards but no .metadata"),
        ("dcp", ".metadata", "cut", ".metadata is damaged"),
        ("safetensors_index", "model-00002-of-00004.safetensors", "remove", "00004.safetensors is missing"),
        ("safetensors_index", "model.safetensors.index.json", "cut", "is not an index"),
        ("safetensors_folder", "model.safetensors", "cut", "model.safetensors is cut short"),
    ],
)
def test_an_incomplete_copy_is_named_when_it_is_opened(sources, tmp_path, name, file, change, message):
    copy = Path(shutil.copytree(sources[name], tmp_path / "copy"))
    if change == "remove":
        (copy / file).unlink()
    else:
        (copy / file).write_bytes((copy / file).read_bytes()[:-20])
    with pytest.raises(CheckpointError, match=f"cannot load from {copy}: .*{message}"):
        open_source(copy)


def test_a_folder_of_checkpoints_gets_suggestions(sources, tmp_path):
    shutil.copytree(sources["dcp"], tmp_path / "step-100")
    with pytest.raises(CheckpointError, match="name one of those in it, such as step-100"):
        open_source(tmp_path)


def test_a_rank_that_sees_a_newer_commit_takes_rank_0s(tmp_path, monkeypatch):
    log = runs.claim(tmp_path)
    older, _ = (runs.save(log, step, {("model", "w"): torch.full((1,), step)}) for step in (1, 2))
    monkeypatch.setattr(detect, "all_gather_object", lambda uri: [f"{tmp_path}/{older.directory}", uri])
    source = detect.open_together(tmp_path, ["w"], trust=False)
    assert source.read([("model", "w")])["model", "w"].item() == 1
