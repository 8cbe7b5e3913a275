"""The trainer's step beside a hand-written FSDP2 loop that does the same work."""

import itertools
import statistics
import time
from contextlib import closing

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.checkpoints.measuring import gathered, launch, table
from elastic_fsdp.config import Config
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.program import run_program
from tests.support.stepper import Stepper

HAND = "hand-written FSDP2"
GLOBAL_BATCH, MICRO_BATCH, LENGTH, WIDTH, LAYERS = 16, 4, 128, 256, 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def _data():
    return torch.randint(256, (4096, LENGTH + 1), generator=torch.Generator().manual_seed(0))


def _loss(model, batch):
    return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def _optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-4)


def _function(job):
    model = job.shard(Transformer())
    job.track(optimizer=(optimizer := _optimizer(model)))
    for step in job.steps(_data()):
        for batch in step:
            step.backward(_loss(model, batch))
        step.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()


def measure(options):
    rows = []
    for exact in (False, True):
        times = launch(2, _compare, options.scratch, 12 * options.rounds, exact)
        for name, seconds in times.items():
            ratios = [own / hand for own, hand in zip(seconds, times[HAND], strict=True)]
            low, middle, high = statistics.quantiles(ratios, n=4)
            label = name if name == HAND else f"{name}, exact {'on' if exact else 'off'}"
            rows.append([label, f"{1000 * statistics.median(seconds):.0f}", f"{middle:.3f} ({low:.3f}-{high:.3f})"])
    title = f"Step time: {LAYERS} layers of width {WIDTH}, {GLOBAL_BATCH} x {LENGTH} tokens, 2 ranks, n={len(ratios)}"
    table(title, ["", "Milliseconds", "Times the hand-written step of the same round (quartiles)"], rows)


def _compare(scratch, rounds, exact):
    config = Config(
        run=f"{scratch}/unused", steps=10**6, exact=exact, global_batch=GLOBAL_BATCH, micro_batch=MICRO_BATCH
    )
    recipe = Recipe(model=Transformer, optimizer=_optimizer, data=_data, loss=_loss)
    stepper = Stepper(recipe, config.model_copy(update={"max_grad_norm": 1.0}), notify=print)
    stepper.initialize()
    others = {HAND: _hand_written(), "a Recipe": lambda: stepper.train_step(lambda: [0])}
    times = {name: [] for name in (*others, "a function")}

    def steps(engine):  # The function's loop stands still in here while the others take their turns.
        engine.initialize()
        for order in itertools.islice(itertools.cycle(itertools.permutations(times)), 3 + rounds):
            for name in order:
                dist.barrier()
                began = time.perf_counter()
                if name in others:
                    others[name]()
                else:
                    yield engine.begin_step(lambda: [0], tuple)
                    engine.end_step()
                times[name].append(max(gathered(time.perf_counter() - began)))

    with closing(stepper):
        run_program(_function, Engine(config, torch.device("cpu"), notify=print), Host(steps))
    return {name: seconds[3:] for name, seconds in times.items()}


def _hand_written():
    torch.manual_seed(0)
    model, rank, world = Transformer(), dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (world,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer, batches = _optimizer(model), itertools.cycle(_data().split(MICRO_BATCH)[rank::world])
    rounds = GLOBAL_BATCH // MICRO_BATCH // world

    def step():
        total = torch.zeros(())
        for batch in itertools.islice(batches, rounds):
            loss = _loss(model, batch) / rounds
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        return total.item() / world

    return step
