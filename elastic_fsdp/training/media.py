"""Text and images that training code logs: checked, encoded, and handed to the driver, which stores them."""

import io
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.distributed.tensor import DTensor

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import size
from elastic_fsdp.training.reports import LoggedImage, LoggedText, Notice

MAX_NAME = 200  # Characters.
MAX_SAMPLES = 1024  # Texts or images in one call.
MAX_TEXT_BYTES = 2**20  # In one call.
MAX_PIXELS = 2**23  # In one call.
MAX_STEP_CALLS = 256
MAX_STEP_BYTES = 64 * 2**20
_CHANNELS = (1, 3, 4)
_ROUNDING = 0.01  # By this much a float may lie outside [0, 1].


class Media:
    """Rank 0's. The step is None until the state is restored, and what is logged before that belongs to step 0."""

    def __init__(self, send: Callable[[object], None]) -> None:
        self._send = send
        self._early: list[LoggedText | LoggedImage] = []
        self._step: int | None = None
        self._calls = 0
        self._bytes = 0

    def text(self, step: int | None, name: str, text: Any) -> None:
        call = _describe("log_text", name)
        texts = [text] if isinstance(text, str) else text
        if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
            raise RecipeError(f"{call} takes a string or a list of strings; decode or format what it was given")
        _check_count(call, len(texts))
        encoded = [each.encode(errors="replace") for each in texts]  # Half a surrogate pair could not be stored.
        nbytes = sum(map(len, encoded))
        if nbytes > MAX_TEXT_BYTES:
            raise RecipeError(f"{call} was given {size(nbytes)}, and takes {size(MAX_TEXT_BYTES)}; log less of it")
        self._log(call, step, LoggedText(0, str(name), [each.decode() for each in encoded]), nbytes)

    def image(self, step: int | None, name: str, image: Any) -> None:
        call = _describe("log_image", name)
        samples = _samples(call, image)
        grid = _grid(call, samples)
        if not all(map(_in_range, samples)):
            self._send(Notice(f"{call} was given floats outside [0, 1], which are clipped; scale them to that range"))
        file = io.BytesIO()
        grid.save(file, "PNG", compress_level=1)  # The other ranks wait for this.
        self._log(call, step, LoggedImage(0, str(name), file.getvalue(), *grid.size), file.tell())

    def restored(self, *, new_run: bool) -> None:
        """The code before the loop runs in every generation, and is heard only at the start of the run."""
        for report in self._early if new_run else ():
            self._send(report)
        self._early = []

    def _log(self, call: str, step: int | None, report: LoggedText | LoggedImage, nbytes: int) -> None:
        if step != self._step:
            self._step, self._calls, self._bytes = step, 0, 0
        if self._calls == MAX_STEP_CALLS or self._bytes + nbytes > MAX_STEP_BYTES:
            raise RecipeError(
                f"{call} goes beyond what one step may log, which is {size(MAX_STEP_BYTES)} in {MAX_STEP_CALLS} "
                "calls; log a few samples, and write the others to files of your own"
            )
        self._calls += 1
        self._bytes += nbytes
        if step is None:
            self._early.append(report)
        else:
            self._send(replace(report, step=step))


def _describe(method: str, name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME):
        raise RecipeError(
            f"job.{method} takes a name first, of 1 to {MAX_NAME} printable characters, but was given {name!r:.60}"
        )
    return f"job.{method}({name!r}, ...)"


def _check_count(call: str, samples: int) -> None:
    if not 0 < samples <= MAX_SAMPLES:
        raise RecipeError(f"{call} was given {samples:,} samples; give it 1 to {MAX_SAMPLES:,}")


def _samples(call: str, image: Any) -> list[Any]:
    """Return PIL images, and tensors or arrays with the channels last. Nothing is copied before its size is known."""
    samples: list[Any] = []
    for each in image if isinstance(image, list | tuple) else [image]:
        if isinstance(each, Image.Image):
            samples.append(each)
        elif isinstance(each, DTensor):
            raise RecipeError(f"{call} was given a sharded tensor; call full_tensor() on all ranks, and log that")
        elif isinstance(each, torch.Tensor | np.ndarray):
            batch = _as_batch(call, each.detach() if isinstance(each, torch.Tensor) else each)
            _check_count(call, len(batch))
            samples.extend(batch)
        else:
            raise RecipeError(
                f"{call} takes a tensor, an array, a PIL image or a list of those, not a {type(each).__name__}"
            )
    _check_count(call, len(samples))
    return samples


def _as_batch(call: str, values: Any) -> Any:
    batch = values[None, None] if values.ndim == 2 else values[None] if values.ndim == 3 else values
    if batch.ndim == 4 and all(batch.shape):
        first, last = batch.shape[1] in _CHANNELS, batch.shape[3] in _CHANNELS
        # Where both would do, each library's own order is meant.
        if first and (not last or values.ndim == 2 or isinstance(values, torch.Tensor)):
            return batch.swapaxes(1, 2).swapaxes(2, 3)
        if last:
            return batch
    raise RecipeError(
        f"{call} was given the shape {tuple(values.shape)}; give HW, CHW, HWC, NCHW or NHWC, with 1, 3 or 4 channels"
    )


def _grid(call: str, samples: list[Any]) -> Image.Image:
    sizes = [each.size if isinstance(each, Image.Image) else (each.shape[1], each.shape[0]) for each in samples]
    width, height = map(max, zip(*sizes, strict=True))
    if not 0 < (pixels := len(samples) * width * height) <= MAX_PIXELS:
        raise RecipeError(f"{call} was given {pixels:,} pixels, and takes up to {MAX_PIXELS:,}; log fewer or smaller")
    images = [each if isinstance(each, Image.Image) else _to_pil(call, each) for each in samples]
    if wide := [image.mode for image in images if image.mode.startswith(("I", "F"))]:
        raise RecipeError(f"{call} was given a PIL image of mode {wide[0]}; scale it to 8 bits, or to floats in [0, 1]")
    gray = all(image.mode in ("1", "L") for image in images)
    mode = "RGBA" if any(image.has_transparency_data for image in images) else "L" if gray else "RGB"
    columns = math.ceil(math.sqrt(len(images)))
    grid = Image.new(mode, (columns * width, math.ceil(len(images) / columns) * height))
    for number, image in enumerate(images):
        grid.paste(image.convert(mode), (number % columns * width, number // columns * height))
    return grid


def _in_range(sample: Any) -> bool:
    if isinstance(sample, Image.Image) or sample.dtype in (torch.uint8, np.uint8):
        return True
    return float(sample.min()) >= -_ROUNDING and float(sample.max()) <= 1 + _ROUNDING


def _to_pil(call: str, values: Any) -> Image.Image:
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    if values.dtype.kind in "fb":
        # A model's output may be anything, and a picture is no reason to end a run.
        values = np.rint(np.nan_to_num(values.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    elif values.dtype != np.uint8:
        raise RecipeError(f"{call} was given {values.dtype}; give uint8, or floats in [0, 1]")
    return Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
