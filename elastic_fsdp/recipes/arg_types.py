"""Types of the options that the built-in recipes share."""

import os
from typing import Annotated

from pydantic import BeforeValidator, Field

# Not a Path, which would turn s3://bucket into s3:/bucket.
Location = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]
Rate = Annotated[float, Field(ge=0, allow_inf_nan=False)]
