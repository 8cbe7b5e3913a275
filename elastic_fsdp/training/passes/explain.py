"""Names the user's line, and the way out of the errors with which FSDP meets code that a plain loop would run."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.tracebacks import folder_of, user_traceback

TORCH = folder_of("torch")
PACKAGE = folder_of("elastic_fsdp")
_FEWER_BLOCKS = "or leave that block out of blocks="
# By words of torch's message, since these errors have no types of their own.
_CAUSES = {
    ("mixed torch.Tensor and DTensor",): (
        "a sharded tensor, such as a copy of a parameter for an average, meets an ordinary one. Call "
        ".full_tensor() on it, on every worker. Outside a micro-batch, call a model itself and not its parts, or "
        "call them in job.collect, where generate() belongs too"
    ),
    ("RegisterPostBackwardFunction", "inplace"): (
        f"a block changes its input in place, which FSDP does not allow. Use inplace=False, {_FEWER_BLOCKS}"
    ),
    ("Found dtype Float but expected BFloat16",): (
        "a loss function is given the model's bf16 output beside float32 targets. Call .float() on the output"
    ),
    (
        "Inference tensors",
    ): "a tensor from torch.inference_mode() is used where its version counts. Use torch.no_grad()",
    ("storage of size 0",): (
        "a block's parameter is used after FSDP has freed it: through a view of it that outlives the block's forward "
        f"pass, or by a result that the block does not return. Clone the view, return the result, {_FEWER_BLOCKS}"
    ),
}
_CAUSES["not supported with DTensor",] = _CAUSES["does not have a sharding strategy",] = (
    "this operation does not work on a sharded tensor. Do it on p.full_tensor(), on every worker, and write the result "
    "back with p.copy_(distribute_tensor(whole, p.device_mesh, p.placements))"
)
_CAUSES["Inplace update to inference tensor",] = _CAUSES["Inference tensors",]
_CAUSES["not supported for tensor subclasses",] = _CAUSES["invalid python storage",] = (
    "a sharded tensor is saved or converted, as by save_pretrained or numpy(). Call .full_tensor() on it first, on "
    "every worker. The run's checkpoints hold the whole model: take it from load_full(run) or `elastic-fsdp export`"
)
_CAUSES["through the graph a second time",] = (
    "the loss uses a tensor whose graph an earlier backward pass has freed. If it is from another micro-batch or an "
    "earlier walk of the step, work it out again in this one"
)
_CAUSES["data is not allocated",] = _CAUSES["storage of size 0",]


def user_line() -> str:
    """The file and line of the innermost running code that is not Python's, torch's or this package's."""
    places = (
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__") not in ("contextlib", "functools", "pickle")
    )
    return next((f"{file}:{line}" for file, line in places if not file.startswith((TORCH, PACKAGE))), "your code")


@contextmanager
def explaining_deepcopy(message: str) -> Iterator[None]:
    """FSDP refuses to copy a sharded model with an error that has no type of its own."""
    try:
        yield
    except AssertionError as error:
        if "deepcopy" not in str(error):
            raise
        raise RecipeError(message) from error


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        for words, cause in _CAUSES.items():
            if all(word in str(error) for word in words):
                raise RecipeError(f"{cause}.\n{user_traceback(error)}") from error
        raise
