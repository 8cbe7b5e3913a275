"""Runs whose checkpoints share their frozen weights, and the tools on them."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from elastic_fsdp import Config, ElasticTrainer, load_full
from elastic_fsdp.checkpoint import ShardReader, load_state
from elastic_fsdp.checkpoint.format import checksums
from elastic_fsdp.checkpoint.io import fetch, writer
from elastic_fsdp.checkpoint.run.attempts import list_attempts, new_directory
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.checkpoint.run.records import FrozenWeights
from elastic_fsdp.cli import main
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError, TakenOver
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.frozen import choice
from tests.support import adapted, runs, workload
from tests.support.in_process import fit, of_kind

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
NAME = "blocks.1.1.base.weight"
SETTINGS = {"global_batch": 2, "checkpoint_every": 1, "keep": 9}
S3_IS_LONG = pytest.mark.parametrize("location", ["local", pytest.param("s3", marks=pytest.mark.long)], indirect=True)


def train(run, steps, recipe=None, **settings):
    return fit(str(run), recipe or adapted.recipe(), steps=steps, **(SETTINGS | settings))


def commits(run):
    return RunLog(Storage(run)).commits


def stored_frozen(run):
    return [name for name in list_attempts(Storage(run)) if "frozen" in name]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert list(found) == list(expected)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The same training with every checkpoint complete in itself."""
    run = tmp_path_factory.mktemp("whole")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "MIN_BYTES", 2**60)
        train(run, 4)
    assert not stored_frozen(run)
    return run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    train(run := tmp_path_factory.mktemp("shared"), 3)
    return run


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def tool(capsys, *arguments):
    status = main(list(map(str, arguments)))
    return status, "".join(capsys.readouterr())


def flip_a_bit(run):
    path = max((Path(run) / commits(run)[0].frozen.directory).iterdir(), key=os.path.getsize)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return path


def read_by(reader, expected):
    state = {"model": {name: torch.zeros_like(value) for name, value in expected.items()}}
    dcp.load(state, **reader)
    assert_same(state["model"], expected)


@S3_IS_LONG
def test_a_further_checkpoint_adds_little_also_in_a_new_job_and_any_reader_loads_it(location, whole):
    train(location, 2)
    train(location, 4)
    expected = load_full(whole)
    attempts = list_attempts(Storage(location))
    assert len(stored_frozen(location)) == 1
    assert len(attempts) == 5
    for commit in commits(location):
        assert sum(attempts[commit.directory].values()) <= 1.5 * adapted.trainable_bytes(expected)
        assert_same(load_full(location, commit.step)["model"], load_full(whole, commit.step)["model"])
    last = f"{location}/{commits(location)[-1].directory}"
    read_by({"storage_reader": ShardReader(last)}, expected["model"])
    read_by({"checkpoint_id": last}, expected["model"])


@pytest.mark.long
def test_a_copied_run_is_read_by_stock_dcp_and_the_importers_also_through_a_link(run, whole, tmp_path):
    expected, last = load_full(whole, 3)["model"], run / commits(run)[-1].directory
    (link := tmp_path / "latest").symlink_to(last)
    dcp_to_torch_save(link, tmp_path / "all.pt")
    assert_same(torch.load(tmp_path / "all.pt", weights_only=False)["model"], expected)
    for source in (run, link):
        load_state(source, model := adapted.recipe().model())
        assert_same(model.state_dict(), expected)
    assert main(["export", str(run), str(tmp_path / "weights.pt")]) == 0
    assert_same(torch.load(tmp_path / "weights.pt")["model"], expected)
    train(tmp_path / "new", 1, init_from=str(run), seed=5)
    assert load_full(tmp_path / "new")["model"][NAME].equal(expected[NAME])


