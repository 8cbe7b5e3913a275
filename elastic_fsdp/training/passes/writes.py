"""Notices writes to a parameter without looking at its values."""

from typing import Any

import torch
from torch import Tensor, nn

DATA: Any = torch._C.TensorBase.data  # Tensor's own property, which the class below hides.


class _WatchedParameter(nn.Parameter):
    """`p.data` hides a write from the version of `p`, but not from the version of the alias that it returns."""

    aliases: list[Tensor]

    def __new__(cls, data: Any = None, requires_grad: bool = True) -> Any:
        return nn.Parameter(data, requires_grad)  # A copy is an ordinary parameter.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.detach(), self.requires_grad).__reduce_ex__(protocol)

    @property
    def data(self) -> Tensor:
        alias = DATA.__get__(self)
        self.aliases.append(alias)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        DATA.__set__(self, value)


class WriteWatch:
    """It uses tensors' versions, which are private, since nothing public counts their changes."""

    def __init__(self, tensor: nn.Parameter) -> None:
        self.tensor = tensor
        self._home = tensor.data  # The memory into which FSDP gathers.
        self._aliases: list[Tensor] = []
        if type(tensor) is nn.Parameter:
            tensor.__class__ = _WatchedParameter
            vars(tensor)["aliases"] = self._aliases
        self.reset()

    def reset(self) -> None:
        self._version = self.tensor._version
        self._address = self.tensor.data_ptr()
        self._aliases.clear()

    def written(self) -> bool:
        if self.tensor.numel() and not self.tensor.untyped_storage().nbytes():
            return False  # FSDP has freed it, as it does for `state_dict()`.
        if self.tensor._version != self._version or self.replaced():
            return True
        return bool(self._aliases) and any(alias._version for alias in self._aliases)

    def replaced(self) -> bool:
        """Whether it was given other memory, by `p.data = ...`."""
        return self.tensor.data_ptr() != self._address

    def set(self, value: Tensor) -> None:
        """Give it values, which neither autograd nor this watch takes for a write."""
        DATA.__get__(self.tensor).copy_(value)

    def move_back(self) -> None:
        """After `p.data = ...`, return the parameter and its new values to its own memory."""
        if self.tensor.data_ptr() != self._home.data_ptr():
            self._home.copy_(self.tensor.detach())
            DATA.__set__(self.tensor, self._home)
