"""The tokenizer that goes with an exported model. Its files are copied as they are, so none of its code runs."""

from elastic_fsdp.checkpoint.importers.hub import HubModel
from elastic_fsdp.errors import ConfigError, ElasticError
from elastic_fsdp.storage import Storage

_FILES = (
    "tokenizer_config.json",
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
    "chat_template.jinja",
    "chat_template.json",
)


def tokenizer_files(origin: str | None, *, required: bool) -> dict[str, bytes]:
    """The tokenizer's files in a folder, at a URL or on the Hub. It is an error to find none only if `required`."""
    try:
        files = _read(origin) if origin else {}
    except ElasticError as error:
        if required:
            raise ConfigError(f"cannot read the tokenizer {origin}: {error}") from error
        return {}
    if required and not files:
        raise ConfigError(f"there is no tokenizer at {origin}; give a folder from save_pretrained, or a Hub name")
    return files


def _read(origin: str) -> dict[str, bytes]:
    if hub := HubModel.parse(origin):
        paths = {name: path for name in _FILES if (path := hub.download(name))}
        return {name: Storage(path.removesuffix(name)).get(name) for name, path in paths.items()}
    storage = Storage(origin)
    storage.check()
    return {name: storage.get(name) for name in _FILES if storage.exists(name)}
