"""The Ray Train backend that forms a generation's process group.

It stands in for `TorchConfig`, whose module would make every generation's controller import torch before the first
worker starts. Only the functions that run in the workers import it here.
"""

import gc
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray.train
import ray.util
from ray.train.backend import Backend, BackendConfig

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_servers: list[Any] = []  # Rank 0's store, which must live as long as the process.


@dataclass
class ProcessGroupConfig(BackendConfig):
    backend: str
    mailbox: Any
    generation: int

    @property
    def backend_cls(self) -> type:
        return _Backend


class _Backend(Backend):
    def on_start(self, worker_group: Any, backend_config: ProcessGroupConfig) -> None:
        worker_group.execute(_prepare, backend_config.mailbox, backend_config.generation)
        host, port = worker_group.execute_single(0, _open_store)
        worker_group.execute(_join, backend_config.backend, host, port)


def _prepare(mailbox: Any, generation: int) -> None:
    from elastic_fsdp.cluster.messages import FROM_BACKEND, Placed

    gc.disable()  # until the worker has booted: collections would walk the imports again and again
    group = ray.util.get_current_placement_group()
    if not ray.get(mailbox.post.remote(generation, FROM_BACKEND, 0, [Placed(group)])):
        ray.util.remove_placement_group(group)  # the generation is no longer wanted
    # Left alone, gloo takes what the host name resolves to, which on Debian and Ubuntu is a loopback address.
    address = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if "TORCH_NCCL_BLOCKING_WAIT" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # a collective that times out raises
    import torch.distributed  # noqa: F401  (on all ranks at once, not on rank 0 first)


def _open_store() -> tuple[str, int]:
    import torch.distributed as dist

    # The store chooses its own port, which no other generation on this node can take in the meantime.
    host = ray.util.get_node_ip_address()
    _servers.append(dist.TCPStore(host, 0, is_master=True, wait_for_workers=False, multi_tenant=True))
    return host, _servers[-1].port


def _join(backend: str, host: str, port: int) -> None:
    import torch.distributed as dist

    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    # What torchrun sets, for the libraries that a recipe uses.
    os.environ.update(
        MASTER_ADDR=host,
        MASTER_PORT=str(port),
        RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_RANK=str(context.get_local_rank()),
        LOCAL_WORLD_SIZE=str(context.get_local_world_size()),
        NODE_RANK=str(context.get_node_rank()),
        ACCELERATE_TORCH_DEVICE="cpu",  # until the worker is given its GPU
    )
    store = dist.PrefixStore("default_pg", dist.TCPStore(host, port, timeout=_COLLECTIVE_TIMEOUT))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=_COLLECTIVE_TIMEOUT)
