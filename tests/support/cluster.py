"""A Ray cluster of several nodes on this machine, and the things that can happen to it."""

import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from tests.support.s3 import SECRET_KEY, free_port

ROOT = Path(__file__).parents[2]
RAY = str(Path(sys.executable).with_name("ray"))
_OURS = ("Slot",)
_RAY_TRAINS = ("RayTrainWorker", "TrainController", "SynchronizationActor", "DatasetManager", "PlacementGroupCleaner")


@contextmanager
def offline_ray():
    """Set the environment in which Ray stays on loopback, looks up no cloud, and meets no other cluster."""
    # Directly under /tmp, because Ray's socket paths have a length limit.
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        with mock.patch.dict(os.environ, settings):
            os.environ.pop("GLOO_SOCKET_IFNAME", None)  # the workers must find it by themselves
            yield Path(home)


_TOKEN = secrets.token_hex(16)  # one for the whole process, since Ray reads it only once


class Cluster:
    """A head without CPUs, and nodes that are named by their Ray node id."""

    def __init__(self, **head):
        from ray.cluster_utils import Cluster as RayCluster

        self._cluster = RayCluster(
            initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False} | head
        )
        self.address = self._cluster.address
        self.nodes = {}
        self._lock = threading.RLock()
        self._timers = []

    def add_node(self, cpus=1, **options):
        with self._lock:
            node = self._cluster.add_node(num_cpus=cpus, **options)
            self.nodes[node.node_id] = node
            return node.node_id

    def processes(self, node_id):
        raylet = psutil.Process(self.nodes[node_id].all_processes["raylet"][0].process.pid)
        return [raylet, *raylet.children(recursive=True)]

    def kill_node(self, node_id):
        """Everything on the node dies at once, as when a machine is switched off."""
        with self._lock:
            if node_id not in self.nodes:
                return
            with suppress(psutil.NoSuchProcess):
                kill_all(self.processes(node_id))
            self._cluster.remove_node(self.nodes.pop(node_id), allow_graceful=False)

    def drain(self, node_id, seconds):
        """Give notice as a spot market does, and take the node away when it runs out."""
        reason = ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot notice"]
        command = [RAY, "drain-node", "--address", self.address, "--node-id", node_id, *reason]
        subprocess.run([*command, "--deadline-remaining-seconds", str(seconds)], check=True, capture_output=True)
        self._timers.append(threading.Timer(seconds, self.kill_node, [node_id]))
        self._timers[-1].start()

    def placement_groups(self):
        """Those that have not been removed."""
        from ray._private.state import GlobalState
        from ray._raylet import GcsClientOptions

        state = GlobalState()  # This needs no driver, which takes seconds to connect.
        state._initialize_global_state(GcsClientOptions.create(self.address, None, True, False))
        try:
            return [group for group in state.placement_group_table().values() if group["state"] != "REMOVED"]
        finally:
            state.disconnect()

    def shutdown(self):
        for timer in self._timers:
            timer.cancel()
        for node_id in list(self.nodes):
            self.kill_node(node_id)
        with suppress(psutil.NoSuchProcess):
            raylet = psutil.Process(self._cluster.head_node.all_processes["raylet"][0].process.pid)
            kill_all(raylet.children(recursive=True))
        self._cluster.shutdown()


@contextmanager
def cluster(**head):
    with offline_ray():
        started = Cluster(**head)
        try:
            yield started
        finally:
            started.shutdown()


@contextmanager
def ray_head(environment):
    """`ray start --head`, which takes submitted jobs. Yields its dashboard's URL, and checks its logs for keys."""
    with offline_ray() as home:
        port = free_port()
        ports = [f"--port={free_port()}", f"--dashboard-port={port}", f"--dashboard-agent-listen-port={free_port()}"]
        command = [RAY, "start", "--head", "--block", "--num-cpus=3", "--disable-usage-stats", *ports]
        with (home / "start.txt").open("w") as log:
            node = subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log, cwd=home)
        try:
            while "Ray runtime started" not in (output := (home / "start.txt").read_text()):
                assert node.poll() is None, output
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
            logs = (path for path in (home / "ray" / "session_latest" / "logs").rglob("*") if path.is_file())
            assert [path for path in logs if SECRET_KEY.encode() in path.read_bytes()] == []
        finally:
            with suppress(psutil.NoSuchProcess):
                kill_all([*psutil.Process(node.pid).children(recursive=True), node])
            node.wait()


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def job_processes(*actors):
    """The live processes, among our descendants, of a job's actors."""
    titles = tuple(f"ray::{name}" for name in actors or _OURS + _RAY_TRAINS)
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(titles):
                found.append(process)
    return found
