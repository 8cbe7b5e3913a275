"""The model FLOPs of a rank's micro-batches on a GPU, and what that GPU could do at best."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # Its documented home, despite the underscore.
from torch.utils.flop_counter import FlopCounterMode

from elastic_fsdp.data.shares import MicroBatch
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.training.batches import tensors_in
from elastic_fsdp.training.passes.compiler import compiled_graphs

# Dense bf16 TFLOP/s from NVIDIA's data sheets, by the words in a GPU's name. The first that fits counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "GH200": 989,
    "B200": 2250,
    "GB200": 2500,
    "A100": 312,
    "A10": 125,
    "A10G": 70,
    "A40": 150,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
}


def peak_flops(gpu_name: str) -> float:
    """NaN for a GPU that is not listed."""
    words = set(gpu_name.replace("-", " ").split())
    return next((1e12 * peak for name, peak in _PEAKS.items() if words.issuperset(name.split())), math.nan)


class FlopMeter:
    """Asks the recipe, or else counts one micro-batch and takes the others to cost the same for each element.

    Counting can change the choice of kernels, and would undo `torch.compile`. So it needs `may_count`, and waits for
    the second step, by which any compiling has shown.
    """

    def __init__(self, stated: Callable[[Any], Any] | None, *, may_count: bool) -> None:
        self._stated = stated
        self._may_count = may_count and stated is None
        self._stepped = False
        self._per_element = math.nan
        self._total = 0.0

    @contextmanager
    def micro_batch(self, micro: MicroBatch) -> Iterator[None]:
        """Run the forward and the backward pass in this block."""
        if micro.index is None:
            yield
        elif self._stated:
            flops = self._stated(micro.batch)
            if isinstance(flops, bool) or not hasattr(flops, "__float__"):
                raise RecipeError(f"Recipe.flops must return a number, but returned a {type(flops).__name__}")
            self._total += float(flops)
            yield
        else:
            elements = sum(tensor.numel() for tensor in tensors_in(micro.batch)) or micro.size
            counter = _Counter() if self._may_count and self._stepped and not compiled_graphs() else None
            with counter or nullcontext():
                yield
            if counter:
                self._per_element = (counter.flops or math.nan) / elements
                self._may_count = False
            self._total += self._per_element * elements

    def end_step(self) -> float:
        """The FLOPs since the last call, or NaN where they are not known."""
        total, self._total, self._stepped = self._total, 0.0, True
        return total


class _Counter(TorchDispatchMode):
    """Uses torch's formulas. Its own mode would also decompose operations, and count what is recomputed."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0.0
        self._formulas = FlopCounterMode(display=False).flop_registry

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        # Gradients are recorded within a backward pass only where it runs a forward pass again. Nothing public tells
        # that a backward pass is running.
        recomputed = torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0
        if not recomputed and (formula := self._formulas.get(func.overloadpacket)):
            try:
                self.flops += formula(*args, **kwargs, out_val=result)
            except Exception:  # They refuse some shapes that the kernels take.
                self.flops = math.nan
        return result
