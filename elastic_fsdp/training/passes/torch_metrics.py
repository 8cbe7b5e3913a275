"""Has torchmetrics count each sample once.

A metric that micro-batches update holds its rank's part, without the fillers, and `compute` joins the parts. One that
all ranks have fed the same values is whole already. torchmetrics has no hook for either, so `Metric` is wrapped.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.training.batches import map_tensors, tensors_in
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.findings import Findings
from elastic_fsdp.training.passes.order_check import OrderCheck, Stop


def _metric_class() -> Any:
    """None where there is nothing to do. torchmetrics is slow to import, so that is left to the user's code."""
    return getattr(sys.modules.get("torchmetrics"), "Metric", None)


def kept_whole() -> bool:
    """The `distributed_available_fn` of a metric whose owner gives every rank all of its state."""
    return False


def unsynced() -> AbstractContextManager[object]:
    """For code that one rank runs alone."""
    kind = _metric_class()
    return patch.object(kind, "sync", lambda *_, **__: None) if kind else nullcontext()


class TorchMetrics:
    def __init__(self, order: OrderCheck, findings: Findings) -> None:
        self._order = order
        self._findings = findings
        self._parts = WeakIdKeyDictionary()  # By metric, the first and last step to change it since its last reset.

    @contextmanager
    def micro_batch(self, step: int, *, filler: bool) -> Iterator[None]:
        touched: set[int] = set()
        with ExitStack() as undo:

            def before_change(metric: Any, name: str, _: Any) -> None:
                # An update and a reset each begin with one of these.
                begins = name in ("_computed", "_update_count") and "_defaults" in vars(metric)
                if begins and id(metric) not in touched and metric.distributed_available_fn is not kept_whole:
                    touched.add(id(metric))
                    self._parts[metric] = (self._parts.get(metric, [step])[0], step)
                    if filler:
                        undo.callback(_remember(metric))

            with _assignments(before_change):
                yield

    @contextmanager
    def between_passes(self) -> Iterator[None]:
        if not (kind := _metric_class()):
            yield
            return
        original = kind.sync

        def sync(
            metric: Any, dist_sync_fn: Any = None, process_group: Any = None, should_sync: bool = True, **options: Any
        ) -> None:
            with ExitStack() as stack:
                has_own_way = dist_sync_fn or process_group or metric.process_group
                if should_sync and not has_own_way and metric.distributed_available_fn():
                    should_sync = self._is_in_parts(metric)
                    stack.enter_context(patch.object(metric, "_sync_dist", lambda *_, **__: _join_parts(metric)))
                original(metric, dist_sync_fn, process_group, should_sync, **options)

        def before_change(metric: Any, name: str, value: Any) -> None:
            if name == "_update_count" and not value:
                self._parts.pop(metric, None)

        with patch.object(kind, "sync", sync), _assignments(before_change):
            yield

    def _is_in_parts(self, metric: Any) -> bool:
        """Also where the loop has fed it data that it has divided among the ranks by itself."""
        kind = type(metric).__name__
        self._order.reach(Stop(f"called the compute() of a {kind}", user_line()))
        sums = [_sums(state) for state in metric.metric_state.values()]
        everyone = all_gather_object((set(self._parts.get(metric, ())), sums))
        if any(len(steps) > 1 for steps, _ in everyone) and self._findings.add(
            f"parts of {kind}",
            f"a {kind} adds up the micro-batches of several steps. A resume or a resize does not bring that back, "
            "tracked or not, so its next value will be off. Give each micro-batch's value to job.log, or compute and "
            "reset it in every step",
        ):
            self._findings.share()
        first = torch.tensor(everyone[0][1])
        return any(steps or not torch.allclose(torch.tensor(each), first, equal_nan=True) for steps, each in everyone)


def _assignments(listener: Callable[[Any, str, Any], None]) -> AbstractContextManager[object]:
    if not (kind := _metric_class()):
        return nullcontext()
    original = kind.__setattr__

    def assign(metric: Any, name: str, value: Any) -> None:
        listener(metric, name, value)
        original(metric, name, value)

    return patch.object(kind, "__setattr__", assign)


def _remember(metric: Any) -> Callable[[], None]:
    """Returns a function that puts the state back, in place, since the metrics of a collection may share it."""
    count, states = metric.update_count, metric.metric_state
    copies: Any = {name: each.clone() if isinstance(each, Tensor) else list(each) for name, each in states.items()}

    @torch.no_grad()
    def put_back() -> None:
        for name, state in states.items():
            if isinstance(state, Tensor):
                state.set_(copies[name])
            else:
                state[:] = copies[name]
        vars(metric).update(states, _update_count=count, _computed=None)

    return put_back


def _sums(state: Any) -> list[float]:
    tensors = [tensor.detach().double() for tensor in tensors_in(state)]
    return [sum(tensor.pow(power).sum().item() for tensor in tensors) for power in range(3)]


def _join_parts(metric: Any) -> None:
    """Unlike torchmetrics' own, this takes ranks that have made different numbers of updates, or none."""
    own = map_tensors(metric.metric_state, lambda tensor: tensor.detach().cpu()) if metric.update_called else {}
    parts = map_tensors([part for part in all_gather_object(own) if part], lambda tensor: tensor.to(metric.device))
    for name, reduce in metric._reductions.items() if parts else ():
        states = [part[name] for part in parts]
        joined = torch.stack(states) if isinstance(states[0], Tensor) else [item for each in states for item in each]
        setattr(metric, name, reduce(joined) if reduce and len(joined) else joined)
