"""What the watches of a pass need from `torch.compile`, which has no public form of either."""

from typing import NoReturn

import torch


def compiled_graphs() -> int:
    """How many graphs this process has compiled."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def trace_again() -> NoReturn:
    """While the compiler traces a function, make it start over, and so look at its inputs again."""
    torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().speculation_log.clear()
    raise torch._dynamo.exc.RestartAnalysis
