"""Each rank's peak memory while a large model starts and resumes: `python -m benchmarks.memory`.

Every case runs in fresh processes. The peak is the kernel's high-water mark of resident memory, less what the
process held when it had only imported the package and joined the group. It needs Linux.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from elastic_fsdp import Config, Recipe
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.storage import Storage
from tests.support.checkpoints import save
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper

MIB = 2**20
WIDTH = 2048
BLOCK_MIB = 128
ALLOWANCE_MIB = 256


def model(blocks, weights=None):
    """An embedding and `blocks - 1` feed-forward blocks, of 128 MiB each."""

    def block():
        return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False))

    with torch.device("meta"):
        net = nn.Sequential(nn.Embedding(8 * WIDTH, WIDTH), *(block() for _ in range(blocks - 1)))
    net.initial_weights = weights
    return net


def write_safetensors(blocks, folder):
    """In bfloat16, as on the Hub. Each tensor holds its own number, so that the load can be checked."""
    folder.mkdir()
    files = {}
    for number, (name, parameter) in enumerate(model(blocks).named_parameters()):
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: torch.full(parameter.shape, number, dtype=torch.bfloat16)}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def resident(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def measure(blocks, weights=None, resume=None, save_to=None):
    idle = resident("VmRSS")
    recipe = Recipe(
        model=partial(model, blocks, weights),
        blocks=lambda net: list(net)[1:],
        optimizer=lambda net: torch.optim.SGD(net.parameters(), lr=0.0, momentum=0.9),
        data=lambda: torch.arange(8),
        loss=lambda net, batch: net(batch).mean(),
    )
    world = dist.get_world_size()
    engine = Stepper(
        recipe,
        Config(run="unused", steps=1, workers=world, loaders=0),
        "cpu",
        local_rank=dist.get_rank(),
        local_world=world,
        notify=lambda text: None,
    )
    engine.restore(Checkpoint.open(Storage(resume))) if resume else engine.initialize()
    peak = resident("VmHWM") - idle

    shards = [local(value) for value in engine.state().values() if isinstance(value, torch.Tensor)]
    for number, parameter in enumerate(engine.model.parameters()):
        low, high = local(parameter).detach().aminmax()
        assert low == high == number if weights or resume else low < 0 < high, "wrong values were loaded"
    if save_to:
        # One optimizer step makes the state. A forward pass would only add to the machine's memory.
        (optimizer,) = engine.optimizers.optimizers
        for parameter in engine.model.parameters():
            parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            parameter.grad = None
        save(engine.state(), save_to)
    return sum(shard.nbytes for shard in shards), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=2048, help="size of the weights")
    parser.add_argument("--ranks", type=int, default=4)
    options = parser.parse_args()
    blocks, ranks = max(2, options.mib // BLOCK_MIB), options.ranks
    print(f"{blocks * BLOCK_MIB} MiB of weights on {ranks} ranks; the rank with the most above its shard, in MiB\n")
    print("| Case | Own shard | Peak above idle | Above the shard |\n|---|---|---|---|")

    def report(case, **arguments):
        shard, peak = max(run_ranks(ranks, measure, blocks, timeout=1800, **arguments), key=lambda r: r[1] - r[0])
        print(f"| {case} | {shard / MIB:.0f} | {peak / MIB:.0f} | {(peak - shard) / MIB:.0f} |", flush=True)
        return peak - shard <= ALLOWANCE_MIB * MIB

    with tempfile.TemporaryDirectory() as scratch:
        weights, checkpoint = Path(scratch, "weights"), f"{scratch}/checkpoint"
        write_safetensors(blocks, weights)
        met = [report("Start from the modules' init methods"), report("Start from bf16 safetensors", weights=weights)]
        saved_by = max(1, ranks - 1)
        run_ranks(saved_by, measure, blocks, weights, save_to=checkpoint, timeout=1800)
        met.append(report(f"Resume weights and momentum that {saved_by} ranks saved", resume=checkpoint))
    if not all(met):
        raise SystemExit(f"a rank needed more than its shard and {ALLOWANCE_MIB} MiB")


if __name__ == "__main__":
    # By name, so that the ranks import this module instead of being sent its functions.
    from benchmarks.memory import main

    main()
