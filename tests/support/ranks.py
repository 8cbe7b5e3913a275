"""Run a function in several real gloo processes."""

import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import cloudpickle

# Forking from a server that has imported the libraries makes a launch take a fraction of a second.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preloaded"])


def run_ranks(world, function, *args, timeout=240, backend="gloo", **kwargs):
    """Call `function` on each of `world` ranks and return the results in rank order.

    An exception on any rank, a crash or a timeout fails the test with that rank's traceback.
    """
    call = cloudpickle.dumps((function, args, kwargs))
    with tempfile.TemporaryDirectory() as scratch:
        ranks, processes = {}, []
        for rank in range(world):
            receiver, sender = _CONTEXT.Pipe(duplex=False)
            setup = (rank, world, backend, f"file://{scratch}/rendezvous", dict(os.environ))
            processes.append(_CONTEXT.Process(target=_rank_main, args=(*setup, call, sender)))
            processes[-1].start()
            sender.close()
            ranks[receiver] = rank
        try:
            return _collect(ranks, time.monotonic() + timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _collect(ranks, deadline):
    results = {}
    while ranks:
        ready = wait(list(ranks), max(0, deadline - time.monotonic()))
        assert ready, f"ranks {sorted(ranks.values())} did not finish in time"
        for receiver in ready:
            rank = ranks.pop(receiver)
            try:
                succeeded, results[rank] = cloudpickle.loads(receiver.recv_bytes())
            except EOFError:
                raise AssertionError(f"rank {rank} died") from None
            assert succeeded, f"rank {rank} failed:\n{results[rank]}"
    return [results[rank] for rank in sorted(results)]


def _rank_main(rank, world, backend, rendezvous, environment, call, sender):
    import torch
    import torch.distributed as dist

    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group(backend, init_method=rendezvous, rank=rank, world_size=world)
        function, args, kwargs = cloudpickle.loads(call)
        reply = cloudpickle.dumps((True, function(*args, **kwargs)))
    except BaseException:
        reply = cloudpickle.dumps((False, traceback.format_exc()))
    sender.send_bytes(reply)
    # Leaving now would close the sockets under ranks that are still in a collective.
    multiprocessing.parent_process().join()
