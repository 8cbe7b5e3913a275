"""Tells a buffer that a pass only adds or appends to from one that it reads, by the operations that it meets.

The micro-batches' additions to the first kind can be joined afterwards, with the result of running them in turn.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.model.proxy import METADATA, operation_name
from elastic_fsdp.training.passes.compiler import trace_again

Kind = Literal["unused", "adds", "appends", "other"]

_ADDITIONS = frozenset({"add", "sub", "index_add", "scatter_add", "__add__", "__sub__", "__iadd__", "__isub__"})
_CONCATENATIONS = frozenset({"cat", "concat", "concatenate"})
_ALIASES = frozenset({"data", "detach"})


@dataclass(eq=False)
class Use:
    """How one pass has used a buffer so far."""

    marker: type["_Observed"]
    kind: Kind = "unused"
    tensors: list[Tensor] = field(default_factory=list)  # The buffer, and its aliases, sums and extensions.

    def observe(self, tensor: Tensor) -> None:
        if type(tensor) is Tensor and not tensor.requires_grad and not self.marker.compiled:
            tensor.__class__ = self.marker
            self.marker.uses.add(self)
            vars(tensor)["use"] = self
            self.tensors.append(tensor)
        elif not isinstance(tensor, _Observed):
            self.note("other")

    def note(self, kind: Kind) -> None:
        self.kind = kind if self.kind in ("unused", kind) else "other"
        if self.kind == "other":
            self.close()  # Nothing more is to be learned, so later operations run at full speed.

    def close(self) -> None:
        """Make the tensors ordinary again."""
        self.marker.uses.discard(self)
        for tensor in self.tensors:
            if isinstance(tensor, _Observed):
                tensor.__class__ = Tensor  # type: ignore[assignment]
                del vars(tensor)["use"]


class _Observed(Tensor):
    use: Use
    uses: ClassVar[set[Use]]  # Those that are open.
    compiled: ClassVar[bool] = False  # Whether compiled code takes these buffers. What it does cannot be observed.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _stop_observing(cls)
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():  # The documented way to go on to torch's own function.
            result = func(*args, **kwargs)
            _record(operation_name(func), args, kwargs, result)
        return result


def new_marker() -> type[_Observed]:
    """A class for the buffers that have one name in one class of module, and so meet the same compiled code."""
    return type("Tensor", (_Observed,), {"uses": set()})


@torch.compiler.assume_constant_result  # So it runs while the compiler traces.
def _stop_observing(marker: type[_Observed]) -> None:
    marker.compiled = True
    for use in list(marker.uses):
        use.note("other")
    trace_again()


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
