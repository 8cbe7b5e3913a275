"""Exports a checkpoint's weights as a torch.save file, a safetensors file or a Hugging Face folder."""

import json
import os
import shutil
import statistics
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from elastic_fsdp.checkpoint.export.peft import Weight, Weights, adapter_weights, merged_weights
from elastic_fsdp.checkpoint.export.tokenizer import tokenizer_files
from elastic_fsdp.checkpoint.format.manifest import dtype_name
from elastic_fsdp.checkpoint.full import read_full
from elastic_fsdp.checkpoint.importers.safetensors_file import DTYPES
from elastic_fsdp.checkpoint.importers.torch_file import TORCH_SUFFIXES
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import open_checkpoint
from elastic_fsdp.checkpoint.selection import Selection
from elastic_fsdp.errors import CheckpointError, ConfigError, StorageError
from elastic_fsdp.text import listing

SHARD_BYTES = 5 * 10**9  # The most in one file of a Hugging Face folder.
BATCH_BYTES = 128 * 2**20  # The most that is read at a time.
_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Exported:
    step: int
    path: str
    notices: list[str]


def export(
    run: str,
    out: str,
    *,
    step: int | str | None = None,
    dtype: torch.dtype | None = None,
    optimizer: bool = False,
    adapter: bool = False,
    tokenizer: str | None = None,
    model: str | None = None,
    raw: bool = False,
) -> Exported:
    """Write a checkpoint to `out`, whole or not at all. Its suffix chooses the format; with none it is a folder."""
    if "://" in out:
        raise ConfigError("export writes to a local path; upload the result afterwards")
    target = Path(os.path.abspath(os.path.expanduser(out)))
    is_torch = target.suffix.lower() in TORCH_SUFFIXES
    is_folder = not is_torch and target.suffix.lower() != ".safetensors"
    if optimizer and not is_torch:
        raise ConfigError("only a torch.save file holds optimizer state; give an output that ends in .pt")
    if (adapter or tokenizer) and not is_folder:
        raise ConfigError("--adapter and --tokenizer need a folder; give an output with no file suffix")
    with open_checkpoint(run, step) as whole, _atomic_output(target, is_folder) as staged:
        if ("step",) not in whole.manifest.entries:
            raise CheckpointError(f"{run} was not saved by a run; convert it with DCP's dcp_to_torch_save")
        checkpoint = Selection(whole, model, raw=raw)
        notices = ["these are the averaged weights; --raw exports the trained ones"] if checkpoint.averaged else []
        if checkpoint.models:
            several = f"the run has the models {listing(checkpoint.models)}"
            if is_folder:
                raise ConfigError(f"{several}, and a folder holds one; choose it, as in --model {checkpoint.models[0]}")
            notices.append(f"{several}, whose names begin those of their tensors; --model exports one alone")
        if is_torch:
            _write_torch(checkpoint, staged, dtype, optimizer)
        elif is_folder:
            notices += _write_folder(checkpoint, staged, dtype, adapter, tokenizer)
        else:
            _write_safetensors(checkpoint, staged, {name: Weight(name) for name in _shapes(checkpoint)}, dtype)
        return Exported(checkpoint.read([("step",)])[("step",)], str(target), notices)


@contextmanager
def _atomic_output(target: Path, is_folder: bool) -> Iterator[Path]:
    """Yield a scratch path, which becomes `target` once the block has ended and the bytes are on the disk."""
    scratch = None
    try:
        # An empty folder is filled, not replaced: it may be a mount point, or someone's working directory.
        fill = is_folder and target.is_dir() and not any(target.iterdir())
        if not fill:
            _refuse_existing(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".export-", suffix=".partial", dir=target if fill else target.parent))
        staged = scratch / target.name
        if is_folder:
            staged.mkdir()
        yield staged
        files = list(staged.iterdir()) if is_folder else [staged]
        for path in files:
            with open(path, "rb") as file:
                os.fsync(file.fileno())
        # The files by which a loader recognises a model go last.
        files.sort(key=lambda path: path.name in ("config.json", "adapter_config.json"))
        moves = {path: target / path.name for path in files} if fill else {staged: target}
        for path, final in moves.items():
            _refuse_existing(final)
            os.rename(path, final)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror or error}; choose another place") from None
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ConfigError(f"{path} exists, and export never overwrites; choose another name, or remove it first")


def _shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The shape of each of the model's tensors. Raises if it has anything else."""
    entries = {str(key[1]): entry for key, entry in checkpoint.manifest.entries.items() if key[0] == "model"}
    if values := [name for name, entry in entries.items() if not entry.is_tensor]:
        raise CheckpointError(f"{values[0]} is not a tensor, which safetensors cannot hold; export to a .pt file")
    return {name: entry.shape or () for name, entry in entries.items()}


def _write_torch(checkpoint: Checkpoint, path: Path, dtype: torch.dtype | None, optimizer: bool) -> None:
    full = read_full(checkpoint, optimizer=optimizer)
    model = full["model"]
    if not optimizer:
        del full["optimizer"]
    for name, value in model.items():
        if isinstance(value, torch.Tensor):
            model[name] = _cast(name, value, dtype)
    for alias, first in checkpoint.manifest.ties.items():
        if alias[0] == first[0] == "model":
            model[alias[1]] = model[first[1]]
    with open(path, "wb") as file:
        torch.save(full, file)


