"""Tells which of a rank's shards have changed since the last look, in a time that does not follow their size.

A sealed shard's memory is marked copy-on-write, with nobody to share it with. torch takes that mark off, at no cost,
whenever anything asks for an address to write to, by whichever alias: so it shows `p.data.mul_(...)`, which
`p._version` misses. Reading may take it off too, so a fingerprint then decides. A few bytes of each shard are
compared as well, for code that had the address from before.
"""

import itertools
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from elastic_fsdp.checkpoint.io.local_shards import ShardLocator
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.training.frozen.fingerprint import fingerprints

_SAMPLE_BYTES = 128


@dataclass
class _Seal:
    sample: tuple[object, ...]
    stamp: tuple[object, ...] = ()
    fingerprint: int | None = None  # Of this rank's shard, once one has been needed.


class Seals:
    """Parameters go by their names. It uses no collectives."""

    def __init__(self) -> None:
        self._seals: dict[str, _Seal] = {}
        self._locator = ShardLocator()

    @torch.no_grad()
    def changed(self, parameters: Mapping[str, Tensor], *, distrust: Collection[str] = ()) -> set[str]:
        """Those that are new, or differ from the last call's. Of those in `distrust`, every byte is read anyway.

        Until a parameter has a fingerprint, only its sample shows a change.
        """
        before = self._seals
        samples = {name: (parameters[name].dtype, data) for name, data in _samples(parameters).items()}
        same = {name for name, sample in samples.items() if name in before and before[name].sample == sample}
        self._seals = {name: before[name] if name in same else _Seal(samples[name]) for name in parameters}
        doubtful = [name for name in same if name in distrust or not self._intact(name, parameters[name])]
        for name, found in zip(doubtful, self._read({name: parameters[name] for name in doubtful}), strict=True):
            if self._seals[name].fingerprint not in (None, found):
                same.remove(name)
            self._seals[name].fingerprint = found
        return parameters.keys() - same

    @torch.no_grad()
    def fingerprints(self, parameters: Mapping[str, Tensor]) -> dict[str, int]:
        """Of this rank's shards. Call it after `changed`, with nothing written in between."""
        unknown = {name: each for name, each in parameters.items() if self._seals[name].fingerprint is None}
        for name, found in zip(unknown, self._read(unknown), strict=True):
            self._seals[name].fingerprint = found
        return {name: self._seals[name].fingerprint or 0 for name in parameters}

    @torch.no_grad()
    def seal(self, parameters: Mapping[str, Tensor]) -> None:
        """Call it after `changed` and after any copying, with nothing written in between."""
        for name, parameter in parameters.items():
            if not self._intact(name, parameter):
                self._seals[name].stamp = _stamp(parameter)
                with suppress(RuntimeError):  # Memory from another allocator stays unsealed, and is read each time.
                    torch._lazy_clone(local(parameter))

    def _intact(self, name: str, parameter: Tensor) -> bool:
        shard = local(parameter)
        is_marked = not shard.numel() or torch._C._is_cow_tensor(shard)  # type: ignore[attr-defined]
        return is_marked and self._seals[name].stamp == _stamp(parameter)

    def _read(self, parameters: Mapping[str, Tensor]) -> list[int]:
        shards = [self._locator.locate(name, parameter) for name, parameter in parameters.items()]
        found = iter(fingerprints(filter(None, shards)))
        return [next(found) if shard else 0 for shard in shards]


def _stamp(parameter: Tensor) -> tuple[object, ...]:
    shard = local(parameter)
    return shard.untyped_storage(), shard.storage_offset(), shard.shape, shard.stride(), shard.dtype, parameter._version


def _samples(parameters: Mapping[str, Tensor]) -> dict[str, bytes]:
    """A few bytes of each shard, evenly spread. They come from each device in one copy."""
    samples = dict.fromkeys(parameters, b"")
    by_device: dict[torch.device, dict[str, Tensor]] = {}
    for name, parameter in parameters.items():
        if (shard := local(parameter)).numel():
            data = shard.detach().reshape(-1).view(torch.uint8)
            by_device.setdefault(shard.device, {})[name] = data[:: len(data) // _SAMPLE_BYTES | 1]
    for views in by_device.values():
        joined = torch.cat(list(views.values())).cpu().numpy().tobytes()
        bounds = itertools.pairwise(itertools.accumulate(map(len, views.values()), initial=0))
        samples |= {name: joined[low:high] for name, (low, high) in zip(views, bounds, strict=True)}
    return samples