@S3_IS_LONG
def test_many_frozen_chunks_are_listed_for_stock_dcp_only_in_the_result_of_fit(location, monkeypatch, capsys):
    monkeypatch.setattr(writer, "BYTES_PER_CHUNK", 2**20)
    train(location, 2)
    assert [Storage(location).exists(f"{commit.directory}/.metadata") for commit in commits(location)] == [False, True]
    first, expected = f"{location}/{commits(location)[0].directory}", load_full(location, 1)["model"]
    read_by({"storage_reader": ShardReader(first)}, expected)

    # As after a stop: the run is at `steps`, but that save did not know that it would be the last.
    assert tool(capsys, "rewind", location, "--step", 1)[0] == 0
    config = Config(run=location, steps=1, in_process=True, device="cpu", **(workload.SETTINGS | SETTINGS))
    assert ElasticTrainer(adapted.recipe(), config).fit().checkpoint == first
    read_by({"checkpoint_id": first}, expected)
    assert tool(capsys, "verify", location)[0] == 0


def test_a_checkpoint_that_was_copied_alone_names_what_it_lacks(run, tmp_path):
    commit = commits(run)[-1]
    with pytest.raises(CheckpointDamaged, match=f"put the run's {commit.frozen.directory} beside it"):
        load_full(shutil.copytree(run / commit.directory, tmp_path / "alone"))


@pytest.mark.parametrize("name", ["..", "../other/checkpoints/frozen-00000001-a", "frozen-00000001-a/../..", "/etc", 7])
def test_a_manifest_can_name_no_frozen_weights_but_those_beside_it(run, name):
    path = run / commits(run)[-1].directory / "manifest.json"
    document = json.loads(path.read_bytes())
    document["frozen"][0] = name
    del document["checksum"]
    rest = json.dumps(document).encode()[1:]
    path.write_bytes(b'{"checksum":"%s",%s' % (checksums.checksum([rest]).encode(), rest))
    with pytest.raises(CheckpointDamaged, match="is malformed"):
        load_full(path.parent)


def test_ls_shows_them_once_and_verify_reads_them_once_and_blames_every_checkpoint(run, capsys, monkeypatch):
    frozen, read, verify = commits(run)[0].frozen, [], fetch.Fetcher.verify
    assert f"MiB of frozen weights in {frozen.directory}, for step 1, 2, 3" in tool(capsys, "ls", run)[1]
    monkeypatch.setattr(
        fetch.Fetcher, "verify", lambda me, objects, tell: read.extend(objects) or verify(me, objects, tell)
    )
    assert tool(capsys, "verify", run)[0] == 0
    assert sum(stored.size for stored in read) == frozen.nbytes + sum(commit.nbytes for commit in commits(run))

    path = flip_a_bit(run)
    status, output = tool(capsys, "verify", run)
    assert (status, output.count(f"which it shares with other checkpoints, are damaged: {path}")) == (1, 3)
    with pytest.raises(CheckpointDamaged, match="the frozen weights"):
        load_full(run)
    path.unlink()
    assert "the frozen weights" in tool(capsys, "rewind", run, "--step", 1)[1]
    with pytest.raises(CheckpointDamaged, match=r"(?s)no good checkpoint.*step 1: the frozen weights"):
        train(run, 4)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda run: flip_a_bit(run).unlink()], ids=["changed", "removed"])
@pytest.mark.long
def test_a_running_job_stores_damaged_ones_afresh(tmp_path, whole, damage):
    def wait_and_damage(model, step):
        if step == 3:  # The save of step 2 has begun, so that of step 1 is committed.
            damage(tmp_path)

    events = train(tmp_path, 4, adapted.recipe(wait_and_damage))
    assert sum("stored afresh" in event.message for event in events) == 1
    assert_same(load_full(tmp_path)["model"], load_full(whole)["model"])


def test_a_resume_that_meets_the_damage_passes_over_all_that_share_it_at_once(run):
    flip_a_bit(run)
    events = []
    with pytest.raises(CheckpointDamaged, match="no good checkpoint left"):
        train(run, 4, on_event=lambda event, _: events.append(event))
    assert [commit.step for commit in RunLog(Storage(run)).damaged] == [1, 2, 3]
    assert sum(event.data.get("action") == "start" for event in events) == 2  # The second finds nothing to restore.


