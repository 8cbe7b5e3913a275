"""Whether two numbers or two tensors differ by more than rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from elastic_fsdp.check.records import UNSAVED_BUFFER, Name, Trace

METRIC = "metric"
EVALUATION = "evaluation metric"
_ELEMENTS_AT_ONCE = 2**22  # Converted to float64, which makes a copy.


@dataclass(frozen=True)
class Tolerance:
    """Shares of a size that rounding can explain."""

    metric: float  # Of the terms that make up a metric.
    gradient: float  # Of one tensor's gradient.
    noise: float  # Of the whole gradient. One that is zero in theory, such as a key's bias has, is all rounding.
    change: float  # Of a tensor's change in one step.
    counts: int = 0  # Not a share: how far a count, such as that of right answers, may be off.


SAME_KERNELS = Tolerance(metric=2e-6, gradient=1e-4, noise=2e-6, change=1e-3)
OTHER_KERNELS = Tolerance(metric=1e-4, gradient=5e-3, noise=2e-4, change=1e-3, counts=1)
# In 16 bits. With the same forward pass, the backward passes still round differently, since their scales differ.
SAME_ROUNDING = Tolerance(metric=2e-6, gradient=4e-2, noise=4e-3, change=1e-3)
OTHER_ROUNDING = Tolerance(metric=2e-2, gradient=0.25, noise=3e-2, change=5e-2, counts=2)
# For weights in 16 bits, and for an optimizer that may mix elements in 16 bits, as Muon does.
COARSE_CHANGE = 5e-2


@dataclass(frozen=True)
class Difference:
    name: Name
    step: int
    gap: float  # The norm of the difference.
    text: str  # Goes on from the name.

    def __str__(self) -> str:
        return f"{self.name} {self.text}"


def norm(tensor: Tensor) -> float:
    return math.sqrt(sum(float(piece.abs().square().sum()) for piece in _pieces(tensor)))


def distance(first: Tensor, second: Tensor) -> float:
    """The norm of the difference. Equal values that are not finite count as none, and unlike shapes as infinite."""
    if first.shape != second.shape:
        return math.inf
    total = 0.0
    for ours, theirs in zip(_pieces(first), _pieces(second), strict=True):
        theirs = theirs.to(ours.device)
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        total += float((ours - theirs).abs().masked_fill(same, 0).square().sum())
    return math.inf if math.isnan(total) else math.sqrt(total)


def number_distance(first: float | None, second: float | None) -> float:
    if first is None or second is None:
        return 0.0 if first is second else math.inf
    if math.isfinite(first) and math.isfinite(second):
        return abs(first - second)
    return math.inf if math.isfinite(first) or math.isfinite(second) else 0.0


def storage_rounding(tensor: Tensor) -> float:
    """The distance that the tensor's own type can explain."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    size = math.sqrt(sum(float(piece.abs().nan_to_num(0, 0).square().sum()) for piece in _pieces(tensor)))
    return min(4 * torch.finfo(tensor.dtype).eps, 1e-3) * size


def is_cache(name: Name, first: Tensor | None, second: Tensor | None) -> bool:
    """Whether this is a table that grows with the inputs that a process has seen. A wrong one shows in the loss."""
    return name.kind == UNSAVED_BUFFER and (first is None or second is None or first.shape != second.shape)


def describe(found: Tensor | float | None, wanted: Tensor | float | None) -> str:
    if found is None or wanted is None:
        return "is missing" if found is None else "should not be there"
    if isinstance(found, Tensor) and isinstance(wanted, Tensor):
        if found.shape != wanted.shape:
            return f"has the shape {list(found.shape)}, not {list(wanted.shape)}"
        if found.numel() > 1 or found.is_complex():
            return f"is off by {distance(found, wanted):.2g}, at a norm of {norm(wanted):.2g}"
    digits = next((n for n in range(6, 17) if f"{float(found):.{n}g}" != f"{float(wanted):.{n}g}"), 17)
    return f"is {float(found):.{digits}g}, not {float(wanted):.{digits}g}"


def between(found: Trace, wanted: Trace, name: Name, step: int) -> Difference | None:
    """How two groups of workers differ in one number or tensor, however little."""
    if name.kind in (METRIC, EVALUATION):
        ours, theirs = (_numbers(trace, name.kind, step).get(name.path) for trace in (found, wanted))
        gap = number_distance(ours, theirs)
        return Difference(name, step, gap, describe(ours, theirs)) if gap else None
    reference = wanted.state(step).get(name)
    for replica in found.state(step).replicas(name):
        if not is_cache(name, replica, reference) and (replica is not None or reference is not None):
            gap = math.inf if replica is None or reference is None else distance(replica, reference)
            if gap:
                return Difference(name, step, gap, describe(replica, reference))
    return None


def numbers(trace: Trace, step: int) -> dict[Name, float]:
    return {Name(kind, path): n for kind in (METRIC, EVALUATION) for path, n in _numbers(trace, kind, step).items()}


def first_changed_bits(found: Trace, wanted: Trace, steps: range, ignored: frozenset[Name]) -> list[Difference]:
    """All differences at the first step that has any."""
    for step in steps:
        names = [name for name in numbers(found, step) if name not in ignored]
        names += dict.fromkeys([*wanted.state(step), *found.state(step)])
        if differences := [each for name in names if (each := between(found, wanted, name, step))]:
            return differences
    return []


def _numbers(trace: Trace, kind: str, step: int) -> dict[str, float]:
    return (trace.metrics if kind == METRIC else trace.evaluations).get(step, {})


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    for piece in tensor.detach().reshape(-1).split(_ELEMENTS_AT_ONCE):
        yield piece.to(torch.complex128 if piece.is_complex() else torch.float64)
