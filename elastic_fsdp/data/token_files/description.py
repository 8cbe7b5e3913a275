"""`tokens.json`, which lies beside prepared token files and says which tokenizer made them."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import numpy as np

from elastic_fsdp.errors import DataError, ObjectMissing
from elastic_fsdp.storage import Storage, redact

NAME = "tokens.json"
FORMAT = "elastic_fsdp.tokens"  # Other programs write files of this name too.
VERSION = 1
CHAT_VERSION = 2  # So that a release which knows no masks refuses chat data, and does not train on all of it.
MAX_BYTES = 64 << 20

# Stored digests depend on this text, so it must not change.
_PROBE = (
    "Hello, World! It's 12345678 o'clock; they'RE camelCase_and_snake (x+=3.14)...\n\n"
    "  two spaces,    four,\ta tab \r\nnaïve Ångström \ufb01n e\u0301 Привет 你好世界 こんにちは 🙂 "
)


@dataclass(frozen=True)
class TokenizerIdentity:
    """Two tokenizers with one `digest` give the same ids for a text, apart from the special tokens put around it."""

    name: str  # For messages only.
    digest: str
    size: int  # One more than the largest id.
    end: int | None  # The token that ends a document.

    def __str__(self) -> str:
        return f"{self.name} ({self.size:,} ids, digest {self.digest})"


def identify(tokenizer: Any) -> TokenizerIdentity:
    """Describe a tokenizer of the transformers library, the same wherever it was loaded from."""
    vocabulary = tokenizer.get_vocab()  # With the added tokens.
    rules: dict[str, Any] = {}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        stored = json.loads(backend.to_str())
        model = stored["model"]
        rules = {
            "merges": model.get("merges"),
            "scores": [f"{score:.6g}" for _, score in model["vocab"]] if model["type"] == "Unigram" else None,
            "normalizer": _steps(stored["normalizer"]),
        }
    # How text is split is stored in many ways that mean the same, so it is told by its effect.
    probe = tokenizer.encode(_PROBE, add_special_tokens=False, verbose=False)
    content = json.dumps([vocabulary, rules, probe], sort_keys=True).encode()
    return TokenizerIdentity(
        name=redact(str(tokenizer.name_or_path)) or type(tokenizer).__name__,
        digest=hashlib.blake2b(content, digest_size=8).hexdigest(),
        size=max(vocabulary.values()) + 1,
        end=tokenizer.eos_token_id,
    )


def _steps(normalizer: dict[str, Any] | None) -> list[dict[str, Any]]:
    if normalizer and normalizer["type"] == "Sequence":
        return [step for part in normalizer["normalizers"] for step in _steps(part)]
    return [normalizer] if normalizer else []


@dataclass(frozen=True, kw_only=True)
class Description:
    tokenizer: TokenizerIdentity
    dtype: str  # NumPy's name, such as "uint16".
    finished: bool
    # The bytes of each finished `.bin` and `.idx`, with one sequence for each document. Others are still being added.
    files: dict[str, int] | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # The preparation's own, in JSON's types.
    chat: bool = False  # Whether the documents are conversations, with a `.mask` for each pair.
    template: str | None = None  # The digest of the chat template, if any row has gone through it.

    def to_bytes(self) -> bytes:
        stored = {"format": FORMAT, "version": CHAT_VERSION if self.chat else VERSION, **asdict(self)}
        if not stored.pop("chat"):
            del stored["template"]
        return json.dumps(stored, indent=2).encode() + b"\n"

    @classmethod
    def parse(cls, data: bytes, place: str) -> Self | None:
        """None for another program's file."""
        try:
            stored = json.loads(data)
            if not isinstance(stored, dict) or stored.get("format") != FORMAT:
                return None
            if stored["version"] not in (VERSION, CHAT_VERSION):
                raise DataError(f"{place} has version {stored['version']!r:.20} of its format; upgrade elastic_fsdp")
            identity = stored["tokenizer"]
            end = None if identity["end"] is None else int(identity["end"])
            files = stored["files"]
            return cls(
                tokenizer=TokenizerIdentity(str(identity["name"]), str(identity["digest"]), int(identity["size"]), end),
                dtype=np.iinfo(str(stored["dtype"])).dtype.name,
                finished=stored["finished"] is True,
                files=None if files is None else {name: int(size) for name, size in dict(files).items()},
                settings=dict(stored["settings"]),
                chat=stored["version"] == CHAT_VERSION,
                template=str(stored["template"]) if stored.get("template") else None,
            )
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise DataError(
                f"{place} is damaged ({type(error).__name__}: {error}); restore it, or prepare the data again"
            ) from None


def read_description(folder: Storage) -> Description | None:
    try:
        return Description.parse(folder.get(NAME, limit=MAX_BYTES), redact(f"{folder.uri}/{NAME}"))
    except ObjectMissing:
        return None


def write_description(folder: Storage, description: Description) -> None:
    folder.put(NAME, [description.to_bytes()])
