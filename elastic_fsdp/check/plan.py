"""Sizes a check to this machine: its steps, workers and batches, and how much of the model it trains."""

import math
import os
import pickle
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import Subset

from elastic_fsdp.check.launch import RECIPE_FILE
from elastic_fsdp.check.processes import Line, OutOfMemory, is_library
from elastic_fsdp.check.records import Name
from elastic_fsdp.config import Config
from elastic_fsdp.data.build import has_named_sets
from elastic_fsdp.distributed.memory import usage
from elastic_fsdp.distributed.torch_settings import apply_settings
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Program
from elastic_fsdp.text import size
from elastic_fsdp.training.job import Halt, _current
from elastic_fsdp.training.model.factory import TooLarge, call_factory, parameter_limit, seed_for_models

_STEPS = 7
_STEPS_IF_LARGE = 4
_LARGE_BYTES = 64 * 2**20
_MAX_MICRO_BATCHES = 8
# These two divide by no world size, so that some workers run fillers.
_FEWER_MICRO_BATCHES = 5
_EVAL_MICRO_BATCHES = 11
_KEPT_LAYERS = 2
# Copies of the (trained, frozen) weights. Memory holds gradients, two moments and a staged checkpoint too.
_COPIES_IN_MEMORY = (9, 3)
_COPIES_ON_GPU = (5, 2)
_COPIES_ON_DISK = (22, 4)


@dataclass(frozen=True)
class Weights:
    """Bytes of parameters."""

    trained: int
    frozen: int

    @classmethod
    def of(cls, model: nn.Module) -> "Weights":
        sizes = [(p.numel() * p.element_size(), p.requires_grad) for p in model.parameters() if not _is_lazy(p)]
        return cls(sum(n for n, trained in sizes if trained), sum(n for n, trained in sizes if not trained))

    def times(self, copies: tuple[int, int]) -> int:
        return self.trained * copies[0] + self.frozen * copies[1]


@dataclass(frozen=True)
class Survey:
    whole: Weights
    shallow: Weights  # With only the first layers.
    gpu_bytes: int
    libraries: list[str]  # The modules that the recipe imported.