def _write_folder(
    checkpoint: Checkpoint, folder: Path, dtype: torch.dtype | None, adapter: bool, tokenizer: str | None
) -> list[str]:
    """Write the weights, and for a transformers model all else that `from_pretrained` reads. Returns notices."""
    shapes = _shapes(checkpoint)
    notices = []
    key = ("export", "hf")
    hf = checkpoint.read([key])[key] if key in checkpoint.manifest.entries else {}
    peft = hf.get("peft") or {}
    if adapter and not peft:
        raise ConfigError("the run did not train a peft adapter; leave out --adapter")
    if hf or tokenizer:
        files = tokenizer_files(tokenizer or hf.get("name_or_path"), required=tokenizer is not None)
        for name, data in files.items():
            (folder / name).write_bytes(data)
        if not files:
            notices.append("no tokenizer was found where the model came from; give one with --tokenizer")
    if adapter:
        _write_safetensors(checkpoint, folder / "adapter_model.safetensors", adapter_weights(shapes, peft), dtype)
        (folder / "adapter_config.json").write_text(peft["config"], encoding="utf-8")
        return notices
    weights = merged_weights(shapes, peft) if peft else {name: Weight(name) for name in shapes}
    if peft:
        notices.append("the LoRA adapter is merged into the weights; --adapter exports the adapter alone")
    if hf:
        config = json.loads(hf["config"])
        _drop_tied_head(checkpoint, weights, config)
        floats = [meta.dtype for meta in _on_meta(checkpoint, weights, dtype).values() if meta.is_floating_point()]
        _set_dtype(config, dtype_name(statistics.mode(floats or [torch.float32])))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        if hf.get("generation_config"):
            (folder / "generation_config.json").write_text(hf["generation_config"], encoding="utf-8")
    exported = _on_meta(checkpoint, weights, dtype)
    # Only transformers knows what to do with several files.
    shards = _batches(exported, SHARD_BYTES) if hf else [list(weights)]
    file_of: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_safetensors(checkpoint, folder / file, {name: weights[name] for name in shard}, dtype)
        file_of |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(meta.nbytes for meta in exported.values())}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return notices


def _drop_tied_head(checkpoint: Checkpoint, weights: Weights, config: dict[str, Any]) -> None:
    """Leave out an output layer that transformers ties again. Any other tied name is written as a copy."""
    if "lm_head.weight" not in weights or not config.get("tie_word_embeddings"):
        return
    keys = {name: ("model", weight.name) for name, weight in weights.items() if not weight.down}
    firsts = {name: checkpoint.manifest.ties.get(key, key) for name, key in keys.items()}
    if firsts.pop("lm_head.weight", None) in firsts.values():
        del weights["lm_head.weight"]
    else:  # An adapter or the recipe has untied it, and transformers must not tie it again.
        config["tie_word_embeddings"] = False


def _set_dtype(config: dict[str, Any], name: str) -> None:
    config.pop("torch_dtype", None)
    config["dtype"] = name
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict) and {"dtype", "torch_dtype"} & part.keys():
            _set_dtype(part, name)


def _write_safetensors(checkpoint: Checkpoint, path: Path, weights: Weights, dtype: torch.dtype | None) -> None:
    """Stream the file. The safetensors library would want all of its tensors in memory at once."""
    exported = _on_meta(checkpoint, weights, dtype)
    # The widest first, so that every tensor is aligned.
    weights = {name: weights[name] for name in sorted(weights, key=lambda name: -exported[name].itemsize)}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in weights:
        meta = exported[name]
        if meta.dtype not in _CODES:
            raise CheckpointError(f"{name} is {meta.dtype}, which safetensors cannot hold; export to a .pt file")
        header[name] = {"dtype": _CODES[meta.dtype], "shape": meta.shape, "data_offsets": [end, end + meta.nbytes]}
        end += meta.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for batch in _batches(_on_meta(checkpoint, weights, None), BATCH_BYTES):
            file.writelines(_tensor_bytes(checkpoint, {name: weights[name] for name in batch}, dtype))


def _tensor_bytes(checkpoint: Checkpoint, weights: Weights, dtype: torch.dtype | None) -> Iterator[Any]:
    needed = {part for weight in weights.values() for part in (weight.name, weight.down, weight.up) if part}
    stored = {key[1]: tensor for key, tensor in checkpoint.read([("model", name) for name in needed]).items()}
    for name, weight in weights.items():
        tensor = stored[weight.name]
        wanted = dtype or tensor.dtype
        if weight.down:
            precise = torch.promote_types(tensor.dtype, torch.float32)
            up, down = stored[weight.up].to(precise), stored[weight.down].to(precise)
            factors = (down.T, up.T) if weight.transposed else (up, down)
            tensor = torch.addmm(tensor.to(precise), *factors, alpha=weight.scaling)
        yield _cast(name, tensor, wanted).contiguous().reshape(-1).view(torch.uint8).numpy()


def _cast(name: str, tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype in (None, tensor.dtype) or not tensor.is_floating_point():
        return tensor
    converted = tensor.to(dtype)
    if converted.isinf().any() and (converted.isinf() & tensor.isfinite()).any():
        raise CheckpointError(f"{name} has values too large for {dtype}; export as bfloat16 or float32")
    return converted


def _on_meta(checkpoint: Checkpoint, weights: Weights, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    """The weights as they will be exported, on the meta device."""
    tensors = {}
    for name, weight in weights.items():
        entry = checkpoint.manifest.entries["model", weight.name]
        wanted = dtype if dtype and entry.torch_dtype.is_floating_point else entry.torch_dtype
        tensors[name] = torch.empty(entry.shape or (), dtype=wanted, device="meta")
    return tensors


def _batches(tensors: Mapping[str, torch.Tensor], limit: int) -> list[list[str]]:
    """The names, in order, in groups of at most `limit` bytes. A larger tensor stands alone."""
    batches: list[list[str]] = [[]]
    total = 0
    for name, tensor in tensors.items():
        if batches[-1] and total + tensor.nbytes > limit:
            batches.append([])
            total = 0
        batches[-1].append(name)
        total += tensor.nbytes
    return batches
