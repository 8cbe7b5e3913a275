"""The file that --config names: YAML, JSON or TOML, with one key for each flag."""

import io
import json
import os
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from elastic_fsdp.errors import ConfigError


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, for the option's type to read. YAML would take `workers: 2:8` for 128."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        return _unique((self.construct_scalar(key), self.construct_object(value, deep)) for key, value in node.value)


def read_settings(path: str) -> dict[str, Any]:
    """Return the file's values by the names of their settings."""
    try:
        content = _parse(Path(os.path.expanduser(path)))
        if not isinstance(content, dict):
            raise ValueError("it must map settings to values, as in 'steps: 1000'")
        return _unique((str(key).replace("-", "_"), value) for key, value in content.items())
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"--config {path} is not UTF-8 text; save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"--config {path}{line} is not valid YAML: {error.problem}") from None
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"--config {path} is malformed: {' '.join(str(error).split())}") from None


def _parse(path: Path) -> Any:
    raw = path.read_bytes()  # Only once, since it may be a pipe.
    text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
    if path.suffix.lower() == ".json":
        return json.loads(text, object_pairs_hook=_unique)
    if path.suffix.lower() == ".toml":
        return tomllib.loads(text)
    return yaml.load(text, _Loader) or {}


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"it sets {key} twice; remove one")
        mapping[key] = value
    return mapping