@dataclass(frozen=True)
class Plan:
    directory: Path
    config: Config
    device_type: str
    threads: int
    worlds: tuple[int, int]  # Before and after the resume.
    steps: int
    save_step: int
    shallow: bool
    left_out: tuple[str, ...]
    eval_micro_batches: int = _EVAL_MICRO_BATCHES
    unsteady: frozenset[Name] = frozenset()  # Metrics that differ from run to run, such as times.

    def until(self, steps: int) -> "Plan":
        return replace(self, steps=steps, save_step=max(1, steps // 2))

    def evaluates(self, step: int) -> bool:
        return step in (self.save_step, self.steps)

    def load_program(self) -> Program:
        """A training function's models and evaluation sets are cut when it hands them to its job."""
        program = _load_recipe(self.directory)
        if callable(program):
            return program
        factory = program.model
        program = replace(program, model=lambda: self.cut_model(factory()))
        if program.eval_data is not None:
            program = replace(program, eval_data=partial(_first_samples, program.eval_data, self.cut_evaluation))
        return program

    def cut_model(self, model: Any) -> Any:
        return _drop_layers(model) if self.shallow else model

    def cut_evaluation(self, data: Any) -> Any:
        count = self.eval_micro_batches * self.config.micro_batch
        if not hasattr(data, "__getitem__") or not hasattr(data, "__len__") or len(data) <= count:
            return data
        (self.directory / f"cut-{count}-{len(data)}").touch()  # A process that fails afterwards returns nothing.
        return Subset(data, range(count))

    def cuts(self) -> list[str]:
        """What `cut_evaluation` has left out so far, in any process."""
        count = self.eval_micro_batches * self.config.micro_batch
        lengths = sorted(int(path.name.rpartition("-")[2]) for path in self.directory.glob(f"cut-{count}-*"))
        return [f"Evaluation took the first {count} of its {length} samples." for length in lengths]


class _Surveyor:
    """Stands in for the job until the loop begins, and leaves the models as they are built."""

    rank = 0
    world_size = 1
    device = torch.device("cpu")

    def __init__(self, config: Config) -> None:
        self.config = config
        self.models = nn.ModuleList()

    def shard(self, model: Any, **_: Any) -> nn.Module:
        self.models.append(model if isinstance(model, nn.Module) else model())
        return self.models[-1]

    def track(self, **_: Any) -> None:
        pass

    def steps(self, *_: Any, **__: Any) -> None:
        raise Halt

    def models_of(self, function: Callable[[Any], object]) -> list[nn.Module]:
        seed_for_models(self.config.seed)
        _current.set(cast(Any, self))
        with suppress(Halt, Exception):  # It may need the weights' values. A true error meets the workers too.
            function(self)
        return list(self.models)


def survey(line: Line, directory: Path, config: Config) -> Survey:
    """Measure the models. It runs in a process of its own."""
    imported = set(sys.modules)
    program = _load_recipe(directory)
    try:
        with parameter_limit(_free_memory() // 4):
            models = _Surveyor(config).models_of(program) if callable(program) else [call_factory(program, config.seed)]
    except TooLarge:
        raise MemoryError from None
    whole = Weights.of(nn.ModuleList(models))
    gpus = range(torch.cuda.device_count())
    gpu_bytes = min((torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus), default=0)
    new = {name: module for name, module in list(sys.modules.items()) if name not in imported}
    libraries = [name for name, module in new.items() if is_library(_file_of(module))]
    return Survey(whole, Weights.of(nn.ModuleList(map(_drop_layers, models))), gpu_bytes, libraries)


def make_plan(directory: Path, config: Config, found: Survey) -> Plan:
    """Raises `OutOfMemory` where not even the first layers fit."""
    left_out = []
    changes: dict[str, Any] = {"shard_size": None, "worker_multiple": 1, "init_optimizer": False}
    worlds = (2, 3)
    if config.shard_size is not None and max(config.world_sizes) > config.shard_size:
        changes["shard_size"] = min(config.shard_size, 2)
        worlds = (2, 3) if config.shard_size == 1 else (2, 4)
        if config.shard_size > 2:
            left_out.append(f"shard_size was 2, not {config.shard_size}.")
    if config.init_optimizer:
        left_out.append("The optimizer started with no state, where init_optimizer would load one.")

    gpus = 0 if config.device == "cpu" else torch.cuda.device_count()
    device_type = "cuda" if gpus >= worlds[1] else "cpu"
    if device_type == "cpu" and (gpus or config.device == "cuda"):
        left_out.append(f"It ran on the CPU, since it needs {worlds[1]} GPUs and this machine has {gpus}.")

    micro = config.micro_batch
    if math.ceil(config.global_batch / micro) > _MAX_MICRO_BATCHES:
        changes["global_batch"] = (_FEWER_MICRO_BATCHES - 1) * micro + (config.global_batch % micro or micro)
        left_out.append(f"A step had {changes['global_batch']} samples, not {config.global_batch}.")

    lack = partial(_lack, directory, found.gpu_bytes if device_type == "cuda" else None, changes["shard_size"])
    weights = found.whole
    if reason := lack(weights):
        weights = found.shallow
        if lack(weights):
            raise OutOfMemory(reason)
        left_out.append(
            f"The model does not fit, since the check {reason}. So each list of layers kept only its first "
            f"{_KEPT_LAYERS}, which leaves {size(weights.times((1, 1)))} of {size(found.whole.times((1, 1)))}. Code "
            "that counts on the other layers fails for that reason alone."
        )
    large = weights.times((1, 1)) > _LARGE_BYTES
    steps = min(config.steps, _STEPS_IF_LARGE if large else _STEPS)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Plan(
        directory=directory,
        config=config.model_copy(update={**changes, "workers": worlds, "device": device_type}),
        device_type=device_type,
        threads=max(1, cpus // worlds[1]) if large else 1,
        worlds=worlds,
        steps=steps,
        save_step=max(1, steps // 2),
        shallow=weights is not found.whole,
        left_out=tuple(left_out),
    )


def _lack(directory: Path, gpu_bytes: int | None, shard_size: int | None, weights: Weights) -> str:
    """What this machine is short of, if anything."""
    replicas = 1 if shard_size is None else 3 if shard_size == 1 else 2
    needs = {
        "memory": (weights.times(_COPIES_IN_MEMORY) * replicas, _free_memory()),
        f"space in {directory.parent}": (weights.times(_COPIES_ON_DISK), shutil.disk_usage(directory).free),
    }
    if gpu_bytes is not None:
        needs["memory on one GPU"] = (weights.times(_COPIES_ON_GPU), gpu_bytes)
    for what, (needed, free) in needs.items():
        if needed > 0.8 * free:
            return f"would need about {size(needed)} of {what}, where {size(free)} are free"
    return ""


def _free_memory() -> int:
    used, total = usage()
    return total - used


def _is_lazy(parameter: nn.Parameter) -> bool:
    return isinstance(parameter, nn.UninitializedParameter)


def _file_of(module: Any) -> str:
    return getattr(module, "__dict__", {}).get("__file__") or ""  # A lazy module imports on any missing attribute.


def _load_recipe(directory: Path) -> Program:
    try:
        with open(directory / RECIPE_FILE, "rb") as file:
            apply_settings(pickle.load(file))
            return pickle.load(file)
    except ModuleNotFoundError as error:
        raise RecipeError(
            f"the code needs the module {error.name}, which a new process cannot import; install it, or put its "
            "folder on PYTHONPATH"
        ) from None


def _first_samples(factory: Callable[[], Any], first: Callable[[Any], Any]) -> Any:
    data = factory()
    return {name: first(each) for name, each in data.items()} if has_named_sets(data) else first(data)


def _drop_layers(module: nn.Module) -> nn.Module:
    """Shorten the outermost lists of layers. A model that has sharded itself already knows all of its layers."""
    if isinstance(module, nn.ModuleList):
        if len(module) > _KEPT_LAYERS:
            del module[_KEPT_LAYERS:]
    elif not isinstance(module, FSDPModule):
        for child in module.children():
            _drop_layers(child)
    return module
