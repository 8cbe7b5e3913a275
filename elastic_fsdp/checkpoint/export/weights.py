"""A checkpoint's weights as files that other tools load."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from elastic_fsdp.checkpoint.export.peft import Weight, adapter_weights, merged_weights
from elastic_fsdp.checkpoint.export.tokenizer import tokenizer_files
from elastic_fsdp.checkpoint.full import read_full
from elastic_fsdp.checkpoint.importers.safetensors_file import DTYPES
from elastic_fsdp.checkpoint.importers.torch_file import TORCH_SUFFIXES
from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.locate import reading
from elastic_fsdp.errors import CheckpointError, ConfigError, StorageError

SHARD_BYTES = 5 * 10**9
BATCH_BYTES = 128 * 2**20
_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Exported:
    step: int
    path: str
    notices: list[str] = field(default_factory=list)


def export(
    run: str,
    out: str,
    *,
    step: int | str | None = None,
    dtype: torch.dtype | None = None,
    optimizer: bool = False,
    adapter: bool = False,
    tokenizer: str | None = None,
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
    with reading(run, step) as checkpoint, new_output(target, is_folder) as staged:
        entries = checkpoint.manifest.entries
        if ("step",) not in entries:
            raise CheckpointError(f"{run} was not saved by a run; convert it with DCP's dcp_to_torch_save")
        done = Exported(checkpoint.read([("step",)])[("step",)], str(target))
        if is_torch:
            _write_torch(checkpoint, staged, dtype, optimizer)
            return done
        shapes = {str(key[1]): entry.shape or () for key, entry in entries.items() if key[0] == "model"}
        if values := [name for name in shapes if not entries["model", name].is_tensor]:
            raise CheckpointError(f"{values[0]} is not a tensor, which safetensors cannot hold; export to a .pt file")
        if is_folder:
            _write_folder(checkpoint, staged, shapes, dtype, adapter, tokenizer, done.notices)
        else:
            _write_safetensors(checkpoint, staged, {name: Weight(name) for name in shapes}, dtype)
        return done


def _write_torch(checkpoint: Checkpoint, path: Path, dtype: torch.dtype | None, optimizer: bool) -> None:
    full = read_full(checkpoint, optimizer=optimizer)
    model, ties = full["model"], checkpoint.manifest.ties
    if not optimizer:
        del full["optimizer"]
    for name, value in model.items():
        if isinstance(value, torch.Tensor):
            model[name] = _cast(name, value, dtype)
    for alias, first in ties.items():
        if alias[0] == first[0] == "model":
            model[alias[1]] = model[first[1]]
    with open(path, "wb") as file:
        torch.save(full, file)


def _write_folder(
    checkpoint: Checkpoint,
    folder: Path,
    shapes: dict[str, tuple[int, ...]],
    dtype: torch.dtype | None,
    adapter: bool,
    tokenizer: str | None,
    notices: list[str],
) -> None:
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
        return
    weights = merged_weights(shapes, peft) if peft else {name: Weight(name) for name in shapes}
    if peft:
        notices.append("the LoRA adapter is merged into the weights; --adapter exports the adapter alone")
    if hf:
        config = json.loads(hf["config"])
        _drop_tied_head(checkpoint, weights, config)
        floats = [kind for weight in weights.values() if (kind := _dtype(checkpoint, weight, dtype)).is_floating_point]
        _set_dtype(config, str(max(floats, key=floats.count, default=torch.float32)).removeprefix("torch."))
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        if hf.get("generation_config"):
            (folder / "generation_config.json").write_text(hf["generation_config"], encoding="utf-8")
    sizes = {name: _nbytes(checkpoint, weight, dtype) for name, weight in weights.items()}
    # Only transformers knows what to do with several files.
    shards = _batches(sizes, SHARD_BYTES) if hf else [list(weights)]
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        _write_safetensors(checkpoint, folder / file, {name: weights[name] for name in shard}, dtype)
        homes |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _drop_tied_head(checkpoint: Checkpoint, weights: dict[str, Weight], config: dict[str, Any]) -> None:
    """Leave out an output layer that transformers ties again. Any other tied name is written as a copy."""
    head = weights.get("lm_head.weight")
    if head is None:
        return
    ties = checkpoint.manifest.ties
    stored = [ties.get(key := ("model", weight.name), key) for weight in weights.values() if not weight.down]
    if head.down or stored.count(ties.get(("model", head.name), ("model", head.name))) < 2:
        # Untied by an adapter or by the recipe. Left as it is, transformers might tie it again.
        if config.get("tie_word_embeddings"):
            config["tie_word_embeddings"] = False
    elif config.get("tie_word_embeddings"):
        del weights["lm_head.weight"]


def _set_dtype(config: dict[str, Any], name: str) -> None:
    config.pop("torch_dtype", None)
    config["dtype"] = name
    for key, part in config.items():
        if key.endswith("_config") and isinstance(part, dict) and {"dtype", "torch_dtype"} & part.keys():
            _set_dtype(part, name)


def _write_safetensors(
    checkpoint: Checkpoint, path: Path, weights: Mapping[str, Weight], dtype: torch.dtype | None
) -> None:
    """Stream the file. The safetensors library would want all of its tensors in memory at once."""
    kinds = {name: _dtype(checkpoint, weight, dtype) for name, weight in weights.items()}
    # The widest first, so that every tensor is aligned.
    order = sorted(weights, key=lambda name: -kinds[name].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in order:
        if kinds[name] not in _CODES:
            raise CheckpointError(f"{name} is {kinds[name]}, which safetensors cannot hold; export to a .pt file")
        start, end = end, end + _nbytes(checkpoint, weights[name], dtype)
        shape = checkpoint.manifest.entries["model", weights[name].name].shape
        header[name] = {"dtype": _CODES[kinds[name]], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for batch in _batches({name: _nbytes(checkpoint, weights[name], None) for name in order}, BATCH_BYTES):
            file.writelines(_tensor_bytes(checkpoint, {name: weights[name] for name in batch}, dtype))


def _tensor_bytes(checkpoint: Checkpoint, weights: Mapping[str, Weight], dtype: torch.dtype | None) -> Iterator[Any]:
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


def _dtype(checkpoint: Checkpoint, weight: Weight, dtype: torch.dtype | None) -> torch.dtype:
    stored = checkpoint.manifest.entries["model", weight.name].torch_dtype
    return dtype if dtype and stored.is_floating_point else stored


def _nbytes(checkpoint: Checkpoint, weight: Weight, dtype: torch.dtype | None) -> int:
    shape = checkpoint.manifest.entries["model", weight.name].shape or ()
    return math.prod(shape) * _dtype(checkpoint, weight, dtype).itemsize


def _batches(sizes: Mapping[str, int], limit: int) -> Sequence[list[str]]:
    batches: list[list[str]] = [[]]
    total = 0
    for name, size in sizes.items():
        if batches[-1] and total + size > limit:
            batches.append([])
            total = 0
        batches[-1].append(name)
        total += size
    return batches


@contextmanager
def new_output(target: Path, is_folder: bool) -> Iterator[Path]:
    """A place to write, which becomes `target` once the block has ended and the bytes are on the disk."""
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
        for path, final in [(path, target / path.name) for path in files] if fill else [(staged, target)]:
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
