"""A checksum of a tensor's bits that does not depend on how it is sharded, computed on the tensor's own device.

It is the sum, modulo 2^64, of each word times one odd random number for each of its indices. So the fingerprints of a
tensor's shards add up to that of the whole.
"""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from elastic_fsdp.checkpoint.format.boxes import Shape

MODULUS = 1 << 64
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_WORDS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 23}
_MULTIPLIERS = tuple(each - MODULUS for each in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))

_Factors = Callable[[int, int, int, torch.device], Tensor]


def fingerprints(shards: Iterable[tuple[Tensor, Shape]]) -> list[int]:
    """Of each local shard, with its offsets in the whole. It waits for a GPU only once all its work is queued."""
    factors = functools.lru_cache(maxsize=256)(_factors)
    scratch = functools.cache(_scratch)
    sums = []
    for shard, offsets in shards:
        size = min(shard.itemsize, 4)
        words = shard.detach().reshape(shard.shape or 1).contiguous().view(_WORDS[size])
        *outer, last = offsets or (0,)
        sums.append(_weighted_sum(words, [*outer, last * shard.itemsize // size], factors, scratch(shard.device)))
    return [int(total) % MODULUS for total in sums]


def _weighted_sum(words: Tensor, offsets: list[int], factors: _Factors, scratch: Tensor) -> Tensor:
    if words.numel() <= len(scratch):
        words = scratch[: words.numel()].view(words.shape).copy_(words)
        for dim in reversed(range(words.ndim)):
            words = words.mul_(factors(dim, offsets[dim], words.size(dim), words.device)).sum(-1)
        return words
    dim = next(dim for dim, size in enumerate(words.shape) if size > 1)
    step = max(1, len(scratch) * words.size(dim) // words.numel())
    pieces = enumerate(words.split(step, dim))
    sums = [_weighted_sum(piece, _moved(offsets, dim, n * step), factors, scratch) for n, piece in pieces]
    return torch.stack(sums).sum()


def _scratch(device: torch.device) -> Tensor:
    """New memory for each piece would take several times as long on a CPU, in page faults."""
    return torch.empty(_WORDS_AT_ONCE.get(device.type, _WORDS_AT_ONCE["cpu"]), dtype=torch.int64, device=device)


def _moved(offsets: list[int], dim: int, by: int) -> list[int]:
    return [offset + by * (each == dim) for each, offset in enumerate(offsets)]


def _factors(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    first = ((dim + 1) << 48) + start
    mixed = torch.arange(first, first + count, dtype=torch.int64, device=device)
    for multiplier in _MULTIPLIERS:
        mixed = mixed * multiplier
        mixed = mixed ^ ((mixed >> 32) & 0xFFFFFFFF)
    return mixed | 1
