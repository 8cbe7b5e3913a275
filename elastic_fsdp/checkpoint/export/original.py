"""What the model's original files were like. A run notes that when it begins, since they may be gone at its end."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import torch

from elastic_fsdp.checkpoint.format.manifest import dtype_name
from elastic_fsdp.checkpoint.importers import open_source
from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.checkpoint.state import Layout
from elastic_fsdp.errors import ElasticError
from elastic_fsdp.paths import anchor
from elastic_fsdp.storage import Storage
from elastic_fsdp.storage.hub import keeping_commits, kept_commits

_USUAL = ""  # In `dtypes`, the name that stands for all others.
_LABELS = ("id2label", "label2id")  # They may be large, and an export does not compare with them.
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Original:
    weights: str | None = None  # Their location.
    tokenizer: str | None = None
    digests: dict[str, str] = field(default_factory=dict)  # Of the tokenizer's files, unless they are on the Hub.
    dtypes: dict[str, str] = field(default_factory=dict)  # By name. In one, # stands for any layer's number.
    config: dict[str, Any] = field(default_factory=dict)
    doubts: tuple[str, ...] = ()  # Which of "commit" and "dtypes" are guesses.

    def dtype_finder(self) -> Callable[[Iterable[str]], torch.dtype | None]:
        """A function from the names that a tensor may have had to the dtype that it had."""
        # Files often have a prefix more or less than the model, such as "transformer.".
        known = [(f".{name}", dtype) for name, dtype in self.dtypes.items() if name != _USUAL]

        def find(names: Iterable[str]) -> torch.dtype | None:
            ours = {f".{form}" for name in names for form in (name, _pattern(name))}
            found = (
                dtype for theirs, dtype in known for name in ours if name.endswith(theirs) or theirs.endswith(name)
            )
            dtype = next(found, self.dtypes.get(_USUAL))
            return getattr(torch, dtype) if dtype else None

        return find


def locate(name: str, revision: str | None = None) -> tuple[str | None, bool]:
    """A lasting form of what `from_pretrained` was given, and whether its commit is a guess.

    transformers does not keep the commit that it has loaded, but the Hub's cache shows it.
    """
    if not (hub := HubModel.parse(name)):
        return anchor(name) if name else None, False
    revision = revision or kept_commits().get(hub.key) or hub.revision
    if revision and _COMMIT.fullmatch(revision):
        return f"{hub.name}@{revision}", False
    cache = _cache(hub)
    commits = sorted(path.name for path in cache.glob("snapshots/*")) if cache else []
    if cache and (ref := cache / "refs" / (revision or "main")).is_file():
        return f"{hub.name}@{ref.read_text(encoding='utf-8').strip()}", not revision and len(commits) > 1
    if not revision and len(commits) == 1:
        return f"{hub.name}@{commits[0]}", False
    return f"{hub.name}@{revision}" if revision else hub.name, False


def survey(location: str | None, *, trust: bool = False) -> tuple[Original, list[str]]:
    """As much as can be read without downloading weights, and the names of their tensors."""
    if not location:
        return Original(), []
    config = read_config(location)
    folder: str | None = location
    if hub := HubModel.parse(location):
        cache = _cache(hub)
        folder = str(cache / "snapshots" / hub.revision) if cache and hub.revision else None
    layouts: dict[str, Layout] = {}
    with suppress(ElasticError):
        entries = open_source(folder, trust=trust and not hub).entries if folder else {}
        layouts = {str(key[1]): layout for key, layout in entries.items() if key[0] == "model" and layout}
    original = Original(location, config={key: value for key, value in config.items() if key not in _LABELS})
    if dtypes := _summary(layouts):
        return replace(original, dtypes=dtypes), list(layouts)
    named = with_dtype(original, config.get("dtype") or config.get("torch_dtype"))
    return replace(named, doubts=("dtypes",) if named.dtypes else ()), []


def with_dtype(original: Original, name: object) -> Original:
    """Where its files have not told, with the dtype that a config names."""
    dtype = getattr(torch, str(name).removeprefix("torch."), None)
    usable = isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1
    return (
        replace(original, dtypes={_USUAL: dtype_name(dtype)}) if usable and dtype and not original.dtypes else original
    )


def read_config(location: str) -> dict[str, Any]:
    """The config.json of a folder or a model on the Hub. Empty if there is none."""
    with suppress(ElasticError, ValueError), keeping_commits({}):
        if hub := HubModel.parse(location):
            if (path := hub.download("config.json")) is None:
                return {}
            location = os.path.dirname(path)
        if isinstance(config := json.loads(Storage(location).get("config.json")), dict):
            return config
    return {}


def _cache(hub: HubModel) -> Path | None:
    try:
        from huggingface_hub import constants
    except ImportError:
        return None
    return Path(constants.HF_HUB_CACHE, f"models--{hub.name.replace('/', '--')}")


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def _summary(layouts: Mapping[str, Layout]) -> dict[str, str]:
    """The dtype of most elements, and the exceptions. It does not grow with the layers, if they are alike."""
    elements: Counter[str] = Counter()
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for name, (shape, dtype) in layouts.items():
        if dtype.is_floating_point and dtype.itemsize > 1:
            elements[dtype_name(dtype)] += prod(shape)
            alike[_pattern(name)][name] = dtype_name(dtype)
    if not elements:
        return {}
    [(usual, _)] = elements.most_common(1)
    summary = {_USUAL: usual}
    for pattern, members in alike.items():
        found = members if len(set(members.values())) > 1 else dict.fromkeys([pattern], next(iter(members.values())))
        summary |= {name: dtype for name, dtype in found.items() if dtype != usual}
    return summary
