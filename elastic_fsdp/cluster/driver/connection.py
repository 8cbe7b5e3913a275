"""A driver's connection to Ray."""

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import ray
import torch
from ray.exceptions import AuthenticationError, RayError

from elastic_fsdp.cluster.actors.actor_options import NODE_LABEL
from elastic_fsdp.cluster.hardware import choose_hardware
from elastic_fsdp.cluster.interfaces import Hardware
from elastic_fsdp.config import Config
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.text import count

_PROBE_TIMEOUT = 60.0


@contextmanager
def connect(config: Config, last_device: str | None, notify: Callable[[str], None]) -> Iterator[Hardware]:
    """Use the program's own connection, else the cluster that RAY_ADDRESS names, else a new local one."""
    if ray.is_initialized():
        yield choose_hardware(config, _cluster_has_cuda(config), last_device, notify)
        return
    address = _address()
    try:
        if address == "local":
            hardware = choose_hardware(config, torch.cuda.is_available(), last_device, lambda _: None)
            _start_local(config, hardware)
        else:
            _join(address)
            hardware = choose_hardware(config, _cluster_has_cuda(config), last_device, notify)
        yield hardware
    finally:
        ray.shutdown()


@contextmanager
def connect_for_tasks() -> Iterator[None]:
    """As `connect`, for work on CPUs alone. A new local cluster gets all of this machine's."""
    if ray.is_initialized():
        yield
        return
    try:
        if is_local():
            _init_local(cpus=None)
        else:
            _join(_address())
        yield
    finally:
        ray.shutdown()


def is_local() -> bool:
    """Whether `connect` would start a cluster of its own, unless the program is connected."""
    return _address() == "local"


def _address() -> str:
    return os.environ.get("RAY_ADDRESS", "").strip() or "local"


def _cluster_has_cuda(config: Config) -> bool | None:
    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    if not nodes or config.device == "cpu":
        return None

    def probe() -> bool:
        import torch

        return torch.cuda.is_available()

    on_any = {NODE_LABEL: f"in({','.join(nodes)})"}
    call = ray.remote(num_cpus=0, max_calls=1, label_selector=on_any)(probe).remote()
    try:
        return bool(ray.get(call, timeout=_PROBE_TIMEOUT))
    except RayError:
        ray.cancel(call)
        return True  # those nodes are leaving, and others like them will come


def _join(address: str) -> None:
    if address.startswith("ray://"):
        raise ConfigError(
            "RAY_ADDRESS names a Ray Client server, but the driver must run on the cluster itself; "
            "start it there with `ray job submit -- python ...`"
        )
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, AuthenticationError) as error:
        raise ConfigError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {error}. Check the address and RAY_AUTH_TOKEN, "
            "or unset RAY_ADDRESS to use this machine"
        ) from None


@contextmanager
def on_loopback() -> Iterator[None]:
    """Keep a cluster that starts here off the network. Ray turns even an explicit 127.0.0.1 into a public address."""
    # The variable is public, but this process read it into a private constant on import. A test guards the name.
    with (
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False, create=True),
    ):
        yield


def _init_local(cpus: int | None) -> None:
    with on_loopback():
        ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)


def _start_local(config: Config, hardware: Hardware) -> None:
    _init_local(math.ceil(config.max_workers * hardware.resources["CPU"]))
    # No node will ever join this cluster, so waiting would be for ever.
    smallest = config.world_sizes[0]
    available = ray.cluster_resources()
    for name, amount in hardware.resources.items():
        if smallest * amount > available.get(name, 0):
            raise ConfigError(
                f"{count(smallest, 'worker')} need {smallest * amount:g} {name}, but this machine has "
                f"{available.get(name, 0):g}; lower workers, use device cpu, or set RAY_ADDRESS to a cluster"
            )
    if config.node_labels:
        raise ConfigError("node_labels selects among a cluster's nodes; set RAY_ADDRESS to one, or leave it out")
