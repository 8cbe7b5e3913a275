"""One rank of many on `tests/cuda/stub`, which runs a CUDA build of torch with no GPU and computes nothing."""

import ctypes
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg

from elastic_fsdp.cluster.worker import nccl
from elastic_fsdp.config import Config
from elastic_fsdp.training.step_metrics import StepMetrics
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

IS_LOADED = "cuda-stub" in os.environ.get("LD_PRELOAD", "")
DEVICE = torch.device("cuda", 3)
COLLECTIVES = {"all-gather": "ag", "reduce-scatter": "rs", "all-reduce": "ar", "all-to-all": "a2a"}


def variable(name):
    """One of the stub's counters or switches. `stub.c` lists them."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"stub_{name}")


def counters():
    """Kernel launches, waits for the device, and each collective's bytes."""
    stub = ctypes.CDLL("libcuda.so.1")
    moved = {name: (ctypes.c_long * 2).in_dll(stub, f"stub_{short}")[1] for name, short in COLLECTIVES.items()}
    return {"launches": variable("launches").value, "waits": variable("syncs").value, **moved}


def counted(action):
    before = counters()
    action()
    return {name: value - before[name] for name, value in counters().items()}


def on_stub(function, *args, world=32):
    """Call `function` in a new process, as rank 0 of `world`. With no `world`, it makes its own groups."""
    return run_ranks(1, _as_one_of_many, world, function, args, timeout=600)[0]


def _as_one_of_many(world, function, args):
    dist.destroy_process_group()
    nccl.configure(None)
    if world:
        dist.init_process_group("cpu:fake,cuda:nccl", store=dist.HashStore(), rank=0, world_size=world)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN is not part of the stub.
    summed = StepMetrics._sum

    def with_values(self, parts, tail):
        *_, tail = summed(self, parts, tail)
        sums = [[1.0 if torch.is_tensor(value) else value for value in part] for part in parts]
        sums[0][0] *= dist.get_world_size()  # The checksum of the updates, in which all ranks agree.
        return [*sums, [0.0] * len(tail)]

    StepMetrics._sum = with_values
    return function(*args)


def on_a_cluster(plain):
    """A variant of the workload. Its sums travel by gloo, and a file named after a rank gives that one a CUDA error."""

    def by_gloo(self, parts, tail):
        sums = [torch.tensor([1.0 if torch.is_tensor(value) else float(value) for value in part]) for part in parts]
        for each in filter(len, sums):
            dist.all_reduce(each)
        return [*(each.tolist() for each in sums), [0.0] * len(tail)]

    def loss(model, batch):
        StepMetrics._sum = by_gloo
        with suppress(FileNotFoundError):
            Path(os.environ["STUB_FAULTS"], f"rank-{dist.get_rank()}").unlink()
            variable("sticky").value = 214
        total, weight = plain.loss(model, batch), len(batch["tokens"])
        return total, weight, {"threads": weight * torch.get_num_threads()}

    return replace(plain, loss=loss)


def started(recipe, notify=print, **settings):
    """An engine that is ready for its first step."""
    world = dist.get_world_size()
    defaults = {"run": "unused", "steps": 100, "workers": world, "global_batch": world, "micro_batch": 1, "loaders": 0}
    engine = Stepper(recipe, Config(**defaults | settings), DEVICE, notify=notify)
    engine.initialize()
    return engine


def step(engine):
    return engine.train_step(lambda: (), lambda: None)
