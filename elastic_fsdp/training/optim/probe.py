"""Finds out how an optimizer can run, by trial steps on copies, so that none fails or strays in the middle of a run."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.checkpoint.format.manifest import Key
from elastic_fsdp.checkpoint.outline import is_ordinary
from elastic_fsdp.checkpoint.state import Stored, layout_of, set_options
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.dtensor import fill, local
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.optim.attributes import has_modes
from elastic_fsdp.training.optim.exchange import Exchange, Transfer
from elastic_fsdp.training.optim.trial import Shape, Trial, noise
from elastic_fsdp.training.optim.watch import ModelTensors, Unfit
from elastic_fsdp.training.optim.whole import WholeTensors

Placement = Literal["shards", "owners", "everywhere"]
T = TypeVar("T")

_STEPS = 12  # Enough for what optimizers do only every five or ten steps.
_WARM_UP_ELEMENTS = 2**21  # The budget for real shapes. One of each dimensionality is tried in any case.
_SHRUNK_ELEMENTS = 2**15  # Of a stand-in. That is above the sizes from which optimizers factor or quantize.
_ROWS_SHAPE = (24, 7)  # Rows this short fill no vector register.
_ROW_CUTS = [*(slice(row, row + 1) for row in range(8)), slice(8, None)]
_TOLERANCE = 1e-3  # Of the change in a tensor.


@dataclass
class Verdict:
    placement: Placement = "shards"
    reason: str = ""  # Why not on shards.
    exact: bool = True  # Whether its bits are the same at every world size.
    fields: set[Any] = field(default_factory=set)  # The names of the state that it keeps for a parameter.
    has_shared_state: bool = False
    classes: dict[str, type] = field(default_factory=dict)  # Those in its state.


def probe(optimizer: Any, named: Mapping[str, Tensor], model: ModelTensors) -> Verdict:
    """It is collective, and all ranks reach the same verdict."""
    return _Probe(optimizer, named, model).decide()


class _Probe:
    def __init__(self, optimizer: Any, named: Mapping[str, Tensor], model: ModelTensors) -> None:
        self._optimizer = optimizer
        self._named = named
        self._names = {id(parameter): name for name, parameter in named.items()}
        self._trial = functools.partial(Trial, optimizer, named, model=model)
        self._model = model

    def decide(self) -> Verdict:
        arguments = inspect.signature(self._optimizer.step).parameters.values()
        if needed := [a.name for a in arguments if a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD]:
            raise self._refusal(f"needs a {needed[0]} in step()")
        # Real shapes also fill DTensor's dispatch caches, which would otherwise lengthen the first step.
        real = self._real_shapes()
        warm, problem = _together(lambda: _check_sharded(self._trial(real, sharded=True, values=None).run(2)))
        if warm and type(self._optimizer).__module__.startswith("torch.optim.") and not warm.watch.reduces:
            return self._on_shards(warm, steps=3)  # torch's are written for DTensors, and hide no state.

        failures = []
        for tried, resize in self._samples(real):
            make = functools.partial(self._trial, tried, resize=resize)
            plain, failure = _together(lambda: make(sharded=False).run(_STEPS))  # noqa: B023
            if plain:
                break
            failures.append(failure)
        else:
            if warm:  # It is written for shards alone.
                return self._on_shards(warm, steps=_STEPS)
            raise self._refusal(failures[0] if failures[0] == problem else f"{failures[0]}, and on shards it {problem}")

        resumes_exactly, failure = _together(lambda: _check_resume(make, plain))
        if failure:
            raise self._refusal(failure)
        if warm or failures:  # After a failure, the real shapes may have failed only for being too few.
            on_shards, problem = _together(lambda: _compare_sharded(make(sharded=True), plain))
            if on_shards:
                on_shards.watch.reduces |= not resumes_exactly or bool(warm and warm.watch.reduces)
                return self._on_shards(on_shards, steps=_STEPS)

        placement: Placement = "owners"
        if _together(lambda: _check_owners(make, plain))[1]:
            placement = "everywhere"
            if failure := _together(lambda: _compare(_run_whole(make, 0, everywhere=True), plain))[1]:
                raise self._refusal(
                    f"{problem} on shards, and on whole copies of its trainable parameters it {failure}"
                )
        return _describe(plain, placement=placement, reason=problem, exact=bool(resumes_exactly))

    def _on_shards(self, trial: Trial, steps: int) -> Verdict:
        exact = not trial.watch.reduces and not _together(lambda: self._check_elementwise(steps))[1]
        return _describe(trial, exact=all(all_gather_object(exact)))

    def _check_elementwise(self, steps: int) -> None:
        """That a matrix gets the same bits as its rows apart, which rules out kernels that round a tail differently."""
        kinds: dict[Any, Tensor] = {}
        for group in self._optimizer.param_groups:
            options = tuple((key, repr(value)) for key, value in group.items() if not _keeps_kernels(key, value))
            for parameter in (p for p in group["params"] if p.requires_grad):
                kinds.setdefault((options, parameter.dtype, parameter.device), parameter)
        whole = self._trial(self._by_name(kinds.values()), sharded=False, resize=lambda _: _ROWS_SHAPE)
        whole.optimizer.param_groups[:] = [group for group in whole.optimizer.param_groups if group["params"]]

        def run(rows: slice) -> Trial:
            shape = tuple(torch.empty(_ROWS_SHAPE, device="meta")[rows].shape)
            cut: dict[str, Any] = {"resize": lambda _: shape, "values": lambda n, i, _: noise(n, i, _ROWS_SHAPE)[rows]}
            return Trial(whole.optimizer, whole.named, whole.named, self._model, sharded=False, **cut).run(steps)

        def results(trial: Trial) -> dict[Any, Tensor]:
            state = trial.state.entries(0) | trial.history[-1]  # type: ignore[operator]
            return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.dim() == 2}

        pieces = [results(run(rows)) for rows in _ROW_CUTS]
        for key, value in results(run(slice(None))).items():
            if not _equal(torch.cat([piece[key] for piece in pieces]), value):
                raise Unfit("depends on where the parameters are cut")

    def _real_shapes(self) -> dict[str, Tensor]:
        budget = _WARM_UP_ELEMENTS
        tried: list[Tensor] = []
        for group in self._optimizer.param_groups:
            shapes = {(p.shape, p.dtype): p for p in group["params"] if p.requires_grad}
            first = len(tried)
            for parameter in sorted(shapes.values(), key=lambda p: p.numel()):
                if parameter.numel() <= budget or all(parameter.dim() != p.dim() for p in tried[first:]):
                    tried.append(parameter)
                    budget -= parameter.numel()
        return self._by_name(tried)

    def _samples(self, real: dict[str, Tensor]) -> Iterator[tuple[dict[str, Tensor], Callable[[Shape], Shape]]]:
        """Choices of parameters and their sizes, the cheapest first. Some optimizers need them all, or their shapes."""
        kinds: dict[Any, list[Tensor]] = {}
        for number, group in enumerate(self._optimizer.param_groups):
            for p in group["params"]:
                kinds.setdefault((number, _shrink(tuple(p.shape)), p.dtype, p.requires_grad), []).append(p)
        yield self._by_name(p for alike in kinds.values() for p in alike[:2]), _shrink
        everything = self._by_name(p for alike in kinds.values() for p in alike)
        yield everything, _shrink
        yield everything if sum(p.numel() for p in everything.values()) <= _WARM_UP_ELEMENTS else real, tuple

    def _by_name(self, parameters: Any) -> dict[str, Tensor]:
        return {self._names[id(parameter)]: parameter for parameter in parameters}

    def _refusal(self, reason: str) -> RecipeError:
        return RecipeError(
            f"{type(self._optimizer).__name__} cannot be used: it {reason}. Use an optimizer whose step() needs only "
            "the parameters' dense gradients, and that keeps its state in tensors and plain values on itself"
        )


def _together(attempt: Callable[[], T]) -> tuple[T | None, str]:
    """The result, or else the first rank's reason for having none."""
    result, problem = None, ""
    try:
        result = attempt()
    except torch.OutOfMemoryError:
        raise
    except Unfit as error:
        problem = str(error)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0][:200]
        problem = f"fails with {type(error).__name__}: {first_line}"
    problem = next(filter(None, all_gather_object(problem)), "")
    return None if problem else result, problem


