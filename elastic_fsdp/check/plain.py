"""The oracle: the recipe in a plain PyTorch loop with gradient accumulation, and none of the engine's training code.

It runs in a process group of one, so code that asks for its rank or calls a collective works as on a single worker.
"""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from elastic_fsdp.check.precision import Bf16
from elastic_fsdp.check.records import BUFFER, PARAMETER, Name, Record, dense, live_tensors
from elastic_fsdp.check.samples import Batch, Samples
from elastic_fsdp.config import Config
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.fqn import cleaner, parameters
from elastic_fsdp.distributed.seeding import seed_all
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.training.batches import Uploader
from elastic_fsdp.training.model.blocks import find_blocks


@dataclass(frozen=True)
class Sums:
    """What the loss returned for each micro-batch of a step or an evaluation."""

    weight: float
    values: Mapping[str, list[float]]

    def mean(self, name: str) -> float:
        return sum(self.values[name]) / self.weight if self.weight else math.nan


class PlainLoop:
    def __init__(self, recipe: Recipe, config: Config, device: torch.device, start: Record) -> None:
        """`start` has the values of the tensors that the factory leaves to files, or to the meta device's rules."""
        self.recipe = recipe
        self.config = config
        self.device = device
        self.samples = Samples(recipe, config)
        self.returns_mean = False  # Whether the loss has returned a bare tensor.
        self.model = model = _build_model(recipe, config.seed)
        self.borrowed = _borrowed(model, config)
        _materialize(model, device)
        if self.borrowed:
            self._load(start)
        self._bf16 = Bf16(model, find_blocks(model, recipe.blocks)) if config.precision == "bf16" else None

        seed_all(config.seed, 0, 0, "optimizer")
        built = recipe.optimizer(model)
        self.optimizers = list(built) if isinstance(built, Sequence) else [built]
        self.schedulers = [recipe.scheduler(optimizer) for optimizer in self.optimizers] if recipe.scheduler else []
        self._switch_optimizers("train")
        seed_all(config.seed, 0, 0, "extras")
        self.extras = dict(recipe.extras(model)) if recipe.extras else {}

    def learning_rate(self) -> float:
        return float(self.optimizers[0].param_groups[0].get("lr") or 0.0)

    def accumulate(self, done: int, batches: list[Batch], after_first: Callable[[], None] = lambda: None) -> Sums:
        """Leave the gradient of the step's mean loss in the parameters."""
        self.model.zero_grad()
        samples = sum(batch.size for batch in batches)
        results = []
        for index, batch in enumerate(batches):
            seed_all(self.config.seed, done, index, "forward")
            with self.precision():
                result = self.loss(batch.content)
                self.returns_mean = isinstance(result, Tensor)
                (result.float() * (batch.size / samples) if self.returns_mean else result[0]).backward()
            results.append(_numbers(result, batch.size))
            if index == 0:
                after_first()
        sums = _sums(results)
        if not self.returns_mean and sums.weight:
            self.scale_gradients(1 / sums.weight)
        return sums

    def gradients(self) -> dict[str, Tensor]:
        return {path: local(p.grad) for path, p in parameters(self.model).items() if p.grad is not None}

    def scale_gradients(self, factor: float) -> None:
        for gradient in self.gradients().values():
            gradient.mul_(factor)

    def update(self, done: int, *, skipped: bool) -> None:
        seed_all(self.config.seed, done, 0, "update")
        for optimizer in () if skipped else self.optimizers:
            optimizer.step()
        self.model.zero_grad()
        for scheduler in filter(None, self.schedulers):
            if hasattr(scheduler, "step_update"):  # timm's schedulers count epochs in step().
                scheduler.step_update(done + 1)
            else:
                scheduler.step()
        for extra in self.extras.values():
            if hasattr(extra, "after_step"):
                with self._bf16.when_called() if self._bf16 else nullcontext():
                    extra.after_step(done + 1)

    def evaluate(self, name: str) -> Sums:
        results = []
        self._switch_optimizers("eval")
        with self.evaluating(), torch.no_grad():
            for index, batch in enumerate(self.samples.of_evaluation(name)):
                seed_all(self.config.seed, 0, index, "evaluation")
                with self.precision():
                    results.append(_numbers(self.loss(batch.content), batch.size))
        self._switch_optimizers("train")
        return _sums(results)

    def loss(self, batch: Any) -> Any:
        return self.recipe.loss(self.model, Uploader(self.device)(batch))

    def precision(self) -> AbstractContextManager[None]:
        return self._bf16.one_pass() if self._bf16 else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Evaluation mode, which leaves no trace in the buffers."""
        modes = {module: module.training for module in self.model.modules()}
        put_back = self.remember_buffers()
        self.model.eval()
        try:
            yield
        finally:
            put_back()
            for module, training in modes.items():
                if module.training != training:
                    module.train(training)

    def remember_buffers(self) -> Callable[[], None]:
        """Returns a function that puts the buffers back as they are now."""
        kept = [
            (module, name, buffer, buffer.clone())
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

        def put_back() -> None:
            saved = {id(tensor) for name, tensor in live_tensors(self.model, {}).items() if name.kind == BUFFER}
            for module, name, buffer, value in kept:
                current = getattr(module, name, None)
                # A cache that was built anew stays: the module may have noted its size elsewhere.
                if current is buffer or id(current) in saved or getattr(current, "shape", None) == value.shape:
                    if buffer.shape != value.shape or not torch.equal(dense(buffer), dense(value)):
                        buffer.data = value.clone()
                    setattr(module, name, buffer)

        return put_back

    def take(self, record: Record, wanted: Callable[[Name], bool] = lambda name: True) -> None:
        """Give parameters and buffers the workers' values."""
        for name, tensor in live_tensors(self.model, {}).items():
            theirs = record.get(name) if wanted(name) else None
            if theirs is not None and theirs.shape == tensor.shape and not torch.equal(dense(tensor).cpu(), theirs):
                local(tensor).data.copy_(theirs)

    def _load(self, start: Record) -> None:
        self.take(start, self.borrowed.__contains__)
        # The model's hooks see a load. The workers' values have been through them already.
        self.model.load_state_dict(self.model.state_dict(), strict=False)
        self.take(start, self.borrowed.__contains__)

    def _switch_optimizers(self, mode: str) -> None:
        for optimizer in self.optimizers:
            if callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None)):
                getattr(optimizer, mode)()


