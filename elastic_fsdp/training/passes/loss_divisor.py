"""Finds what a mean loss was divided by, in the last few operations of its graph."""

from typing import Any, cast

from torch import Tensor

_MEAN = 1  # torch's code for reduction="mean".
_MAX_DEPTH = 8
_LINEAR = ("AddBackward", "SubBackward", "MulBackward", "NegBackward", "ToCopyBackward", "CloneBackward")


def divisor_of(loss: Tensor) -> Tensor | float:
    """The number of terms in the loss's first mean, times any constant that it is divided by. 1 if none is found."""
    divisor: Tensor | float = 1.0
    node: Any = loss.grad_fn
    for _ in range(_MAX_DEPTH):
        name = node.name() if node else ""
        # A node's `_saved_` attributes are documented, despite the underscore.
        if name.startswith("NllLoss") and node._saved_reduction == _MEAN:
            return divisor * _saved_number(node, "total_weight")
        if name == "MeanBackward0":
            return divisor * node._saved_self_sym_numel
        if name == "DivBackward0":
            if not node.next_functions[1][0]:  # A divisor with a gradient is no count.
                divisor = divisor * _saved_number(node, "other")
        elif not name.startswith(_LINEAR):
            break
        node = next((earlier for earlier, _ in node.next_functions if earlier), None)
    return divisor


def _saved_number(node: Any, name: str) -> Tensor | float:
    if getattr(node, f"_raw_saved_{name}").unpack_hook:  # Reading it would recompute a block.
        return 1.0
    value = getattr(node, f"_saved_{name}")
    if type(value) is Tensor and value.is_cpu and not value.dim():
        # It may stand for a Python number, on which no dispatch mode can run an operator.
        return cast(float, value.tolist())
    return value.detach().reshape(()) if value.numel() == 1 else 1.0
