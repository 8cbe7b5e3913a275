"""Types of the options that the built-in recipes share."""

import glob
import os
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from elastic_fsdp.config import Count

_NAME = r"\w[\w.-]*"


def _text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _is_named(word: Any) -> bool:
    """Whether this is NAME=PATH, rather than a path such as lang=en/*.parquet."""
    if not isinstance(word, str) or not re.match(f"{_NAME}=.", word):
        return False
    first = word.partition("/")[0]
    return not (os.path.lexists(first) or glob.glob(first))


def _sources(value: Any) -> Any:
    if _is_named(value):
        value = [value]
    if isinstance(value, list | tuple):
        if not all(map(_is_named, value)):
            raise ValueError("has several paths; quote a glob, or name each source, as in web=PATH code=PATH")
        if len(named := dict(word.split("=", 1) for word in value)) < len(value):
            raise ValueError("has one name twice; give each source its own")
        value = named
    if not isinstance(value, dict):
        return _text(value)
    if not value or not all(re.fullmatch(_NAME, str(name)) for name in value):
        raise ValueError("needs a name for each source, of letters, digits, '_', '-' and '.'")
    return {name: _text(path) for name, path in value.items()}


# Not a Path, which would turn s3://bucket into s3:/bucket.
Location = Annotated[str, BeforeValidator(_text)]
Sources = Annotated[str | dict[str, str], BeforeValidator(_sources)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Weights = dict[str, Rate]
Stages = dict[Count, Weights]
