"""Exports a checkpoint's weights as a torch.save file, a safetensors file or a Hugging Face folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from elastic_fsdp.checkpoint.export.folder import Dtype, Files, Model
from elastic_fsdp.checkpoint.export.output import Occupied, Output, Write
from elastic_fsdp.checkpoint.export.tensors import cast
from elastic_fsdp.checkpoint.full import read_full
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.checkpoint.selection import Selection
from elastic_fsdp.errors import CheckpointError, ConfigError
from elastic_fsdp.text import listing


@dataclass(frozen=True)
class Exported:
    step: int
    path: str
    notices: list[str]
    merged: bool  # Whether an adapter went into the weights.
    written: bool  # Otherwise it was all there already.


def export(
    run: str,
    out: str,
    *,
    step: int | str | None = None,
    dtype: Dtype = None,
    optimizer: bool = False,
    adapter: bool = False,
    tokenizer: str | None = None,
    model: str | None = None,
    raw: bool = False,
    exist_ok: bool = False,
) -> Exported:
    """Write a checkpoint to `out`, a path or a URL. Its suffix chooses the format; with none it is a folder.

    It completes an export that was interrupted. With `exist_ok`, it is no error that `out` holds this very export.
    """
    output = Output(out)
    if optimizer and not output.is_torch:
        raise ConfigError("only a torch.save file holds optimizer state; give an output that ends in .pt")
    if (adapter or tokenizer) and not output.is_folder:
        raise ConfigError("--adapter and --tokenizer need a folder; give an output with no file suffix")
    with open_checkpoint(run, step) as whole:
        if ("step",) not in whole.manifest.entries:
            raise CheckpointError(f"{run} was not saved by a run; convert it with DCP's dcp_to_torch_save")
        checkpoint = Selection(whole, model, raw=raw)
        notices = ["these are the averaged weights; --raw exports the trained ones"] if checkpoint.averaged else []
        if checkpoint.models:
            several = f"the run has the models {listing(checkpoint.models)}"
            if output.is_folder:
                raise ConfigError(f"{several}, and a folder holds one; choose it, as in --model {checkpoint.models[0]}")
            notices.append(f"{several}, whose names begin those of their tensors; --model exports one alone")
            if dtype == "original":
                notices.append("the tensors keep their stored dtypes, since only one model alone has an original")
        chosen = Model(checkpoint, dtype)
        values = [key[1] for key in checkpoint.manifest.entries if key[0] == "model" and key[1] not in chosen.stored]
        files: Files
        if output.is_torch:
            files = {output.name: partial(_write_torch, checkpoint, chosen.dtypes, optimizer)}
        elif values:
            raise CheckpointError(f"{values[0]} is not a tensor, which safetensors cannot hold; export to a .pt file")
        elif output.is_folder:
            files = chosen.adapter(tokenizer) if adapter else chosen.folder(tokenizer)
        else:
            files = {output.name: chosen.safetensors()}
        written = output.write(files)
        if not written and not exist_ok:
            raise Occupied(f"{output.uri} holds this very export already, and export never overwrites")
        merged = output.is_folder and chosen.has_adapter and not adapter
        if merged:
            notices.append("the LoRA adapter is merged into the weights; --adapter exports the adapter alone")
        return Exported(checkpoint.read([("step",)])[("step",)], output.uri, notices + chosen.notices, merged, written)


def _write_torch(checkpoint: Checkpoint, dtypes: Mapping[str, torch.dtype], optimizer: bool, write: Write) -> None:
    full = read_full(checkpoint, optimizer=optimizer)
    model = full["model"]
    if not optimizer:
        del full["optimizer"]
    for name, value in model.items():
        if isinstance(value, torch.Tensor):
            model[name] = cast(name, value, dtypes.get(name))
    for alias, first in checkpoint.manifest.ties.items():
        if alias[0] == first[0] == "model":
            model[alias[1]] = model[first[1]]
    failures: list[BaseException] = []

    def guarded(data: Any) -> int:
        try:
            write(data)
        except BaseException as error:
            failures.append(error)
            raise
        return len(data)

    file: Any = SimpleNamespace(write=guarded, flush=lambda: None)
    try:
        torch.save(full, file)
    except RuntimeError:
        if failures:  # torch has put an error of its own in its place.
            raise failures[0] from None
        raise
