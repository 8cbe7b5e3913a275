"""What a job needs of whoever runs it: a worker, a check or a test."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

from elastic_fsdp.data.loader import Loader
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.step import Step


@dataclass(frozen=True)
class Host:
    steps: Callable[[Engine], Generator[Step | None, None, None]]
    """Restores or initializes the engine, and begins, yields and ends each step.

    At the run's end it yields None, and the code after the user's loop runs. If it returns without, that code does not.
    """
    resumes: bool = False
    control: Control = field(default_factory=lambda: Control(lambda _: None))
    terms: Terms = field(default_factory=Terms)  # Those under which a function builds its data.
    settle: Callable[[Any, Loader], None] = lambda *_: None  # Checks a function's data, which the driver never sees.
