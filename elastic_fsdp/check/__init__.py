"""Compares a recipe or a training function with a plain PyTorch loop, and across a resume on another size.

`launch` runs in the caller and needs no torch. It starts `procedure` in a fresh interpreter, which has `processes` run
each part: `plan` sizes the check, `workers` trains with the real engine and leaves `records`, `follow` holds the
`plain` loop against those with `compare`, and `probes` examines the loss. `variables` finds state that a
resume loses, and `causes` explains what differs.
"""

from elastic_fsdp.check.launch import check
from elastic_fsdp.check.report import CheckReport

__all__ = ["CheckReport", "check"]
