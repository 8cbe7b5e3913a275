"""The layouts in which transformers stores models, where they differ from those of the modules.

`rules` applies transformers' conversion mapping, and `layout` reverses it for an export. `skeleton` finds transformers'
models in a wrapped one, and `trace` finds the stored elements that a part of a converted tensor is made of.
"""

from elastic_fsdp.checkpoint.conversion.layout import describe_layout, original_groups, rebuild
from elastic_fsdp.checkpoint.conversion.rules import Group

__all__ = ["Group", "describe_layout", "original_groups", "rebuild"]
