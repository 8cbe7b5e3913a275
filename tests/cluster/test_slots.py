"""Slots and snapshots on a real cluster, without Ray Train."""

import os
import pickle
import time
from unittest import mock

import pytest
import ray
import torch

from elastic_fsdp import Config
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.cluster.actors.ray_slots import RaySlots, drain_deadlines
from elastic_fsdp.cluster.driver.capacity import Capacity
from elastic_fsdp.cluster.driver.slot_pool import SlotPool
from elastic_fsdp.cluster.driver.snapshot_tracker import SnapshotTracker
from elastic_fsdp.cluster.interfaces import Cluster, Hardware, SlotLost
from elastic_fsdp.cluster.messages import SnapshotId, Snapshotted
from elastic_fsdp.cluster.worker.main import device_index
from elastic_fsdp.cluster.worker.snapshot_client import NoRoom, SlotReader, send_snapshot
from elastic_fsdp.errors import CheckpointDamaged, ConfigError, ObjectMissing
from elastic_fsdp.observe.events import EventBus
from tests.support.cluster import cluster
from tests.support.jobs import wait_for

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def nodes():
    with cluster() as started:
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="5,2"):
            started.gpu_node = started.add_node(cpus=2, num_gpus=2)
        started.spot_node = started.add_node(labels={"market": "spot"})
        ray.init(started.address, log_to_driver=False)
        yield started
        ray.shutdown()


@pytest.fixture
def new_pool(nodes, request, tmp_path):
    pools = []

    def new_pool(count, resources=None, labels=None, marker=None, ready=None):
        config = Config(run=tmp_path, steps=1, node_labels=labels or {})
        pool = SlotPool(
            RaySlots(f"{request.node.name}-{len(pools)}", config, {"CPU": 1} | (resources or {}), {}, marker)
        )
        pools.append(pool)
        pool.ask(count)
        wanted = count if ready is None else ready
        wait_for(lambda: len(pool.locations) == wanted or list(pool.poll(time.monotonic())) is None, "slots")
        return pool

    yield new_pool
    for pool in pools:
        pool.release(list(pool.slots))


def test_slots_get_distinct_gpus_that_workers_find_on_a_narrowed_node(nodes, new_pool):
    places = new_pool(3, {"GPU": 1}, ready=2).locations.values()
    look = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": nodes.gpu_node})(lambda: dict(os.environ))
    environment = ray.get(look.remote())
    assert {place.gpu: device_index(place.gpu, environment) for place in places} == {"5": 0, "2": 1}


def test_a_directory_that_a_node_does_not_share_is_refused(new_pool, tmp_path):
    pool = new_pool(1, marker=str(tmp_path / "only-the-driver-has-this"), ready=0)
    capacity = Capacity(
        Config(run=tmp_path, steps=1), Cluster(Hardware("cpu", {"CPU": 1}), pool.provider, None), pool, EventBus()
    )
    with pytest.raises(ConfigError, match=f"does not share the directory {tmp_path}"):
        wait_for(lambda: list(capacity.poll(time.monotonic(), trained=False)), "the slot")


def test_snapshots_survive_a_slot_and_only_whole_ones_are_kept(new_pool):
    pool = new_pool(2)
    snapshots, stager = SnapshotTracker(pool), Stager()
    slots = pool.handles()
    weights = torch.randn(5_000_000, generator=torch.Generator().manual_seed(0))  # several pieces

    def send(step, local_world=1):
        staged = stager.stage({("model", "w"): weights + step, ("step",): step}, 0)
        return Snapshotted(step, send_snapshot(staged, SnapshotId(0, step), 0, slots, local_world), {}, 0.0)

    def read(source):
        return Checkpoint(SlotReader(source, slots, own=0), pickle.loads(source.manifest)).read([("model", "w")])

    assert snapshots.record(SnapshotId(0, 1), 1, 0, send(1))
    first = snapshots.describe(snapshots.confirmed, must_save=False)
    assert snapshots.record(SnapshotId(0, 2), 1, 0, send(2))
    assert not snapshots.record(SnapshotId(0, 3), 2, 0, send(3))  # its other rank never reports
    assert snapshots.confirmed.id.step == 2
    with pytest.raises(CheckpointDamaged):
        read(first)
    with pytest.raises(ObjectMissing):
        pool.provider.receipts(first.id, [0])

    snapshots.free_up_to(SnapshotId(0, 3))
    with pytest.raises(NoRoom, match="GiB more"):
        send(4, local_world=10**6)

    source = snapshots.describe(snapshots.confirmed, must_save=False)
    pool.release([0])
    assert torch.equal(read(source)["model", "w"], weights + 2)
    snapshots.forget_lost_replicas()
    assert snapshots.confirmed.replicas == ((1,),)
    pool.release([1])
    snapshots.forget_lost_replicas()
    assert snapshots.confirmed is None


def test_a_labelled_node_is_chosen_and_its_drain_and_loss_are_seen(nodes, new_pool):
    pool = new_pool(2, labels={"market": "spot"}, ready=1)
    assert list(pool.staying.values()) == [nodes.spot_node]

    assert drain_deadlines() == {}, "Ray's private call for drains has changed"
    nodes.drain(nodes.spot_node, 600)
    news = pool.note_drains(wait_for(pool.provider.drains, "the drain"), time.monotonic())
    assert 0 < news[nodes.spot_node] <= 600
    assert pool.staying == {}

    nodes.kill_node(nodes.spot_node)
    [event] = wait_for(lambda: list(pool.poll(time.monotonic())), "the loss")
    assert (type(event.error), event.location.node) == (SlotLost, nodes.spot_node)
