"""What is asked of a trial. `plain` is one on whole tensors, `make` makes more, and a failure is an exception."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from elastic_fsdp.checkpoint.format import values
from elastic_fsdp.checkpoint.format.manifest import Key
from elastic_fsdp.checkpoint.outline import is_ordinary
from elastic_fsdp.checkpoint.state import Stored, layout_of, set_options
from elastic_fsdp.distributed.dtensor import fill, local
from elastic_fsdp.training.optim.attributes import has_modes
from elastic_fsdp.training.optim.exchange import Exchange, Transfer
from elastic_fsdp.training.optim.trial import Trial, noise
from elastic_fsdp.training.optim.watch import ModelTensors, Unfit
from elastic_fsdp.training.optim.whole import WholeTensors

STEPS = 12  # Enough for what optimizers do only every five or ten steps.
_ROWS_SHAPE = (24, 7)  # Rows this short fill no vector register.
_ROW_CUTS = [*(slice(row, row + 1) for row in range(8)), slice(8, None)]
_TOLERANCE = 1e-3  # Of the change in a tensor.


def check_sharded(trial: Trial) -> Trial:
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


def compare_sharded(trial: Trial, plain: Trial) -> Trial:
    if any(issubclass(kind, Tensor) for kind in plain.state.classes.values()):
        raise Unfit("keeps its state in a tensor subclass")
    compare(check_sharded(trial.run(STEPS)), plain)
    ours, theirs = (each.state.shared_entries(0) for each in (trial, plain))
    if any(layout_of(value) != layout_of(theirs[key]) for key, value in ours.items() if key in theirs):
        raise Unfit("keeps attributes in a form that cannot be resharded")
    if has_modes(trial.optimizer):
        trial.call("eval")
    return trial


def compare(trial: Trial, plain: Trial) -> None:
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


def check_resume(make: Callable[..., Trial], plain: Trial) -> bool:
    """That an evaluation and a resume leave no trace. Returns whether that holds bit for bit."""
    first, second = make(sharded=False).run(STEPS // 2 + 1), make(sharded=False).run(0)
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
        compare(second.run(STEPS), plain)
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


def run_whole(make: Callable[..., Trial], rank: int, *, everywhere: bool) -> Trial:
    trial = make(sharded=False)
    trial.state.whole = WholeTensors(trial.state.parts, _OneOfTwo(rank), everywhere=everywhere)
    return trial.run(STEPS)


def check_owners(make: Callable[..., Trial], plain: Trial) -> None:
    """That no parameter's update depends on which others a rank has, and nor does the state that they share."""

    def shared(trial: Trial) -> tuple[list[Any], dict[Key, Any]]:
        groups = [{k: v for k, v in group.items() if k != "params"} for group in trial.state.groups()]
        return groups, trial.state.shared_entries(0)

    for rank in (2, 0, 1):
        trial = run_whole(make, rank, everywhere=False)
        assert trial.state.whole
        names = [name for name, p in trial.named.items() if not trial.state.whole.is_elsewhere(p)]
        ours, theirs = ([[weights[name] for name in names] for weights in each.history] for each in (trial, plain))
        if not _equal([ours, shared(trial)], [theirs, shared(plain)]):
            raise Unfit("couples its parameters")


def check_rows(make: Callable[..., Trial], model: ModelTensors, steps: int) -> None:
    """That a matrix gets the same bits as its rows apart, which rules out kernels that round a tail differently."""
    whole = make(sharded=False, resize=lambda _: _ROWS_SHAPE)
    whole.optimizer.param_groups[:] = [group for group in whole.optimizer.param_groups if group["params"]]

    def run(rows: slice) -> dict[Any, Tensor]:
        shape = (len(range(_ROWS_SHAPE[0])[rows]), _ROWS_SHAPE[1])
        cut: dict[str, Any] = {"resize": lambda _: shape, "values": lambda n, i, _: noise(n, i, _ROWS_SHAPE)[rows]}
        trial = Trial(whole.optimizer, whole.named, whole.named, model, sharded=False, **cut).run(steps)
        found = [*trial.state.entries(0).items(), *trial.history[-1].items()]
        return {key: value for key, value in found if isinstance(value, Tensor) and value.shape == shape}

    pieces = list(map(run, _ROW_CUTS))
    for key, value in run(slice(None)).items():
        if not _equal(torch.cat([piece[key] for piece in pieces]), value):
            raise Unfit("depends on where the parameters are cut")


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(value, second[key]) for key, value in first.items())
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    return type(first) is type(second) and (first == second or (first != first and second != second))
