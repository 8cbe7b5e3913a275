"""Many small trainings in one launch of real gloo processes, resumed through real checkpoints."""

import traceback
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FSDPModule

from elastic_fsdp.checkpoint.format.manifest import assemble
from elastic_fsdp.checkpoint.full import read_full
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.io.staging import Stager
from elastic_fsdp.checkpoint.io.writer import publish, write
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.storage import Storage
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.optim.probe import Verdicts, probe
from elastic_fsdp.training.program import run_program
from tests.support.plain import train_plain
from tests.support.ranks import run_ranks


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 7)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


class Net(nn.Module):
    """No size divides evenly, and the head has fewer rows than there are ranks."""

    def __init__(self, block=Block):
        super().__init__()
        self.stem = nn.Linear(5, 7)
        self.blocks = nn.ModuleList([block(), block()])
        self.head = nn.Linear(7, 1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def samples(count=50):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(1))
    return [{"x": row, "y": row[:1].sin() + row[1:2], "id": number} for number, row in enumerate(x)]


def mse(model, batch):
    return F.mse_loss(model(batch["x"]), batch["y"])


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, **options})


def recipe(**fields):
    return Recipe(**{"model": Net, "optimizer": adamw, "data": samples, "loss": mse, **fields})


def config(**settings):
    # Five micro-batches, the last one short, so that every world size but 1 runs fillers.
    return Config(**{"run": "unused", "steps": 6, "global_batch": 9, "micro_batch": 2, "loaders": 0, **settings})


@dataclass(frozen=True)
class Leg:
    """One engine's life: start or resume, train up to step `until`, and save."""

    recipe: Recipe | Callable
    until: int
    settings: dict = field(default_factory=dict)
    after: Callable | None = None
    """Called on each rank with the engine, before the save."""
    source: str | None = None
    """The case whose last checkpoint it resumes, if not its own."""
    around: Callable | None = None
    """Makes a context for the whole leg."""


@dataclass
class Outcome:
    steps: list = field(default_factory=list)
    notices: list = field(default_factory=list)
    error: BaseException | None = None
    crash: str = ""
    exact: bool | None = None
    observed: list = field(default_factory=list)
    """What `after` returned on each rank."""
    evaluations: dict = field(default_factory=dict)
    """By step, what the loop itself has evaluated or logged."""
    directory: str = ""

    @property
    def checkpoint(self):
        assert self.error is None and not self.crash, self.error or self.crash
        return Checkpoint.open(Storage(self.directory))

    @property
    def full(self):
        return read_full(self.checkpoint)

    def said(self, *words):
        return any(all(word in notice for word in words) for notice in self.notices)

    def refused(self, kind, *words):
        assert isinstance(self.error, kind), self.crash or repr(self.error)
        assert all(word in str(self.error) for word in words), str(self.error)
        return True


def save(engine, directory):
    storage = Storage(str(directory))
    stager = Stager()
    receipts = all_gather_object(write(stager.stage(engine.state(), dist.get_rank()), storage))
    if dist.get_rank() == 0:
        publish(assemble(receipts, {"step": engine.step, "world_size": len(receipts)}), storage)
    all_gather_object(None)


def run_legs(directory, worlds, cases, device="cpu"):
    """Run each case's legs, the nth on `worlds[n]` ranks. A leg of None sits a launch out."""
    outcomes = {name: [] for name in cases}
    latest = {}
    for number, world in enumerate(worlds):
        legs = {name: legs[number] for name, legs in cases.items() if number < len(legs) and legs[number]}
        backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
        ranks = run_ranks(world, _run_on_rank, legs, latest, Path(directory, str(number)), device, backend=backend)
        for name, outcome in ranks[0].items():
            assert len({type(rank[name].error) for rank in ranks}) == 1, f"the ranks disagree about {name}"
            outcome.observed = [value for rank in ranks for value in rank[name].observed]
            outcomes[name].append(outcome)
        latest |= {name: outcome.directory for name, outcome in ranks[0].items() if outcome.directory}
    return outcomes


class _KnownAdamW(Verdicts):
    """A launch tries a bare AdamW once for each model, as a worker does. The trials would take a third of a leg."""

    def recall_or_probe(self, mesh_shape, optimizer, *args, exact):
        hooked = any(value for name, value in vars(optimizer).items() if name.endswith("hooks") or name == "step")
        if type(optimizer) is torch.optim.AdamW and exact and not hooked:
            return super().recall_or_probe(mesh_shape, optimizer, *args, exact=exact)
        return probe(optimizer, *args, exact=exact)


_VERDICTS = _KnownAdamW()


def _run_on_rank(legs, latest, directory, device):
    outcomes = {}
    for name, leg in legs.items():
        outcomes[name] = outcome = Outcome()
        try:
            with leg.around() if leg.around else pytest.MonkeyPatch.context():
                _run_leg(leg, latest.get(leg.source or name), directory / name, device, outcome)
        except ElasticError as error:
            outcome.error = error
        except Exception:
            outcome.crash = traceback.format_exc()
    return outcomes


def _run_leg(leg, source, directory, device, outcome):
    rank, world = dist.get_rank(), dist.get_world_size()
    settings = config(**{"workers": world, **leg.settings})

    def steps(engine):
        engine.restore(Checkpoint.open(Storage(source))) if source else engine.initialize()
        while engine.step < leg.until and not engine.stopping:
            yield engine.begin_step(lambda: (1, rank), lambda: None)
            outcome.steps.append(engine.end_step())
        yield None
        outcome.exact = engine.exact
        outcome.evaluations = {report.step: report.metrics for report in engine.take_evaluations()}
        if leg.after:
            outcome.observed.append(leg.after(engine))
        save(engine, directory)
        outcome.directory = str(directory)

    place = torch.device("cpu") if device == "cpu" else torch.device(device, rank)
    node = {"local_rank": rank, "local_world": world}
    engine = Engine(settings, place, notify=outcome.notices.append, verdicts=_VERDICTS, **node)
    run_program(leg.recipe, engine, Host(steps, resumes=bool(source)))


@contextmanager
def older_fsdp():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        yield


def resumed(recipe, stops=(2, 4, 6), **fields):
    """The same recipe in every leg."""
    return [Leg(recipe, stop, **fields) for stop in stops]


def plain(recipe, steps=6, weights=None, **settings):
    return train_plain(recipe, config(**settings), steps, weights=weights)


def assert_matches_plain(outcome, reference, tolerance=1e-5):
    torch.testing.assert_close(outcome.full["model"], reference.weights, atol=tolerance, rtol=tolerance)


def assert_identical(first, second):
    first, second = first.full, second.full
    torch.testing.assert_close(first["model"], second["model"], atol=0, rtol=0)
    for ours, theirs in zip(first["optimizer"], second["optimizer"], strict=True):
        torch.testing.assert_close(ours["state"], theirs["state"], atol=0, rtol=0)
        assert ours["param_groups"] == theirs["param_groups"]
