"""Looks after a training function's own code: it lets that treat shards as whole tensors, and names its mistakes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.
from torch.utils.weak import WeakIdKeyDictionary

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.model.calls import around_calls, whole_roots
from elastic_fsdp.training.model.modes import pretrained_parts
from elastic_fsdp.training.model.sharding import ShardedModel
from elastic_fsdp.training.optim.attributes import has_modes
from elastic_fsdp.training.optim.state import OptimizerState
from elastic_fsdp.training.optim.watch import ModelTensors, operands, reads_values, storage_of
from elastic_fsdp.training.passes.collectives import watch_collectives
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.order_check import Stop
from elastic_fsdp.training.passes.shards import ShardWork
from elastic_fsdp.training.step import Watch


class LoopWatch(Watch):
    """It is on while the user's code runs outside a pass, and off while ours does."""

    own_loop = True

    def __init__(self, engine: Engine) -> None:
        self.used_blanks = False  # Whether the code has touched a model that has not been given its initial values.
        self.before_write: Callable[[], None] = lambda: None
        self._engine = engine
        self._blanks: list[ModelTensors] = []
        self._pretrained: list[nn.Module] = []  # Until the first backward pass.
        self._gradients = WeakIdKeyDictionary()  # Their memory.
        self._stack: ExitStack | None = None
        self._modes = 0  # The number of dispatch modes, with ours on top.

    def note_blank(self, sharded: ShardedModel) -> None:
        self._blanks.append(ModelTensors(sharded.model))

    def note_optimizers(self, optimizers: Iterable[Any]) -> None:
        trained = {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}
        trained &= {id(p) for p in self._engine.sharded.parameters.values() if p.requires_grad}
        self._pretrained = pretrained_parts(self._engine.model, trained)

    def before_backward(self) -> None:
        parts, self._pretrained = self._pretrained, []
        if resting := next((part for part in parts if not part.training), None):
            self._engine.notify(
                f"a {type(resting).__name__.removeprefix('FSDP')} is trained in evaluation mode, without dropout, "
                "which is how from_pretrained leaves it. Unless you mean that, call model.train() before the loop"
            )

    @torch.no_grad()
    def follow(self, parameters: Iterable[Tensor]) -> None:
        storages = (storage_of(p.grad) for p in parameters if p.grad is not None)
        self._gradients = WeakIdKeyDictionary({storage: None for storage in storages if storage is not None})

    def start(self) -> None:
        with ExitStack() as stack:
            self._watch_loop(stack) if hasattr(self._engine, "runner") else self._watch_set_up(stack)
            self._stack = stack.pop_all()
        self._modes = torch._C._len_torch_dispatch_stack()  # Nothing public counts them.

    def stop(self) -> None:
        if self._stack and self._engine.models and torch._C._len_torch_dispatch_stack() > self._modes:
            raise RecipeError(
                f"{user_line()} runs inside a dispatch mode, such as FlopCounterMode, that the function has entered. "
                "Enter it inside `for batch in step`, or leave it before this line"
            )
        self.close()

    def close(self) -> None:
        stack, self._stack = self._stack, None
        if stack:
            stack.close()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    @contextmanager
    def paused(self, *, for_passes: bool = False) -> Iterator[None]:
        was_on = self._stack is not None
        self.stop()
        try:
            with ExitStack() as stack:
                if for_passes:
                    self._take_optimizers(stack)
                    self._refuse_zeroing(stack)
                yield
        except Exception:  # The loop may catch it, and go on.
            if was_on:
                self.start()
            raise
        if was_on:
            self.start()

    def _watch_set_up(self, stack: ExitStack) -> None:
        models = self._engine.models.values()
        for sharded in models:
            stack.enter_context(around_calls(sharded, functools.partial(self._early_call, sharded)))
        if models:
            order, shard_size = self._engine.order_check, next(iter(models)).mesh.size(-1)
            stack.enter_context(order.loop())
            stack.enter_context(watch_collectives(lambda call: order.reach_collective(call, shard_size)))
            self._refuse_backward(stack)
            stack.enter_context(ShardWork(p for each in models for p in each.parameters.values()).running())
        if self._blanks:
            stack.enter_context(_Touches(self))

    @contextmanager
    def _early_call(self, sharded: ShardedModel) -> Iterator[None]:
        self.used_blanks |= bool(self._blanks)
        self._engine.order_check.reach(Stop("called a model", user_line()))
        with whole_roots(sharded):
            yield

    def _watch_loop(self, stack: ExitStack) -> None:
        runner = self._engine.runner
        stack.enter_context(runner.order_check.loop())
        stack.enter_context(runner.between_passes())
        self._refuse_backward(stack)
        self._take_optimizers(stack)
        stack.enter_context(runner.on_shards(self._on_write, may_gather=True))
        stack.enter_context(patch.object(DTensor, "__reduce_ex__", functools.partialmethod(_pickled, self._engine)))

    def _on_write(self, written: list[Tensor]) -> None:
        # One rank may write to other tensors alone, which must not send it to a collective.
        self.writes += any((storage := storage_of(t)) is not None and storage in self._gradients for t in written)
        self.before_write()

    def _refuse_backward(self, stack: ExitStack) -> None:
        def mark(_: Any, __: Any, output: Any) -> None:
            for tensor in tensors_in(output):
                if tensor.grad_fn:
                    tensor.register_hook(_own_backward)

        for sharded in self._engine.models.values():
            stack.enter_context(sharded.model.register_forward_hook(mark))

    def _refuse_zeroing(self, stack: ExitStack) -> None:
        """It would drop the micro-batches that this rank happens to have had before."""
        zero_grad = nn.Module.zero_grad

        def of_module(module: nn.Module, set_to_none: bool = True) -> None:
            if module in self._engine.model.modules():
                _zeroed_in_walk()
            zero_grad(module, set_to_none)

        stack.enter_context(patch.object(nn.Module, "zero_grad", of_module))
        for optimizer in self._engine.optimizers.optimizers:
            stack.enter_context(patch.object(optimizer, "zero_grad", _zeroed_in_walk, create=True))

    def _take_optimizers(self, stack: ExitStack) -> None:
        """Have the tracked optimizers step through the engine, and notice any other."""
        for state in self._engine.optimizers.states:
            optimizer = state.optimizer
            methods = {"step": functools.partial(self._step, state)}
            for mode in ("train", "eval") if has_modes(optimizer) else ():
                methods[mode] = functools.partial(self._switch, state, mode)
            for name, method in methods.items():
                # A scheduler looks for its mark.
                vars(method).update(getattr(getattr(optimizer, name), "__dict__", {}))
                stack.enter_context(patch.object(optimizer, name, method))
        stack.enter_context(register_optimizer_step_pre_hook(self._refuse_step))

    @torch.compiler.disable
    def _step(self, state: OptimizerState, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        step = self._engine.current
        if step is None:
            raise RecipeError(f"{user_line()} steps an optimizer outside the body of `for step in job.steps(...)`")
        with torch.enable_grad():
            loss = closure() if closure else None
        step._update(state, *args, **kwargs)
        return loss

    def _switch(self, state: OptimizerState, mode: str) -> None:
        if self._engine.current:
            self._engine.current._refuse_in_walk(f"calls an optimizer's {mode}()")
        self.before_write()
        with self.paused():
            self._engine.optimizers.switch(state, mode)

    def _refuse_step(self, optimizer: Any, *_: Any) -> None:
        kind = type(optimizer).__name__
        tracked = (part for state in self._engine.optimizers.states for part in state.parts.by_path.values())
        if any(part is optimizer for part in tracked):
            raise RecipeError(
                f"{user_line()} steps a tracked {kind} through a reference to its method, or through its wrapper's "
                "inside. Write optimizer.step(), with the object that job.track was given"
            )
        ours = set(map(id, self._engine.sharded.parameters.values()))
        held = (parameter for group in optimizer.param_groups for parameter in group["params"])
        # One that a pass makes for its own tensors, as an adversarial attack does, leaves nothing to save.
        if not self._engine.runner.in_pass or any(id(parameter) in ours for parameter in held):
            raise RecipeError(
                f"{user_line()} steps a {kind} that was never tracked, so a resume would lose its state. Pass it to "
                "job.track(optimizer=...), before job.steps"
            )


class _Touches(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watch: LoopWatch) -> None:
        super().__init__()
        self._watch = watch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if hasattr(func, "is_view") and not func.is_view and reads_values(func):
            tensors = operands(*args, *kwargs.values())
            self._watch.used_blanks |= any(tensor in blank for blank in self._watch._blanks for tensor in tensors)
        return func(*args, **kwargs)


def _pickled(tensor: DTensor, engine: Engine, protocol: int) -> Any:
    engine.notify(
        f"{user_line()} saves sharded tensors, so each worker writes only its own rows. The run's checkpoints hold "
        "the whole model: take it from load_full(run) after fit, or from `elastic-fsdp export`"
    )
    return Tensor.__reduce_ex__(tensor, protocol)


def _zeroed_in_walk(*_: Any, **__: Any) -> NoReturn:
    raise RecipeError(
        f"{user_line()} calls zero_grad before all micro-batches have been walked, but their gradients must add up. "
        "Call it before or after `for batch in step`"
    )


def _own_backward(_: Tensor) -> NoReturn:
    raise RecipeError(
        "a gradient goes back through a model that was called outside `for batch in step`. Call the model inside that "
        "loop, and give the loss to step.backward; for samples and logs, use torch.no_grad()"
    )
