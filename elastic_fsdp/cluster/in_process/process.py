"""Making the caller's process a worker's for a while, and leaving it as it was found."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil
import torch
import torch.distributed as dist
import torch.utils.deterministic

from elastic_fsdp.cluster.worker.reuse.process_group import clear_mesh_caches
from elastic_fsdp.distributed.seeding import seeded


@contextmanager
def borrowed_process(device_type: str, threads: int) -> Iterator[None]:
    """Compute on `threads` threads, and afterwards put back all that training sets for the whole process."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        for owner, name in (
            (torch.backends.cudnn, "benchmark"),
            (torch.utils.deterministic, "fill_uninitialized_memory"),
            (torch._dynamo.config, "automatic_dynamic_shapes"),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
        stack.callback(_set_variable, "CUBLAS_WORKSPACE_CONFIG", os.environ.get("CUBLAS_WORKSPACE_CONFIG"))
        stack.enter_context(seeded(0, 0, 0, "process"))
        gpu = 0
        if torch.cuda.is_initialized():
            gpu = torch.cuda.current_device()
            stack.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(gpu), gpu)

        # Gloo and NCCL listen even in a group of one.
        loopback = _loopback_interface()
        variables = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        # What a worker on Ray has, for the libraries that a recipe uses.
        variables |= {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NODE_RANK": "0"}
        variables["ACCELERATE_TORCH_DEVICE"] = f"cuda:{gpu}" if device_type == "cuda" else "cpu"
        for name, value in variables.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        torch.set_num_threads(threads)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        yield


@contextmanager
def group_of_one(device_type: str) -> Iterator[None]:
    """The default process group. Its store is in memory, and has no port."""
    excepthook = sys.excepthook
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    sys.excepthook = excepthook  # torch's would put a rank before each line of every later traceback
    try:
        yield
    finally:
        dist.destroy_process_group()
        clear_mesh_caches()  # They would hold the group, and a later fork from another thread would crash freeing it.


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _loopback_interface() -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(a.address == "127.0.0.1" for a in addresses)), "lo")
