"""A new node's proof that it computes correctly and reaches the others, before the running job halts for it."""

import os
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic_fsdp.cluster.worker.reuse import sockets
from elastic_fsdp.cluster.worker.reuse.process_group import reach_store
from elastic_fsdp.errors import ElasticError

_SIDE = 256
_ELEMENTS = 2**16  # Enough for full-sized packets, which a wrong MTU drops.


class ProofFailed(ElasticError):
    """A worker computed a wrong result, or could not exchange data with the others."""


def prove(host: str, port: int, rank: int, world: int, gpu: int | None, timeout: float) -> None:
    """Multiply two matrices, and all-reduce with the others at this store. It may run beside training, on a thread."""
    deadline = time.monotonic() + timeout
    _compute(torch.device("cpu") if gpu is None else torch.device("cuda", gpu))
    pattern = torch.arange(_ELEMENTS, dtype=torch.int64, device="cpu")
    total = pattern * (rank + 1)
    problem = None
    try:
        _all_reduce(total, host, port, rank, world, deadline)
    except RuntimeError as error:  # Its traceback holds the group, so it must not become the context of another.
        problem = str(error).strip().partition("\n")[0]
    if problem is not None and time.monotonic() >= deadline:
        raise ProofFailed(f"a trial all-reduce among {world} workers did not finish within {timeout:g} s ({problem})")
    if problem is not None:
        raise ProofFailed(f"a trial all-reduce among {world} workers could not reach all of them ({problem})")
    if not torch.equal(total, pattern * (world * (world + 1) // 2)):
        raise ProofFailed(f"a trial all-reduce among {world} workers gave a wrong sum")


def _compute(device: torch.device) -> None:
    # Integers this small are exact in every precision that a float32 product may use, and in any order of addition.
    numbers = torch.arange(_SIDE * _SIDE, dtype=torch.int64, device="cpu").view(_SIDE, _SIDE)
    left, right = numbers % 7 - 3, numbers % 11 - 5
    try:
        product = (left.to(device, torch.float32) @ right.to(device, torch.float32)).cpu()
    except (RuntimeError, AssertionError) as error:
        first_line = str(error).strip().partition("\n")[0]
        raise ProofFailed(f"a trial product of two matrices failed on {device} ({first_line})") from None
    if not torch.equal(product, (left @ right).float()):
        raise ProofFailed(f"a trial product of two matrices gave a wrong result on {device}")


def _all_reduce(tensor: torch.Tensor, host: str, port: int, rank: int, world: int, deadline: float) -> None:
    def left() -> timedelta:
        return timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.01)  # torch takes 0 for no limit.

    reach_store(host, port, left().total_seconds())
    store = dist.PrefixStore("proof", dist.TCPStore(host, port, timeout=left()))
    if store.add("arrived", 1) == world:
        store.set("all arrived", "")
    store.wait(["all arrived"], left())
    # Only these private options let the listener be opened apart from the wait for the peers.
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    with sockets.exempt_listeners():
        options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_default_device()]
    options._timeout = left()
    group = gloo(store, rank, world, options)
    group.allreduce([tensor]).wait()
    # Closing the sockets would fail a peer that is still reading.
    if store.add("finished", 1) == world:
        store.set("all finished", "")
    store.wait(["all finished"], left())
