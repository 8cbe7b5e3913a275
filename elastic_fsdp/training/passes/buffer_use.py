"""Tells a buffer that a pass only adds or appends to from one that it reads, by the operations that it meets.

The micro-batches' additions to the first kind can be joined afterwards, with the result of running them in turn.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.model.proxy import METADATA, operation_name

Kind = Literal["unused", "adds", "appends", "other"]

_ADDITIONS = frozenset({"add", "sub", "index_add", "scatter_add", "__add__", "__sub__", "__iadd__", "__isub__"})
_CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})
_ALIASES = frozenset({"data", "detach"})


@dataclass(eq=False)
class Use:
    """How one pass has used a buffer so far."""

    kind: Kind = "unused"
    tensors: list[Tensor] = field(default_factory=list)  # The buffer, and its aliases, sums and extensions.

    def observe(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and not tensor.requires_grad:
            tensor.__class__ = _Observed
            vars(tensor)["use"] = self
            self.tensors.append(tensor)
        elif type(tensor) is not _Observed:
            self.note("other")

    def note(self, kind: Kind) -> None:
        self.kind = kind if self.kind in ("unused", kind) else "other"
        if self.kind == "other":
            self.close()  # Nothing more is to be learned, so later operations run at full speed.

    def close(self) -> None:
        """Make the tensors ordinary again."""
        for tensor in self.tensors:
            if type(tensor) is _Observed:
                tensor.__class__ = Tensor  # type: ignore[assignment]
                del vars(tensor)["use"]


class _Observed(Tensor):
    use: Use

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():  # The documented way to go on to torch's own function.
            result = func(*args, **kwargs)
            if not torch.compiler.is_compiling():
                _record(operation_name(func), args, kwargs, result)
        return result


def _record(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if name in METADATA:
        return
    operands = tensors_in((args, kwargs))
    uses = [tensor.use if isinstance(tensor, _Observed) else None for tensor in operands]
    first, *others = uses or [None]
    if name == "data" and others == [first]:  # `buffer.data += x` ends by assigning the alias back.
        if operands[0].data_ptr() == operands[1].data_ptr():
            return
    elif first and all(use is not first for use in others) and "out" not in kwargs:
        along_rows = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) if name in _CONCATENATIONS else None
        if name in _ADDITIONS or name.removesuffix("_") in _ADDITIONS:
            first.note("adds")
        elif along_rows == 0:
            first.note("appends")
        elif name not in _ALIASES:
            first.note("other")
        if first.kind != "other":
            first.observe(result)
        uses = others
    for use in filter(None, uses):
        use.note("other")
