"""The tokenizer and the processor of an exported model. Their files are copied, so none of their code runs."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch

from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.errors import CheckpointError, ConfigError, ElasticError, StorageError
from elastic_fsdp.storage import Storage
from elastic_fsdp.text import listing

_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_NAMED = "additional_chat_templates"
_PROCESSOR = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
_FILES = (
    _CONFIG,
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    _TEMPLATE,
    "chat_template.json",
    *_PROCESSOR,
)
# Those of rarer tokenizers, which are found only where the files can be listed.
_PATTERNS = ("*.model", "*.spm", "*.tiktoken", "*_vocab.json", "bpe.codes", "dict.txt", "normalizer.json")


def first_tokenizer(
    places: Iterable[str], weights: str | None, *, required: bool = False
) -> tuple[str | None, dict[str, bytes]]:
    """The first place that has a tokenizer, and its files with those of the processor that lies with the `weights`."""
    for place in places:
        if files := tokenizer_files(place, required=required):
            beside = tokenizer_files(weights, required=False) if place != weights else {}
            return place, {name: data for name, data in beside.items() if name in _PROCESSOR} | files
    return None, {}


def digests(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(data).hexdigest()[:16] for name, data in files.items()}


def check_unchanged(place: str, files: Mapping[str, bytes], noted: Mapping[str, str]) -> None:
    if changed := sorted({name for name, _ in digests(files).items() ^ noted.items()}):
        raise ConfigError(
            f"the tokenizer at {place} is not the one that the run began with ({listing(changed, 3)}); export with "
            "--tokenizer and a copy of that one, or name this place there to take it as it is now"
        )


def tokenizer_files(origin: str | None, *, required: bool) -> dict[str, bytes]:
    """The files in a folder, at a URL or on the Hub. It is an error to find none only if `required`."""
    try:
        files = _read(origin) if origin else {}
    except ElasticError as error:
        if required:
            raise ConfigError(f"cannot read the tokenizer {origin}: {error}") from error
        return {}
    if required and not files:
        raise ConfigError(f"there is no tokenizer at {origin}; give a folder from save_pretrained, or a Hub name")
    return files


def with_template(files: Mapping[str, bytes], template: str) -> dict[str, bytes]:
    """The files, with nothing left that a loader would take in place of this chat template."""
    found = dict(files)
    try:
        config = json.loads(found.get(_CONFIG, b"{}"))
    except ValueError as error:
        raise ConfigError(f"the tokenizer's {_CONFIG} is not JSON ({error}); give another with --tokenizer") from None
    if "chat_template" in config:
        older = config.pop("chat_template")
        for each in older if isinstance(older, list) else ():
            if each["name"].isidentifier():
                found.setdefault(f"{_NAMED}/{each['name']}.jinja", each["template"].encode())
        found[_CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
    # transformers takes the one named tool_use by itself, for a conversation with tools.
    for name in ("chat_template.json", f"{_NAMED}/default.jinja", f"{_NAMED}/tool_use.jinja"):
        found.pop(name, None)
    return found | {_TEMPLATE: template.encode()}


def _wanted(names: Iterable[str]) -> list[str]:
    def wanted(name: str) -> bool:
        directory, _, file = name.rpartition("/")
        if directory:
            return directory == _NAMED and file.endswith(".jinja")
        return not name.startswith(".") and any(fnmatch(name, pattern) for pattern in (*_FILES, *_PATTERNS))

    return sorted(filter(wanted, names))


def _read(origin: str) -> dict[str, bytes]:
    if hub := HubModel.parse(origin):
        return _from_hub(hub)
    storage = Storage(origin)
    storage.check()
    # A folder may hold many checkpoints, which a listing at any depth would walk through.
    top = os.listdir(storage.uri) if storage.is_local and os.path.isdir(storage.uri) else storage.list()
    names = _wanted({*top, *storage.list(f"{_NAMED}/")})
    return {name: storage.get(name) for name in names if storage.exists(name)}


def _from_hub(hub: HubModel) -> dict[str, bytes]:
    listed = []
    with suppress(CheckpointError), hub.asking("its files") as client:  # Offline, the cache has those that were used.
        listed = _wanted(client.list_repo_files(hub.name, revision=hub.commit))
    paths = {name: path for name in listed or _FILES if (path := hub.download(name))}
    if missing := [name for name in listed if name not in paths]:
        raise StorageError(f"{missing[0]} could not be downloaded; check the network")
    if not paths:
        return {}
    name, path = next(iter(paths.items()))
    return _read(path.removesuffix(name))  # The cache has all of a commit's files in one folder.
