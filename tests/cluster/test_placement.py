import subprocess
import sys
from collections import Counter

import pytest
import ray.util
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp import Config
from elastic_fsdp.cluster.actors.ray_launcher import first_casualty
from elastic_fsdp.cluster.actors.slot import shortfall
from elastic_fsdp.cluster.driver.connection import on_loopback
from elastic_fsdp.cluster.driver.generation import match_slots
from elastic_fsdp.cluster.driver.snapshot_tracker import choose_replicas
from elastic_fsdp.cluster.hardware import choose_hardware
from elastic_fsdp.cluster.interfaces import Hardware
from elastic_fsdp.cluster.worker.main import device_index
from elastic_fsdp.distributed.memory import usage
from elastic_fsdp.errors import ConfigError


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12), st.sets(st.sampled_from("abcd")))
def test_every_part_is_kept_on_two_nodes_that_stay(nodes, leaving):
    staying = {slot: node for slot, node in enumerate(nodes) if node not in leaving}
    replicas = choose_replicas(range(len(nodes)), staying)
    if not staying:
        assert replicas is None
        return
    for own, slots in enumerate(replicas):
        assert len({staying[slot] for slot in slots}) == len(slots) == min(2, len(set(staying.values())))
        assert own not in staying or slots[0] == own


@given(st.integers(2, 8), st.integers(1, 8))
def test_on_equal_nodes_each_slot_keeps_exactly_one_replica(nodes, per_node):
    staying = {slot: f"node-{slot // per_node}" for slot in range(nodes * per_node)}
    load = Counter(slot for slots in choose_replicas(list(staying), staying) for slot in slots)
    assert set(load.values()) == {2}


def test_workers_meet_their_slots_however_ray_orders_the_ranks():
    workers = {0: "b", 1: "a", 2: "a"}
    assert match_slots(workers, {7: "a", 3: "b", 5: "a"}) == (3, 5, 7)


def test_the_workers_that_ray_train_ended_are_not_blamed():
    ended, crashed = "The actor is dead because it was killed by `ray.kill`.", "Worker exit type: SYSTEM_ERROR"
    assert first_casualty({0: ended, 1: "", 2: crashed}) == (2, crashed)
    assert first_casualty({0: ended, 1: ""}) == (1, "")
    assert first_casualty({0: ended}) is None


def test_a_gpu_is_found_among_the_visible_ones():
    assert device_index("3", {}) == 3
    assert device_index("5", {"CUDA_VISIBLE_DEVICES": "2, 5,7"}) == 1
    assert device_index("GPU-ab", {"CUDA_VISIBLE_DEVICES": "GPU-ab,GPU-cd"}) == 0
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        device_index("1", {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize(
    ("settings", "has_cuda", "expected"),
    [
        ({}, True, Hardware("cuda", {"CPU": 1, "GPU": 1})),
        ({}, False, Hardware("cpu", {"CPU": 1})),
        ({}, None, Hardware("cpu", {"CPU": 1})),
        ({"device": "cpu"}, True, Hardware("cpu", {"CPU": 1})),
        ({"device": "cuda", "resources": {"CPU": 8}}, None, Hardware("cuda", {"CPU": 8, "GPU": 1})),
        ({"resources": {"GPU": 1}}, None, Hardware("cuda", {"CPU": 1, "GPU": 1})),
    ],
)
def test_the_device_is_chosen_from_the_cluster(settings, has_cuda, expected):
    assert choose_hardware(Config(run="r", steps=1, **settings), has_cuda, None, print) == expected


def test_a_run_that_was_on_gpus_waits_for_the_autoscaler():
    assert choose_hardware(Config(run="r", steps=1), None, "cuda", print).device_type == "cuda"


def test_cuda_that_cannot_be_had_is_refused():
    with pytest.raises(ConfigError, match="no usable GPU"):
        choose_hardware(Config(run="r", steps=1, device="cuda"), False, None, print)
    with pytest.raises(ConfigError, match="exactly one"):
        choose_hardware(Config(run="r", steps=1, resources={"GPU": 2}), True, None, print)


def test_a_local_cluster_takes_the_loopback_address(monkeypatch):
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True)  # fails if Ray has renamed it
    monkeypatch.setattr("ray._private.services.node_ip_address_from_perspective", lambda _: "a public address")
    assert ray.util.get_node_ip_address() == "a public address"
    with on_loopback():
        assert ray.util.get_node_ip_address() == "127.0.0.1"


def test_ray_trains_controller_need_not_import_torch():
    check = "import sys; from elastic_fsdp.cluster.actors import launcher, process_group; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path):
    for name, text in {"memory.max": "1000\n", "memory.current": "900\n", "memory.stat": "inactive_file 600\n"}.items():
        (tmp_path / name).write_text(text)
    assert usage(tmp_path) == (300, 1000)
    (tmp_path / "memory.max").write_text("max\n")
    assert usage(tmp_path)[1] > 1000
    assert "GiB more" in shortfall(2**60)
