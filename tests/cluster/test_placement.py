import subprocess
import sys
from collections import Counter

import pytest
import ray.util
from hypothesis import given
from hypothesis import strategies as st

from elastic_fsdp import Config
from elastic_fsdp.cluster.actors.train_group import own_death
from elastic_fsdp.cluster.driver.connection import on_loopback
from elastic_fsdp.cluster.hardware import choose_hardware
from elastic_fsdp.cluster.interfaces import Hardware
from elastic_fsdp.cluster.policy.placement import order_ranks, partners
from elastic_fsdp.cluster.slot.snapshots import shortfall
from elastic_fsdp.cluster.worker.service import device_index
from elastic_fsdp.distributed.memory import usage
from elastic_fsdp.errors import ConfigError

NODES = st.lists(st.sampled_from("abcd"), min_size=1, max_size=12).map(lambda nodes: dict(enumerate(nodes)))


@given(NODES)
def test_every_slot_has_a_partner_on_another_node_and_they_share_the_load(nodes):
    chosen = partners(nodes)
    if len(set(nodes.values())) == 1:
        assert chosen == {}
        return
    assert chosen.keys() == nodes.keys()
    assert all(nodes[slot] != nodes[partner] for slot, partner in chosen.items())
    if 2 * max(Counter(nodes.values()).values()) <= len(nodes):
        assert set(chosen.values()) == nodes.keys()


@given(NODES, st.lists(st.integers(0, 15), unique=True))
def test_every_slot_gets_one_rank_beside_those_of_its_node(nodes, before):
    ordered = order_ranks(nodes, before)
    assert sorted(slot for slots in ordered for slot in slots) == list(nodes)
    assert sorted(node for slots in ordered for node in {nodes[slot] for slot in slots}) == sorted({*nodes.values()})


def test_a_new_node_takes_the_ranks_of_the_one_that_it_replaces():
    nodes = {0: "a", 1: "a", 4: "c", 5: "c", 6: "new", 7: "new"}
    assert order_ranks(nodes, before=[4, 5, 2, 3, 0, 1]) == [[4, 5], [6, 7], [0, 1]]


def test_the_workers_that_ray_train_ended_are_not_blamed():
    ended, crashed = "The actor is dead because it was killed by `ray.kill`.", "Worker exit type: SYSTEM_ERROR"
    assert own_death([ended, crashed]) == crashed
    assert own_death([ended]) == ""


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


def test_a_slot_and_a_worker_that_checks_in_need_not_import_torch():
    modules = "elastic_fsdp.cluster.actors.slot_actor, elastic_fsdp.cluster.worker.main"
    check = f"import sys, {modules}; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path):
    for name, text in {"memory.max": "1000\n", "memory.current": "900\n", "memory.stat": "inactive_file 600\n"}.items():
        (tmp_path / name).write_text(text)
    assert usage(tmp_path) == (300, 1000)
    (tmp_path / "memory.max").write_text("max\n")
    assert usage(tmp_path)[1] > 1000
    assert "GiB more" in shortfall(2**60)