@pytest.mark.long
def test_an_evaluation_alone_gives_what_it_does_for_a_whole_checkpoint(run, whole):
    recipe = replace(adapted.recipe(), eval_data=lambda: torch.utils.data.Subset(workload.Counting(), range(4)))
    settings = {"in_process": True, "device": "cpu", "steps": 4, "global_batch": 2, "micro_batch": 2}
    shared, alone = (ElasticTrainer(recipe, Config(run=each, **settings)).evaluate(3).metrics for each in (run, whole))
    assert shared["eval/loss"] == alone["eval/loss"]


def test_changed_weights_are_stored_and_retention_takes_the_old_ones_with_their_last_checkpoint(run):
    def double(model, _):
        model.get_parameter(NAME).data.mul_(2)

    def recipe():
        model = adapted.recipe().model()
        model.register_load_state_dict_post_hook(double)
        return model

    [old], before = stored_frozen(run), load_full(run)["model"][NAME]
    train(run, 4, replace(adapted.recipe(), model=recipe), keep=2)
    assert load_full(run)["model"][NAME].equal(2 * before)
    assert load_full(run, 3)["model"][NAME].equal(before)
    train(run, 5, keep=2)
    assert old not in stored_frozen(run) and len(stored_frozen(run)) == 1


def test_gc_takes_only_those_that_no_checkpoint_needs(run, capsys):
    [used] = stored_frozen(run)
    abandoned = shutil.copytree(run / used, run / new_directory(9, frozen=True))
    assert tool(capsys, "gc", run, "--force", "--remove", 1, "--remove", 2)[0] == 0
    assert stored_frozen(run) == [used]

    log = runs.claim(run)
    in_flight = FrozenWeights(new_directory(4, frozen=True), "", 0)
    shutil.copytree(run / used, run / in_flight.directory)
    runs.save(log, 4)
    output = tool(capsys, "gc", run, "--remove", 3)[1]
    assert f"removed {used}" in output and f"left {in_flight.directory}" in output
    assert not abandoned.exists() and stored_frozen(run) == [in_flight.directory]
    tool(capsys, "gc", run, "--force")
    with pytest.raises(CheckpointError, match=f"{in_flight.directory} was discarded"):
        log.commit(**runs.published(log.storage, 5), frozen=in_flight)


def test_a_driver_neither_discards_those_in_use_nor_retires_any_once_it_is_fenced(run):
    [used], old = stored_frozen(run), runs.claim(run)
    old.discard(used)
    earlier = old.commits
    runs.save(old, 4)
    runs.claim(run).rewind(earlier[-1])
    with pytest.raises(TakenOver):
        old.retire(earlier)
    assert load_full(run)["step"] == 3


def test_a_run_goes_on_after_the_loss_of_its_log_and_a_rewind(run, whole, capsys):
    [used] = stored_frozen(run)
    shutil.rmtree(run / "log")
    (run / "summary.json").unlink()
    status, output = tool(capsys, "repair", run)
    assert status == 0 and "left out" not in output
    for command in (["gc", run, "--force"], ["rewind", run, "--step", 2]):
        assert tool(capsys, *command)[0] == 0
    assert of_kind(train(run, 4), "checkpoint") == [3, 4]
    assert stored_frozen(run) == [used]
    assert_same(load_full(run)["model"], load_full(whole)["model"])


@S3_IS_LONG
def test_a_branch_has_its_own_and_outlives_the_first_run(run, location, whole):
    def remove_the_first(event, _):
        if event.kind == "start":
            shutil.rmtree(run)

    train(location, 4, on_event=remove_the_first, branch_from=str(run), branch_step=2)
    assert not run.exists() and len(stored_frozen(location)) == 1
    assert_same(load_full(location)["model"], load_full(whole)["model"])
    read_by({"checkpoint_id": f"{location}/{commits(location)[0].directory}"}, load_full(whole, 2)["model"])


def test_a_run_of_version_1_goes_on_in_version_2(whole, tmp_path, capsys):
    run = shutil.copytree(whole, tmp_path / "run")
    assert tool(capsys, "rewind", run, "--step", 2)[0] == 0
    train(run, 4)
    versions = [json.loads((run / each.directory / "manifest.json").read_text())["version"] for each in commits(run)]
    assert versions == [1, 1, 2, 2]
    assert_same(load_full(run)["model"], load_full(whole)["model"])
    assert tool(capsys, "verify", run)[0] == 0