def _build_model(recipe: Recipe, seed: int) -> nn.Module:
    seed_all(seed, 0, 0, "model")
    torch.manual_seed(seed)
    model = recipe.model()
    model = model.module if isinstance(model, DistributedDataParallel) else model
    if not model.training:
        model.train()
    return model


def _borrowed(model: nn.Module, config: Config) -> set[Name]:
    """The tensors to which the factory does not give their initial values."""
    clean = cleaner(model)
    loaded = [
        clean(f"{path}.") if path else ""
        for path, module in model.named_modules()
        if config.init_from or isinstance(vars(module).get("initial_weights"), str | os.PathLike)
    ]
    return {
        name
        for name, tensor in live_tensors(model, {}).items()
        if tensor.is_meta or (name.kind in (PARAMETER, BUFFER) and name.path.startswith(tuple(loaded)))
    }


def _materialize(model: nn.Module, device: torch.device) -> None:
    """Move the model to `device`. Unlike `to_empty`, it keeps ties, hooks and the values that there are."""
    if any(isinstance(p, DTensor) and p.is_meta for p in model.parameters()):
        values = {name: dense(tensor) for name, tensor in live_tensors(model, {}).items() if not tensor.is_meta}
        model.to_empty(device=device)
        for name, tensor in live_tensors(model, {}).items():
            if name in values:
                local(tensor).data.copy_(values[name])
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_meta:
            real = torch.zeros_like(tensor, device=device)
            real = nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
            vars(real).update(vars(tensor))
            # Nothing public lists a tensor's hooks. Assigning them registers them with its new contents.
            hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
            torch.utils.swap_tensors(tensor, real)
            for attribute, value in hooks.items():
                if value:
                    setattr(tensor, attribute, value)
    if device.type != "cpu":
        model.to(device)


def _numbers(result: Any, size: int) -> tuple[float, dict[str, float]]:
    """A micro-batch's weight, and its sums."""
    if isinstance(result, Tensor):
        return size, {"loss": result.item() * size}
    total, weight, *metrics = result
    return _number(weight), {name: _number(value) for name, value in {"loss": total, **dict(*metrics)}.items()}


def _number(value: Any) -> float:
    return float(value.item() if isinstance(value, Tensor) else value)


def _sums(results: list[tuple[float, dict[str, float]]]) -> Sums:
    values = defaultdict(list)
    for _, numbers in results:
        for name, value in numbers.items():
            values[name].append(value)
    return Sums(sum(weight for weight, _ in results), dict(values))
