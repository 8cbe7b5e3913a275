"""What a frozen base costs a run that trains an adapter: in each further checkpoint, and in each snapshot.

    python -m benchmarks.frozen [--run s3://bucket/path] [--rounds 30]

The two models have the same adapter, and one has eight times the frozen bytes of the other. One rank holds the whole
state. The snapshots of the two take turns, so that a busy machine slows both alike.
"""

import argparse
import queue
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import torch
from torch import nn

from benchmarks.snapshots import Keeper
from elastic_fsdp import Config, ElasticTrainer, load_full
from elastic_fsdp.checkpoint.run.attempts import is_frozen, list_attempts
from elastic_fsdp.cluster.in_process.process import borrowed_process, group_of_one
from elastic_fsdp.cluster.slot.snapshots import SnapshotStore
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.control import Control, Permit
from elastic_fsdp.training.saver import Saver
from tests.support import adapted, workload
from tests.support.stepper import Stepper

WIDTH, LAYERS = 512, 16
SETTINGS = {"loaders": 0, "global_batch": 1, "micro_batch": 1}


def recipe(factor):
    """Each block's frozen layer is `factor` times 4 MiB."""

    def model():
        built = adapted.adapt(workload.Model(WIDTH, LAYERS), rank=32)
        inner = 2 * WIDTH * factor
        for block in built.blocks:
            block[1].base = nn.Sequential(nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)).requires_grad_(False)
        return built

    return replace(workload.recipe(), model=model)


def checkpoints(factor, run):
    for steps in (2, 4):  # Two jobs.
        config = Config(run=run, steps=steps, checkpoint_every=1, keep=4, in_process=True, device="cpu", **SETTINGS)
        ElasticTrainer(recipe(factor), config).fit()
    sizes = {name: sum(objects.values()) for name, objects in list_attempts(Storage(run)).items()}
    frozen = sum(size for name, size in sizes.items() if is_frozen(name))
    further = max(size for name, size in sizes.items() if not is_frozen(name))
    trainable = adapted.trainable_bytes(load_full(run))
    return (
        f"{frozen / 2**20:.0f} MiB of frozen weights stored in all; the largest of 4 checkpoints adds "
        f"{further / trainable:.3f} times the trainable state of {trainable / 2**20:.1f} MiB"
    )


def snapshotter(factor, stack):
    """A function that takes a step and a snapshot. It returns the seconds until the slot has hashed that."""
    engine = Stepper(recipe(factor), Config(run="unused", steps=10**6, **SETTINGS), "cpu", notify=print)
    engine.initialize()
    reports = queue.SimpleQueue()
    control = Control(reports.put)
    control.allow(Permit(room=True))
    keeper = Keeper(stack.enter_context(closing(SnapshotStore("unused"))))
    saver = stack.enter_context(closing(Saver(engine, keeper, control, paced=True, on_cpu=True)))

    def snapshot():
        engine.train_step(saver.vote, saver.before_update)
        began = time.perf_counter()
        saver.snapshot({}, save=False, last=False)
        reports.get()
        control.allow(Permit(engine.step, room=True))
        return time.perf_counter() - began

    return snapshot


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--run", help="an unused location, in place of a temporary directory")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory:
        lines = [f"base x{n}: {checkpoints(n, f'{options.run or directory}/x{n}')}" for n in (1, 8)]
    with borrowed_process("cpu", 1), group_of_one("cpu"), ExitStack() as stack:
        both = [snapshotter(factor, stack) for factor in (1, 8)]
        first, _, *later = [[snapshot() for snapshot in both] for _ in range(options.rounds + 2)]
    low, median, high = statistics.quantiles([large / small for small, large in later], n=4)
    small, large = (statistics.median(times) * 1000 for times in zip(*later, strict=True))
    lines.append(
        f"a snapshot: {small:.0f} ms and {large:.0f} ms, so {median:.2f} times as long on base x8 (quartiles "
        f"{low:.2f}-{high:.2f}); a generation's first, which copies the base: {first[0]:.2f} s and {first[1]:.2f} s"
    )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
