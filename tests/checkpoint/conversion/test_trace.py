"""A box of a converted tensor, followed back to the stored ones."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_fsdp.checkpoint.conversion import trace
from elastic_fsdp.checkpoint.format import boxes


def fill(convert, stored, origin, sizes):
    """The box of the result "out", the number of elements read from each tensor, and the largest scratch piece."""
    _, traced = trace.trace(convert, {name: tensor.to("meta") for name, tensor in stored.items()})["out"]
    out, read, scratch = torch.full(sizes, -1.0), {}, 0
    for action in trace.plan(traced, origin, out):
        if isinstance(action, trace.Read):
            action.out.copy_(stored[action.name][boxes.slices(action.origin, action.out.shape)])
            read[action.name] = read.get(action.name, 0) + action.out.numel()
        else:
            action.out.copy_(action.scratch)
            scratch = max(scratch, action.scratch.untyped_storage().nbytes())
    return out, read, scratch


def numbered(count, *shape):
    values = torch.arange(count * math.prod(shape), dtype=torch.float32).view(count, *shape)
    return {str(number): tensor.clone() for number, tensor in enumerate(values)}


def moved(tensor, kind, a, b):
    dim, other = a % tensor.ndim, b % tensor.ndim
    size = tensor.shape[dim]
    factors = [factor for factor in range(1, size + 1) if size % factor == 0]
    return {
        "transpose": lambda: tensor.transpose(dim, other),
        "copy": lambda: tensor.contiguous(),
        "unflatten": lambda: tensor.unflatten(dim, (factors[b % len(factors)], -1)),
        "flatten": lambda: tensor.flatten(min(dim, other), max(dim, other)),
        "chunk": lambda: tensor.chunk(2, dim)[-(b % 2)],
        "step": lambda: tensor[(slice(None),) * dim + (slice(b % size, None, 2),)],
        "cat": lambda: torch.cat([tensor.contiguous(), tensor.narrow(dim, 0, 1).contiguous()], dim),
        "restack": lambda: torch.stack(tensor.unbind(dim)[::-1], other).contiguous(),
    }[kind]()


KINDS = ["transpose", "copy", "unflatten", "flatten", "chunk", "step", "cat", "restack"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    moves=st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=6),
    limit=st.sampled_from([4, 64, 2**20]),
    data=st.data(),
)
def test_any_box_after_any_moves_has_the_right_elements_within_the_scratch_limit(moves, limit, data):
    def convert(tensors):
        tensor = torch.stack(list(tensors.values()))
        for move in moves:
            tensor = moved(tensor, *move)
        return {"out": tensor}

    stored = numbered(3, 4, 6)
    whole = convert(stored)["out"]
    origin = tuple(data.draw(st.integers(0, size - 1)) for size in whole.shape)
    sizes = tuple(
        size - first - data.draw(st.integers(0, size - first - 1))
        for size, first in zip(whole.shape, origin, strict=True)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_SCRATCH_BYTES", limit)
        out, _, scratch = fill(convert, stored, origin, sizes)
    assert out.equal(whole[boxes.slices(origin, sizes)]) and scratch <= limit


def test_transposed_experts_are_read_straight_into_their_place():
    def convert(tensors):
        return {"out": torch.stack(list(tensors.values())).transpose(1, 2).contiguous()}

    stored = numbered(8, 4, 6)
    out, read, scratch = fill(convert, stored, (2, 0, 0), (2, 6, 4))
    assert out.equal(convert(stored)["out"][2:4]) and read == {"2": 24, "3": 24} and not scratch


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor + 1,
        lambda tensor: tensor.clone().mul_(2),
        lambda tensor: tensor.half().float(),
        lambda tensor: tensor.view(torch.int32),
        lambda tensor: torch.cat([tensor, tensor.new_zeros(1, 6)]),
    ],
)
def test_what_changes_values_is_not_taken_for_a_move(change):
    results = trace.trace(lambda tensors: {"out": change(tensors["a"])}, {"a": torch.empty(4, 6, device="meta")})
    assert results["out"][1] is None