def _describe(trial: Trial, **verdict: Any) -> Verdict:
    fields = {key[4] for key in trial.state.entries(0)}
    shared = bool(trial.state.shared_entries(0))
    return Verdict(fields=fields, has_shared_state=shared, classes=trial.state.classes, **verdict)


def _check_sharded(trial: Trial) -> Trial:
    """That the state can move to another world size."""
    forms = {(p.shape, getattr(p, "placements", None)) for p in trial.named.values()}
    for key, value in (trial.state.entries(0) | trial.state.shared_entries(0)).items():
        shared = key[2] == "shared"
        if isinstance(value, DTensor):
            replicated = all(placement.is_replicate() for placement in value.placements)
            fits = is_ordinary(value) and (replicated or (value.shape, value.placements) in forms)
        else:
            fits = not isinstance(value, Tensor) or value.numel() == 1 or shared
        if not fits:
            raise Unfit(f"keeps {'attributes' if shared else repr(key[4])} in a form that cannot be resharded")
    values.dump("its groups", trial.state.groups())
    return trial


def _compare_sharded(trial: Trial, plain: Trial) -> Trial:
    if any(issubclass(kind, Tensor) for kind in plain.state.classes.values()):
        raise Unfit("keeps its state in a tensor subclass")
    _compare(_check_sharded(trial.run(_STEPS)), plain)
    ours, theirs = (each.state.shared_entries(0) for each in (trial, plain))
    if any(layout_of(value) != layout_of(theirs[key]) for key, value in ours.items() if key in theirs):
        raise Unfit("keeps attributes in a form that cannot be resharded")
    if has_modes(trial.optimizer):
        trial.call("eval")
    return trial


