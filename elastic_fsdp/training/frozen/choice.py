"""Which of the frozen weights a snapshot leaves out, because an earlier one has them. All ranks choose alike."""

from collections.abc import Collection, Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from elastic_fsdp.checkpoint.format.manifest import Key, State, dotted
from elastic_fsdp.checkpoint.io.local_shards import is_writer
from elastic_fsdp.checkpoint.outline import is_ordinary
from elastic_fsdp.distributed.dtensor import local
from elastic_fsdp.distributed.mesh import global_rank
from elastic_fsdp.training.frozen.fingerprint import MODULUS
from elastic_fsdp.training.frozen.seals import Seals

# Less than this is not worth a checkpoint that refers outside itself.
MIN_BYTES = 256 << 10
_MIN_SHARE = 1 / 3  # Of the other parameters' bytes.


class FrozenChoice:
    """Make it before the first step, with the keys that the restored state had kept apart.

    A weight that changes leaves the choice at once. One that is to join has all the others stored again, so it joins
    only when saving it each time has cost as much as that, and as much as all that have ever left.
    """

    def __init__(self, parameters: Mapping[str, Tensor], restored: Collection[Key] = ()) -> None:
        self.fingerprints: dict[Key, str] = {}  # Of the chosen tensors, by their first keys in the state.
        self._parameters = parameters
        self._nbytes = {name: parameter.numel() * parameter.itemsize for name, parameter in parameters.items()}
        self._chosen = set(restored)
        self._spent = 0  # Bytes that saves have written of weights which could have been chosen.
        self._left = 0
        self._seals = Seals()
        self._watched = self._frozen()
        self._seals.changed(self._watched)
        self.seal()

    def update(self, state: State, *, save: bool = False, thorough: bool = False) -> None:
        """Choose for this state. It is collective. Call `seal` before anything can write to the weights again.

        `thorough` reads every byte of the chosen weights that are on a GPU, where that takes milliseconds.
        """
        self._watched = self._frozen()
        names = self._names(state)
        chosen_names = {names[key] for key in self._chosen if key in names}
        distrust = {name for name in chosen_names if thorough and local(self._watched[name]).is_cuda}
        changed = self._seals.changed(self._watched, distrust=distrust)
        flags = _summed([name in changed for name in names.values()])
        still = {key for key, flag in zip(names, flags, strict=True) if not flag}

        def nbytes(keys: Iterable[Key]) -> int:
            return sum(self._nbytes[names[key]] for key in keys)

        chosen, others = self._chosen & still, still - self._chosen
        self._left += nbytes(self._chosen & names.keys() - still)
        if self._is_worth_it(nbytes(others), beside=nbytes(chosen)):
            self._spent += nbytes(others) * save
            if self._spent >= nbytes(chosen) + self._left:
                chosen, self._spent = still, 0
        self._chosen = chosen if self._is_worth_it(nbytes(chosen)) else set()
        if self._chosen != self.fingerprints.keys():
            self.fingerprints = self._fingerprints({key: name for key, name in names.items() if key in self._chosen})

    def seal(self) -> None:
        self._seals.seal(self._watched)

    def _frozen(self) -> dict[str, Tensor]:
        frozen = {name: p for name, p in self._parameters.items() if not p.requires_grad and is_ordinary(p)}
        return frozen if self._is_worth_it(sum(self._nbytes[name] for name in frozen)) else {}

    def _names(self, state: State) -> dict[Key, str]:
        """The watched parameters that the model's state has, by their first keys."""
        unseen = {id(parameter): name for name, parameter in self._watched.items()}
        firsts = {key: unseen.pop(id(value)) for key, value in state.items() if id(value) in unseen}
        return {key: name for key, name in firsts.items() if key[0] == "model"}

    def _is_worth_it(self, nbytes: int, beside: int = 0) -> bool:
        return nbytes >= max(MIN_BYTES, _MIN_SHARE * (sum(self._nbytes.values()) - beside - nbytes))

    def _fingerprints(self, names: dict[Key, str]) -> dict[Key, str]:
        own = self._seals.fingerprints({name: self._watched[name] for name in names.values()})
        shares = [own[name] * is_writer(dotted(key), self._watched[name], global_rank()) for key, name in names.items()]
        sums = _summed([half for share in shares for half in divmod(share, 1 << 32)])
        wholes = ((high << 32) + low for high, low in zip(sums[::2], sums[1::2], strict=True))
        return {key: f"{whole % MODULUS:016x}" for key, whole in zip(names, wholes, strict=True)}


def _summed(numbers: list[int]) -> list[int]:
    """Over all ranks."""
    if not numbers:
        return []
    sums = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    dist.all_reduce(sums)
    return sums.tolist()