def _compare(trial: Trial, plain: Trial) -> None:
    """That the weights after each step are those of `plain`, up to rounding."""
    skipped = len(plain.history) - len(trial.history)
    for step, (ours, theirs) in enumerate(zip(trial.history, plain.history[skipped:], strict=True), skipped + 1):
        for name, whole in theirs.items():
            if not whole.numel() or not trial.named[name].is_floating_point():
                continue
            expected = torch.empty_like(trial.named[name])
            fill(expected, whole)
            change, size = ((whole - base).nan_to_num(0, 0, 0).abs().max().item() for base in (plain.start[name], 0))
            margin = _TOLERANCE * change + step * torch.finfo(whole.dtype).eps * size
            if not torch.allclose(ours[name], local(expected), rtol=0, atol=margin, equal_nan=True):
                raise Unfit("gives another result")


def _check_resume(make: Callable[..., Trial], plain: Trial) -> bool:
    """That an evaluation and a resume leave no trace. Returns whether that holds bit for bit."""
    first, second = make(sharded=False).run(_STEPS // 2 + 1), make(sharded=False).run(0)
    if has_modes(first.optimizer):
        first.call("eval")
        first.call("train")
    saved = {}
    for key, value in (first.state.entries(0) | first.state.shared_entries(0)).items():
        saved[key] = value.clone() if isinstance(value, Tensor) else values.load("", values.dump("its state", value))
    values.dump("its groups", first.state.groups())
    second.state.classes = plain.state.classes = first.state.classes
    loaded = second.state.read(Stored.in_memory(saved), 0, second.named)
    second.state.load(loaded)
    for group, options in zip(second.optimizer.param_groups, first.state.groups(), strict=True):
        set_options(group, copy.deepcopy(options))
    second.state.load_groups(loaded, list(range(len(second.optimizer.param_groups))))
    second.set_weights(first.history[-1])
    second.steps = first.steps
    try:
        _compare(second.run(_STEPS), plain)
    except Exception as error:
        causes = "in a global, a closure or an attribute of a parameter"
        causes += ", or train() does not undo eval()" if has_modes(first.optimizer) else ""
        raise Unfit(f"goes on differently after a resume, so it keeps state out of sight, such as {causes}") from error
    return _equal(second.history[-1], plain.history[-1])


class _OneOfTwo(Exchange):
    """Plays one of two ranks, which has whole parameters for shards. Rank 2 is one that owns nothing."""

    def __init__(self, rank: int) -> None:
        self.count, self.rank, self.is_first_replica = 2, rank, True

    @torch.no_grad()
    def gather(self, transfers: list[Transfer]) -> None:
        for each in (each for each in transfers if each.owner in (None, self.rank)):
            each.whole.copy_(each.sharded)

    def scatter(self, transfers: list[Transfer]) -> None:
        self.gather([Transfer(each.whole, each.sharded, each.owner) for each in transfers])


def _run_whole(make: Callable[..., Trial], rank: int, *, everywhere: bool) -> Trial:
    trial = make(sharded=False)
    trial.state.whole = WholeTensors(trial.state.parts, _OneOfTwo(rank), everywhere=everywhere)
    return trial.run(_STEPS)


def _check_owners(make: Callable[..., Trial], plain: Trial) -> None:
    """That no parameter's update depends on which others a rank has, and nor does the state that they share."""

    def shared(trial: Trial) -> tuple[list[Any], dict[Key, Any]]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in trial.state.groups()]
        return groups, trial.state.shared_entries(0)

    for rank in (2, 0, 1):
        trial = _run_whole(make, rank, everywhere=False)
        assert trial.state.whole
        names = [name for name, p in trial.named.items() if not trial.state.whole.is_elsewhere(p)]
        ours, theirs = ([[weights[name] for name in names] for weights in each.history] for each in (trial, plain))
        if not _equal([ours, shared(trial)], [theirs, shared(plain)]):
            raise Unfit("couples its parameters")


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return type(first) is type(second) and (first == second or (first != first and second != second))


def _shrink(shape: Shape) -> Shape:
    """Halve the longest side until the tensor is small, keeping sides that blocks of a power of two divide."""
    sides = list(shape)
    while math.prod(sides) > _SHRUNK_ELEMENTS:
        longest = max(sides)
        sides[sides.index(longest)] = longest // 64 * 32 or longest // 2
    return tuple(sides)


def _keeps_kernels(key: str, value: Any) -> bool:
    """Whether groups that differ only in this option still run the same kernels."""
    return key in ("params", "param_names", "name", "lr") or (isinstance(value, float) and value != 0)
